//! What a line must not say: stop strings, blocked words, and characters that are not allowed.

use bytemuck::{cast_slice, cast_slice_mut};
use gpt_kernels::Memory;

use super::voice::move_down;
use crate::{Error, Tokenizer};

/// In characters. With four bytes each they still fit in half of what a speaker can hold back.
const LONGEST_RULE: usize = 60;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Stop,
    Blocked,
    Allowed,
}

/// The rules of all the lines of a [`Generator`](crate::Generator). They are kept in its memory, in the room that
/// [`Options::rules_len`](crate::Options::rules_len) sets aside. After an error, the entries before the one that
/// failed are in force.
pub struct Rules<'a> {
    tokenizer: Tokenizer<'a>,
    /// Two bits for each token: whether it may be drawn, and whether even strictly. Then the entries, each as its length and its characters.
    /// Then, from the end down, where each entry is, in the order of their kinds and characters.
    memory: Memory<'a>,
    entries_end: usize,
    counts: [usize; 3],
}

/// The entries of one kind that start with the characters so far, the shortest first.
#[derive(Clone, Copy)]
pub(super) struct Candidates<'r> {
    words: &'r [u32],
    places: &'r [u32],
    depth: usize,
}

impl<'a> Rules<'a> {
    /// The room that the entries of `text` take, as a stop string, as blocked words or as allowed characters.
    pub fn room_for(text: &str) -> usize {
        3 * text.chars().count()
    }

    /// Ends a line where this would begin. It is case-sensitive, and up to 60 characters long.
    pub fn stop(&mut self, text: &str) -> Result<&mut Self, Error> {
        self.insert(Kind::Stop, text.chars())?;
        Ok(self.refreshed())
    }

    /// Blocks each line of `words`: a whole word or phrase of up to 60 characters, in any letter case and with any
    /// white space between its words. Its accents must be composed as the model's are, which is NFC. In scripts that
    /// have no spaces, such as Chinese, it is blocked wherever it stands.
    pub fn block(&mut self, words: &str) -> Result<&mut Self, Error> {
        let tokenizer = self.tokenizer;
        for line in words.split(['\n', '\r']) {
            let (word, mut last) =
                (line.trim_matches(|character| character == '\u{feff}' || tokenizer.fold(character) == ' '), '\0');
            let folded = word
                .chars()
                .map(|character| tokenizer.fold(character))
                .filter(move |&character| is_new(&mut last, character));
            if !word.is_empty() {
                self.insert(Kind::Blocked, folded)?;
            }
        }
        Ok(self)
    }

    /// Allows these characters. Once any is allowed, no other is.
    pub fn allow(&mut self, characters: &str) -> Result<&mut Self, Error> {
        let inserted = characters.chars().try_for_each(|character| self.insert(Kind::Allowed, [character].into_iter()));
        self.refreshed();
        inserted.map(|()| self)
    }

    /// Removes them all.
    pub fn clear(&mut self) -> &mut Self {
        (self.entries_end, self.counts) = (mask_len(self.tokenizer.vocab()), [0; 3]);
        self
    }

    pub(super) fn memory_len(vocab: usize, rules_len: usize) -> usize {
        mask_len(vocab) + rules_len
    }

    pub(super) fn new(tokenizer: Tokenizer<'a>, memory: Memory<'a>) -> Self {
        Self { tokenizer, memory, entries_end: mask_len(tokenizer.vocab()), counts: [0; 3] }
    }

