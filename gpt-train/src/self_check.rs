//! The check that a GPU passes before its first run: a few training steps of tiny models, against the CPU's.

use anyhow::Result;
use gpt_core::{Activation, Config, Layout, NormKind, Positions, Random};
use gpt_kernels::cuda::{Card, Cuda, Verdict};
use gpt_kernels::{Cpu, Format, Isa, Training};

use crate::defaults;
use crate::engine::{Crew, Trainer, initial_weights};
use crate::flags::ModelFlags;
use crate::recipe::{Method, Order, Recipe, Schedule};

const VOCAB: usize = 65;
/// The relative L2 error allowed in the first loss, in each tensor's gradient, and in the loss's decrease.
const F32_TOLERANCE: f64 = 1e-3;
const BF16_TOLERANCE: f64 = 5e-2;

/// Its last step is replayed as a graph.
const RECIPE: Recipe = Recipe {
    batch: 2,
    steps: 3,
    optimizer: Method::Muon,
    lr: 0.005,
    warmup: 0,
    schedule: Schedule::Constant,
    momentum: 0.9,
    beta1: 0.9,
    beta2: 0.99,
    weight_decay: 0.0,
    decay_vectors: false,
    clip: 1.0,
    dropout: 0.0,
    embedding_dropout: 0.0,
    order: Order::Random,
    short_windows: 0.0,
    scaled_init: false,
    seed: 0,
    context: None,
};

struct TestCase {
    config: Config,
    recipe: Recipe,
}

struct TrainingResult {
    loss: f32,
    gradient: Vec<f32>,
    /// From the first step to the last.
    loss_decrease: f32,
}

/// Fails unless `card` computes in `format` what the CPU computes in f32.
pub fn verify_training(card: &Card, format: Format) -> Result<()> {
    // A device that seems to have one multiprocessor takes the large tiles even for a tiny model.
    let mut small_card = card.clone();
    small_card.processors = 1;
    card.run_self_check(&format!("training in {format:?}"), || {
        let cases = [
            (TestCase::with_default_block(), card),
            (TestCase::with_gpt2_block(), &small_card),
            (TestCase::with_large_vocabulary(), card),
        ];
        for (case, card) in cases {
            let verdict = case.compare_devices(Cuda::new(card)?, format)?;
            if verdict != Verdict::Passed {
                return Ok(verdict);
            }
        }
        Ok(Verdict::Passed)
    })
}

/// Fails if cuBLASLt is installed and computes other results on `card` than the CPU does. It loads that library.
pub fn verify_blas(card: &Card) -> Result<()> {
    let Some(version) = card.get_blas_version() else { return Ok(()) };
    card.run_self_check(&format!("training with cuBLASLt {version}"), || {
        TestCase::with_large_vocabulary().compare_devices(Cuda::new(card)?.with_blas_from(0), Format::Bf16Dot)
    })
}

impl TestCase {
    /// The default run reuses the modules that are compiled for this block.
    fn with_default_block() -> Self {
        Self { config: defaults::shape(&ModelFlags::default(), VOCAB, 32, (1, 128)), recipe: RECIPE }
    }

    /// Heads of 64 over 128 tokens take other attention kernels.
    fn with_gpt2_block() -> Self {
        let config = Config {
            context: 128,
            width: 64,
            heads: 1,
            kv_heads: 1,
            hidden: 64,
            norm: NormKind::Layer,
            positions: Positions::Learned,
            activation: Activation::Gelu,
            qk_norm: false,
            bias: true,
            ..Self::with_default_block().config
        };
        Self { config, recipe: Recipe { dropout: 0.1, ..RECIPE } }
    }

    /// As in GPT-2, the vocabulary is odd and tied, a block computes each row's loss, and a norm's thread has three packs.
    fn with_large_vocabulary() -> Self {
        let config = Config {
            vocab: 2_051,
            context: 8,
            width: 96,
            heads: 3,
            kv_heads: 3,
            tied: true,
            ..Self::with_gpt2_block().config
        };
        Self { config, recipe: Recipe { optimizer: Method::Adamw, lr: 0.001, ..RECIPE } }
    }

    fn compare_devices(&self, cuda: Cuda, format: Format) -> Result<Verdict> {
        let expected = self.run_steps(Cpu::new(Isa::detect(), 1), Format::F32)?;
        let actual = self.run_steps(cuda, format)?;
        let tolerance = if format == Format::F32 { F32_TOLERANCE } else { BF16_TOLERANCE };
        let mut verdicts = vec![Verdict::compare("the loss", &[actual.loss], &[expected.loss], tolerance)];
        verdicts.extend(Layout::flat(self.config).tensors().map(|tensor| {
            let name = format!("the gradient of {tensor}");
            Verdict::compare(&name, &actual.gradient[tensor.range()], &expected.gradient[tensor.range()], tolerance)
        }));
        verdicts.push(Verdict::compare(
            "the loss's decrease",
            &[actual.loss_decrease],
            &[expected.loss_decrease],
            tolerance,
        ));
        Ok(verdicts.into_iter().find(|verdict| *verdict != Verdict::Passed).unwrap_or(Verdict::Passed))
    }

    fn run_steps(&self, backend: impl Training, format: Format) -> Result<TrainingResult> {
        let Self { config, recipe } = *self;
        let mut random = Random::new(0);
        let sample_window = |_| Vec::from_iter((0..=config.context).map(|_| random.below(VOCAB) as u32));
        let windows = Vec::from_iter((0..recipe.batch).map(sample_window));
        let weights = initial_weights(config, &recipe);
        let mut trainer = Trainer::new(Crew::new(vec![backend])?, config, recipe, format, recipe.batch, &weights);
        trainer.step(&windows);
        let loss = trainer.batch_loss() as f32;
        let gradient = trainer.gradient();
        (1..recipe.steps).for_each(|_| trainer.step(&windows));
        let loss_decrease = loss - trainer.batch_loss() as f32;
        trainer.crew().check().map(|()| TrainingResult { loss, gradient, loss_decrease })
    }
}
