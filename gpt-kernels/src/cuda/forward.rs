//! The forward pass's operations on a GPU.

use core::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::arguments::{self, BatchPositions, Epilogue, Fusion, Rope, Rows, pointer};
use super::attention::{self, Attention};
use super::linear::{FusedActivation, is_decoded};
use super::module::Module;
use super::norm::{self, NormFusion};
use super::operand::MatmulOperand;
use super::{Cuda, Slice};
use crate::{
    Activation, Backend, Buffer, Cache, Dropout, Format, HeadNorm, Heads, Linear, Matrix, Norm, Residual, Span,
};

type Floats = Slice<f32>;

impl Backend for Cuda {
    type Buffer<T: Pod + Send + Sync> = Slice<T>;

    fn upload<T: Pod + Send + Sync>(&mut self, to: &mut Slice<T>, from: &[T]) {
        assert_eq!(to.len(), from.len());
        self.flush();
        self.queue.upload(to.address(), cast_slice(from));
    }

    fn download<T: Pod + Send + Sync>(&mut self, to: &mut [T], from: &Slice<T>) {
        assert_eq!(to.len(), from.len());
        self.flush();
        self.queue.download(cast_slice_mut(to), from.address());
    }

    fn submit(&mut self) {
        self.flush();
        self.queue.submit();
    }

    fn fault(&self) -> Option<&str> {
        self.queue.fault.as_ref().map(|fault| &*fault.0)
    }

    fn cache_len(heads: Heads, capacity: usize, format: Format) -> usize {
        attention::get_cache_len(heads, capacity, format)
    }

    fn copy_cache(&mut self, cache: Cache<Self>, heads: Heads, positions: usize) {
        self.copy_slot(cache, heads, positions);
    }

    fn embed(
        &mut self,
        out: &mut Floats,
        ids: &Slice<u32>,
        tokens: Matrix<Self>,
        positions: Option<&Floats>,
        span: Span<Self>,
    ) {
        let out = Rows::padded(out, ids.len(), tokens.inputs);
        let MatmulOperand { matrix, is_transposed } = MatmulOperand::from_weights(tokens);
        let launch = out.launch(Module::Embedding, c"embed").with(out).with(pointer(ids)).with(matrix);
        self.launch(
            launch.with(u32::from(is_transposed)).with(pointer(positions)).with(BatchPositions::of(span, ids.len())),
        );
    }

    fn norm(&mut self, out: &mut Floats, saved: &mut Floats, x: &Floats, norm: Norm<Self>) {
        let norm = norm::Norm::new(Rows::of(out, norm.gain.len()), saved, norm).with_input(x);
        self.normalize([norm], NormFusion::default());
    }

    fn add_norm(&mut self, out: &mut Floats, saved: &mut Floats, residual: Residual<Self>, norm: Norm<Self>) {
        let width = norm.gain.len();
        let norm = norm::Norm::new(Rows::of(out, width), saved, norm).with_input(residual.branch);
        self.normalize([norm], NormFusion::from_residual(&residual, width));
    }

    fn norm_heads(
        &mut self,
        qkv: &mut Floats,
        saved: &mut Floats,
        heads: Heads,
        range: Range<usize>,
        norm: Norm<Self>,
    ) {
        self.normalize([norm::Norm::new(Rows::of_heads(qkv, heads, range), saved, norm)], NormFusion::default());
    }

    fn norm_rotate(
        &mut self,
        qkv: &mut Floats,
        norms: Option<[HeadNorm<Self>; 2]>,
        angles: Option<&Floats>,
        heads: Heads,
        span: Span<Self>,
    ) {
        let fusion = fuse_rope(qkv, angles.filter(|_| norms.is_some()), heads, span);
        if let Some(norms) = norms {
            self.normalize(view_head_norms(qkv, &norms, heads), fusion.unwrap_or_default());
        }
        if let Some(angles) = angles.filter(|_| fusion.is_none()) {
            self.rotate(qkv, angles, heads, span);
        }
    }

    fn linear(&mut self, out: &mut Floats, x: &Floats, linear: Linear<Self>) {
        let x = Rows::of(x, linear.matrix.inputs);
        let out = Rows::padded(out, x.count as usize, linear.matrix.outputs);
        self.run_linear(Epilogue::overwrite(out), Fusion::None, x, linear);
    }

    fn linear_activate(
        &mut self,
        out: &mut Floats,
        expanded: &mut Floats,
        x: &Floats,
        linear: Linear<Self>,
        activation: Activation,
    ) {
        let Matrix { outputs, inputs, format, .. } = linear.matrix;
        let hidden = outputs / activation.inputs(1);
        let rows = Rows::of(x, inputs);
        let preactivation = Rows::padded(expanded, rows.count as usize, outputs);
        let fused = FusedActivation { hidden: Rows::of(out, hidden), preactivation, activation };
        if self.should_fuse(fused, linear.matrix)
            && !(activation == Activation::Swiglu && is_decoded(rows, preactivation.data, format))
        {
            return self.run_linear(fused.build_epilogue(), Fusion::Activate(activation), rows, linear);
        }
        self.linear(expanded, x, linear);
        self.activate(out, expanded, hidden, activation);
    }

    fn rotate(&mut self, qkv: &mut Floats, angles: &Floats, heads: Heads, span: Span<Self>) {
        self.apply_rope(qkv, angles, heads, span, 1.0);
    }

    fn attend(
        &mut self,
        out: &mut Floats,
        log_sums: &mut Floats,
        cache: Option<Cache<Self>>,
        qkv: &Floats,
        heads: Heads,
        span: Span<Self>,
        dropout: Option<Dropout<Self>>,
    ) {
        self.run_attention(Attention::new([out, log_sums, qkv], heads, span, dropout), cache, heads, span.length);
    }

    fn activate(&mut self, out: &mut Floats, x: &Floats, hidden: usize, activation: Activation) {
        self.launch_activation(c"activate", Rows::of(out, hidden), Rows::of(x, activation.inputs(hidden)), activation);
    }

    fn add(&mut self, sum: &mut Floats, x: &Floats, dropout: Option<Dropout<Self>>) {
        self.apply_dropout(sum, x, dropout, true);
    }

    fn copy(&mut self, out: &mut Floats, x: &Floats, dropout: Option<Dropout<Self>>) {
        self.apply_dropout(out, x, dropout, false);
    }
}

impl Cuda {
    fn apply_dropout(&mut self, out: &mut Floats, x: &Floats, dropout: Option<Dropout<Self>>, is_accumulating: bool) {
        self.flush();
        let sequence_count = dropout.map_or(1, |dropout| dropout.keys.len());
        let [out, x] = [out, x].map(|buffer| Rows::padded(buffer, sequence_count, buffer.len() / sequence_count));
        self.copy_rows(out, x, arguments::Dropout::of(dropout, sequence_count), is_accumulating);
    }
}

/// The rotation by `angles`, if there is one and the norms of the heads can apply it.
pub fn fuse_rope(qkv: &Floats, angles: Option<&Floats>, heads: Heads, span: Span<Cuda>) -> Option<NormFusion> {
    NormFusion::from_rope(Rope::new(angles?, span, qkv.len() / heads.qkv_width()), heads)
}

/// The norms of the query heads and of the key heads.
pub fn view_head_norms(qkv: &Floats, [query, key]: &[HeadNorm<Cuda>; 2], heads: Heads) -> [norm::Norm; 2] {
    [(query, heads.queries()), (key, heads.keys())]
        .map(|(head_norm, range)| norm::Norm::new(Rows::of_heads(qkv, heads, range), head_norm.saved, head_norm.norm))
}
