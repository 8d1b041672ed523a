//! The model, the cache of every speaker, and the memory of one pass: tokens in, logits out.

use gpt_kernels::{Backend, Buffer, Cache, Cpu, Floats, Memory, Span, Words};

use crate::forward::of_layer;
use crate::{Activations, Batch, Config, Keep, Model, Options, Part, Weights, carve, carved_len, forward};

pub struct Engine<'a> {
    pub model: Model<'a>,
    /// They have been settled.
    pub options: Options,
    /// If there is one, it does the work, and of the memory below only the logits are used.
    #[cfg(feature = "cuda")]
    pub gpu: Option<alloc::boxed::Box<super::gpu::Gpu>>,
    cpu: Cpu<'a>,
    cache: Memory<'a>,
    /// The logits, then the activations.
    work: Memory<'a>,
}

/// Equally many tokens of each of some speakers.
pub struct Pass<'p, B: Backend> {
    pub ids: &'p Words<B>,
    pub speakers: &'p Words<B>,
    /// How many tokens the cache holds of each.
    pub starts: &'p Words<B>,
}

impl<'a> Engine<'a> {
    /// Of the cache, the work and the kernels' scratch.
    pub fn lens(config: &Config, options: &Options) -> [usize; 3] {
        let (heads, inputs) = (config.attention_heads(), config.width.max(config.hidden));
        let cache = config.layers * Cpu::cache_len(heads, options.window, options.cache.format());
        let [logits, activations] = Self::work_lens(config, options);
        let scratch = Cpu::scratch_len(1, options.prefill_batch, options.window, heads, inputs);
        let work = carved_len([logits.min(usize::MAX / 4), activations]);
        [cache.saturating_mul(options.speakers), work, scratch.saturating_mul(options.threads.max(1))]
    }

    pub fn new(model: Model<'a>, options: Options, [cache, work, scratch]: [Memory<'a>; 3]) -> Self {
        Self {
            model,
            options,
            #[cfg(feature = "cuda")]
            gpu: None,
            cpu: Cpu::with_scratch(options.isa, options.threads, scratch),
            cache,
            work,
        }
    }

    /// The most speakers in one pass.
    pub fn most_speakers(options: &Options) -> usize {
        options.speakers.min(options.prefill_batch)
    }

    /// Returns the logits after each speaker's last token, if they are wanted. Several speakers must then have one
    /// token each.
    pub fn run(&mut self, pass: Pass<Cpu<'a>>, wants_logits: bool) -> &mut [f32] {
        let config = self.model.config();
        let [logits, activations] = carve(&mut self.work[..], Self::work_lens(config, &self.options));
        let logits = &mut logits[..if wants_logits { pass.speakers.len() * config.vocab } else { 0 }];
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &mut self.gpu {
            gpu.run(&self.options, pass, logits);
            return logits;
        }
        compute(&mut self.cpu, &self.model.weights(), &self.options, pass, [&mut self.cache, activations, logits]);
        logits
    }

    /// The first row that [`Self::run`] last gave.
    pub fn logits(&mut self) -> &mut [f32] {
        &mut self.work[..self.model.config().vocab]
    }

    /// Gives the second speaker the first `positions` of the first one's cache.
    pub fn copy_cache(&mut self, speakers: [u32; 2], positions: usize) {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &mut self.gpu {
            return gpu.copy_cache(&self.options, speakers, positions);
        }
        copy_cache(&mut self.cpu, self.model.config(), &self.options, &mut self.cache, &speakers, positions);
    }

    fn work_lens(config: &Config, options: &Options) -> [usize; 2] {
        [
            Self::most_speakers(options).saturating_mul(config.vocab),
            config.activations_len(options.prefill_batch, Keep::Nothing),
        ]
    }
}

/// `logits` has room for those of every speaker in the pass, or is empty.
pub fn compute<B: Backend>(
    backend: &mut B,
    weights: &Weights<B>,
    options: &Options,
    Pass { ids, speakers, starts }: Pass<B>,
    [cache, activations, logits]: [&mut Floats<B>; 3],
) {
    let (config, rows) = (weights.layout.config(), ids.len());
    let batch = Batch { ids, span: Span { length: rows / speakers.len(), start: starts }, noise: None };
    let mut activations =
        Activations { wanted: speakers.len(), ..Activations::new(config, activations, rows, Keep::Nothing) };
    forward(backend, weights, &batch, &mut activations, Some(cache_of(options, cache, speakers)));
    if logits.len() > 0 {
        let last = activations.features.out.part((rows - speakers.len()) * config.width..rows * config.width);
        backend.linear(logits, last, weights.linear(Part::Head, 0));
    }
}

pub fn copy_cache<B: Backend>(
    backend: &mut B,
    config: &Config,
    options: &Options,
    cache: &mut Floats<B>,
    speakers: &Words<B>,
    positions: usize,
) {
    let mut cache = cache_of(options, cache, speakers);
    for layer in 0..config.layers {
        backend.copy_cache(of_layer(&mut cache, layer, config.layers), config.attention_heads(), positions);
    }
}

fn cache_of<'a, B: Backend>(options: &Options, memory: &'a mut Floats<B>, slots: &'a Words<B>) -> Cache<'a, B> {
    Cache { memory, texts: options.speakers, slots, format: options.cache.format() }
}
