//! The user's text: found, decoded, normalized, split and tokenized.

mod baselines;
mod files;
mod records;
mod split;
mod subwords;
mod table;
mod text;
mod tokens;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use baselines::Baselines;
use encoding_rs::Encoding;
pub use files::{Files, Skipped};
use gpt_core::{OwnedTokenizer, Specials, Vocabulary};
pub use records::Template;
use split::Splitter;
use text::TextReader;
pub use tokens::Tokens;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Where a corpus is, and how to read it.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// Files and folders. `-` is standard input.
    pub paths: Vec<PathBuf>,
    /// For files that have no byte order mark. None is UTF-8.
    pub encoding: Option<&'static Encoding>,
    /// With one, the files hold records.
    pub template: Option<Template>,
    /// Each line, or each record, is an item of a list.
    pub lines: bool,
}

/// A corpus that has been read and split. In a list, each split starts with a new line and each item ends with one.
pub struct Text {
    /// What is learned from, and what is only measured on.
    splits: [String; 2],
    lines: bool,
    item_count: usize,
    /// The files that it came from.
    pub files: Files,
}

/// Text that is ready to train on.
pub struct Corpus {
    /// Its tokens.
    pub vocabulary: Vocabulary,
    /// Their tables.
    pub tokenizer: OwnedTokenizer,
    /// What is learned from.
    pub train: Tokens,
    /// What is only measured on.
    pub validation: Tokens,
    /// Whether it is a list of items.
    pub lines: bool,
    /// The items of both splits, if it is a list.
    pub item_count: usize,
    /// The files that it came from.
    pub files: Files,
}

impl Text {
    /// Reads `source`, and holds out `val_fraction` of it.
    pub fn read(source: &Source, val_fraction: f64) -> Result<Self> {
        let (files, mut splitter) = (Files::find(source)?, Splitter::new(val_fraction, source.lines));
        if source.template.is_none() {
            let bytes = files.paths.iter().filter_map(|path| path.metadata().ok()).map(|found| found.len()).sum();
            crate::memory::check(0, bytes, "give --data less text")?;
        }
        for path in &files.paths {
            read_file(path, source, &mut splitter).with_context(|| format!("cannot read {}", path.display()))?;
        }
        let ([train, validation], item_count) = splitter.finish();
        let named = source.paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
        let is_blank = train.trim().is_empty() && validation.trim().is_empty();
        ensure!(!is_blank, "the corpus is empty: there is no text in {named}");
        Ok(Self { splits: [train, validation], lines: source.lines, item_count, files })
    }

    /// The characters of both splits, in rising order.
    pub fn alphabet(&self) -> Vec<char> {
        tokens::alphabet(self.splits.iter().map(String::as_str))
    }

    /// A vocabulary of up to `size` tokens, from the training split.
    pub fn learn_bpe(&self, size: usize) -> Result<Vocabulary> {
        subwords::learn(&self.splits[0], size, self.lines)
    }
}

impl Corpus {
    /// Tokenizes `text`. An alphabet grows by the characters that it lacks, and no vocabulary is an empty alphabet.
    pub fn new(text: Text, vocabulary: Option<Vocabulary>, specials: Specials) -> Result<Self> {
        let mut vocabulary = vocabulary.unwrap_or(Vocabulary::Char { alphabet: Vec::new() });
        if let Vocabulary::Char { alphabet } = &mut vocabulary {
            *alphabet = BTreeSet::from_iter(alphabet.drain(..).chain(text.alphabet())).into_iter().collect();
        }
        let (tables, Text { splits, lines, item_count, files }) = (vocabulary.tokenizer()?, text);
        let tokenizer = tables.get();
        let new_line = lines.then(|| tokenizer.id('\n').context("--lines needs a token for a new line")).transpose()?;
        let [train, validation] = splits.map(|text| match tokenizer.alphabet() {
            Some(alphabet) => Ok(Tokens::of_characters(text, alphabet)),
            None => subwords::encode(&text, tokenizer, specials, new_line)
                .map(|ids| Tokens::of_ids(text, ids, new_line.unwrap_or(0))),
        });
        let (train, validation): (Tokens, Tokens) = (train?, validation?);
        if tokenizer.alphabet().is_none() {
            subwords::check_coverage(&train, tokenizer)?;
        }
        Ok(Self { train, validation, vocabulary, tokenizer: tables, lines, item_count, files })
    }

    /// What people call one of its tokens.
    pub fn unit(&self) -> &'static str {
        if matches!(self.vocabulary, Vocabulary::Char { .. }) { "character" } else { "token" }
    }

    /// The bytes of the tokens that `windows` predict.
    pub fn predicted_bytes(&self, windows: &[Vec<u32>]) -> usize {
        let tokenizer = self.tokenizer.get();
        windows.iter().flat_map(|window| &window[1..]).map(|&id| tokenizer.token(id).len()).sum()
    }

    /// Changes when either split does.
    pub fn fingerprint(&self) -> u64 {
        xxh3_64_with_seed(self.train.text().as_bytes(), xxh3_64(self.validation.text().as_bytes()))
    }

    /// The lines of both splits, without the empty ones.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        [&self.train, &self.validation].into_iter().flat_map(Tokens::items)
    }
}

fn read_file(path: &Path, source: &Source, splitter: &mut Splitter) -> Result<()> {
    let bytes: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut text = TextReader::new(bytes, source.encoding);
    if let Some(template) = &source.template {
        return records::read(text, path, template, |record| splitter.add_record(record));
    }
    splitter.begin_document();
    while let Some(piece) = text.next_piece()? {
        splitter.add_text(piece);
    }
    Ok(())
}
