//! The loop of a run: step, evaluate, save, and end well whatever ends it.
//!
//! Every rank runs it. They take each turn together, so whatever one of them learns alone is first shared.

use std::ops::ControlFlow::{self, Break, Continue};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpt_kernels::Training;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::engine::Trainer;
use crate::keeper::Keeper;
use crate::plan::Plan;
use crate::setup::Setup;
use crate::show::Console;
use crate::snapshot::Snapshot;
use crate::windows::{Batches, predicted};

/// How long a run that was told to stop may still measure its last model.
const GRACE: Duration = Duration::from_secs(3);
/// Reading the loss leaves a GPU idle, so between evaluations it is read only this often.
const GPU_LOSS_INTERVAL: Duration = Duration::from_secs(1);

/// How a run ended that had no error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It did all that was asked.
    Finished,
    /// The signal of this number stopped it, and its state is saved.
    Interrupted(u8),
}

/// Why the steps stopped.
enum Stop {
    Done { tokens_per_second: f64 },
    Signal,
    NotFinite,
}

/// The mean losses of one evaluation.
#[derive(Clone, Copy)]
struct Losses {
    train: f64,
    validation: f64,
}

/// The batches of this process's steps, and the time that those have taken.
struct StepProgress<'a> {
    batches: Batches<'a>,
    token_count: usize,
    elapsed: Duration,
}

impl StepProgress<'_> {
    fn compute_tokens_per_second(&self) -> f64 {
        if self.token_count == 0 { 0.0 } else { self.token_count as f64 / self.elapsed.as_secs_f64() }
    }
}

pub struct Run<'a, B: Training> {
    pub setup: &'a Setup<'a>,
    pub trainer: Trainer<B>,
    /// The lead's.
    pub keeper: Option<Keeper<'a>>,
    pub console: &'a Console,
    /// The step of the last evaluation.
    pub evaluated: Option<usize>,
    /// The number of the signal that asked this rank for a stop, or 0.
    pub signal: Arc<AtomicUsize>,
}

/// From here on Ctrl-C and SIGTERM only leave their numbers.
pub fn catch_signals() -> Result<Arc<AtomicUsize>> {
    let signal = Arc::new(AtomicUsize::new(0));
    for number in [SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(number, Arc::clone(&signal), number as usize)?;
    }
    Ok(signal)
}

impl<'a, B: Training> Run<'a, B> {
    pub fn complete(mut self) -> Result<Ending> {
        let (stop, steps) = (self.take_steps()?, self.trainer.steps_done());
        self.console.stop();
        let (ending, kept) = match stop {
            Stop::Done { tokens_per_second } => {
                self.trainer.retire();
                (Ending::Finished, self.keep(|keeper, _| keeper.finish(steps, tokens_per_second)))
            }
            Stop::Signal => (Ending::Interrupted(self.signal()), self.pause()),
            Stop::NotFinite => (Ending::Finished, self.keep(|keeper, _| keeper.give_up(steps))),
        };
        let reported = self.keep(|keeper, _| keeper.report());
        kept.and(reported).map(|()| ending)
    }

    fn take_steps(&mut self) -> Result<Stop> {
        let Setup { corpus, plan, .. } = self.setup;
        let batches = Batches::new(corpus, plan.recipe, plan.context());
        let mut progress = StepProgress { batches, token_count: 0, elapsed: Duration::ZERO };
        self.console.start(self.trainer.steps_done(), plan.recipe.steps);
        loop {
            let step = self.trainer.steps_done();
            let flow = if self.evaluated < Some(step) && self.is_evaluated(step) {
                match self.evaluate()? {
                    Break(stop) => Break(stop),
                    Continue(losses) if plan.machine.gpu.is_some() => {
                        self.record_while_training(losses, &mut progress)?
                    }
                    Continue(losses) => {
                        self.keep(|keeper, trainer| keeper.record(trainer, losses.train, losses.validation))?;
                        self.train_interval(&mut progress)?
                    }
                }
            } else {
                if self.is_save_due() {
                    self.keep(Keeper::save_state)?;
                }
                self.train_interval(&mut progress)?
            };
            if let Break(stop) = flow {
                return Ok(stop);
            }
        }
    }

    /// Has the lead sample and save a snapshot on another thread, while the GPU trains on. Training waits for that
    /// thread at the next evaluation, so saves stay in order and none is skipped.
    fn record_while_training(&mut self, losses: Losses, progress: &mut StepProgress) -> Result<ControlFlow<Stop>> {
        let ranks = self.setup.plan.machine.ranks;
        let mut snapshot = ranks.on_lead(|| Snapshot::from_trainer(&mut self.trainer))?;
        let mut keeper = self.keeper.take();
        let record_snapshot = || match (&mut keeper, &mut snapshot) {
            (Some(keeper), Some(snapshot)) => keeper.record(snapshot, losses.train, losses.validation),
            _ => Ok(()),
        };
        let flow = thread::scope(|scope| {
            let recorder = thread::Builder::new().spawn_scoped(scope, record_snapshot)?;
            let mut flow = self.train_interval(progress)?;
            while flow.is_continue()
                && !self.is_evaluated(self.trainer.steps_done())
                && ranks.any(!recorder.is_finished())
            {
                flow = self.train_interval(progress)?;
            }
            ranks.agree(recorder.join().unwrap_or_else(|panic| resume_unwind(panic))).map(|()| flow)
        });
        self.keeper = keeper;
        flow
    }

