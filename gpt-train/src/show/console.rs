//! What a person sees on standard error. A terminal gets a progress bar as well as the lines.

use std::fmt::Display;
use std::io::{Write, stderr};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use gpt_core::Layout;
use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::Score;
use crate::corpus::{Corpus, Skipped};
use crate::events::{Evaluation, Outcome, Planned};
use crate::plan::Plan;

pub struct Console {
    bar: ProgressBar,
    /// As every rank is but the lead.
    is_silent: bool,
    /// A running mean of the batches' losses.
    loss: Mutex<Option<f64>>,
}

fn count(number: usize) -> HumanCount {
    HumanCount(number as u64)
}

impl Console {
    pub fn new(is_silent: bool) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len}  {msg}  {eta} left").expect("a valid template");
        Self { bar: ProgressBar::hidden().with_style(style), is_silent, loss: Mutex::new(None) }
    }

    /// A closed pipe is no reason to lose a run, so its errors are ignored.
    pub fn say(&self, line: impl Display) {
        if !self.is_silent {
            self.bar.suspend(|| writeln!(stderr(), "{line}")).ok();
        }
    }

    /// Explains why `--device auto` does not use a GPU that is present.
    pub fn report_cpu_fallback(&self, reason: &anyhow::Error) {
        self.say(format_args!("note: using the CPU, not the GPU: {reason:#}"));
    }

    pub fn plan(&self, plan: &Plan, planned: &Planned, corpus: &Corpus) {
        let (Plan { config, recipe, machine, .. }, unit) = (plan, planned.unit);
        let (train, validation, vocab) = (count(planned.train_tokens), count(planned.val_tokens), count(planned.vocab));
        self.say(format_args!("corpus    {train} {unit}s to train on, {validation} to validate on, {vocab} distinct"));
        let (files, Skipped { hidden, ignored, binary }) = (count(corpus.files.paths.len()), corpus.files.skipped);
        if files.0 > 1 || corpus.files.skipped != Skipped::default() {
            self.say(format_args!(
                "          files: {files} read; skipped {hidden} hidden, {ignored} ignored, {binary} binary"
            ));
        }
        if corpus.lines {
            self.say(format_args!("          {} items", count(corpus.item_count)));
        }
        if planned.scored_tokens + 1 < planned.val_tokens {
            let scored = count(planned.scored_tokens);
            self.say(format_args!("          validation uses a fixed, evenly spaced part of {scored} {unit}s"));
        }
        let shape = format!(
            "layers {}, heads {}, width {}, context {}",
            config.layers, config.heads, config.width, config.context
        );
        self.say(format_args!("model     {} parameters: {shape}", count(plan.parameters)));
        let (steps, tokens, epochs) = (count(recipe.steps), count(plan.step_tokens()), plan.epochs(corpus));
        self.say(format_args!(
            "training  {steps} steps of {tokens} tokens, {epochs:.1} epochs, dropout {}",
            recipe.dropout
        ));
        self.say(format_args!("machine   {machine}, {} products", planned.precision));
        if machine.ranks.count > 1 {
            let bytes = HumanCount((size_of::<f32>() * Layout::flat(*config).buffer_len()) as u64);
            self.say(format_args!(
                "          on each of {} ranks, which sum {bytes} bytes a step",
                machine.ranks.count
            ));
        }
    }

    pub fn start(&self, first_step: usize, steps: usize) {
        self.bar.set_length(steps as u64);
        self.bar.set_position(first_step as u64);
        self.bar.reset_eta();
        if !self.is_silent {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
    }

    pub fn step(&self, step: usize) {
        self.bar.set_position(step as u64);
    }

    /// `loss` is that of the last of `step_count` steps since the previous call.
    pub fn pace(&self, loss: f64, step_count: usize, tokens_per_second: f64) {
        let decay = 0.9_f64.powf(step_count as f64);
        let mut mean = self.loss.lock().unwrap_or_else(PoisonError::into_inner);
        let loss = mean.map_or(loss, |mean| decay * mean + (1.0 - decay) * loss);
        *mean = Some(loss);
        self.bar.set_message(format!("loss {loss:.3}  {} tokens/s", HumanCount(tokens_per_second as u64)));
    }

    pub fn evaluation(&self, evaluation: &Evaluation, with_samples: bool) {
        let Evaluation { step, train_loss, val_loss, seconds, samples, .. } = evaluation;
        self.say(format_args!("step {step:>6}  train {train_loss:.4}  validation {val_loss:.4}  {seconds:>6.1} s"));
        for sample in samples.iter().filter(|_| with_samples) {
            // A model may have learned the control characters that steer a terminal.
            let sample = sample.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}");
            self.say(format_args!("    | {}\n", sample.replace('\n', "\n    | ")));
        }
    }

    pub fn stop(&self) {
        self.bar.finish_and_clear();
    }

    pub fn outcome(&self, outcome: &Outcome, planned: &Planned, lines: bool, path: &Path) {
        let Outcome { val_loss, step, seconds, tokens_per_second, verdict, copying, .. } = outcome;
        let (speed, path) = (HumanCount(*tokens_per_second as u64), path.display());
        self.say(format_args!(
            "\n             loss {:>17}  bits a byte  perplexity",
            format!("bits a {}", planned.unit)
        ));
        for score in Score::table(planned.baselines, *val_loss) {
            self.say(format_args!(
                "{:8} {:>8.4} {:>17.3} {:>12.3} {:>11.2}",
                score.name,
                score.nats,
                score.bits(),
                planned.bits_per_byte(score.nats),
                score.perplexity()
            ));
        }
        self.say(format_args!("\nSaved {path} from step {step}, after {seconds:.1} s at {speed} tokens/s."));
        self.say(format_args!(
            "Of {} sampled characters, the longest run copied from the corpus is {}; {:.0}% of the {} are new.",
            count(copying.characters),
            copying.longest_run,
            100.0 * copying.new_share,
            if lines { "items" } else { "words" }
        ));
        self.say(verdict);
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.stop();
    }
}
