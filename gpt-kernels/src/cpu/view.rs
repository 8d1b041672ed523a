//! Row-major matrices inside larger ones.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::Range;

/// A matrix whose rows are `stride` apart.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// From the first element to the end of the buffer.
    pub data: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

impl<'a> View<'a> {
    #[inline]
    pub fn new(data: &'a [f32], columns: usize) -> Self {
        Self { data, rows: whole_rows(data.len(), columns), columns, stride: columns }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.data[row * self.stride..][..self.columns]
    }

    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        Self { data: &self.data[range.start * self.stride..], rows: range.len(), ..self }
    }

    #[inline]
    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.columns);
        Self { data: &self.data[range.start..], columns: range.len(), ..self }
    }
}

/// A writable matrix whose rows are `stride` apart. It can be cut by columns, which a slice cannot.
///
/// It alone may touch the `columns` elements from each `start + row * stride`, for `'a`.
pub struct ViewMut<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a view is an exclusive borrow of its elements, as `&mut [f32]` is.
unsafe impl Send for ViewMut<'_> {}

impl<'a> ViewMut<'a> {
    #[inline]
    pub fn new(data: &'a mut [f32], columns: usize) -> Self {
        let rows = whole_rows(data.len(), columns);
        Self { start: data.as_mut_ptr(), rows, columns, stride: columns, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn height(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row is one of this view's, and stays borrowed with it.
        unsafe { core::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }

    /// `ROWS` rows from `row` on, each with the `width` elements from `column` on.
    #[inline(always)]
    pub fn block<const ROWS: usize>(&mut self, row: usize, column: usize, width: usize) -> [&mut [f32]; ROWS] {
        assert!(row < self.rows && ROWS <= self.rows - row && column <= self.columns && width <= self.columns - column);
        let (start, stride) = (self.start.wrapping_add(row * self.stride + column), self.stride);
        // SAFETY: these are parts of different rows of this view, and stay borrowed with it.
        core::array::from_fn(|row| unsafe { core::slice::from_raw_parts_mut(start.add(row * stride), width) })
    }

    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { borrow: PhantomData, ..*self }
    }

    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        Self { start: self.start.wrapping_add(range.start * self.stride), rows: range.len(), ..self }
    }

    #[inline]
    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.columns);
        Self { start: self.start.wrapping_add(range.start), columns: range.len(), ..self }
    }

    #[inline]
    pub fn split_columns(self, middle: usize) -> (Self, Self) {
        (Self { ..self }.columns(0..middle), Self { ..self }.columns(middle..self.columns))
    }

    /// Bands of `size` rows, with the rows that each holds.
    pub fn row_chunks(self, size: usize) -> impl Iterator<Item = (Range<usize>, Self)> {
        ranges(self.rows, size).map(move |range| (range.clone(), Self { ..self }.rows(range)))
    }

    /// Strips of `size` columns, with the columns that each holds.
    pub fn column_chunks(self, size: usize) -> impl Iterator<Item = (Range<usize>, Self)> {
        ranges(self.columns, size).map(move |range| (range.clone(), Self { ..self }.columns(range)))
    }

    pub fn clear(&mut self) {
        (0..self.rows).for_each(|row| self.row(row).fill(0.0));
    }
}

/// `0..len` in disjoint pieces of `size`. The last may be shorter.
#[inline]
pub fn ranges(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

#[inline]
fn whole_rows(len: usize, columns: usize) -> usize {
    assert!(len.is_multiple_of(columns), "{len} numbers are not rows of {columns}");
    len / columns
}
