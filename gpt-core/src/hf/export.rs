//! Writes a folder that transformers loads with no custom code.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use alloc::{format, vec};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::config::{ACTIVATIONS, Family};
use super::names;
use crate::file::archive::safetensors_header;
use crate::file::source::whole;
use crate::file::write::{Sink, write_floats};
use crate::{
    Activation, Bpe, Config, Description, Destination, Dtype, FileError, ItemFilter, Kind, Layout, ModelFile, NormKind,
    Part, Positions, Tensor, Vocabulary, unspell,
};

/// What another model may have left in the folder, and a loader would take for this one's.
const STALE: [&str; 5] =
    [names::INDEX, names::CHAT_TEMPLATE, names::ITEMS, names::OLD_TOKENIZER[2], names::OLD_TOKENIZER[3]];

impl ModelFile<'_> {
    /// Writes it to `folder` as GPT-2, Llama or Qwen3, under the rules of [`Destination`]. Returns the numbered names
    /// under which earlier files were kept.
    pub fn export(
        &self,
        folder: &Path,
        dtype: Dtype,
        inputs: &[PathBuf],
        overwrite: bool,
    ) -> Result<Vec<PathBuf>, FileError> {
        let Description { config, tokenizer, items, .. } = self.description();
        let family = self.family(dtype)?;
        let [mut model, tokens, mut beside] = [model_json(family, config, dtype), tokenizer_json(tokenizer), json!({})];
        let mut generation = json!({ "bos_token_id": null, "eos_token_id": null });
        if let Vocabulary::Bpe(bpe) = tokenizer {
            let ends = if bpe.ends.len() > 1 { json!(bpe.ends) } else { json!(bpe.ends.first()) };
            generation = json!({ "bos_token_id": bpe.start, "eos_token_id": ends });
            beside = json!(bpe.roles);
            bpe.chat_template.iter().for_each(|template| beside["chat_template"] = template.as_str().into());
        }
        ["bos_token_id", "eos_token_id"].iter().for_each(|key| model[key] = generation[key].clone());
        beside["tokenizer_class"] = "PreTrainedTokenizerFast".into();
        beside["model_max_length"] = config.context.into();
        beside["model_input_names"] = json!(["input_ids", "attention_mask"]);
        beside["clean_up_tokenization_spaces"] = false.into();

        let documents = [
            (names::CONFIG, model),
            (names::GENERATION, generation),
            (names::TOKENIZER, tokens),
            (names::TOKENIZER_CONFIG, beside),
        ];
        let mut files = Vec::from_iter(documents.map(|(name, json)| (name, format!("{json:#}\n").into_bytes())));
        files.extend(items.iter().map(|ItemFilter(filter)| (names::ITEMS, filter.clone())));

        if !folder.is_dir() {
            std::fs::create_dir(folder)?;
        }
        let claim = |name: &str| Destination::claim(&folder.join(name), inputs, overwrite);
        let small = files.iter().map(|(name, _)| claim(name)).collect::<Result<Vec<_>, _>>()?;
        let stale = STALE.into_iter().map(claim).collect::<Result<Vec<_>, _>>()?;
        let written = claim(names::WEIGHTS)?
            .write_with(|file| self.write_tensors(family, dtype, &mut |bytes| Ok(file.write_all(bytes)?)))?;
        let mut kept = vec![written.1];
        for destination in stale {
            kept.push(destination.vacate()?);
        }
        for (mut destination, (_, bytes)) in small.into_iter().zip(files) {
            kept.push(destination.write(&bytes)?.1);
        }
        Ok(kept.into_iter().flatten().collect())
    }

    fn family(&self, dtype: Dtype) -> Result<Family, FileError> {
        let config = &self.description().config;
        let is_swiglu = config.activation == Activation::Swiglu;
        let (family, faults) = match config.norm {
            NormKind::Layer => (
                Family::Gpt2,
                vec![
                    (
                        config.positions != Positions::Learned,
                        "with LayerNorm it would be GPT-2, which learns its positions",
                    ),
                    (is_swiglu, "with LayerNorm it would be GPT-2, which has no SwiGLU"),
                    (config.qk_norm, "with LayerNorm it would be GPT-2, which has no QK-norm"),
                    (config.kv_heads != config.heads, "with LayerNorm it would be GPT-2, whose heads share no keys"),
                ],
            ),
            NormKind::Rms => (
                Family::Llama {
                    attention_bias: config.qkv_bias || config.bias,
                    mlp_bias: config.bias && !config.qk_norm,
                },
                vec![
                    (
                        config.positions != Positions::Rotary,
                        "with RMSNorm it would be Llama or Qwen3, which have rotary positions",
                    ),
                    (!is_swiglu, "with RMSNorm it would be Llama or Qwen3, which have SwiGLU"),
                    (
                        config.qk_norm && self.has_mlp_biases()?,
                        "with QK-norm it would be Qwen3, whose MLP has no biases",
                    ),
                ],
            ),
        };
        let always = [
            (dtype == Dtype::Int8, "it has no int8 of this kind; choose f32, f16 or bf16"),
            (config.layers == 0 || config.hidden == 0, "GPT-2, Llama and Qwen3 have blocks, each with an MLP"),
            (config.head_bias, "GPT-2, Llama and Qwen3 have no bias on the head"),
        ];
        let fault = always.into_iter().chain(faults).find(|(is_there, _)| *is_there);
        fault.map_or(Ok(family), |(_, reason)| Err(FileError::Inexpressible(reason.into())))
    }

    /// A Qwen3 model with biases in its attention is loaded with zeros for the others.
    fn has_mlp_biases(&self) -> Result<bool, FileError> {
        let layout = Layout::flat(self.description().config);
        let mut biases =
            layout.tensors().filter(|it| it.kind == Kind::Bias && matches!(it.part, Part::MlpIn | Part::MlpOut));
        biases.try_fold(false, |any, bias| Ok(any || whole(&mut &*self, bias)?.iter().any(|&value| value != 0.0)))
    }

    fn write_tensors(&self, family: Family, dtype: Dtype, sink: Sink) -> Result<(), FileError> {
        // The family may need biases that this model lacks. They are written as zeros.
        let (config, own) = (
            Config { qkv_bias: true, bias: true, ..self.description().config },
            Layout::flat(self.description().config),
        );
        let layout = Layout::flat(config);
        let pieces = layout.tensors().flat_map(|tensor| family.pieces(tensor, &config));
        sink(&safetensors_header(
            ("format", "pt".into()),
            pieces.map(|piece| (piece.name, dtype.stored(), piece.shape)),
        )?)?;

        for tensor in layout.tensors() {
            let Some(piece) = family.pieces(tensor, &config).pop() else { continue };
            let (weight, bias) = own.part(tensor.part, tensor.layer);
            let mut values = match if tensor.kind == Kind::Bias { bias } else { Some(weight) } {
                Some(own) => whole(&mut &*self, own)?,
                None => vec![0.0; tensor.parameters()],
            };
            if piece.is_transposed {
                let Tensor { rows, columns, .. } = tensor;
                values = (0..values.len()).map(|at| values[at % rows * columns + at / rows]).collect();
            }
            write_floats(&values, dtype, tensor, sink)?;
        }
        Ok(())
    }
}

