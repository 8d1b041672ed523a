//! The check that a GPU passes before it first generates: the logits of a tiny model, against the CPU's.

use anyhow::Result;
use gpt_core::kernels::cuda::{Card, Cuda, Verdict};
use gpt_core::{Config, Dtype, Generator, Image, Kind, Layout, Model, Options, Random, Vocabulary};

const VOCAB: usize = 65;
/// More tokens than a decode kernel takes at once, so that the prefill kernels run too.
const PROMPT_TOKENS: usize = 12;
/// Enough for a decode step to be replayed as a graph.
const DECODED_TOKENS: usize = 4;

/// Fails unless `card` computes the CPU's logits for a tiny model with the switches and the types of `model`.
pub fn verify_generation(card: &Card, model: &Model, cache: Dtype) -> Result<()> {
    let config = Config {
        vocab: VOCAB,
        context: 32,
        layers: 1,
        heads: 2,
        kv_heads: 1,
        width: 64,
        hidden: 64,
        ..*model.config()
    };
    let dtype = model.dtype();
    // Relative L2 errors. The CPU also quantizes the activations that meet int8 weights.
    let tolerance = if dtype == Dtype::Int8 { 5e-2 } else { 5e-3 };
    card.run_self_check(&format!("generation in {dtype:?} with a {cache:?} cache: {config:?}"), || {
        let image = create_random_image(config, dtype)?;
        let options = Options { cache, ..Options::default() };
        let expected = compute_logits(Generator::new(image.model(), options)?)?;
        let actual = compute_logits(Generator::on_gpu(image.model(), options, Cuda::new(card)?)?)?;
        Ok(Verdict::compare("the logits", &actual, &expected, tolerance))
    })
}

fn create_random_image(config: Config, dtype: Dtype) -> Result<Image> {
    let layout = Layout::flat(config);
    let mut random = Random::new(0);
    let mut weights = vec![0.0; layout.buffer_len()];
    for tensor in layout.tensors() {
        let mean = if tensor.kind == Kind::Gain { 1.0 } else { 0.0 };
        weights[tensor.range()].fill_with(|| mean + random.normal() / (tensor.columns as f32).sqrt());
    }
    let tokenizer = Vocabulary::Char { alphabet: (' '..).take(VOCAB).collect() }.tokenizer()?;
    Ok(Image::pack(config, tokenizer.get(), dtype, &mut &*weights)?)
}

fn compute_logits(mut generator: Generator) -> Result<Vec<f32>> {
    let mut random = Random::new(1);
    let mut logits = Vec::new();
    for token_count in 1..=PROMPT_TOKENS + DECODED_TOKENS {
        generator.session().push(random.below(VOCAB) as u32)?;
        if token_count >= PROMPT_TOKENS {
            logits.extend_from_slice(generator.session().logits());
        }
    }
    crate::check(&generator).map(|()| logits)
}
