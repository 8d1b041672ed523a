//! Packed weights on a backend, as the operands that its operations take.

use gpt_kernels::{Backend, Buffer, Floats, Format, Linear, Matrix, Norm, NormKind, Training};

use crate::{Config, Layout, Model, Part, Positions};

/// The type in which a file or an image holds its matrices. Vectors are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
    Int8,
}

impl Dtype {
    /// How matrices of this type are packed.
    pub fn format(self) -> Format {
        match self {
            Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::Bf16 => Format::Bf16,
            Self::Int8 => Format::I8Dot,
        }
    }
}

/// All that the forward pass reads of a model.
pub struct Weights<'a, B: Backend> {
    /// Of `packed`.
    pub layout: &'a Layout,
    /// Of the matrices in `packed`.
    pub format: Format,
    /// Every tensor.
    pub packed: &'a Floats<B>,
    /// What [`write_angles`] wrote.
    pub angles: &'a Floats<B>,
}

impl<'a, B: Backend> Weights<'a, B> {
    /// A linear layer, the head, or the token embedding.
    pub fn linear(&self, part: Part, layer: usize) -> Linear<'a, B> {
        let (weight, bias) = self.layout.part(part, layer);
        let packed = self.packed.part(weight.range());
        let matrix = Matrix { packed, outputs: weight.rows, inputs: weight.columns, format: self.format };
        Linear { matrix, bias: bias.map(|bias| self.packed.part(bias.range())) }
    }

    /// A normalization layer.
    pub fn norm(&self, part: Part, layer: usize) -> Norm<'a, B> {
        let (config, (gain, bias)) = (self.layout.config(), self.layout.part(part, layer));
        Norm {
            kind: if matches!(part, Part::QNorm | Part::KNorm) { NormKind::Rms } else { config.norm },
            epsilon: config.epsilon,
            gain: self.packed.part(gain.range()),
            bias: bias.map(|bias| self.packed.part(bias.range())),
        }
    }

    /// The rotary angles, if the model has rotary positions.
    pub fn get_angles(&self) -> Option<&'a Floats<B>> {
        (self.layout.config().positions == Positions::Rotary).then_some(self.angles)
    }

    /// The learned positions, if the model has them.
    pub fn positions(&self) -> Option<&'a Floats<B>> {
        let learned = self.layout.config().positions == Positions::Learned;
        learned.then(|| self.packed.part(self.layout.part(Part::Positions, 0).0.range()))
    }
}

/// [`Weights`] in a backend's own memory.
#[allow(missing_docs)]
pub struct OwnedWeights<B: Training> {
    pub layout: Layout,
    pub format: Format,
    pub packed: B::Owned<f32>,
    pub angles: B::Owned<f32>,
}

impl<B: Training> OwnedWeights<B> {
    /// A copy of a model's. Every backend runs them as an image holds them.
    pub fn of(backend: &mut B, model: &Model) -> Self {
        let Weights { layout, format, packed, angles } = model.weights();
        Self { layout: *layout, format, packed: backend.copy_of(packed), angles: backend.copy_of(angles) }
    }

    /// What the forward pass takes.
    pub fn get(&self) -> Weights<'_, B> {
        Weights { layout: &self.layout, format: self.format, packed: &self.packed, angles: &self.angles }
    }
}

impl Config {
    /// The length of the table of rotary angles, which is 0 if nothing is rotated.
    pub fn angles_len(&self) -> usize {
        if self.positions == Positions::Rotary && self.layers > 0 {
            self.context * self.attention_heads().size
        } else {
            0
        }
    }
}

/// Fills `angles[config.angles_len()]` with each position's cosines and sines.
pub fn write_angles(angles: &mut [f32], config: &Config) {
    let size = config.attention_heads().size;
    for pair in 0..size / 2 {
        let frequency = libm::pow(config.rope_base.into(), -2.0 * pair as f64 / size as f64);
        for (position, row) in angles.chunks_exact_mut(size).enumerate() {
            let (sin, cos) = libm::sincos(position as f64 * frequency);
            (row[pair], row[size / 2 + pair]) = (cos as f32, sin as f32);
        }
    }
}
