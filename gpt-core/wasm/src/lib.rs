//! gpt-core for JavaScript. These comments become those of the TypeScript types.

// self_cell's macro is where the `unsafe` is.
#![allow(unsafe_code)]

mod settings;

use std::rc::Rc;

use gpt_core::{Generator as Core, Image, ModelFile, Speaker};
use js_sys::{Float32Array, Function, JsString};
use settings::count;
use wasm_bindgen::prelude::*;

/// A model, which any number of generators can share.
#[wasm_bindgen]
pub struct Model {
    image: Rc<Image>,
    is_list: bool,
}

#[wasm_bindgen]
impl Model {
    /// Loads the bytes of a model file.
    #[wasm_bindgen(constructor)]
    pub fn new(file: &[u8]) -> Result<Self, JsError> {
        let file = ModelFile::parse(file)?;
        Ok(Self { image: file.image()?.into(), is_list: file.description().items.is_some() })
    }

    /// How many trained numbers it has.
    #[wasm_bindgen(getter)]
    pub fn parameters(&self) -> usize {
        self.image.model().parameters()
    }

    /// The most tokens that it sees at once.
    #[wasm_bindgen(getter)]
    pub fn context(&self) -> usize {
        self.image.model().config().context
    }

    /// Whether it was trained on a list. Its prompts then start with a new line, and its lines are items.
    #[wasm_bindgen(getter, js_name = isList)]
    pub fn is_list(&self) -> bool {
        self.is_list
    }

    /// The bytes of a token.
    pub fn token(&self, id: u32) -> Vec<u8> {
        self.image.model().tokenizer().token(id).into()
    }

    /// The bytes that a generator with these options will take, or 0 if it would be refused.
    #[wasm_bindgen(js_name = generatorBytes)]
    pub fn generator_bytes(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Options")] options: &JsValue,
    ) -> Result<f64, JsError> {
        Ok(4.0 * Core::memory_len(self.image.model().config(), &settings::options(options)?) as f64)
    }
}

self_cell::self_cell!(
    struct Owned {
        owner: Rc<Image>,
        #[not_covariant]
        dependent: Core,
    }
);

/// The texts of some speakers, on one model. What is asked of a speaker is only noted, and `step` does the work.
#[wasm_bindgen]
pub struct Generator(Owned);

/// How likely a model finds a text.
#[wasm_bindgen]
pub struct Score {
    /// The natural logarithm of its probability.
    #[wasm_bindgen(readonly, js_name = logProbability)]
    pub log_probability: f32,
    /// Its tokens.
    #[wasm_bindgen(readonly)]
    pub tokens: usize,
}

#[wasm_bindgen]
impl Generator {
    /// Takes all the memory that it will use. Each speaker starts with its number as its seed.
    #[wasm_bindgen(constructor)]
    pub fn new(
        model: &Model,
        #[wasm_bindgen(unchecked_param_type = "Options")] options: &JsValue,
    ) -> Result<Self, JsError> {
        let options = settings::options(options)?;
        Ok(Self(Owned::try_new(Rc::clone(&model.image), |image| Core::new(image.model(), options))?))
    }

    /// Ends every line where this would begin. It is case-sensitive, and up to 60 characters long.
    #[wasm_bindgen(js_name = stopAt)]
    pub fn stop_at(&mut self, stop: &JsString) -> Result<(), JsError> {
        self.with(|core| core.rules().stop(&composed(stop)).map(drop))
    }

    /// Blocks each line of `words`: a whole word or phrase, in any letter case. A file's text will do.
    pub fn block(&mut self, words: &JsString) -> Result<(), JsError> {
        self.with(|core| core.rules().block(&composed(words)).map(drop))
    }

    /// Allows these characters. Once any is allowed, no other is.
    pub fn allow(&mut self, characters: &JsString) -> Result<(), JsError> {
        self.with(|core| core.rules().allow(&composed(characters)).map(drop))
    }

    /// Removes the stop strings, the blocked words and the allowed characters.
    #[wasm_bindgen(js_name = clearRules)]
    pub fn clear_rules(&mut self) {
        self.0.with_dependent_mut(|_, core| _ = core.rules().clear());
    }

    /// Forgets a speaker's text.
    pub fn clear(&mut self, speaker: f64) -> Result<(), JsError> {
        self.ask(speaker, |speaker| _ = speaker.clear())
    }

    /// Appends to a speaker's text, which ends its line.
    pub fn feed(&mut self, speaker: f64, prompt: &str) -> Result<(), JsError> {
        Ok(self.ask(speaker, |speaker| speaker.feed(prompt).map(drop))??)
    }

    /// Makes the speaker `to` a copy of `from`. It would say the same until it is given another seed.
    pub fn fork(&mut self, from: f64, to: f64) -> Result<(), JsError> {
        let (from, to) = (count(from, "a speaker")?, count(to, "a speaker")?);
        self.with(|core| core.fork(from, to).map(drop))
    }

