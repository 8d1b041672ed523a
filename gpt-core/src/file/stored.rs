//! One of the layout's tensors, as the bytes of a file.

use alloc::vec;
use alloc::vec::Vec;

use bytemuck::cast_slice;
use gpt_kernels::Quantized;
use half::{bf16, f16};
use safetensors::Dtype as Type;

use super::archive::{Entries, shape};
use super::error::{FileError, damaged};
use crate::{Dtype, Kind, Tensor};

/// What an int8 matrix has beside its levels, with whether that is as long as a column rather than as a row.
pub const FACTORS: [(&str, bool); 3] = [("centers", false), ("spreads", false), ("scales", true)];

pub enum Stored<'a> {
    /// One after the other, as queries, keys and values are.
    Runs(Vec<Run<'a>>),
    /// `[inputs, outputs]`, as in GPT-2's `Conv1D`.
    Transposed(Run<'a>),
    Int8 {
        levels: &'a [i8],
        factors: Vec<Run<'a>>,
    },
}

/// Floating-point numbers, which need not be aligned. With no bytes they are zeros.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    dtype: Dtype,
    len: usize,
    bytes: &'a [u8],
}

impl<'a> Run<'a> {
    pub fn take(entries: &mut Entries<'a>, name: &str, shape: &[usize]) -> Result<Self, FileError> {
        let entry = entries.take(name, shape)?;
        let dtype = match entry.kind {
            Type::F32 => Dtype::F32,
            Type::F16 => Dtype::F16,
            Type::BF16 => Dtype::Bf16,
            other => return Err(damaged(format_args!("the tensor {name} has the unsupported type {other}"))),
        };
        Ok(Self { dtype, len: shape.iter().product(), bytes: entry.bytes })
    }

    pub fn zeros(len: usize) -> Self {
        Self { dtype: Dtype::F32, len, bytes: &[] }
    }

    fn read(self, first: usize, values: &mut [f32]) {
        fn decode<const N: usize>(values: &mut [f32], bytes: &[[u8; N]], value: impl Fn([u8; N]) -> f32) {
            values.iter_mut().zip(bytes).for_each(|(slot, bytes)| *slot = value(*bytes));
        }
        let halves = || &self.bytes.as_chunks().0[first..];
        match self.dtype {
            _ if self.bytes.is_empty() => values.fill(0.0),
            Dtype::F16 => decode(values, halves(), |bytes| f16::from_le_bytes(bytes).to_f32_const()),
            Dtype::Bf16 => decode(values, halves(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
            _ => decode(values, &self.bytes.as_chunks().0[first..], f32::from_le_bytes),
        }
    }
}

impl<'a> Stored<'a> {
    /// From this toolkit's own file.
    pub fn take(entries: &mut Entries<'a>, tensor: Tensor) -> Result<Self, FileError> {
        let name = alloc::format!("{tensor}");
        if tensor.kind != Kind::Matrix || entries.0.get(&name).is_none_or(|entry| entry.kind != Type::I8) {
            return Ok(Self::Runs(vec![Run::take(entries, &name, &shape(tensor))?]));
        }
        let levels = cast_slice(entries.take(&name, &shape(tensor))?.bytes);
        let factors = FACTORS.iter().map(|&(factor, by_row)| {
            Run::take(entries, &alloc::format!("{name}.{factor}"), &[if by_row { tensor.rows } else { tensor.columns }])
        });
        Ok(Self::Int8 { levels, factors: factors.collect::<Result<_, _>>()? })
    }

    pub fn dtype(&self) -> Dtype {
        match self {
            Self::Runs(runs) => common_dtype(runs.iter().map(|run| run.dtype)),
            Self::Transposed(run) => run.dtype,
            Self::Int8 { .. } => Dtype::Int8,
        }
    }

    /// Fills `values` with whole rows, from `first_row` on.
    pub fn read(&self, tensor: Tensor, first_row: usize, values: &mut [f32]) -> Result<(), FileError> {
        match self {
            Self::Runs(runs) => {
                let (mut skipped, mut rest) = (first_row * tensor.columns, &mut *values);
                for run in runs {
                    let (part, after) = rest.split_at_mut(run.len.saturating_sub(skipped).min(rest.len()));
                    run.read(skipped.min(run.len), part);
                    (skipped, rest) = (skipped.saturating_sub(run.len), after);
                }
            }
            Self::Transposed(run) => read_transposed(*run, tensor, first_row, values),
            Self::Int8 { .. } => self.quantized(tensor)?.into_iter().for_each(|matrix| matrix.widen(values, first_row)),
        }
        finite(values, tensor)
    }

    /// Nothing, unless it is int8.
    pub fn quantized(&self, tensor: Tensor) -> Result<Option<Quantized<'a>>, FileError> {
        let Self::Int8 { levels, factors } = self else { return Ok(None) };
        let factor = |index: usize| {
            let mut values = vec![0.0; factors[index].len];
            factors[index].read(0, &mut values);
            finite(&values, tensor).map(|()| values)
        };
        Ok(Some(Quantized { centers: factor(0)?, spreads: factor(1)?, scales: factor(2)?, levels: (*levels).into() }))
    }
}

/// Sixteen columns at a time, so that each line of the cache that is written is written whole.
fn read_transposed(run: Run, tensor: Tensor, first_row: usize, values: &mut [f32]) {
    const STRIP: usize = 16;
    let rows = values.len() / tensor.columns;
    let mut strip = vec![0.0; STRIP * rows];
    for first in (0..tensor.columns).step_by(STRIP) {
        let width = STRIP.min(tensor.columns - first);
        for (column, values) in (first..first + width).zip(strip.chunks_exact_mut(rows)) {
            run.read(column * tensor.rows + first_row, values);
        }
        for (row, values) in values.chunks_exact_mut(tensor.columns).enumerate() {
            values[first..first + width].iter_mut().enumerate().for_each(|(at, value)| *value = strip[at * rows + row]);
        }
    }
}

/// The one type of all, or else f32.
pub fn common_dtype(dtypes: impl Iterator<Item = Dtype>) -> Dtype {
    dtypes.reduce(|a, b| if a == b { a } else { Dtype::F32 }).unwrap_or(Dtype::F32)
}

fn finite(values: &[f32], tensor: Tensor) -> Result<(), FileError> {
    let not_finite = || damaged(format_args!("the tensor {tensor} holds a number that is not finite"));
    all_within(values, f32::MAX).then_some(()).ok_or_else(not_finite)
}

/// It has no early exit, so that it vectorizes.
pub fn all_within(values: &[f32], greatest: f32) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= greatest))
}
