//! Launches one matmul, on our kernel or through cuBLASLt.

use bytemuck::NoUninit;

use super::arguments::{Dropout, Epilogue, Fusion, Matrix, Rows, Storage, TaggedPointer, int};
use super::launch::{Launch, PACK};
use super::module::{Elements, Module};
use super::operand::MatmulOperand;
use super::schedule::Work;
use super::{Cuda, blas};
use crate::{Activation, Format};

/// A slice of a matmul's depth is a multiple of the kernel's step, and no shorter than the minimum.
const DEPTH_STEP: usize = 64;
const MIN_SLICE_DEPTH: usize = 256;
pub const SMALL_TILE: usize = 64;
pub const LARGE_TILE: usize = 128;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct MatmulTask {
    epilogue: Epilogue,
    left: Matrix,
    right: Matrix,
    left_sums: TaggedPointer,
    depth: i32,
    slice_depth: i32,
    layout: u32,
    padding: u32,
}

/// `epilogue(left · rightᵀ)`.
#[derive(Clone, Copy)]
pub struct Matmul {
    pub epilogue: Epilogue,
    pub left: MatmulOperand,
    pub right: MatmulOperand,
    /// Otherwise it multiplies in f32.
    pub is_bf16: bool,
    pub fusion: Fusion,
}

/// How a matmul's depth is split among blocks.
#[derive(Clone, Copy)]
pub struct DepthSplit {
    pub slice_count: usize,
    slice_depth: usize,
}

impl Matmul {
    pub fn new(epilogue: Epilogue, left: MatmulOperand, right: MatmulOperand, format: Format) -> Self {
        Self { epilogue, left, right, is_bf16: format == Format::Bf16Dot, fusion: Fusion::None }
    }

    pub fn get_depth(&self) -> usize {
        self.left.shape().1
    }

    /// The sums in a row, which with SwiGLU are twice its outputs.
    fn count_columns(&self) -> usize {
        self.right.shape().0
    }

    pub fn count_flop(&self) -> u64 {
        2 * self.epilogue.rows as u64 * self.count_columns() as u64 * self.get_depth() as u64
    }

    pub fn count_tiles(&self, tile: usize) -> usize {
        (self.epilogue.rows as usize).div_ceil(tile) * self.count_columns().div_ceil(tile)
    }

    pub fn get_elements(&self) -> Elements {
        let storage = if self.is_bf16 { Storage::Bf16 } else { Storage::F32 };
        let is_aligned =
            self.left.is_aligned_as(storage) && self.right.is_aligned_as(storage) && self.epilogue.is_aligned();
        Elements { is_bf16: self.is_bf16, is_aligned }
    }

    /// Slices of about `max_depth`, unless those would be too short to be worth adding up.
    pub fn split_depth(&self, max_depth: usize) -> DepthSplit {
        let depth = self.get_depth();
        let slice_count = depth.div_ceil(max_depth.max(1)).min(depth / MIN_SLICE_DEPTH).max(1);
        let slice_depth = depth.div_ceil(slice_count).next_multiple_of(DEPTH_STEP).max(DEPTH_STEP);
        DepthSplit { slice_count: depth.div_ceil(slice_depth).max(1), slice_depth }
    }

    /// With several slices, the epilogue must only store them. `left_sums` is null, or `[slices, rows]`.
    pub fn build_launch(&self, module: Module, split: DepthSplit, left_sums: TaggedPointer) -> Launch {
        let Self { epilogue, left, right, fusion, .. } = *self;
        let Module::Matmul { tile, .. } = module else { unreachable!("{module:?} has no matmul") };
        let (row_count, column_count) = epilogue.shape();
        let is_gated = fusion == Fusion::Activate(Activation::Swiglu);
        assert_eq!(left.shape().0, row_count);
        assert_eq!(right.shape(), (if is_gated { 2 * column_count } else { column_count }, self.get_depth()));
        assert!(right.is_transposed || !left.is_transposed, "the kernel does not transpose the left operand alone");
        assert!(epilogue.addend.is_null() || epilogue.addend.is_bf16() == epilogue.out.is_bf16());
        let task = MatmulTask {
            epilogue,
            left: left.matrix,
            right: right.matrix,
            left_sums,
            depth: int(self.get_depth()),
            slice_depth: int(split.slice_depth),
            layout: u32::from(left.is_transposed) << 1 | u32::from(right.is_transposed),
            padding: 0,
        };
        let block_count = self.count_tiles(tile) * split.slice_count;
        Launch::new(module, c"matmul", [block_count, 1, 1], 2 * tile).with_dynamic_shared().with_task(task)
    }
}

