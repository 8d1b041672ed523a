//! All that belongs to one speaker but its cache: its tokens, and how far they have got.
//!
//! It is plain data, so that it can lie in the caller's memory, and be forked and saved as words.
//!
//! When the window is full, its older half is dropped and the cache is filled again from the rest. That suits every
//! kind of positions, costs one batched token for each decoded one, and makes the state a function of the tokens.

use core::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::text::{Place, Text};
use crate::{Isa, Random, Sampling, Status, Tokenizer};

/// The most tokens that can be drawn and not yet read, or be scored at once.
pub const MOST_UNREAD: usize = 512;
/// The last tokens that the repetition penalty sees, and in which a blocked word may begin before a line does.
pub const RECENT: usize = 64;
pub const MOST_BANS: usize = 64;
pub const STATE_LEN: usize = size_of::<State>() / size_of::<u32>();

/// A number that is called a token here is an index into the speaker's tokens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct State {
    pub len: u32,
    /// The token at which the cache starts, and how many it holds.
    pub cache_start: u32,
    pub cached: u32,
    /// A place in [`Status::ALL`].
    status: u32,
    /// The text ends in a space that is no token yet, or that the first token of its line has brought.
    pub has_open_space: u32,

    random: [u32; 2],
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,

    pub line: LineState,
    /// The tokens after `len` that are still to be scored, and those before it that have been.
    pub unscored: u32,
    pub scored: u32,
    pub log_probability: f32,

    pub ban_count: u32,
    /// A token, and an id that it must not be drawn as again.
    pub bans: [[u32; 2]; MOST_BANS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LineState {
    pub min_tokens: u32,
    pub max_tokens: u32,
    pub is_item: u32,
    pub drawn: u32,
    /// The text has been read up to `shown`, and may be up to `limit`.
    pub start: Place,
    pub shown: Place,
    pub limit: Place,
    /// The tokens have been read up to this one.
    pub taken: u32,
    /// The rules are done with the text before this token, and whether that text ends inside a word.
    pub checked: u32,
    pub is_after_word: u32,
    /// How often it has backed up since `checked` last moved.
    pub rejects: u32,
}

pub struct Voice<'v> {
    pub state: &'v mut State,
    /// Room for all of them.
    pub tokens: &'v mut [u32],
    pub window: usize,
    pub tokenizer: &'v Tokenizer<'v>,
    /// For the sampler.
    pub isa: Isa,
}

impl State {
    pub fn status(&self) -> Status {
        Status::ALL.get(self.status as usize).copied().unwrap_or(Status::Idle)
    }

    pub fn set_status(&mut self, status: Status) {
        self.status = Status::ALL.iter().take_while(|&&other| other != status).count() as u32;
    }

    /// Its seed is the random generator's present state.
    pub fn sampling(&self) -> Sampling {
        let Self { temperature, top_p, min_p, repeat_penalty, random: [low, high], .. } = *self;
        let seed = u64::from(low) | u64::from(high) << 32;
        Sampling { temperature, top_k: self.top_k as usize, top_p, min_p, repeat_penalty, seed }
    }

    pub fn set_sampling(&mut self, Sampling { temperature, top_k, top_p, min_p, repeat_penalty, seed }: Sampling) {
        (self.temperature, self.top_p, self.min_p, self.repeat_penalty) = (temperature, top_p, min_p, repeat_penalty);
        (self.top_k, self.random) = (top_k.try_into().unwrap_or(u32::MAX), [seed as u32, (seed >> 32) as u32]);
    }

    /// The next random number.
    pub fn uniform(&mut self) -> f32 {
        let mut random = Random::new(self.sampling().seed);
        let number = random.uniform();
        self.set_sampling(Sampling { seed: random.seed(), ..self.sampling() });
        number
    }

    pub fn bans(&self) -> &[[u32; 2]] {
        &self.bans[..self.ban_count as usize]
    }

