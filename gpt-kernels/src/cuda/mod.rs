//! The backend for NVIDIA GPUs.
//!
//! An operation only appends launches to a `Queue`. The queue runs when it is submitted or a result is read, and
//! as one CUDA graph if it has held the same launches before. The kernels are in `kernels/`.

mod arguments;
mod attention;
mod backward;
mod blas;
mod buffer;
mod card;
mod compile;
mod discovery;
mod disk_cache;
mod driver;
mod elementwise;
mod forward;
mod launch;
mod libraries;
mod linear;
mod loader;
mod matmul;
mod module;
mod nccl;
mod norm;
mod nvrtc;
mod operand;
mod optimizer;
mod queue;
mod schedule;
mod scratch;
mod search_path;
mod self_check;
mod sums;

use core::fmt;
use std::string::String;

pub use buffer::{Owned, Slice};
pub use card::{Card, Device};
pub use compile::assembler_reports;
use launch::Launch;
pub use nccl::{Invitation, load_nccl};
use queue::Queue;
use schedule::Work;
use scratch::Arena;
pub use self_check::Verdict;

use crate::Buffer;

/// Why a GPU cannot be used, or no longer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CudaError(String);

impl fmt::Display for CudaError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl core::error::Error for CudaError {}

type Result<T> = core::result::Result<T, CudaError>;

/// A GPU as a [`Backend`](crate::Backend).
///
/// After a failure it does nothing more, downloads give NaN, and [`fault`](crate::Backend::fault) says why.
pub struct Cuda {
    arena: Arena,
    min_blas_flop: u64,
    queue: Queue,
}

impl Cuda {
    /// The smallest bf16 matmul that goes to cuBLASLt by default. Below it, our kernel saves the launches of what it
    /// fuses, and a small model never pays for loading the library.
    pub const MIN_BLAS_FLOP: u64 = 1 << 32;

    /// Makes a backend on `card`.
    pub fn new(card: &Card) -> Result<Self> {
        Ok(Self { arena: Arena::default(), min_blas_flop: Self::MIN_BLAS_FLOP, queue: Queue::new(card)? })
    }

    /// Gives cuBLASLt, if it is installed, the bf16 matmuls of so many FLOP or more.
    pub fn with_blas_from(self, min_blas_flop: u64) -> Self {
        Self { min_blas_flop, ..self }
    }

    /// Makes it the `index`th of `count` backends, in as many processes, and waits for the others.
    pub fn meet(&mut self, invitation: Invitation, index: usize, count: usize) -> Result<()> {
        self.queue.card.context.enter()?;
        self.queue.peers = Some(nccl::Peers::meet(invitation, index, count)?);
        Ok(())
    }

    /// Replaces each number by its sum over the backends that it has met, all of which must call this.
    pub fn sum_with_peers(&mut self, numbers: &mut Slice<f32>) {
        self.flush();
        self.queue.sum_with_peers(numbers.address(), numbers.len());
    }

    /// How many kernels and cuBLASLt matmuls it has started one by one, and how many graphs.
    pub fn started(&self) -> (u64, u64) {
        self.queue.started
    }

    fn launch(&mut self, launch: Launch) {
        match launch.validate_grid() {
            Ok(()) if launch.is_empty() => {}
            Ok(()) => self.queue.push(Work::Kernel(launch)),
            Err(error) => self.queue.fail(error),
        }
    }
}
