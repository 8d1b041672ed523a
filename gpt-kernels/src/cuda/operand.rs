//! The operands of a matmul, and how weights are packed for it.

use core::ops::Range;

use super::Cuda;
use super::arguments::{Matrix, PANEL, Rows, Storage, TaggedPointer, int};
use super::launch::PACK;
use crate::{Buffer, Format};

/// One side of a matmul, which reduces over the *depth* for each *index* of this side and each of the other.
#[derive(Clone, Copy, PartialEq)]
pub struct MatmulOperand {
    pub matrix: Matrix,
    /// Whether its indices are columns.
    pub is_transposed: bool,
}

impl MatmulOperand {
    pub fn from_rows(rows: Rows) -> Self {
        Self { matrix: Matrix::of(rows), is_transposed: false }
    }

    pub fn from_columns(rows: Rows) -> Self {
        Self::from_rows(rows).transpose()
    }

    /// An index for each output. To train in bf16 they are plain rows. Any other format is as the CPU packs it.
    pub fn from_weights(crate::Matrix { packed, outputs, inputs, format }: crate::Matrix<Cuda>) -> Self {
        assert!(packed.len() >= get_packed_len(format, outputs, inputs));
        assert!(packed.address().is_multiple_of(16));
        if format == Format::Bf16Dot {
            return Self::from_rows(view_bf16_rows(TaggedPointer::from_buffer(packed), outputs, inputs));
        }
        let storage = Storage::of(format);
        let matrix = Matrix {
            data: packed.address(),
            rows: int(inputs),
            columns: int(outputs),
            row_stride: int(PANEL),
            panel_stride: int(get_panel_format(format).panel_len(inputs) * 4 / storage.bytes()),
            storage,
            is_aligned: 1,
        };
        Self { matrix, is_transposed: true }
    }

    pub fn transpose(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// It must be row-major.
    pub fn slice(self, indices: Range<usize>, depth: Range<usize>) -> Self {
        let (rows, columns) = if self.is_transposed { (depth, indices) } else { (indices, depth) };
        let offset = (rows.start * self.matrix.row_stride as usize + columns.start) * self.matrix.storage.bytes();
        let data = self.matrix.data + offset as u64;
        Self { matrix: Matrix { data, rows: int(rows.len()), columns: int(columns.len()), ..self.matrix }, ..self }
    }

    /// The number of indices, and the depth.
    pub fn shape(self) -> (usize, usize) {
        let (rows, columns) = (self.matrix.rows as usize, self.matrix.columns as usize);
        if self.is_transposed { (columns, rows) } else { (rows, columns) }
    }

    /// Whether its tiles can be copied as they are, 16 bytes at a time, for a matmul in `storage`.
    pub fn is_aligned_as(self, storage: Storage) -> bool {
        self.matrix.storage == storage && self.matrix.is_aligned == 1
    }
}

fn get_panel_format(format: Format) -> Format {
    if format == Format::I16Dot { Format::F32 } else { format }
}

/// Rows of bf16, each padded to 16 bytes.
pub fn view_bf16_rows(data: TaggedPointer, count: usize, width: usize) -> Rows {
    Rows::strided(data.with_bf16(true), count, width, width.next_multiple_of(PACK))
}

/// Both passes read the same copy.
pub fn get_packed_len(format: Format, outputs: usize, inputs: usize) -> usize {
    match format {
        Format::Bf16Dot => outputs * inputs.next_multiple_of(PACK) / 2,
        _ => get_panel_format(format).packed_len(outputs, inputs),
    }
}
