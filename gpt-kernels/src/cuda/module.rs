//! The kernels' sources, and the variants in which they are compiled.

use core::ffi::CStr;
use std::borrow::Cow;
use std::path::Path;
use std::string::String;
use std::sync::LazyLock;
use std::vec::Vec;
use std::{env, format, fs, vec};

use super::arguments::{Fusion, Storage};
use super::launch::PACK;
use super::{CudaError, Result};
use crate::Activation;

/// Names a directory whose files replace the built-in `kernels/`, so that a kernel can be changed with no Rust build.
const SOURCES_VARIABLE: &str = "GPT_CUDA_SOURCES";

/// A file of `kernels/`.
#[derive(Debug)]
pub struct Source {
    pub name: &'static str,
    pub text: Cow<'static, str>,
}

macro_rules! embed_sources {
    ($($name:literal)*) => {
        &[$(Source { name: $name, text: Cow::Borrowed(include_str!(concat!("kernels/", $name))) }),*]
    };
}

const EMBEDDED_SOURCES: &[Source] = embed_sources!(
    "activation.cuh" "attention.cuh" "attention_forward.cu" "attention_keys.cu" "attention_queries.cu" "batch.cuh"
    "cache.cu" "common.cuh" "copy.cu" "decode.cu" "dropout.cuh" "elementwise.cu" "embedding.cu" "epilogue.cuh"
    "heads.cuh" "loss.cu" "matmul.cu" "matrix.cuh" "mma.cuh" "norm.cu" "optimizer.cu" "ptx.cuh" "rope.cuh"
    "reduce_rows.cu" "sums.cu" "tile.cuh"
);

/// Returns every source file: the built-in ones, or those of the directory that `GPT_CUDA_SOURCES` names.
pub fn read_sources() -> Result<&'static [Source]> {
    static REPLACEMENTS: LazyLock<Option<Result<Vec<Source>>>> = LazyLock::new(|| {
        let directory = env::var_os(SOURCES_VARIABLE).filter(|directory| !directory.is_empty())?;
        let read = |&Source { name, .. }| {
            let path = Path::new(&directory).join(name);
            let describe = |error| CudaError(format!("cannot read {} ({SOURCES_VARIABLE}): {error}", path.display()));
            Ok(Source { name, text: fs::read_to_string(&path).map_err(describe)?.into() })
        };
        Some(EMBEDDED_SOURCES.iter().map(read).collect())
    });
    REPLACEMENTS.as_ref().map_or(Ok(EMBEDDED_SOURCES), |sources| sources.as_deref().map_err(Clone::clone))
}

/// The name of a kernel in its module.
pub type KernelName = &'static CStr;

/// What a kernel is compiled to assume about its activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Elements {
    /// Otherwise they are f32.
    pub is_bf16: bool,
    /// Every row starts on 16 bytes and is padded to whole packs.
    pub is_aligned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionPass {
    Forward,
    QueryGradients,
    KeyGradients,
}

/// How the threads of a norm share a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowSplit {
    pub threads_per_row: usize,
    pub packs_per_thread: usize,
}

impl RowSplit {
    const MAX_PACKS: usize = 3;
    const MAX_THREADS: usize = 512;

    /// The split with the fewest idle threads and, among those, the most threads.
    pub fn for_width(width: usize) -> Self {
        let pack_count = width.div_ceil(PACK);
        let split = |packs_per_thread: usize| {
            let threads_per_row = pack_count.div_ceil(packs_per_thread).next_power_of_two().min(Self::MAX_THREADS);
            Self { threads_per_row, packs_per_thread: pack_count.div_ceil(threads_per_row) }
        };
        let splits = (1..=Self::MAX_PACKS).map(split);
        splits.min_by_key(|split| split.threads_per_row * split.packs_per_thread).expect("MAX_PACKS is positive")
    }
}

/// A `.cu` file with the constants that it needs. Each is compiled when it is first used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    Attention { pass: AttentionPass, elements: Elements, head_dim: usize, block_tokens: usize, has_dropout: bool },
    Cache { elements: Elements, storage: Storage, head_dim: usize },
    Copy,
    Decode { storage: Storage, threads: usize, preloaded_steps: usize, fusion: Fusion },
    Elementwise { elements: Elements, activation: Activation },
    Embedding,
    Loss { elements: Elements, threads_per_row: usize },
    Matmul { elements: Elements, tile: usize, fusion: Fusion },
    Norm { elements: Elements, split: RowSplit, has_rope: bool },
    Optimizer,
    ReduceRows { elements: Elements },
    Sums,
}

/// The 16-byte loads of weights that a decoding thread has registers for.
pub fn get_max_preloaded_steps(storage: Storage) -> usize {
    if storage == Storage::Int8 { 6 } else { 12 }
}

