//! The structs that kernels take, byte for byte as `kernels/` declares them.

use core::ops::Range;

use bytemuck::NoUninit;

use super::launch::{Launch, PACK};
use super::module::{Elements, KernelName, Module};
use super::{Cuda, Slice};
use crate::{Activation, Buffer, Format};

/// The columns of a panel.
pub const PANEL: usize = 16;

/// A size, as the kernels hold it. [`Cuda::MOST_ELEMENTS`] keeps models and passes within that.
pub fn int(size: usize) -> i32 {
    size.try_into().expect("no tensor has 2³¹ elements")
}

impl Cuda {
    /// The most elements of any one tensor, and of any activation of one pass.
    pub const MOST_ELEMENTS: usize = i32::MAX as usize - 4_096;
}

/// Of whole words, or null.
pub fn pointer<'a, T: 'a>(buffer: impl Into<Option<&'a Slice<T>>>) -> u64 {
    buffer.into().map_or(0, Slice::address)
}

/// A tagged address, as [`Slice`] has it, or null.
#[derive(Clone, Copy, Default, PartialEq, NoUninit)]
#[repr(C)]
pub struct TaggedPointer(pub u64);

impl TaggedPointer {
    pub fn from_buffer<'a>(buffer: impl Into<Option<&'a Slice<f32>>>) -> Self {
        Self(buffer.into().map_or(0, Slice::tagged))
    }

    pub fn is_bf16(self) -> bool {
        self.0 % 2 == 1
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn address(self) -> u64 {
        self.0 & !1
    }

    pub fn with_bf16(self, is_bf16: bool) -> Self {
        Self(self.0 | u64::from(is_bf16))
    }

    pub fn skip(self, count: usize) -> Self {
        Self(self.0 + (count * self.storage().bytes()) as u64)
    }

    pub fn storage(self) -> Storage {
        if self.is_bf16() { Storage::Bf16 } else { Storage::F32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit)]
#[repr(u32)]
pub enum Storage {
    F32,
    Bf16,
    F16,
    Int8,
}

impl Storage {
    /// A GPU gains nothing by int16, and keeps f32 for it.
    pub fn of(format: Format) -> Self {
        match format {
            Format::F32 | Format::I16Dot => Self::F32,
            Format::Bf16 | Format::Bf16Dot => Self::Bf16,
            Format::F16 => Self::F16,
            Format::I8Dot => Self::Int8,
        }
    }

    /// Of what strides count, which in int8 is words.
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Bf16 | Self::F16) { 2 } else { 4 }
    }
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Rows {
    pub data: TaggedPointer,
    pub count: i32,
    pub width: i32,
    pub group: i32,
    pub stride: i32,
}

impl Rows {
    pub fn strided(data: TaggedPointer, count: usize, width: usize, stride: usize) -> Self {
        Self { data, count: int(count), width: int(width), group: 1, stride: int(stride) }
    }

    /// The whole of `buffer`.
    pub fn of(buffer: &Slice<f32>, width: usize) -> Self {
        assert!(buffer.len().is_multiple_of(width));
        Self::strided(TaggedPointer::from_buffer(buffer), buffer.len() / width, width, width)
    }

    /// The whole of `buffer`, as `count` rows that may have padding.
    pub fn padded(buffer: &Slice<f32>, count: usize, width: usize) -> Self {
        assert!(buffer.len().is_multiple_of(count) && buffer.len() / count >= width);
        Self::strided(TaggedPointer::from_buffer(buffer), count, width, buffer.len() / count)
    }

    /// Each of the heads in `range` is a row.
    pub fn of_heads(qkv: &Slice<f32>, heads: crate::Heads, range: Range<usize>) -> Self {
        assert!(range.end * heads.size <= heads.qkv_width());
        let (tokens, group) = (Self::of(qkv, heads.qkv_width()), int(range.len()));
        let data = tokens.data.skip(range.start * heads.size);
        Self { data, count: tokens.count * group, width: int(heads.size), group, ..tokens }
    }

    pub fn shape(self) -> (usize, usize) {
        (self.count as usize, self.width as usize)
    }

    /// Whether every row starts on 16 bytes and is padded to whole packs.
    pub fn is_aligned(self) -> bool {
        let row_stride = if self.group == 1 { self.stride } else { self.width };
        self.data.address().is_multiple_of(16) && ((row_stride | self.stride) as usize).is_multiple_of(PACK)
    }

    /// What a kernel may assume about these rows and `others`, which must have the same type.
    pub fn get_elements(self, others: &[Self]) -> Elements {
        let is_bf16 = self.data.is_bf16();
        assert!(others.iter().all(|other| other.data.is_bf16() == is_bf16), "these buffers must have one type");
        Elements { is_bf16, is_aligned: self.is_aligned() && others.iter().all(|other| other.is_aligned()) }
    }

