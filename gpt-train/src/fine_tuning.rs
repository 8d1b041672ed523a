//! What a run with `--init` does where no flag says. `docs/models.md` gives the rule in words.

use anyhow::{Result, ensure};
use gpt_core::{Config, Layout, Positions};

use crate::corpus::Corpus;
use crate::defaults::{self, Budget};
use crate::flags::{TrainFlags, changes};
use crate::recipe::{Method, Recipe};

/// Longer windows cost more attention, and teach a text's manner no better.
const LONGEST_WINDOW: usize = 1_024;
/// A model with more parameters has read far more than the corpus, and soon has it by heart.
const WELL_READ: usize = 20_000_000;
const WELL_READ_EPOCHS: f64 = 2.0;
const USUAL_STEPS: f64 = 200.0;
const LEAST_STEPS: usize = 20;

pub fn settings(flags: &TrainFlags, corpus: &Corpus, base: Config, budget: Budget) -> Result<(Config, Recipe)> {
    let asked = Config { context: base.context, ..flags.model.over(base) };
    ensure!(asked == base, "a model that is fine-tuned keeps its shape: {}", changes(&base, &asked)?);
    let usual =
        if corpus.lines { defaults::context(corpus) } else { (corpus.train.count() / 64).next_power_of_two().max(32) };
    let window = flags.model.context.unwrap_or(usual.min(base.context).min(LONGEST_WINDOW));
    ensure!(
        window <= base.context || base.positions != Positions::Learned,
        "the model has learned {} positions, so --context cannot be more",
        base.context
    );
    // The model keeps its context, and is only trained on shorter windows.
    let config = Config { vocab: corpus.vocabulary.size(), context: window.max(base.context), ..base };
    let windowed = Config { context: window, ..config };
    windowed.validate()?;

    let tokens = useful_tokens(corpus, config, budget).min(budget.affordable_tokens(&windowed));
    let batch = flags.recipe.batch.unwrap_or(((tokens / USUAL_STEPS).min(8_192.0) as usize / window).max(1));
    let steps = flags.recipe.steps.unwrap_or((tokens as usize / (batch * window)).max(LEAST_STEPS));
    let optimizer = flags.recipe.optimizer.unwrap_or(Method::Adamw);
    let lr = if optimizer == Method::Adamw { 0.04 } else { 0.2 } / config.width as f64;
    let recipe = flags.recipe.over(Recipe {
        batch,
        steps,
        optimizer,
        lr: (lr * 1e6).round() / 1e6,
        warmup: (steps / 10).min(30),
        weight_decay: 0.01,
        dropout: defaults::dropout((steps * batch * window) as f64 / corpus.train.count() as f64, corpus),
        short_windows: 0.0,
        ..defaults::recipe(flags, &windowed, corpus, tokens)
    });
    Ok((config, Recipe { context: Some(window), ..recipe }))
}

/// The most tokens that are worth training such a model on.
pub fn useful_tokens(corpus: &Corpus, config: Config, budget: Budget) -> f64 {
    match Layout::flat(config).parameters() {
        ..WELL_READ => budget.useful_tokens(corpus) / 2.0,
        _ => budget.useful_tokens(corpus).min(WELL_READ_EPOCHS * corpus.train.count() as f64),
    }
}