impl Module {
    pub fn get_file_name(self) -> &'static str {
        match self {
            Self::Attention { pass: AttentionPass::Forward, .. } => "attention_forward.cu",
            Self::Attention { pass: AttentionPass::QueryGradients, .. } => "attention_queries.cu",
            Self::Attention { pass: AttentionPass::KeyGradients, .. } => "attention_keys.cu",
            Self::Cache { .. } => "cache.cu",
            Self::Copy => "copy.cu",
            Self::Decode { .. } => "decode.cu",
            Self::Elementwise { .. } => "elementwise.cu",
            Self::Embedding => "embedding.cu",
            Self::Loss { .. } => "loss.cu",
            Self::Matmul { .. } => "matmul.cu",
            Self::Norm { .. } => "norm.cu",
            Self::Optimizer => "optimizer.cu",
            Self::ReduceRows { .. } => "reduce_rows.cu",
            Self::Sums => "sums.cu",
        }
    }

    /// The compiler's `-D` options.
    pub fn definitions(self) -> Vec<String> {
        let of_elements =
            |Elements { is_bf16, is_aligned }| vec![("BF16_ELEMENTS", is_bf16.into()), ("ALIGNED", is_aligned.into())];
        let of_fusion = |fusion| match fusion {
            Fusion::None => vec![],
            Fusion::Activate(activation) => vec![("FUSION", 1), ("ACTIVATION", activation as usize)],
            Fusion::ActivateBackward(activation) => vec![("FUSION", 2), ("ACTIVATION", activation as usize)],
        };
        let groups: Vec<Vec<(&str, usize)>> = match self {
            Self::Attention { elements, head_dim, block_tokens, has_dropout, .. } => {
                vec![
                    of_elements(elements),
                    vec![("HEAD_DIM", head_dim), ("BLOCK_TOKENS", block_tokens), ("DROPOUT", has_dropout.into())],
                ]
            }
            Self::Cache { elements, storage, head_dim } => {
                vec![of_elements(elements), vec![("STORAGE", storage as usize), ("HEAD_DIM", head_dim)]]
            }
            Self::Decode { storage, threads, preloaded_steps, fusion } => {
                vec![
                    of_fusion(fusion),
                    vec![("STORAGE", storage as usize), ("THREADS", threads), ("PRELOADED", preloaded_steps)],
                ]
            }
            Self::Elementwise { elements, activation } => {
                vec![of_elements(elements), vec![("ACTIVATION", activation as usize)]]
            }
            Self::Loss { elements, threads_per_row } => {
                vec![of_elements(elements), vec![("THREADS_PER_ROW", threads_per_row)]]
            }
            Self::Matmul { elements, tile, fusion } => {
                vec![of_elements(elements), of_fusion(fusion), vec![("TILE", tile)]]
            }
            Self::Norm { elements, split, has_rope } => {
                let split = vec![("THREADS_PER_ROW", split.threads_per_row), ("PACKS", split.packs_per_thread)];
                vec![of_elements(elements), split, vec![("ROPE", has_rope.into())]]
            }
            Self::ReduceRows { elements } => vec![of_elements(elements)],
            Self::Copy | Self::Embedding | Self::Optimizer | Self::Sums => vec![],
        };
        groups.concat().iter().map(|(name, value)| format!("-D{name}={value}")).collect()
    }

    /// Every file, in the variants of the presets and of the largest sizes, and one that is not aligned.
    pub fn samples(is_bf16: bool) -> Vec<Self> {
        let aligned = Elements { is_bf16, is_aligned: true };
        let unaligned = Elements { is_bf16, is_aligned: false };
        let mut samples = vec![
            Self::Matmul { elements: aligned, tile: 64, fusion: Fusion::Activate(Activation::Swiglu) },
            Self::Matmul { elements: aligned, tile: 128, fusion: Fusion::ActivateBackward(Activation::Swiglu) },
            Self::Matmul { elements: unaligned, tile: 128, fusion: Fusion::Activate(Activation::Gelu) },
            Self::Elementwise { elements: aligned, activation: Activation::GeluTanh },
            Self::Loss { elements: aligned, threads_per_row: 1_024 },
            Self::ReduceRows { elements: aligned },
        ];
        for pass in [AttentionPass::Forward, AttentionPass::QueryGradients, AttentionPass::KeyGradients] {
            for (elements, head_dim) in [(aligned, 32), (aligned, 64), (unaligned, 382)] {
                samples.push(Self::Attention { pass, elements, head_dim, block_tokens: 64, has_dropout: true });
            }
        }
        for (width, has_rope) in [(32, true), (768, false), (16_384, false)] {
            samples.push(Self::Norm { elements: aligned, split: RowSplit::for_width(width), has_rope });
        }
        if is_bf16 {
            let pass = AttentionPass::Forward;
            samples.push(Self::Attention {
                pass,
                elements: aligned,
                head_dim: 64,
                block_tokens: 128,
                has_dropout: true,
            });
            let pass = AttentionPass::QueryGradients;
            samples.push(Self::Attention {
                pass,
                elements: aligned,
                head_dim: 64,
                block_tokens: 64,
                has_dropout: false,
            });
            return samples;
        }
        samples.extend([Self::Copy, Self::Embedding, Self::Optimizer, Self::Sums]);
        samples.push(Self::Cache { elements: aligned, storage: Storage::F32, head_dim: 64 });
        samples.push(Self::Cache { elements: unaligned, storage: Storage::F16, head_dim: 70 });
        for storage in [Storage::F32, Storage::Bf16, Storage::F16, Storage::Int8] {
            samples.push(Self::Decode {
                storage,
                threads: 512,
                preloaded_steps: get_max_preloaded_steps(storage),
                fusion: Fusion::None,
            });
        }
        samples
    }
}