    /// Unless the run is over, takes steps until the loss is to be read: one on the CPU, and on a GPU all up to the next
    /// evaluation, signal or [`GPU_LOSS_INTERVAL`].
    fn train_interval(&mut self, progress: &mut StepProgress) -> Result<ControlFlow<Stop>> {
        let plan = &self.setup.plan;
        let first_step = self.trainer.steps_done();
        if first_step == plan.recipe.steps {
            return Ok(Break(Stop::Done { tokens_per_second: progress.compute_tokens_per_second() }));
        } else if self.signal() != 0 {
            return Ok(Break(Stop::Signal));
        }

        let started = Instant::now();
        loop {
            self.trainer.step(&progress.batches.at(self.trainer.steps_done()));
            self.trainer.crew().check()?;
            let step = self.trainer.steps_done();
            self.console.step(step);
            if plan.machine.gpu.is_none()
                || self.is_evaluated(step)
                || plan.machine.ranks.any(self.signal.load(Relaxed) != 0 || started.elapsed() >= GPU_LOSS_INTERVAL)
            {
                break;
            }
        }
        let loss = self.trainer.batch_loss();
        self.trainer.crew().check()?;
        let step_count = self.trainer.steps_done() - first_step;
        progress.elapsed += started.elapsed();
        progress.token_count += step_count * plan.step_tokens();
        self.console.pace(loss, step_count, progress.compute_tokens_per_second());
        Ok(if loss.is_finite() { Continue(()) } else { Break(Stop::NotFinite) })
    }

    /// An evaluation that a signal cuts short is done again on resuming.
    fn evaluate(&mut self) -> Result<ControlFlow<Stop, Losses>> {
        let Setup { train_part, validation, .. } = self.setup;
        let [train_loss, val_loss] =
            [train_part, validation].map(|windows| self.mean_loss(windows, |run| run.signal() != 0));
        let (Some(train_loss), Some(val_loss)) = (train_loss, val_loss) else { return Ok(Break(Stop::Signal)) };
        let is_finite = train_loss.is_finite() && val_loss.is_finite() && self.trainer.has_finite_weights();
        self.trainer.crew().check()?;
        if self.setup.plan.machine.ranks.any(!is_finite) {
            return Ok(Break(Stop::NotFinite));
        }
        self.evaluated = Some(self.trainer.steps_done());
        Ok(Continue(Losses { train: train_loss, validation: val_loss }))
    }

    /// The state comes first, since whoever sent the signal may not wait.
    fn pause(&mut self) -> Result<()> {
        self.keep(Keeper::pause)?;
        let (ranks, is_untrained, began) =
            (self.setup.plan.machine.ranks, self.trainer.steps_done() == 0, Instant::now());
        match self.mean_loss(&self.setup.validation, |_| ranks.any(is_untrained || began.elapsed() > GRACE)) {
            Some(val_loss) => self.keep(|keeper, trainer| keeper.offer(trainer, val_loss)),
            None => Ok(()),
        }
    }

    /// Nothing, if it is stopped between two parts of the windows.
    fn mean_loss(&mut self, windows: &[Vec<u32>], is_stopped: impl Fn(&Self) -> bool) -> Option<f64> {
        let Plan { machine, micro_batch, .. } = &self.setup.plan;
        let passes = if machine.gpu.is_some() { 1 } else { machine.threads };
        let parts = windows.chunks(4 * machine.ranks.count * passes * micro_batch);
        let total: Option<f64> = parts.map(|part| (!is_stopped(self)).then(|| self.trainer.total_loss(part))).sum();
        Some(total? / predicted(windows) as f64)
    }

    /// Has the lead do `work`, while the others wait to hear how it went.
    fn keep(&mut self, work: impl FnOnce(&mut Keeper<'a>, &mut Trainer<B>) -> Result<()>) -> Result<()> {
        let outcome = self.keeper.as_mut().map_or(Ok(()), |keeper| work(keeper, &mut self.trainer));
        self.setup.plan.machine.ranks.agree(outcome)
    }

    fn is_evaluated(&self, step: usize) -> bool {
        step.is_multiple_of(self.setup.plan.eval_every) || step == self.setup.plan.recipe.steps
    }

    fn is_save_due(&self) -> bool {
        self.setup.plan.machine.ranks.any(self.keeper.as_ref().is_some_and(Keeper::is_save_due))
    }

    /// The signal that has asked any rank for a stop, or 0.
    fn signal(&self) -> u8 {
        self.setup.plan.machine.ranks.greatest(self.signal.load(Relaxed) as u64) as u8
    }
}
