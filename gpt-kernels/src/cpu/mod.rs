//! The CPU backend.
//!
//! `forward` and `backward` implement the two traits: they cut each operation into parts for the team. The other
//! modules are the kernels that do a part.

mod activation;
mod attention;
#[cfg(feature = "training")]
mod backward;
mod cache;
mod dropout;
mod elementwise;
mod encoding;
mod forward;
mod int8;
mod loss;
mod matmul;
mod norm;
#[cfg(feature = "training")]
mod optimizer;
mod pack;
#[cfg(feature = "alloc")]
mod quantized;
mod rotary;
#[cfg_attr(not(feature = "threads"), path = "solo.rs")]
mod team;
mod tile;
mod view;

pub use dropout::dropout_keeps;
#[cfg(feature = "cuda")]
pub use dropout::threshold_and_gain;
pub use loss::{greatest, into_odds};
use team::Team;
#[cfg(feature = "alloc")]
pub use {pack::pack, quantized::Quantized};

use crate::simd::LANES;
use crate::{Format, Heads, Isa, Memory};

/// The least work, in multiply-adds, that is worth handing to another thread: a few microseconds, since a
/// handover between distant cores takes two.
const LEAST_SHARE: usize = 96 * 1024;
/// What an element of an elementwise operation costs, in multiply-adds.
const ELEMENT_COST: usize = 16;
/// What reading a word of weights costs, or a key's and a value's number. With few rows, it is more than multiplying.
const READ_COST: usize = 8;

/// The CPU as a [`Backend`](crate::Backend): an instruction set, a team of threads and their scratch memory.
///
/// Its results do not depend on the number of threads.
pub struct Cpu<'a> {
    isa: Isa,
    team: Team,
    /// Of attention without a cache.
    attention_format: Format,
    scratch: Memory<'a>,
    /// The packed right factor of a product of two activations.
    right_factor: Option<Memory<'a>>,
    /// Muon's intermediate matrices.
    iterates: Option<Memory<'a>>,
}

impl<'a> Cpu<'a> {
    /// A backend whose scratch memory grows as operations need it. Without the `threads` feature it has one thread.
    #[cfg(feature = "alloc")]
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self::with_scratch(isa, threads, Memory::owned(0))
    }

    /// A backend that allocates nothing more, for inference within the bounds given to [`Self::scratch_len`].
    pub fn with_scratch(isa: Isa, threads: usize, scratch: Memory<'a>) -> Self {
        Self {
            isa,
            team: Team::new(threads),
            attention_format: Format::F32,
            scratch,
            right_factor: None,
            iterates: None,
        }
    }

    /// The scratch that f32, f16, bf16 and int8 weights of up to `inputs` columns need, for `rows` tokens at a time
    /// and a cache of `capacity`.
    pub fn scratch_len(threads: usize, rows: usize, capacity: usize, heads: Heads, inputs: usize) -> usize {
        let rounded_rows = rows * int8::rounded_row_len(inputs.min(matmul::BLOCK_DEPTH));
        threads.max(1) * attention::scores_len(rows.max(heads.group()), capacity).max(rounded_rows)
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// How many of `units` each thread should take, when each costs `cost` multiply-adds.
    fn share(&self, units: usize, cost: usize) -> usize {
        let parts = (units.saturating_mul(cost) / LEAST_SHARE).clamp(1, self.team.threads());
        units.div_ceil(parts).max(1)
    }

    /// Does `work` on each part, of which there must be no more than threads, with `len` numbers of scratch each.
    fn each_with_scratch<Part: Send>(
        &mut self,
        parts: impl Iterator<Item = Part>,
        len: usize,
        work: impl Fn(Part, &mut [f32]) + Sync,
    ) {
        let len = len.next_multiple_of(LANES);
        let mut scratch = self.scratch.reserve(len * self.team.threads());
        let parts = parts.map(|part| (part, scratch.split_off_mut(..len).expect("a thread for each part")));
        self.team.each(parts, |(part, scratch)| work(part, scratch));
    }
}
