//! Where weights come from when they are packed or written, a band of rows at a time.

use alloc::vec::Vec;

use gpt_kernels::Quantized;

use super::FileError;
use crate::{Error, Tensor};

/// Rows of a band: whole panels, and few enough to stay in cache.
const BAND_ROWS: usize = 64;

/// A model's weights, wherever they are. Its tensors are those of [`Layout::flat`](crate::Layout::flat).
pub trait WeightSource {
    /// Fills `values` with whole rows of `tensor`, from `first_row` on.
    fn read(&mut self, tensor: Tensor, first_row: usize, values: &mut [f32]) -> Result<(), FileError>;

    /// A matrix in int8.
    fn quantized(&mut self, tensor: Tensor) -> Result<Quantized<'_>, FileError> {
        quantize(self, tensor)
    }
}

/// A buffer with the flat layout.
impl WeightSource for &[f32] {
    fn read(&mut self, tensor: Tensor, first_row: usize, values: &mut [f32]) -> Result<(), FileError> {
        values.copy_from_slice(&self[tensor.range()][first_row * tensor.columns..][..values.len()]);
        Ok(())
    }
}

pub fn quantize<S: WeightSource + ?Sized>(source: &mut S, tensor: Tensor) -> Result<Quantized<'static>, FileError> {
    Ok(Quantized::new(&whole(source, tensor)?, tensor.columns))
}

pub fn whole<S: WeightSource + ?Sized>(source: &mut S, tensor: Tensor) -> Result<Vec<f32>, FileError> {
    let mut values = zeros(tensor.parameters())?;
    source.read(tensor, 0, &mut values).map(|()| values)
}

/// Gives `take` each band of `tensor`, with the number of its first row.
pub fn each_band(
    source: &mut impl WeightSource,
    tensor: Tensor,
    mut take: impl FnMut(usize, &[f32]) -> Result<(), FileError>,
) -> Result<(), FileError> {
    let mut band = zeros(BAND_ROWS.min(tensor.rows) * tensor.columns)?;
    (0..tensor.rows).step_by(BAND_ROWS).try_for_each(|first| {
        let band = &mut band[..BAND_ROWS.min(tensor.rows - first) * tensor.columns];
        source.read(tensor, first, band).and_then(|()| take(first, band))
    })
}

pub fn zeros(len: usize) -> Result<Vec<f32>, Error> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory(len.saturating_mul(size_of::<f32>())))
}
