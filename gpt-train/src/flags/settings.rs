//! The flags of the model and of its recipe. Each has the name of the field that it sets.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use gpt_core::{Activation, Config, NormKind, Positions};
use serde::Serialize;
use serde_json::{Map, Value};

use super::values::{choice, count, duration, number};
use crate::recipe::{Method, Order, Recipe, Schedule};

/// The model's shape and switches.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// Transformer blocks
    #[arg(long, value_name = "N")]
    pub layers: Option<usize>,
    /// Attention heads [default: one for each 32 of the width]
    #[arg(long, value_name = "N")]
    pub heads: Option<usize>,
    /// Key/value heads [default: as many as --heads if that is given, or else half of an even number]
    #[arg(long, value_name = "N")]
    pub kv_heads: Option<usize>,
    /// Width of the residual stream
    #[arg(long, value_name = "N")]
    pub width: Option<usize>,
    /// Width of the MLP, 0 for none [default: 4 x width, or 2 x width for swiglu]
    #[arg(long, value_name = "N")]
    pub hidden: Option<usize>,
    /// Tokens that the model sees at once; with --init, those of a training window
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// The norm before attention, the MLP and the head [default: rms]
    #[arg(long, value_parser = choice::<NormKind>())]
    pub norm: Option<NormKind>,
    /// Added to the variance in every norm [default: 1e-5]
    #[arg(long, value_name = "X")]
    pub epsilon: Option<f32>,
    /// How positions are told apart [default: rope]
    #[arg(long, value_parser = choice::<Positions>())]
    pub positions: Option<Positions>,
    /// Base of the rotary frequencies [default: 1000]
    #[arg(long, value_name = "X")]
    pub rope_base: Option<f32>,
    /// The MLP's non-linearity [default: swiglu]
    #[arg(long, value_parser = choice::<Activation>())]
    pub activation: Option<Activation>,
    /// RMSNorm on each query and key head [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub qk_norm: Option<bool>,
    /// A bias on queries, keys and values [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub qkv_bias: Option<bool>,
    /// Biases on the attention output and in the MLP [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub bias: Option<bool>,
    /// A bias on the logits [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub head_bias: Option<bool>,
    /// The head shares the token embedding [default: if there are over 4 x width tokens]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub tied: Option<bool>,
}

/// How the model is trained.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Training")]
pub struct RecipeFlags {
    /// Sequences in a step
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20))]
    pub batch: Option<usize>,
    /// Optimizer steps
    #[arg(long, value_name = "N", value_parser = count(0..=1 << 32))]
    pub steps: Option<usize>,
    /// Size the model and the steps to this much time, such as 90s, 10m or 2h
    #[arg(long, value_parser = duration, overrides_with = "steps")]
    pub time: Option<Duration>,
    /// [default: muon]
    #[arg(long)]
    pub optimizer: Option<Method>,
    /// Peak learning rate
    #[arg(long, value_name = "RATE", value_parser = number(0.0..=f64::MAX))]
    pub lr: Option<f64>,
    /// Steps over which the rate rises
    #[arg(long, value_name = "STEPS")]
    pub warmup: Option<usize>,
    /// What the rate does after the warm-up [default: linear]
    #[arg(long)]
    pub schedule: Option<Schedule>,
    /// Muon's momentum [default: 0.9]
    #[arg(long, value_name = "X", value_parser = number(0.0..=0.999_999))]
    pub momentum: Option<f64>,
    /// AdamW's decay of the first moment [default: 0.9]
    #[arg(long, value_name = "X", value_parser = number(0.0..=0.999_999))]
    pub beta1: Option<f64>,
    /// AdamW's decay of the second moment [default: 0.99]
    #[arg(long, value_name = "X", value_parser = number(0.0..=0.999_999))]
    pub beta2: Option<f64>,
    /// Decoupled weight decay
    #[arg(long, value_name = "X", value_parser = number(0.0..=1000.0))]
    pub weight_decay: Option<f64>,
    /// Decay gains and biases too [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub decay_vectors: Option<bool>,
    /// The greatest gradient norm, 0 for no clipping [default: 1]
    #[arg(long, value_name = "NORM", value_parser = number(0.0..=1e30))]
    pub clip: Option<f64>,
    /// Dropout on the attention weights and the residual branches
    #[arg(long, value_name = "RATE", value_parser = number(0.0..=0.99))]
    pub dropout: Option<f64>,
    /// Dropout on the embeddings [default: 0]
    #[arg(long, value_name = "RATE", value_parser = number(0.0..=0.99))]
    pub embedding_dropout: Option<f64>,
    /// How windows of the text are drawn [default: shuffled, but random for a list of over 50 million characters]
    #[arg(long)]
    pub order: Option<Order>,
    /// The first share of the run in which three steps of four cut their windows into quarters, to save time
    /// [default: 0.8 with rotary positions, the default context of 256 and no --lines; or else 0]
    #[arg(long, value_name = "SHARE", value_parser = number(0.0..=1.0))]
    pub short_windows: Option<f64>,
    /// Start the matrices that write to the residual stream smaller, by sqrt(2 x layers) [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub scaled_init: Option<bool>,
    /// Seeds the first weights, the order of the text and dropout [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

/// `$base`, with each of these fields replaced where `$flags` has it.
macro_rules! overridden {
    ($base:ident by $flags:ident: $($field:ident)*) => {{
        let mut settings = $base;
        $(settings.$field = $flags.$field.unwrap_or(settings.$field);)*
        settings
    }};
}

impl ModelFlags {
    /// `base`, with what these flags change.
    pub fn over(&self, base: Config) -> Config {
        overridden!(base by self: layers heads kv_heads width hidden context norm epsilon positions rope_base activation
            qk_norm qkv_bias bias head_bias tied)
    }
}

impl RecipeFlags {
    /// `base`, with what these flags change.
    pub fn over(&self, base: Recipe) -> Recipe {
        overridden!(base by self: batch steps optimizer lr warmup schedule momentum beta1 beta2 weight_decay
            decay_vectors clip dropout embedding_dropout order short_windows scaled_init seed)
    }
}

/// Each field of a config or a recipe, as a flag and its value.
pub fn as_flags(settings: &impl Serialize) -> Result<Vec<(String, String)>> {
    // Through text, where an f32 keeps its short form.
    let fields: Map<String, Value> = serde_json::from_str(&serde_json::to_string(settings)?)?;
    let flag =
        |(name, value): (String, Value)| (format!("--{}", name.replace('_', "-")), value.to_string().replace('"', ""));
    Ok(fields.into_iter().map(flag).collect())
}

/// The fields that differ, under the names of their flags.
pub fn changes<T: Serialize>(before: &T, now: &T) -> Result<String> {
    let [before, now] = [as_flags(before)?, as_flags(now)?];
    let changed = before.into_iter().zip(now).filter(|(before, now)| before != now);
    Ok(changed
        .map(|((flag, before), (_, now))| format!("{flag} was {before} and is {now}"))
        .collect::<Vec<_>>()
        .join(", "))
}
