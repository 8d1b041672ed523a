//! A matrix in 8-bit integers, as a file holds it.

use alloc::borrow::Cow;
use alloc::vec;
use alloc::vec::Vec;

use bytemuck::must_cast_slice_mut;

use super::int8::{GROUP, Inputs, TOP_LEVEL, place};
use crate::Format;
use crate::simd::{LANES, ROUNDER};

/// `weight[output, input] = centers[input] + spreads[input] × scales[output] × levels[output, input]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantized<'a> {
    /// The mean weight of each input.
    pub centers: Vec<f32>,
    /// The standard deviation of each input's weights.
    pub spreads: Vec<f32>,
    /// One for each output.
    pub scales: Vec<f32>,
    /// `[outputs, inputs]`.
    pub levels: Cow<'a, [i8]>,
}

impl Quantized<'_> {
    /// Rounds `weights[outputs, inputs]`, to the same bits on every platform.
    pub fn new(weights: &[f32], inputs: usize) -> Self {
        let centers: Vec<f32> = column_means(weights, inputs, |_, weight| weight).map(|mean| mean as f32).collect();
        let variances = column_means(weights, inputs, |input, weight| {
            let deviation = weight - f64::from(centers[input]);
            deviation * deviation
        });
        let spreads: Vec<f32> = variances.map(|variance| libm::sqrt(variance) as f32).collect();

        let (mut scales, mut levels, mut units) = (Vec::new(), vec![0; weights.len()], vec![0.0; inputs]);
        for (weights, levels) in weights.chunks_exact(inputs).zip(levels.chunks_exact_mut(inputs)) {
            for ((unit, weight), (center, spread)) in units.iter_mut().zip(weights).zip(centers.iter().zip(&spreads)) {
                *unit = (weight - center) / spread.max(f32::MIN_POSITIVE);
            }
            // Magnitudes are in the order of their bits, and a maximum of integers vectorizes.
            let greatest = units.iter().map(|unit| unit.abs().to_bits()).max().map_or(0.0, f32::from_bits);
            let multiplier = TOP_LEVEL / greatest.max(1e-30);
            levels
                .iter_mut()
                .zip(&units)
                .for_each(|(level, unit)| *level = (unit * multiplier + ROUNDER).to_bits() as i8);
            scales.push(greatest / TOP_LEVEL);
        }
        Self { centers, spreads, scales, levels: levels.into() }
    }

    /// Fills `weights` with whole rows, from the output `first` on.
    pub fn widen(&self, weights: &mut [f32], first: usize) {
        let inputs = self.centers.len();
        for (output, weights) in (first..).zip(weights.chunks_exact_mut(inputs)) {
            let (levels, scale) = (&self.levels[output * inputs..], self.scales[output]);
            for ((weight, &level), (center, spread)) in
                weights.iter_mut().zip(levels).zip(self.centers.iter().zip(&self.spreads))
            {
                *weight = center + spread * (scale * f32::from(level));
            }
        }
    }

    /// Packs it as [`Format::I8Dot`].
    pub fn pack(&self, packed: &mut [f32]) {
        let (outputs, inputs) = (self.scales.len(), self.centers.len());
        packed[..Format::I8Dot.packed_len(outputs, inputs)].fill(0.0);
        let (prefix, panels) = packed.split_at_mut(Inputs::packed_len(inputs));
        let (centers, spreads) = prefix.split_at_mut(prefix.len() / 2);
        centers[..inputs].copy_from_slice(&self.centers);
        spreads[..inputs].copy_from_slice(&self.spreads);

        let panels = panels.chunks_exact_mut(Format::I8Dot.panel_len(inputs));
        for ((panel, scales), levels) in panels.zip(self.scales.chunks(LANES)).zip(self.levels.chunks(LANES * inputs)) {
            panel[..scales.len()].copy_from_slice(scales);
            let steps: &mut [[i8; 4]] = must_cast_slice_mut(&mut panel[LANES..]);
            for (lane, levels) in levels.chunks_exact(inputs).enumerate() {
                for (steps, levels) in steps.as_chunks_mut::<{ LANES * LANES }>().0.iter_mut().zip(levels.chunks(GROUP))
                {
                    let mut group = [0; GROUP];
                    group[..levels.len()].copy_from_slice(levels);
                    for input in 0..LANES {
                        steps[place(lane, input).0] = core::array::from_fn(|byte| group[input + byte * LANES]);
                    }
                }
            }
        }
    }
}

fn column_means<F: Fn(usize, f64) -> f64>(
    weights: &[f32],
    inputs: usize,
    term: F,
) -> impl Iterator<Item = f64> + use<F> {
    let (mut sums, rows) = (vec![0.0; inputs], (weights.len() / inputs) as f64);
    for row in weights.chunks_exact(inputs) {
        sums.iter_mut().zip(row).enumerate().for_each(|(input, (sum, &weight))| *sum += term(input, weight.into()));
    }
    sums.into_iter().map(move |sum| sum / rows)
}
