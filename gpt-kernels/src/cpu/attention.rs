//! Causal attention, forward and backward, a block of queries at a time.
//!
//! A block meets only the keys that its last query sees, which skips the masked half. Its scores never leave the
//! cache, and the backward pass computes them again. All products are the matmul tile's.

use core::ops::Range;

use super::cache::{HeadCache, padded};
use super::dropout::Masks;
use super::elementwise;
use super::pack::{Factor, spread_stride};
use super::tile::{Base, Left, Right, multiply};
use super::view::{View, ViewMut, ranges};
use crate::isa::with_simd;
use crate::simd::{IS_BARE_METAL, LANES, Simd, Vectors, for_vectors};
use crate::{Format, Heads, Isa};

/// Larger blocks waste more products above the diagonal, and smaller ones read the keys more often.
const BLOCK_ROWS: usize = 24;
/// Pairs are made within each 32 positions.
const PAIRED_BLOCK_ROWS: usize = 2 * LANES;

/// A number for each row of a block.
type PerRow = [f32; if cfg!(feature = "training") { PAIRED_BLOCK_ROWS } else { BLOCK_ROWS }];
/// Keys or values, with their format.
type Stored<'a> = (Right<'a>, Format);

/// The scratch for the scores of up to `rows` queries that see up to `positions` keys.
pub fn scores_len(rows: usize, positions: usize) -> usize {
    rows.min(BLOCK_ROWS) * spread_stride(positions)
}

/// The inputs that both passes share.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub isa: Isa,
    /// `[sequences * length, heads.qkv_width()]`.
    pub qkv: View<'a>,
    pub heads: Heads,
    pub length: usize,
    /// The positions that a cache holds before each sequence's first row, or before that of all.
    pub starts: &'a [u32],
    pub masks: Option<Masks<'a>>,
    pub is_cached: bool,
    /// Of the products, if it is not cached: f32, or bf16 pairs.
    pub format: Format,
}

/// The caches of a range of key/value heads.
pub struct Caches<'a> {
    /// A row for each head, with a part of `len` for each text.
    pub memory: ViewMut<'a>,
    pub len: usize,
    pub slots: &'a [u32],
    pub format: Format,
}

/// Some queries of one head, from one sequence.
struct Block {
    sequence: usize,
    head: usize,
    /// Within the sequence.
    queries: Range<usize>,
    /// Within `qkv`.
    rows: Range<usize>,
    /// The keys that the last query sees.
    seen: usize,
}

impl Block {
    /// Its `scores`, as `[queries, seen]`.
    fn view<'s>(&self, scores: &'s [f32]) -> View<'s> {
        View::new(scores, spread_stride(self.seen)).columns(0..self.seen)
    }
}

/// What the backward pass reads and writes for a range of key/value heads.
pub struct HeadGradients<'a> {
    pub d_queries: ViewMut<'a>,
    pub d_keys: ViewMut<'a>,
    pub d_values: ViewMut<'a>,
    /// For all heads, as is `log_sums`.
    pub d_out: View<'a>,
    pub log_sums: View<'a>,
}

impl<'a> Attention<'a> {
    pub fn forward_scratch_len(self) -> usize {
        self.forward_scores_len() + if self.is_cached { 0 } else { self.left_len() + 2 * self.packed_len() }
    }

    /// `out`, `log_sums[heads, rows]` and `cache` hold only the share of `kv_heads`.
    pub fn forward(
        self,
        kv_heads: Range<usize>,
        mut out: ViewMut,
        mut log_sums: ViewMut,
        mut cache: Option<Caches>,
        scratch: &mut [f32],
    ) {
        let (size, first_head) = (self.heads.size, kv_heads.start * self.heads.group());
        let (scores, scratch) = scratch.split_at_mut(self.forward_scores_len());
        let (left, own) = scratch.split_at_mut(if self.is_cached { 0 } else { self.left_len() });
        for (sequence, kv_head) in self.units(kv_heads.clone()) {
            let (memory, format) = match &mut cache {
                Some(Caches { memory, len, slots, format }) => {
                    (&mut memory.row(kv_head - kv_heads.start)[slots[sequence] as usize * *len..][..*len], *format)
                }
                None => (&mut own[..HeadCache::len(size, self.length, Format::F32)], self.format),
            };
            let [keys, values] = self.store(memory, format, sequence, kv_head).map(|right| (right, format));

            if self.length == 1 && self.is_cached && self.masks.is_none() && !IS_BARE_METAL {
                let heads = kv_head * self.heads.group() - first_head..(kv_head + 1) * self.heads.group() - first_head;
                let out = &mut out.row(sequence)[heads.start * size..heads.end * size];
                self.decode(out, scores, (sequence, kv_head), [keys, values]);
                continue;
            }
            for block in self.blocks(sequence, kv_head) {
                let mut out = out.reborrow().rows(block.rows.clone()).columns(self.columns(block.head - first_head));
                let log_sums = &mut log_sums.row(block.head - first_head)[block.rows.clone()];
                let scores = self.dot_with_positions(scores, &block, self.part(self.qkv, &block), keys, left);
                let sums = self.exponentiate(scores, log_sums, &block);
                self.multiply(out.reborrow(), Factor::Rows(block.view(scores)), values, Base::Zero, left);
                elementwise::divide_rows(self.isa, out, &sums);
            }
        }
    }

