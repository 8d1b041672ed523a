//! What a run keeps of its steps: samples, the best model, the state and the report. Of several ranks, the lead does.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gpt_core::{Description, Image, ModelFile};
use gpt_kernels::Training;
use serde_json::json;

use crate::copying::Copying;
use crate::engine::Trainer;
use crate::events::{Evaluation, Event, Outcome};
use crate::plan::Plan;
use crate::setup::Setup;
use crate::show::{Console, Verdict, report};
use crate::snapshot::StateSource;
use crate::store::{Best, Checkpoint, Outputs, Progress, Spool};

/// The state is saved at each evaluation, and at least this often.
const SAVE_EVERY: Duration = Duration::from_secs(120);
/// The lengths of the samples at an evaluation and at the end.
const SHORT_SAMPLE: usize = 200;
const LAST_SAMPLE: usize = 600;

pub struct Keeper<'a> {
    setup: &'a Setup<'a>,
    description: Description,
    fingerprint: u64,
    progress: Progress,
    outputs: Outputs<'a>,
    console: &'a Console,
    /// When this process started, and the seconds that the run had taken by then.
    clock: (Instant, f64),
    last_saved: Instant,
}

impl<'a> Keeper<'a> {
    pub fn new(
        setup: &'a Setup,
        progress: Progress,
        outputs: Outputs<'a>,
        console: &'a Console,
        started: Instant,
    ) -> Self {
        let (description, fingerprint) = (setup.description(), setup.corpus.fingerprint());
        let (clock, last_saved) = ((started, progress.seconds), Instant::now());
        Self { setup, description, fingerprint, progress, outputs, console, clock, last_saved }
    }

    pub fn is_save_due(&self) -> bool {
        self.last_saved.elapsed() >= SAVE_EVERY
    }

    /// Samples, saves and shows a model with these losses.
    pub fn record(&mut self, source: &mut impl StateSource, train_loss: f64, val_loss: f64) -> Result<()> {
        let (Setup { flags, corpus, plan, planned, prompts, .. }, step) = (self.setup, source.get_step());
        let image = Image::pack(plan.config, corpus.tokenizer.get(), self.setup.sample_dtype(), source);
        source.check_device()?;
        let image = image?;
        let samples =
            prompts.iter().map(|prompt| self.setup.sample(&image, prompt, SHORT_SAMPLE)).collect::<Result<_>>()?;
        drop(image);
        let (bits_per_byte, seconds) = (planned.bits_per_byte(val_loss), self.seconds());
        let evaluation = Evaluation { step, train_loss, val_loss, bits_per_byte, seconds, samples };
        self.progress.evaluations.push(evaluation.clone());

        let (is_best, keep_all) = (self.is_best(val_loss), flags.keep_all);
        let file = (is_best || keep_all).then(|| self.model_file(source, val_loss)).transpose()?;
        if let Some(file) = file.as_ref().filter(|_| keep_all) {
            self.outputs.save_model_of_step(file, step)?;
        }
        if is_best {
            self.progress.best = Some(Best { step, val_loss, file });
        }
        self.save_state(source)?;
        // An untrained model takes the place of an earlier file only if the run ends with nothing better.
        if is_best && step > 0 {
            self.save_best()?;
        }
        self.console.evaluation(&evaluation, !flags.sample_prompt.is_empty());
        self.outputs.log(Event::Eval(evaluation))
    }

    pub fn save_state(&mut self, source: &mut impl StateSource) -> Result<()> {
        let (Plan { config, recipe, eval_every, most_scored, .. }, planned) = (&self.setup.plan, &self.setup.planned);
        (self.progress.seconds, self.progress.time) =
            (self.seconds(), self.setup.flags.recipe.time.or(self.progress.time));
        let checkpoint = Checkpoint {
            config: *config,
            recipe: *recipe,
            eval_every: *eval_every,
            corpus: (self.fingerprint, planned.train_tokens + planned.val_tokens),
            step: source.get_step(),
            progress: self.progress.clone(),
            most_scored: *most_scored,
            vocabulary: Some(self.description.tokenizer.clone()),
            tokenizer: self.setup.origin.0.clone(),
            init: self.setup.origin.1.clone(),
            device: self.setup.plan.machine.get_resume_device(),
        };
        self.outputs.save_state(&checkpoint, source)?;
        self.last_saved = Instant::now();
        Ok(())
    }

