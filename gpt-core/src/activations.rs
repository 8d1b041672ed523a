//! The forward pass's working memory, cut from one buffer.

use gpt_kernels::{Backend, Buffer, Floats};

use crate::Config;

/// Each piece starts on a cache line, if the buffer does.
const ALIGNMENT: usize = 16;

/// The length that [`carve`] needs.
pub fn carved_len<const N: usize>(lens: [usize; N]) -> usize {
    lens.iter().map(|len| len.next_multiple_of(ALIGNMENT)).sum()
}

/// Cuts `memory` into pieces of the given lengths.
pub fn carve<T: Buffer + ?Sized, const N: usize>(memory: &mut T, lens: [usize; N]) -> [&mut T; N] {
    let mut rest = Some(memory);
    lens.map(|len| {
        let (piece, after) = rest.take().expect("put back below").split_mut(len.next_multiple_of(ALIGNMENT));
        rest = Some(after);
        piece.part_mut(0..len)
    })
}

/// Whose activations outlive their block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// All blocks share one set.
    Nothing,
    /// Each block has its own, for the backward pass.
    EveryBlock,
}

/// A norm's output, and what it saves for the backward pass.
pub struct Normed<'a, B: Backend> {
    /// `[rows, width]`.
    pub out: &'a mut Floats<B>,
    /// `[rows, width + 1]`.
    pub saved: &'a mut Floats<B>,
}

/// The memory of one forward pass over `rows` tokens.
pub struct Activations<'a, B: Backend> {
    /// The residual stream: `[rows, width]`.
    pub stream: &'a mut Floats<B>,
    /// What is about to be added to the stream: `[rows, width]`.
    pub branch: &'a mut Floats<B>,
    /// The final norm, which the head reads.
    pub features: Normed<'a, B>,
    /// What the blocks compute on the way.
    pub blocks: Blocks<'a, B>,
    /// The last rows, whose features are wanted. It starts as all of them. Fewer save most of the last block's work.
    pub wanted: usize,
}

/// The activations of every block.
pub struct Blocks<'a, B: Backend> {
    memory: &'a mut Floats<B>,
    lens: [usize; 11],
    stride: usize,
    is_narrow: bool,
}

/// What one block computes.
pub struct BlockActivations<'a, B: Backend> {
    /// The input of attention.
    pub attention_in: Normed<'a, B>,
    /// `[rows, qkv width]`, normalized and rotated.
    pub qkv: &'a mut Floats<B>,
    /// What the norm of the query heads saves.
    pub q_saved: &'a mut Floats<B>,
    /// What the norm of the key heads saves.
    pub k_saved: &'a mut Floats<B>,
    /// The output of attention: `[rows, width]`.
    pub mixed: &'a mut Floats<B>,
    /// What attention saves.
    pub log_sums: &'a mut Floats<B>,
    /// The input of the MLP.
    pub mlp_in: Normed<'a, B>,
    /// Before the activation: `[rows, hidden]`, or twice as wide for SwiGLU.
    pub expanded: &'a mut Floats<B>,
    /// After the activation: `[rows, hidden]`.
    pub hidden: &'a mut Floats<B>,
}

impl Config {
    /// The length of the memory that [`Activations::new`] needs.
    pub fn activations_len(&self, rows: usize, keep: Keep) -> usize {
        carved_len(self.activation_lens(rows, keep))
    }

    fn activation_lens(&self, rows: usize, keep: Keep) -> [usize; 5] {
        let blocks = if keep == Keep::EveryBlock { self.layers } else { self.layers.min(1) };
        let stream = rows * self.width;
        [stream, stream, stream, stream + rows, blocks * carved_len(self.block_lens(rows))]
    }

    fn block_lens(&self, rows: usize) -> [usize; 11] {
        let (width, heads) = (self.width, self.attention_heads());
        let head_saved = if self.qk_norm { heads.size + 1 } else { 0 };
        let (q_saved, k_saved) = (heads.query * head_saved, heads.kv * head_saved);
        let (qkv, expanded) = (heads.qkv_width(), self.activation.inputs(self.hidden));
        [width, width + 1, qkv, q_saved, k_saved, width, heads.query, width, width + 1, expanded, self.hidden]
            .map(|len| rows * len)
    }
}

impl<'a, B: Backend> Activations<'a, B> {
    /// Cuts `memory` for `rows` tokens.
    pub fn new(config: &Config, memory: &'a mut Floats<B>, rows: usize, keep: Keep) -> Self {
        let [stream, branch, out, saved, memory] = carve(memory, config.activation_lens(rows, keep));
        let lens = config.block_lens(rows);
        let stride = if keep == Keep::EveryBlock { carved_len(lens) } else { 0 };
        Self {
            stream,
            branch,
            features: Normed { out, saved },
            blocks: Blocks { memory, lens, stride, is_narrow: false },
            wanted: rows,
        }
    }

    /// Lets the backend keep in bf16 what goes into products and comes out of them. The stream stays f32.
    pub fn narrow(self) -> Self {
        let Self { stream, branch, features: Normed { out, saved }, blocks, wanted } = self;
        let (features, blocks) = (Normed { out: out.narrow(), saved }, Blocks { is_narrow: true, ..blocks });
        Self { stream, branch: branch.narrow(), features, blocks, wanted }
    }
}

impl<B: Backend> Blocks<'_, B> {
    /// The activations of the block `layer`.
    pub fn get(&mut self, layer: usize) -> BlockActivations<'_, B> {
        let memory = self.memory.split_mut(layer * self.stride).1;
        let [out, saved, qkv, q_saved, k_saved, mixed, log_sums, mlp_out, mlp_saved, expanded, hidden] =
            carve(memory, self.lens);
        let [out, qkv, mixed, mlp_out, expanded, hidden] = [out, qkv, mixed, mlp_out, expanded, hidden]
            .map(|buffer| if self.is_narrow { buffer.narrow() } else { buffer });
        let (attention_in, mlp_in) = (Normed { out, saved }, Normed { out: mlp_out, saved: mlp_saved });
        BlockActivations { attention_in, qkv, q_saved, k_saved, mixed, log_sums, mlp_in, expanded, hidden }
    }
}
