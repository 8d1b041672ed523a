//! The operations of the backward pass and the optimizers on a GPU.

use core::ops::Range;
use std::vec;

use bytemuck::{NoUninit, Pod};

use super::arguments::{self, BatchPositions, Epilogue, Fusion, PANEL, Rows, TaggedPointer, int, pointer};
use super::attention::Attention;
use super::forward::{fuse_rope, view_head_norms};
use super::launch::{BLOCK, Launch};
use super::linear::FusedActivation;
use super::module::Module;
use super::norm::{self, NormFusion};
use super::{Cuda, Owned, Slice, operand};
use crate::{
    Activation, AdamW, Backend, Buffer, Dropout, Format, Gradients, HeadNormsBackward, Heads, Isa, Linear, Muon, Norm,
    Residual, Span, Training, Update,
};

/// Up to this vocabulary, one warp computes a row's loss.
const MAX_WARP_VOCAB: usize = 2_048;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct PackPanelsTask {
    packed: u64,
    weights: u64,
    outputs: i32,
    inputs: i32,
}

type Floats = Slice<f32>;

impl Training for Cuda {
    type Owned<T: Pod + Send + Sync> = Owned<T>;

    // Rows of bf16 logits then start on a cache line.
    const LOGITS_ALIGNMENT: usize = 64;
    // Each part reads and writes the head's whole gradient, so there should be few.
    const MOST_LOGITS: usize = 512 << 20;

    fn zeros<T: Pod + Send + Sync>(&mut self, len: usize) -> Owned<T> {
        self.queue.allocate_zeros(len)
    }

    fn clear(&mut self, x: &mut Floats) {
        self.flush();
        self.queue.clear(x.address(), x.len());
    }

    fn side_by_side<Job>(&mut self, jobs: impl Iterator<Item = Job>, work: impl Fn(&mut Self, Job)) {
        self.flush();
        for job in jobs {
            self.queue.schedule.begin_job();
            work(self, job);
            self.queue.schedule.end_job();
            self.flush_if_full();
        }
        self.flush();
    }

    fn packed_len(format: Format, outputs: usize, inputs: usize) -> usize {
        operand::get_packed_len(format, outputs, inputs)
    }

    fn pack(&mut self, packed: &mut Floats, weights: &Floats, inputs: usize, format: Format) {
        let (rows, outputs) = (Rows::of(weights, inputs), weights.len() / inputs);
        assert_eq!(packed.len(), Self::packed_len(format, outputs, inputs));
        match format {
            Format::Bf16Dot => {
                let packed = operand::view_bf16_rows(TaggedPointer(packed.address()), outputs, inputs);
                self.copy_rows(packed, rows, arguments::Dropout::default(), false);
            }
            Format::F32 | Format::I16Dot => {
                let task = PackPanelsTask {
                    packed: packed.address(),
                    weights: pointer(weights),
                    outputs: int(outputs),
                    inputs: int(inputs),
                };
                let row_count = outputs.div_ceil(PANEL) * inputs;
                self.launch(Launch::for_packs(Module::Copy, c"pack_panels", row_count, PANEL).with_task(task));
            }
            // Nothing trains in these, so they are packed once, where the code for it already is.
            Format::F16 | Format::Bf16 | Format::I8Dot => {
                let (mut plain, mut panels) = (vec![0.0; weights.len()], vec![0.0; packed.len()]);
                self.download(&mut plain, weights);
                crate::pack(Isa::detect(), &mut panels, &plain, inputs, format);
                self.upload(packed, &panels);
            }
        }
    }

    fn cross_entropy(
        &mut self,
        losses: &mut Floats,
        logits: &mut Floats,
        targets: &Slice<u32>,
        vocab: usize,
        scale: Option<f32>,
    ) {
        assert_eq!(losses.len(), targets.len());
        let logits = Rows::padded(logits, targets.len(), vocab);
        let threads_per_row = if vocab <= MAX_WARP_VOCAB { 32 } else { 1_024 };
        let threads = BLOCK.max(threads_per_row);
        let module = Module::Loss { elements: logits.get_elements(&[]), threads_per_row };
        let grid = [targets.len().div_ceil(threads / threads_per_row), 1, 1];
        let launch = Launch::new(module, c"cross_entropy", grid, threads).with(losses.address()).with(logits);
        self.launch(launch.with(pointer(targets)).with(scale.unwrap_or(0.0)).with(u32::from(scale.is_some())));
    }

    fn embed_backward(
        &mut self,
        d_tokens: &mut Floats,
        d_positions: Option<&mut Floats>,
        d_out: &Floats,
        ids: &Slice<u32>,
        span: Span<Self>,
    ) {
        self.flush_if_full();
        let d_out = Rows::of(d_out, d_out.len() / ids.len());
        let positions = BatchPositions::of(span, ids.len());
        self.scatter_rows(d_tokens, d_out, pointer(ids), positions);
        if let Some(d_positions) = d_positions {
            self.scatter_rows(d_positions, d_out, 0, positions);
        }
    }

