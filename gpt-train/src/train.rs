//! What `gpt-train` does before the first step: read, plan, and claim its files.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use gpt_core::normalize;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::corpus::{Corpus, Text};
use crate::defaults::Budget;
use crate::device_selection::DeviceSelection;
use crate::events::Event;
use crate::flags::{TrainFlags, as_flags};
use crate::keeper::Keeper;
use crate::machine::{Machine, on_device};
use crate::origin::Origin;
use crate::plan::Plan;
use crate::run::{Ending, Run, catch_signals};
use crate::setup::Setup;
use crate::show::Console;
use crate::store::{Checkpoint, Lock, Outputs, Progress, Saved};
use crate::{budget, fine_tuning, resume};

/// Does all that `gpt-train` does with these flags. It takes over Ctrl-C and SIGTERM.
pub fn train(flags: &TrainFlags) -> Result<Ending> {
    let (started, ranks) = (Instant::now(), flags.machine.ranks);
    let console = &Console::new(!ranks.leads());
    let state = Checkpoint::path_for(&flags.out);
    let has_state = ranks.any(ranks.leads() && flags.resume && state.exists());
    let start_selection = || DeviceSelection::start(&flags.machine, flags.machine.device, flags.precision, console);
    // The GPU starts up while the corpus is read. A saved run names its own device.
    let selection = (!has_state).then(start_selection).transpose()?;
    // Each of these steps may fail on some ranks alone.
    let text = ranks.agree(Text::read(&flags.data.source(flags.lines), flags.val_fraction))?;
    let machine = selection.map(|selection| selection.finish(console)).transpose()?;
    // A saved run has all that it took from other models.
    let mut origin = if has_state { Origin::default() } else { ranks.agree(Origin::open(flags))? };
    let inputs = [&text.files.paths[..], &origin.paths, flags.init.as_slice()].concat();
    let mut outputs = ranks.on_lead(|| Outputs::claim(flags, &inputs, console))?;
    let _lock = ranks.on_lead(|| (!flags.dry_run).then(|| Lock::take(&flags.out)).transpose())?;

    let cannot_resume = || format!("cannot resume from {}", state.display());
    let saved =
        ranks.on_lead(|| if flags.resume { Saved::load(&state).with_context(cannot_resume) } else { Ok(None) })?;
    let saved = Saved::share(saved.flatten(), ranks)?;
    let checkpoint = saved.as_ref().map(|saved| &saved.checkpoint);
    let machine = match (machine, checkpoint) {
        (Some(machine), None) => machine,
        (_, Some(saved)) => resume::select_machine(saved, flags, console).with_context(cannot_resume)?,
        (None, None) => start_selection()?.finish(console)?,
    };
    let corpus = &ranks.agree(match checkpoint {
        Some(saved) => Corpus::new(text, saved.vocabulary.clone(), flags.data.specials()).with_context(cannot_resume),
        None => origin.tokenize(text, flags),
    })?;
    let prompts = ranks.agree(prompts(flags, corpus))?;
    let mut plan = ranks.agree(match checkpoint {
        Some(saved) => resume::plan_from(saved, flags, &machine, corpus, console).with_context(cannot_resume),
        None => machine.run_with_cpu_fallback(console, |machine| Plan::usual(flags, machine, corpus, origin.base())),
    })?;
    if ranks.count > 1 {
        ensure_ranks_alike(flags, corpus, &plan)?;
    }
    if let Some(time) = flags.recipe.time.filter(|_| saved.is_none()) {
        let deadline = started.checked_add(time).context("--time is too long")?;
        let plan_run = |machine: &Machine| budget::plan_until(deadline, flags, machine, corpus, origin.base());
        plan = plan.machine.run_with_cpu_fallback(console, plan_run)?;
    }
    if flags.resume && saved.is_none() {
        console.say(format_args!("there is no {} yet: starting afresh", state.display()));
    }

    let (setup, is_resumed) = (&Setup::new(flags, corpus, plan, prompts, checkpoint), saved.is_some());
    introduce(setup, &origin, is_resumed, console);
    ranks.agree(outputs.iter_mut().try_for_each(|outputs| {
        outputs.open_log(is_resumed).and_then(|()| outputs.log(Event::Plan(&setup.planned)))
    }))?;
    if flags.dry_run {
        return Ok(Ending::Finished);
    }
    outputs.iter().for_each(Outputs::remove_drafts);
    let signal = catch_signals()?;
    on_device!(setup.plan.machine, |B| {
        let (trainer, mut progress) = match saved {
            Some(saved) => saved.restore::<B>(&setup.plan).with_context(cannot_resume)?,
            None => {
                let mut weights = ranks.agree(origin.weights(&setup.plan, corpus))?;
                // Another rank's copy of the first model might not be the same.
                ranks.spread(bytemuck::cast_slice_mut(&mut weights));
                (setup.plan.trainer(&weights)?, Progress::default())
            }
        };
        outputs.iter_mut().filter(|_| is_resumed).try_for_each(|outputs| outputs.adopt(&mut progress))?;
        let evaluated = progress.evaluations.last().map(|last| last.step);
        let keeper = outputs.map(|outputs| Keeper::new(setup, progress, outputs, console, started));
        Run { setup, trainer, keeper, console, evaluated, signal }.complete()
    })
}

