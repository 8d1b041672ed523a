//! How a model is trained, apart from its shape.

use std::f64::consts::PI;

use clap::ValueEnum;
use gpt_core::{Config, Random};
use serde::{Deserialize, Serialize};

/// The share of the peak rate at which the cosine schedule ends.
const COSINE_FLOOR: f64 = 0.1;

/// Every setting that shapes the trained weights. Each field has the meaning of the flag of its name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Recipe {
    pub batch: usize,
    pub steps: usize,
    pub optimizer: Method,
    pub lr: f64,
    pub warmup: usize,
    pub schedule: Schedule,
    pub momentum: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub weight_decay: f64,
    pub decay_vectors: bool,
    pub clip: f64,
    pub dropout: f64,
    pub embedding_dropout: f64,
    pub order: Order,
    pub short_windows: f64,
    pub scaled_init: bool,
    pub seed: u64,
    /// In fine-tuning, the tokens that a window predicts. The model's own context may be longer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<usize>,
}

/// An optimizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// AdamW on every weight
    Adamw,
    /// Muon on the blocks' matrices; AdamW, at a quarter of the rate and a third of the decay, on the rest
    Muon,
}

/// What the learning rate does after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Schedule {
    /// Stays at its peak
    Constant,
    /// Falls along a cosine to a tenth
    Cosine,
    /// Falls in a straight line to zero
    Linear,
}

/// How windows of the corpus are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    /// Each epoch visits every window once, from a fresh offset
    Shuffled,
    /// Each window starts anywhere; in a list, each item is drawn from anywhere
    Random,
}

/// The independent uses of a recipe's seed.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Weights,
    Order,
    Dropout,
}

impl Recipe {
    /// How many tokens a whole window predicts.
    pub fn context(&self, config: &Config) -> usize {
        self.context.unwrap_or(config.context)
    }

    /// The factor on the peak rate at `step`, counted from 0.
    pub fn rate_factor(&self, step: usize) -> f64 {
        let after_warmup =
            step.saturating_sub(self.warmup) as f64 / self.steps.saturating_sub(self.warmup).max(1) as f64;
        let decayed = match self.schedule {
            Schedule::Constant => 1.0,
            Schedule::Cosine => COSINE_FLOOR + (1.0 - COSINE_FLOOR) * (1.0 + (PI * after_warmup).cos()) / 2.0,
            Schedule::Linear => 1.0 - after_warmup,
        };
        decayed.min((step + 1) as f64 / self.warmup.max(1) as f64)
    }

    /// How many tokens each window of `step` predicts.
    ///
    /// Early on, a model learns as much from short windows, whose attention is cheaper. Every fourth step still takes
    /// whole ones, so that the model is at all times sound over its whole context.
    pub fn window_length(&self, step: usize, context: usize) -> usize {
        let is_early = (step as f64) < self.short_windows * self.steps as f64;
        if is_early && !step.is_multiple_of(4) && context.is_multiple_of(4) { context / 4 } else { context }
    }

    pub(crate) fn random(&self, stream: Stream) -> Random {
        Random::new(self.seed).branch(stream as u64)
    }
}
