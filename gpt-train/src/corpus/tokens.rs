//! Text as tokens. For a character model it stays UTF-8 and is tokenized a window at a time, so that a corpus takes no
//! more memory than its files, whatever its alphabet.

use std::iter;
use std::ops::Range;

use rayon::iter::Either;

/// The byte offset of every such character is kept.
const MARK_EVERY: usize = 256;

/// A text whose tokens can be reached by index.
///
/// A *place* is where a token is kept: a byte of the text for characters, or else the token's index.
pub struct Tokens {
    text: String,
    count: usize,
    index: Index,
    /// The id of a new line, which in a list is always a token of its own.
    new_line: u32,
}

enum Index {
    /// `ids` is by code point.
    Characters {
        marks: Vec<usize>,
        ids: Vec<u32>,
    },
    Ids(Vec<u32>),
}

/// The characters that occur in `texts`, in rising order.
pub fn alphabet<'a>(texts: impl IntoIterator<Item = &'a str>) -> Vec<char> {
    let mut seen = vec![false; char::MAX as usize + 1];
    texts.into_iter().flat_map(str::chars).for_each(|character| seen[character as usize] = true);
    ('\0'..=char::MAX).filter(|&character| seen[character as usize]).collect()
}

impl Tokens {
    /// A token for each character. `alphabet` must have them all, in rising order.
    pub fn of_characters(text: String, alphabet: &[char]) -> Self {
        let mut ids = vec![0; alphabet.last().map_or(0, |&last| last as usize + 1)];
        (0..).zip(alphabet).for_each(|(id, &character)| ids[character as usize] = id);
        let (mut marks, mut rest) = (Vec::new(), text.chars());
        while !rest.as_str().is_empty() {
            marks.push(text.len() - rest.as_str().len());
            rest.nth(MARK_EVERY - 1);
        }
        let new_line = ids.get(usize::from(b'\n')).copied().unwrap_or(0);
        Self { count: text.chars().count(), text, index: Index::Characters { marks, ids }, new_line }
    }

    /// A text that has been encoded.
    pub fn of_ids(text: String, ids: Vec<u32>, new_line: u32) -> Self {
        Self { text, count: ids.len(), index: Index::Ids(ids), new_line }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The whole text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its lines, without the empty ones.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.text.split('\n').filter(|item| !item.is_empty())
    }

    /// The ids from the token `start` on.
    pub fn ids_from(&self, start: usize) -> impl Iterator<Item = u32> {
        let Index::Characters { marks, .. } = &self.index else { return self.ids_at(start) };
        let mut rest = marks.get(start / MARK_EVERY).map_or("", |&mark| &self.text[mark..]).chars();
        if let Some(last_skipped) = (start % MARK_EVERY).checked_sub(1) {
            rest.nth(last_skipped);
        }
        self.ids_at(self.text.len() - rest.as_str().len())
    }

    /// The ids of the tokens in `range`.
    pub fn ids(&self, range: Range<usize>) -> Vec<u32> {
        self.ids_from(range.start).take(range.len()).collect()
    }

    /// How many tokens after the token `start` each new line among the next `len` is.
    pub fn new_lines(&self, start: usize, len: usize) -> impl Iterator<Item = usize> {
        self.ids_from(start).take(len).enumerate().filter(|&(_, id)| id == self.new_line).map(|(index, _)| index)
    }

    /// How many places there are.
    pub fn places(&self) -> usize {
        if let Index::Ids(ids) = &self.index { ids.len() } else { self.text.len() }
    }

    /// In a list, the places of the new lines that come before an item, from `first` on.
    pub fn item_places(&self, first: usize) -> impl Iterator<Item = usize> {
        (first..self.places() - 1).filter(|&place| match &self.index {
            Index::Characters { .. } => self.text.as_bytes()[place] == b'\n',
            Index::Ids(ids) => ids[place] == self.new_line,
        })
    }

    /// The new line at `place`, and the item after it.
    pub fn item_at(&self, place: usize) -> impl Iterator<Item = u32> {
        iter::once(self.new_line).chain(self.ids_at(place + 1).take_while(|&id| id != self.new_line))
    }

    /// The tokens of a list's longest item.
    pub fn longest_item(&self) -> usize {
        let lengths = self.ids_at(0).scan(0, |len, id| {
            *len = if id == self.new_line { 0 } else { *len + 1 };
            Some(*len)
        });
        lengths.max().unwrap_or(0)
    }

    fn ids_at(&self, place: usize) -> impl Iterator<Item = u32> {
        match &self.index {
            Index::Characters { ids, .. } => {
                Either::Left(self.text[place..].chars().map(|character| ids[character as usize]))
            }
            Index::Ids(ids) => Either::Right(ids[place..].iter().copied()),
        }
    }
}