    /// Puts a sequence's keys and values in `memory`, after any that it holds.
    fn store(self, memory: &mut [f32], format: Format, sequence: usize, kv_head: usize) -> [Right<'_>; 2] {
        let [keys, values] = self.keys_and_values(sequence, kv_head);
        if self.is_paired() {
            let (for_keys, for_values) = memory.split_at_mut(format.packed_len(keys.rows, keys.columns));
            return [self.pack(Factor::Rows(keys), for_keys).0, self.pack(Factor::Columns(values), for_values).0];
        }
        let mut cache = HeadCache::new(memory, self.heads.size, format);
        cache.store(self.isa, self.start(sequence), keys, values);
        cache.into_keys_and_values()
    }

    /// A lone token's heads that share keys go as the rows of one block, which reads those keys once.
    fn decode(
        self,
        out: &mut [f32],
        scores: &mut [f32],
        (sequence, kv_head): (usize, usize),
        [keys, values]: [Stored; 2],
    ) {
        let (size, group, seen) = (self.heads.size, self.heads.group(), self.start(sequence) + 1);
        let queries = View::new(&self.qkv.row(sequence)[kv_head * group * size..][..group * size], size);
        for (heads, mut out) in ViewMut::new(out, size).row_chunks(BLOCK_ROWS) {
            let block = Block { sequence, head: 0, queries: 0..1, rows: 0..1, seen };
            let scores = self.dot_with_positions(scores, &block, queries.rows(heads), keys, &mut []);
            let sums = self.exponentiate(scores, &mut [0.0; BLOCK_ROWS], &block);
            self.multiply(out.reborrow(), Factor::Rows(block.view(scores)), values, Base::Zero, &mut []);
            elementwise::divide_rows(self.isa, out, &sums);
        }
    }

    pub fn backward_scratch_len(self) -> usize {
        2 * self.forward_scores_len() + self.left_len() + 4 * self.packed_len()
    }

    pub fn backward(self, kv_heads: Range<usize>, mut gradients: HeadGradients, mut scratch: &mut [f32]) {
        let first_head = kv_heads.start * self.heads.group();
        let mut take = |len: usize| scratch.split_off_mut(..len).expect("backward_scratch_len");
        let [weights, d_scores, left] =
            [self.forward_scores_len(), self.forward_scores_len(), self.left_len()].map(&mut take);
        let [key_rows, value_rows, key_columns, right] = [self.packed_len(); 4].map(take);
        gradients.d_keys.clear();
        gradients.d_values.clear();

        for (sequence, kv_head) in self.units(kv_heads.clone()) {
            let [keys, values] = self.keys_and_values(sequence, kv_head);
            let group = self.heads.group() * self.heads.size;
            let queries = self.qkv.rows(self.rows(sequence)).columns(kv_head * group..(kv_head + 1) * group);
            elementwise::prefetch(self.isa, [keys, values, queries]);
            let key_rows = self.pack(Factor::Rows(keys), key_rows);
            let value_rows = self.pack(Factor::Rows(values), value_rows);
            let key_columns = self.pack(Factor::Columns(keys), key_columns);

            for block in self.blocks(sequence, kv_head) {
                let (queries, d_out) = (self.part(self.qkv, &block), self.part(gradients.d_out, &block));
                let weights = self.dot_with_positions(weights, &block, queries, key_rows, left);
                let d_scores = self.dot_with_positions(d_scores, &block, d_out, value_rows, left);
                let log_sums = &gradients.log_sums.row(block.head)[block.rows.clone()];
                self.softmax_backward(weights, d_scores, &block, log_sums);
                let (weights, d_scores) = (block.view(weights), block.view(d_scores));

                let d_queries = gradients.d_queries.reborrow().rows(block.rows.clone());
                let d_queries = d_queries.columns(self.columns(block.head - first_head));
                self.multiply(d_queries, Factor::Rows(d_scores), key_columns, Base::Zero, left);

                // d_keys += d_scoresᵀ · queries, and d_values += weightsᵀ · d_out.
                let seen = sequence * self.length..sequence * self.length + block.seen;
                let sums = [(&mut gradients.d_keys, d_scores, queries), (&mut gradients.d_values, weights, d_out)];
                for (sum, by_key, by_element) in sums {
                    let sum = sum.reborrow().rows(seen.clone()).columns(self.columns(kv_head - kv_heads.start));
                    let by_element = self.pack(Factor::Columns(by_element), right);
                    self.multiply(sum, Factor::Columns(by_key), by_element, Base::Out, left);
                }
            }
        }
    }

