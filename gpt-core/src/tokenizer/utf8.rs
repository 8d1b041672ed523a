//! Puts characters together from bytes that come one at a time.

/// The bytes of a character that is not finished. There may be none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Start {
    bytes: [u8; 4],
    len: usize,
}

impl Start {
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The first character of `bytes`, with the mark of its last byte. Bytes that cannot become one give U+FFFD, as in
/// `String::from_utf8_lossy`.
#[inline]
pub fn first_character<Mark: Copy>(bytes: impl Iterator<Item = (u8, Mark)>) -> Result<(char, Mark), Start> {
    let (mut start, mut last) = (Start::default(), None);
    for (byte, mark) in bytes {
        if byte.is_ascii() && last.is_none() {
            return Ok((byte.into(), mark));
        }
        (start.bytes[start.len], start.len) = (byte, start.len + 1);
        match str::from_utf8(start.as_bytes()) {
            Ok(text) => return Ok((text.chars().next().unwrap_or_default(), mark)),
            // The byte that broke a character may be, or start, another.
            Err(error) if error.error_len().is_some() => {
                return Ok((char::REPLACEMENT_CHARACTER, last.unwrap_or(mark)));
            }
            Err(_) => last = Some(mark),
        }
    }
    Err(start)
}

/// The characters of `bytes`, but for one that is unfinished at the end.
pub fn characters(bytes: impl Iterator<Item = u8>) -> impl Iterator<Item = char> {
    let (mut bytes, mut unused) = (bytes.fuse(), None);
    core::iter::from_fn(move || {
        let (mut count, mut last) = (0, None);
        let counted = unused.take().into_iter().chain(&mut bytes).map(|byte| {
            (count, last) = (count + 1, Some(byte));
            (byte, count)
        });
        let (character, used) = first_character(counted).ok()?;
        unused = last.filter(|_| used < count);
        Some(character)
    })
}

#[cfg(test)]
mod tests {
    use std::string::String;
    use std::vec::Vec;

    use super::*;
    use crate::Random;

    #[test]
    fn any_bytes_give_what_the_standard_library_makes_of_them() {
        let (mut random, bytes) = (Random::new(0), b"a\x80\x9f\xa0\xbf\xc0\xc3\xe0\xe2\xed\xf0\xf4\xff");
        for _ in 0..5_000 {
            let text: Vec<u8> = (0..8).map(|_| bytes[random.below(bytes.len())]).chain(*b".").collect();
            assert_eq!(String::from_iter(characters(text.iter().copied())), String::from_utf8_lossy(&text));
        }
    }
}
