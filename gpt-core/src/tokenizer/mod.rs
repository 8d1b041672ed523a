//! Turns text into token ids and back: a token for each character, or byte-level BPE.

#[cfg(feature = "alloc")]
mod encoder;
mod merges;
mod tables;
mod unknown;
mod utf8;
#[cfg(feature = "safetensors")]
mod vocabulary;
mod words;

use core::ops::Range;

#[cfg(feature = "alloc")]
pub use encoder::Encoder;
pub use merges::scratch_len;
use tables::Tables;
pub use unknown::UnknownCharacters;
pub use utf8::{Start, first_character};
#[cfg(feature = "safetensors")]
pub use vocabulary::{AddedToken, Bpe, OwnedTokenizer, Vocabulary, spell, unspell};

use crate::Error;

/// In bytes.
pub const LONGEST_TOKEN: usize = 1_024;

/// What becomes of a special token, such as `<|endoftext|>`, that is written out in a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Specials {
    /// It is text like any other, so that nobody can type their way out of a prompt.
    #[default]
    AsText,
    /// It is that token.
    AsTokens,
}

/// Turns text into token ids and back. It borrows its tables from a model's image.
#[derive(Clone, Copy, Debug)]
pub struct Tokenizer<'a> {
    tables: Tables<'a>,
}

impl<'a> Tokenizer<'a> {
    pub(crate) fn from_words(words: &'a [u32]) -> Option<Self> {
        Some(Self { tables: Tables::check(words)? })
    }

