//! The weight formats, each as one accumulate step of the matmul tile.
//!
//! A packed matrix is a row of *panels*, each for 16 outputs. A panel is a run of *steps*, and a step holds one lane
//! for each output: one input's weight, or two in the paired formats. Those pair input `i` of each 32 with input
//! `i + 16`, so that making pairs takes no shuffle. `int8` has four to a lane.

use bytemuck::{must_cast_slice, must_cast_slice_mut};
use half::{bf16, f16};

use super::int8::{self, GROUP, Inputs};
use crate::Format;
use crate::simd::{F32, LANES, ROUNDER, Simd, U32, Vectors};

impl Format {
    /// The length of a packed `[outputs, inputs]` matrix.
    pub const fn packed_len(self, outputs: usize, inputs: usize) -> usize {
        self.prefix_len(inputs) + outputs.div_ceil(LANES) * self.panel_len(inputs)
    }

    /// What comes before the panels.
    pub(crate) const fn prefix_len(self, inputs: usize) -> usize {
        if self.is_grouped() { Inputs::packed_len(inputs) } else { 0 }
    }

    pub(crate) const fn panel_len(self, inputs: usize) -> usize {
        self.header_len() + self.steps(inputs) * self.step_len()
    }

    /// A panel of a scaled format starts with its outputs' scales.
    pub(crate) const fn header_len(self) -> usize {
        if self.is_scaled() { LANES } else { 0 }
    }

    pub(crate) const fn steps(self, inputs: usize) -> usize {
        let rest = inputs % (2 * LANES);
        match self {
            Self::Bf16Dot | Self::I16Dot => (inputs - rest) / 2 + if rest < LANES { rest } else { LANES },
            Self::I8Dot => inputs.div_ceil(GROUP) * LANES,
            _ => inputs,
        }
    }

    pub(crate) const fn step_len(self) -> usize {
        if matches!(self, Self::F16 | Self::Bf16) { LANES / 2 } else { LANES }
    }

    pub(crate) const fn is_paired(self) -> bool {
        matches!(self, Self::Bf16Dot | Self::I16Dot)
    }

    pub(crate) const fn is_scaled(self) -> bool {
        matches!(self, Self::I16Dot | Self::I8Dot)
    }

    /// Whether the other factor has a scale for each 16 steps.
    pub(crate) const fn is_grouped(self) -> bool {
        matches!(self, Self::I8Dot)
    }

    /// The format of the other factor.
    pub(crate) const fn of_activations(self) -> Self {
        if self.is_paired() { self } else { Self::F32 }
    }

    /// Reads one output's weights back.
    pub(crate) fn unpack(self, weights: &mut [f32], packed: &[f32], output: usize) {
        fn fill(weights: &mut [f32], weight: impl Fn(usize) -> f32) {
            weights.iter_mut().enumerate().for_each(|(input, slot)| *slot = weight(input));
        }
        let (inputs, lane) = (weights.len(), output % LANES);
        let panel = &packed[self.prefix_len(inputs) + output / LANES * self.panel_len(inputs)..];
        let (steps, halves) = (&panel[self.header_len()..], must_cast_slice::<_, u16>(panel));
        let paired = |input: usize| {
            let step = input / (2 * LANES) * LANES + input % LANES;
            (steps[step * LANES + lane].to_bits() >> (input & LANES)) as u16
        };
        match self {
            Self::F32 => fill(weights, |input| steps[input * LANES + lane]),
            Self::F16 => fill(weights, |input| f16::from_bits(halves[input * LANES + lane]).to_f32()),
            Self::Bf16 => fill(weights, |input| bf16::from_bits(halves[input * LANES + lane]).to_f32()),
            Self::Bf16Dot | Self::I16Dot if cfg!(not(feature = "training")) => unreachable!("only training has pairs"),
            Self::Bf16Dot => fill(weights, |input| bf16::from_bits(paired(input)).to_f32()),
            Self::I16Dot => fill(weights, |input| f32::from(paired(input).cast_signed()) * panel[lane]),
            Self::I8Dot => fill(weights, |input| {
                let (Inputs { centers, spreads }, (word, byte)) =
                    (Inputs::of(packed, inputs), int8::place(lane, input));
                centers[input]
                    + spreads[input] * (panel[lane] * f32::from(steps[word].to_le_bytes()[byte].cast_signed()))
            }),
        }
    }
}

/// A [`Format`] as a type. The defaults are f32's.
pub trait Encoding {
    const FORMAT: Format;
    /// Of [`Self::parts`], on any level.
    const MOST_PARTS: usize = 1;

    /// How often the tile passes over a group of steps, each time with other words of the other factor.
    #[inline(always)]
    fn parts<S: Simd>() -> usize {
        1
    }

    /// Joins two inputs' values in each lane. Unpaired formats take the first.
    #[inline(always)]
    fn pair<S: Simd>(first: F32<S>, _second: F32<S>) -> F32<S> {
        first
    }

    #[inline(always)]
    fn write_step<S: Simd>(lanes: F32<S>, step: &mut [f32]) {
        lanes.store(&mut step[..LANES]);
    }

    #[inline(always)]
    fn read_step<S: Simd>(simd: S, step: &[f32]) -> F32<S> {
        simd.load(&step[..LANES])
    }

