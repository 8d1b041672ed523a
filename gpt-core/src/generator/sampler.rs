//! Draws a token from logits.

use bytemuck::cast_slice_mut;
use gpt_kernels::{Isa, greatest, into_odds};

use crate::Error;

/// How the next token is chosen. The penalty acts first, then the temperature, top-k, min-p, and top-p on what is left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of the last 64 tokens. 1 changes nothing.
    pub repeat_penalty: f32,
    /// Seeds the [`Random`](crate::Random) generator, of which each draw takes one number.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.8, top_k: 0, top_p: 1.0, min_p: 0.0, repeat_penalty: 1.0, seed: 0 }
    }
}

impl Sampling {
    /// Refuses settings that make no sense.
    pub fn validate(&self) -> Result<(), Error> {
        if !(self.temperature.is_finite() && self.temperature >= 0.0) {
            return Err(Error::Sampling("the temperature must be a number from 0 up"));
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return Err(Error::Sampling("top-p must be above 0 and at most 1"));
        }
        if !(0.0..=1.0).contains(&self.min_p) {
            return Err(Error::Sampling("min-p must be from 0 to 1"));
        }
        if !(self.repeat_penalty.is_finite() && self.repeat_penalty > 0.0) {
            return Err(Error::Sampling("the repetition penalty must be a number above 0"));
        }
        Ok(())
    }
}

/// Each token's odds, then the candidates' ids.
pub fn scratch_len(vocab: usize) -> usize {
    2 * vocab
}

/// `recent` are the tokens that are penalized, and `draw` is a random number in `[0, 1)`.
pub fn sample(
    isa: Isa,
    logits: &mut [f32],
    sampling: &Sampling,
    recent: &[u32],
    draw: f32,
    scratch: &mut [f32],
) -> u32 {
    let Sampling { temperature, top_k, top_p, min_p, repeat_penalty, .. } = *sampling;
    for (index, id) in recent.iter().enumerate().take_while(|_| repeat_penalty != 1.0) {
        let logit = &mut logits[*id as usize];
        if !recent[..index].contains(id) {
            *logit = if *logit > 0.0 { *logit / repeat_penalty } else { *logit * repeat_penalty };
        }
    }
    let top = greatest(isa, logits);
    let best = logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32;
    if temperature == 0.0 {
        return best;
    }

    let (odds, ids) = scratch.split_at_mut(logits.len());
    odds.copy_from_slice(logits);
    let mut total = into_odds(isa, odds, top, temperature.recip().min(f32::MAX));
    let (has_top_k, odds_of) = ((1..odds.len()).contains(&top_k), |id: &u32| odds[*id as usize]);
    // Most tokens can be ruled out without sorting them.
    let least = if has_top_k {
        // Each of k parts has a token that is this likely, but for the rounding of the odds.
        let parts = odds.chunks(odds.len() / top_k).take(top_k);
        min_p.max(0.999 * parts.fold(1.0, |least, part| greatest(isa, part).min(least)))
    } else if min_p > 0.0 {
        min_p
    } else {
        // Less likely ones cannot fill what top-p cuts off, even all together.
        (1.0 - top_p) * total / odds.len() as f32
    };
    let (ids, mut kept): (&mut [u32], _) = (cast_slice_mut(&mut ids[..odds.len()]), 0);
    for (id, &odds) in (0..).zip(&*odds) {
        ids[kept] = id;
        kept += usize::from(odds >= least);
    }
    let mut ids = &mut ids[..kept];
    if has_top_k {
        ids = likeliest(ids, logits, None, top_k as f32);
    }
    if top_p < 1.0 {
        if has_top_k || min_p > 0.0 {
            total = ids.iter().map(odds_of).sum();
        }
        ids = likeliest(ids, logits, Some(odds), top_p * total);
    }
    let target = draw * ids.iter().map(odds_of).sum::<f32>();
    let mut sum = 0.0;
    let passes_target = |id: &u32| {
        sum += odds_of(id);
        sum > target
    };
    ids.iter().copied().find(passes_target).unwrap_or(best)
}

/// Ties go to the lower id.
fn is_likelier(logits: &[f32], id: u32, other: u32) -> bool {
    let (logit, others) = (logits[id as usize], logits[other as usize]);
    (logit > others) | (logit == others) & (id < other)
}