    /// Turns scores into `exp(score - the row's greatest)` with dropout. Returns each row's sum before dropout.
    fn exponentiate(self, scores: &mut [f32], log_sums: &mut [f32], block: &Block) -> PerRow {
        let (scale, stride, mut sums) = (self.scale(), spread_stride(block.seen), PerRow::default());
        with_simd!(self.isa, |simd| {
            // The maxima take a pass of their own, so that no row waits for its horizontal reduction.
            for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
                let mut greatest = simd.splat(f32::NEG_INFINITY);
                for scores in self.hide_future(simd, scores, block, row) {
                    greatest = greatest.max(simd.load(scores));
                }
                log_sums[row] = greatest.greatest() * scale;
            }
            for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
                let (mask, mut sum) = (self.mask(block, row), simd.splat(0.0));
                for (index, scores) in scores[..padded(block.seen)].as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let mut weights = simd.load(scores).mul_add(scale, -log_sums[row]).exp();
                    sum += weights;
                    if let Some(mask) = mask {
                        weights = weights * mask.at(simd, index * LANES);
                    }
                    weights.store(scores);
                }
                sums[row] = sum.sum();
            }
        });
        if cfg!(feature = "training") && !self.is_cached {
            log_sums.iter_mut().zip(sums).for_each(|(greatest, sum)| *greatest += libm::logf(sum));
        }
        sums
    }

    /// Turns `scores` into the weights after dropout, and `d`, the gradient of those, into the scores' gradient.
    fn softmax_backward(self, scores: &mut [f32], d: &mut [f32], block: &Block, log_sums: &[f32]) {
        let (scale, stride, mut means) = (self.scale(), spread_stride(block.seen), PerRow::default());
        let gain = self.mask(block, 0).map_or(1.0, |mask| mask.gain);
        with_simd!(self.isa, |simd| {
            // The mean of `d` is also `out · d_out`, but that is rounded otherwise, and the two nearly cancel.
            for (row, (scores, d)) in scores.chunks_exact_mut(stride).zip(d.chunks_exact_mut(stride)).enumerate() {
                let (mask, mut mean) = (self.mask(block, row), simd.splat(0.0));
                let scores = self.hide_future(simd, scores, block, row);
                for (index, (scores, d)) in scores.iter_mut().zip(d.as_chunks::<LANES>().0).enumerate() {
                    let mut weights = simd.load(scores).mul_add(scale, -log_sums[row]).exp();
                    // Until the second pass, a dropped weight is negative.
                    if let Some(mask) = mask {
                        weights = weights * mask.choose(simd, index * LANES, -1.0, 1.0);
                    }
                    mean = weights.max(0.0).mul_add(simd.load(d), mean);
                    weights.store(scores);
                }
                means[row] = mean.sum() * gain;
            }
            for ((scores, d), mean) in scores.chunks_exact_mut(stride).zip(d.chunks_exact_mut(stride)).zip(means) {
                for_vectors!(padded(block.seen), |scores, d| {
                    let (weights, kept) = (simd.load(scores).abs(), simd.load(scores).max(0.0) * gain);
                    (kept.mul_add(simd.load(d), weights * -mean) * scale).store(d);
                    kept.store(scores);
                });
            }
        });
    }

    /// Sets to -∞ the scores of keys after a row's own, and returns the row's vectors.
    #[inline(always)]
    fn hide_future<'s, S: Simd>(
        self,
        simd: S,
        row: &'s mut [f32],
        block: &Block,
        index: usize,
    ) -> &'s mut [[f32; LANES]] {
        let visible = block.seen.min(block.seen - block.queries.len() + index + 1);
        let vectors = row[..padded(block.seen)].as_chunks_mut().0;
        for (index, scores) in vectors.iter_mut().enumerate().skip(visible / LANES) {
            simd.load(scores).first_or(visible.saturating_sub(index * LANES), f32::NEG_INFINITY).store(scores);
        }
        vectors
    }

    /// Each of `rows` dotted with each position that the block sees, as `[rows, spread_stride]`.
    fn dot_with_positions<'s>(
        self,
        to: &'s mut [f32],
        block: &Block,
        rows: View,
        positions: Stored,
        scratch: &mut [f32],
    ) -> &'s mut [f32] {
        let stride = spread_stride(block.seen);
        let to = &mut to[..rows.rows * stride];
        let out = ViewMut::new(to, stride).columns(0..padded(block.seen));
        self.multiply(out, Factor::Rows(rows), positions, Base::Zero, scratch);
        to
    }

    /// Only pairs need the `scratch`.
    #[inline(always)]
    fn multiply(self, out: ViewMut, left: Factor, (right, format): Stored, base: Base, scratch: &mut [f32]) {
        let lines = match left {
            _ if self.is_paired() => left.as_left(self.isa, format, scratch),
            Factor::Columns(view) => Left::columns(view, 0),
            Factor::Rows(view) | Factor::ForInt8(view, _) => Left::rows(view, 0),
        };
        multiply(self.isa, format, out, lines, right, left.depth(), base);
    }

    fn pack<'s>(self, factor: Factor, to: &'s mut [f32]) -> Stored<'s> {
        (factor.pack(self.isa, self.format, to), self.format)
    }

    fn is_paired(self) -> bool {
        cfg!(feature = "training") && self.format.is_paired()
    }

    fn block_rows(self) -> usize {
        if self.is_paired() { PAIRED_BLOCK_ROWS } else { BLOCK_ROWS }
    }

    /// Enough for one head of a sequence, packed either way.
    fn packed_len(self) -> usize {
        padded(self.length) * padded(self.heads.size)
    }

    /// Enough for a block's scores or queries, as the left side of a product.
    fn left_len(self) -> usize {
        PAIRED_BLOCK_ROWS * (LANES + spread_stride(self.length.max(self.heads.size)))
    }

    fn start(self, sequence: usize) -> usize {
        *self.starts.get(sequence).unwrap_or(&self.starts[0]) as usize
    }

    /// The most keys that a query sees.
    pub fn most_seen(self) -> usize {
        self.starts.iter().max().map_or(0, |&start| start as usize) + self.length
    }

    fn forward_scores_len(self) -> usize {
        self.length.max(self.heads.group()).min(self.block_rows()) * spread_stride(self.most_seen())
    }

    /// Each sequence with each of `kv_heads`.
    fn units(self, kv_heads: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        (0..self.qkv.rows / self.length).flat_map(move |sequence| kv_heads.clone().map(move |head| (sequence, head)))
    }

    /// The blocks of every query head that shares `kv_head`.
    fn blocks(self, sequence: usize, kv_head: usize) -> impl Iterator<Item = Block> {
        let (group, first_row, start) = (self.heads.group(), sequence * self.length, self.start(sequence));
        let (length, block_rows) = (self.length, self.block_rows());
        (kv_head * group..(kv_head + 1) * group).flat_map(move |head| {
            ranges(length, block_rows).map(move |queries| {
                let rows = first_row + queries.start..first_row + queries.end;
                Block { sequence, head, seen: start + queries.end, queries, rows }
            })
        })
    }

    fn keys_and_values(self, sequence: usize, kv_head: usize) -> [View<'a>; 2] {
        let key_head = self.heads.query + kv_head;
        [key_head, key_head + self.heads.kv].map(|head| self.qkv.rows(self.rows(sequence)).columns(self.columns(head)))
    }

    fn rows(self, sequence: usize) -> Range<usize> {
        sequence * self.length..(sequence + 1) * self.length
    }

    fn part<'v>(self, view: View<'v>, block: &Block) -> View<'v> {
        view.rows(block.rows.clone()).columns(self.columns(block.head))
    }

    fn columns(self, head: usize) -> Range<usize> {
        head * self.heads.size..(head + 1) * self.heads.size
    }

    #[inline(always)]
    fn mask(self, block: &Block, row: usize) -> Option<super::dropout::Mask> {
        Some(
            self.masks
                .filter(|_| cfg!(feature = "training"))?
                .row(block.sequence, block.head * self.length + block.queries.start + row),
        )
    }

    fn scale(self) -> f32 {
        1.0 / libm::sqrtf(self.heads.size as f32)
    }
}
