//! `config.json`.

use alloc::string::String;
use alloc::vec::Vec;

use super::settings::Settings;
use super::{Folder, names};
use crate::file::error::damaged;
use crate::{Activation, Config, FileError, NormKind, Positions};

/// Settings that change no logit: names and versions, dropout, other tasks' heads, and the defaults of sampling, which
/// is the caller's to choose.
pub const INERT: &str = "_* *_version *_pdrop *_dropout summary_* output_* dtype torch_dtype initializer_range use_cache \
    return_dict torchscript gradient_checkpointing id2label label2id num_labels finetuning_task problem_type \
    task_specific_params tokenizer_class transformers.js_config is_llama_config unsloth_fixed n_ctx n_special \
    predict_special_tokens reorder_and_upcast_attn pretraining_tp max_window_layers attn_implementation \
    bos_token_id eos_token_id pad_token_id sep_token_id do_sample temperature top_k top_p min_p repetition_penalty \
    max_length max_new_tokens";

/// Rotary positions work in any shorter window, so a longer context is cut to this.
const LONGEST_CONTEXT: usize = 1 << 16;

/// By their names in GPT-2's config. The first of each kind is the one that is written.
pub const ACTIVATIONS: [(&str, Activation); 5] = [
    ("gelu_new", Activation::GeluTanh),
    ("gelu", Activation::Gelu),
    ("relu", Activation::Relu),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
];

/// An architecture of transformers, with the switches that it has beside those of a [`Config`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Gpt2,
    /// With QK-norm it is Qwen3.
    Llama {
        attention_bias: bool,
        mlp_bias: bool,
    },
}

pub fn config(folder: Folder) -> Result<(Family, Config), FileError> {
    folder(names::CONFIG).ok_or_else(|| FileError::Missing(names::CONFIG.into()))?;
    let mut settings = Settings::read(folder, names::CONFIG)?;
    let kind: String = settings.need("model_type")?;
    let (classes, (family, config)) = match kind.as_str() {
        "gpt2" => (["GPT2LMHeadModel", "GPT2Model"], gpt2(&mut settings)?),
        "llama" => (["LlamaForCausalLM", "LlamaModel"], llama(&mut settings, false)?),
        "qwen3" => (["Qwen3ForCausalLM", "Qwen3Model"], llama(&mut settings, true)?),
        _ => return Err(settings.unsupported("model_type", kind)),
    };
    let named: Vec<String> = settings.take("architectures")?.unwrap_or_default();
    if !named.iter().all(|class| classes.contains(&class.as_str())) {
        return Err(settings.unsupported("architectures", named));
    }
    for switch in ["add_cross_attention", "is_encoder_decoder"] {
        settings.only(switch, false)?;
    }
    settings.only("pruned_heads", serde_json::Map::new())?;
    settings.finish(INERT)?;
    config.validate().map_err(|error| damaged(format_args!("{}: {error}", names::CONFIG)))?;
    Ok((family, config))
}

fn gpt2(settings: &mut Settings) -> Result<(Family, Config), FileError> {
    settings.only("scale_attn_weights", true)?;
    settings.only("scale_attn_by_inverse_layer_idx", false)?;
    let name: String = settings.take("activation_function")?.unwrap_or_else(|| ACTIVATIONS[0].0.into());
    let known = ACTIVATIONS.iter().find(|(known, _)| *known == name);
    let &(_, activation) = known.ok_or_else(|| settings.unsupported("activation_function", name))?;
    let (width, heads): (usize, _) = (settings.need("n_embd")?, settings.need("n_head")?);
    let config = Config {
        vocab: settings.need("vocab_size")?,
        context: settings.need("n_positions")?,
        layers: settings.need("n_layer")?,
        heads,
        kv_heads: heads,
        width,
        hidden: settings.take("n_inner")?.unwrap_or(width.saturating_mul(4)),
        norm: NormKind::Layer,
        epsilon: settings.take("layer_norm_epsilon")?.unwrap_or(1e-5),
        positions: Positions::Learned,
        rope_base: 10_000.0,
        qk_norm: false,
        activation,
        qkv_bias: true,
        bias: true,
        head_bias: false,
        tied: settings.take("tie_word_embeddings")?.unwrap_or(true),
    };
    Ok((Family::Gpt2, config))
}

fn llama(settings: &mut Settings, is_qwen3: bool) -> Result<(Family, Config), FileError> {
    let (width, heads): (usize, usize) = (settings.need("hidden_size")?, settings.need("num_attention_heads")?);
    let head_size = settings.take("head_dim")?.unwrap_or(if is_qwen3 { 128 } else { width / heads.max(1) });
    if head_size != width / heads.max(1) {
        return Err(settings.unsupported("head_dim", head_size));
    }
    settings.only("hidden_act", "silu")?;
    settings.only("rope_interleaved", false)?;
    settings.only("partial_rotary_factor", 1)?;
    if settings.take("use_sliding_window")? == Some(true) {
        return Err(settings.unsupported("use_sliding_window", true));
    } else if is_qwen3 {
        settings.take::<usize>("sliding_window")?;
    }
    let layer_types: Vec<String> = settings.take("layer_types")?.unwrap_or_default();
    if let Some(other) = layer_types.into_iter().find(|kind| kind != "full_attention") {
        return Err(settings.unsupported("layer_types", other));
    }
    let mut rope = settings.inner("rope_parameters")?;
    rope.only("rope_type", "default")?;
    let rope_base = rope.take("rope_theta")?.or(settings.take("rope_theta")?).unwrap_or(10_000.0);
    rope.finish("")?;

    let attention_bias = settings.take("attention_bias")?.unwrap_or(false);
    let mlp_bias = settings.take("mlp_bias")?.unwrap_or(false);
    let config = Config {
        vocab: settings.need("vocab_size")?,
        context: settings.need::<usize>("max_position_embeddings")?.min(LONGEST_CONTEXT),
        layers: settings.need("num_hidden_layers")?,
        heads,
        kv_heads: settings.take("num_key_value_heads")?.unwrap_or(heads),
        width,
        hidden: settings.need("intermediate_size")?,
        norm: NormKind::Rms,
        epsilon: settings.take("rms_norm_eps")?.unwrap_or(1e-6),
        positions: Positions::Rotary,
        rope_base,
        qk_norm: is_qwen3,
        activation: Activation::Swiglu,
        qkv_bias: attention_bias,
        bias: attention_bias || mlp_bias,
        head_bias: false,
        tied: settings.take("tie_word_embeddings")?.unwrap_or(false),
    };
    Ok((Family::Llama { attention_bias, mlp_bias }, config))
}
