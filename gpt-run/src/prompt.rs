//! Turns what was typed into what the model is given.

use std::borrow::Cow;

use anyhow::Result;
use gpt_core::{Encoder, Specials, Tokenizer, normalize};

use crate::chat::Chat;
use crate::flags::GenerateFlags;
use crate::loaded::Loaded;

pub struct Prompt {
    /// What is printed before each sample.
    pub shown: String,
    pub ids: Vec<u32>,
    /// The space after `ids` that the first token must bring, if there is one.
    pub open: &'static str,
}

pub struct Prompter<'a> {
    pub tokenizer: Tokenizer<'a>,
    specials: Specials,
    skips_unknown: bool,
    chat: Option<Chat>,
}

impl<'a> Prompter<'a> {
    pub fn new(loaded: &'a Loaded, flags: &GenerateFlags) -> Self {
        Self {
            tokenizer: loaded.image.model().tokenizer(),
            specials: if flags.special_tokens { Specials::AsTokens } else { Specials::AsText },
            skips_unknown: flags.skip_unknown || flags.interactive,
            chat: loaded.chat.clone(),
        }
    }

    /// A character model knows only the form that its corpus had. BPE takes any text as it is.
    pub fn normalized<'t>(&self, typed: &'t str) -> Cow<'t, str> {
        if self.tokenizer.alphabet().is_some() { normalize(typed) } else { typed.into() }
    }

    /// With no `tokens` to come, a last space is not left open.
    pub fn prompt(&self, typed: &str, tokens: usize) -> Result<Prompt> {
        if let Some(chat) = &self.chat {
            return Ok(Prompt {
                shown: String::new(),
                ids: chat.prompt(typed, self.tokenizer, self.specials)?,
                open: "",
            });
        }
        let (mut shown, mut ids) = (self.normalized(typed).into_owned(), Vec::new());
        shown.retain(|character| !self.skips_unknown || self.tokenizer.knows(character));
        let closed = if tokens > 0 { self.tokenizer.split_open_space(&shown).0 } else { &shown };
        Encoder::new(self.tokenizer).encode(closed, self.specials, &mut ids)?;
        Ok(Prompt { open: if closed.len() < shown.len() { " " } else { "" }, shown, ids })
    }

    pub fn is_chat(&self) -> bool {
        self.chat.is_some()
    }

    pub fn remember(&mut self, question: &str, answer: &str) {
        self.chat.iter_mut().for_each(|chat| chat.remember(question, answer));
    }

    pub fn forget(&mut self) {
        self.chat.iter_mut().for_each(Chat::forget);
    }
}

/// Reads `\n`, `\t`, `\/` and `\\`.
pub fn unescape(line: &str) -> String {
    let pieces = line.split(r"\\").map(|piece| piece.replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\/", "/"));
    pieces.collect::<Vec<_>>().join(r"\")
}
