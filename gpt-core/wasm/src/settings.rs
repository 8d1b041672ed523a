//! gpt-core's settings, from JavaScript's objects. A field that is left out has its default.

use gpt_core::{Dtype, Line, Options, Sampling, Unknown};
use wasm_bindgen::prelude::*;

#[wasm_bindgen(typescript_custom_section)]
const TYPES: &str = r#"
export interface Options {
  /** How many texts it holds at once, up to 4,096. Default: 1. */
  speakers?: number;
  /** The most tokens that the model sees. Default: its whole context. */
  window?: number;
  /** Keeps the cache in f16, in half the memory. */
  halfCache?: boolean;
  /** Leaves out characters that the model does not know, rather than throw. */
  skipUnknown?: boolean;
  /** The room for rules: each takes its characters and two more. Default: 2,048. */
  rulesLen?: number;
}

export interface Sampling {
  seed?: number | bigint;
  /** Default: 0.8. 0 always takes the likeliest token. */
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repeatPenalty?: number;
}

export interface Line {
  minTokens?: number;
  /** Default: 500. */
  maxTokens?: number;
  /** Whether a new line ends it, as one does an item of a list. */
  isItem?: boolean;
}

/** What a speaker is doing; or, in the last four, why its line is over. */
export type Status = "idle" | "speaking" | "scoring" | "scored" | "length" | "end" | "stop" | "blocked";
"#;

/// A whole number from 0 up. The usual conversion would take -1 or 0.5 without a word.
pub fn whole(number: f64, name: &str) -> Result<u64, JsError> {
    let is_whole = number >= 0.0 && number.fract() == 0.0;
    is_whole.then_some(number as u64).ok_or_else(|| JsError::new(&[name, " must be a whole number from 0 up"].concat()))
}

pub fn count(number: f64, name: &str) -> Result<usize, JsError> {
    whole(if number == f64::INFINITY { f64::MAX } else { number }, name)
        .map(|count| count.try_into().unwrap_or(usize::MAX))
}

struct Fields<'a>(&'a JsValue);

impl<'a> Fields<'a> {
    fn of(object: &'a JsValue) -> Result<Self, JsError> {
        let is_object = object.is_object() || object.is_undefined();
        is_object.then_some(Self(object)).ok_or_else(|| JsError::new("the settings must be an object"))
    }

    fn get(&self, name: &str) -> Option<JsValue> {
        js_sys::Reflect::get(self.0, &name.into()).ok().filter(|value| !value.is_undefined())
    }

    /// What is no number becomes NaN, which every setting refuses.
    fn number(&self, name: &str) -> Option<f64> {
        self.get(name).map(|value| value.as_f64().unwrap_or(f64::NAN))
    }

    fn count(&self, name: &str, default: usize) -> Result<usize, JsError> {
        self.number(name).map_or(Ok(default), |number| count(number, name))
    }

    fn is_set(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value.is_truthy())
    }
}

/// WebAssembly has no fused multiply-add, so it is always exact.
pub fn options(object: &JsValue) -> Result<Options, JsError> {
    let (fields, usual) = (Fields::of(object)?, Options::default());
    Ok(Options {
        speakers: fields.count("speakers", usual.speakers)?,
        window: fields.count("window", usual.window)?,
        rules_len: fields.count("rulesLen", usual.rules_len)?,
        cache: if fields.is_set("halfCache") { Dtype::F16 } else { Dtype::F32 },
        unknown: if fields.is_set("skipUnknown") { Unknown::Skip } else { Unknown::Error },
        exact: true,
        ..usual
    })
}

pub fn sampling(object: &JsValue, usual: Sampling) -> Result<Sampling, JsError> {
    let fields = Fields::of(object)?;
    let number = |name, default| fields.number(name).map_or(default, |number| number as f32);
    let seed =
        |seed: JsValue| u64::try_from(seed.clone()).or_else(|_| whole(seed.as_f64().unwrap_or(f64::NAN), "seed"));
    Ok(Sampling {
        seed: fields.get("seed").map_or(Ok(usual.seed), seed)?,
        temperature: number("temperature", usual.temperature),
        top_k: fields.count("topK", usual.top_k)?,
        top_p: number("topP", usual.top_p),
        min_p: number("minP", usual.min_p),
        repeat_penalty: number("repeatPenalty", usual.repeat_penalty),
    })
}

pub fn line(object: &JsValue) -> Result<Line, JsError> {
    let fields = Fields::of(object)?;
    Ok(Line {
        min_tokens: fields.count("minTokens", 0)?,
        max_tokens: fields.count("maxTokens", 500)?,
        is_item: fields.is_set("isItem"),
    })
}