    #[cfg(feature = "safetensors")]
    pub(crate) fn as_words(&self) -> &'a [u32] {
        self.tables.whole
    }

    /// How many ids there are.
    pub fn vocab(&self) -> usize {
        self.tables.token_starts.len() - 1
    }

    /// The character of each id, unless the tokens are BPE's.
    pub fn alphabet(&self) -> Option<&'a [char]> {
        Some(self.tables.alphabet).filter(|alphabet| !alphabet.is_empty())
    }

    /// The bytes of a token, which in BPE need not be whole characters. An unknown id has those of U+FFFD.
    pub fn token(&self, id: u32) -> &'a [u8] {
        match self.tables.token_starts.get(id as usize..) {
            Some(&[start, end, ..]) => &self.tables.token_bytes[start as usize..end as usize],
            _ => "\u{fffd}".as_bytes(),
        }
    }

    /// The token that is this one character, if there is one. In BPE only ASCII is looked up.
    pub fn id(&self, character: char) -> Option<u32> {
        match self.alphabet() {
            Some(alphabet) => alphabet.binary_search(&character).ok().map(|id| id as u32),
            None => self.tables.byte_id(u8::try_from(character).ok().filter(u8::is_ascii)?),
        }
    }

    /// What stands before a text that has no prompt: the model's own start token, or else a new line, a space or 0.
    pub fn start_id(&self) -> u32 {
        self.tables.start.first().copied().or(self.id('\n')).or(self.id(' ')).unwrap_or(0)
    }

    /// What stands before an item of a list: a new line.
    pub fn line_id(&self) -> u32 {
        self.id('\n').unwrap_or(self.start_id())
    }

    /// The tokens with which the model ends its text.
    pub fn ends(&self) -> &'a [u32] {
        self.tables.ends
    }

    /// Whether the model ends its text with this token.
    pub fn is_end(&self, id: u32) -> bool {
        self.tables.ends.contains(&id)
    }

    /// One form for both cases of a letter that the model can write, and for all white space.
    pub(crate) fn fold(&self, character: char) -> char {
        let found = self.tables.cases.binary_search_by_key(&character.into(), |[capital, _]| *capital);
        found.ok().and_then(|at| char::from_u32(self.tables.cases[at][1])).unwrap_or(character)
    }

    /// Whether a character that the model can write is a letter, a number or a mark.
    pub(crate) fn is_in_word(&self, character: char) -> bool {
        self.tables.classes.is_in_word(character)
    }

    /// Whether it can encode the character.
    pub fn knows(&self, character: char) -> bool {
        self.alphabet().is_none() || self.id(character).is_some()
    }

    /// Refuses a text with characters that it cannot encode, and lists them.
    pub fn check(&self, text: &str) -> Result<(), Error> {
        let mut unknown = UnknownCharacters::default();
        if self.alphabet().is_some() {
            text.chars().filter(|&character| !self.knows(character)).for_each(|character| unknown.insert(character));
        }
        if unknown.as_slice().is_empty() { Ok(()) } else { Err(Error::UnknownCharacters(unknown)) }
    }

    /// The ids of `text`, in which special tokens stay text. For much text, or many, use an [`Encoder`].
    #[cfg(feature = "alloc")]
    pub fn encode(&self, text: &str) -> Result<alloc::vec::Vec<u32>, Error> {
        let mut ids = alloc::vec::Vec::new();
        Encoder::sized_for(*self, text.len()).encode(text, Specials::AsText, &mut ids).map(|()| ids)
    }

    /// Gives `emit` the ids of `text`, and allocates nothing. Characters that it does not know are left out.
    ///
    /// A word is encoded in pieces if it has more bytes than [`word_scratch_len`](crate::word_scratch_len) allows for
    /// `scratch`. Those decode to the same text, but may not be the usual ids.
    pub fn encode_in(
        &self,
        text: &str,
        specials: Specials,
        scratch: &mut [u32],
        mut emit: impl FnMut(u32),
    ) -> Result<(), Error> {
        let longest = merges::longest_word(scratch.len()).ok_or(Error::Memory { needed: scratch_len(1) })?;
        self.each_piece(text, specials, |piece| match piece {
            Piece::Token(id) => emit(id),
            Piece::Word(word) => {
                for part in text.as_bytes()[word].chunks(longest) {
                    merges::encode(&self.tables, part, scratch, &mut emit);
                }
            }
        });
        Ok(())
    }

    /// The text of `ids`. Bytes that are no UTF-8 give U+FFFD, and a character that is unfinished at the end gives
    /// nothing.
    pub fn decode<Ids: IntoIterator<Item = u32>>(self, ids: Ids) -> impl Iterator<Item = char> + use<'a, Ids> {
        utf8::characters(ids.into_iter().flat_map(move |id| self.token(id)).copied())
    }

    /// The words of a text that has no added tokens. BPE merges only within a word.
    pub fn words<'t>(&self, mut text: &'t str) -> impl Iterator<Item = &'t str> + use<'a, 't> {
        let classes = self.tables.classes;
        core::iter::from_fn(move || {
            let word;
            (word, text) = text.split_at_checked(classes.word_len(text, 0)?)?;
            Some(word)
        })
    }

    /// The place and the id of the first added token in `text`, and of those that start there the longest.
    pub fn find_added(&self, text: &str, specials: Specials) -> Option<(Range<usize>, u32)> {
        let counts = |&&[_, is_special]: &&[u32; 2]| is_special == 0 || specials == Specials::AsTokens;
        if !self.tables.added.iter().any(|added| counts(&added)) {
            return None;
        }
        let first_byte = |&[id, _]: &[u32; 2]| self.token(id).first().copied().unwrap_or(0);
        let first_bytes = first_byte(self.tables.added.first()?)..=first_byte(self.tables.added.last()?);
        let starts = text.bytes().enumerate().filter(|(_, byte)| first_bytes.contains(byte));
        starts.filter(|&(start, _)| text.is_char_boundary(start)).find_map(|(start, _)| {
            // They are in the order of their bytes, so those that match so far are a run, with the shortest first.
            let (mut run, mut found) = (self.tables.added, None);
            for (index, byte) in text.as_bytes()[start..].iter().enumerate() {
                let byte_of = |&[id, _]: &[u32; 2]| self.token(id).get(index);
                run = &run[run.partition_point(|added| byte_of(added) < Some(byte))..];
                run = &run[..run.partition_point(|added| byte_of(added) == Some(byte))];
                let Some(first) = run.first() else { break };
                let end = start + index + 1;
                if self.token(first[0]).len() == index + 1 && counts(&first) && text.is_char_boundary(end) {
                    found = Some((start..end, first[0]));
                }
            }
            found
        })
    }

    /// Cuts off a last space that BPE would have joined to the next word. A model has hardly seen it on its own, so
    /// a prompt goes on better if the next token is made to bring it.
    pub fn split_open_space<'t>(&self, prompt: &'t str) -> (&'t str, &'t str) {
        let joins_spaces = self.alphabet().is_none() && self.id(' ').is_some();
        prompt.strip_suffix(' ').filter(|_| joins_spaces).map_or((prompt, ""), |closed| (closed, " "))
    }

    #[inline]
    fn each_piece(&self, text: &str, specials: Specials, mut take: impl FnMut(Piece)) {
        if self.alphabet().is_some() {
            return text.chars().filter_map(|character| self.id(character)).for_each(|id| take(Piece::Token(id)));
        }
        let mut start = 0;
        // Unlike indexing, `get` brings no code for a panic's message into firmware.
        while let Some(rest) = text.get(start..) {
            let added = self.find_added(rest, specials);
            let before = added.as_ref().and_then(|(place, _)| text.get(..start + place.start)).unwrap_or(text);
            while let Some(len) = self.tables.classes.word_len(before, start) {
                take(Piece::Word(start..start + len));
                start += len;
            }
            let Some((place, id)) = added else { return };
            take(Piece::Token(id));
            start += place.len();
        }
    }
}

/// What a text is cut into.
enum Piece {
    Token(u32),
    /// Bytes of the text that are still to be merged.
    Word(Range<usize>),
}
