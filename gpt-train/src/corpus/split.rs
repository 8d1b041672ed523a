//! Decides which text is trained on and which is held out, as the text streams in.

use gpt_core::{Random, hash_item, normalize};

/// Documents are grouped until they hold this many bytes, so that no piece of validation text is a mere scrap.
const LEAST_GROUP: usize = 2_560;

/// In running text, the end of each document, or of each group of small ones, is held out.
/// In a list, an item's hash decides, so that equal items fall on the same side.
pub struct Splitter {
    val_fraction: f64,
    lines: bool,
    train: String,
    validation: String,
    /// Where in `train` the open group starts.
    group_start: usize,
    /// The start of an item whose line has not ended yet.
    open_item: String,
    item_count: usize,
}

impl Splitter {
    pub fn new(val_fraction: f64, lines: bool) -> Self {
        let start = || String::from(if lines { "\n" } else { "" });
        Self {
            val_fraction,
            lines,
            train: start(),
            validation: start(),
            group_start: 0,
            open_item: String::new(),
            item_count: 0,
        }
    }

    pub fn begin_document(&mut self) {
        if self.lines {
            return self.end_item();
        }
        if self.train.len() > self.group_start && !self.train.ends_with('\n') {
            self.train.push('\n');
        }
        if self.train.len() - self.group_start >= LEAST_GROUP {
            self.end_group();
        }
    }

    /// `text` must be normalized.
    pub fn add_text(&mut self, text: &str) {
        if !self.lines {
            return self.train.push_str(text);
        }
        for line in text.split_inclusive('\n') {
            self.open_item.push_str(line);
            if line.ends_with('\n') {
                self.end_item();
            }
        }
    }

    /// A record is a document of its own, or one item.
    pub fn add_record(&mut self, record: &str) {
        self.begin_document();
        let record = normalize(record);
        if self.lines { self.add_text(&record.replace('\n', " ")) } else { self.add_text(&record) }
    }

    /// The training and the validation split, and how many items they hold.
    pub fn finish(mut self) -> ([String; 2], usize) {
        if self.lines {
            self.end_item()
        } else {
            self.end_group()
        }
        ([self.train, self.validation], self.item_count)
    }

    fn end_item(&mut self) {
        let item = self.open_item.trim();
        if !item.is_empty() {
            // A branch, because the filter of known items draws from the same hash.
            let is_held_out = f64::from(Random::new(hash_item(item)).branch(0).uniform()) < self.val_fraction;
            (if is_held_out { &mut self.validation } else { &mut self.train }).extend([item, "\n"]);
            self.item_count += 1;
        }
        self.open_item.clear();
    }

    fn end_group(&mut self) {
        let group = &self.train[self.group_start..];
        let characters = group.chars().count();
        let held_out = characters - ((1.0 - self.val_fraction) * characters as f64) as usize;
        let mut kept = group.chars();
        kept.by_ref().rev().take(held_out).for_each(drop);
        let cut = self.group_start + kept.as_str().len();
        self.validation.push_str(&self.train[cut..]);
        self.train.truncate(cut);
        self.group_start = cut;
    }
}
