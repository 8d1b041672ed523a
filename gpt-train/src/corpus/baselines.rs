//! The losses that counting alone reaches, for a model's to stand beside.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Corpus;

/// Nats a token, with add-one smoothing.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Baselines {
    /// Every token is as likely as any other.
    pub uniform: f64,
    /// Each token is as likely as it is frequent.
    pub unigram: f64,
    /// Each token is as likely as it is frequent after the one before it.
    pub bigram: f64,
}

/// Pairs of ids below this are counted in a table, and the rare others in a map.
const TABLE_SIDE: usize = 2_048;

impl Baselines {
    /// Counts on the training split, and scores every token but the first of each of `windows`.
    pub fn measure(corpus: &Corpus, windows: &[Vec<u32>]) -> Self {
        let vocab = corpus.vocabulary.size();
        let scored =
            || windows.iter().flat_map(|window| window.array_windows().map(|&[a, b]| (a as usize, b as usize)));
        let (side, mut singles) = (vocab.min(TABLE_SIDE), vec![0_u64; vocab]);
        let mut table = vec![0_u64; side * side];
        let mut others: FxHashMap<_, u64> = scored().filter(|&(a, b)| a.max(b) >= side).map(|pair| (pair, 0)).collect();

        let mut last = None;
        for id in corpus.train.ids_from(0).map(|id| id as usize) {
            singles[id] += 1;
            match last.replace(id) {
                Some(before) if id.max(before) < side => table[before * side + id] += 1,
                Some(before) => others.get_mut(&(before, id)).into_iter().for_each(|count| *count += 1),
                None => {}
            }
        }

        let surprise = |count: u64, total: u64| ((total + vocab as u64) as f64 / (count + 1) as f64).ln();
        let mean = |loss: &dyn Fn((usize, usize)) -> f64| scored().map(loss).sum::<f64>() / scored().count() as f64;
        let pairs = |a: usize, b: usize| if a.max(b) < side { table[a * side + b] } else { others[&(a, b)] };
        Self {
            uniform: (vocab as f64).ln(),
            unigram: mean(&|(_, b)| surprise(singles[b], corpus.train.count() as u64)),
            bigram: mean(&|(a, b)| surprise(pairs(a, b), singles[a] - u64::from(last == Some(a)))),
        }
    }
}
