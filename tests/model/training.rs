use gpt_core::{Activation, Config, Layout, Random};
use gpt_kernels::{Cpu, Format, Isa};
use gpt_tests::{REFERENCE_CONFIG, assert_close, normal, random_config, random_weights};
use gpt_train::engine::{Crew, Trainer, initial_weights};
use gpt_train::recipe::{Method, Recipe, Schedule};

use crate::{RECIPE, random_windows, trainer};

const WITH_DROPOUT: Recipe = Recipe { dropout: 0.2, embedding_dropout: 0.1, ..RECIPE };

#[test]
fn an_untrained_model_is_near_the_uniform_loss() {
    let random = &mut Random::new(0);
    for config in (0..8).map(|_| random_config(random)).chain([REFERENCE_CONFIG]).collect::<Vec<_>>() {
        let windows = random_windows(random, &config, 2_000 / config.context);
        let total = trainer(config, RECIPE, &initial_weights(config, &RECIPE)).total_loss(&windows);
        let excess = total / (windows.len() * config.context) as f64 - (config.vocab as f64).ln();
        assert!((-0.02..0.3).contains(&excess), "{config:?}: {excess}");
    }
}

#[test]
fn one_batch_can_be_learned_by_heart() {
    let config = Config { context: 24, width: 32, hidden: 64, layers: 2, heads: 2, kv_heads: 2, ..REFERENCE_CONFIG };
    let mut windows = random_windows(&mut Random::new(0), &config, 3);
    (0..).zip(&mut windows).for_each(|(first, window)| window[0] = first);
    for (optimizer, format) in
        [(Method::Adamw, Format::F32), (Method::Muon, Format::I16Dot), (Method::Muon, Format::Bf16Dot)]
    {
        let recipe = Recipe { optimizer, steps: 200, warmup: 10, weight_decay: 0.0, ..RECIPE };
        let crew = Crew::new(vec![Cpu::new(Isa::detect(), 1)]).unwrap();
        let mut trainer = Trainer::new(crew, config, recipe, format, 3, &initial_weights(config, &recipe));
        (0..recipe.steps).for_each(|_| trainer.step(&windows));
        assert!(trainer.batch_loss() < 0.01, "{optimizer:?} in {format:?}: {}", trainer.batch_loss());
    }
}

/// PyTorch draws other masks, so with dropout on, the gradient is checked against the loss's own slope.
#[test]
fn the_backward_pass_uses_the_masks_of_the_forward_pass() {
    const STEP: f32 = 1e-3;
    let random = &mut Random::new(1);
    for _ in 0..12 {
        let config = Config { activation: Activation::Gelu, layers: 2, ..random_config(random) };
        let (weights, windows) = (random_weights(random, config), random_windows(random, &config, 3));
        let direction = normal(random, weights.len());
        let moved = |recipe, by: f32| {
            let weights: Vec<f32> = weights.iter().zip(&direction).map(|(weight, v)| weight + by * v).collect();
            let mut trainer = trainer(config, recipe, &weights);
            trainer.find_gradient(&windows);
            (trainer.batch_loss(), trainer.gradient())
        };
        let (loss, gradient) = moved(WITH_DROPOUT, 0.0);
        assert_ne!(loss, moved(RECIPE, 0.0).0);
        let found: f32 = gradient.iter().zip(&direction).map(|(g, v)| g * v).sum();
        let expected = (moved(WITH_DROPOUT, STEP).0 - moved(WITH_DROPOUT, -STEP).0) as f32 / (2.0 * STEP);
        let norm = gradient.iter().map(|g| g * g).sum::<f32>().sqrt();
        assert!((found - expected).abs() < 0.005 * norm, "{config:?}: {found}, not {expected}");
    }
}

#[test]
fn replicas_passes_and_threads_give_the_same_gradient() {
    let (config, random) = (Config { context: 100, layers: 1, ..REFERENCE_CONFIG }, &mut Random::new(2));
    let (weights, windows) = (random_weights(random, config), random_windows(random, &config, 5));
    let gradient = |replicas, threads, micro_batch| {
        let crew = Crew::new((0..replicas).map(|_| Cpu::new(Isa::detect(), threads)).collect()).unwrap();
        let mut trainer =
            Trainer::new(crew, config, Recipe { batch: 5, ..WITH_DROPOUT }, Format::F32, micro_batch, &weights);
        trainer.find_gradient(&windows);
        trainer.gradient()
    };
    let whole = gradient(1, 1, 5);
    assert_eq!(gradient(1, 3, 5), whole);
    for (replicas, micro_batch) in [(1, 2), (2, 1), (3, 5), (7, 1)] {
        assert_close(&gradient(replicas, 1, micro_batch), &whole, 1e-4, &format!("{replicas} replicas"));
    }
}

#[test]
fn a_large_vocabulary_goes_through_the_head_in_parts() {
    let config = Config { vocab: 1 << 20, context: 10, width: 2, heads: 1, kv_heads: 1, layers: 0, ..REFERENCE_CONFIG };
    let random = &mut Random::new(3);
    let (weights, windows) = (random_weights(random, config), random_windows(random, &config, 2));
    // Sixteen rows of logits fit, so two windows at once take two parts, and one at a time takes one.
    let [(loss, gradient), (expected_loss, expected)] = [2, 1].map(|micro_batch| {
        let crew = Crew::new(vec![Cpu::new(Isa::detect(), 1)]).unwrap();
        let mut trainer = Trainer::new(crew, config, Recipe { batch: 2, ..RECIPE }, Format::F32, micro_batch, &weights);
        trainer.find_gradient(&windows);
        (trainer.batch_loss(), trainer.gradient())
    });
    assert_eq!(loss, expected_loss);
    assert_close(&gradient, &expected, 1e-5, "the gradient");
}

#[test]
fn schedules() {
    let factors = |schedule| {
        [0, 9, 10, 20, 55, 60, 99]
            .map(|step| Recipe { schedule, steps: 100, warmup: 10, ..RECIPE }.rate_factor(step) as f32)
    };
    assert_close(&factors(Schedule::Constant), &[0.1, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], 1e-6, "constant");
    assert_close(&factors(Schedule::Linear), &[0.1, 1.0, 1.0, 8.0 / 9.0, 0.5, 4.0 / 9.0, 1.0 / 90.0], 1e-6, "linear");
    assert_close(&factors(Schedule::Cosine), &[0.1, 1.0, 1.0, 0.972_862, 0.55, 0.471_858, 0.100_274], 1e-6, "cosine");
}

#[test]
fn parameter_counts_are_those_of_the_published_models() {
    use gpt_core::{NormKind, Positions};
    let tiny = Config {
        context: 128,
        hidden: 512,
        norm: NormKind::Layer,
        positions: Positions::Learned,
        qk_norm: false,
        activation: Activation::Gelu,
        ..REFERENCE_CONFIG
    };
    let gpt2 = Config {
        vocab: 50_257,
        context: 1024,
        layers: 12,
        heads: 12,
        kv_heads: 12,
        width: 768,
        hidden: 3072,
        qkv_bias: true,
        bias: true,
        ..tiny
    };
    assert_eq!(
        [REFERENCE_CONFIG, tiny, gpt2].map(|config| Layout::flat(config).parameters()),
        [812_544, 813_440, 124_439_808]
    );
}
