//! Finds the files that `--data` names.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use ignore::WalkBuilder;

use super::Source;
use crate::events::LOG_START;
use crate::show::REPORT_START;

/// How much of a file is searched for a zero byte, which marks it as binary. Git looks as far.
const SNIFFED: u64 = 8_000;

/// The text files among some paths.
#[derive(Debug, Default)]
pub struct Files {
    /// In a fixed order.
    pub paths: Vec<PathBuf>,
    /// What folders held besides.
    pub skipped: Skipped,
}

/// What was passed over. A hidden or ignored folder counts as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Skipped {
    pub hidden: usize,
    pub ignored: usize,
    pub binary: usize,
}

impl Files {
    /// A file that is named is taken. A folder gives its files, except hidden, ignored and binary ones.
    pub fn find(source: &Source) -> Result<Self> {
        let mut files = Self::default();
        for path in &source.paths {
            if path.is_dir() { files.walk(path, source.encoding)? } else { files.paths.push(path.clone()) }
        }
        Ok(files)
    }

    fn walk(&mut self, folder: &Path, encoding: Option<&'static Encoding>) -> Result<()> {
        let mut walk = WalkBuilder::new(folder);
        // Only rules inside the folder count, so that it gives the same corpus wherever it stands.
        walk.parents(false).git_global(false).git_exclude(false).require_git(false).sort_by_file_name(Ord::cmp);
        // What the walk leaves out is what its folders list and it does not yield.
        let (mut listed, mut yielded) = (0_usize, 0);
        for entry in walk.build() {
            let entry = entry.with_context(|| format!("cannot read the folder {}", folder.display()))?;
            let (path, cannot_read) = (entry.path(), || format!("cannot read {}", entry.path().display()));
            yielded += usize::from(entry.depth() > 0);
            if entry.depth() == 0 || entry.file_type().is_some_and(|kind| kind.is_dir()) {
                for child in fs::read_dir(path).with_context(cannot_read)? {
                    let is_hidden = child.with_context(cannot_read)?.file_name().as_encoded_bytes().starts_with(b".");
                    *(if is_hidden { &mut self.skipped.hidden } else { &mut listed }) += 1;
                }
            } else {
                match kind_of(path, encoding).with_context(cannot_read)? {
                    Kind::Text => self.paths.push(path.to_owned()),
                    Kind::OurOutput => self.skipped.ignored += 1,
                    Kind::Binary => self.skipped.binary += 1,
                }
            }
        }
        self.skipped.ignored += listed.saturating_sub(yielded);
        Ok(())
    }
}

enum Kind {
    Text,
    /// A log or a report. One that a run wrote into its corpus's folder must not change the corpus.
    OurOutput,
    Binary,
}

fn kind_of(path: &Path, encoding: Option<&'static Encoding>) -> std::io::Result<Kind> {
    if !path.is_file() {
        return Ok(Kind::Binary);
    }
    let mut start = Vec::new();
    File::open(path)?.take(SNIFFED).read_to_end(&mut start)?;
    let encoding = Encoding::for_bom(&start).map(|(marked, _)| marked).or(encoding);
    Ok(if [LOG_START, REPORT_START].iter().any(|ours| start.starts_with(ours.as_bytes())) {
        Kind::OurOutput
    } else if start.contains(&0) && !encoding.is_some_and(|encoding| [UTF_16LE, UTF_16BE].contains(&encoding)) {
        Kind::Binary
    } else {
        Kind::Text
    })
}
