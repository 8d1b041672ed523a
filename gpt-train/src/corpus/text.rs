//! Turns bytes into normalized text, a piece at a time, so that no second copy of a file is held.

use std::io::{self, BufRead, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

const PIECE: u64 = 1 << 20;

pub struct TextReader<R> {
    source: DecodeReaderBytes<R, Vec<u8>>,
    /// The one that the user named, unless that is UTF-8.
    encoding: Option<&'static Encoding>,
    /// Bytes that have been read and are not yet in a piece.
    pending: Vec<u8>,
    /// Where in the source they start.
    offset: usize,
    piece: String,
    /// How much of the piece `BufRead` has handed out.
    consumed: usize,
}

impl<R: Read> TextReader<R> {
    /// A byte order mark counts for more than `encoding`.
    pub fn new(source: R, encoding: Option<&'static Encoding>) -> Self {
        let encoding = encoding.filter(|&encoding| encoding != UTF_8);
        let mut decoder = DecodeReaderBytesBuilder::new();
        let source = decoder.encoding(encoding).bom_override(true).utf8_passthru(encoding.is_none()).build(source);
        Self { source, encoding, pending: Vec::new(), offset: 0, piece: String::new(), consumed: 0 }
    }

    pub fn next_piece(&mut self) -> io::Result<Option<&str>> {
        let len = self.read_to_a_safe_cut()?;
        let text = str::from_utf8(&self.pending[..len]).map_err(|error| {
            let at = self.offset + error.valid_up_to();
            io::Error::other(format!("it is not UTF-8 at byte {at}: name its encoding, as in --encoding windows-1252"))
        })?;
        if let Some(at) = text.find('\0').map(|at| self.offset + at) {
            return Err(io::Error::other(format!("byte {at} is zero: it is not text, or needs --encoding utf-16le")));
        }
        if let Some(encoding) = self.encoding.filter(|_| text.contains(char::REPLACEMENT_CHARACTER)) {
            return Err(io::Error::other(format!("it is not valid {}: check --encoding", encoding.name())));
        }
        gpt_core::normalize(text).as_ref().clone_into(&mut self.piece);
        self.pending.drain(..len);
        (self.offset, self.consumed) = (self.offset + len, 0);
        Ok((len > 0).then_some(&self.piece))
    }

    /// Returns how many of the pending bytes can be normalized without those after them.
    fn read_to_a_safe_cut(&mut self) -> io::Result<usize> {
        loop {
            let old = self.pending.len();
            if (self.source.by_ref().take(PIECE).read_to_end(&mut self.pending)? as u64) < PIECE {
                return Ok(self.pending.len());
            }
            let mut pairs = self.pending[old..].array_windows();
            if let Some(last) = pairs.rposition(|[before, after]| after.is_ascii() && *before != b'\r') {
                return Ok(old + last + 1);
            }
        }
    }
}

impl<R: Read> BufRead for TextReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.piece.len() && self.next_piece()?.is_some() {}
        Ok(&self.piece.as_bytes()[self.consumed..])
    }

    fn consume(&mut self, len: usize) {
        self.consumed += len;
    }
}

impl<R: Read> Read for TextReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cut_between_pieces_changes_the_text() {
        for shift in 0..9 {
            let text = "x".repeat(shift) + &"e\u{301}\r\n漢\r".repeat(PIECE as usize / 8);
            let found = io::read_to_string(TextReader::new(text.as_bytes(), None)).unwrap();
            assert!(found == gpt_core::normalize(&text), "shifted by {shift}");
        }
    }

    #[test]
    fn a_bad_byte_is_found_at_its_offset_in_the_file() {
        let bytes = [&b"\xef\xbb\xbf"[..], &b"a\r\n".repeat(PIECE as usize), b"\xe9"].concat();
        let error = io::read_to_string(TextReader::new(&bytes[..], None)).unwrap_err();
        assert!(error.to_string().contains(&format!("at byte {}:", bytes.len() - 1)), "{error}");
    }
}
