//! The shapes, switches and borrowed weights that operations take.

use core::ops::Range;

use crate::{Backend, Floats, Words};

/// How a matrix is stored and multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// 32-bit weights.
    F32,
    /// IEEE half-precision weights, multiplied in f32.
    F16,
    /// Bfloat16 weights, multiplied in f32.
    Bf16,
    /// Both factors are rounded to bfloat16 and the products added in f32. For training with AVX-512 BF16.
    Bf16Dot,
    /// Both factors are rounded to 16-bit integers, with a scale for each vector. For training with AVX2.
    I16Dot,
    /// Both factors are rounded to 8-bit integers, the activations with a scale for each 64. For inference.
    I8Dot,
}

/// The kind of a [`Norm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// Subtracts the mean and divides by the standard deviation.
    Layer,
    /// Divides by the root mean square.
    Rms,
}

/// The non-linearity of an MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x · Φ(x)`.
    Gelu,
    /// GELU with GPT-2's tanh approximation.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
    /// `silu(gate) · up`, where a row holds the gates and then the ups.
    Swiglu,
}

impl Activation {
    /// The inputs that `hidden` outputs take.
    pub fn inputs(self, hidden: usize) -> usize {
        if self == Self::Swiglu { 2 * hidden } else { hidden }
    }
}

/// The heads in a row of queries, keys and values, which stand in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// Key heads, and as many value heads. It divides `query`.
    pub kv: usize,
    /// Elements in each head.
    pub size: usize,
}

impl Heads {
    /// The width of the queries, and of attention's output.
    pub fn width(self) -> usize {
        self.query * self.size
    }

    /// The width of the keys, or of the values.
    pub fn kv_width(self) -> usize {
        self.kv * self.size
    }

    /// The width of a whole row.
    pub fn qkv_width(self) -> usize {
        self.width() + 2 * self.kv_width()
    }

    /// Which of a row's heads are queries.
    pub fn queries(self) -> Range<usize> {
        0..self.query
    }

    /// Which of a row's heads are keys.
    pub fn keys(self) -> Range<usize> {
        self.query..self.query + self.kv
    }

    /// The query heads that share a key head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }
}

/// Where rows stand in their texts: they are whole sequences of `length` tokens, one after the other.
pub struct Span<'a, B: Backend> {
    /// Rows in each sequence.
    pub length: usize,
    /// The position of each sequence's first row: one word for all of them, or one for each.
    pub start: &'a Words<B>,
}

/// One layer's keys and values, of several texts.
pub struct Cache<'a, B: Backend> {
    /// [`Backend::cache_len`] for each text, in a layout that is the backend's own.
    pub memory: &'a mut Floats<B>,
    /// How many texts it has room for.
    pub texts: usize,
    /// The text that each sequence goes on with. No two are the same.
    pub slots: &'a Words<B>,
    /// F32 or F16.
    pub format: Format,
}

/// A packed weight matrix.
pub struct Matrix<'a, B: Backend> {
    /// What [`pack`](crate::pack) or [`Training::pack`](crate::Training::pack) wrote: bits, not numbers.
    pub packed: &'a Floats<B>,
    /// Rows before packing.
    pub outputs: usize,
    /// Columns before packing.
    pub inputs: usize,
    /// What it was packed as.
    pub format: Format,
}

/// The weights of a linear layer.
pub struct Linear<'a, B: Backend> {
    /// `[outputs, inputs]`.
    pub matrix: Matrix<'a, B>,
    /// `[outputs]`.
    pub bias: Option<&'a Floats<B>>,
}

/// The weights of a normalization layer.
pub struct Norm<'a, B: Backend> {
    /// Whether the mean is removed.
    pub kind: NormKind,
    /// Added to the variance.
    pub epsilon: f32,
    /// `[width]`.
    pub gain: &'a Floats<B>,
    /// `[width]`.
    pub bias: Option<&'a Floats<B>>,
}

/// The norm of each query head, or of each key head.
pub struct HeadNorm<'a, B: Backend> {
    /// `heads.size + 1` elements for each row and head, which the forward pass writes for the backward pass.
    pub saved: &'a mut Floats<B>,
    /// Of one head.
    pub norm: Norm<'a, B>,
}

/// The residual stream, and the branch that joins it next. In the backward pass they are the gradients of both.
pub struct Residual<'a, B: Backend> {
    /// `[rows, width]`.
    pub stream: &'a mut Floats<B>,
    /// `[rows, width]`.
    pub branch: &'a mut Floats<B>,
    /// On the branch.
    pub dropout: Option<Dropout<'a, B>>,
    /// Whether this pass has put nothing in the stream yet.
    pub is_new: bool,
}

/// One use of dropout. Its mask is a function, [`dropout_keeps`](crate::dropout_keeps), so it is never stored.
pub struct Dropout<'a, B: Backend> {
    /// The share of elements that become zero. The others are divided by `1 - rate`.
    pub rate: f32,
    /// Tells this use from the model's other uses.
    pub site: u32,
    /// A random key for each sequence.
    pub keys: &'a Words<B>,
}

/// `derive(Copy)` would ask that the backend be `Copy` too.
macro_rules! copy_for_any_backend {
    ($($name:ident),*) => {$(
        impl<B: Backend> Copy for $name<'_, B> {}

        impl<B: Backend> Clone for $name<'_, B> {
            fn clone(&self) -> Self {
                *self
            }
        }
    )*};
}

copy_for_any_backend!(Span, Matrix, Linear, Norm, Dropout);
