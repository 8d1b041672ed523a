//! The keys and values of one head and one text, as the tile's right side reads them.
//!
//! A layer's cache is `[kv heads, texts]` of these.

use bytemuck::must_cast_slice_mut;

use super::encoding::{Encoding, Half};
use super::tile::Right;
use super::view::View;
use crate::isa::with_simd;
use crate::simd::{F32, IS_BARE_METAL, LANES, Simd, Vectors, for_vectors};
use crate::{Format, Isa};

/// f16's greatest number. Beyond it a key would be infinite.
const GREATEST_HALF: f32 = 65_504.0;

pub struct HeadCache<'a> {
    /// Panels of 16 positions: `[capacity / 16, size, 16]`.
    keys: &'a mut [f32],
    /// `[capacity, padded(size)]`.
    values: &'a mut [f32],
    size: usize,
    /// F32 or F16.
    format: Format,
}

impl<'a> HeadCache<'a> {
    pub fn len(size: usize, capacity: usize, format: Format) -> usize {
        Self::lens(size, capacity, format).iter().sum()
    }

    /// Of the keys and of the values of so many positions.
    fn lens(size: usize, positions: usize, format: Format) -> [usize; 2] {
        [size, padded(size)].map(|numbers| positions.div_ceil(LANES) * numbers * format.step_len())
    }

    pub fn new(memory: &'a mut [f32], size: usize, format: Format) -> Self {
        assert!(matches!(format, Format::F32 | Format::F16), "a cache is f32 or f16");
        let (keys, values) = memory.split_at_mut(memory.len() / (size + padded(size)) * size);
        Self { keys, values, size, format }
    }

    pub fn into_keys_and_values(self) -> [Right<'a>; 2] {
        [Right::panels(self.keys, self.format, self.size), Right::rows(self.values, self.format, self.size)]
    }

    /// Takes over the first `positions` of another.
    pub fn copy_from(&mut self, other: &Self, positions: usize) {
        let [keys, values] = Self::lens(self.size, positions, self.format);
        self.keys[..keys].copy_from_slice(&other.keys[..keys]);
        self.values[..values].copy_from_slice(&other.values[..values]);
    }

    pub fn store(&mut self, isa: Isa, start: usize, keys: View, values: View) {
        let (size, format, step_len) = (self.size, self.format, self.format.step_len());
        with_simd!(isa, |simd| {
            let mut row = 0;
            while row < keys.rows {
                let (position, panel) = (start + row, &mut self.keys[(start + row) / LANES * size * step_len..]);
                if position.is_multiple_of(LANES) && keys.rows - row >= LANES && !IS_BARE_METAL {
                    store_panel(simd, format, panel, keys.rows(row..row + LANES));
                    row += LANES;
                } else {
                    store_lane(simd, format, &mut panel[..size * step_len], position % LANES, keys.row(row));
                    row += 1;
                }
            }
            let mut steps = self.values[start * size.div_ceil(LANES) * step_len..].chunks_exact_mut(step_len);
            for row in 0..values.rows {
                let value = values.row(row);
                for_vectors!(size, |value| write(format, steps.next().expect("room in the cache"), simd.load(value)));
            }
        });
    }
}

#[inline(always)]
fn store_panel<S: Simd>(simd: S, format: Format, panel: &mut [f32], keys: View) {
    let mut steps = panel[..keys.columns * format.step_len()].chunks_exact_mut(format.step_len());
    for first in (0..keys.columns).step_by(LANES) {
        let mut block = [simd.splat(0.0); LANES];
        for (row, lanes) in block.iter_mut().enumerate() {
            *lanes = simd.load(&keys.row(row)[first..]);
        }
        for (lanes, step) in F32::transpose(block).into_iter().zip(&mut steps) {
            write(format, step, lanes);
        }
    }
}

#[inline(always)]
fn store_lane<S: Simd>(simd: S, format: Format, panel: &mut [f32], lane: usize, key: &[f32]) {
    // The tile reads whole panels, and whatever the memory held might be slow to multiply.
    if lane == 0 {
        panel.fill(0.0);
    }
    if format == Format::F32 {
        return panel.as_chunks_mut::<LANES>().0.iter_mut().zip(key).for_each(|(step, &number)| step[lane] = number);
    }
    let mut steps = must_cast_slice_mut::<_, u16>(panel).as_chunks_mut::<LANES>().0.iter_mut();
    for_vectors!(key.len(), |key| {
        let mut halves = [0.0; LANES / 2];
        write(format, &mut halves, simd.load(key));
        for (&half, step) in must_cast_slice_mut::<_, u16>(&mut halves).iter().zip(&mut steps) {
            step[lane] = half;
        }
    });
}

#[inline(always)]
fn write<S: Simd>(format: Format, step: &mut [f32], lanes: F32<S>) {
    if format == Format::F32 {
        lanes.store(step)
    } else {
        Half::write_step(lanes.max(-GREATEST_HALF).min(GREATEST_HALF), step)
    }
}

pub fn padded(len: usize) -> usize {
    len.next_multiple_of(LANES)
}
