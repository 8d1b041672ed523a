//! The register tile: the one loop that does every multiplication, in every format.
//!
//! Lanes are output columns, so there are no horizontal sums. Each output is summed in the order of the depth
//! whatever the tile's shape, so a row gives the same bits alone (decode) as among others (prefill).

#![allow(unsafe_code)]
// Plain counted loops unroll completely, which keeps the sums in registers.
#![allow(clippy::needless_range_loop)]

use core::hint::black_box;
use core::marker::PhantomData;
use core::ops::Range;

use super::encoding::{Encoding, with_encoding};
use super::int8::Bytes;
use super::view::{View, ViewMut};
use crate::isa::{with_byte_dot, with_simd};
use crate::simd::{F32, IS_BARE_METAL, LANES, Simd, Vectors};
use crate::{Format, Isa};

/// The rows of the tallest tile.
pub const TILE_ROWS: usize = 6;

/// Where the tile finds each step of a factor. On the left, `stride` parts two lines; on the right, two panels.
#[derive(Clone, Copy)]
struct Operand<'a> {
    steps: &'a [f32],
    /// A scaled format's scales, which are `stride` apart too.
    scales: &'a [f32],
    stride: usize,
    step_stride: usize,
}

/// The side whose numbers are broadcast: a line for each row of the product.
#[derive(Clone, Copy)]
pub struct Left<'a>(Operand<'a>);

/// The side whose numbers are loaded as vectors: a panel for each 16 columns of the product.
#[derive(Clone, Copy)]
pub struct Right<'a>(Operand<'a>);

impl<'a> Operand<'a> {
    /// The scales come first, and the steps after `header_len`.
    #[inline]
    fn new(data: &'a [f32], header_len: usize, stride: usize, step_stride: usize) -> Self {
        Self { steps: &data[header_len..], scales: data, stride, step_stride }
    }

    /// Panics unless `len` words can be read at each of `steps` steps, and as scales, `count` times `stride` apart.
    #[inline]
    fn check(self, count: usize, steps: usize, len: usize) {
        let last = (count - 1).saturating_mul(self.stride).saturating_add((steps - 1).saturating_mul(self.step_stride));
        let end = last.saturating_add(len);
        assert!(end <= self.steps.len() && self.steps.len() <= self.scales.len());
    }
}

impl<'a> Left<'a> {
    /// Each row is a line, whose first `header_len` columns are its header.
    #[inline]
    pub fn rows(view: View<'a>, header_len: usize) -> Self {
        Self(Operand::new(view.data, header_len, view.stride, 1))
    }

    /// Each column is a line, whose first `header_rows` rows are its header.
    #[inline]
    pub fn columns(view: View<'a>, header_rows: usize) -> Self {
        Self(Operand::new(view.data, header_rows * view.stride, 1, view.stride))
    }
}

impl<'a> Right<'a> {
    /// Rows of `columns` numbers in an unpaired format, each padded to whole steps.
    #[inline]
    pub fn rows(packed: &'a [f32], format: Format, columns: usize) -> Self {
        Self(Operand::new(packed, 0, format.step_len(), columns.div_ceil(LANES) * format.step_len()))
    }

    #[inline]
    pub fn panels(packed: &'a [f32], format: Format, depth: usize) -> Self {
        Self(Operand::new(
            &packed[format.prefix_len(depth)..],
            format.header_len(),
            format.panel_len(depth),
            format.step_len(),
        ))
    }

