//! What transformers calls each of the layout's tensors, and how it cuts and turns them.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use super::config::Family;
use crate::file::archive::Entries;
use crate::file::error::damaged;
use crate::file::stored::{Run, Stored};
use crate::{Config, FileError, Kind, Part, Tensor};

const HEAD: &str = "lm_head.weight";
/// Buffers that transformers used to save, and now computes.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];

/// A model that was saved without its head has no prefix.
pub fn without_prefix(name: &str) -> &str {
    name.strip_prefix("transformer.").or(name.strip_prefix("model.")).unwrap_or(name)
}

/// One tensor of transformers, which is all or a run of one of ours.
pub struct Piece {
    pub name: String,
    pub shape: Vec<usize>,
    pub is_transposed: bool,
}

impl Family {
    /// The pieces of `tensor`, in order. There are none for a bias that the family lacks.
    pub fn pieces(self, tensor: Tensor, config: &Config) -> Vec<Piece> {
        let (heads, is_bias) = (config.attention_heads(), tensor.kind == Kind::Bias);
        let all = if tensor.is_two_dimensional() { tensor.rows } else { tensor.columns };
        let (prefix, blocks) = if self == Self::Gpt2 { ("transformer", "h") } else { ("model", "layers") };
        let layers = match (self, tensor.part) {
            (_, Part::Head) => vec![("lm_head", all)],
            (Self::Gpt2, Part::Tokens) => vec![("wte", all)],
            (Self::Gpt2, Part::FinalNorm) => vec![("ln_f", all)],
            (Self::Gpt2, Part::AttentionNorm) => vec![("ln_1", all)],
            (Self::Gpt2, Part::Qkv) => vec![("attn.c_attn", all)],
            (Self::Gpt2, Part::AttentionOut) => vec![("attn.c_proj", all)],
            (Self::Gpt2, Part::MlpNorm) => vec![("ln_2", all)],
            (Self::Gpt2, Part::MlpIn) => vec![("mlp.c_fc", all)],
            (Self::Gpt2, Part::MlpOut) => vec![("mlp.c_proj", all)],
            (Self::Llama { attention_bias: false, .. }, Part::Qkv | Part::AttentionOut) if is_bias => vec![],
            (Self::Llama { mlp_bias: false, .. }, Part::MlpIn | Part::MlpOut) if is_bias => vec![],
            (_, Part::Tokens) => vec![("embed_tokens", all)],
            (_, Part::Positions) => vec![("wpe", all)],
            (_, Part::FinalNorm) => vec![("norm", all)],
            (_, Part::AttentionNorm) => vec![("input_layernorm", all)],
            (_, Part::Qkv) => vec![
                ("self_attn.q_proj", heads.width()),
                ("self_attn.k_proj", heads.kv_width()),
                ("self_attn.v_proj", heads.kv_width()),
            ],
            (_, Part::QNorm) => vec![("self_attn.q_norm", all)],
            (_, Part::KNorm) => vec![("self_attn.k_norm", all)],
            (_, Part::AttentionOut) => vec![("self_attn.o_proj", all)],
            (_, Part::MlpNorm) => vec![("post_attention_layernorm", all)],
            (_, Part::MlpIn) => vec![("mlp.gate_proj", all / 2), ("mlp.up_proj", all / 2)],
            (_, Part::MlpOut) => vec![("mlp.down_proj", all)],
        };
        let place = match tensor.part {
            Part::Head => String::new(),
            part if part.is_in_block() => format!("{prefix}.{blocks}.{}.", tensor.layer),
            _ => format!("{prefix}."),
        };
        let is_transposed = self == Self::Gpt2 && tensor.kind == Kind::Matrix && tensor.part.is_in_block();
        let piece = |(layer, outputs)| {
            let shape = match (tensor.is_two_dimensional(), is_transposed) {
                (false, _) => vec![outputs],
                (true, false) => vec![outputs, tensor.columns],
                (true, true) => vec![tensor.columns, outputs],
            };
            Piece { name: format!("{place}{layer}.{}", if is_bias { "bias" } else { "weight" }), shape, is_transposed }
        };
        layers.into_iter().map(piece).collect()
    }

    /// Drops the buffers, and leaves a tied head's matrix under the embedding's name alone.
    pub fn tidy(self, entries: &mut Entries, config: &Config) -> Result<(), FileError> {
        entries.0.retain(|name, _| !BUFFERS.iter().any(|buffer| name.ends_with(buffer)));
        let tokens = if self == Self::Gpt2 { "wte.weight" } else { "embed_tokens.weight" };
        if let Some(head) = config.tied.then(|| entries.0.remove(HEAD)).flatten() {
            let bytes = head.bytes;
            if entries.0.entry(tokens.into()).or_insert(head).bytes != bytes {
                return Err(damaged(format_args!("tie_word_embeddings is set, but {HEAD} differs from {tokens}")));
            }
        }
        Ok(())
    }

    pub fn take<'a>(self, entries: &mut Entries<'a>, tensor: Tensor, config: &Config) -> Result<Stored<'a>, FileError> {
        let mut take = |piece: &Piece| Run::take(entries, without_prefix(&piece.name), &piece.shape);
        Ok(match &self.pieces(tensor, config)[..] {
            [] => Stored::Runs(vec![Run::zeros(tensor.parameters())]),
            [piece] if piece.is_transposed => Stored::Transposed(take(piece)?),
            pieces => Stored::Runs(pieces.iter().map(take).collect::<Result<_, _>>()?),
        })
    }
}
