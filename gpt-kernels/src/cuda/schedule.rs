//! Orders queued work, and merges independent launches of the same kernel into batches.

use core::mem::take;
use core::ops::Range;
use std::vec::Vec;

use super::blas;
use super::launch::Launch;

#[derive(Clone, PartialEq)]
pub enum Work {
    Kernel(Launch),
    Blas(blas::Matmul),
}

/// Work that may run in any order, so that launches of the same kernel can be merged.
#[derive(Default)]
struct Stage {
    work: Vec<Work>,
    /// The device addresses that it writes, where the order is not known to be free.
    targets: Vec<Range<u64>>,
}

impl Stage {
    fn add(&mut self, work: Work) {
        let is_merged = self.work.iter_mut().rev().any(|earlier| match (earlier, &work) {
            (Work::Kernel(earlier), Work::Kernel(launch)) => earlier.try_merge(launch),
            _ => false,
        });
        if !is_merged {
            self.work.push(work);
        }
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        self.targets.iter().any(|target| target.start < range.end && range.start < target.end)
    }

    fn drain_into(&mut self, list: &mut Vec<Work>) {
        list.append(&mut self.work);
        self.targets.clear();
    }
}

#[derive(Default)]
pub struct Schedule {
    list: Vec<Work>,
    /// Uploads and clears that come right after `list`.
    writes: Stage,
    /// Stage `i` holds the `i`th launch of each concurrent job.
    job_stages: Vec<Stage>,
    /// The current job's next stage, while there is a job.
    job_stage_index: Option<usize>,
    /// Additions to gradients, which nothing needs before the backward pass ends.
    deferred: Stage,
}

impl Schedule {
    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn is_in_job(&self) -> bool {
        self.job_stage_index.is_some()
    }

    pub fn push(&mut self, work: Work) {
        self.writes.drain_into(&mut self.list);
        let Some(index) = &mut self.job_stage_index else { return self.list.push(work) };
        if *index == self.job_stages.len() {
            self.job_stages.push(Stage::default());
        }
        self.job_stages[*index].add(work);
        *index += 1;
    }

    /// For work that writes `target` and reads nothing that other work writes.
    pub fn push_write(&mut self, work: Work, target: Range<u64>) {
        if self.is_in_job() {
            return self.push(work);
        }
        if self.writes.overlaps(&target) {
            self.writes.drain_into(&mut self.list);
        }
        self.writes.add(work);
        self.writes.targets.push(target);
    }

    /// For work that adds to `target`. It runs at the next [`Self::flush`] at the latest.
    pub fn defer(&mut self, work: Work, target: Range<u64>) {
        if self.deferred.overlaps(&target) {
            self.flush();
        }
        self.deferred.add(work);
        self.deferred.targets.push(target);
    }

    /// What is pushed from now on is independent of the jobs since the last [`Self::flush`].
    pub fn begin_job(&mut self) {
        self.job_stage_index = Some(0);
    }

    pub fn end_job(&mut self) {
        self.job_stage_index = None;
    }

    /// Makes all work so far come before any later work, except that consecutive writes may still merge.
    pub fn flush(&mut self) {
        for stage in self.job_stages.iter_mut().chain([&mut self.deferred]).filter(|stage| !stage.work.is_empty()) {
            self.writes.drain_into(&mut self.list);
            stage.drain_into(&mut self.list);
        }
    }

    pub fn take_list(&mut self) -> Vec<Work> {
        self.flush();
        self.writes.drain_into(&mut self.list);
        take(&mut self.list)
    }
}