impl Cuda {
    /// The blocks among which a matmul's work should be divided: two for each multiprocessor.
    pub(super) fn count_matmul_slots(&self) -> usize {
        2 * self.queue.card.processors
    }

    /// Large tiles, if `matmul_count` such matmuls have one for every multiprocessor.
    pub(super) fn choose_tile(&self, matmul: &Matmul, matmul_count: usize) -> usize {
        let tile_count = matmul_count * matmul.count_tiles(LARGE_TILE);
        if tile_count >= self.queue.card.processors { LARGE_TILE } else { SMALL_TILE }
    }

    pub(super) fn multiply(&mut self, matmul: Matmul) {
        if self.try_blas(matmul) {
            return;
        }
        let tile = self.choose_tile(&matmul, 1);
        // A matmul with few tiles keeps the device busy through slices of its depth, which cost a second launch.
        let slice_count =
            if matmul.fusion == Fusion::None { self.count_matmul_slots() / matmul.count_tiles(tile).max(1) } else { 1 };
        let split = matmul.split_depth(matmul.get_depth().div_ceil(slice_count.max(1)).max(4 * MIN_SLICE_DEPTH));
        self.sum_in_slices(matmul.epilogue, split.slice_count, |epilogue| {
            let matmul = Matmul { epilogue, ..matmul };
            let module = Module::Matmul { elements: matmul.get_elements(), tile, fusion: matmul.fusion };
            matmul.build_launch(module, split, TaggedPointer::default())
        });
    }

    /// Whether cuBLASLt is installed and should take a matmul of `flop`. It fuses no activation.
    pub(super) fn prefers_blas(&mut self, is_bf16: bool, flop: u64) -> bool {
        is_bf16 && flop >= self.min_blas_flop && self.queue.load_blas().is_some()
    }

    /// Queues `matmul` for cuBLASLt if that is preferred and possible, and returns whether it did.
    pub(super) fn try_blas(&mut self, matmul: Matmul) -> bool {
        let is_supported = matmul.fusion == Fusion::None && matmul.get_elements().is_aligned;
        if !is_supported || !self.prefers_blas(matmul.is_bf16, matmul.count_flop()) {
            return false;
        }
        let Matmul { epilogue, left, right, .. } = matmul;
        let sizes = [epilogue.rows as usize, epilogue.columns as usize, matmul.get_depth()];
        // It is fast only if every size is whole packs, as a vocabulary seldom is. So the remainder goes on its own.
        if let Some(ragged_axis) = sizes.iter().position(|&size| size > PACK && !size.is_multiple_of(PACK)) {
            let whole_len = sizes[ragged_axis] / PACK * PACK;
            for part in [0..whole_len, whole_len..sizes[ragged_axis]] {
                let [rows, columns, depth] =
                    core::array::from_fn(|axis| if axis == ragged_axis { part.clone() } else { 0..sizes[axis] });
                let mut epilogue = epilogue.slice(rows.clone(), columns.clone());
                if depth.start > 0 {
                    epilogue =
                        Epilogue { alpha: epilogue.alpha, ..Epilogue::accumulate(epilogue.view_rows(epilogue.out)) };
                }
                self.multiply(Matmul {
                    epilogue,
                    left: left.slice(rows, depth.clone()),
                    right: right.slice(columns, depth),
                    ..matmul
                });
            }
            return true;
        }
        self.with_temporary(blas::WORKSPACE / 4 + sizes[1], |cuda, workspace| {
            // It takes the bias in the type of the result.
            let bias = if epilogue.bias == 0 { TaggedPointer::default() } else { workspace.skip(blas::WORKSPACE / 4) };
            let epilogue_for_blas = Epilogue { bias: bias.0, ..epilogue };
            let work =
                blas::Matmul { epilogue: epilogue_for_blas, operands: [left, right], workspace: workspace.address() };
            if !cuda.queue.load_blas().is_some_and(|blas| blas.plan(&work)) {
                return false;
            }
            if !bias.is_null() {
                let view = |bias| Rows::strided(bias, 1, sizes[1], 0);
                let converted = view(bias.with_bf16(epilogue.out.is_bf16()));
                cuda.copy_rows(converted, view(TaggedPointer(epilogue.bias)), Dropout::default(), false);
            }
            cuda.queue.push(Work::Blas(work));
            true
        })
    }
}
