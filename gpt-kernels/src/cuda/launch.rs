//! A kernel launch with its arguments, and batches of tasks that share one launch.

use std::borrow::Cow;
use std::format;
use std::vec::Vec;

use bytemuck::{NoUninit, bytes_of, cast_slice};

use super::module::{KernelName, Module};
use super::{CudaError, Result};

/// The threads of a block in elementwise kernels.
pub const BLOCK: usize = 256;
/// The elements that a thread processes at a time.
pub const PACK: usize = 8;

/// The layout of `Batch` in `batch.cuh`.
const MAX_TASKS: usize = 64;
const BATCH_BYTES: usize = 4_096;
const BATCH_HEADER_BYTES: usize = MAX_TASKS * size_of::<u32>();

/// The blocks that give a thread to each pack of `row_count` rows of `width`, as the kernels' `ThreadCoord` finds them.
pub fn count_blocks(row_count: usize, width: usize) -> usize {
    (row_count * width.div_ceil(PACK)).div_ceil(BLOCK)
}

/// An entry point of a module.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub module: Module,
    pub name: KernelName,
    /// Whether its source has a `DECLARE_SHARED` for it.
    pub has_dynamic_shared: bool,
}

#[derive(Clone, PartialEq)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub threads: usize,
    /// Each is at its type's alignment. In a batch they are the tasks.
    arguments: Vec<u8>,
    /// In a batch, the end of each task's blocks.
    block_ends: Vec<u32>,
}

impl Launch {
    pub fn new(module: Module, name: KernelName, grid: [usize; 3], threads: usize) -> Self {
        let kernel = Kernel { module, name, has_dynamic_shared: false };
        Self { kernel, grid, threads, arguments: Vec::with_capacity(192), block_ends: Vec::new() }
    }

    /// A launch with a thread for each pack of `row_count` rows of `width`.
    pub fn for_packs(module: Module, name: KernelName, row_count: usize, width: usize) -> Self {
        Self::new(module, name, [count_blocks(row_count, width), 1, 1], BLOCK)
    }

    /// Appends an argument.
    pub fn with<T: NoUninit>(mut self, argument: T) -> Self {
        self.arguments.resize(self.arguments.len().next_multiple_of(align_of::<T>()), 0);
        self.arguments.extend_from_slice(bytes_of(&argument));
        self
    }

    /// Makes it a batch of one task, for a kernel whose only parameter is a `Batch`.
    pub fn with_task<T: NoUninit>(mut self, task: T) -> Self {
        self.block_ends.push(self.grid[0] as u32);
        self.with(task)
    }

    pub fn with_dynamic_shared(mut self) -> Self {
        self.kernel.has_dynamic_shared = true;
        self
    }

    /// Appends the tasks of `other`, if both are batches of the same kernel and they fit. They then run concurrently.
    pub fn try_merge(&mut self, other: &Self) -> bool {
        let fits = self.block_ends.len() + other.block_ends.len() <= MAX_TASKS
            && BATCH_HEADER_BYTES + self.arguments.len() + other.arguments.len() <= BATCH_BYTES;
        if self.block_ends.is_empty() || !fits || self.kernel != other.kernel {
            return false;
        }
        let first_block = self.grid[0] as u32;
        self.block_ends.extend(other.block_ends.iter().map(|end| first_block + end));
        self.arguments.extend_from_slice(&other.arguments);
        self.grid[0] += other.grid[0];
        true
    }

    /// The kernel's parameters, as the driver takes them.
    pub fn encode_parameters(&self) -> Cow<'_, [u8]> {
        if self.block_ends.is_empty() {
            return Cow::Borrowed(&self.arguments);
        }
        let mut batch = cast_slice(&self.block_ends).to_vec();
        batch.resize(BATCH_HEADER_BYTES, 0);
        batch.extend_from_slice(&self.arguments);
        batch.resize(BATCH_BYTES, 0);
        Cow::Owned(batch)
    }

    pub fn is_empty(&self) -> bool {
        self.grid.contains(&0)
    }

    pub fn validate_grid(&self) -> Result<()> {
        let [x, y, z] = self.grid;
        if x > i32::MAX as usize || y.max(z) > u16::MAX.into() {
            let name = self.kernel.name;
            return Err(CudaError(format!(
                "the model or the batch is too large: {name:?} needs a {x} x {y} x {z} grid"
            )));
        }
        Ok(())
    }
}
