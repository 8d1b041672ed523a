//! The operations of the backward pass and the optimizers on the CPU.

use core::ops::Range;

use bytemuck::Pod;

use super::attention::HeadGradients;
use super::forward::position_of;
use super::norm::Normalizer;
use super::pack::Factor;
use super::tile::{Base, Right};
use super::view::{View, ViewMut, ranges};
use super::{Cpu, ELEMENT_COST, activation, elementwise, loss, optimizer};
use crate::simd::LANES;
use crate::{
    Activation, AdamW, Aligned, Dropout, Format, Gradients, Heads, Linear, Muon, Norm, Span, Training, Update,
};

impl Training for Cpu<'_> {
    type Owned<T: Pod + Send + Sync> = Aligned<T>;

    fn zeros<T: Pod + Send + Sync>(&mut self, len: usize) -> Aligned<T> {
        Aligned::zeros(len)
    }

    fn clear(&mut self, x: &mut [f32]) {
        let share = self.share(x.len(), 1);
        self.team.each(x.chunks_mut(share), |x| x.fill(0.0));
    }

    /// Scaling to int16 would cost more than these small products gain.
    fn relax_attention(&mut self, format: Format) {
        self.attention_format = if format == Format::Bf16Dot { format } else { Format::F32 };
    }

    /// The matrix, then its transpose.
    fn packed_len(format: Format, outputs: usize, inputs: usize) -> usize {
        format.packed_len(outputs, inputs) + format.packed_len(inputs, outputs)
    }

    fn pack(&mut self, packed: &mut [f32], weights: &[f32], inputs: usize, format: Format) {
        if format == Format::I8Dot {
            return super::pack(self.isa, packed, weights, inputs, format);
        }
        let weights = View::new(weights, inputs);
        let (matrix, transpose) = packed.split_at_mut(format.packed_len(weights.rows, inputs));
        self.pack_factor(matrix, Factor::Rows(weights), format);
        self.pack_factor(transpose, Factor::Columns(weights), format);
    }

    fn cross_entropy(
        &mut self,
        losses: &mut [f32],
        logits: &mut [f32],
        targets: &[u32],
        vocab: usize,
        scale: Option<f32>,
    ) {
        assert_eq!(logits.len(), targets.len() * vocab);
        let (isa, rows) = (self.isa, self.share(targets.len(), vocab * ELEMENT_COST));
        let parts = losses.chunks_mut(rows).zip(logits.chunks_mut(rows * vocab)).zip(targets.chunks(rows));
        self.team.each(parts, |((losses, logits), targets)| loss::cross_entropy(isa, losses, logits, targets, scale));
    }

    fn embed_backward(
        &mut self,
        d_tokens: &mut [f32],
        d_positions: Option<&mut [f32]>,
        d_out: &[f32],
        ids: &[u32],
        span: Span<Self>,
    ) {
        let d_out = View::new(d_out, d_out.len() / ids.len());
        self.scatter_rows(d_tokens, d_out, |row| ids[row] as usize);
        if let Some(d_positions) = d_positions {
            self.scatter_rows(d_positions, d_out, position_of(span));
        }
    }

    fn norm_backward(&mut self, d: &mut [f32], mut d_norm: Gradients<Self>, saved: &[f32], norm: Norm<Self>) {
        let width = norm.gain.len();
        self.norm_gradients(&mut d_norm, View::new(d, width), saved);
        self.normalize_backward(ViewMut::new(d, width), saved, norm);
    }

    fn norm_heads_backward(
        &mut self,
        d_qkv: &mut [f32],
        mut d_norm: Gradients<Self>,
        saved: &[f32],
        heads: Heads,
        range: Range<usize>,
        norm: Norm<Self>,
    ) {
        for (saved, head) in saved.chunks_exact(saved.len() / range.len()).zip(range) {
            let columns = head * heads.size..(head + 1) * heads.size;
            self.norm_gradients(&mut d_norm, View::new(d_qkv, heads.qkv_width()).columns(columns.clone()), saved);
            self.normalize_backward(ViewMut::new(d_qkv, heads.qkv_width()).columns(columns), saved, norm);
        }
    }

    fn linear_backward(
        &mut self,
        d_x: &mut [f32],
        d_linear: Gradients<Self>,
        d_out: &[f32],
        x: &[f32],
        Linear { matrix, .. }: Linear<Self>,
    ) {
        let (format, inputs, outputs) = (matrix.format, matrix.inputs, matrix.outputs);
        let (d_out, x) = (View::new(d_out, outputs), View::new(x, inputs));
        if let Some(d_bias) = d_linear.bias {
            self.add_rows(d_bias, d_out, None);
        }
        let d_weight = ViewMut::new(d_linear.weight, inputs);
        self.pack_and_multiply(d_weight, Factor::Columns(d_out), Factor::Columns(x), format, Base::Out);
        let transpose = Right::panels(&matrix.packed[format.packed_len(outputs, inputs)..], format, outputs);
        self.product(ViewMut::new(d_x, inputs), Factor::Rows(d_out), transpose, format, Base::Zero);
    }

    fn rotate_backward(&mut self, d_qkv: &mut [f32], angles: &[f32], heads: Heads, span: Span<Self>) {
        self.turn(d_qkv, angles, heads, span, -1.0);
    }

    fn attend_backward(
        &mut self,
        d_qkv: &mut [f32],
        d_out: &[f32],
        _out: &[f32],
        log_sums: &[f32],
        qkv: &[f32],
        heads: Heads,
        span: Span<Self>,
        dropout: Option<Dropout<Self>>,
    ) {
        let (attention, kv_heads) = self.attention(qkv, heads, span.length, None, dropout);
        let d_out = View::new(d_out, heads.width());
        let log_sums = View::new(log_sums, d_out.rows);
        let (d_queries, d_rest) = ViewMut::new(d_qkv, heads.qkv_width()).split_columns(heads.width());
        let (d_keys, d_values) = d_rest.split_columns(heads.kv_width());

        let columns = kv_heads * heads.size;
        let strips = d_keys.column_chunks(columns).zip(d_values.column_chunks(columns));
        let strips = d_queries.column_chunks(columns * heads.group()).zip(strips);
        let gradients = strips.map(|((_, d_queries), ((_, d_keys), (_, d_values)))| HeadGradients {
            d_queries,
            d_keys,
            d_values,
            d_out,
            log_sums,
        });
        let parts = ranges(heads.kv, kv_heads).zip(gradients);
        self.each_with_scratch(parts, attention.backward_scratch_len(), |(kv_heads, gradients), scratch| {
            attention.backward(kv_heads, gradients, scratch);
        });
    }

    fn activate_backward(&mut self, x: &mut [f32], d_out: &[f32], hidden: usize, activation: Activation) {
        let (isa, rows) = (self.isa, self.share(d_out.len() / hidden, hidden * ELEMENT_COST));
        let parts = x.chunks_mut(rows * activation.inputs(hidden)).zip(d_out.chunks(rows * hidden));
        self.team.each(parts, |(x, d_out)| activation::backward(isa, x, d_out, hidden, activation));
    }

    fn sum_squares(&mut self, out: &mut [f32], x: &[f32]) {
        out[0] = elementwise::sum_squares(self.isa, x);
    }

    fn adamw(&mut self, weights: &mut [f32], moments: &mut [f32], update: Update<Self>, adamw: AdamW) {
        optimizer::adamw(self, weights, moments, update, adamw);
    }

    fn muon(&mut self, weights: &mut [f32], momentum: &mut [f32], update: Update<Self>, muon: Muon) {
        optimizer::muon(self, weights, momentum, update, muon);
    }
}

