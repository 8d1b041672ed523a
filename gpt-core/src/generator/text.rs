//! Reads tokens as characters, which may begin in one token and end in another.

use bytemuck::{Pod, Zeroable};

use crate::Tokenizer;
use crate::tokenizer::{Start, first_character};

/// A byte of a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Place {
    pub token: u32,
    pub byte: u32,
}

impl Place {
    pub fn at(token: u32) -> Self {
        Self { token, byte: 0 }
    }

    /// How many tokens have a byte before it.
    pub fn tokens_before(self) -> u32 {
        self.token + u32::from(self.byte > 0)
    }
}

#[derive(Clone, Copy)]
pub struct Text<'t> {
    pub tokens: &'t [u32],
    pub tokenizer: &'t Tokenizer<'t>,
}

impl Text<'_> {
    /// The character at `place` and the place after it; or, at the end, the bytes of one that is not finished.
    pub fn at(self, place: Place) -> Result<(char, Place), Start> {
        first_character(self.bytes(place))
    }

    /// Each byte, with the place after it. That after a token's last byte is the next token's start.
    fn bytes(self, mut place: Place) -> impl Iterator<Item = (u8, Place)> {
        core::iter::from_fn(move || {
            loop {
                let token = self.tokenizer.token(*self.tokens.get(place.token as usize)?);
                let byte = token.get(place.byte as usize).copied();
                let is_last = place.byte as usize >= token.len().saturating_sub(1);
                place = if is_last { Place::at(place.token + 1) } else { Place { byte: place.byte + 1, ..place } };
                if let Some(byte) = byte {
                    return Some((byte, place));
                }
            }
        })
    }
}
