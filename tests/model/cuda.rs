//! Whole models on a GPU, against the CPU. `tests/cuda/shim/run` stands in for a card.

use gpt_core::{Config, Dtype, Generator, Layout, Line, Options, Random};
use gpt_kernels::cuda::Cuda;
use gpt_kernels::{Format, Training};
use gpt_tests::{REFERENCE_CONFIG, assert_close, gpu, ids, image, random_config, random_weights};
use gpt_train::engine::{Crew, Trainer, initial_weights};
use gpt_train::recipe::{Method, Recipe};

use crate::{RECIPE, random_windows, trainer};

const WITH_DROPOUT: Recipe = Recipe { dropout: 0.2, embedding_dropout: 0.1, ..RECIPE };
const SMALL: Config =
    Config { context: 24, width: 32, hidden: 40, layers: 1, heads: 2, kv_heads: 1, ..REFERENCE_CONFIG };

/// A batch takes two passes.
fn on_gpu(cuda: Cuda, config: Config, recipe: Recipe, format: Format, weights: &[f32]) -> Trainer<Cuda> {
    Trainer::new(Crew::new(vec![cuda]).unwrap(), config, recipe, format, 2, weights)
}

fn gradient<B: Training>(mut trainer: Trainer<B>, windows: &[Vec<u32>]) -> (f32, Vec<f32>) {
    trainer.find_gradient(windows);
    let found = (trainer.batch_loss() as f32, trainer.gradient());
    trainer.crew().check().unwrap();
    found
}

#[test]
#[ignore = "needs a GPU"]
fn every_gradient_is_the_cpus() {
    let random = &mut Random::new(0);
    for case in 0..12 {
        let mut config = random_config(random);
        // Rounding can put a ReLU on the other side of its kink.
        let is_smooth = config.activation != gpt_core::Activation::Relu;
        config.head_bias |= case == 0;
        let (weights, windows) = (random_weights(random, config), random_windows(random, &config, 3));
        let (expected_loss, expected) = gradient(trainer(config, WITH_DROPOUT, &weights), &windows);
        for (format, tolerance) in
            [(Format::F32, 2e-5), (Format::Bf16Dot, 1e-1)].into_iter().take(1 + usize::from(is_smooth))
        {
            let cuda = if case % 2 == 0 { gpu().with_blas_from(0) } else { gpu() };
            let (loss, found) = gradient(on_gpu(cuda, config, WITH_DROPOUT, format, &weights), &windows);
            assert_close(&[loss], &[expected_loss], tolerance / 20.0, &format!("the loss of {config:?}"));
            for tensor in Layout::flat(config).tensors() {
                let what = format!("{tensor} in {format:?} of {config:?}");
                assert_close(&found[tensor.range()], &expected[tensor.range()], tolerance, &what);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn steps_are_one_graph_each_and_follow_the_cpus() {
    for (optimizer, format, tolerance) in
        [(Method::Adamw, Format::F32, 1e-5), (Method::Muon, Format::F32, 1e-5), (Method::Muon, Format::Bf16Dot, 5e-3)]
    {
        let recipe = Recipe { optimizer, steps: 7, ..WITH_DROPOUT };
        let (weights, random) = (initial_weights(SMALL, &recipe), &mut Random::new(1));
        let batches = [(); 2].map(|()| random_windows(random, &SMALL, 3));
        let (mut cpu, mut card) =
            (trainer(SMALL, recipe, &weights), on_gpu(gpu().with_blas_from(0), SMALL, recipe, format, &weights));
        let mut started = (0, 0);
        for step in 0..recipe.steps {
            cpu.step(&batches[step % 2]);
            card.step(&batches[step % 2]);
            let before = std::mem::replace(&mut started, card.crew().lead().started());
            assert!(step < 2 || started == (before.0, before.1 + 1), "step {step} went from {before:?} to {started:?}");
        }
        let [found, expected] = [card.total_loss(&batches[0]), cpu.total_loss(&batches[0])];
        assert!(expected < (1.0 - 4.0 * tolerance) * trainer(SMALL, recipe, &weights).total_loss(&batches[0]));
        assert_close(&[found as f32], &[expected], tolerance, &format!("the loss after {optimizer:?} in {format:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn logits_are_the_cpus_in_every_type() {
    let random = &mut Random::new(2);
    // The CPU also rounds the activations that meet int8.
    for (dtype, cache, tolerance) in [
        (Dtype::F32, Dtype::F32, 1e-5),
        (Dtype::F16, Dtype::F32, 1e-5),
        (Dtype::Bf16, Dtype::F16, 2e-3),
        (Dtype::Int8, Dtype::F32, 1e-1),
    ] {
        let config = Config { layers: 2, context: 16, ..random_config(random) };
        let image = image(config, &random_weights(random, config), dtype);
        let (options, text) = (Options { cache, speakers: 2, ..Options::default() }, ids(random, 26, config.vocab));
        let generators = [Generator::new(image.model(), options), Generator::on_gpu(image.model(), options, gpu())];
        let [expected, found] = generators.map(Result::unwrap).map(|mut generator| {
            text[..11].iter().for_each(|&id| generator.session().push(id).unwrap());
            let mut logits = generator.session().logits().to_vec();
            generator.fork(0, 1).unwrap();
            for &id in &text[11..] {
                generator.speaker(1).unwrap().push(id).unwrap();
                logits.extend_from_slice(generator.speaker(1).unwrap().logits());
            }
            assert_eq!(generator.fault(), None);
            logits
        });
        assert_close(&found, &expected, tolerance, &format!("{dtype:?} of {config:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_crowd_says_what_it_says_on_the_cpu() {
    let image = image(SMALL, &random_weights(&mut Random::new(3), SMALL), Dtype::F16);
    let options = Options { speakers: 10, ..Options::default() };
    let generators = [Generator::new(image.model(), options), Generator::on_gpu(image.model(), options, gpu())];
    let [expected, found] = generators.map(Result::unwrap).map(|mut crowd| {
        for index in 0..10 {
            crowd.speaker(index).unwrap().feed(&"AB".repeat(index)).unwrap().speak(Line::up_to(4 + index));
        }
        while crowd.step(10) > 0 {}
        Vec::from_iter((0..10).map(|index| crowd.speaker(index).unwrap().read().collect::<String>()))
    });
    assert_eq!((found[9].len(), &found), (13, &expected));
}
