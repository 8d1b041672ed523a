//! Writes a model file, without ever holding it whole.

use alloc::string::ToString;
use alloc::vec::Vec;
use alloc::{format, vec};

use bytemuck::cast_slice;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use safetensors::Dtype as Type;

use super::archive::{safetensors_header, shape};
use super::error::{FileError, damaged};
use super::source::{WeightSource, each_band};
use super::stored::{FACTORS, all_within};
use super::{Description, FORMAT_VERSION, ITEMS, KEY, ModelFile, Versioned};
use crate::{Dtype, ItemFilter, Kind, Layout, Tensor};

/// Takes the bytes of a file, piece by piece.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), FileError>;

impl ModelFile<'_> {
    /// The bytes of a file. `weights` is in the order of [`Layout::flat`], and its matrices are stored as `dtype`.
    pub fn serialize(description: &Description, mut weights: &[f32], dtype: Dtype) -> Result<Vec<u8>, FileError> {
        let mut file = Vec::new();
        Self::write(description, &mut weights, dtype, &mut |bytes| {
            file.extend(bytes);
            Ok(())
        })?;
        Ok(file)
    }

    /// Gives `sink` the bytes of a file whose matrices are stored as `dtype`. The same arguments give the same bytes.
    pub fn write(
        description: &Description,
        weights: &mut impl WeightSource,
        dtype: Dtype,
        sink: Sink,
    ) -> Result<(), FileError> {
        // The widest types go first, so that every tensor is aligned.
        let (matrices, vectors): (Vec<_>, Vec<_>) =
            Layout::flat(description.config).tensors().partition(|tensor| tensor.kind == Kind::Matrix);
        let quantized = if dtype == Dtype::Int8 { &matrices[..] } else { &[] };
        let items = description.items.as_ref().map(|ItemFilter(bytes)| bytes);

        let entry = |dtype: Dtype| move |&tensor: &Tensor| (tensor.to_string(), dtype.stored(), shape(tensor));
        let factors = |&tensor: &Tensor| {
            let len = |by_row| if by_row { tensor.rows } else { tensor.columns };
            FACTORS.map(|(factor, by_row)| (format!("{tensor}.{factor}"), Type::F32, vec![len(by_row)]))
        };
        let entries = (vectors.iter().map(entry(Dtype::F32)))
            .chain(quantized.iter().flat_map(factors))
            .chain(matrices.iter().map(entry(dtype)))
            .chain(items.map(|bytes| (ITEMS.to_string(), Type::U8, vec![bytes.len()])));
        let json = serde_json::to_string(&Versioned { format_version: FORMAT_VERSION, rest: description });
        sink(&safetensors_header((KEY, json.map_err(damaged)?), entries)?)?;

        for &tensor in &vectors {
            each_band(weights, tensor, |_, band| write_floats(band, Dtype::F32, tensor, sink))?;
        }
        for &tensor in quantized {
            let matrix = weights.quantized(tensor)?;
            write_floats(&[matrix.centers, matrix.spreads, matrix.scales].concat(), Dtype::F32, tensor, sink)?;
        }
        for &tensor in &matrices {
            match dtype {
                Dtype::Int8 => sink(cast_slice(&weights.quantized(tensor)?.levels))?,
                _ => each_band(weights, tensor, |_, band| write_floats(band, dtype, tensor, sink))?,
            }
        }
        items.map_or(Ok(()), |bytes| sink(bytes))
    }
}

impl Dtype {
    pub(crate) fn stored(self) -> Type {
        match self {
            Self::F32 => Type::F32,
            Self::F16 => Type::F16,
            Self::Bf16 => Type::BF16,
            Self::Int8 => Type::I8,
        }
    }

    /// Refuses values of `tensor` that would not be finite in this type.
    pub(crate) fn check_range(self, values: &[f32], tensor: Tensor) -> Result<(), FileError> {
        let greatest = match self {
            Self::F16 => f16::MAX.into(),
            Self::Bf16 => bf16::MAX.into(),
            Self::F32 | Self::Int8 => f32::MAX,
        };
        let out_of_range = || FileError::OutOfRange { tensor: tensor.to_string(), dtype: self };
        all_within(values, greatest).then_some(()).ok_or_else(out_of_range)
    }
}

/// `values` are from `tensor`.
pub fn write_floats(values: &[f32], dtype: Dtype, tensor: Tensor, sink: Sink) -> Result<(), FileError> {
    dtype.check_range(values, tensor)?;
    match dtype {
        Dtype::F16 => sink(cast_slice(Vec::<f16>::from_f32_slice(values).reinterpret_cast())),
        Dtype::Bf16 => sink(cast_slice(Vec::<bf16>::from_f32_slice(values).reinterpret_cast())),
        Dtype::F32 | Dtype::Int8 => sink(cast_slice(values)),
    }
}
