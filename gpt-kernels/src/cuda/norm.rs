//! Normalization, with the residual sum before it or the rotation after it in the same kernel.

use bytemuck::NoUninit;

use super::arguments::{Dropout, Rope, Rows, TaggedPointer, pointer};
use super::launch::{BLOCK, Launch, PACK};
use super::module::{Elements, KernelName, Module, RowSplit};
use super::{Cuda, Slice};
use crate::{Buffer, Gradients, Heads, NormKind};

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Norm {
    rows: Rows,
    x: TaggedPointer,
    weight: u64,
    bias: u64,
    normalized: TaggedPointer,
    scales: TaggedPointer,
    d_weight_slices: TaggedPointer,
    d_bias_slices: TaggedPointer,
    epsilon: f32,
    is_centered: u32,
}

impl Norm {
    /// Normalizes `rows` in place. The saved rows have their type, and the scales after them are always f32.
    pub fn new(rows: Rows, saved: &Slice<f32>, crate::Norm { kind, epsilon, gain, bias }: crate::Norm<Cuda>) -> Self {
        let (row_count, width) = rows.shape();
        assert_eq!(gain.len(), width);
        assert!(bias.is_none_or(|bias| bias.len() == width));
        assert_eq!(saved.len(), row_count * (width + 1));
        let saved = TaggedPointer(saved.address());
        Self {
            rows,
            x: rows.data,
            weight: pointer(gain),
            bias: pointer(bias),
            normalized: saved.with_bf16(rows.data.is_bf16()),
            scales: saved.skip(row_count * width),
            d_weight_slices: TaggedPointer::default(),
            d_bias_slices: TaggedPointer::default(),
            epsilon,
            is_centered: (kind == NormKind::Layer).into(),
        }
    }

    /// Reads the input from `x`, which is laid out as the output is.
    pub fn with_input(self, x: &Slice<f32>) -> Self {
        assert_eq!(x.len(), self.rows.count as usize * self.rows.width as usize);
        assert_eq!(x.is_bf16(), self.rows.data.is_bf16());
        Self { x: TaggedPointer::from_buffer(x), ..self }
    }

    fn is_aligned(&self) -> bool {
        let addresses = [self.x.address(), self.weight, self.bias, self.normalized.address()];
        // What follows a head in its row is the next head, and not padding.
        let has_whole_packs = (self.rows.width as usize).is_multiple_of(PACK);
        has_whole_packs && self.rows.is_aligned() && addresses.iter().all(|address| address.is_multiple_of(16))
    }
}

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
struct Residual {
    stream: u64,
    dropout: Dropout,
    is_new: u64,
}

/// What a norm's kernel does beside normalizing.
#[derive(Clone, Copy, Default)]
pub struct NormFusion {
    residual: Residual,
    rope: Rope,
}

impl NormFusion {
    pub fn from_residual(
        crate::Residual { stream, branch, dropout, is_new }: &crate::Residual<Cuda>,
        width: usize,
    ) -> Self {
        assert_eq!(stream.len(), branch.len());
        let dropout = Dropout::of(*dropout, stream.len() / width);
        Self { residual: Residual { stream: stream.address(), dropout, is_new: (*is_new).into() }, ..Self::default() }
    }

    /// `None` unless a head fills one pack of each of its threads, which then exchange its halves within a warp.
    pub fn from_rope(rope: Rope, heads: Heads) -> Option<Self> {
        let is_supported = heads.size.is_power_of_two() && (2 * PACK..=32 * PACK).contains(&heads.size);
        is_supported.then(|| Self { rope, ..Self::default() })
    }
}

/// One or two norms of the same width, in one launch.
struct NormLaunch<const N: usize> {
    norms: [Norm; N],
    fusion: NormFusion,
}

impl<const N: usize> NormLaunch<N> {
    fn get_split(&self) -> RowSplit {
        RowSplit::for_width(self.norms[0].rows.width as usize)
    }

    fn count_threads(&self) -> usize {
        BLOCK.max(self.get_split().threads_per_row)
    }

    /// The blocks that give every row its own threads.
    fn count_blocks(&self) -> usize {
        let row_count = self.norms.iter().map(|norm| norm.rows.count as usize).max().unwrap_or(0);
        row_count.div_ceil(self.count_threads() / self.get_split().threads_per_row)
    }

    fn build(&self, name: KernelName, block_count: usize) -> Launch {
        let NormFusion { residual, rope } = self.fusion;
        let is_aligned =
            self.norms.iter().all(Norm::is_aligned) && (residual.stream | rope.cos_sin_cache).is_multiple_of(16);
        let elements = Elements { is_bf16: self.norms[0].rows.data.is_bf16(), is_aligned };
        let module = Module::Norm { elements, split: self.get_split(), has_rope: rope.cos_sin_cache != 0 };
        let launch = Launch::new(module, name, [block_count, N, 1], self.count_threads());
        launch.with(self.norms[0]).with(self.norms[N - 1]).with(residual).with(rope)
    }
}

impl Cuda {
    pub(super) fn normalize<const N: usize>(&mut self, norms: [Norm; N], fusion: NormFusion) {
        let launch = NormLaunch { norms, fusion };
        self.launch(launch.build(c"normalize", launch.count_blocks()));
    }

    pub(super) fn normalize_backward<const N: usize>(
        &mut self,
        norms: [Norm; N],
        gradients: [Gradients<Self>; N],
        fusion: NormFusion,
    ) {
        self.flush_if_full();
        let mut launch = NormLaunch { norms, fusion };
        // Each block leaves a slice of the gradients, so there are only a few for each multiprocessor.
        let blocks_per_processor = if launch.get_split().packs_per_thread == 1 { 4 } else { 2 };
        let block_count = launch.count_blocks().min(blocks_per_processor * self.queue.card.processors);
        let mut slices = [[None; 2]; N];
        for ((norm, gradients), slices) in launch.norms.iter_mut().zip(gradients).zip(&mut slices) {
            let mut allocate = |gradient: &mut Slice<f32>| {
                self.allocate_packed_slices(Rows::of(gradient, norm.rows.width as usize), block_count)
            };
            *slices = [Some(gradients.weight), gradients.bias].map(|gradient| gradient.map(&mut allocate));
            [norm.d_weight_slices, norm.d_bias_slices] =
                slices.map(|slices| slices.map(|slices| slices.data).unwrap_or_default());
        }
        self.launch(launch.build(c"normalize_backward", block_count).with_dynamic_shared());
        slices.into_iter().flatten().flatten().for_each(|slices| self.defer_slices(slices));
    }
}
