//! Walks over rows, a vector at a time.

use super::LANES;

/// Runs the body for each vector of the first `$len` numbers of some rows. In the body, each row's name stands for
/// its piece. The body is compiled twice: for whole vectors, with no bounds check or mask, and for a ragged end.
/// Bare metal has room for it only once.
///
/// A row may also be an `Option` of one, or a `usize`, which becomes that number plus the piece's start.
macro_rules! for_vectors {
    ($len:expr, |$($row:ident),+| $body:expr) => {{
        use $crate::simd::{LANES, Row};
        let len: usize = $len;
        let is_once = $crate::simd::IS_BARE_METAL;
        for index in 0..if is_once { len.div_ceil(LANES) } else { len / LANES } {
            $(let $row = if is_once && index == len / LANES { $row.ragged_end(len) } else { $row.vector(len, index) };)+
            $body;
        }
        if !is_once && !len.is_multiple_of(LANES) {
            $(let $row = $row.ragged_end(len);)+
            $body;
        }
    }};
}

pub(crate) use for_vectors;

/// What `for_vectors` can walk over.
pub trait Row {
    fn vector(self, len: usize, index: usize) -> Self;
    fn ragged_end(self, len: usize) -> Self;
}

impl Row for &[f32] {
    #[inline(always)]
    fn vector(self, len: usize, index: usize) -> Self {
        &self[..len].as_chunks::<LANES>().0[index]
    }

    #[inline(always)]
    fn ragged_end(self, len: usize) -> Self {
        self[..len].as_chunks::<LANES>().1
    }
}

impl Row for &mut [f32] {
    #[inline(always)]
    fn vector(self, len: usize, index: usize) -> Self {
        &mut self[..len].as_chunks_mut::<LANES>().0[index]
    }

    #[inline(always)]
    fn ragged_end(self, len: usize) -> Self {
        self[..len].as_chunks_mut::<LANES>().1
    }
}

impl Row for Option<&[f32]> {
    #[inline(always)]
    fn vector(self, len: usize, index: usize) -> Self {
        Some(self?.vector(len, index))
    }

    #[inline(always)]
    fn ragged_end(self, len: usize) -> Self {
        Some(self?.ragged_end(len))
    }
}

impl Row for usize {
    #[inline(always)]
    fn vector(self, _: usize, index: usize) -> Self {
        self + index * LANES
    }

    #[inline(always)]
    fn ragged_end(self, len: usize) -> Self {
        self + len / LANES * LANES
    }
}
