//! One replica's passes: from windows of tokens to losses and a gradient.

use gpt_core::{Activations, Batch, Config, Keep, Noise, Part, Weights, carve, carved_len, forward};
use gpt_kernels::{Buffer, Floats, Format, Span, Training};

use super::backward::{self, Gradient, backward};

/// What makes a pass a training pass.
pub struct Learning<'a, 'g, B: Training> {
    pub gradient: &'a mut Gradient<'g, B>,
    /// The weight of each token's loss in the step's.
    pub scale: f32,
    pub dropout: f32,
    pub embedding_dropout: f32,
    /// A dropout key for each window.
    pub keys: &'a [u32],
}

/// The memory for passes over a number of tokens, in windows of any length.
pub struct Worker<B: Training> {
    floats: B::Owned<f32>,
    words: B::Owned<u32>,
}

impl<B: Training> Worker<B> {
    pub fn new(backend: &mut B, config: &Config, rows: usize, keep: Keep) -> Self {
        let words = backend.zeros(carved_len([rows, rows, rows, 1]));
        Self { floats: backend.zeros(Self::memory_len(config, rows, keep)), words }
    }

    pub fn memory_len(config: &Config, rows: usize, keep: Keep) -> usize {
        carved_len(Self::lens(config, rows, keep))
    }

    /// Writes to `losses` that of each token but the first of each window. The windows are equally long.
    pub fn pass(
        &mut self,
        backend: &mut B,
        weights: &Weights<B>,
        windows: &[Vec<u32>],
        losses: &mut Floats<B>,
        mut learning: Option<Learning<B>>,
    ) {
        let (config, length) = (weights.layout.config(), windows[0].len() - 1);
        let (rows, keep) = (windows.len() * length, if learning.is_some() { Keep::EveryBlock } else { Keep::Nothing });
        let [memory, mut logits, mut scratch] = carve(&mut *self.floats, Self::lens(config, rows, keep));
        let [ids, targets, keys, start] = carve(&mut *self.words, [rows, rows, windows.len(), 1]);
        let shifted = |by| windows.iter().flat_map(|window| &window[by..by + length]).copied().collect::<Vec<_>>();
        backend.upload(ids, &shifted(0));
        backend.upload(targets, &shifted(1));
        backend.upload(start, &[0]);
        let noise = learning.as_ref().map(|learning| {
            backend.upload(keys, learning.keys);
            Noise { rate: learning.dropout, embedding_rate: learning.embedding_dropout, keys }
        });

        let batch = Batch { ids, span: Span { length, start }, noise };
        let mut activations = Activations::new(config, memory, rows, keep);
        backend.relax_attention(weights.format);
        if weights.format == Format::Bf16Dot {
            (activations, logits, scratch) = (activations.narrow(), logits.narrow(), scratch.narrow());
        }
        forward(backend, weights, &batch, &mut activations, None);

        let (head, [head_rows, stride]) = (weights.linear(Part::Head, 0), Self::logits_shape(config, rows));
        for first in (0..rows).step_by(head_rows) {
            let part = first..rows.min(first + head_rows);
            let wide = part.start * config.width..part.end * config.width;
            let (features, logits) =
                (activations.features.out.part(wide.clone()), logits.part_mut(0..part.len() * stride));
            backend.linear(logits, features, head);
            let scale = learning.as_ref().map(|learning| learning.scale);
            backend.cross_entropy(losses.part_mut(part.clone()), logits, targets.part(part), config.vocab, scale);
            if let Some(Learning { gradient, .. }) = &mut learning {
                let d_features = activations.branch.part_mut(wide);
                backend.linear_backward(d_features, gradient.of(Part::Head, 0), logits, features, head);
            }
        }

        if let Some(Learning { gradient, .. }) = learning {
            backward(backend, weights, &batch, &mut activations, gradient, scratch);
        }
    }

    /// The activations, the logits and the backward pass's scratch.
    fn lens(config: &Config, rows: usize, keep: Keep) -> [usize; 3] {
        let scratch = if keep == Keep::EveryBlock { backward::scratch_len(config, rows) } else { 0 };
        [config.activations_len(rows, keep), Self::logits_shape(config, rows).iter().product(), scratch]
    }

    /// The rows of logits that are held at once, and the padded length of each.
    fn logits_shape(config: &Config, rows: usize) -> [usize; 2] {
        let stride = config.vocab.next_multiple_of(B::LOGITS_ALIGNMENT);
        [rows.min(1 << (B::MOST_LOGITS / stride).ilog2()), stride]
    }
}
