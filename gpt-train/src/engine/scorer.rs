//! Measures a model's loss on a crew.

use gpt_core::{Config, Keep, Weights};
use gpt_kernels::{Buffer, Floats, Training};

use super::crew::Crew;
use super::worker::Worker;

/// A crew with the memory for its passes.
pub struct Scorer<B: Training> {
    pub(super) crew: Crew<B>,
    pub(super) workers: Vec<Worker<B>>,
    /// The most tokens that one pass predicts.
    pub(super) rows: usize,
}

impl<B: Training> Scorer<B> {
    /// For windows that predict up to `rows` tokens. A pass takes as many of them as fit in that.
    pub fn new(crew: Crew<B>, config: &Config, rows: usize) -> Self {
        Self::keeping(Keep::Nothing, crew, config, rows)
    }

    /// About how many bytes each replica of [`Self::new`] takes.
    pub fn memory_needed(config: &Config, rows: usize) -> u64 {
        size_of::<f32>() as u64 * Worker::<B>::memory_len(config, rows, Keep::Nothing) as u64
    }

    pub(super) fn keeping(keep: Keep, mut crew: Crew<B>, config: &Config, rows: usize) -> Self {
        let workers = crew.each(0..crew.len(), |backend, _| Worker::new(backend, config, rows, keep));
        Self { crew, workers, rows }
    }

    /// Its replicas.
    pub fn crew(&mut self) -> &mut Crew<B> {
        &mut self.crew
    }

    /// The summed loss, in nats, of every token but the first of each window. Dropout is off.
    pub fn total_loss(&mut self, weights: &Weights<B>, windows: &[Vec<u32>]) -> f64 {
        let (rows, windows) = (self.rows, &windows[self.crew.ranks.share(windows.len())]);
        let jobs = self.workers.iter_mut().zip(self.crew.shares(windows.len()));
        let totals = self.crew.each(jobs, |backend, (worker, share)| {
            let windows = &windows[share];
            let mut losses = backend.zeros(windows.iter().map(|window| window.len() - 1).sum());
            let mut rest = &mut *losses;
            for windows in
                windows.chunk_by(|a, b| a.len() == b.len()).flat_map(|alike| alike.chunks(rows / (alike[0].len() - 1)))
            {
                let (losses, after) = rest.split_mut(windows.len() * (windows[0].len() - 1));
                worker.pass(backend, weights, windows, losses, None);
                rest = after;
            }
            sum(backend, &losses)
        });
        self.crew.ranks.sum(totals.into_iter().sum())
    }
}

pub fn read<B: Training>(backend: &mut B, buffer: &Floats<B>) -> Vec<f32> {
    let mut values = vec![0.0; buffer.len()];
    backend.download(&mut values, buffer);
    values
}

pub fn sum<B: Training>(backend: &mut B, buffer: &Floats<B>) -> f64 {
    read(backend, buffer).into_iter().map(f64::from).sum()
}
