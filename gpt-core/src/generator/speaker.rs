//! One of a generator's texts, as an app sees it.

use bytemuck::cast_slice_mut;
use gpt_kernels::Memory;

use super::engine::{Engine, Pass};
use super::rules::Rules;
use super::text::Place;
use super::voice::{MOST_UNREAD, Voice};
use super::{LONGEST_WORD, Line, Status, Unknown};
use crate::tokenizer::LONGEST_TOKEN;
use crate::{Error, Isa, Model, Sampling, Specials, Tokenizer, word_scratch_len};

/// One of a generator's texts. What is asked of it is only noted: [`Generator::step`](super::Generator::step) does
/// the work.
//
// It is the whole generator with one text picked out, so that a plain `&mut` can stand for that text.
pub struct Speaker<'a> {
    pub(super) index: usize,
    pub(super) engine: Engine<'a>,
    pub(super) voices: Voices<'a>,
    pub(super) rules: Rules<'a>,
    /// For the sampler and the tokenizer.
    pub(super) scratch: Memory<'a>,
}

pub(super) struct Voices<'a> {
    pub memory: Memory<'a>,
    pub window: usize,
    pub tokenizer: Tokenizer<'a>,
    pub isa: Isa,
}

impl Voices<'_> {
    pub fn get(&mut self, index: usize) -> Voice<'_> {
        let len = Voice::memory_len(self.window);
        Voice::new(cast_slice_mut(&mut self.memory[index * len..][..len]), self.window, &self.tokenizer, self.isa)
    }
}

/// How likely a model finds a text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// The natural logarithm of its probability, which is lower for a longer text.
    pub log_probability: f32,
    /// Its tokens.
    pub tokens: usize,
}

