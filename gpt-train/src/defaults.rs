//! What a run does where no flag says. `docs/recipes.md` gives the rule in words, and the runs that tuned it.

use anyhow::Result;
use gpt_core::{Activation, Config, Layout, NormKind, Positions};

use crate::corpus::{Corpus, Tokens};
use crate::flags::{ModelFlags, TrainFlags};
use crate::machine::Machine;
use crate::recipe::{Method, Order, Recipe, Schedule};

/// A corpus of a million characters is trained on this many tokens, in steps of this many.
const ANCHOR_TOKENS: f64 = 3_850_000.0;
const ANCHOR_STEP_TOKENS: f64 = 3_072.0;
const ANCHOR_STEPS: f64 = ANCHOR_TOKENS / ANCHOR_STEP_TOKENS;
/// In tokens. Shuffling takes an index of the items, which can be larger than the list.
const LONGEST_SHUFFLED_LIST: usize = 50_000_000;
const LEAST_STEPS: usize = 100;
/// About ten minutes on two AVX2 cores.
const CPU_BUDGET_FLOP: f64 = 1e14;
/// 200 seconds at the 20 TFLOP/s that a consumer card is taken to sustain in bf16. It is the same for every GPU, so that
/// a command line gives the same model on all of them.
const GPU_BUDGET_FLOP: f64 = 4e15;

/// Layers and width, from which the largest that the tokens can train is taken.
const SIZES: [(usize, usize); 12] = [
    (2, 64),
    (3, 64),
    (4, 64),
    (3, 96),
    (4, 96),
    (5, 128),
    (5, 160),
    (6, 192),
    (6, 256),
    (8, 384),
    (12, 512),
    (12, 768),
];

/// How much work a run may do.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    flop: f64,
    /// How many times the corpus's usual number of tokens may be trained on.
    stretch: f64,
}

impl Budget {
    /// Returns the budget of a run on `machine` that has no `--time`.
    pub fn get_default(machine: &Machine) -> Self {
        Self { flop: if machine.gpu.is_some() { GPU_BUDGET_FLOP } else { CPU_BUDGET_FLOP }, stretch: 1.0 }
    }

    /// What `--time` may spend. Past five times the usual tokens, a corpus has nothing more to teach.
    pub fn timed(flop: f64) -> Self {
        Self { flop, stretch: 5.0 }
    }

    /// The most tokens that it pays for.
    pub fn affordable_tokens(self, config: &Config) -> f64 {
        self.flop / flop_per_token(config)
    }

    /// The most tokens that are worth training on. A larger corpus gets more of them, in fewer epochs.
    pub fn useful_tokens(self, corpus: &Corpus) -> f64 {
        self.stretch * freshness(corpus) * ANCHOR_TOKENS * (corpus.train.count() as f64 / 1e6).powf(0.6)
    }
}

/// The forward and the backward pass of one token.
pub fn flop_per_token(config: &Config) -> f64 {
    6.0 * Layout::flat(*config).parameters() as f64 + 7.0 * (config.layers * config.context * config.width) as f64
}

/// `base` is the shape of the model that is fine-tuned, if one is.
pub fn settings(flags: &TrainFlags, corpus: &Corpus, base: Option<Config>, budget: Budget) -> Result<(Config, Recipe)> {
    if let Some(base) = base {
        return crate::fine_tuning::settings(flags, corpus, base, budget);
    }
    let useful = budget.useful_tokens(corpus);
    // A repeated text trains a weight of the blocks on 5 tokens. Where time is short of four epochs, 10 do better.
    let is_trainable = |config: &Config| {
        let weights = Layout::flat(Config { vocab: 1, ..*config }).parameters() as f64;
        let affordable = budget.affordable_tokens(config);
        let is_repeated = affordable >= 4.0 * corpus.train.count() as f64;
        5.0 * weights <= useful.min(affordable) && (is_repeated || 10.0 * weights <= affordable)
    };
    let context = context(corpus);
    let shape = |flags: &ModelFlags, size| shape(flags, corpus.vocabulary.size(), context, size);
    let size = SIZES.into_iter().rfind(|&size| is_trainable(&shape(&ModelFlags::default(), size))).unwrap_or(SIZES[0]);
    let config = shape(&flags.model, size);
    config.validate()?;
    Ok((config, recipe(flags, &config, corpus, useful.min(budget.affordable_tokens(&config)))))
}

