//! `--time`: sizes a run by timing a few steps of it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpt_core::Config;

use crate::corpus::Corpus;
use crate::defaults::{self, Budget};
use crate::engine::initial_weights;
use crate::fine_tuning;
use crate::flags::TrainFlags;
use crate::machine::{Device, Machine, on_device};
use crate::plan::Plan;
use crate::windows::Batches;

/// Returns a plan that ends by `deadline`, or sooner if the corpus is too small to use the time.
pub fn plan_until(
    deadline: Instant,
    flags: &TrainFlags,
    machine: &Machine,
    corpus: &Corpus,
    base: Option<Config>,
) -> Result<Plan> {
    let usual = Plan::usual(flags, machine, corpus, base)?;
    // All ranks go by the same times, and so come to the same plan.
    let ranks = flags.machine.ranks;
    let left = || ranks.longest(deadline.saturating_duration_since(Instant::now()));
    let (probe, mut flags) = ((left() / 50).min(Duration::from_secs(4)), flags.clone());
    let plan = |flags: &TrainFlags, budget| {
        Plan::new(flags, machine, corpus, defaults::settings(flags, corpus, base, budget)?)
    };

    // The usual model's speed chooses the size, and the chosen one's speed sets the steps.
    let usual_speed = tokens_per_second(&usual, corpus, probe)?;
    let flop = usual_speed
        * defaults::flop_per_token(&Config { context: usual.context(), ..usual.config })
        * left().as_secs_f64();
    let budget = Budget::timed(flop);
    let sized = plan(&flags, budget)?;
    let is_same = (sized.config, sized.recipe.batch) == (usual.config, usual.recipe.batch);
    let speed = if is_same && base.is_some() { usual_speed } else { tokens_per_second(&sized, corpus, probe)? };

    let useful = if base.is_some() {
        fine_tuning::useful_tokens(corpus, sized.config, budget)
    } else {
        budget.useful_tokens(corpus)
    };
    let tokens = (speed * left().as_secs_f64() - sized.evaluation_cost(corpus)).min(useful);
    flags.recipe.batch = Some(sized.recipe.batch);
    flags.recipe.steps = Some(((tokens / sized.step_tokens() as f64) as usize).max(1));
    plan(&flags, budget)
}

fn tokens_per_second(plan: &Plan, corpus: &Corpus, probe: Duration) -> Result<f64> {
    on_device!(plan.machine, |B| speed_on::<B>(plan, corpus, probe))
}

fn speed_on<B: Device>(plan: &Plan, corpus: &Corpus, probe: Duration) -> Result<f64> {
    let mut trainer = plan.trainer::<B>(&initial_weights(plan.config, &plan.recipe))?;
    let mut batches = Batches::new(corpus, plan.recipe, plan.context());
    // Multiples of the golden ratio spread over the whole run, and so have its mix of short and whole windows.
    let lengths = |index: usize| {
        let step = (index as f64 * 0.618_034).fract() * plan.recipe.steps as f64;
        plan.recipe.window_length(step as usize / 4 * 4 + index % 4, plan.context())
    };
    let mut time_steps = |indices: Range<usize>, length: Option<usize>| {
        let started = Instant::now();
        indices.for_each(|index| trainer.step(&batches.cut_to(length.unwrap_or_else(|| lengths(index)), 0)));
        // Reading it waits for the device.
        trainer.batch_loss();
        plan.machine.ranks.longest(started.elapsed())
    };
    let is_gpu = plan.machine.gpu.is_some();
    if is_gpu {
        // For each window length, the first step compiles kernels and the next two settle on a graph.
        for length in BTreeSet::from([plan.context(), plan.recipe.window_length(1, plan.context())]) {
            time_steps(0..1, Some(length));
            if time_steps(0..1, Some(length)) < probe / 8 {
                time_steps(0..1, Some(length));
            }
        }
    }

    // The first step also pays for touching its memory, so it counts only if there is time for no other.
    let first = time_steps(0..1, None);
    let mut total = Duration::ZERO;
    let mut count = 0;
    while first + total < probe || (count == 0 && first < 5 * probe) {
        // A GPU idles while the host waits for it, which a run seldom does. So it is timed in bursts of growing length.
        let burst_len = if is_gpu { 1 + count / 2 } else { 1 };
        total += time_steps(count + 1..count + 1 + burst_len, None);
        count += burst_len;
    }
    trainer.crew().check()?;
    Ok(plan.step_tokens() as f64 / if count == 0 { first } else { total / count as u32 }.as_secs_f64())
}
