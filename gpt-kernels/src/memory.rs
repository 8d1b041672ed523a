//! Host memory: owned and aligned, or lent by the caller.

use core::ops::{Deref, DerefMut};

/// A zeroed heap buffer that starts on a cache line, so that no vector load straddles two.
#[cfg(feature = "alloc")]
pub struct Aligned<T> {
    padded: alloc::vec::Vec<T>,
    start: usize,
}

#[cfg(feature = "alloc")]
impl<T: bytemuck::Pod> Aligned<T> {
    /// `len` zeros.
    pub fn zeros(len: usize) -> Self {
        Self::try_zeros(len).expect("the system grants the memory")
    }

    /// `len` zeros, unless the system refuses them.
    pub fn try_zeros(len: usize) -> Option<Self> {
        const LINE: usize = 64;
        let mut padded = bytemuck::try_zeroed_vec::<T>(len.checked_add(LINE)?).ok()?;
        let start = padded.as_ptr().align_offset(LINE).min(LINE);
        padded.truncate(start + len);
        #[cfg(all(feature = "threads", target_os = "linux"))]
        prefer_huge_pages(bytemuck::cast_slice_mut(&mut padded));
        Some(Self { padded, start })
    }
}

/// A training step walks over more small pages than the processor can keep the addresses of.
#[cfg(all(feature = "threads", target_os = "linux"))]
#[allow(unsafe_code)]
fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = bytes.as_ptr().align_offset(HUGE_PAGE);
    if let Some(pages) = bytes.get_mut(skipped..).filter(|pages| pages.len() >= HUGE_PAGE) {
        // SAFETY: the range is ours, and this advice changes neither its contents nor its protection.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(feature = "alloc")]
impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.padded[self.start..]
    }
}

#[cfg(feature = "alloc")]
impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.padded[self.start..]
    }
}

/// Working memory, from the caller or from the heap.
#[non_exhaustive]
pub enum Memory<'a> {
    /// The caller's, of a fixed size.
    Borrowed(&'a mut [f32]),
    /// On the heap.
    #[cfg(feature = "alloc")]
    Owned(Aligned<f32>),
}

impl Memory<'_> {
    /// `len` zeros on the heap.
    #[cfg(feature = "alloc")]
    pub fn owned(len: usize) -> Self {
        Self::Owned(Aligned::zeros(len))
    }

    /// The first `len` elements, holding anything. Owned memory grows to fit; borrowed memory must fit.
    pub(crate) fn reserve(&mut self, len: usize) -> &mut [f32] {
        #[cfg(feature = "alloc")]
        if matches!(self, Self::Owned(owned) if owned.len() < len) {
            *self = Self::owned(len);
        }
        &mut self[..len]
    }
}

impl Deref for Memory<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Borrowed(borrowed) => borrowed,
            #[cfg(feature = "alloc")]
            Self::Owned(owned) => owned,
        }
    }
}

impl DerefMut for Memory<'_> {
    fn deref_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Borrowed(borrowed) => borrowed,
            #[cfg(feature = "alloc")]
            Self::Owned(owned) => owned,
        }
    }
}