    /// From `column` on, which must start a panel, and from `step` on.
    #[inline]
    pub fn starting_at(self, column: usize, step: usize) -> Self {
        let (Operand { steps, scales, stride, step_stride }, panel) = (self.0, column / LANES);
        Self(Operand {
            steps: &steps[panel * stride + step * step_stride..],
            scales: &scales[panel * stride..],
            ..self.0
        })
    }
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub enum Base<'a> {
    Zero,
    /// A number for each column.
    Bias(&'a [f32]),
    /// What the output holds.
    Out,
}

/// `out[i, j] = base + left's line i · right's line j`, over the first `depth` elements of each.
pub fn multiply(isa: Isa, format: Format, out: ViewMut, left: Left, right: Right, depth: usize, base: Base) {
    match format {
        Format::I8Dot => multiply_as::<Bytes>(isa, out, left, right, depth, base),
        _ => with_encoding!(format, multiply_as(isa, out, left, right, depth, base)),
    }
}

fn multiply_as<E: Encoding>(isa: Isa, out: ViewMut, left: Left, right: Right, depth: usize, base: Base) {
    let (Left(left), Right(right), steps) = (left, right, E::FORMAT.steps(depth));
    assert!(out.height() > 0 && out.width() > 0 && steps > 0);
    left.check(out.height(), steps * E::MOST_PARTS, 1);
    right.check(out.width().div_ceil(LANES), steps, E::FORMAT.step_len());
    let mut product = Product::<E> { out, left, right, steps, base, encoding: PhantomData };
    let row = product.bands::<TILE_ROWS>(isa, 0);
    let row = product.bands::<4>(isa, row);
    let row = product.bands::<2>(isa, row);
    product.bands::<1>(isa, row);
}

/// Its operands have been checked to hold `steps` steps for each row and each panel of `out`.
struct Product<'a, E> {
    out: ViewMut<'a>,
    left: Operand<'a>,
    right: Operand<'a>,
    steps: usize,
    base: Base<'a>,
    encoding: PhantomData<E>,
}

impl<E: Encoding> Product<'_, E> {
    /// Does the whole bands of `ROWS` rows from `first` on, in the widest tiles that fit. Returns the next row.
    fn bands<const ROWS: usize>(&mut self, isa: Isa, first: usize) -> usize {
        let mut left_over = (self.out.height() - first) % ROWS;
        // Two bands of four rows keep the multipliers busier than one of six and one of two.
        if ROWS == TILE_ROWS && left_over == 2 && self.out.height() > ROWS {
            left_over += ROWS;
        }
        let rows = first..self.out.height() - left_over;
        if rows.is_empty() || const { IS_BARE_METAL && ROWS > 1 } {
            return first;
        }
        let done = if const { E::FORMAT.is_grouped() } {
            with_byte_dot!(isa, |simd| self.all_strips::<_, ROWS>(simd, rows.clone()))
        } else {
            with_simd!(isa, |simd| self.all_strips::<_, ROWS>(simd, rows.clone()))
        };
        if done { rows.end } else { first }
    }

    /// Returns whether a tile of so many rows fits in registers at all.
    #[inline(always)]
    fn all_strips<S: Simd, const ROWS: usize>(&mut self, simd: S, rows: Range<usize>) -> bool {
        // One row waits for memory, which serves eight streams faster than four.
        let column = if const { ROWS == 1 } { self.strips::<_, ROWS, 8>(simd, rows.clone(), 0) } else { 0 };
        let column = self.strips::<_, ROWS, 4>(simd, rows.clone(), column);
        let column = self.strips::<_, ROWS, 2>(simd, rows.clone(), column);
        self.strips::<_, ROWS, 1>(simd, rows, column) > 0
    }

    /// Does the strips of `PANELS` panels from `column` on, if such a tile fits in registers. Returns the next column.
    /// A strip's weights stay in the first-level cache while the rows pass.
    #[inline(always)]
    fn strips<S: Simd, const ROWS: usize, const PANELS: usize>(
        &mut self,
        simd: S,
        rows: Range<usize>,
        mut column: usize,
    ) -> usize {
        if const { ROWS * PANELS > S::ACCUMULATORS || PANELS > S::MOST_PANELS } {
            return column;
        }
        // Only the narrowest tile takes a ragged last panel, which keeps masks out of the others.
        let least_width = if PANELS == 1 { 1 } else { PANELS * LANES };
        let (left, right, steps, base, mut out) = (self.left, self.right, self.steps, self.base, self.out.reborrow());
        // Hidden from the optimizer, which would rather work these out again at every step than keep them in registers.
        let lines: [usize; ROWS] = black_box(core::array::from_fn(|r| r * left.stride));
        while column + least_width <= out.width() {
            let width = if PANELS == 1 { LANES.min(out.width() - column) } else { PANELS * LANES };
            for band in 0..rows.len() / ROWS {
                let row = rows.start + band * ROWS;
                let out = out.block::<ROWS>(row, column, width);
                for row in &out {
                    for p in 0..PANELS {
                        simd.prefetch(row.as_ptr().wrapping_add(p * LANES));
                    }
                }
                // SAFETY: `block` has accepted these rows and panels, and the operands hold those of `out`.
                let sums = unsafe { tile::<S, E, ROWS, PANELS>(simd, left, right, steps, row, lines, column / LANES) };
                if width == PANELS * LANES && !IS_BARE_METAL {
                    store(sums, out, base, column..column + PANELS * LANES);
                } else {
                    store(sums, out, base, column..column + width);
                }
            }
            column += PANELS * LANES;
        }
        column
    }
}

