//! Against what `goldens/generate.py` had PyTorch compute.

use gpt_core::{Config, Generator, Isa, Layout, ModelFile, Options};
use gpt_kernels::{Cpu, Format};
use gpt_tests::assert_close;
use gpt_train::engine::{Crew, Trainer};
use gpt_train::recipe::{Method, Recipe};
use safetensors::SafeTensors;

use crate::{RECIPE, read};

const CASES: [&str; 7] = ["default", "tiny", "baby", "gpt2", "grouped", "no-mlp", "bigram"];

struct Golden {
    name: &'static str,
    model: Vec<u8>,
    expected: Vec<u8>,
    config: Config,
    isa: Isa,
}

impl Golden {
    /// Each case on each level.
    fn all() -> impl Iterator<Item = Self> {
        CASES.into_iter().flat_map(|name| {
            Isa::available().map(move |isa| {
                let [model, expected] =
                    ["", ".expected"].map(|kind| read(&format!("goldens/{name}{kind}.safetensors")));
                Self { config: ModelFile::parse(&model).unwrap().description().config, name, model, expected, isa }
            })
        })
    }

    fn tensor(&self, name: &str) -> Vec<f32> {
        let tensor = SafeTensors::deserialize(&self.expected).unwrap().tensor(name).unwrap();
        tensor.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
    }

    fn batches(&self) -> Vec<Vec<Vec<u32>>> {
        let ids: Vec<u32> = self.tensor("batches").into_iter().map(|id| id as u32).collect();
        let windows: Vec<_> = ids.chunks(self.config.context + 1).map(<[u32]>::to_vec).collect();
        windows.chunks(RECIPE.batch).map(<[_]>::to_vec).collect()
    }

    /// Two replicas, one of which takes two passes.
    fn trainer(&self, optimizer: Method, format: Format) -> Trainer<Cpu<'static>> {
        let crew = Crew::new(vec![Cpu::new(self.isa, 1), Cpu::new(self.isa, 1)]).unwrap();
        let weights = ModelFile::parse(&self.model).unwrap().weights().unwrap();
        Trainer::new(crew, self.config, Recipe { optimizer, ..RECIPE }, format, 1, &weights)
    }

    fn what(&self, tensor: impl std::fmt::Display) -> String {
        format!("{} on {}: {tensor}", self.name, self.isa)
    }
}

#[test]
fn logits() {
    for golden in Golden::all() {
        let image = ModelFile::parse(&golden.model).unwrap().image().unwrap();
        let mut generator = Generator::new(image.model(), Options { isa: golden.isa, ..Options::default() }).unwrap();
        let (session, mut logits) = (generator.session(), Vec::new());
        for window in &golden.batches()[0] {
            session.clear();
            for &id in &window[..golden.config.context] {
                session.push(id).unwrap();
                logits.extend_from_slice(session.logits());
            }
        }
        assert_close(&logits, &golden.tensor("logits"), 1e-5, &golden.what("logits"));
    }
}

#[test]
fn loss_and_every_gradient() {
    for golden in Golden::all() {
        for (format, tolerance) in [(Format::F32, 2e-5), (Format::I16Dot, 2e-3), (Format::Bf16Dot, 1e-1)] {
            // Rounding can put a ReLU on the other side of its kink.
            if format != Format::F32 && golden.name == "baby" {
                continue;
            }
            let mut trainer = golden.trainer(Method::Adamw, format);
            trainer.find_gradient(&golden.batches()[0]);
            assert_close(
                &[trainer.batch_loss() as f32],
                &golden.tensor("loss"),
                tolerance / 20.0,
                &golden.what("loss"),
            );
            let gradient = trainer.gradient();
            for tensor in Layout::flat(golden.config).tensors() {
                let (expected, what) =
                    (golden.tensor(&format!("gradient.{tensor}")), format!("{tensor} in {format:?}"));
                assert_close(&gradient[tensor.range()], &expected, tolerance, &golden.what(what));
            }
        }
    }
}

#[test]
fn four_steps_of_each_optimizer() {
    for golden in Golden::all() {
        for (optimizer, name) in [(Method::Adamw, "adamw"), (Method::Muon, "muon")] {
            let mut trainer = golden.trainer(optimizer, Format::F32);
            let before = trainer.weights();
            golden.batches().iter().for_each(|windows| trainer.step(windows));
            let after = trainer.weights();
            for tensor in Layout::flat(golden.config).tensors() {
                // The keys' bias has no effect, so its gradient is rounding noise, which AdamW blows up.
                let gradient = golden.tensor(&format!("gradient.{tensor}"));
                let changes = |after: &[f32]| -> Vec<f32> {
                    let changes = after.iter().zip(&before[tensor.range()]).map(|(after, before)| after - before);
                    changes
                        .zip(&gradient)
                        .filter(|(_, g)| **g == 0.0 || g.abs() > 1e-8)
                        .map(|(change, _)| change)
                        .collect()
                };
                let (found, expected) =
                    (changes(&after[tensor.range()]), changes(&golden.tensor(&format!("{name}.{tensor}"))));
                assert_close(&found, &expected, 1e-3, &golden.what(format!("{name}'s change of {tensor}")));
            }
        }
    }
}
