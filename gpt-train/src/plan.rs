//! Everything about a run that is settled before its first step.

use anyhow::{Result, ensure};
use gpt_core::{Config, Keep, Layout};
use gpt_kernels::Format;

use crate::corpus::Corpus;
use crate::defaults::{self, Budget};
use crate::engine::Trainer;
use crate::flags::TrainFlags;
use crate::machine::{Device, Machine, on_device};
use crate::memory;
use crate::recipe::Recipe;
use crate::snapshot::Snapshot;

/// A longer validation split is measured on an evenly spaced part.
pub const MOST_SCORED_TOKENS: usize = 256 * 1024;
/// That part is smaller for a large model in a short run, but never below this, or what so many FLOP buy.
const LEAST_SCORED: (usize, f64) = (4 * 1024, 2e12);
/// The training loss that an evaluation reports is measured on no more tokens than this.
const TRAIN_LOSS_TOKENS: usize = 16 * 1024;
/// What any run may spend on evaluations, in trained tokens.
const FREE_TOKENS: f64 = 60_000.0;

/// A run that has been found possible.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Plan {
    pub config: Config,
    pub recipe: Recipe,
    pub parameters: usize,
    pub eval_every: usize,
    /// The most validation tokens that an evaluation predicts.
    pub most_scored: usize,
    pub machine: Machine,
    pub format: Format,
    pub micro_batch: usize,
}

impl Plan {
    /// The plan of `flags`, with what they leave open chosen from the corpus and the `base` of fine-tuning.
    pub fn usual(flags: &TrainFlags, machine: &Machine, corpus: &Corpus, base: Option<Config>) -> Result<Self> {
        Self::new(flags, machine, corpus, defaults::settings(flags, corpus, base, Budget::get_default(machine))?)
    }

    /// Settles how `machine` runs a valid `config` and its `recipe`, and refuses what cannot work.
    pub fn new(
        flags: &TrainFlags,
        machine: &Machine,
        corpus: &Corpus,
        (config, recipe): (Config, Recipe),
    ) -> Result<Self> {
        let (train_tokens, val_tokens) = (corpus.train.count(), corpus.validation.count());
        let context = recipe.context(&config);
        ensure!(
            train_tokens > context && val_tokens >= 2,
            "the corpus is too short: it gives {train_tokens} {}s to train on and {val_tokens} to validate on, \
             but needs {} (the context and one more) and 2. Bring more text, or {}",
            corpus.unit(),
            context + 1,
            if train_tokens > context { "raise --val-fraction" } else { "lower --context" }
        );

        let parameters = Layout::flat(config).parameters();
        let (format, replicas) = (machine.format(flags.precision)?, machine.replicas(parameters, recipe.batch));
        let share = recipe.batch.div_ceil(replicas * machine.ranks.count);
        let needs = |micro_batch: usize| {
            on_device!(machine, |B| Trainer::<B>::memory_needed(
                config,
                recipe,
                format,
                replicas,
                micro_batch.min(share)
            ))
        };
        let micro_batch = flags.micro_batch.unwrap_or_else(|| machine.micro_batch(context, replicas, needs)).min(share);
        let needed = needs(micro_batch);
        let trained = recipe.steps as f64 * (recipe.batch * context) as f64;
        let affordable = 3.0 * LEAST_SCORED.1 / defaults::flop_per_token(&Config { context, ..config });
        let most_scored = (affordable.max(trained / 20.0) as usize).clamp(LEAST_SCORED.0, MOST_SCORED_TOKENS);
        // From 4 to 20 evaluations: as many as take about 3% of the run and a moment more.
        let free = FREE_TOKENS * most_scored as f64 / MOST_SCORED_TOKENS as f64;
        let cost = cost_of_an_evaluation(corpus, most_scored, machine, parameters);
        let evaluations = (((0.03 * trained + free) / cost) as usize).clamp(4, 20);
        let plan = Self {
            config,
            recipe,
            parameters,
            eval_every: flags.eval_every.unwrap_or(recipe.steps.div_ceil(evaluations).max(1)),
            most_scored,
            machine: machine.clone(),
            format,
            micro_batch,
        };
        plan.check_memory(needed, replicas, corpus)?;
        machine.gpu.iter().try_for_each(|gpu| gpu.validate_blas(&config, micro_batch * context, format))?;
        Ok(plan)
    }

