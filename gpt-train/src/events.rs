//! What a run reports, as `--log` writes it.

use serde::{Deserialize, Serialize};

use crate::copying::Copying;
use crate::corpus::Baselines;
use crate::show::Verdict;

/// How every log starts.
pub const LOG_START: &str = r#"{"event":"plan","#;

/// One line of the log.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    Plan(&'a Planned),
    Eval(Evaluation),
    Done(Outcome),
}

/// What is about to be done.
#[derive(Clone, Debug, Serialize)]
pub struct Planned {
    pub parameters: usize,
    pub vocab: usize,
    pub train_tokens: usize,
    pub val_tokens: usize,
    /// The validation tokens that each evaluation predicts.
    pub scored_tokens: usize,
    /// The bytes of those.
    pub scored_bytes: usize,
    /// What people call a token.
    #[serde(skip)]
    pub unit: &'static str,
    pub steps: usize,
    pub first_step: usize,
    pub baselines: Baselines,
    /// What matrices are multiplied in.
    pub precision: &'static str,
    pub config: gpt_core::Config,
    pub recipe: crate::recipe::Recipe,
}

impl Planned {
    /// A validation loss in a unit that does not depend on the tokenizer.
    pub fn bits_per_byte(&self, nats: f64) -> f64 {
        crate::show::bits_per_byte(nats, self.scored_tokens, self.scored_bytes)
    }
}

/// The losses after some steps, in nats a token, with dropout off.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evaluation {
    pub step: usize,
    /// On a fixed, evenly spaced part of the training split.
    pub train_loss: f64,
    pub val_loss: f64,
    /// Of the validation split.
    #[serde(default)]
    pub bits_per_byte: f64,
    /// Since the run began.
    pub seconds: f64,
    /// One for each prompt.
    pub samples: Vec<String>,
}

/// How the run ended.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// Of the saved model.
    pub val_loss: f64,
    pub bits_per_byte: f64,
    /// The step of the saved model.
    pub step: usize,
    /// Since the run began.
    pub seconds: f64,
    /// Over whole training steps, without evaluation.
    pub tokens_per_second: f64,
    pub verdict: Verdict,
    /// Of the sample that is printed at the end.
    pub copying: Copying,
}
