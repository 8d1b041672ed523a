//! What a device must do to run a model.

use core::ops::Range;

use bytemuck::Pod;

use crate::{Activation, Cache, Dropout, Format, HeadNorm, Heads, Linear, Matrix, Norm, Residual, Span};

/// A run of elements in a device's memory. It can be cut, as a slice can, but not read.
#[allow(clippy::len_without_is_empty)]
pub trait Buffer: Send + Sync {
    /// The number of elements.
    fn len(&self) -> usize;

    /// The elements in `range`.
    fn part(&self, range: Range<usize>) -> &Self;

    /// The elements before `middle`, and the rest.
    fn split_mut(&mut self, middle: usize) -> (&mut Self, &mut Self);

    /// The elements in `range`.
    fn part_mut(&mut self, range: Range<usize>) -> &mut Self {
        self.split_mut(range.end).0.split_mut(range.start).1
    }

    /// The same memory, as numbers of which the device may keep only bf16, as a GPU does. What was written through
    /// one of the two views cannot be read through the other, and this one can be neither uploaded nor downloaded.
    fn narrow(&mut self) -> &mut Self {
        self
    }
}

impl<T: Send + Sync> Buffer for [T] {
    fn len(&self) -> usize {
        self.len()
    }

    fn part(&self, range: Range<usize>) -> &Self {
        &self[range]
    }

    fn split_mut(&mut self, middle: usize) -> (&mut Self, &mut Self) {
        self.split_at_mut(middle)
    }
}

/// A backend's buffer of numbers.
pub type Floats<B> = <B as Backend>::Buffer<f32>;
/// A backend's buffer of token ids, positions or random keys.
pub type Words<B> = <B as Backend>::Buffer<u32>;

/// The operations of a GPT's forward pass.
///
/// Activations are row-major, with a row for each token. What is written comes first in each signature. All that
/// changes from step to step (ids, position, dropout keys) is in a buffer, so a device can record a step and replay it.
pub trait Backend: Sized {
    /// Memory on the device. On the CPU it is a slice.
    type Buffer<T: Pod + Send + Sync>: Buffer + ?Sized + 'static;

    /// Copies to the device.
    fn upload<T: Pod + Send + Sync>(&mut self, to: &mut Self::Buffer<T>, from: &[T]);

    /// Copies from the device. No other operation waits for it.
    fn download<T: Pod + Send + Sync>(&mut self, to: &mut [T], from: &Self::Buffer<T>);

    /// Ends a step. A device that records operations starts them now, if no download has made it.
    fn submit(&mut self) {}

    /// Why the device has stopped working, if it has. What was downloaded since then means nothing.
    fn fault(&self) -> Option<&str> {
        None
    }

    /// The length of one layer's [`Cache`] for one text of `capacity` positions.
    fn cache_len(heads: Heads, capacity: usize, format: Format) -> usize;

    /// Gives the second of the cache's two slots the first `positions` of the first.
    fn copy_cache(&mut self, cache: Cache<Self>, heads: Heads, positions: usize);

    /// `out[row] = tokens[ids[row]] + positions[position of row]`, where `positions` is `[context, width]`.
    fn embed(
        &mut self,
        out: &mut Floats<Self>,
        ids: &Words<Self>,
        tokens: Matrix<Self>,
        positions: Option<&Floats<Self>>,
        span: Span<Self>,
    );

    /// Normalizes each row of `x`. `saved` gets `width + 1` numbers a row, for the backward pass.
    fn norm(&mut self, out: &mut Floats<Self>, saved: &mut Floats<Self>, x: &Floats<Self>, norm: Norm<Self>);

    /// Adds the branch to the stream, and normalizes that as [`Self::norm`] does.
    fn add_norm(
        &mut self,
        out: &mut Floats<Self>,
        saved: &mut Floats<Self>,
        residual: Residual<Self>,
        norm: Norm<Self>,
    ) {
        let Residual { stream, branch, dropout, is_new } = residual;
        if is_new {
            self.copy(stream, branch, dropout)
        } else {
            self.add(stream, branch, dropout)
        }
        self.norm(out, saved, stream, norm);
    }

    /// Normalizes in place each head in `range`, counting a row of `qkv` from its first query head.
    /// `saved` gets `heads.size + 1` numbers for each row and head.
    fn norm_heads(
        &mut self,
        qkv: &mut Floats<Self>,
        saved: &mut Floats<Self>,
        heads: Heads,
        range: Range<usize>,
        norm: Norm<Self>,
    );

    /// `out[rows, outputs] = x[rows, inputs] · matrixᵀ + bias`.
    fn linear(&mut self, out: &mut Floats<Self>, x: &Floats<Self>, linear: Linear<Self>);

    /// [`Self::linear`] into `expanded`, and [`Self::activate`] from there into `out`.
    fn linear_activate(
        &mut self,
        out: &mut Floats<Self>,
        expanded: &mut Floats<Self>,
        x: &Floats<Self>,
        linear: Linear<Self>,
        activation: Activation,
    ) {
        self.linear(expanded, x, linear);
        self.activate(out, expanded, linear.matrix.outputs / activation.inputs(1), activation);
    }

    /// Turns each query and key head by its position's angles, pairing element `i` with `i + size / 2`.
    /// `angles` is `[context, heads.size]`: a position's cosines, then its sines.
    fn rotate(&mut self, qkv: &mut Floats<Self>, angles: &Floats<Self>, heads: Heads, span: Span<Self>);

    /// [`Self::norm_heads`] on the queries and on the keys if there are `norms`, then [`Self::rotate`] if there are `angles`.
    #[inline(always)]
    fn norm_rotate(
        &mut self,
        qkv: &mut Floats<Self>,
        norms: Option<[HeadNorm<Self>; 2]>,
        angles: Option<&Floats<Self>>,
        heads: Heads,
        span: Span<Self>,
    ) {
        if let Some([query, key]) = norms {
            self.norm_heads(qkv, query.saved, heads, heads.queries(), query.norm);
            self.norm_heads(qkv, key.saved, heads, heads.keys(), key.norm);
        }
        if let Some(angles) = angles {
            self.rotate(qkv, angles, heads, span);
        }
    }

    /// Causal attention over `qkv[rows, heads.qkv_width()]`, into `out[rows, heads.width()]`.
    /// `log_sums` has a number for each row and query head. Without a cache, it is filled for the backward pass.
    ///
    /// With a `cache`, each sequence's keys and values are stored in its slot, and it also sees the positions
    /// before its start. Without one, each sequence sees itself alone.
    #[allow(clippy::too_many_arguments)]
    fn attend(
        &mut self,
        out: &mut Floats<Self>,
        log_sums: &mut Floats<Self>,
        cache: Option<Cache<Self>>,
        qkv: &Floats<Self>,
        heads: Heads,
        span: Span<Self>,
        dropout: Option<Dropout<Self>>,
    );

    /// `out[rows, hidden] = activation(x[rows, activation.inputs(hidden)])`.
    fn activate(&mut self, out: &mut Floats<Self>, x: &Floats<Self>, hidden: usize, activation: Activation);

    /// `sum += x`, with dropout on `x`.
    fn add(&mut self, sum: &mut Floats<Self>, x: &Floats<Self>, dropout: Option<Dropout<Self>>);

    /// `out = x`, with dropout on `x`.
    fn copy(&mut self, out: &mut Floats<Self>, x: &Floats<Self>, dropout: Option<Dropout<Self>>);
}