// Sums over rows are shared out by columns, so that each sum keeps its order on any number of threads.
impl Cpu<'_> {
    fn columns_share(&self, x: View) -> usize {
        self.share(x.columns.div_ceil(LANES), LANES * x.rows * ELEMENT_COST) * LANES
    }

    fn add_rows(&mut self, sums: &mut [f32], x: View, factors: Option<View>) {
        let (isa, share) = (self.isa, self.columns_share(x));
        self.team.each(sums.chunks_mut(share).zip(ranges(x.columns, share)), |(sums, columns)| {
            let factors = factors.map(|factors| factors.columns(columns.clone()));
            elementwise::add_rows(isa, sums, x.columns(columns), factors);
        });
    }

    /// Adds each row of `x` to the row of `table` that `target_of` names.
    fn scatter_rows(&mut self, table: &mut [f32], x: View, target_of: impl Fn(usize) -> usize + Sync) {
        let (isa, share) = (self.isa, self.columns_share(x));
        self.team.each(ViewMut::new(table, x.columns).column_chunks(share), |(columns, mut table)| {
            let x = x.columns(columns);
            (0..x.rows)
                .for_each(|row| elementwise::add_rows(isa, table.row(target_of(row)), x.rows(row..row + 1), None));
        });
    }

    fn norm_gradients(&mut self, d_norm: &mut Gradients<Self>, d_out: View, saved: &[f32]) {
        let units = View::new(&saved[..d_out.rows * d_out.columns], d_out.columns);
        self.add_rows(d_norm.weight, d_out, Some(units));
        if let Some(d_bias) = &mut d_norm.bias {
            self.add_rows(d_bias, d_out, None);
        }
    }

    fn normalize_backward(&mut self, d: ViewMut, saved: &[f32], norm: Norm<Self>) {
        let (normalizer, width) = (Normalizer::new(self.isa, norm), d.width());
        let (rows, (units, scales)) =
            (self.share(d.height(), width * ELEMENT_COST), saved.split_at(d.height() * width));
        let parts = d.row_chunks(rows).zip(units.chunks(rows * width).zip(scales.chunks(rows)));
        self.team.each(parts, |((_, d), (units, scales))| normalizer.backward(d, units, scales));
    }
}
