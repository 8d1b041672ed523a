//! Whole products: shared among threads, and cut into blocks that fit in cache.

use super::pack::Factor;
use super::tile::{Base, Right, TILE_ROWS, multiply};
use super::view::{ViewMut, ranges};
use super::{Cpu, READ_COST};
use crate::simd::LANES;
use crate::{Format, Isa};

/// Words of the left factor in one block, which stays in the second-level cache while the right factor passes.
const BLOCK_WORDS: usize = 32 * 1024;
/// Blocks hold whole tiles and whole panels.
const BLOCK_ROWS_UNIT: usize = 48;
/// Deeper products go in parts, each with its own scales in a scaled format.
pub const BLOCK_DEPTH: usize = 2048;

impl Cpu<'_> {
    /// `out[i, j] = base + left's line i · right's line j`.
    pub(super) fn product(&mut self, out: ViewMut, left: Factor, right: Right, format: Format, base: Base) {
        let (isa, rows, columns, depth) = (self.isa, out.height(), out.width(), left.depth());
        assert_eq!(left.lines(), rows);
        let first_block = left.part(0..rows.min(block_rows(format, depth)), 0..depth.min(BLOCK_DEPTH));
        let scratch_len = first_block.left_len(format);

        // Few rows are bound by reading the weights, so each thread takes a share of those.
        if rows < 4 * TILE_ROWS * self.team.threads() {
            let panel_cost = (rows * depth * LANES).max(READ_COST * format.panel_len(depth));
            let strips = out.column_chunks(self.share(columns.div_ceil(LANES), panel_cost) * LANES);
            self.each_with_scratch(strips, scratch_len, |(columns, out), scratch| {
                let base = if let Base::Bias(bias) = base { Base::Bias(&bias[columns.clone()]) } else { base };
                in_blocks(isa, format, out, left, right.starting_at(columns.start, 0), base, scratch);
            });
        } else {
            let bands = out.row_chunks(self.share(rows, columns * depth).next_multiple_of(TILE_ROWS));
            self.each_with_scratch(bands, scratch_len, |(rows, out), scratch| {
                in_blocks(isa, format, out, left.part(rows, 0..depth), right, base, scratch);
            });
        }
    }

    /// [`Self::product`], for a right factor that is not packed yet.
    #[cfg(feature = "training")]
    pub(super) fn pack_and_multiply(&mut self, out: ViewMut, left: Factor, right: Factor, format: Format, base: Base) {
        let mut memory = self.right_factor.take().unwrap_or_else(|| crate::Memory::owned(0));
        let packed = memory.reserve(format.packed_len(right.lines(), right.depth()));
        self.pack_factor(packed, right, format);
        self.product(out, left, Right::panels(packed, format, right.depth()), format, base);
        self.right_factor = Some(memory);
    }

    pub(super) fn pack_factor(&mut self, packed: &mut [f32], factor: Factor, format: Format) {
        let (isa, depth) = (self.isa, factor.depth());
        let panels = self.share(factor.lines().div_ceil(LANES), LANES * depth * super::ELEMENT_COST);
        let parts = packed.chunks_mut(panels * format.panel_len(depth)).zip(ranges(factor.lines(), panels * LANES));
        self.team.each(parts, |(packed, lines)| {
            factor.part(lines, 0..depth).pack(isa, format, packed);
        });
    }
}

fn block_rows(format: Format, depth: usize) -> usize {
    let words = format.steps(depth.min(BLOCK_DEPTH)) * if format.is_grouped() { 2 } else { 1 };
    (BLOCK_WORDS / words / BLOCK_ROWS_UNIT).max(1) * BLOCK_ROWS_UNIT
}

fn in_blocks(isa: Isa, format: Format, out: ViewMut, left: Factor, right: Right, base: Base, scratch: &mut [f32]) {
    for (rows, mut out) in out.row_chunks(block_rows(format, left.depth())) {
        for depth in ranges(left.depth(), BLOCK_DEPTH) {
            let left = left.part(rows.clone(), depth.clone()).as_left(isa, format, scratch);
            let right = right.starting_at(0, format.steps(depth.start));
            let base = if depth.start == 0 { base } else { Base::Out };
            multiply(isa, format, out.reborrow(), left, right, depth.len(), base);
        }
    }
}
