//! The replicas of one machine.
//!
//! Each takes whole sequences, so that its activations stay in its core's cache and the threads meet once a step.
//! Threads that are left over, with a small batch or a large model, split each replica's operations instead.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use gpt_kernels::{Cpu, Floats, Isa, Training};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::ranks::{Ranks, share};

/// Every replica has a gradient of its own. Together they hold at most this many numbers, if there are several.
const MOST_GRADIENT_NUMBERS: usize = 200_000_000;

/// Backends that work side by side.
pub struct Crew<B: Training> {
    backends: Vec<B>,
    pool: ThreadPool,
    pub(super) ranks: Ranks,
    /// Replaces each number by its sum over the ranks.
    pub(super) sum_over_ranks: SumOverRanks<B>,
}

type SumOverRanks<B> = fn(&mut B, Ranks, &mut Floats<B>);

impl Crew<Cpu<'static>> {
    /// Shares out `threads` for a model of `parameters` and batches of `batch` sequences.
    pub fn on_cpu(isa: Isa, threads: usize, parameters: usize, batch: usize) -> Result<Self> {
        let replicas = Self::replicas_for(threads, parameters, batch);
        Self::new((0..replicas).map(|_| Cpu::new(isa, threads / replicas)).collect())
    }

    /// The count whose busiest replica is done soonest. Of two such counts the larger is better.
    pub fn replicas_for(threads: usize, parameters: usize, batch: usize) -> usize {
        let most = threads.min(batch).min(MOST_GRADIENT_NUMBERS / parameters).max(1);
        // A thread that splits operations does less than one that has its own sequences.
        let time = |replicas: usize| batch.div_ceil(replicas) as f64 / ((threads / replicas) as f64).powf(0.75);
        (1..=most).rev().min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1)
    }
}

impl<B: Training> Crew<B> {
    /// A replica for each backend, of which there must be at least one.
    pub fn new(backends: Vec<B>) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(backends.len()).build().context("cannot start threads")?;
        Ok(Self { backends, pool, ranks: Ranks::default(), sum_over_ranks: |_, _, _| {} })
    }

    /// Makes it one of several crews, which each take a share of every batch. What a trainer or a scorer does with a
    /// batch or its loss, all of them must then do.
    pub fn among(self, ranks: Ranks, sum_over_ranks: SumOverRanks<B>) -> Self {
        Self { ranks, sum_over_ranks, ..self }
    }

    pub(super) fn len(&self) -> usize {
        self.backends.len()
    }

    /// An error, if a device has stopped working.
    pub fn check(&self) -> Result<()> {
        self.backends.iter().find_map(|backend| backend.fault()).map_or(Ok(()), |fault| bail!("{fault}"))
    }

    /// The backend for what is done once.
    pub fn lead(&mut self) -> &mut B {
        &mut self.backends[0]
    }

    /// Each replica's share of `count` things, as even as can be.
    pub(super) fn shares(&self, count: usize) -> Vec<Range<usize>> {
        (0..self.len()).map(|replica| share(count, replica, self.len())).collect()
    }

    /// Gives the first job to the first replica, and so on.
    pub(super) fn each<Job: Send, Output: Send>(
        &mut self,
        jobs: impl IntoIterator<Item = Job>,
        work: impl Fn(&mut B, Job) -> Output + Sync,
    ) -> Vec<Output> {
        let assigned: Vec<_> = self.backends.iter_mut().zip(jobs).collect();
        if assigned.len() == 1 {
            return assigned.into_iter().map(|(backend, job)| work(backend, job)).collect();
        }
        self.pool.install(|| assigned.into_par_iter().map(|(backend, job)| work(backend, job)).collect())
    }

    /// Gives each job to whichever replica is free, so a job's result must not depend on who does it.
    pub(super) fn share_out<Job: Send>(&mut self, jobs: Vec<Job>, work: impl Fn(&mut B, Job) + Sync) {
        let queue = Mutex::new(jobs.into_iter());
        let next = || queue.lock().ok()?.next();
        self.each(0..self.len(), |backend, _| backend.side_by_side(std::iter::from_fn(next), &work));
    }
}

/// Cuts `buffer` into the given ranges, which must rise and not overlap.
pub(super) fn pieces<T: gpt_kernels::Buffer + ?Sized>(
    mut buffer: &mut T,
    ranges: impl IntoIterator<Item = Range<usize>>,
) -> Vec<&mut T> {
    let (mut pieces, mut passed) = (Vec::new(), 0);
    for range in ranges {
        let (piece, rest) = buffer.split_mut(range.end - passed);
        pieces.push(piece.split_mut(range.start - passed).1);
        (buffer, passed) = (rest, range.end);
    }
    pieces
}
