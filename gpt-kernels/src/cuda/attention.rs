//! Attention and its cache.

use bytemuck::NoUninit;

use super::arguments::{BatchPositions, Dropout, Rows, Storage, TaggedPointer, int, pointer};
use super::launch::{Launch, PACK};
use super::module::{AttentionPass, Elements, Module};
use super::{Cuda, Slice};
use crate::{Buffer, Format, Heads};

/// The tokens of four warps. A block has one such group, or two.
const WARPGROUP_TOKENS: usize = 64;
const DECODE_THREADS: usize = 512;

/// Attention splits a head into chunks of at most 64 columns.
fn count_head_chunks(head_dim: usize) -> usize {
    head_dim.div_ceil(64)
}

pub fn get_cache_len(heads: Heads, capacity: usize, format: Format) -> usize {
    2 * heads.kv_width() * capacity * Storage::of(format).bytes() / 4
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct KvCache {
    data: u64,
    slots: u64,
    capacity: i32,
    storage: Storage,
}

impl KvCache {
    const NONE: Self = Self { data: 0, slots: 0, capacity: 0, storage: Storage::F32 };

    fn new(
        crate::Cache { memory, texts, slots, format }: &crate::Cache<Cuda>,
        heads: Heads,
        sequence_count: usize,
    ) -> Self {
        assert_eq!(slots.len(), sequence_count);
        assert!(matches!(format, Format::F32 | Format::F16));
        let capacity = int(memory.len() / texts / get_cache_len(heads, 1, *format));
        Self { data: memory.address(), slots: pointer(*slots), capacity, storage: Storage::of(*format) }
    }
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Attention {
    qkv: TaggedPointer,
    out: TaggedPointer,
    logsumexp: u64,
    cache: KvCache,
    positions: BatchPositions,
    dropout: Dropout,
    rows: i32,
    query_heads: i32,
    kv_heads: i32,
    /// The kernels are compiled for it, and take this field as padding.
    head_dim: i32,
}

impl Attention {
    /// Without a cache.
    pub fn new(
        [out, logsumexp, qkv]: [&Slice<f32>; 3],
        heads: Heads,
        span: crate::Span<Cuda>,
        dropout: Option<crate::Dropout<Cuda>>,
    ) -> Self {
        let (row_count, _) = Rows::of(qkv, heads.qkv_width()).shape();
        assert_eq!(out.len(), row_count * heads.width());
        assert_eq!(logsumexp.len(), row_count * heads.query);
        assert!(dropout.is_none_or(|dropout| dropout.keys.len() * span.length == row_count));
        Self {
            qkv: TaggedPointer::from_buffer(qkv),
            out: TaggedPointer::from_buffer(out),
            logsumexp: pointer(logsumexp),
            positions: BatchPositions::of(span, row_count),
            dropout: Dropout::of(dropout, row_count),
            ..Self::from_shape(heads, row_count)
        }
    }

    fn from_shape(heads: Heads, row_count: usize) -> Self {
        Self {
            qkv: TaggedPointer::default(),
            out: TaggedPointer::default(),
            logsumexp: 0,
            cache: KvCache::NONE,
            positions: BatchPositions::default(),
            dropout: Dropout::default(),
            rows: int(row_count),
            query_heads: int(heads.query),
            kv_heads: int(heads.kv),
            head_dim: int(heads.size),
        }
    }

    /// `gradients` are further buffers of heads, which must have the same type.
    fn get_elements(&self, gradients: &[TaggedPointer]) -> Elements {
        let buffers = || [&self.qkv, &self.out].into_iter().chain(gradients);
        assert!(
            buffers().all(|buffer| buffer.is_bf16() == self.qkv.is_bf16()),
            "attention's buffers must have one type"
        );
        let is_aligned = (self.head_dim as usize).is_multiple_of(PACK)
            && self.cache.data.is_multiple_of(16)
            && buffers().all(|buffer| buffer.address().is_multiple_of(16));
        Elements { is_bf16: self.qkv.is_bf16(), is_aligned }
    }

    fn get_cache_module(&self) -> Module {
        Module::Cache {
            elements: self.get_elements(&[]),
            storage: self.cache.storage,
            head_dim: self.head_dim as usize,
        }
    }
}

impl Cuda {
    pub(super) fn run_attention(
        &mut self,
        mut attention: Attention,
        cache: Option<crate::Cache<Self>>,
        heads: Heads,
        length: usize,
    ) {
        let row_count = attention.rows as usize;
        if let Some(cache) = cache {
            assert!(!attention.qkv.is_bf16(), "attention over a cache takes f32");
            attention.cache = KvCache::new(&cache, heads, row_count / length);
            let module = attention.get_cache_module();
            if length == 1 && attention.dropout.is_none() {
                let grid = [row_count * heads.query, count_head_chunks(heads.size), 1];
                return self.launch(Launch::new(module, c"decode_attention", grid, DECODE_THREADS).with(attention));
            }
            self.launch(Launch::for_packs(module, c"fill_cache", row_count * 2 * heads.kv, heads.size).with(attention));
        }
        let mut elements = attention.get_elements(&[]);
        // Tiles of a cache in another type are converted as they are loaded.
        elements.is_aligned &= attention.cache.data == 0 || attention.cache.storage == attention.qkv.storage();
        self.launch(self.build_attention_launch(attention, AttentionPass::Forward, elements, length));
    }

    pub(super) fn run_attention_backward(
        &mut self,
        attention: Attention,
        d_qkv: TaggedPointer,
        d_out: TaggedPointer,
        length: usize,
    ) {
        let elements = attention.get_elements(&[d_qkv, d_out]);
        let head_count = attention.rows as usize / length * attention.query_heads as usize;
        self.with_temporary(2 * head_count * length.next_multiple_of(WARPGROUP_TOKENS), |cuda, statistics| {
            for pass in [AttentionPass::QueryGradients, AttentionPass::KeyGradients] {
                let launch = cuda.build_attention_launch(attention, pass, elements, length);
                cuda.launch(launch.with(d_qkv).with(d_out).with(statistics));
            }
        });
    }

    pub(super) fn copy_slot(&mut self, cache: crate::Cache<Self>, heads: Heads, position_count: usize) {
        let attention =
            Attention { cache: KvCache::new(&cache, heads, 2), ..Attention::from_shape(heads, position_count) };
        assert!(attention.rows <= attention.cache.capacity);
        let module = attention.get_cache_module();
        self.launch(
            Launch::for_packs(module, c"copy_cache", 2 * heads.kv, position_count * heads.size).with(attention),
        );
    }

    /// With a block for each tile of each head.
    fn build_attention_launch(
        &self,
        attention: Attention,
        pass: AttentionPass,
        elements: Elements,
        length: usize,
    ) -> Launch {
        let (name, heads_per_row) = match pass {
            AttentionPass::Forward => (c"compute_attention", attention.query_heads),
            AttentionPass::QueryGradients => (c"compute_query_gradients", attention.query_heads),
            AttentionPass::KeyGradients => (c"compute_key_gradients", attention.kv_heads),
        };
        let head_count = attention.rows as usize / length * heads_per_row as usize;
        let head_dim = attention.head_dim as usize;
        let chunk_count = count_head_chunks(head_dim);
        // Two warpgroups share the keys and values that they load, if that leaves enough blocks.
        let has_enough_blocks = head_count * (length / (2 * WARPGROUP_TOKENS)) >= 2 * self.queue.card.processors;
        let is_large = pass == AttentionPass::Forward && elements.is_bf16 && chunk_count == 1 && has_enough_blocks;
        let block_tokens = if is_large { 2 * WARPGROUP_TOKENS } else { WARPGROUP_TOKENS };
        let module =
            Module::Attention { pass, elements, head_dim, block_tokens, has_dropout: !attention.dropout.is_none() };
        let grid = [head_count * length.div_ceil(block_tokens), chunk_count, 1];
        Launch::new(module, name, grid, 2 * block_tokens).with_dynamic_shared().with(attention)
    }
}
