//! LayerNorm and RMSNorm, forward and backward.
//!
//! The forward pass saves each row's `unit`, which is the row with no mean and unit variance, and the `scale` that
//! it multiplied by. The backward pass needs nothing else, so the input may be overwritten.

use super::view::{View, ViewMut};
use crate::isa::with_simd;
use crate::simd::{Vectors, for_vectors};
use crate::{Cpu, Isa, Norm, NormKind};

/// A [`Norm`] that borrows no backend.
#[derive(Clone, Copy)]
pub struct Normalizer<'a> {
    isa: Isa,
    centered: bool,
    epsilon: f32,
    gain: &'a [f32],
    bias: Option<&'a [f32]>,
}

impl<'a> Normalizer<'a> {
    pub fn new(isa: Isa, Norm { kind, epsilon, gain, bias }: Norm<'a, Cpu>) -> Self {
        Self { isa, centered: kind == NormKind::Layer, epsilon, gain, bias }
    }

    /// Without `x`, it normalizes `out` in place.
    pub fn forward(self, mut out: ViewMut, x: Option<View>, units: &mut [f32], scales: &mut [f32]) {
        let Self { isa, centered, epsilon, gain, bias } = self;
        let (width, share) = (gain.len(), 1.0 / gain.len() as f32);
        // No row waits for its square root and division: they are a pass of their own, over all the rows' scales.
        with_simd!(isa, |simd| {
            for (row, (unit, scale)) in units.chunks_exact_mut(width).zip(&mut *scales).enumerate() {
                let x = if let Some(x) = x { x.row(row) } else { out.row(row) };
                let (mut sum, mut squares, mut mean) = (simd.splat(0.0), simd.splat(0.0), 0.0);
                if centered {
                    for_vectors!(width, |x| sum += simd.load(x));
                    mean = sum.sum() * share;
                }
                for_vectors!(width, |x, unit| {
                    let deviation = simd.load_or(x, mean) - mean;
                    squares = deviation.mul_add(deviation, squares);
                    deviation.store(unit);
                });
                *scale = squares.sum();
            }
            for_vectors!(scales.len(), |scales| simd.load(scales).mul_add(share, epsilon).sqrt().recip().store(scales));
            for (row, (unit, &scale)) in units.chunks_exact_mut(width).zip(&*scales).enumerate() {
                let out = out.row(row);
                for_vectors!(width, |out, unit, gain, bias| {
                    let normal = simd.load(unit) * scale;
                    normal.store(unit);
                    normal
                        .mul_add(simd.load(gain), if let Some(bias) = bias { simd.load(bias) } else { simd.splat(0.0) })
                        .store(out);
                });
            }
        });
    }

    /// With `g = d · gain`, it sets `d = scale · (g - mean(g) - unit · mean(g · unit))`. RMSNorm has no `mean(g)`.
    pub fn backward(self, mut d: ViewMut, units: &[f32], scales: &[f32]) {
        let Self { isa, centered, gain, .. } = self;
        let (width, share) = (gain.len(), 1.0 / gain.len() as f32);
        with_simd!(isa, |simd| {
            for (row, (unit, &scale)) in units.chunks_exact(width).zip(scales).enumerate() {
                let (d, mut sum, mut along_unit) = (d.row(row), simd.splat(0.0), simd.splat(0.0));
                for_vectors!(width, |d, gain, unit| {
                    let g = simd.load(d) * simd.load(gain);
                    sum += g;
                    along_unit = g.mul_add(simd.load(unit), along_unit);
                });
                let (mean, along_unit) = (if centered { sum.sum() * share } else { 0.0 }, along_unit.sum() * share);
                for_vectors!(width, |d, gain, unit| {
                    let g = simd.load(d).mul_add(simd.load(gain), -mean);
                    (simd.load(unit).mul_add(-along_unit, g) * scale).store(d);
                });
            }
        });
    }
}
