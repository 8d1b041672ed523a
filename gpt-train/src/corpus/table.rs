//! Records in CSV.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, ensure};
use csv::{ReaderBuilder, StringRecord};

use super::Template;

/// Gives `add` the text of each row under the header.
pub fn read(mut text: impl BufRead, template: &Template, mut add: impl FnMut(&str)) -> Result<()> {
    // The delimiter is the one under which the header has most of the template's fields.
    let start = text.fill_buf()?;
    let header_under = |delimiter| ReaderBuilder::new().delimiter(delimiter).from_reader(start).headers().cloned();
    let headers = b"|\t;,".map(|delimiter| (delimiter, header_under(delimiter).unwrap_or_default()));
    let fields_found = |header: &StringRecord| template.names().filter_map(|name| column(header, name)).count();
    let (delimiter, header) =
        headers.iter().max_by_key(|(_, header)| fields_found(header)).context("it has no header")?;
    let is_padded = header.len() > 1 && header.iter().skip(1).all(|title| title.starts_with(' '));

    let strict =
        Strict { source: text, delimiter: *delimiter, is_padded, place: Place::FieldStart, line: 1, opened: 1 };
    let mut table = ReaderBuilder::new().delimiter(*delimiter).flexible(true).from_reader(strict.chain(&b"\n"[..]));
    let header = table.headers()?.clone();
    let missing = |name| format!("line 1: the header has no field {name:?}, only {:?}", Vec::from_iter(&header));
    let columns = template.names().map(|name| column(&header, name).with_context(|| missing(name)));
    let (columns, mut row) = (columns.collect::<Result<Vec<_>>>()?, StringRecord::new());
    while table.read_record(&mut row)? {
        if !row.as_slice().trim().is_empty() {
            // Counted back from the row's end, since its own position is before any empty lines above it.
            let line = || table.position().line() - 1 - row.as_slice().matches('\n').count() as u64;
            ensure!(
                row.len() == header.len(),
                "line {}: it has {} fields, and the header {}",
                line(),
                row.len(),
                header.len()
            );
            add(&template.fill(|field, _| Ok(row[columns[field]].into()))?);
        }
    }
    Ok(())
}

fn column(header: &StringRecord, name: &str) -> Option<usize> {
    let titles = || header.iter().map(|title| title.trim().trim_matches('"'));
    titles().position(|title| title == name).or_else(|| titles().position(|title| title.eq_ignore_ascii_case(name)))
}

/// Stands before the CSV parser, which lets a stray quote swallow the rows after it without a word.
/// It also drops the space after each delimiter in a file that has them, which would hide a field's quotes.
struct Strict<R> {
    source: R,
    delimiter: u8,
    is_padded: bool,
    place: Place,
    line: u64,
    /// The line of the last opening quote.
    opened: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    AfterDelimiter,
    FieldStart,
    Plain,
    Quoted,
    AfterQuote,
}

impl<R: Read> Read for Strict<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let stray =
            |line| io::Error::other(format!("line {line}: a field starts with a quote, and does not end with one"));
        let (len, mut kept) = (self.source.read(buffer)?, 0);
        if len == 0 {
            return if self.place == Place::Quoted { Err(stray(self.opened)) } else { Ok(0) };
        }
        for index in 0..len {
            let (byte, before) = (buffer[index], self.place);
            let is_padding = self.is_padded && before == Place::AfterDelimiter && byte == b' ';
            self.place = match (before, byte) {
                (Place::Quoted, b'"') => Place::AfterQuote,
                (Place::Quoted, _) | (Place::AfterQuote, b'"') => Place::Quoted,
                _ if byte == self.delimiter => Place::AfterDelimiter,
                _ if byte == b'\n' || is_padding => Place::FieldStart,
                (Place::AfterQuote, _) => return Err(stray(self.opened)),
                (Place::AfterDelimiter | Place::FieldStart, b'"') => {
                    self.opened = self.line;
                    Place::Quoted
                }
                _ => Place::Plain,
            };
            self.line += u64::from(byte == b'\n');
            buffer[kept] = byte;
            kept += usize::from(!is_padding);
        }
        if kept == 0 { self.read(buffer) } else { Ok(kept) }
    }
}
