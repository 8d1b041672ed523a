//! What a run starts from: `--tokenizer`, and the model of `--init`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpt_core::{Config, Kind, Layout, ModelFiles, Part, Vocabulary, WeightSource};

use crate::corpus::{Corpus, Text};
use crate::engine::initial_weights;
use crate::flags::{TokenizerChoice, TrainFlags};
use crate::plan::Plan;

/// The model that is fine-tuned.
struct Base {
    name: PathBuf,
    files: ModelFiles,
    config: Config,
    is_of_a_list: bool,
}

/// What is taken from other models.
#[derive(Default)]
pub struct Origin {
    base: Option<Base>,
    vocabulary: Option<Vocabulary>,
    /// The files that it came from, which no output may replace.
    pub paths: Vec<PathBuf>,
}

impl Origin {
    pub fn open(flags: &TrainFlags) -> Result<Self> {
        if let Some(name) = &flags.init {
            let files = ModelFiles::open(name).with_context(|| cannot_load(name))?;
            let description = files.parse().with_context(|| cannot_load(name))?.description().clone();
            let is_its_own = match &flags.tokenizer {
                Some(TokenizerChoice::Char) => matches!(description.tokenizer, Vocabulary::Char { .. }),
                Some(TokenizerChoice::Of(other)) => other == name,
                choice => choice.is_none(),
            };
            ensure!(is_its_own, "a model that is fine-tuned keeps its tokenizer: leave out --tokenizer");
            let (paths, base) = (
                files.paths(),
                Base {
                    name: name.clone(),
                    files,
                    config: description.config,
                    is_of_a_list: description.items.is_some(),
                },
            );
            return Ok(Self { base: Some(base), vocabulary: Some(description.tokenizer), paths });
        }
        let TokenizerChoice::Of(name) = flags.tokenizer() else { return Ok(Self::default()) };
        let loaded =
            Vocabulary::load(&name).with_context(|| format!("cannot take the tokenizer of {}", name.display()));
        let (mut vocabulary, paths) = loaded?;
        // The new model will not have seen that token before a text, nor any conversation unless the text spells one.
        if let Vocabulary::Bpe(bpe) = &mut vocabulary {
            bpe.start = None;
            bpe.chat_template.take_if(|_| !flags.data.special_tokens);
        }
        Ok(Self { base: None, vocabulary: Some(vocabulary), paths })
    }

    /// The shape of the model that is fine-tuned.
    pub fn base(&self) -> Option<Config> {
        self.base.as_ref().map(|base| base.config)
    }

    /// Whether the model that is fine-tuned was trained with `--lines`.
    pub fn is_of_a_list(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.is_of_a_list)
    }

    pub fn tokenize(&mut self, text: Text, flags: &TrainFlags) -> Result<Corpus> {
        let vocabulary = match (self.vocabulary.take(), flags.tokenizer()) {
            (None, TokenizerChoice::Bpe(size)) => Some(text.learn_bpe(size)?),
            (given, _) => given,
        };
        Corpus::new(text, vocabulary, flags.data.specials())
    }

    /// The weights of the first step. A character that the base lacks starts as the mean of those that it has.
    pub fn weights(self, plan: &Plan, corpus: &Corpus) -> Result<Vec<f32>> {
        let Some(Base { name, files, config, .. }) = &self.base else {
            return Ok(initial_weights(plan.config, &plan.recipe));
        };
        let file = files.parse().with_context(|| cannot_load(name))?;
        let (Vocabulary::Char { alphabet: old }, Vocabulary::Char { alphabet: new }) =
            (&file.description().tokenizer, &corpus.vocabulary)
        else {
            return file.weights().with_context(|| cannot_load(name));
        };

        let layout = Layout::flat(plan.config);
        let mut weights = vec![0.0; layout.buffer_len()];
        for (from, to) in Layout::flat(*config).tensors().zip(layout.tensors()) {
            let mut values = vec![0.0; from.parameters()];
            (&file).read(from, 0, &mut values).with_context(|| cannot_load(name))?;
            if matches!(from.part, Part::Tokens | Part::Head) {
                let rows = Vec::from_iter(values.chunks(if from.kind == Kind::Bias { 1 } else { from.columns }));
                let mean = |column| rows.iter().map(|row| row[column]).sum::<f32>() / rows.len() as f32;
                let mean = Vec::from_iter((0..rows[0].len()).map(mean));
                values = new
                    .iter()
                    .flat_map(|character| old.binary_search(character).map_or(&mean[..], |id| rows[id]))
                    .copied()
                    .collect();
            }
            weights[to.range()].copy_from_slice(&values);
        }
        Ok(weights)
    }
}

fn cannot_load(name: &Path) -> String {
    format!("cannot load {}", name.display())
}
