//! Softmax, for sampling, and cross-entropy with its gradient.

use crate::Isa;
use crate::isa::with_simd;
use crate::simd::{Vectors, for_vectors};

/// The greatest of `numbers`. A NaN among them may or may not be taken for it.
pub fn greatest(isa: Isa, numbers: &[f32]) -> f32 {
    with_simd!(isa, |simd| {
        let mut greatest = simd.splat(f32::NEG_INFINITY);
        for_vectors!(numbers.len(), |numbers| greatest = greatest.max(simd.load_or(numbers, f32::NEG_INFINITY)));
        greatest.greatest()
    })
}

/// Turns each logit into `exp((logit - greatest) × factor)`, and gives the sum of those odds.
pub fn into_odds(isa: Isa, logits: &mut [f32], greatest: f32, factor: f32) -> f32 {
    with_simd!(isa, |simd| {
        let mut sum = simd.splat(0.0);
        for_vectors!(logits.len(), |logits| {
            let odds = ((simd.load_or(logits, f32::NEG_INFINITY) - greatest) * factor).exp();
            odds.store(logits);
            sum += odds;
        });
        sum.sum()
    })
}

pub fn cross_entropy(isa: Isa, losses: &mut [f32], logits: &mut [f32], targets: &[u32], scale: Option<f32>) {
    let vocab = logits.len() / targets.len();
    for ((loss, logits), &target) in losses.iter_mut().zip(logits.chunks_exact_mut(vocab)).zip(targets) {
        let greatest = greatest(isa, logits);
        let shortfall = greatest - logits[target as usize];
        let sum = into_odds(isa, logits, greatest, 1.0);
        *loss = libm::logf(sum) + shortfall;

        // The gradient is the probabilities, less one at the target.
        if let Some(scale) = scale {
            with_simd!(isa, |simd| for_vectors!(vocab, |logits| (simd.load(logits) * (scale / sum)).store(logits)));
            logits[target as usize] -= scale;
        }
    }
}