    fn norm_backward(&mut self, d: &mut Floats, d_norm: Gradients<Self>, saved: &Floats, norm: Norm<Self>) {
        let norm = norm::Norm::new(Rows::of(d, norm.gain.len()), saved, norm);
        self.normalize_backward([norm], [d_norm], NormFusion::default());
    }

    fn add_norm_backward(&mut self, d: Residual<Self>, d_norm: Gradients<Self>, saved: &Floats, norm: Norm<Self>) {
        let width = norm.gain.len();
        let norm = norm::Norm::new(Rows::of(d.branch, width), saved, norm);
        self.normalize_backward([norm], [d_norm], NormFusion::from_residual(&d, width));
    }

    fn norm_heads_backward(
        &mut self,
        d_qkv: &mut Floats,
        d_norm: Gradients<Self>,
        saved: &Floats,
        heads: Heads,
        range: Range<usize>,
        norm: Norm<Self>,
    ) {
        let norm = norm::Norm::new(Rows::of_heads(d_qkv, heads, range), saved, norm);
        self.normalize_backward([norm], [d_norm], NormFusion::default());
    }

    fn norm_rotate_backward(
        &mut self,
        d_qkv: &mut Floats,
        norms: Option<HeadNormsBackward<Self>>,
        angles: Option<&Floats>,
        heads: Heads,
        span: Span<Self>,
    ) {
        let fusion = fuse_rope(d_qkv, angles.filter(|_| norms.is_some()), heads, span);
        if let Some(angles) = angles.filter(|_| fusion.is_none()) {
            self.rotate_backward(d_qkv, angles, heads, span);
        }
        if let Some(HeadNormsBackward { norms, gradients }) = norms {
            self.normalize_backward(view_head_norms(d_qkv, &norms, heads), gradients, fusion.unwrap_or_default());
        }
    }

    fn linear_backward(
        &mut self,
        d_x: &mut Floats,
        d_linear: Gradients<Self>,
        d_out: &Floats,
        x: &Floats,
        Linear { matrix, .. }: Linear<Self>,
    ) {
        let epilogue = Epilogue::overwrite(Rows::of(d_x, matrix.inputs));
        self.run_linear_backward(epilogue, Fusion::None, d_linear, d_out, Rows::of(x, matrix.inputs), matrix);
    }

    fn activate_linear_backward(
        &mut self,
        [expanded, d_hidden]: [&mut Floats; 2],
        d_linear: Gradients<Self>,
        d_out: &Floats,
        hidden: &Floats,
        linear: Linear<Self>,
        activation: Activation,
    ) {
        let matrix = linear.matrix;
        let preactivation = Rows::of(expanded, activation.inputs(matrix.inputs));
        let fused = FusedActivation { hidden: Rows::of(d_hidden, matrix.inputs), preactivation, activation };
        if fused.is_supported(matrix.format) {
            let hidden = Rows::of(hidden, matrix.inputs);
            let fusion = Fusion::ActivateBackward(activation);
            return self.run_linear_backward(fused.build_epilogue(), fusion, d_linear, d_out, hidden, matrix);
        }
        self.linear_backward(d_hidden, d_linear, d_out, hidden, linear);
        self.activate_backward(expanded, d_hidden, matrix.inputs, activation);
    }

    fn rotate_backward(&mut self, d_qkv: &mut Floats, angles: &Floats, heads: Heads, span: Span<Self>) {
        self.apply_rope(d_qkv, angles, heads, span, -1.0);
    }

    fn attend_backward(
        &mut self,
        d_qkv: &mut Floats,
        d_out: &Floats,
        out: &Floats,
        log_sums: &Floats,
        qkv: &Floats,
        heads: Heads,
        span: Span<Self>,
        dropout: Option<Dropout<Self>>,
    ) {
        assert!(d_qkv.len() == qkv.len() && d_out.len() == out.len());
        let attention = Attention::new([out, log_sums, qkv], heads, span, dropout);
        self.run_attention_backward(
            attention,
            TaggedPointer::from_buffer(&*d_qkv),
            TaggedPointer::from_buffer(d_out),
            span.length,
        );
    }

    fn activate_backward(&mut self, x: &mut Floats, d_out: &Floats, hidden: usize, activation: Activation) {
        let x = Rows::of(x, activation.inputs(hidden));
        self.launch_activation(c"activate_backward", Rows::of(d_out, hidden), x, activation);
    }

    fn sum_squares(&mut self, out: &mut Floats, x: &Floats) {
        assert_eq!(out.len(), 1);
        self.flush();
        self.write_square_sum(TaggedPointer(out.address()), TaggedPointer(x.address()), x.len());
    }

    fn adamw(&mut self, weights: &mut Floats, moments: &mut Floats, update: Update<Self>, adamw: AdamW) {
        self.flush();
        self.update_adamw(weights, moments, update, adamw);
    }

    fn muon(&mut self, weights: &mut Floats, momentum: &mut Floats, update: Update<Self>, muon: Muon) {
        self.flush();
        self.update_muon(weights, momentum, update, muon);
    }
}
