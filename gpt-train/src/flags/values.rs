//! Parsers of the flags' values.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use encoding_rs::Encoding;
use gpt_core::Choice;
use serde::{Deserialize, Serialize};

/// Where a model's tokens come from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TokenizerChoice {
    /// The characters of the corpus.
    #[default]
    Char,
    /// So many are learned from the training split.
    Bpe(usize),
    /// Those of this model.
    Of(PathBuf),
}

impl FromStr for TokenizerChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = |size: &str| size.parse().ok().filter(|size| (256..=262_144).contains(size));
        match text.split_once(':').unwrap_or((text, "")) {
            ("char", "") => Ok(Self::Char),
            ("bpe", given) => size(given).map(Self::Bpe).ok_or("bpe:N takes an N from 256 to 262144, as in bpe:2048"),
            _ => Ok(Self::Of(text.into())),
        }
    }
}

pub fn choice<T: Choice + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::ALL.iter().map(|(name, _)| *name)).try_map(|name| T::named(&name).ok_or("unknown"))
}

pub fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

pub fn number(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| match text.parse() {
        Ok(value) if range.contains(&value) => Ok(value),
        _ if *range.end() > 1e9 => Err(format!("it must be a number from {} up", range.start())),
        _ => Err(format!("it must be a number from {} to {}", range.start(), range.end())),
    }
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero())
        .ok_or("it must be a time, such as 90s, 10m or 2h")
}

pub fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    // The standard knows `latin1`, and Python has taught people `latin-1`.
    let known = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    (known(label).or_else(|| known(&label.replace('-', ""))))
        .ok_or("it must be a label such as windows-1252, latin1, shift_jis, gbk or utf-16le")
}