    pub(super) fn candidates(&self, kind: Kind) -> Candidates<'_> {
        let (words, kind) = (cast_slice(&self.memory), kind as usize);
        let first = words.len() - self.counts[kind..].iter().sum::<usize>();
        Candidates { words, places: &words[first..][..self.counts[kind]], depth: 0 }
    }

    pub(super) fn allows(&self, character: char) -> bool {
        let allowed = self.candidates(Kind::Allowed);
        allowed.is_empty() || !allowed.after(character).is_empty()
    }

    /// Whether these first bytes could become a character that may be drawn.
    pub(super) fn allows_start(&self, bytes: &[u8]) -> bool {
        self.counts[Kind::Allowed as usize] == 0 || self.any_drawable(|character| character.starts_with(bytes))
    }

    /// Rules out the tokens that have a character that is not allowed after their first `skipped` bytes. Unless it
    /// `is_strict`, what could be part of a line's end stays: the check of the text refuses that anywhere else.
    pub(super) fn mask(&self, logits: &mut [f32], skipped: usize, is_strict: bool) {
        let mask: &[u32] = cast_slice(&self.memory);
        for (id, logit) in logits.iter_mut().enumerate().take_while(|_| self.counts[Kind::Allowed as usize] > 0) {
            let may_be_drawn = match skipped {
                0 => mask[id / 16] >> (2 * (id % 16) + usize::from(is_strict)) & 1 == 1,
                _ => *logit > f32::NEG_INFINITY && self.may_draw(id as u32, skipped, is_strict),
            };
            if !may_be_drawn {
                *logit = f32::NEG_INFINITY;
            }
        }
    }

    fn any_drawable(&self, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        let entries = [Kind::Allowed, Kind::Stop].into_iter().flat_map(|kind| self.candidates(kind).entries());
        let mut characters = entries.flatten().filter_map(|&code| char::from_u32(code)).chain(['\n']);
        characters.any(|character| is_wanted(character.encode_utf8(&mut [0; 4]).as_bytes()))
    }

    fn may_draw(&self, id: u32, skipped: usize, is_strict: bool) -> bool {
        let stops = || self.candidates(Kind::Stop).entries().flatten();
        let may_end = |character: char| character == '\n' || stops().any(|&code| code == u32::from(character));
        let may_draw = |character| self.allows(character) || !is_strict && may_end(character);
        let token = self.tokenizer.token(id);
        let mut chunks = token.get(skipped..).unwrap_or_default().utf8_chunks();
        self.tokenizer.is_end(id)
            || !token.is_empty()
                && chunks.all(|chunk| {
                    let part = chunk.invalid();
                    chunk.valid().chars().all(may_draw)
                        && (part.is_empty()
                            || self.any_drawable(|bytes| bytes.windows(part.len()).any(|run| run == part)))
                })
    }

    fn refreshed(&mut self) -> &mut Self {
        let vocab = if self.counts[Kind::Allowed as usize] > 0 { self.tokenizer.vocab() as u32 } else { 0 };
        for first in (0..vocab).step_by(16) {
            let of_token = |id| u32::from(self.may_draw(id, 0, true)) << 1 | u32::from(self.may_draw(id, 0, false));
            let bits = (first..vocab.min(first + 16)).rfold(0, |bits, id| bits << 2 | of_token(id));
            cast_slice_mut(&mut self.memory)[first as usize / 16] = bits;
        }
        self
    }

    fn insert(&mut self, kind: Kind, characters: impl Iterator<Item = char> + Clone) -> Result<(), Error> {
        let len = characters.clone().take(LONGEST_RULE + 1).count();
        if !(1..=LONGEST_RULE).contains(&len) {
            return Err(Error::Rule("a stop string or a blocked word must have from 1 to 60 characters"));
        }
        let candidates = self.candidates(kind);
        let order = |entry: &[u32]| entry.iter().copied().cmp(characters.clone().map(u32::from));
        let Err(rank) = candidates.places.binary_search_by(|&place| order(candidates.entry(place))) else {
            return Ok(());
        };

        let words: &mut [u32] = cast_slice_mut(&mut self.memory);
        let (place, first) = (self.entries_end, words.len() - self.counts.iter().sum::<usize>());
        if place + 1 + len >= first {
            return Err(Error::Rule("there is no more room for rules: raise rules_len"));
        }
        words[place] = len as u32;
        words[place + 1..].iter_mut().zip(characters).for_each(|(word, character)| *word = character.into());
        let before = self.counts[..kind as usize].iter().sum::<usize>() + rank;
        move_down(&mut words[first - 1..first + before], 1);
        words[first - 1 + before] = place as u32;
        (self.entries_end, self.counts[kind as usize]) = (place + 1 + len, self.counts[kind as usize] + 1);
        Ok(())
    }
}

impl<'r> Candidates<'r> {
    pub fn is_empty(self) -> bool {
        self.places.is_empty()
    }

    /// Those that go on with `character`.
    pub fn after(self, character: char) -> Self {
        let (next, code) = (|&place: &u32| self.entry(place).get(self.depth).copied(), Some(character.into()));
        let places = &self.places[self.places.partition_point(|place| next(place) < code)..];
        Self { places: &places[..places.partition_point(|place| next(place) == code)], depth: self.depth + 1, ..self }
    }

    /// Whether one of them has no more characters.
    pub fn has_whole(self) -> bool {
        self.places.first().is_some_and(|&place| self.entry(place).len() == self.depth)
    }

    fn entries(self) -> impl Iterator<Item = &'r [u32]> {
        self.places.iter().map(move |&place| self.entry(place))
    }

    fn entry(self, place: u32) -> &'r [u32] {
        &self.words[place as usize + 1..][..self.words[place as usize] as usize]
    }
}

fn mask_len(vocab: usize) -> usize {
    vocab.div_ceil(16)
}

/// Whether a character counts after the `last` one. A run of spaces counts once.
pub(super) fn is_new(last: &mut char, character: char) -> bool {
    core::mem::replace(last, character) != ' ' || character != ' '
}
