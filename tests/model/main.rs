//! Whole models: against PyTorch, and by the properties that any language model has.

mod cuda;
mod files;
mod generation;
mod goldens;
mod hugging_face;
mod nvrtc;
mod opaque;
mod tokenizers;
mod training;

use std::path::Path;

use gpt_core::{Config, Layout};
use gpt_kernels::{Cpu, Format, Isa};
use gpt_train::engine::{Crew, Trainer};
use gpt_train::recipe::{Method, Order, Recipe, Schedule};

const RECIPE: Recipe = Recipe {
    batch: 3,
    steps: 4,
    optimizer: Method::Muon,
    lr: 0.02,
    warmup: 2,
    schedule: Schedule::Cosine,
    momentum: 0.95,
    beta1: 0.9,
    beta2: 0.99,
    weight_decay: 0.3,
    decay_vectors: false,
    clip: 0.5,
    dropout: 0.0,
    embedding_dropout: 0.0,
    order: Order::Shuffled,
    short_windows: 0.0,
    scaled_init: true,
    seed: 0,
    context: None,
};

fn read(path: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// A trainer in f32, on one thread of the best level.
fn trainer(config: Config, recipe: Recipe, weights: &[f32]) -> Trainer<Cpu<'static>> {
    let crew = Crew::on_cpu(Isa::detect(), 1, Layout::flat(config).parameters(), recipe.batch).unwrap();
    Trainer::new(crew, config, recipe, Format::F32, recipe.batch, weights)
}

fn random_windows(random: &mut gpt_core::Random, config: &Config, batch: usize) -> Vec<Vec<u32>> {
    (0..batch).map(|_| gpt_tests::ids(random, config.context + 1, config.vocab)).collect()
}
