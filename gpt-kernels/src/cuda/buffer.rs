//! Memory on the card, as references that the borrow checker understands and that nobody can read.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::driver::Heap;
use crate::Buffer;

/// Elements on the card. A reference to it holds the card's address and their count, and points to no bytes.
///
/// An odd address marks numbers that are held in bf16, from the address before it on.
#[repr(transparent)]
pub struct Slice<T> {
    element: PhantomData<T>,
    count: [()],
}

impl<T> Slice<T> {
    fn at<'a>(tagged: u64, len: usize) -> &'a mut Self {
        const { assert!(size_of::<T>() == 4, "a GPU's buffers hold 32-bit words") };
        let start = core::ptr::without_provenance_mut::<()>(tagged as usize);
        // SAFETY: the value has no bytes and an alignment of 1, so any address but 0 is valid, and none that is
        // given here is 0.
        unsafe { &mut *(core::ptr::slice_from_raw_parts_mut(start, len) as *mut Self) }
    }

    pub(super) fn tagged(&self) -> u64 {
        self.count.as_ptr().addr() as u64
    }

    pub(super) fn is_bf16(&self) -> bool {
        self.tagged() % 2 == 1
    }

    /// For what takes only whole words.
    pub(super) fn address(&self) -> u64 {
        assert!(!self.is_bf16(), "this buffer must not be narrowed");
        self.tagged()
    }

    fn cut<'a>(&self, Range { start, end }: Range<usize>) -> &'a mut Self {
        assert!(start <= end && end <= self.count.len(), "{start}..{end} is not within {}", self.count.len());
        Self::at(self.tagged() + start as u64 * if self.is_bf16() { 2 } else { 4 }, end - start)
    }
}

impl<T: Send + Sync> Buffer for Slice<T> {
    fn len(&self) -> usize {
        self.count.len()
    }

    fn part(&self, range: Range<usize>) -> &Self {
        self.cut(range)
    }

    fn split_mut(&mut self, middle: usize) -> (&mut Self, &mut Self) {
        (self.cut(0..middle), self.cut(middle..self.len()))
    }

    fn narrow(&mut self) -> &mut Self {
        Self::at(self.tagged() | 1, self.len())
    }
}

/// A [`Slice`] that owns its memory.
pub struct Owned<T> {
    /// Nothing, if it is empty or the card has failed.
    memory: Option<(u64, Arc<Heap>)>,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Owned<T> {
    pub(super) fn new(memory: Option<(u64, Arc<Heap>)>, len: usize) -> Self {
        Self { memory, len, element: PhantomData }
    }

    fn address(&self) -> u64 {
        const NOWHERE: u64 = 256;
        self.memory.as_ref().map_or(NOWHERE, |(address, _)| *address)
    }
}

impl<T> Deref for Owned<T> {
    type Target = Slice<T>;

    fn deref(&self) -> &Slice<T> {
        Slice::at(self.address(), self.len)
    }
}

impl<T> DerefMut for Owned<T> {
    fn deref_mut(&mut self) -> &mut Slice<T> {
        Slice::at(self.address(), self.len)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Some((address, heap)) = &self.memory {
            heap.give_up(*address);
        }
    }
}
