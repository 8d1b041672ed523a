//! The state of a run at one step, either in its trainer or copied to the host.

use std::convert::Infallible;
use std::io;

use anyhow::Result;
use gpt_core::{FileError, Tensor, WeightSource};
use gpt_kernels::Training;

use crate::engine::{State, Trainer};

/// What is needed to sample and to save a run.
pub trait StateSource: WeightSource {
    fn get_step(&self) -> usize;

    fn get_len(&self, state: State) -> usize;

    /// Calls `visit` with consecutive chunks of a buffer.
    fn visit_chunks(&mut self, state: State, visit: impl FnMut(&[f32]) -> io::Result<()>) -> io::Result<()>;

    /// Fails if the device has failed, in which case the values read so far are invalid.
    fn check_device(&mut self) -> Result<()>;
}

impl<B: Training> StateSource for Trainer<B> {
    fn get_step(&self) -> usize {
        self.steps_done()
    }

    fn get_len(&self, state: State) -> usize {
        self.len_of(state)
    }

    fn visit_chunks(&mut self, state: State, visit: impl FnMut(&[f32]) -> io::Result<()>) -> io::Result<()> {
        self.each_chunk(state, visit)
    }

    fn check_device(&mut self) -> Result<()> {
        self.crew().check()
    }
}

/// A host copy of a trainer's state. It is read from a GPU once, and saved while the GPU trains on.
pub struct Snapshot {
    step: usize,
    weights: Vec<f32>,
    moments: Vec<f32>,
}

impl Snapshot {
    /// The most numbers that it holds for each parameter: the weight, and AdamW's two moments.
    pub const MAX_NUMBERS_PER_PARAMETER: u64 = 3;

    pub fn from_trainer(trainer: &mut Trainer<impl Training>) -> Result<Self> {
        let weights = trainer.weights();
        let mut moments = Vec::with_capacity(trainer.len_of(State::Moments));
        trainer.each_chunk(State::Moments, |chunk| {
            moments.extend_from_slice(chunk);
            Ok::<(), Infallible>(())
        })?;
        trainer.crew().check()?;
        Ok(Self { step: trainer.steps_done(), weights, moments })
    }

    fn get_buffer(&self, state: State) -> &[f32] {
        match state {
            State::Weights => &self.weights,
            State::Moments => &self.moments,
        }
    }
}

impl StateSource for Snapshot {
    fn get_step(&self) -> usize {
        self.step
    }

    fn get_len(&self, state: State) -> usize {
        self.get_buffer(state).len()
    }

    fn visit_chunks(&mut self, state: State, mut visit: impl FnMut(&[f32]) -> io::Result<()>) -> io::Result<()> {
        visit(self.get_buffer(state))
    }

    fn check_device(&mut self) -> Result<()> {
        Ok(())
    }
}

impl WeightSource for Snapshot {
    fn read(&mut self, tensor: Tensor, first_row: usize, values: &mut [f32]) -> Result<(), FileError> {
        WeightSource::read(&mut self.weights.as_slice(), tensor, first_row, values)
    }
}