fn ensure_ranks_alike(flags: &TrainFlags, corpus: &Corpus, plan: &Plan) -> Result<()> {
    let machine = &plan.machine;
    let hash = |json: Vec<u8>| format!("{:016x}", xxh3_64(&json));
    machine.ranks.ensure_same(json!({ "the corpus's hash": format!("{:016x}", corpus.fingerprint()) }))?;
    machine.ranks.ensure_same(json!({
        "the tokens' hash": hash(serde_json::to_vec(&(&corpus.vocabulary, corpus.train.count()))?),
        "the machine": machine.kind(),
        "--precision": format!("{:?}", plan.format),
        "--dry-run": flags.dry_run,
        "--time": flags.recipe.time,
    }))?;
    let settings = [as_flags(&plan.config)?, as_flags(&plan.recipe)?].concat();
    machine.ranks.ensure_same(Value::from_iter(settings))?;
    machine.ranks.ensure_same(json!({
        "--context": plan.context(), "--eval-every": plan.eval_every, "--micro-batch": plan.micro_batch,
    }))
}

fn introduce(Setup { flags, corpus, plan, planned, .. }: &Setup, origin: &Origin, is_resumed: bool, console: &Console) {
    console.plan(plan, planned, corpus);
    let holds_records = |path: &PathBuf| path.extension().is_some_and(|kind| kind == "jsonl" || kind == "csv");
    if flags.data.template.is_none() && corpus.files.paths.iter().all(holds_records) {
        console.say("          the records are read as plain text; --template '{text}' would take one field of each");
    }
    if origin.is_of_a_list() && !flags.lines {
        console.say("          --init is a model of a list, and without --lines the new one writes running text");
    }
    if !is_resumed {
        explain_length(flags, plan, corpus, console);
    }
}

fn explain_length(flags: &TrainFlags, plan: &Plan, corpus: &Corpus, console: &Console) {
    let Plan { config, recipe, .. } = plan;
    let tokens = plan.tokens();
    let useful = |budget: Budget| {
        if flags.init.is_some() {
            fine_tuning::useful_tokens(corpus, *config, budget)
        } else {
            budget.useful_tokens(corpus)
        }
    };
    if flags.recipe.time.is_some() {
        if tokens > 0.99 * useful(Budget::timed(f64::INFINITY)) - plan.step_tokens() as f64 {
            console.say("          the run may end early, since more steps would only teach this corpus by heart");
        }
        let size = format!(
            "--layers {} --width {} --batch {} --steps {}",
            config.layers, config.width, recipe.batch, recipe.steps
        );
        console.say(format_args!("To repeat this run, give these in place of --time: {size}"));
    } else if flags.recipe.steps.is_none() && tokens < 0.9 * useful(Budget::get_default(&plan.machine)) {
        let duration = if plan.machine.gpu.is_some() {
            "a few minutes on a consumer GPU"
        } else {
            "about ten minutes on two cores"
        };
        console.say(format_args!("          the run is kept to {duration}; --time 2h would make a better model"));
    }
}

/// The prompts of the samples, which the model must be able to read.
fn prompts(flags: &TrainFlags, corpus: &Corpus) -> Result<Vec<String>> {
    let tokenizer = corpus.tokenizer.get();
    let prompts: Vec<_> = flags.sample_prompt.iter().map(|prompt| normalize(prompt).into_owned()).collect();
    for prompt in &prompts {
        tokenizer.check(prompt).with_context(|| format!("cannot use --sample-prompt {prompt:?}"))?;
    }
    // With no prompt, a model that is only fine-tuned would write what it first learned.
    let first_line = corpus.train.items().next().filter(|_| flags.init.is_some() && !corpus.lines).unwrap_or_default();
    Ok(if prompts.is_empty() { vec![first_line[..first_line.floor_char_boundary(80)].to_owned()] } else { prompts })
}
