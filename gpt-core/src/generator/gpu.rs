//! A generator's passes on a GPU. Only ids go there, and only logits come back.

use gpt_kernels::cuda::{Cuda, Owned};
use gpt_kernels::{Backend, Buffer, Cpu, Training};

use super::engine::{Engine, Pass, compute, copy_cache};
use crate::{Keep, Model, Options, OwnedWeights};

pub struct Gpu {
    pub cuda: Cuda,
    weights: OwnedWeights<Cuda>,
    cache: Owned<f32>,
    logits: Owned<f32>,
    activations: Owned<f32>,
    /// A pass's ids, speakers and starts.
    words: Owned<u32>,
}

impl Gpu {
    /// The options must have been settled.
    pub fn new(mut cuda: Cuda, model: &Model, options: &Options) -> Self {
        let config = model.config();
        let cache = Cuda::cache_len(config.attention_heads(), options.window, options.cache.format());
        Self {
            weights: OwnedWeights::of(&mut cuda, model),
            cache: cuda.zeros((config.layers * cache).saturating_mul(options.speakers)),
            logits: cuda.zeros(Engine::most_speakers(options) * config.vocab),
            activations: cuda.zeros(config.activations_len(options.prefill_batch, Keep::Nothing)),
            words: cuda.zeros(3 * options.prefill_batch.max(2)),
            cuda,
        }
    }

    /// Fills `logits`, which is empty if none are wanted.
    pub fn run(&mut self, options: &Options, Pass { ids, speakers, starts }: Pass<Cpu>, logits: &mut [f32]) {
        let words = [ids, speakers, starts].concat();
        self.cuda.upload(self.words.part_mut(0..words.len()), &words);
        let (ids, rest) = self.words.part_mut(0..words.len()).split_mut(ids.len());
        let (speakers, starts) = rest.split_mut(speakers.len());
        let (weights, found) = (self.weights.get(), self.logits.part_mut(0..logits.len()));
        let memory = [&mut *self.cache, &mut *self.activations, found];
        compute(&mut self.cuda, &weights, options, Pass { ids, speakers, starts }, memory);
        if logits.is_empty() {
            self.cuda.submit()
        } else {
            self.cuda.download(logits, self.logits.part(0..logits.len()))
        }
    }

    pub fn copy_cache(&mut self, options: &Options, speakers: [u32; 2], positions: usize) {
        self.cuda.upload(self.words.part_mut(0..2), &speakers);
        let config = self.weights.layout.config();
        copy_cache(&mut self.cuda, config, options, &mut self.cache, self.words.part(0..2), positions);
        // Left in the queue, it would make the next token's list one that has no graph.
        self.cuda.submit();
    }
}
