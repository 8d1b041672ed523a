//! Products of 8-bit integers: how a matrix of them is laid out, and how activations are rounded to meet it.
//!
//! A weight is `centers[input] + spreads[input] × scales[output] × level`. Each row of activations is multiplied by
//! the spreads and then rounded in groups, each with a scale of its own. An input on which a model keeps huge
//! activations is one whose weights hardly differ, so its small spread brings them back to the size of the others.
//!
//! A lane of a step holds the inputs `i`, `i + 16`, `i + 32` and `i + 48` of a group, so rounding takes no shuffle.

use core::ops::Range;

use super::encoding::{Encoding, IntegerPairs};
use super::pack::rest;
use super::tile::Left;
use super::view::View;
use crate::isa::with_byte_dot;
use crate::simd::{F32, LANES, ROUNDER, Simd, Vectors};
use crate::{Format, Isa};

/// The inputs that share a scale of the activations.
pub const GROUP: usize = 4 * LANES;
/// Levels are symmetric, so -128 is not used.
pub const TOP_LEVEL: f32 = 127.0;

/// Where there is no instruction for four bytes, a group is passed twice as 16-bit pairs: the even bytes, then the odd.
/// That is as fast as AVX2's own byte product, which can saturate.
pub struct Bytes;

impl Encoding for Bytes {
    const FORMAT: Format = Format::I8Dot;
    const MOST_PARTS: usize = 2;

    #[inline(always)]
    fn parts<S: Simd>() -> usize {
        if S::BYTE_DOT_BIAS.is_some() { 1 } else { Self::MOST_PARTS }
    }

    #[inline(always)]
    fn take_step<S: Simd>(input: f32, step: &[f32], part: usize, sum: &mut F32<S>) {
        let (simd, step) = (sum.0, &bytemuck::must_cast_slice(step).as_chunks().0[0]);
        if S::BYTE_DOT_BIAS.is_some() {
            return simd.dot_bytes(input.to_bits(), step, &mut sum.1);
        }
        let bytes = if part == 0 { simd.shift_left(simd.read(step), 8) } else { simd.read(step) };
        sum.1 = simd.dot_i16(simd.splat(input).1, simd.high_bytes(bytes), sum.1);
    }
}

/// What a packed matrix holds for each input, before its panels. Both are padded with zeros to whole groups.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub centers: &'a [f32],
    pub spreads: &'a [f32],
}

impl<'a> Inputs<'a> {
    pub const fn packed_len(inputs: usize) -> usize {
        2 * inputs.next_multiple_of(GROUP)
    }

    pub fn of(packed: &'a [f32], inputs: usize) -> Self {
        let (centers, spreads) = packed[..Self::packed_len(inputs)].split_at(Self::packed_len(inputs) / 2);
        Self { centers, spreads }
    }

    /// `range` must start a group.
    pub fn part(self, range: Range<usize>) -> Self {
        let range = range.start..range.end.next_multiple_of(GROUP);
        Self { centers: &self.centers[range.clone()], spreads: &self.spreads[range] }
    }
}

/// The word of a panel's steps, and the byte in it, that hold a level.
#[inline(always)]
pub fn place(lane: usize, input: usize) -> (usize, usize) {
    ((input / GROUP * LANES + input % LANES) * LANES + lane, input % GROUP / LANES)
}

/// A rounded row starts with its product with the centers. Then come each group's scale and the start of its sum.
fn header_len(depth: usize) -> usize {
    (1 + 2 * depth.div_ceil(GROUP)).next_multiple_of(LANES)
}

pub fn rounded_row_len(depth: usize) -> usize {
    header_len(depth) + Bytes::MOST_PARTS * Format::I8Dot.steps(depth)
}

pub fn round_rows<'a>(isa: Isa, scratch: &'a mut [f32], source: View, inputs: Inputs) -> Left<'a> {
    let (row_len, header_len) = (rounded_row_len(source.columns), header_len(source.columns));
    with_byte_dot!(isa, |simd| {
        for (row, out) in scratch.chunks_exact_mut(row_len).enumerate() {
            let (header, steps) = out.split_at_mut(header_len);
            round_row(simd, header, steps, source.row(row), inputs);
        }
    });
    Left::rows(View::new(scratch, row_len), header_len)
}

#[inline(always)]
fn round_row<S: Simd>(simd: S, header: &mut [f32], steps: &mut [f32], row: &[f32], inputs: Inputs) {
    let mut centered = simd.splat(0.0);
    let groups = inputs.centers.as_chunks::<GROUP>().0.iter().zip(inputs.spreads.as_chunks::<GROUP>().0);
    for (group, (centers, spreads)) in groups.enumerate() {
        let (mut values, mut greatest) = ([simd.splat(0.0); 4], simd.splat(1e-30));
        for (index, value) in values.iter_mut().enumerate() {
            let x = simd.load(rest(row, group * GROUP + index * LANES));
            centered = x.mul_add(simd.load(&centers[index * LANES..]), centered);
            *value = x * simd.load(&spreads[index * LANES..]);
            greatest = greatest.max(value.abs());
        }
        let greatest = greatest.greatest();
        header[1 + 2 * group] = greatest / TOP_LEVEL;
        let ([a, b, c, d], multiplier) = (values, TOP_LEVEL / greatest);
        let [a, b, c, d] = [a * multiplier, b * multiplier, c * multiplier, d * multiplier];

        let steps = &mut steps[group * LANES * Bytes::parts::<S>()..];
        let Some(bias) = S::BYTE_DOT_BIAS else {
            IntegerPairs::pair(a, c).store(steps);
            IntegerPairs::pair(b, d).store(&mut steps[LANES..]);
            continue;
        };
        let [a, b, c, d] = [a + ROUNDER, b + ROUNDER, c + ROUNDER, d + ROUNDER];
        let low = (a.to_bits() & 0xff) ^ ((b.to_bits() & 0xff) << 8);
        (low ^ ((c.to_bits() & 0xff) << 16) ^ (d.to_bits() << 24)).as_floats().store(steps);
        // Starting here takes back what the bias of the weights adds.
        let total = ((a - ROUNDER) + (b - ROUNDER) + (c - ROUNDER) + (d - ROUNDER)).sum() as i32;
        header[2 + 2 * group] = f32::from_bits((-total * i32::from(bias)).cast_unsigned());
    }
    header[0] = centered.sum();
}