fn model_json(family: Family, config: &Config, dtype: Dtype) -> Value {
    // Through text, where an f32 keeps its short form.
    let short = |number: f32| number.to_string().parse::<f64>().ok();
    let mut json = match family {
        Family::Gpt2 => json!({
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "n_positions": config.context,
            "n_layer": config.layers,
            "n_head": config.heads,
            "n_embd": config.width,
            "n_inner": config.hidden,
            "activation_function": ACTIVATIONS.iter().find(|(_, kind)| *kind == config.activation).map(|(name, _)| name),
            "layer_norm_epsilon": short(config.epsilon),
        }),
        Family::Llama { attention_bias, mlp_bias } => json!({
            "architectures": [if config.qk_norm { "Qwen3ForCausalLM" } else { "LlamaForCausalLM" }],
            "model_type": if config.qk_norm { "qwen3" } else { "llama" },
            "max_position_embeddings": config.context,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.attention_heads().size,
            "hidden_size": config.width,
            "intermediate_size": config.hidden,
            "hidden_act": "silu",
            "rms_norm_eps": short(config.epsilon),
            "rope_theta": short(config.rope_base),
            "attention_bias": attention_bias,
            "mlp_bias": mlp_bias,
        }),
    };
    json["vocab_size"] = config.vocab.into();
    json["tie_word_embeddings"] = config.tied.into();
    json["torch_dtype"] = match dtype {
        Dtype::F16 => "float16",
        Dtype::Bf16 => "bfloat16",
        Dtype::F32 | Dtype::Int8 => "float32",
    }
    .into();
    json
}

fn tokenizer_json(vocabulary: &Vocabulary) -> Value {
    let ids = |tokens: Vec<String>| {
        Map::from_iter(
            tokens.into_iter().zip(0..).filter(|(token, _)| !token.is_empty()).map(|(token, id)| (token, id.into())),
        )
    };
    let bpe = match vocabulary {
        Vocabulary::Bpe(bpe) => bpe,
        Vocabulary::Char { alphabet } => {
            // An unknown token that is not in the vocabulary makes an unknown character an error, as it is here.
            let ids = ids(alphabet.iter().map(char::to_string).collect());
            let model = json!({ "type": "BPE", "unk_token": "<unk>", "vocab": ids, "merges": [] });
            return json!({ "version": "1.0", "added_tokens": [], "decoder": { "type": "Fuse" }, "model": model });
        }
    };

    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    let digits =
        json!({ "type": "Sequence", "pretokenizers": [{ "type": "Digits", "individual_digits": true }, bytes] });
    let (mut tokens, mut added) = (bpe.tokens.clone(), Vec::new());
    for token in &bpe.added {
        let Some(text) = added_text(bpe, token.id) else { continue };
        added.push(json!({
            "id": token.id, "content": text, "special": token.special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }));
        tokens[token.id as usize] = text;
    }
    let merges = bpe.merges.iter().map(|&[left, right, _]| [&tokens[left as usize], &tokens[right as usize]]);
    let merges = Vec::from_iter(merges.map(|[left, right]| format!("{left} {right}")));
    json!({
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": if bpe.splits_digits { &digits } else { &bytes },
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": ids(tokens), "merges": merges },
    })
}

fn added_text(bpe: &Bpe, id: u32) -> Option<String> {
    String::from_utf8(unspell(bpe.tokens.get(id as usize)?)?).ok()
}