/// The products of `ROWS` lines from `row` on with `PANELS` panels from `panel` on.
///
/// # Safety
/// Each operand must have passed [`Operand::check`] for those and for every part of `steps`, and `lines[r]` must be
/// `r * left.stride`.
#[inline(always)]
unsafe fn tile<S: Simd, E: Encoding, const ROWS: usize, const PANELS: usize>(
    simd: S,
    left: Operand,
    right: Operand,
    steps: usize,
    row: usize,
    lines: [usize; ROWS],
    panel: usize,
) -> [[F32<S>; PANELS]; ROWS] {
    // SAFETY: the caller vouches for every line, panel and step that these two are given. A line has fewer scales
    // than steps.
    let number = |of: &[f32], r: usize, step: usize| unsafe {
        *of.get_unchecked(row * left.stride + step * left.step_stride + lines[r])
    };
    // SAFETY: as above.
    let vector = |of, p: usize, step: usize| unsafe {
        let start = (panel + p) * right.stride + step * right.step_stride;
        <[f32]>::get_unchecked(of, start..start + E::FORMAT.step_len())
    };

    let (is_grouped, parts) = (E::FORMAT.is_grouped(), E::parts::<S>());
    // Given the count of steps, the optimizer would join several of them, and run out of registers.
    let (groups, group_steps) = if is_grouped { (steps / LANES, black_box(LANES).min(LANES)) } else { (1, steps) };
    let mut totals = [[simd.splat(0.0); PANELS]; ROWS];
    for group in 0..groups {
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        if is_grouped && matches!(S::BYTE_DOT_BIAS, Some(1..)) {
            for r in 0..ROWS {
                sums[r] = [simd.splat(number(left.scales, r, 2 + 2 * group)); PANELS];
            }
        }
        // One row has the registers to take all the parts of a step at once.
        let together = if ROWS == 1 { parts } else { 1 };
        for pass in 0..parts / together {
            for step in group * LANES..group * LANES + group_steps {
                for part in pass..pass + together {
                    for r in 0..ROWS {
                        for p in 0..PANELS {
                            // The compiler loads each of these once a step.
                            let input = number(left.steps, r, step + (group * (parts - 1) + part) * LANES);
                            E::take_step(input, vector(right.steps, p, step), part, &mut sums[r][p]);
                        }
                    }
                }
            }
        }
        for r in 0..ROWS {
            for p in 0..PANELS {
                let integers = sums[r][p].to_bits().signed_to_floats();
                totals[r][p] = match E::FORMAT {
                    Format::I8Dot => integers.mul_add(number(left.scales, r, 1 + 2 * group), totals[r][p]),
                    Format::I16Dot => integers,
                    _ => sums[r][p],
                };
            }
        }
    }

    if E::FORMAT.is_scaled() {
        for r in 0..ROWS {
            for p in 0..PANELS {
                let (scaled, own) = (totals[r][p] * simd.load(vector(right.scales, p, 0)), number(left.scales, r, 0));
                totals[r][p] = if is_grouped { scaled + own } else { scaled * own };
            }
        }
    }
    totals
}

#[inline(always)]
fn store<S: Simd, const ROWS: usize, const PANELS: usize>(
    mut sums: [[F32<S>; PANELS]; ROWS],
    out: [&mut [f32]; ROWS],
    base: Base,
    columns: Range<usize>,
) {
    let width = columns.end - columns.start;
    match base {
        Base::Zero => {}
        Base::Bias(bias) => {
            for sums in &mut sums {
                add(sums, &bias[columns.start..][..width]);
            }
        }
        Base::Out => {
            for r in 0..ROWS {
                add(&mut sums[r], &out[r][..width]);
            }
        }
    }
    for r in 0..ROWS {
        for p in 0..PANELS {
            sums[r][p].store(&mut out[r][p * LANES..width]);
        }
    }
}

#[inline(always)]
fn add<S: Simd, const PANELS: usize>(sums: &mut [F32<S>; PANELS], row: &[f32]) {
    for (p, sum) in sums.iter_mut().enumerate() {
        *sum += sum.0.load(&row[p * LANES..]);
    }
}
