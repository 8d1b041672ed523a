//! `--resume`: the plan of a saved run, with what the flags may change of it.

use anyhow::{Context, Result, ensure};
use gpt_core::Config;
use gpt_kernels::cuda::Device;

use crate::corpus::Corpus;
use crate::device_selection::DeviceSelection;
use crate::flags::{TrainFlags, changes};
use crate::machine::Machine;
use crate::plan::Plan;
use crate::show::Console;
use crate::store::Checkpoint;

/// Under `--device auto` a run stays on its device: another one would round differently, and a run that was sized for a
/// GPU could take days on the CPU.
pub fn select_machine(saved: &Checkpoint, flags: &TrainFlags, console: &Console) -> Result<Machine> {
    let select_device =
        |device| DeviceSelection::start(&flags.machine, device, flags.precision, console)?.finish(console);
    match (flags.machine.device, saved.device) {
        (Device::Auto, Device::Cuda(index)) => {
            // Several ranks cannot all take one index.
            let device = Device::Cuda(index.filter(|_| flags.machine.ranks.count == 1));
            select_device(device).with_context(|| format!("it ran on {device}, and --device cpu would move it"))
        }
        (Device::Auto, _) => select_device(Device::Cpu),
        (device, _) => select_device(device),
    }
}

/// Settings that the flags leave open are the saved run's. Its corpus, shape and optimizer cannot change.
pub fn plan_from(
    saved: &Checkpoint,
    flags: &TrainFlags,
    machine: &Machine,
    corpus: &Corpus,
    console: &Console,
) -> Result<Plan> {
    let ((fingerprint, before), now) = (saved.corpus, corpus.train.count() + corpus.validation.count());
    ensure!(
        fingerprint == corpus.fingerprint() && saved.config.vocab == corpus.vocabulary.size() && before == now,
        "the corpus has changed ({}), or --lines, --template, --special-tokens or --val-fraction has",
        if before == now {
            "it is as long, but not the same".to_owned()
        } else {
            format!("from {before} to {now} {}s", corpus.unit())
        }
    );
    let is_same_tokenizer = flags.tokenizer.is_none() || flags.init.is_some() || flags.tokenizer() == saved.tokenizer;
    ensure!(is_same_tokenizer, "--tokenizer has changed");
    ensure!(flags.init.is_none() || saved.init.is_some(), "the saved run did not start from an --init");
    // In fine-tuning --context is the window's, and not the model's.
    let windowed = Config { context: saved.recipe.context(&saved.config), ..saved.config };
    let (config, mut recipe) = (flags.model.over(windowed), flags.recipe.over(saved.recipe));
    // The run's own --time is already in its steps. Another asks for that much more, at the pace so far.
    if let Some(time) = flags.recipe.time.filter(|&time| Some(time) != saved.progress.time && saved.step > 0) {
        let pace = (saved.step * saved.recipe.batch) as f64 / saved.progress.seconds / recipe.batch as f64;
        recipe.steps = saved.step.saturating_add((pace * time.as_secs_f64()) as usize);
    }
    ensure!(config == windowed, "the model's shape has changed: {}", changes(&windowed, &config)?);
    ensure!(recipe.optimizer == saved.recipe.optimizer, "the run has changed: {}", changes(&saved.recipe, &recipe)?);
    ensure!(recipe.steps >= saved.step, "it is at step {}, which is past --steps {}", saved.step, recipe.steps);

    let plan = Plan::new(flags, machine, corpus, (saved.config, recipe))?;
    console.say(format_args!("resuming from step {}", saved.step));
    if recipe != saved.recipe {
        console.say(format_args!("with changes: {}", changes(&saved.recipe, &recipe)?));
    }
    Ok(Plan { eval_every: flags.eval_every.unwrap_or(saved.eval_every), most_scored: saved.most_scored, ..plan })
}
