//! What a device must do, beyond the forward pass, to train a model.

use core::ops::{DerefMut, Range};

use bytemuck::Pod;

use crate::{Activation, Backend, Dropout, Floats, Format, HeadNorm, Heads, Linear, Norm, Residual, Span, Words};

/// The operations of the backward pass and of the optimizers.
///
/// Each `_backward` operation mirrors one of [`Backend`]'s, and `d_x` is the loss's gradient with respect to `x`.
/// Gradients of weights are added to; gradients of activations are overwritten.
pub trait Training: Backend + Send {
    /// A buffer that owns its memory.
    type Owned<T: Pod + Send + Sync>: DerefMut<Target = Self::Buffer<T>> + Send + Sync;

    /// Rows of logits are padded to a multiple of this, in [`Backend::linear`] and all that reads them.
    const LOGITS_ALIGNMENT: usize = 1;

    /// The most logits that should be held at once. A large vocabulary goes through the head in several parts.
    const MOST_LOGITS: usize = 16 << 20;

    /// A new buffer.
    fn zeros<T: Pod + Send + Sync>(&mut self, len: usize) -> Self::Owned<T>;

    /// A new buffer that holds `values`.
    fn copy_of<T: Pod + Send + Sync>(&mut self, values: &[T]) -> Self::Owned<T> {
        let mut buffer = self.zeros(values.len());
        self.upload(&mut buffer, values);
        buffer
    }

    /// `x = 0`.
    fn clear(&mut self, x: &mut Floats<Self>);

    /// Does jobs of which none writes what another uses. A GPU runs their kernels as batches.
    fn side_by_side<Job>(&mut self, jobs: impl Iterator<Item = Job>, work: impl Fn(&mut Self, Job)) {
        jobs.for_each(|job| work(self, job));
    }

    /// Says that the weights are in `format`, so that attention without a cache need be no more precise. A device that
    /// has [narrow](crate::Buffer::narrow) buffers goes by those.
    fn relax_attention(&mut self, _format: Format) {}

    /// The length of what [`Self::pack`] writes.
    fn packed_len(format: Format, outputs: usize, inputs: usize) -> usize;

    /// Packs `weights[outputs, inputs]` for both passes; in int8, for the forward pass alone.
    fn pack(&mut self, packed: &mut Floats<Self>, weights: &Floats<Self>, inputs: usize, format: Format);

    /// Writes each row's loss to `losses[rows]`.
    /// With a `scale`, it turns `logits[rows, vocab]` into the gradient of `scale` times the losses' sum.
    fn cross_entropy(
        &mut self,
        losses: &mut Floats<Self>,
        logits: &mut Floats<Self>,
        targets: &Words<Self>,
        vocab: usize,
        scale: Option<f32>,
    );

    /// Adds each row of `d_out` to its token's row of `d_tokens` and its position's row of `d_positions`.
    fn embed_backward(
        &mut self,
        d_tokens: &mut Floats<Self>,
        d_positions: Option<&mut Floats<Self>>,
        d_out: &Floats<Self>,
        ids: &Words<Self>,
        span: Span<Self>,
    );

    /// `d` comes as the output's gradient and leaves as the input's.
    fn norm_backward(&mut self, d: &mut Floats<Self>, d_norm: Gradients<Self>, saved: &Floats<Self>, norm: Norm<Self>);

    /// `d.branch` comes as the output's gradient, which is added to the stream's. It leaves as the branch's.
    fn add_norm_backward(
        &mut self,
        d: Residual<Self>,
        d_norm: Gradients<Self>,
        saved: &Floats<Self>,
        norm: Norm<Self>,
    ) {
        self.norm_backward(d.branch, d_norm, saved, norm);
        if d.is_new {
            self.copy(d.stream, d.branch, None)
        } else {
            self.add(d.stream, d.branch, None)
        }
        self.copy(d.branch, d.stream, d.dropout);
    }

    /// `d_qkv` comes as the output's gradient and leaves as the input's.
    fn norm_heads_backward(
        &mut self,
        d_qkv: &mut Floats<Self>,
        d_norm: Gradients<Self>,
        saved: &Floats<Self>,
        heads: Heads,
        range: Range<usize>,
        norm: Norm<Self>,
    );

    /// The matrix must come from [`Self::pack`].
    fn linear_backward(
        &mut self,
        d_x: &mut Floats<Self>,
        d_linear: Gradients<Self>,
        d_out: &Floats<Self>,
        x: &Floats<Self>,
        linear: Linear<Self>,
    );

    /// Turns the query and key heads back.
    fn rotate_backward(&mut self, d_qkv: &mut Floats<Self>, angles: &Floats<Self>, heads: Heads, span: Span<Self>);