pub fn context(corpus: &Corpus) -> usize {
    if corpus.lines {
        let longest = [&corpus.train, &corpus.validation].map(Tokens::longest_item).into_iter().max().unwrap_or(0);
        (2 * longest).next_power_of_two().clamp(32, 256)
    } else {
        (corpus.train.count() / 256).next_power_of_two().clamp(64, 256)
    }
}

pub fn shape(flags: &ModelFlags, vocab: usize, context: usize, (layers, width): (usize, usize)) -> Config {
    let (width, activation) = (flags.width.unwrap_or(width), flags.activation.unwrap_or(Activation::Swiglu));
    // The most heads that have an even size of 32 or more.
    let heads = (1..=(width / 32).min(512)).rfind(|heads| width.is_multiple_of(2 * heads)).unwrap_or(1);
    flags.over(Config {
        vocab,
        context,
        layers,
        heads,
        kv_heads: flags.heads.unwrap_or(if heads.is_multiple_of(2) { heads / 2 } else { heads }),
        width,
        hidden: width.saturating_mul(if activation == Activation::Swiglu { 2 } else { 4 }),
        norm: NormKind::Rms,
        epsilon: 1e-5,
        positions: Positions::Rotary,
        rope_base: 1_000.0,
        qk_norm: true,
        activation,
        qkv_bias: false,
        bias: false,
        head_bias: false,
        // A head of its own helps where it is small beside a block.
        tied: vocab > width.saturating_mul(4),
    })
}

pub fn recipe(flags: &TrainFlags, config: &Config, corpus: &Corpus, tokens: f64) -> Recipe {
    // An even batch keeps two threads equally busy.
    let step_tokens = ANCHOR_STEP_TOKENS * (tokens / ANCHOR_TOKENS).sqrt();
    let batch = flags.recipe.batch.unwrap_or(2 * (step_tokens / (2 * config.context) as f64).round().max(1.0) as usize);
    let step_tokens = (batch * config.context) as f64;
    let steps = flags.recipe.steps.unwrap_or(((tokens / step_tokens) as usize).max(LEAST_STEPS));
    let epochs = steps as f64 * step_tokens / corpus.train.count() as f64;

    // Rate times decay times steps stays the same in longer runs. Text that is not repeated needs less decay.
    let calming = (ANCHOR_STEPS / steps as f64).min(1.0).sqrt();
    let optimizer = flags.recipe.optimizer.unwrap_or(Method::Muon);
    let (lr, weight_decay) = match optimizer {
        Method::Muon => (0.02 * calming, 0.25 * calming * (epochs / 4.0).clamp(0.1, 1.0).sqrt()),
        Method::Adamw => (0.003, 0.1),
    };
    let has_own_windows = flags.model.context.is_none() && config.context >= 256 && !corpus.lines;
    flags.recipe.over(Recipe {
        batch,
        steps,
        optimizer,
        lr: rounded(lr),
        warmup: (steps / 10).min(30),
        schedule: Schedule::Linear,
        momentum: 0.9,
        beta1: 0.9,
        beta2: 0.99,
        weight_decay: rounded(weight_decay),
        decay_vectors: false,
        clip: 1.0,
        dropout: dropout(epochs, corpus),
        embedding_dropout: 0.0,
        order: if corpus.lines && corpus.train.count() > LONGEST_SHUFFLED_LIST {
            Order::Random
        } else {
            Order::Shuffled
        },
        short_windows: if has_own_windows && config.positions == Positions::Rotary { 0.8 } else { 0.0 },
        scaled_init: true,
        seed: 0,
        context: None,
    })
}

/// A list is partly new to the model each time that it is reshuffled, and so bears this many times the epochs.
fn freshness(corpus: &Corpus) -> f64 {
    if corpus.lines { 2.4 } else { 1.0 }
}

pub fn dropout(epochs: f64, corpus: &Corpus) -> f64 {
    let share = (epochs / freshness(corpus) - 4.0) / 80.0;
    (share.clamp(0.0, 0.2) * 40.0).round() / 40.0
}

fn rounded(setting: f64) -> f64 {
    (setting * 1e4).round() / 1e4
}