/// The fewest likeliest of `ids` whose `odds` add up to `wanted`, or so many of them if there are no odds. This is
/// quickselect, so they come in no order.
fn likeliest<'a>(ids: &'a mut [u32], logits: &[f32], odds: Option<&[f32]>, mut wanted: f32) -> &'a mut [u32] {
    let weight = |id: u32| odds.map_or(1.0, |odds| odds[id as usize]);
    // Those before `start` are in, and those from `end` on are out.
    let (mut start, mut end) = (0, ids.len());
    while end - start > 1 {
        ids.swap(start.midpoint(end), end - 1);
        let (pivot, mut middle, mut sum) = (ids[end - 1], start, 0.0);
        for index in start..end - 1 {
            let (id, is_above) = (ids[index], is_likelier(logits, ids[index], pivot));
            ids.swap(index, middle);
            (middle, sum) = (middle + usize::from(is_above), sum + f32::from(u8::from(is_above)) * weight(id));
        }
        ids.swap(middle, end - 1);
        if middle > start && sum >= wanted {
            end = middle;
        } else {
            (start, wanted) = (middle + 1, wanted - sum - weight(pivot));
            end = if wanted > 0.0 { end } else { start };
        }
    }
    &mut ids[..end]
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn assert_frequencies(sampling: Sampling, weights: [f32; 5]) {
        const DRAWS: usize = 40_000;
        let (mut memory, mut counts) = ([0.0; 10], [0; 5]);
        let mut random = crate::Random::new(sampling.seed);
        for _ in 0..DRAWS {
            counts[sample(
                Isa::detect(),
                &mut PROBABILITIES.map(f32::ln),
                &sampling,
                &[1, 3, 1],
                random.uniform(),
                &mut memory,
            ) as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f32>();
            let deviation = (expected * (1.0 - expected) / DRAWS as f32).sqrt();
            assert!((count as f32 / DRAWS as f32 - expected).abs() <= 4.0 * deviation, "{sampling:?}: {counts:?}");
        }
    }

    #[test]
    fn temperature_sharpens_the_distribution() {
        let at = |temperature| Sampling { temperature, ..Sampling::default() };
        assert_frequencies(at(1.0), PROBABILITIES);
        assert_frequencies(at(0.5), PROBABILITIES.map(|p| p * p));
        assert_frequencies(at(1e-40), [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_frequencies(at(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn top_k_and_top_p_cut_the_tail() {
        let with = |top_k, top_p| Sampling { temperature: 1.0, top_k, top_p, seed: 1, ..Sampling::default() };
        assert_frequencies(with(2, 1.0), [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_frequencies(with(99, 1.0), PROBABILITIES);
        assert_frequencies(with(0, 0.75), [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_frequencies(with(0, 1e-9), [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_frequencies(with(3, 0.75), [0.0, 0.4, 0.0, 0.3, 0.0]);
    }

    #[test]
    fn min_p_cuts_the_unlikely_and_the_penalty_counts_each_recent_token_once() {
        let plain = Sampling { temperature: 1.0, ..Sampling::default() };
        assert_frequencies(Sampling { min_p: 0.3, ..plain }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_frequencies(Sampling { repeat_penalty: 2.0, ..plain }, [0.1, 0.4 * 0.4, 0.05, 0.3 * 0.3, 0.15]);
    }

    #[test]
    fn the_likeliest_are_those_that_sorting_finds() {
        let mut random = crate::Random::new(0);
        for len in 1..200 {
            // Small whole numbers have ties, and add up exactly.
            let odds = std::vec::Vec::from_iter((0..len).map(|_| (1 + random.below(20)) as f32));
            let (mut ids, wanted) = (std::vec::Vec::from_iter(0..len), (1 + random.below(12 * len as usize)) as f32);
            let (mut expected, mut sum) = (ids.clone(), 0.0);
            expected.sort_by(|&a, &b| odds[b as usize].total_cmp(&odds[a as usize]));
            expected.retain(|&id| {
                sum += odds[id as usize];
                sum - odds[id as usize] < wanted
            });
            let found = likeliest(&mut ids, &odds, Some(&odds), wanted);
            found.sort_unstable();
            expected.sort_unstable();
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn logits_that_are_not_finite_still_give_a_token() {
        let sampling = Sampling { top_k: 2, top_p: 0.5, min_p: 0.1, ..Sampling::default() };
        for mut logits in [[f32::NAN; 3], [0.0, f32::INFINITY, f32::NAN], [f32::NEG_INFINITY; 3]] {
            assert!(sample(Isa::detect(), &mut logits, &sampling, &[], 0.5, &mut [0.0; 6]) < 3);
        }
    }
}
