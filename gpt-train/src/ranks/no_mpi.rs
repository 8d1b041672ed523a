//! Without the `mpi` feature there is only ever one rank.

use anyhow::{Result, bail};

use super::{Ranks, launched};

/// This process's membership of its job.
pub struct Job {
    /// Its place.
    pub ranks: Ranks,
}

impl Job {
    /// Refuses to be one of several ranks, which would each train alone onto the same file.
    pub fn join() -> Result<Self> {
        if let Some((2.., variable)) = launched() {
            bail!(
                "{variable} says that this is one of several ranks, but gpt-train was built without MPI: install it \
                 with --features mpi, or unset {variable} to train on each rank alone"
            );
        }
        Ok(Self { ranks: Ranks::default() })
    }

    /// There is no other rank to end.
    pub fn abort(&self) {}
}

const ALONE: &str = "only several ranks exchange anything";

pub fn sum_each(_: &mut [f32]) {
    unreachable!("{ALONE}")
}

pub fn sum(_: f64) -> f64 {
    unreachable!("{ALONE}")
}

pub fn greatest(_: u64) -> u64 {
    unreachable!("{ALONE}")
}

pub fn broadcast(_: &mut [u8], _: usize) {
    unreachable!("{ALONE}")
}