    /// Changes the settings that are given. With a seed, the random numbers start anew.
    #[wasm_bindgen(js_name = setSampling)]
    pub fn set_sampling(
        &mut self,
        speaker: f64,
        #[wasm_bindgen(unchecked_param_type = "Sampling")] sampling: &JsValue,
    ) -> Result<(), JsError> {
        let sampling = settings::sampling(sampling, self.ask(speaker, |speaker| speaker.sampling())?)?;
        Ok(self.ask(speaker, |speaker| speaker.set_sampling(sampling).map(drop))??)
    }

    /// Begins a line that goes on from the speaker's text.
    pub fn speak(
        &mut self,
        speaker: f64,
        #[wasm_bindgen(unchecked_param_type = "Line")] line: &JsValue,
    ) -> Result<(), JsError> {
        let line = settings::line(line)?;
        self.ask(speaker, |speaker| speaker.speak(line))
    }

    /// Runs up to `budget` tokens through the model, in turns among the speakers. Returns how many, which is fewer if
    /// nobody has more to do.
    pub fn step(&mut self, budget: f64) -> Result<usize, JsError> {
        let budget = count(budget, "the budget")?;
        self.with(|core| Ok(core.step(budget)))
    }

    /// As `step`. Before each draw `hook` may change the speaker's logits, and must not use the generator.
    #[wasm_bindgen(js_name = stepWith)]
    pub fn step_with(
        &mut self,
        budget: f64,
        #[wasm_bindgen(unchecked_param_type = "(speaker: number, logits: Float32Array) => void")] hook: &Function,
    ) -> Result<usize, JsValue> {
        let (budget, mut thrown) = (count(budget, "the budget")?, None);
        let mut call = |speaker: usize, logits: &mut [f32]| {
            let copy = Float32Array::from(&*logits);
            match hook.call2(&JsValue::NULL, &speaker.into(), &copy) {
                Ok(_) if copy.length() as usize == logits.len() => copy.copy_to(logits),
                outcome => thrown = thrown.take().or(outcome.err()),
            }
        };
        let ran = self.with(|core| Ok(core.step_with(budget, &mut call)))?;
        thrown.map_or(Ok(ran), Err)
    }

    /// The characters of the speaker's line that are ready, and have not been read.
    pub fn read(&mut self, speaker: f64) -> Result<String, JsError> {
        self.ask(speaker, |speaker| speaker.read().collect())
    }

    /// Some of a line that is over may still be unread.
    #[wasm_bindgen(unchecked_return_type = "Status")]
    pub fn status(&mut self, speaker: f64) -> Result<JsValue, JsError> {
        self.ask(speaker, |speaker| speaker.status().name().into())
    }

    /// Begins to score a text of up to 512 tokens as what the speaker says next. The speaker's own text stays as it is.
    /// Its line must be over, and read.
    #[wasm_bindgen(js_name = startScore)]
    pub fn start_score(&mut self, speaker: f64, line: &str) -> Result<(), JsError> {
        Ok(self.ask(speaker, |speaker| speaker.start_score(line))??)
    }

    /// The score, once the status is "scored".
    pub fn score(&mut self, speaker: f64) -> Result<Option<Score>, JsError> {
        self.ask(speaker, |speaker| {
            speaker.score().map(|score| Score { log_probability: score.log_probability, tokens: score.tokens })
        })
    }

    /// All that a speaker needs to go on with the same text, but for the rules.
    pub fn save(&mut self, speaker: f64) -> Result<Vec<u8>, JsError> {
        let saved = self.ask(speaker, |speaker| {
            let mut saved = vec![0; speaker.most_saved_len()];
            speaker.save(&mut saved).map(|len| saved[..len].to_vec())
        });
        Ok(saved??)
    }

    /// Makes a speaker the one that was saved, from the same model, window and type of cache.
    pub fn restore(&mut self, speaker: f64, saved: &[u8]) -> Result<(), JsError> {
        Ok(self.ask(speaker, |speaker| speaker.restore(saved))??)
    }
}

impl Generator {
    fn with<T>(&mut self, work: impl FnOnce(&mut Core) -> Result<T, gpt_core::Error>) -> Result<T, JsError> {
        Ok(self.0.with_dependent_mut(|_, core| work(core))?)
    }

    fn ask<T>(&mut self, speaker: f64, work: impl FnOnce(&mut Speaker) -> T) -> Result<T, JsError> {
        let speaker = count(speaker, "a speaker")?;
        self.with(|core| core.speaker(speaker).map(work))
    }
}

/// With accents as corpora have them.
fn composed(text: &JsString) -> String {
    text.normalize("NFC").into()
}
