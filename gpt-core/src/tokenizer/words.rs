//! Cuts text into the words that BPE merges within, as GPT-2's pattern does:
//!
//! ```text
//! 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
//! ```

pub const OTHER: u32 = 0;
pub const LETTER: u32 = 1;
pub const NUMBER: u32 = 2;
pub const SPACE: u32 = 3;
/// A word of its own, before which the text counts as ended: a digit, where digits are split.
pub const ALONE: u32 = 4;
/// An accent or a vowel sign. The pattern takes it for any other character, though it is part of a written word.
pub const MARK: u32 = 5;

pub const CLASS_BITS: u32 = 3;
const ASCII: usize = 128;

/// The class of each ASCII character. Then, for each run of other characters of one class, its first code point
/// above its class. They are in the image, so that a program holds no Unicode tables. A character model has only
/// its own characters' classes.
#[derive(Clone, Copy, Debug)]
pub struct Classes<'a>(pub &'a [u32]);

impl Classes<'_> {
    /// The bytes of the word at `start`. Nothing, at the end of the text.
    #[inline]
    pub fn word_len(self, text: &str, start: usize) -> Option<usize> {
        let (ascii, bytes) = (self.0.first_chunk::<ASCII>()?, text.as_bytes());
        let at = |index: usize| match *bytes.get(index)? {
            byte @ ..0x80 => Some((ascii[usize::from(byte)], 1)),
            _ => self.beyond_ascii(text, index),
        };
        let (mut class, mut len) = at(start)?;
        match bytes[start..] {
            [b'\'', b's' | b't' | b'm' | b'd', ..] => return Some(2),
            [b'\'', b'r' | b'v', b'e', ..] | [b'\'', b'l', b'l', ..] => return Some(3),
            [b' ', ..] => class = at(start + 1).map(|(next, _)| next).filter(|&next| next != ALONE).unwrap_or(class),
            _ if class == ALONE => return Some(len),
            _ => {}
        }
        if class == LETTER && cfg!(feature = "alloc") {
            len += bytes[start + len..].first_chunk().map_or(0, ascii_letters);
        }
        let mut last = 0;
        while let Some((next, next_len)) = at(start + len) {
            if next != class {
                // The last of several spaces is left for the next word.
                return Some(if class == SPACE && next != ALONE { len - last } else { len });
            }
            (len, last) = (len + next_len, next_len);
        }
        Some(len)
    }

    /// Whether it is a letter, a number or a mark.
    pub fn is_in_word(self, character: char) -> bool {
        matches!(self.of(character), LETTER | NUMBER | ALONE | MARK)
    }

    /// The class and the length of the character at `index`.
    fn beyond_ascii(self, text: &str, index: usize) -> Option<(u32, usize)> {
        let character = text.get(index..)?.chars().next()?;
        Some((Some(self.of(character)).filter(|&class| class != MARK).unwrap_or(OTHER), character.len_utf8()))
    }

    fn of(self, character: char) -> u32 {
        let (ascii, runs) = self.0.split_at(ASCII.min(self.0.len()));
        let run = || runs[..runs.partition_point(|run| run >> CLASS_BITS <= character.into())].last();
        ascii.get(character as usize).or_else(run).map_or(OTHER, |run| run % (1 << CLASS_BITS))
    }
}

/// How many of them are ASCII letters, from the first on. It has no branch to mispredict at the end of a word.
#[inline]
fn ascii_letters(bytes: &[u8; 8]) -> usize {
    let (word, each) = (u64::from_le_bytes(*bytes), |byte: u8| u64::from_ne_bytes([byte; 8]));
    let small = (word | each(0x20)) & each(0x7f);
    let are_letters = (small + each(0x80 - b'a')) & !(small + each(0x7f - b'z')) & !word;
    (!are_letters & each(0x80)).trailing_zeros() as usize / 8
}
