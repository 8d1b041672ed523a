//! A speaker as a few hundred bytes: its state and its last tokens, as LEB128 numbers. The cache follows from those.
//!
//! The numbers are a version, a fingerprint of the model and the options, the state up to its last ban, the tokens,
//! and a checksum of all before it.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::text::Place;
use super::voice::{MOST_BANS, MOST_UNREAD, STATE_LEN, State, Voice};
use super::{Speaker, Status};
use crate::{Choice, Error, Part};

const VERSION: u32 = 1;
/// The words of a state before its bans.
const FIXED_LEN: usize = STATE_LEN - 2 * MOST_BANS;

impl Speaker<'_> {
    /// The most bytes that [`save`](Self::save) can write.
    pub fn most_saved_len(&self) -> usize {
        5 * (3 + Voice::memory_len(self.voices.window))
    }

    /// Writes all that it needs to go on with the same text, even from the middle of a line. Returns the length.
    /// The [`Rules`](super::Rules) are not part of it.
    pub fn save(&mut self, to: &mut [u8]) -> Result<usize, Error> {
        let (fingerprint, mut voice) = (self.fingerprint(), self.voice());
        voice.compact();
        let mut state = [*voice.state];
        (state[0].cache_start, state[0].cached) = (0, 0);
        let used: &[u32] = &cast_slice(&state)[..FIXED_LEN + 2 * voice.state.bans().len()];
        let tokens = &voice.tokens[..voice.len() + voice.state.unscored as usize];
        let numbers = || [VERSION, fingerprint].into_iter().chain(used.iter().chain(tokens).copied());
        let bytes = || numbers().chain([hash(numbers())]).flat_map(encode);
        let needed = bytes().count();
        let to = to.get_mut(..needed).ok_or(Error::Buffer { needed })?;
        to.iter_mut().zip(bytes()).for_each(|(slot, byte)| *slot = byte);
        Ok(needed)
    }

    /// Becomes the speaker that was saved, from the same model, window and type of cache. Steps then read its text
    /// again. After an error nothing has changed.
    pub fn restore(&mut self, saved: &[u8]) -> Result<(), Error> {
        const DAMAGED: Error = Error::Saved("it is damaged, or cut short");
        let mut numbers = saved.split_inclusive(|byte| byte & 0x80 == 0).map(decode);
        if numbers.clone().next() != Some(VERSION) {
            return Err(Error::Saved("it is not a saved speaker, or a later release saved it"));
        }
        if numbers.next_back() != Some(hash(numbers.clone())) {
            return Err(DAMAGED);
        }
        if numbers.nth(1) != Some(self.fingerprint()) {
            return Err(Error::Saved("it is of another model, window or type of cache"));
        }

        let mut state = [State::zeroed()];
        let mut fill = |words: &mut [u32]| {
            words.iter_mut().zip(&mut numbers).map(|(word, number)| *word = number).count() == words.len()
        };
        let is_whole = fill(&mut cast_slice_mut(&mut state)[..FIXED_LEN]);
        let [mut state] = state;
        let bans = state.bans.get_mut(..state.ban_count as usize);
        let is_whole = is_whole && bans.is_some_and(|bans| fill(bans.as_flattened_mut()));
        let (vocab, voice) = (self.model().config().vocab, self.voice());
        let has_tokens = numbers.clone().count() as u64 == u64::from(state.len) + u64::from(state.unscored);
        if !(is_whole
            && has_tokens
            && is_sound(&state, voice.window)
            && numbers.clone().all(|id| (id as usize) < vocab))
        {
            return Err(DAMAGED);
        }
        *voice.state = state;
        voice.tokens.iter_mut().zip(numbers).for_each(|(token, id)| *token = id);
        Ok(())
    }

    /// The last norm's gains tell models apart, and do not change with how a release packs them.
    fn fingerprint(&self) -> u32 {
        let (model, options) = (self.model(), self.engine.options);
        let sizes =
            [model.config().vocab, model.parameters(), model.dtype().index(), options.window, options.cache.index()];
        let gains = model.weights().norm(Part::FinalNorm, 0).gain.iter().map(|gain| gain.to_bits());
        hash(sizes.map(|size| size as u32).into_iter().chain(gains))
    }
}

/// Whether it keeps all that the code relies on.
fn is_sound(state: &State, window: usize) -> bool {
    let (len, line, status) = (state.len, &state.line, state.status());
    let is_near = |token: u32| token <= len && ((len - token) as usize) <= MOST_UNREAD;
    let is_scoring = state.unscored > 0 && state.scored <= len && len > 0 && is_near(len - state.scored);
    (len as usize) < Voice::most_tokens(window)
        && (state.cache_start, state.cached) == (0, 0)
        && state.has_open_space <= 1
        && state.sampling().validate().is_ok()
        && [line.checked, line.shown.token].into_iter().all(is_near)
        && [line.start, line.limit].into_iter().all(|place| place <= Place { token: len, byte: 1 })
        && if status == Status::Scoring {
            let base = len - state.scored.min(len);
            is_scoring
                && (state.unscored as usize) <= MOST_UNREAD + usize::from(base == 0) - state.scored as usize
                && [line.start, line.shown, line.limit] == [Place::at(base); 3]
                && line.checked == base
        } else {
            (state.unscored, state.scored) == (0, 0)
        }
        && (status != Status::Speaking || line.start.token.max(line.checked) > 0 && line.drawn < line.max_tokens)
}

/// FNV-1a, over whole numbers.
fn hash(numbers: impl Iterator<Item = u32>) -> u32 {
    numbers.fold(0x811c_9dc5, |hash, number| (hash ^ number).wrapping_mul(0x0100_0193))
}

fn encode(number: u32) -> impl Iterator<Item = u8> {
    let rests = core::iter::successors(Some(number), |rest| Some(rest >> 7).filter(|&rest| rest > 0));
    rests.map(|rest| rest as u8 & 0x7f | if rest > 0x7f { 0x80 } else { 0 })
}

fn decode(bytes: &[u8]) -> u32 {
    bytes.iter().rfold(0, |number, byte| number << 7 | u32::from(byte & 0x7f))
}
