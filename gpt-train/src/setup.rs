//! What stays the same throughout a run.

use std::path::PathBuf;

use anyhow::Result;
use gpt_core::{Description, Dtype, Generator, Image, ItemFilter, Options, Sampling};
use gpt_kernels::Format;

use crate::corpus::{Baselines, Corpus, Tokens};
use crate::defaults;
use crate::events::Planned;
use crate::flags::{TokenizerChoice, TrainFlags};
use crate::plan::{Plan, most_train_scored};
use crate::store::Checkpoint;
use crate::windows::{Scored, predicted};

/// A model with more parameters is sampled in int8, which takes a quarter of the memory and of the time.
const MOST_SAMPLED_IN_F32: usize = 20_000_000;

pub struct Setup<'a> {
    pub flags: &'a TrainFlags,
    pub corpus: &'a Corpus,
    pub plan: Plan,
    pub planned: Planned,
    pub prompts: Vec<String>,
    pub validation: Vec<Vec<u32>>,
    pub train_part: Vec<Vec<u32>>,
    /// The `--tokenizer` and the `--init` with which the run began.
    pub origin: (TokenizerChoice, Option<PathBuf>),
}

impl<'a> Setup<'a> {
    pub fn new(
        flags: &'a TrainFlags,
        corpus: &'a Corpus,
        plan: Plan,
        prompts: Vec<String>,
        saved: Option<&Checkpoint>,
    ) -> Self {
        let windows = |tokens: &Tokens, most| -> Vec<Vec<u32>> {
            let windows = Scored { tokens, lines: corpus.lines, context: plan.context() }.at_most(most);
            windows.into_iter().map(|window| tokens.ids(window)).collect()
        };
        let validation = windows(&corpus.validation, plan.most_scored);
        let train_part = windows(&corpus.train, most_train_scored(plan.most_scored));
        let planned = Planned {
            parameters: plan.parameters,
            vocab: plan.config.vocab,
            train_tokens: corpus.train.count(),
            val_tokens: corpus.validation.count(),
            scored_tokens: predicted(&validation),
            scored_bytes: corpus.predicted_bytes(&validation),
            unit: corpus.unit(),
            steps: plan.recipe.steps,
            first_step: saved.map_or(0, |saved| saved.step),
            baselines: Baselines::measure(corpus, &validation),
            precision: match plan.format {
                Format::Bf16Dot => "bf16",
                Format::I16Dot => "int16",
                _ => "f32",
            },
            config: plan.config,
            recipe: plan.recipe,
        };
        let origin = saved
            .map_or((flags.tokenizer(), flags.init.clone()), |saved| (saved.tokenizer.clone(), saved.init.clone()));
        Self { flags, corpus, plan, planned, prompts, validation, train_part, origin }
    }

    /// What the run's model files hold beside their weights, with no training record yet.
    pub fn description(&self) -> Description {
        let items = self.corpus.lines.then(|| {
            let mut filter = ItemFilter(vec![0; ItemFilter::<Vec<u8>>::len_for(self.corpus.item_count)]);
            self.corpus.items().for_each(|item| filter.insert(item));
            filter
        });
        let tokenizer = self.corpus.vocabulary.clone();
        Description { config: self.plan.config, tokenizer, items, training: serde_json::Value::Null }
    }

    /// The type in which the model is sampled.
    pub fn sample_dtype(&self) -> Dtype {
        if self.plan.parameters > MOST_SAMPLED_IN_F32 { Dtype::Int8 } else { Dtype::F32 }
    }

    /// The prompt and up to `len` characters more. For a list it is whole items that each start with the prompt, a line
    /// each and about a quarter as long together. It comes from gpt-core's generator, which cannot disturb the run.
    pub fn sample(&self, image: &Image, prompt: &str, len: usize) -> Result<String> {
        let (model, sampling) = (image.model(), Sampling { seed: self.plan.recipe.seed, ..Sampling::default() });
        let options = Options { sampling, isa: self.plan.machine.isa, prefill_batch: 32, ..Options::default() };
        let mut generator = Generator::new(model, options)?;
        if !self.corpus.lines {
            return Ok(prompt.chars().chain(generator.stream(prompt, len)?.take(len)).collect());
        }
        let (mut items, mut drawn, closed) = (Vec::new(), 0, model.tokenizer().split_open_space(prompt).0);
        while drawn < len / 4 {
            let rest: String = model.tokenizer().decode(generator.item(prompt)?.take(len)).take(len).collect();
            drawn += rest.chars().count() + 1;
            items.push(format!("{closed}{rest}"));
        }
        Ok(items.join("\n"))
    }

    /// The command that takes as many steps again, with the dropout that so many epochs need.
    pub fn command_to_train_further(&self) -> String {
        let (recipe, mut dropped) = (self.plan.recipe, vec!["--resume", "--steps", "--time"]);
        let mut added = format!("--resume --steps {}", 2 * recipe.steps.max(50));
        let dropout = defaults::dropout(2.0 * self.plan.epochs(self.corpus), self.corpus);
        if dropout > recipe.dropout {
            dropped.push("--dropout");
            added += &format!(" --dropout {dropout}");
        }
        self.flags.command_line(&dropped, &Vec::from_iter(added.split(' ')))
    }
}
