//! `--stop`, `--block`, `--block-file` and `--allow`.

use anyhow::{Context, Result, ensure};
use gpt_core::{Rules, Tokenizer, normalize};

use crate::flags::RuleFlags;
use crate::prompt::unescape;

pub struct RuleTexts {
    stops: Vec<String>,
    /// Lines of words, with where they come from.
    blocked: Vec<(String, String)>,
    allowed: String,
}

impl RuleTexts {
    pub fn read(flags: &RuleFlags) -> Result<Self> {
        let typed = |text: &String| normalize(&unescape(text)).into_owned();
        let mut blocked =
            Vec::from_iter(flags.block.iter().map(|word| (normalize(word).into_owned(), "--block".into())));
        for path in &flags.block_file {
            let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            let (words, _, is_broken) = encoding_rs::UTF_8.decode(&bytes);
            ensure!(!is_broken && !words.contains('\0'), "cannot read {}: it is not UTF-8", path.display());
            blocked.push((normalize(&words).into_owned(), path.display().to_string()));
        }
        Ok(Self {
            stops: flags.stop.iter().map(typed).collect(),
            blocked,
            allowed: flags.allow.iter().map(typed).collect(),
        })
    }

    pub fn room(&self) -> usize {
        let texts = self.stops.iter().chain(self.blocked.iter().map(|(words, _)| words)).chain([&self.allowed]);
        texts.map(|text| Rules::room_for(text)).sum()
    }

    pub fn apply(&self, rules: &mut Rules, tokenizer: Tokenizer) -> Result<()> {
        let is_possible = self.allowed.is_empty() || self.allowed.chars().any(|character| tokenizer.knows(character));
        ensure!(is_possible, "the model knows none of the characters of --allow");
        for stop in &self.stops {
            rules.stop(stop).context("cannot use --stop")?;
        }
        for (words, source) in &self.blocked {
            rules.block(words).with_context(|| format!("cannot use {source}"))?;
        }
        rules.allow(&self.allowed)?;
        Ok(())
    }
}