    /// The tokens that a whole window predicts.
    pub fn context(&self) -> usize {
        self.recipe.context(&self.config)
    }

    /// The tokens that one step trains on.
    pub fn step_tokens(&self) -> usize {
        self.recipe.batch * self.context()
    }

    /// The tokens that the whole run trains on.
    pub fn tokens(&self) -> f64 {
        self.recipe.steps as f64 * self.step_tokens() as f64
    }

    /// How often the run passes over the training split.
    pub fn epochs(&self, corpus: &Corpus) -> f64 {
        self.tokens() / corpus.train.count() as f64
    }

    /// What all evaluations cost, in trained tokens.
    pub fn evaluation_cost(&self, corpus: &Corpus) -> f64 {
        (1 + self.recipe.steps.div_ceil(self.eval_every)) as f64
            * cost_of_an_evaluation(corpus, self.most_scored, &self.machine, self.parameters)
    }

    /// A trainer that starts from `weights`.
    pub fn trainer<B: Device>(&self, weights: &[f32]) -> Result<Trainer<B>> {
        let crew = B::crew(&self.machine, self.parameters, self.recipe.batch)?;
        let mut trainer = Trainer::new(crew, self.config, self.recipe, self.format, self.micro_batch, weights);
        trainer.crew().check().map(|()| trainer)
    }

    /// `needed` is the trainer's.
    fn check_memory(&self, needed: u64, replicas: usize, corpus: &Corpus) -> Result<()> {
        let Self { config, recipe, micro_batch, .. } = *self;
        let bytes = |numbers: usize| size_of::<f32>() as u64 * numbers as u64;
        let held = (corpus.train.text().len() + corpus.validation.text().len()) as u64;
        let activations =
            replicas as u64 * bytes(config.activations_len(micro_batch * self.context(), Keep::EveryBlock));
        let uses = [
            (
                7 * bytes(self.parameters),
                if recipe.context.is_some() { "--threads, or choose a smaller --init" } else { "--width or --layers" },
            ),
            (activations, if micro_batch > 1 { "--micro-batch" } else { "--context" }),
            (2 * bytes(self.step_tokens()), "--batch"),
        ];
        let (_, flag) = uses.into_iter().max().unwrap_or_default();
        let (remedy, rows) = (format!("lower {flag}"), micro_batch * self.context());
        let on_host = match &self.machine.gpu {
            Some(gpu) => gpu
                .validate_capacity(&config, rows, needed, &remedy)
                .map(|()| Snapshot::MAX_NUMBERS_PER_PARAMETER * bytes(self.parameters))?,
            None => needed,
        };
        // The weights that it starts from, and later the model that is sampled, are one more copy.
        memory::check(held, on_host + bytes(self.parameters), &remedy)
    }
}

/// The most training tokens that an evaluation predicts, beside so many of the validation split.
pub fn most_train_scored(most_scored: usize) -> usize {
    TRAIN_LOSS_TOKENS.min(most_scored / 4)
}

/// In trained tokens. A token takes a third as long to score as to train on.
fn cost_of_an_evaluation(corpus: &Corpus, most_scored: usize, machine: &Machine, parameters: usize) -> f64 {
    let scored = corpus.validation.count().min(most_scored) + corpus.train.count().min(most_train_scored(most_scored));
    // A GPU also waits for its state to be read back, and for a save that outlasts the steps to the next evaluation.
    // This is an estimate for a fast card.
    let waited = if machine.gpu.is_some() { (parameters / 10).min(3_000_000) } else { 0 };
    scored as f64 / 3.0 + waited as f64
}