    #[inline(always)]
    fn accumulate<S: Simd>(left: F32<S>, right: F32<S>, sum: F32<S>) -> F32<S> {
        left.mul_add(right, sum)
    }

    /// Adds to `sum` the products of one word of the other factor with one step.
    #[inline(always)]
    fn take_step<S: Simd>(input: f32, step: &[f32], _part: usize, sum: &mut F32<S>) {
        *sum = Self::accumulate(sum.0.splat(input), Self::read_step(sum.0, step), *sum);
    }
}

pub struct Single;

impl Encoding for Single {
    const FORMAT: Format = Format::F32;
}

pub struct Half;

impl Encoding for Half {
    const FORMAT: Format = Format::F16;

    #[inline(always)]
    fn write_step<S: Simd>(lanes: F32<S>, step: &mut [f32]) {
        lanes.0.write_f16(halves_mut(step), lanes.1);
    }

    #[inline(always)]
    fn read_step<S: Simd>(simd: S, step: &[f32]) -> F32<S> {
        F32(simd, simd.read_f16(halves(step)))
    }
}

pub struct Brain;

impl Encoding for Brain {
    const FORMAT: Format = Format::Bf16;

    #[inline(always)]
    fn write_step<S: Simd>(lanes: F32<S>, step: &mut [f32]) {
        let mut values = [0.0; LANES];
        lanes.store(&mut values);
        *halves_mut(step) = values.map(|value| bf16::from_f32(value).to_bits());
    }

    #[inline(always)]
    fn read_step<S: Simd>(simd: S, step: &[f32]) -> F32<S> {
        (U32(simd, simd.read_u16(halves(step))) << 16).as_floats()
    }
}

pub struct BrainPairs;

impl Encoding for BrainPairs {
    const FORMAT: Format = Format::Bf16Dot;

    /// Rounds ties away from zero, which costs less than to even and has no bias either.
    #[inline(always)]
    fn pair<S: Simd>(first: F32<S>, second: F32<S>) -> F32<S> {
        (((first.to_bits() + 0x8000) >> 16) ^ ((second.to_bits() + 0x8000) & 0xffff_0000)).as_floats()
    }

    #[inline(always)]
    fn accumulate<S: Simd>(left: F32<S>, right: F32<S>, sum: F32<S>) -> F32<S> {
        F32(sum.0, sum.0.dot_bf16(left.1, right.1, sum.1))
    }
}

/// AVX2 multiplies 16-bit integers half again as fast as floats.
///
/// Each vector is scaled to a Euclidean length just under 2¹⁵. Then each element fits in an i16, and by
/// Cauchy-Schwarz no dot product, of any depth, can overflow an i32. At a depth of 128 the rounding error is 0.01% of
/// a typical element and at 2,048 it is 0.04%, where bf16's is about 0.17%.
pub struct IntegerPairs;

impl IntegerPairs {
    /// What to multiply a vector by, given the sum of its squares.
    #[inline(always)]
    pub fn multiplier<S: Simd>(squares: F32<S>) -> F32<S> {
        // The floor covers a vector of zeros, and squares that underflowed.
        squares.0.splat(32_700.0) / (squares + 1e-30).sqrt()
    }
}

impl Encoding for IntegerPairs {
    const FORMAT: Format = Format::I16Dot;

    #[inline(always)]
    fn pair<S: Simd>(first: F32<S>, second: F32<S>) -> F32<S> {
        (((first + ROUNDER).to_bits() & 0xffff) ^ ((second + ROUNDER).to_bits() << 16)).as_floats()
    }

    #[inline(always)]
    fn accumulate<S: Simd>(left: F32<S>, right: F32<S>, sum: F32<S>) -> F32<S> {
        F32(sum.0, sum.0.dot_i16(left.1, right.1, sum.1))
    }
}

#[inline(always)]
fn halves(step: &[f32]) -> &[u16; LANES] {
    &must_cast_slice(step).as_chunks().0[0]
}

#[inline(always)]
fn halves_mut(step: &mut [f32]) -> &mut [u16; LANES] {
    &mut must_cast_slice_mut(step).as_chunks_mut().0[0]
}

/// Calls `$function::<E>` with the encoding of `$format`, which int8 must not be: it has packing of its own.
macro_rules! with_encoding {
    ($format:expr, $function:ident($($argument:expr),*)) => {{
        use $crate::cpu::encoding::{Brain, BrainPairs, Half, IntegerPairs, Single};
        match $format {
            Format::F32 => $function::<Single>($($argument),*),
            Format::F16 => $function::<Half>($($argument),*),
            Format::Bf16 => $function::<Brain>($($argument),*),
            // Only training uses these, and firmware and browsers have no room to spare.
            #[cfg(not(feature = "training"))]
            Format::Bf16Dot | Format::I16Dot => unreachable!("it needs the training feature"),
            #[cfg(feature = "training")]
            Format::Bf16Dot => $function::<BrainPairs>($($argument),*),
            #[cfg(feature = "training")]
            Format::I16Dot => $function::<IntegerPairs>($($argument),*),
            Format::I8Dot => unreachable!("int8 is only for the weights of a forward pass"),
        }
    }};
}

pub(crate) use with_encoding;
