//! Turns matrices of f32 into the tile's operands.

use core::ops::Range;

use super::encoding::{Encoding, IntegerPairs, with_encoding};
use super::int8::{self, Inputs};
use super::tile::{Left, Right};
use super::view::{View, ranges};
use crate::isa::with_simd;
use crate::simd::{F32, LANES, Simd, Vectors, for_vectors};
use crate::{Format, Isa};

/// Packs `weights[outputs, inputs]` into [`Format::packed_len`] words, which are the same on every instruction set
/// for f32, f16, bf16 and int8.
#[cfg(feature = "alloc")]
pub fn pack(isa: Isa, packed: &mut [f32], weights: &[f32], inputs: usize, format: Format) {
    match format {
        Format::I8Dot => super::Quantized::new(weights, inputs).pack(packed),
        _ => _ = Factor::Rows(View::new(weights, inputs)).pack(isa, format, packed),
    }
}

/// One side of a product: a set of *lines*, each of which is dotted with each line of the other side.
#[derive(Clone, Copy)]
pub enum Factor<'a> {
    Rows(View<'a>),
    Columns(View<'a>),
    /// Rows that are to meet an int8 matrix, which has these inputs.
    ForInt8(View<'a>, Inputs<'a>),
}

impl<'a> Factor<'a> {
    pub fn lines(self) -> usize {
        match self {
            Self::Rows(view) | Self::ForInt8(view, _) => view.rows,
            Self::Columns(view) => view.columns,
        }
    }

    /// The length of each line.
    pub fn depth(self) -> usize {
        match self {
            Self::Rows(view) | Self::ForInt8(view, _) => view.columns,
            Self::Columns(view) => view.rows,
        }
    }

    pub fn part(self, lines: Range<usize>, depth: Range<usize>) -> Self {
        match self {
            Self::Rows(view) => Self::Rows(view.rows(lines).columns(depth)),
            Self::Columns(view) => Self::Columns(view.rows(depth).columns(lines)),
            Self::ForInt8(view, inputs) => Self::ForInt8(view.rows(lines).columns(depth.clone()), inputs.part(depth)),
        }
    }

    /// Writes the panels that the tile's right side reads.
    pub fn pack(self, isa: Isa, format: Format, packed: &mut [f32]) -> Right<'_> {
        let packed = &mut packed[..format.packed_len(self.lines(), self.depth())];
        let strides = Strides { panel: format.panel_len(self.depth()), step: format.step_len() };
        match self {
            Self::Rows(view) | Self::ForInt8(view, _) => with_encoding!(format, pack_rows(isa, packed, view)),
            Self::Columns(_) if cfg!(not(feature = "training")) => unreachable!("only training needs it"),
            Self::Columns(view) => with_encoding!(format, pack_columns(isa, packed, view, strides)),
        }
        Right::panels(packed, format, self.depth())
    }

    /// The scratch that [`Self::as_left`] needs.
    pub fn left_len(self, format: Format) -> usize {
        match self {
            Self::Rows(_) if !format.is_paired() => 0,
            Self::Rows(view) => view.rows * paired_row_len(view.columns),
            Self::Columns(view) => (1 + format.steps(view.rows)) * spread_stride(view.columns),
            Self::ForInt8(view, _) => view.rows * int8::rounded_row_len(view.columns),
        }
    }

    /// The cheapest form that the tile's left side can read. That side broadcasts, so it needs no transposition.
    pub fn as_left(self, isa: Isa, format: Format, scratch: &'a mut [f32]) -> Left<'a> {
        let scratch = &mut scratch[..self.left_len(format)];
        match self {
            Self::Rows(view) if !format.is_paired() => Left::rows(view, 0),
            Self::Rows(view) => {
                with_encoding!(format, pair_rows(isa, scratch, view));
                Left::rows(View::new(scratch, paired_row_len(view.columns)), LANES)
            }
            Self::Columns(_) if cfg!(not(feature = "training")) => unreachable!("only training needs it"),
            Self::Columns(view) => {
                let strides = Strides { panel: LANES, step: spread_stride(view.columns) };
                with_encoding!(format.of_activations(), pack_columns(isa, scratch, view, strides));
                Left::columns(View::new(scratch, strides.step), format.is_scaled().into())
            }
            Self::ForInt8(view, inputs) => int8::round_rows(isa, scratch, view, inputs),
        }
    }
}

/// Where [`pack_columns`] writes. A header counts as a step.
#[derive(Clone, Copy)]
struct Strides {
    panel: usize,
    step: usize,
}

/// An odd number of cache lines that holds `len` numbers, so that a column spreads over the cache's sets.
pub fn spread_stride(len: usize) -> usize {
    len.next_multiple_of(LANES) | LANES
}

/// A vector of scales, then the pairs.
fn paired_row_len(depth: usize) -> usize {
    LANES + depth.div_ceil(2 * LANES) * LANES
}

fn pair_rows<E: Encoding>(isa: Isa, scratch: &mut [f32], source: View) {
    let row_len = paired_row_len(source.columns);
    with_simd!(isa, |simd| {
        for (rows, scratch) in ranges(source.rows, LANES).zip(scratch.chunks_mut(LANES * row_len)) {
            let source = source.rows(rows);
            let (multipliers, scales) = row_scaling::<_, E>(simd, source);
            for (row, out) in scratch.chunks_exact_mut(row_len).enumerate() {
                let ((header, pairs), multiplier) = (out.split_at_mut(LANES), simd.splat(multipliers[row]));
                let (pairs, (whole, end)) = (pairs.as_chunks_mut::<LANES>().0, source.row(row).as_chunks::<32>());
                header[0] = scales[row];
                for (out, values) in pairs.iter_mut().zip(whole) {
                    encode::<_, E>(simd, values, &values[LANES..], multiplier).store(out);
                }
                if let Some(out) = pairs.get_mut(whole.len()) {
                    encode::<_, E>(simd, end, rest(end, LANES), multiplier).store(out);
                }
            }
        }
    });
}

fn pack_rows<E: Encoding>(isa: Isa, packed: &mut [f32], source: View) {
    let (format, step_len) = (E::FORMAT, E::FORMAT.step_len());
    let block_depth = if format.is_paired() { 2 * LANES } else { LANES };
    let panels = packed.chunks_exact_mut(format.panel_len(source.columns));
    with_simd!(isa, |simd| {
        for (panel, rows) in panels.zip(ranges(source.rows, LANES)) {
            let (source, (scales, steps)) = (source.rows(rows), panel.split_at_mut(format.header_len()));
            let (multipliers, lane_scales) = row_scaling::<_, E>(simd, source);
            scales.copy_from_slice(&lane_scales[..format.header_len()]);
            for (index, steps) in steps.chunks_mut(LANES * step_len).enumerate() {
                let mut block = [simd.splat(0.0); LANES];
                for lane in 0..source.rows {
                    let values = &source.row(lane)[index * block_depth..];
                    block[lane] = encode::<_, E>(simd, values, rest(values, LANES), simd.splat(multipliers[lane]));
                }
                for (lanes, step) in F32::transpose(block).iter().zip(steps.chunks_exact_mut(step_len)) {
                    E::write_step(*lanes, step);
                }
            }
        }
    });
}

/// Reads the source row by row, which is the order that the prefetcher follows.
fn pack_columns<E: Encoding>(isa: Isa, packed: &mut [f32], source: View, strides: Strides) {
    const STRIP: usize = 512;
    const ZEROS: &[f32] = &[0.0; STRIP];
    let format = E::FORMAT;
    with_simd!(isa, |simd| {
        for columns in ranges(source.columns, STRIP) {
            let (width, first, source) = (columns.len(), columns.start, source.columns(columns));
            let row = |row| if row < source.rows { source.row(row) } else { ZEROS };
            let place = |column: usize, step: usize| column / LANES * strides.panel + step * strides.step;
            let multipliers = &mut [0.0; STRIP][..];
            if format.is_scaled() {
                for rows in ranges(source.rows, 4) {
                    let (squares, [a, b, c, d]) =
                        (&mut *multipliers, [0, 1, 2, 3].map(|index| row(rows.start + index)));
                    for_vectors!(width, |squares, a, b, c, d| {
                        let [a, b, c, d] = [simd.load(a), simd.load(b), simd.load(c), simd.load(d)];
                        (a.mul_add(a, b * b) + c.mul_add(c, d.mul_add(d, simd.load(squares)))).store(squares);
                    });
                }
                for_vectors!(width, |multipliers, first| {
                    let multiplier = IntegerPairs::multiplier(simd.load(multipliers));
                    multiplier.store(multipliers);
                    multiplier.recip().store(&mut packed[place(first, 0)..]);
                });
            }
            for step in 0..format.steps(source.rows) {
                let index = if format.is_paired() { step + step / LANES * LANES } else { step };
                let (low, high, step) = (row(index), row(index + LANES), step + usize::from(format.is_scaled()));
                let mut at = place(first, step);
                for_vectors!(width, |low, high, multipliers| {
                    E::write_step(encode::<_, E>(simd, low, high, simd.load(multipliers)), &mut packed[at..]);
                    at += strides.panel;
                });
            }
        }
    });
}

#[inline(always)]
fn encode<S: Simd, E: Encoding>(simd: S, first: &[f32], second: &[f32], multiplier: F32<S>) -> F32<S> {
    let (first, second) = (simd.load(first), simd.load(second));
    if E::FORMAT.is_scaled() { E::pair(first * multiplier, second * multiplier) } else { E::pair(first, second) }
}

/// In a scaled format, what each of up to 16 rows is multiplied by, and the inverse of that.
#[inline(always)]
fn row_scaling<S: Simd, E: Encoding>(simd: S, source: View) -> ([f32; LANES], [f32; LANES]) {
    let (mut multipliers, mut scales) = ([0.0; LANES], [0.0; LANES]);
    if E::FORMAT.is_scaled() {
        for (row, squares) in multipliers[..source.rows].iter_mut().enumerate() {
            *squares = simd.dot(source.row(row), source.row(row));
        }
        let multiplier = IntegerPairs::multiplier(simd.load(&multipliers));
        multiplier.store(&mut multipliers);
        multiplier.recip().store(&mut scales);
    }
    (multipliers, scales)
}

/// What follows the first `skipped` values, if anything does.
#[inline(always)]
pub fn rest(values: &[f32], skipped: usize) -> &[f32] {
    values.get(skipped..).unwrap_or_default()
}
