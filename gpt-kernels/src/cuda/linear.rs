//! Linear layers, forward and backward.

use super::Cuda;
use super::arguments::{Epilogue, Fusion, PANEL, Rows, Storage, TaggedPointer, pointer};
use super::launch::{Launch, PACK};
use super::matmul::Matmul;
use super::module::{Elements, Module, get_max_preloaded_steps};
use super::operand::MatmulOperand;
use crate::{Activation, Buffer, Format, Gradients, Linear};

/// Up to so many rows, a matmul takes as long as reading its weights.
const MAX_DECODED_ROWS: i32 = 8;
/// The 16-byte loads of weights that a decoding thread should have in flight.
const LOADS_PER_DECODE_THREAD: usize = 6;

/// An activation that a matmul computes in its epilogue.
#[derive(Clone, Copy)]
pub struct FusedActivation {
    /// `[rows, hidden]`: the activation's output, or that output's gradient, which is never stored.
    pub hidden: Rows,
    pub preactivation: Rows,
    pub activation: Activation,
}

impl FusedActivation {
    /// Whether the kernels can fuse it into a matmul with weights in `format`.
    pub fn is_supported(self, format: Format) -> bool {
        let is_bf16 = format == Format::Bf16Dot;
        let is_contiguous = self.preactivation.stride == self.preactivation.width;
        // A tile's gates and values must each start on a pack.
        let has_whole_packs =
            self.activation != Activation::Swiglu || (self.hidden.width as usize).is_multiple_of(PACK);
        is_contiguous
            && has_whole_packs
            && [self.hidden, self.preactivation].iter().all(|rows| rows.data.is_bf16() == is_bf16)
    }

    pub fn build_epilogue(self) -> Epilogue {
        assert_eq!(self.hidden.count, self.preactivation.count);
        Epilogue { preactivation: self.preactivation.data, ..Epilogue::overwrite(self.hidden) }
    }
}

/// Whether `x` takes the kernel for decoding, which cannot fuse SwiGLU.
pub fn is_decoded(x: Rows, out: TaggedPointer, format: Format) -> bool {
    x.count <= MAX_DECODED_ROWS && format != Format::Bf16Dot && !x.data.is_bf16() && !out.is_bf16()
}

impl Cuda {
    /// `x · weightsᵀ + bias`, through `epilogue`.
    pub(super) fn run_linear(
        &mut self,
        epilogue: Epilogue,
        fusion: Fusion,
        x: Rows,
        Linear { matrix, bias }: Linear<Self>,
    ) {
        assert!(bias.is_none_or(|bias| bias.len() == matrix.outputs));
        let epilogue = Epilogue { bias: pointer(bias), ..epilogue };
        let weights = MatmulOperand::from_weights(matrix);
        if !is_decoded(x, epilogue.out, matrix.format) {
            let matmul = Matmul::new(epilogue, MatmulOperand::from_rows(x), weights, matrix.format);
            return self.multiply(Matmul { fusion, ..matmul });
        }
        let storage = weights.matrix.storage;
        let weight_bytes = if storage == Storage::Int8 { 1 } else { storage.bytes() };
        let load_count = PANEL * matrix.inputs * weight_bytes / 16;
        let threads = load_count.div_ceil(LOADS_PER_DECODE_THREAD).next_power_of_two().clamp(64, 512);
        let preloaded_steps = load_count.div_ceil(threads).next_multiple_of(3).min(get_max_preloaded_steps(storage));
        let module = Module::Decode { storage, threads, preloaded_steps, fusion };
        let block_count = x.count as usize * matrix.outputs.div_ceil(PANEL);
        let launch = Launch::new(module, c"decode_matmul", [block_count, 1, 1], threads);
        self.launch(launch.with(epilogue).with(x.data).with(weights.matrix));
    }

    /// Passes the input's gradient through `epilogue`, and adds the gradients of the weights and the bias.
    pub(super) fn run_linear_backward(
        &mut self,
        epilogue: Epilogue,
        fusion: Fusion,
        d_linear: Gradients<Self>,
        d_out: &super::Slice<f32>,
        x: Rows,
        matrix: crate::Matrix<Self>,
    ) {
        self.flush_if_full();
        let d_out = Rows::padded(d_out, x.count as usize, matrix.outputs);
        let d_weight = Epilogue::accumulate(Rows::of(d_linear.weight, matrix.inputs));
        let mut d_bias = d_linear.bias.map(|d_bias| Rows::of(d_bias, matrix.outputs));
        let weights = MatmulOperand::from_weights(matrix).transpose();
        let input_matmul =
            Matmul { fusion, ..Matmul::new(epilogue, MatmulOperand::from_rows(d_out), weights, matrix.format) };
        let weight_matmul =
            Matmul::new(d_weight, MatmulOperand::from_columns(d_out), MatmulOperand::from_columns(x), matrix.format);
        let is_queued = self.try_blas(weight_matmul);
        // Our kernel sums the tiles of `d_out`, unless those are rounded.
        let is_rounded = weight_matmul.is_bf16 && !d_out.data.is_bf16();
        if let Some(d_bias) = d_bias.take_if(|_| is_queued || is_rounded) {
            self.add_column_sums(d_bias, d_out);
        }
        if is_queued {
            self.multiply(input_matmul)
        } else {
            self.multiply_together(input_matmul, weight_matmul, d_bias)
        }
    }

    /// Runs both matmuls of a backward pass in one launch, which also sums the bias's gradient.
    fn multiply_together(&mut self, input_matmul: Matmul, weight_matmul: Matmul, d_bias: Option<Rows>) {
        let tile = self.choose_tile(&input_matmul, 2);
        let is_aligned = [input_matmul, weight_matmul].iter().all(|matmul| matmul.get_elements().is_aligned);
        let elements = Elements { is_bf16: input_matmul.is_bf16, is_aligned };
        let module = Module::Matmul { elements, tile, fusion: input_matmul.fusion };

        // The weights' matmul has few tiles and a long depth. Its blocks start first, and must not outlast the others.
        let total_depth: usize =
            [input_matmul, weight_matmul].iter().map(|matmul| matmul.count_tiles(tile) * matmul.get_depth()).sum();
        let split = weight_matmul.split_depth(total_depth / self.count_matmul_slots());
        let weight_slices =
            (split.slice_count > 1).then(|| self.allocate_slices(weight_matmul.epilogue, split.slice_count));
        let bias_slices = d_bias.map(|d_bias| self.allocate_packed_slices(d_bias, split.slice_count));

        let epilogue = weight_slices.map_or(weight_matmul.epilogue, |slices| slices.build_epilogue());
        let left_sums = bias_slices.map(|slices| slices.data).unwrap_or_default();
        let mut launch = Matmul { epilogue, ..weight_matmul }.build_launch(module, split, left_sums);
        let is_merged = launch.try_merge(&input_matmul.build_launch(
            module,
            input_matmul.split_depth(usize::MAX),
            TaggedPointer::default(),
        ));
        assert!(is_merged, "a batch holds two matmuls");
        self.launch(launch);
        weight_slices.into_iter().chain(bias_slices).for_each(|slices| self.defer_slices(slices));
    }
}
