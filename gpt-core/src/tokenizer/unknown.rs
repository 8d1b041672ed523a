//! The characters of a text that a tokenizer has no id for.

use core::fmt;

/// The first distinct characters of a text that a tokenizer does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UnknownCharacters {
    first: [char; 24],
    count: u8,
    more: bool,
}

impl UnknownCharacters {
    /// In the order of the text.
    pub fn as_slice(&self) -> &[char] {
        &self.first[..self.count.into()]
    }

    pub(super) fn insert(&mut self, character: char) {
        if self.as_slice().contains(&character) {
            return;
        }
        match self.first.get_mut(usize::from(self.count)) {
            Some(free) => (*free, self.count) = (character, self.count + 1),
            None => self.more = true,
        }
    }
}

impl fmt::Display for UnknownCharacters {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, character) in self.as_slice().iter().enumerate() {
            write!(f, "{}{character:?}", if index == 0 { "" } else { ", " })?;
        }
        f.write_str(if self.more { " and more" } else { "" })
    }
}
