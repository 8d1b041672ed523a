//! Working memory. Every step gets the same addresses, as replaying its graph requires.

use std::vec::Vec;

use super::arguments::TaggedPointer;
use super::{Cuda, Owned};
use crate::Buffer;

/// In elements, as are the next two. Allocations start on 256 bytes, as cuBLASLt's workspace must.
const ALIGNMENT: usize = 64;
const MIN_CHUNK_LEN: usize = 8 << 20;
/// Deferred work is flushed once it holds this much.
const MAX_RETAINED_LEN: usize = 64 << 20;

/// A bump allocator over chunks that are never freed.
#[derive(Default)]
pub struct Arena {
    chunks: Vec<Owned<f32>>,
    cursor: Cursor,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    chunk_index: usize,
    offset: usize,
    allocated_len: usize,
}

impl Cuda {
    /// Returns `len` uninitialized elements, which stay reserved until the next [`Self::flush`] outside a job.
    pub(super) fn allocate_scratch(&mut self, len: usize) -> TaggedPointer {
        let len = len.next_multiple_of(ALIGNMENT);
        let Arena { chunks, cursor } = &mut self.arena;
        while chunks.get(cursor.chunk_index).is_some_and(|chunk| cursor.offset + len > chunk.len()) {
            cursor.chunk_index += 1;
            cursor.offset = 0;
        }
        if cursor.chunk_index == chunks.len() {
            chunks.push(self.queue.allocate_zeros(len.max(MIN_CHUNK_LEN)));
        }
        let start = TaggedPointer::from_buffer(&*chunks[cursor.chunk_index]).skip(cursor.offset);
        cursor.offset += len;
        cursor.allocated_len += len;
        start
    }

    /// Lends `len` uninitialized elements to the launches that `queue_work` queues. None of them may be deferred.
    pub(super) fn with_temporary<T>(
        &mut self,
        len: usize,
        queue_work: impl FnOnce(&mut Self, TaggedPointer) -> T,
    ) -> T {
        let cursor = self.arena.cursor;
        let temporary = self.allocate_scratch(len);
        let result = queue_work(self, temporary);
        // The launches of concurrent jobs are interleaved.
        if !self.queue.schedule.is_in_job() {
            self.arena.cursor = cursor;
        }
        result
    }

    /// Queues the deferred work and frees its scratch. Every operation that may read or overwrite a weight's gradient
    /// starts with this. Adding to one needs no flush.
    pub(super) fn flush(&mut self) {
        if !self.queue.schedule.is_in_job() {
            self.queue.schedule.flush();
            self.arena.cursor = Cursor::default();
        }
    }

    /// Bounds the scratch that deferred work and jobs hold. It must be called between operations.
    pub(super) fn flush_if_full(&mut self) {
        if self.arena.cursor.allocated_len > MAX_RETAINED_LEN {
            self.flush();
        }
    }
}