impl<'a> Speaker<'a> {
    /// The model that it runs.
    pub fn model(&self) -> &Model<'a> {
        &self.engine.model
    }

    /// What it is doing.
    pub fn status(&mut self) -> Status {
        self.voice().state.status()
    }

    /// The tokens that steps must run before it draws or scores its next one, or has read its text.
    pub fn backlog(&mut self) -> usize {
        self.voice().wanted()
    }

    /// Forgets the text.
    pub fn clear(&mut self) -> &mut Self {
        let mut voice = self.voice();
        voice.interrupt();
        voice.truncate(0);
        voice.close_line();
        voice.state.has_open_space = 0;
        self
    }

    /// Appends `text`. That ends a line, and what is unread of it is lost. After an error nothing has changed.
    ///
    /// Special tokens in it stay text, and a word of over 512 bytes is encoded in pieces; to choose otherwise,
    /// [`push`](Self::push) ids. A last space is [left open](crate::Tokenizer::split_open_space).
    pub fn feed(&mut self, text: &str) -> Result<&mut Self, Error> {
        self.check(text)?;
        if !text.is_empty() {
            let (closed, open) = self.voices.tokenizer.split_open_space(text);
            self.encode(closed, &mut |voice, id| voice.push_given(id))?;
            let mut voice = self.voice();
            voice.close_line();
            voice.state.has_open_space = open.len() as u32;
        }
        Ok(self)
    }

    /// Appends a token, as [`feed`](Self::feed) does a text.
    pub fn push(&mut self, id: u32) -> Result<(), Error> {
        if id as usize >= self.model().config().vocab {
            return Err(Error::UnknownToken(id));
        }
        let mut voice = self.closed_voice();
        voice.push_given(id);
        voice.close_line();
        Ok(())
    }

    /// Makes `ids` the whole text. What is cached of their start is kept.
    pub fn replace(&mut self, ids: &[u32]) -> Result<&mut Self, Error> {
        if let Some(&unknown) = ids.iter().find(|&&id| id as usize >= self.model().config().vocab) {
            return Err(Error::UnknownToken(unknown));
        }
        let mut voice = self.closed_voice();
        let kept = voice.text().tokens.iter().zip(ids).take_while(|(old, new)| old == new).count();
        voice.truncate(kept);
        ids[kept..].iter().for_each(|&id| voice.push_given(id));
        voice.close_line();
        Ok(self)
    }

    /// Its settings, with the seed from which its random numbers would go on as they do.
    pub fn sampling(&mut self) -> Sampling {
        self.voice().state.sampling()
    }

    /// Goes on with other settings, and from the start of their seed.
    pub fn set_sampling(&mut self, sampling: Sampling) -> Result<&mut Self, Error> {
        sampling.validate()?;
        self.voice().state.set_sampling(sampling);
        Ok(self)
    }

    /// Begins a line that goes on from the text so far. Read the last one first.
    pub fn speak(&mut self, line: Line) {
        self.voice().begin_line(line);
    }

    /// The characters of the line that have passed the rules and have not been read. Those that are not taken stay.
    /// A speaker with 512 unread tokens waits.
    pub fn read(&mut self) -> impl Iterator<Item = char> + use<'_, 'a> {
        core::iter::from_fn(|| self.read_if(|_| true))
    }

    /// Reads as many whole characters as fit in `buffer`.
    pub fn read_into<'b>(&mut self, buffer: &'b mut [u8]) -> &'b str {
        let mut len = 0;
        while let Some(character) = self.read_if(|character| len + character.len_utf8() <= buffer.len()) {
            len += character.encode_utf8(&mut buffer[len..]).len();
        }
        str::from_utf8(&buffer[..len]).unwrap_or_default()
    }

    /// The tokens of the line that have passed the rules since the last call. They are kept only as long as their text
    /// is unread, so call it before each [`read`](Self::read).
    pub fn read_tokens(&mut self) -> &[u32] {
        let Voice { state, tokens, .. } = self.voice();
        let end = match state.status() {
            Status::Stopped(super::Stop::Length) => state.len,
            _ if state.line.limit <= state.line.start => state.line.start.token,
            _ => state.line.limit.tokens_before().min(state.len),
        };
        let first = core::mem::replace(&mut state.line.taken, end);
        tokens.get(first as usize..end as usize).unwrap_or_default()
    }

    /// Begins to score `text`, of up to 512 tokens, as what comes next. The speaker's own text stays as it is. Its
    /// line must be over, and read.
    pub fn start_score(&mut self, text: &str) -> Result<(), Error> {
        const TOO_LONG: Error = Error::Rule("a text that is scored must have no more than 512 tokens");
        if self.next_unread().is_some() || self.status() == Status::Speaking {
            return Err(Error::Rule("a speaker scores a text only once its line is over and has been read"));
        } else if text.len() > MOST_UNREAD * LONGEST_TOKEN {
            return Err(TOO_LONG);
        }
        self.check(text)?;
        // The tokens wait after the text's end, where an empty text first gets its start token.
        let mut count = 0;
        self.encode(text, &mut |voice, id| {
            if count < MOST_UNREAD {
                voice.tokens[voice.len().max(1) + count] = id;
            }
            count += 1;
        })?;
        if count > MOST_UNREAD {
            return Err(TOO_LONG);
        }
        let mut voice = self.voice();
        voice.close_line();
        if voice.len() == 0 && count > 0 {
            voice.push(voice.tokenizer.start_id());
            voice.state.scored = 1;
        }
        (voice.state.unscored, voice.state.line.drawn, voice.state.log_probability) = (count as u32, count as u32, 0.0);
        voice.state.set_status(if count == 0 { Status::Scored } else { Status::Scoring });
        Ok(())
    }

    /// The score, once it is ready.
    pub fn score(&mut self) -> Option<Score> {
        let state = self.voice().state;
        let score = Score { log_probability: state.log_probability, tokens: state.line.drawn as usize };
        (state.status() == Status::Scored).then_some(score)
    }

    /// The tokens that the model sees.
    pub fn window(&mut self) -> &[u32] {
        let voice = self.voice();
        let seen = voice.seen();
        &voice.tokens[seen]
    }

    /// The logits of the next token. Unlike the rest, this does all the work at once. It ends a line.
    pub fn logits(&mut self) -> &[f32] {
        self.closed_voice();
        self.catch_up()
    }

    pub(super) fn voice(&mut self) -> Voice<'_> {
        self.voices.get(self.index)
    }

    /// Runs every token that waits.
    pub(super) fn catch_up(&mut self) -> &mut [f32] {
        self.voice().start_text();
        while !self.run_alone(usize::MAX) {}
        self.engine.logits()
    }

    /// Runs up to `most` of the tokens that wait. Returns whether there are logits.
    pub(super) fn run_alone(&mut self, most: usize) -> bool {
        let mut voice = self.voices.get(self.index);
        let pending = voice.pending();
        let count = pending.len().min(most).min(self.engine.options.prefill_batch);
        let (ids, wants_logits) = (&voice.tokens[pending.start..][..count], count == pending.len());
        self.engine.run(Pass { ids, speakers: &[self.index as u32], starts: &[voice.state.cached] }, wants_logits);
        voice.state.cached += count as u32;
        wants_logits
    }

    /// With no line, and with an open space made a token.
    fn closed_voice(&mut self) -> Voice<'_> {
        let mut voice = self.voice();
        voice.interrupt();
        if let (1.., Some(space)) = (core::mem::take(&mut voice.state.has_open_space), voice.tokenizer.id(' ')) {
            voice.push_given(space);
        }
        voice
    }

    fn check(&self, text: &str) -> Result<(), Error> {
        if self.engine.options.unknown == Unknown::Skip { Ok(()) } else { self.voices.tokenizer.check(text) }
    }

    /// Ends a line, and encodes `text` after any open space, which joins its first word.
    fn encode(&mut self, mut text: &str, take: &mut dyn FnMut(&mut Voice, u32)) -> Result<(), Error> {
        let (mut voice, mut joined) = (self.voices.get(self.index), [b' '; 64]);
        voice.interrupt();
        let (tokenizer, scratch) =
            (voice.tokenizer, &mut cast_slice_mut(&mut self.scratch)[..word_scratch_len(LONGEST_WORD)]);
        let mut first_word = "";
        if voice.state.has_open_space != 0 {
            let start = text.get(..text.floor_char_boundary(joined.len() - 1)).unwrap_or_default();
            let len = tokenizer.find_added(start, Specials::AsText).map_or(start.len(), |(place, _)| place.start);
            joined[1..=len].copy_from_slice(&start.as_bytes()[..len]);
            first_word = tokenizer.words(str::from_utf8(&joined[..=len]).unwrap_or(" ")).next().unwrap_or(" ");
            text = text.get(first_word.len() - 1..).unwrap_or_default();
        }
        [first_word, text]
            .iter()
            .try_for_each(|part| tokenizer.encode_in(part, Specials::AsText, scratch, |id| take(&mut voice, id)))
    }

    fn read_if(&mut self, fits: impl FnOnce(char) -> bool) -> Option<char> {
        let (character, next) = self.next_unread().filter(|&(character, _)| fits(character))?;
        self.voice().state.line.shown = next;
        Some(character)
    }

    fn next_unread(&mut self) -> Option<(char, Place)> {
        let voice = self.voice();
        voice.text().at(voice.state.line.shown).ok().filter(|&(_, next)| next <= voice.state.line.limit)
    }
}