    /// A launch with a thread for each pack.
    pub fn launch(self, module: Module, name: KernelName) -> Launch {
        Launch::for_packs(module, name, self.count as usize, self.width as usize)
    }
}

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct BatchPositions {
    starts: u64,
    length: i32,
    stride: i32,
}

impl BatchPositions {
    pub fn of(crate::Span { length, start }: crate::Span<Cuda>, rows: usize) -> Self {
        assert!(rows.is_multiple_of(length), "the rows must be whole sequences");
        assert!(start.len() == 1 || start.len() >= rows / length);
        Self { starts: pointer(start), length: int(length), stride: (start.len() > 1).into() }
    }
}

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Rope {
    pub cos_sin_cache: u64,
    pub positions: BatchPositions,
}

impl Rope {
    pub fn new(cos_sin_cache: &Slice<f32>, span: crate::Span<Cuda>, row_count: usize) -> Self {
        Self { cos_sin_cache: pointer(cos_sin_cache), positions: BatchPositions::of(span, row_count) }
    }
}

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Dropout {
    keys: u64,
    threshold: i32,
    gain: f32,
    site: u32,
    length: i32,
}

impl Dropout {
    pub fn of(dropout: Option<crate::Dropout<Cuda>>, rows: usize) -> Self {
        let Some(crate::Dropout { rate, site, keys }) = dropout else { return Self::default() };
        assert!(rows.is_multiple_of(keys.len()));
        let (threshold, gain) = crate::cpu::threshold_and_gain(rate);
        // The CPU rounds each hash to f32 before comparing, which moves it by at most 64.
        let lowest_candidate = (threshold as i32).saturating_sub(64);
        let threshold = (lowest_candidate..=i32::MAX).find(|&hash| hash as f32 >= threshold).unwrap_or(i32::MAX);
        Self { keys: pointer(keys), threshold, gain, site, length: int(rows / keys.len()) }
    }

    pub fn is_none(self) -> bool {
        self.keys == 0
    }
}

#[derive(Clone, Copy, PartialEq, NoUninit)]
#[repr(C)]
pub struct Matrix {
    pub data: u64,
    pub rows: i32,
    pub columns: i32,
    pub row_stride: i32,
    pub panel_stride: i32,
    pub storage: Storage,
    pub is_aligned: u32,
}

impl Matrix {
    pub fn of(Rows { data, count, width, stride, .. }: Rows) -> Self {
        let storage = data.storage();
        let data = data.address();
        let is_aligned = (data | (stride as usize * storage.bytes()) as u64).is_multiple_of(16).into();
        Self { data, rows: count, columns: width, row_stride: stride, panel_stride: int(PANEL), storage, is_aligned }
    }
}

/// The activation that an [`Epilogue`] is compiled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fusion {
    None,
    Activate(Activation),
    ActivateBackward(Activation),
}

/// `epilogue.cuh` says what it computes.
#[derive(Clone, Copy, Default, PartialEq, NoUninit)]
#[repr(C)]
pub struct Epilogue {
    pub out: TaggedPointer,
    pub addend: TaggedPointer,
    pub preactivation: TaggedPointer,
    pub bias: u64,
    pub rows: i32,
    pub columns: i32,
    pub stride: i32,
    pub alpha: f32,
    pub beta: f32,
    pub padding: u32,
}

impl Epilogue {
    /// `out = sums`.
    pub fn overwrite(Rows { data, count, width, stride, .. }: Rows) -> Self {
        Self { out: data, rows: count, columns: width, stride, alpha: 1.0, ..Self::default() }
    }

    /// `out += sums`.
    pub fn accumulate(out: Rows) -> Self {
        Self { addend: out.data, beta: 1.0, ..Self::overwrite(out) }
    }

    pub fn shape(self) -> (usize, usize) {
        (self.rows as usize, self.columns as usize)
    }

    pub fn is_aligned(self) -> bool {
        [self.out, self.addend, self.preactivation].iter().all(|&data| self.view_rows(data).is_aligned())
    }

    /// The device addresses of `out`.
    pub fn get_target(self) -> Range<u64> {
        self.out.address()..self.out.skip(self.rows as usize * self.stride as usize).address()
    }

    /// It must have no `preactivation`.
    pub fn slice(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let skip = |data: TaggedPointer, count| if data.is_null() { data } else { data.skip(count) };
        let offset = rows.start * self.stride as usize + columns.start;
        Self {
            out: skip(self.out, offset),
            addend: skip(self.addend, offset),
            bias: skip(TaggedPointer(self.bias), columns.start).0,
            rows: int(rows.len()),
            columns: int(columns.len()),
            ..self
        }
    }

    /// The rows of `out`, or of a buffer that is laid out as it is.
    pub fn view_rows(self, data: TaggedPointer) -> Rows {
        Rows { data, count: self.rows, width: self.columns, group: 1, stride: self.stride }
    }
}
