//! The processes of one job, which `mpiexec` or Slurm starts with the same command line.
//!
//! Each method that joins something from all ranks must be called by all of them, in the same order.

#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
pub use mpi::Job;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Where launchers put the number of ranks: Open MPI; MPICH and Intel MPI; MVAPICH; `srun`.
const SIZE_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// This process's place in its job. The first rank *leads*: only it prints and writes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Ranks {
    pub index: usize,
    pub count: usize,
    /// Among the ranks of this machine.
    pub local_index: usize,
    pub local_count: usize,
}

impl Default for Ranks {
    fn default() -> Self {
        Self { index: 0, count: 1, local_index: 0, local_count: 1 }
    }
}

/// An error that every rank has, so that they can end in order. Any other must end the job by force.
#[derive(Debug)]
pub struct Agreed(String);

impl fmt::Display for Agreed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Agreed {}

/// How many ranks a launcher says that it started, and the variable that says so.
fn launched() -> Option<(usize, &'static str)> {
    let size = |name| Some((std::env::var(name).ok()?.parse().ok()?, name));
    let place = || Some((std::env::var("PMIX_RANK").ok()?.parse::<usize>().ok()? + 1, "PMIX_RANK"));
    SIZE_VARIABLES.into_iter().find_map(size).or_else(place)
}

/// The part of `count` things that is the `index`th of `parts` as even as can be.
pub fn share(count: usize, index: usize, parts: usize) -> Range<usize> {
    (count * index).div_ceil(parts)..(count * (index + 1)).div_ceil(parts)
}

impl Ranks {
    /// Whether it is the first.
    pub fn leads(self) -> bool {
        self.index == 0
    }

    /// This rank's share of `count` things.
    pub fn share(self, count: usize) -> Range<usize> {
        share(count, self.index, self.count)
    }

    /// Replaces each number by its sum over the ranks.
    pub fn sum_each(self, numbers: &mut [f32]) {
        if self.count > 1 {
            mpi::sum_each(numbers);
        }
    }

    /// The sum over the ranks.
    pub fn sum(self, number: f64) -> f64 {
        if self.count > 1 { mpi::sum(number) } else { number }
    }

    /// The greatest over the ranks.
    pub fn greatest(self, number: u64) -> u64 {
        if self.count > 1 { mpi::greatest(number) } else { number }
    }

    /// Returns the minimum over the ranks.
    pub fn compute_min(self, number: u64) -> u64 {
        const LIMIT: u64 = i64::MAX as u64;
        LIMIT - self.greatest(LIMIT - number.min(LIMIT))
    }

    /// Whether it holds on any rank.
    pub fn any(self, holds: bool) -> bool {
        self.greatest(holds.into()) == 1
    }

    /// The longest over the ranks.
    pub fn longest(self, time: Duration) -> Duration {
        Duration::from_micros(self.greatest(time.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    /// Replaces `bytes` by the lead's, which are as many.
    pub fn spread(self, bytes: &mut [u8]) {
        if self.count > 1 {
            mpi::broadcast(bytes, 0);
        }
    }

    /// The `value` of the rank `from`.
    pub fn of_rank<T: Serialize + DeserializeOwned>(self, from: usize, value: T) -> Result<T> {
        if self.count == 1 {
            return Ok(value);
        }
        let mut json = if self.index == from { serde_json::to_vec(&value)? } else { Vec::new() };
        json.resize(self.greatest(json.len() as u64) as usize, 0);
        mpi::broadcast(&mut json, from);
        if self.index == from { Ok(value) } else { Ok(serde_json::from_slice(&json)?) }
    }

    /// Fails on every rank if it failed on any, with the error of the first of those.
    pub fn agree<T>(self, outcome: Result<T>) -> Result<T> {
        // Counted from the end, the first rank that failed is the greatest.
        let first =
            self.count - self.greatest(if outcome.is_ok() { 0 } else { (self.count - self.index) as u64 }) as usize;
        if self.count == 1 || first == self.count {
            return outcome;
        }
        let message = self.of_rank(first, outcome.err().map(|error| format!("{error:#}")))?.unwrap_or_default();
        Err(anyhow!(Agreed(if first == 0 { message } else { format!("on rank {first}: {message}") })))
    }

    /// Has the lead alone do `work`. All fail if it does.
    pub fn on_lead<T>(self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.agree(self.leads().then(work).transpose())
    }

    /// Refuses ranks for which any field of the object `own` is not the lead's, and names the first such field.
    pub fn ensure_same(self, own: Value) -> Result<()> {
        // As text, numbers come through unrounded.
        let own = Vec::from_iter(
            own.as_object().into_iter().flatten().map(|(name, value)| (name.clone(), value.to_string())),
        );
        let leads = self.of_rank(0, own.clone())?;
        self.agree(own.iter().zip(leads).try_for_each(|((name, own), (_, leads))| {
            ensure!(*own == leads, "{name} is not the same as on rank 0: {own} here, and {leads} there");
            Ok(())
        }))
    }
}