    /// Saves a run that was told to stop.
    pub fn pause(&mut self, trainer: &mut Trainer<impl Training>) -> Result<()> {
        self.save_state(trainer)?;
        let (step, command) = (trainer.steps_done(), self.setup.flags.command_line(&["--resume"], &["--resume"]));
        self.console.say(format_args!("Stopped at step {step}, and saved the state. To go on:\n  {command}"));
        Ok(())
    }

    /// Writes a paused run's model for use, if it is better. It does not count as the best: an unbroken run would
    /// never have measured it.
    pub fn offer(&mut self, trainer: &mut Trainer<impl Training>, val_loss: f64) -> Result<()> {
        if self.is_best(val_loss) && val_loss.is_finite() && trainer.has_finite_weights() {
            let file = self.model_file(trainer, val_loss)?;
            self.outputs.save_model(&file, &mut self.progress.written)?;
            self.save_state(trainer)?;
        }
        Ok(())
    }

    /// A model that this run wrote is its last good one, and any earlier one is better than untrained weights.
    pub fn give_up(&mut self, step: usize) -> Result<()> {
        let (out, is_untrained) =
            (&self.setup.flags.out, self.progress.best.as_ref().is_none_or(|best| best.step == 0));
        if self.progress.written.is_none() && !(is_untrained && out.exists()) {
            self.save_best()?;
        }
        bail!("the loss is not finite at step {step}: try a lower --lr. {} holds the last good model", out.display())
    }

    pub fn finish(&mut self, steps: usize, tokens_per_second: f64) -> Result<()> {
        if steps > 0 && self.progress.best.as_ref().is_some_and(|best| best.step == 0) {
            self.outputs.spare_model();
        }
        let dtype = self.setup.sample_dtype();
        let (&Best { step, val_loss, .. }, file) = self.save_best()?;
        let image = ModelFile::parse(&file.read()?)?.image_as(dtype)?;
        let Setup { flags, corpus, planned, prompts, .. } = self.setup;
        let sample = self.setup.sample(&image, &prompts[0], LAST_SAMPLE)?;
        // The prompt is the user's doing, not the model's.
        let copying = Copying::measure(if corpus.lines { &sample } else { &sample[prompts[0].len()..] }, corpus);
        let verdict = Verdict::of(&self.progress.evaluations);
        let (bits_per_byte, seconds) = (planned.bits_per_byte(val_loss), self.seconds());
        let outcome = Outcome { val_loss, bits_per_byte, step, seconds, tokens_per_second, verdict, copying };

        self.console.say("");
        writeln!(stdout(), "{sample}").ok();
        self.console.outcome(&outcome, planned, corpus.lines, &flags.out);
        self.console.say(format_args!("To train it further:\n  {}", self.setup.command_to_train_further()));
        self.outputs.log(Event::Done(outcome))
    }

    pub fn report(&mut self) -> Result<()> {
        self.outputs.save_report(|| report(self.setup.flags, &self.setup.planned, &self.progress.evaluations))
    }

    fn model_file(&mut self, source: &mut impl StateSource, val_loss: f64) -> Result<Spool> {
        let step = source.get_step();
        self.description.training = json!({ "step": step, "val_loss": val_loss, "recipe": self.setup.plan.recipe });
        self.outputs.spool_model(&self.description, source)
    }

    fn is_best(&self, val_loss: f64) -> bool {
        self.progress.best.as_ref().is_none_or(|best| val_loss < best.val_loss)
    }

    fn save_best(&mut self) -> Result<(&Best, &Spool)> {
        let best = self.progress.best.as_ref().and_then(|best| Some((best, best.file.as_ref()?)));
        let (best, file) = best.context("the first model's loss is not finite")?;
        self.outputs.save_model(file, &mut self.progress.written)?;
        Ok((best, file))
    }

    fn seconds(&self) -> f64 {
        self.clock.1 + self.clock.0.elapsed().as_secs_f64()
    }
}