    /// The mirror of [`Backend::norm_rotate`], with the gradients of both norms.
    fn norm_rotate_backward(
        &mut self,
        d_qkv: &mut Floats<Self>,
        norms: Option<HeadNormsBackward<Self>>,
        angles: Option<&Floats<Self>>,
        heads: Heads,
        span: Span<Self>,
    ) {
        if let Some(angles) = angles {
            self.rotate_backward(d_qkv, angles, heads, span);
        }
        if let Some(HeadNormsBackward { norms: [query, key], gradients: [d_query, d_key] }) = norms {
            self.norm_heads_backward(d_qkv, d_key, key.saved, heads, heads.keys(), key.norm);
            self.norm_heads_backward(d_qkv, d_query, query.saved, heads, heads.queries(), query.norm);
        }
    }

    /// For attention without a cache. The weights are computed again from `qkv` and `log_sums`.
    #[allow(clippy::too_many_arguments)]
    fn attend_backward(
        &mut self,
        d_qkv: &mut Floats<Self>,
        d_out: &Floats<Self>,
        out: &Floats<Self>,
        log_sums: &Floats<Self>,
        qkv: &Floats<Self>,
        heads: Heads,
        span: Span<Self>,
        dropout: Option<Dropout<Self>>,
    );

    /// `x` comes as the activation's input and leaves as that input's gradient.
    fn activate_backward(&mut self, x: &mut Floats<Self>, d_out: &Floats<Self>, hidden: usize, activation: Activation);

    /// [`Self::linear_backward`] of the layer that reads `hidden`, then [`Self::activate_backward`] on `expanded`.
    /// `d_hidden` is scratch for the gradient between the two.
    fn activate_linear_backward(
        &mut self,
        [expanded, d_hidden]: [&mut Floats<Self>; 2],
        d_linear: Gradients<Self>,
        d_out: &Floats<Self>,
        hidden: &Floats<Self>,
        linear: Linear<Self>,
        activation: Activation,
    ) {
        self.linear_backward(d_hidden, d_linear, d_out, hidden, linear);
        self.activate_backward(expanded, d_hidden, linear.matrix.inputs, activation);
    }

    /// Writes the sum of the squares of `x` to the one element of `out`.
    fn sum_squares(&mut self, out: &mut Floats<Self>, x: &Floats<Self>);

    /// One step of AdamW. `moments` is twice as long as `weights`.
    fn adamw(&mut self, weights: &mut Floats<Self>, moments: &mut Floats<Self>, update: Update<Self>, adamw: AdamW);

    /// One step of Muon: Nesterov momentum, made nearly orthogonal by five Newton-Schulz iterations.
    fn muon(&mut self, weights: &mut Floats<Self>, momentum: &mut Floats<Self>, update: Update<Self>, muon: Muon);
}

/// Where a layer adds its gradients.
pub struct Gradients<'a, B: Backend> {
    /// Of the matrix, unpacked, or of the gain.
    pub weight: &'a mut Floats<B>,
    /// Of the bias, if the layer has one.
    pub bias: Option<&'a mut Floats<B>>,
}

/// The norms of the query heads and of the key heads, with their gradients.
pub struct HeadNormsBackward<'a, B: Backend> {
    /// As the forward pass left them.
    pub norms: [HeadNorm<'a, B>; 2],
    /// In the same order.
    pub gradients: [Gradients<'a, B>; 2],
}

/// What every optimizer needs for a step.
pub struct Update<'a, B: Backend> {
    /// As long as the weights.
    pub gradient: &'a Floats<B>,
    /// Parts that add up to the squared norm of the whole model's gradient.
    pub squares: &'a Floats<B>,
    /// The gradient is scaled down so that this norm is at most `clip`, which may be infinite.
    pub clip: f32,
    /// Two numbers: the step, counted from 1, and the schedule's factor on `rate`.
    pub clock: &'a Floats<B>,
    /// The peak learning rate.
    pub rate: f32,
    /// Decoupled weight decay.
    pub decay: f32,
}

/// The settings of [`Training::adamw`].
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// How much of the first and of the second moment a step keeps.
    pub betas: [f32; 2],
}

/// The settings of [`Training::muon`].
#[derive(Clone, Copy, Debug)]
pub struct Muon {
    /// How much of the momentum a step keeps.
    pub beta: f32,
    /// The columns of the matrix.
    pub inputs: usize,
    /// What the iterations multiply in.
    pub format: Format,
}

impl Muon {
    /// Each iteration is `x = (a + b·G + c·G²) · x`, where `G = x · xᵀ`, and drives every singular value nearer to 1.
    pub(crate) const COEFFICIENTS: [f32; 3] = [3.4445, -4.7750, 2.0315];
    pub(crate) const ITERATIONS: usize = 5;

    /// How much longer the steps of a matrix of `len` weights are for having more outputs than inputs.
    pub(crate) fn tallness(self, len: usize) -> f32 {
        libm::sqrtf(((len / self.inputs) as f32 / self.inputs as f32).max(1.0))
    }
}
