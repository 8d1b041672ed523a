//! The backward pass: gpt-core's forward pass, read from the bottom up.

use gpt_core::{Activations, Batch, Config, Layout, Part, Positions, Site, Tensor, Weights, carve, carved_len};
use gpt_kernels::{Buffer, Floats, Gradients, HeadNorm, HeadNormsBackward, Residual, Training};

/// Adds to `gradient` that of every weight below the head.
///
/// `activations` must be as `forward` left them with `Keep::EveryBlock`, but for the gradient of the features in
/// `branch`. They are used up: `stream` and `branch` hold their own gradients from here on.
pub fn backward<B: Training>(
    backend: &mut B,
    weights: &Weights<B>,
    batch: &Batch<B>,
    activations: &mut Activations<B>,
    gradient: &mut Gradient<B>,
    scratch: &mut Floats<B>,
) {
    let Activations { stream, branch, features, blocks, .. } = activations;
    let (stream, branch) = (&mut **stream, &mut **branch);
    let (config, span) = (weights.layout.config(), batch.span);
    let heads = config.attention_heads();
    let [d_hidden, d_mixed, d_qkv] = carve(scratch, scratch_lens(config, batch.ids.len()));

    let d = Residual { stream, branch, dropout: batch.dropout_before(config.layers, config), is_new: true };
    backend.add_norm_backward(d, gradient.of(Part::FinalNorm, 0), features.saved, weights.norm(Part::FinalNorm, 0));

    for layer in (0..config.layers).rev() {
        let (norm, linear) = (|part| weights.norm(part, layer), |part| weights.linear(part, layer));
        let dropout = |site| batch.dropout(site, layer);
        let (a, g) = (blocks.get(layer), &mut *gradient);

        if config.hidden > 0 {
            let (d_out, mlp_out) = (g.of(Part::MlpOut, layer), linear(Part::MlpOut));
            backend.activate_linear_backward(
                [a.expanded, d_hidden],
                d_out,
                branch,
                a.hidden,
                mlp_out,
                config.activation,
            );
            backend.linear_backward(branch, g.of(Part::MlpIn, layer), a.expanded, a.mlp_in.out, linear(Part::MlpIn));
            let d = Residual { stream, branch, dropout: dropout(Site::AttentionOut), is_new: false };
            backend.add_norm_backward(d, g.of(Part::MlpNorm, layer), a.mlp_in.saved, norm(Part::MlpNorm));
        }

        let d_out = g.of(Part::AttentionOut, layer);
        backend.linear_backward(d_mixed, d_out, branch, a.mixed, linear(Part::AttentionOut));
        backend.attend_backward(
            d_qkv,
            d_mixed,
            a.mixed,
            a.log_sums,
            a.qkv,
            heads,
            span,
            dropout(Site::AttentionWeights),
        );
        let head_norm = |saved, part| HeadNorm { saved, norm: norm(part) };
        let head_norms = config.qk_norm.then(|| [head_norm(a.q_saved, Part::QNorm), head_norm(a.k_saved, Part::KNorm)]);
        let head_norms = head_norms.map(|norms| HeadNormsBackward { norms, gradients: g.of_head_norms(layer) });
        backend.norm_rotate_backward(d_qkv, head_norms, weights.get_angles(), heads, span);
        backend.linear_backward(branch, g.of(Part::Qkv, layer), d_qkv, a.attention_in.out, linear(Part::Qkv));
        let d = Residual { stream, branch, dropout: batch.dropout_before(layer, config), is_new: false };
        backend.add_norm_backward(d, g.of(Part::AttentionNorm, layer), a.attention_in.saved, norm(Part::AttentionNorm));
    }

    let (d_tokens, d_positions) = gradient.of_embeddings();
    backend.embed_backward(d_tokens, d_positions, branch, batch.ids, span);
}

/// The scratch that [`backward`] needs for `rows` tokens.
pub fn scratch_len(config: &Config, rows: usize) -> usize {
    carved_len(scratch_lens(config, rows))
}

fn scratch_lens(config: &Config, rows: usize) -> [usize; 3] {
    [config.hidden, config.width, config.attention_heads().qkv_width()].map(|width| rows * width)
}

/// The gradient of every weight, in one buffer.
pub struct Gradient<'a, B: Training> {
    pub layout: &'a Layout,
    pub buffer: &'a mut Floats<B>,
}

impl<B: Training> Gradient<'_, B> {
    pub fn of(&mut self, part: Part, layer: usize) -> Gradients<'_, B> {
        let (weight, bias) = self.layout.part(part, layer);
        let (weight, bias) = self.pair(weight, bias);
        Gradients { weight, bias }
    }

    fn of_head_norms(&mut self, layer: usize) -> [Gradients<'_, B>; 2] {
        let [query, key] = [Part::QNorm, Part::KNorm].map(|part| self.layout.part(part, layer).0);
        let (query, key) = self.pair(query, Some(key));
        [query, key.expect("it was asked for")].map(|weight| Gradients { weight, bias: None })
    }

    fn of_embeddings(&mut self) -> (&mut Floats<B>, Option<&mut Floats<B>>) {
        let learned = self.layout.config().positions == Positions::Learned;
        self.pair(self.layout.part(Part::Tokens, 0).0, learned.then(|| self.layout.part(Part::Positions, 0).0))
    }

    /// `later` must stand after `first`.
    fn pair(&mut self, first: Tensor, later: Option<Tensor>) -> (&mut Floats<B>, Option<&mut Floats<B>>) {
        let middle = first.range().end;
        let (before, after) = self.buffer.split_mut(middle);
        let later = later.map(|later| after.part_mut(later.range().start - middle..later.range().end - middle));
        (before.part_mut(first.range()), later)
    }
}
