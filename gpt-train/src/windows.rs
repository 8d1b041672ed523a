//! Cuts a corpus into the windows that are trained on or measured.

use std::iter;
use std::ops::Range;

use gpt_core::Random;

use crate::corpus::{Corpus, Tokens};
use crate::recipe::{Order, Recipe, Stream};

/// The windows of a text that is measured.
#[derive(Clone, Copy)]
pub struct Scored<'a> {
    /// The text.
    pub tokens: &'a Tokens,
    /// In a list, a window holds whole items where it can.
    pub lines: bool,
    /// The most tokens that a window predicts.
    pub context: usize,
}

impl Scored<'_> {
    /// Each window starts with the last token of the one before, so every token but the first is predicted once.
    pub fn all(self) -> impl Iterator<Item = Range<usize>> {
        iter::successors(self.window_at(0), move |before| self.window_at(before.end - 1))
    }

    /// All windows or, if they would predict more than `most` tokens, an evenly spaced part.
    pub fn at_most(self, most: usize) -> Vec<Range<usize>> {
        if self.tokens.count() <= most + 1 {
            return self.all().collect();
        }
        let (whole, kept) = ((self.tokens.count() - 1) / self.context, (most / self.context).max(1));
        let starts = (0..kept).map(|index| (index as u64 * whole as u64 / kept as u64) as usize * self.context);
        let next_item = |start| self.tokens.new_lines(start, if self.lines { self.context } else { 0 }).next();
        starts.filter_map(|start| self.window_at(start + next_item(start).unwrap_or(0))).collect()
    }

    fn window_at(self, start: usize) -> Option<Range<usize>> {
        let mut len = (self.tokens.count() - start).min(self.context + 1);
        if self.lines {
            len = self.tokens.new_lines(start, len).filter(|&index| index > 0).last().map_or(len, |index| index + 1);
        }
        (len >= 2).then_some(start..start + len)
    }
}

/// The tokens that some windows predict.
pub fn predicted(windows: &[Vec<u32>]) -> usize {
    windows.iter().map(|window| window.len() - 1).sum()
}

/// The training batches. Each depends on the seed and its step alone.
pub struct Batches<'a> {
    corpus: &'a Corpus,
    recipe: Recipe,
    context: usize,
    /// The epoch that was last drawn from, with its number.
    epoch: Option<(usize, Epoch)>,
}

/// The windows of one pass over the training split.
enum Epoch {
    /// Where each window starts.
    Text(Vec<usize>),
    /// The places of the new lines before the items, shuffled; and for each window, its first item and how many
    /// of that item's tokens it skips.
    List { items: Vec<usize>, windows: Vec<(usize, usize)> },
}

impl<'a> Batches<'a> {
    /// The training split must be longer than `context`.
    pub fn new(corpus: &'a Corpus, recipe: Recipe, context: usize) -> Self {
        Self { corpus, recipe, context, epoch: None }
    }

    /// The equally long windows of `step`, which predict `batch × context` tokens.
    pub fn at(&mut self, step: usize) -> Vec<Vec<u32>> {
        self.cut_to(self.recipe.window_length(step, self.context), step)
    }

    /// The text of `step`, in windows that each predict `length` tokens. That must divide the context.
    pub fn cut_to(&mut self, length: usize, step: usize) -> Vec<Vec<u32>> {
        let batch = self.recipe.batch;
        let whole: Vec<_> = (step * batch..(step + 1) * batch).map(|index| self.window(index)).collect();
        whole.iter().flat_map(|ids| ids.windows(length + 1).step_by(length).map(<[u32]>::to_vec)).collect()
    }

    fn window(&mut self, index: usize) -> Vec<u32> {
        let (Corpus { train, lines, .. }, context) = (self.corpus, self.context);
        let (random, text_at) = (self.recipe.random(Stream::Order), |start| train.ids(start..start + context + 1));
        if self.recipe.order == Order::Random {
            let mut random = random.branch(index as u64);
            if !lines {
                return text_at(random.below(train.count() - context));
            }
            // The next item from any place on. After the last comes the first.
            let places = iter::repeat_with(|| train.item_places(random.below(train.places())).next().unwrap_or(0));
            return places.flat_map(|place| train.item_at(place)).take(context + 1).collect();
        }

        // Running text takes one window fewer than would fit, which leaves room for the epoch's offset.
        let per_epoch = if *lines { (train.count() - 1) / context } else { (train.count() / context - 1).max(1) };
        let (number, index) = (index / per_epoch, index % per_epoch);
        self.epoch.take_if(|(drawn, _)| *drawn != number);
        let draw = if *lines { Epoch::of_list } else { Epoch::of_text };
        match &self
            .epoch
            .get_or_insert_with(|| (number, draw(train, context, per_epoch, random.branch(number as u64))))
            .1
        {
            Epoch::Text(starts) => text_at(starts[index]),
            Epoch::List { items, windows } => {
                let (first, skipped) = windows[index];
                let items = items[first..].iter().chain(items);
                items.flat_map(|&place| train.item_at(place)).skip(skipped).take(context + 1).collect()
            }
        }
    }
}

impl Epoch {
    fn of_text(train: &Tokens, context: usize, count: usize, mut random: Random) -> Self {
        let offset = random.below(train.count() - count * context);
        Self::Text(shuffled((0..count).map(|window| offset + window * context).collect(), random))
    }

    /// The shuffled list is cut every `context` tokens, and each cut moves back to the start of its item.
    fn of_list(train: &Tokens, context: usize, count: usize, random: Random) -> Self {
        let items = shuffled(train.item_places(0).collect(), random);
        let (mut windows, mut position) = (Vec::with_capacity(count + 1), 0);
        for (index, &place) in items.iter().enumerate() {
            let end = position + train.item_at(place).count();
            while windows.len() * context < end {
                // Deep inside a long item the cut stays, or the item's end would never be learned.
                let skipped = windows.len() * context - position;
                windows.push((index, if skipped < context / 2 { 0 } else { skipped }));
            }
            position = end;
        }
        Self::List { items, windows }
    }
}

fn shuffled<T>(mut items: Vec<T>, mut random: Random) -> Vec<T> {
    (1..items.len()).rev().for_each(|last| items.swap(last, random.below(last + 1)));
    items
}