    pub fn retain_bans(&mut self, keep: impl Fn(u32) -> bool) {
        for index in 0..core::mem::take(&mut self.ban_count) as usize {
            self.bans[self.ban_count as usize] = self.bans[index];
            self.ban_count += u32::from(keep(self.bans[index][0]));
        }
    }
}

impl<'v> Voice<'v> {
    /// The words that one takes.
    pub fn memory_len(window: usize) -> usize {
        STATE_LEN + Self::most_tokens(window) + MOST_UNREAD + 1
    }

    /// With so many tokens there is always a period of them to drop.
    pub fn most_tokens(window: usize) -> usize {
        window.max(RECENT) + window.div_ceil(2) + MOST_UNREAD + 2
    }

    pub fn new(memory: &'v mut [u32], window: usize, tokenizer: &'v Tokenizer<'v>, isa: Isa) -> Self {
        let (state, tokens) = memory.split_at_mut(STATE_LEN);
        Self { state: &mut cast_slice_mut(state)[0], tokens, window, tokenizer, isa }
    }

    pub fn len(&self) -> usize {
        self.state.len as usize
    }

    pub fn text(&self) -> Text<'_> {
        Text { tokens: &self.tokens[..self.len()], tokenizer: self.tokenizer }
    }

    /// The tokens that the model sees.
    pub fn seen(&self) -> Range<usize> {
        self.len().saturating_sub(self.window).next_multiple_of(self.period())..self.len()
    }

    /// Those of them that must run before there are logits, which is the last one at least.
    pub fn pending(&mut self) -> Range<usize> {
        let (seen, state) = (self.seen(), &mut *self.state);
        if state.cache_start as usize != seen.start {
            (state.cache_start, state.cached) = (seen.start as u32, 0);
        }
        state.cached = state.cached.min(seen.len().saturating_sub(1) as u32);
        seen.start + state.cached as usize..seen.end
    }

    pub fn push(&mut self, id: u32) {
        self.tokens[self.len()] = id;
        self.state.len += 1;
        if self.len() >= Self::most_tokens(self.window) {
            self.compact();
        }
    }

    /// Appends a token that is no part of a line.
    pub fn push_given(&mut self, id: u32) {
        self.close_line();
        self.push(id);
    }

    pub fn truncate(&mut self, len: usize) {
        self.state.len = len as u32;
        self.state.cached = self.state.cached.min(self.state.len.saturating_sub(self.state.cache_start));
    }

    /// Leaves nothing to read or to check.
    pub fn close_line(&mut self) {
        let (line, end) = (&mut self.state.line, Place::at(self.state.len));
        (line.start, line.shown, line.limit, line.taken, line.checked) = (end, end, end, end.token, end.token);
    }

    /// Drops the tokens that nothing can come back to. They go by whole periods, so that the window moves as before.
    pub fn compact(&mut self) {
        let (period, state) = (self.period(), &mut *self.state);
        let lowest = state.line.checked.min(state.line.shown.token).min(state.len - state.scored) as usize;
        let count = lowest.saturating_sub(self.window.max(RECENT) + 1) / period * period;
        move_down(&mut self.tokens[..(state.len + state.unscored) as usize], count);

        let (count, line) = (count as u32, &mut state.line);
        if state.cache_start < count {
            state.cached = 0;
        }
        if line.start.token < count {
            line.start = Place::at(count);
        }
        let places =
            [&mut line.start.token, &mut line.shown.token, &mut line.limit.token, &mut line.taken, &mut line.checked];
        let bans = state.bans[..state.ban_count as usize].iter_mut().map(|[token, _]| token);
        for token in [&mut state.len, &mut state.cache_start].into_iter().chain(places).chain(bans) {
            *token = token.saturating_sub(count);
        }
    }

    /// How far the window moves at a time.
    fn period(&self) -> usize {
        self.window.div_ceil(2)
    }
}

/// Moves all but the first `count` words to the front. `copy_within` would bring 1.5 KB of `memmove` into firmware.
pub fn move_down(words: &mut [u32], count: usize) {
    (count..words.len()).for_each(|from| words.swap(from - count, from));
}
