//! `gpt-train eval`: a saved model's loss on any text.

use std::io::{Write, stdout};

use anyhow::{Context, Result, ensure};
use gpt_core::{Config, Image, ModelFiles, OwnedWeights, Weights};
use gpt_kernels::cuda::{self, Cuda};
use gpt_kernels::{Cpu, Training};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::corpus::{Corpus, Text};
use crate::defaults::flop_per_token;
use crate::device_selection::DeviceSelection;
use crate::engine::{Crew, Scorer};
use crate::flags::{EvalFlags, Precision};
use crate::machine::{Device, Machine};
use crate::memory;
use crate::show::{Console, Score, bits_per_byte};
use crate::windows::Scored;

/// The windows that are tokenized at a time.
const CHUNK: usize = 1_024;
/// `--device auto` takes a GPU for work that is estimated to take the CPU this long: twice the GPU's start-up.
const MIN_CPU_SECONDS_FOR_GPU: f64 = 2.0;
const CPU_FLOP_PER_THREAD_SECOND: f64 = 50e9;

/// Prints the mean loss over the whole of the data, computed as `gpt-run` computes with that model's type.
pub fn eval(flags: &EvalFlags) -> Result<()> {
    let ranks = flags.machine.ranks;
    let console = &Console::new(!ranks.leads());
    // On a GPU, models of every type are multiplied in f32.
    let select_machine =
        |device| DeviceSelection::start(&flags.machine, device, Precision::F32, console)?.finish(console);
    let is_auto = flags.machine.device == cuda::Device::Auto;
    // A GPU that was named and is missing is reported before a large model is read.
    let mut machine = select_machine(if is_auto { cuda::Device::Cpu } else { flags.machine.device })?;
    let loaded = ModelFiles::open(&flags.model).and_then(|files| {
        let file = files.parse()?;
        Ok((file.description().clone(), file.image_on(flags.machine.threads())?))
    });
    let (description, image) = ranks.agree(loaded.with_context(|| format!("cannot load {}", flags.model.display())))?;
    let (model, config, lines) = (image.model(), description.config, description.items.is_some());

    let text = ranks.agree(Text::read(&flags.data.source(lines), 0.0))?;
    model.tokenizer().check(&String::from_iter(text.alphabet()))?;
    let corpus = Corpus::new(text, Some(description.tokenizer), flags.data.specials())?;
    ensure!(corpus.train.count() >= 2, "the text is too short: one {} leaves nothing to predict", corpus.unit());
    let (context, tokens) = (flags.context.unwrap_or(config.context), corpus.train.count() - 1);
    ensure!(context <= config.context, "--context is more than the model's, {}", config.context);

    if ranks.count > 1 {
        let [corpus, model] = [corpus.fingerprint(), xxh3_64(image.as_bytes())].map(|hash| format!("{hash:016x}"));
        ranks.ensure_same(json!({ "the text's hash": corpus, "the model's hash": model, "--context": context }))?;
    }
    let windows = Scored { tokens: &corpus.train, lines, context };
    if ranks.any(is_auto && repays_gpu_startup(&machine, &Config { context, ..config }, tokens)) {
        machine = select_machine(flags.machine.device)?;
    }
    let (total, bytes) =
        machine.run_with_cpu_fallback(console, |machine| total_loss(machine, &image, &corpus, windows))?;

    if !ranks.leads() {
        return Ok(());
    }
    let loss = total / tokens as f64;
    let score = Score { name: "model", nats: loss };
    let (bits, per_byte, perplexity, unit) =
        (score.bits(), bits_per_byte(loss, tokens, bytes), score.perplexity(), corpus.unit());
    if flags.json {
        let json = json!({ "loss": loss, "tokens": tokens, "bits": bits, "bits_per_byte": per_byte, "perplexity": perplexity });
        writeln!(stdout(), "{json}")?;
    } else {
        writeln!(
            stdout(),
            "loss {loss:.4} over {tokens} tokens: {bits:.3} bits a {unit}, {per_byte:.3} a byte, perplexity {perplexity:.2}"
        )?;
    }
    Ok(())
}

fn repays_gpu_startup(cpu: &Machine, config: &Config, token_count: usize) -> bool {
    let forward_flop = token_count as f64 * flop_per_token(config) / 3.0;
    let thread_count = cpu.threads * cpu.ranks.count;
    forward_flop / (thread_count as f64 * CPU_FLOP_PER_THREAD_SECOND) > MIN_CPU_SECONDS_FOR_GPU
}

/// The summed loss, and the bytes that were predicted.
fn total_loss(machine: &Machine, image: &Image, corpus: &Corpus, windows: Scored) -> Result<(f64, usize)> {
    let (model, held, context) = (image.model(), image.as_bytes().len() as u64, windows.context);
    let (config, tokens) = (model.config(), corpus.train.count() - 1);
    // Replicas need no gradients here, so the model's size does not limit them.
    let batch = tokens.div_ceil(context).min(CHUNK);
    let on_card = |rows| held + Scorer::<Cuda>::memory_needed(config, rows);
    let rows = (context * machine.micro_batch(context, machine.threads, |count| on_card(count * context))).min(tokens);
    let Some(gpu) = &machine.gpu else {
        let needed = machine.replicas(1, batch) as u64 * Scorer::<Cpu>::memory_needed(config, rows);
        memory::check(held, needed, "lower --context")?;
        return total_loss_on(Cpu::crew(machine, 1, batch)?, &model.weights(), rows, corpus, windows);
    };
    gpu.validate_capacity(config, rows, on_card(rows), "lower --context")?;
    let mut crew = Cuda::crew(machine, 1, batch)?;
    let weights = OwnedWeights::of(crew.lead(), &model);
    total_loss_on(crew, &weights.get(), rows, corpus, windows)
}

fn total_loss_on<B: Training>(
    crew: Crew<B>,
    weights: &Weights<B>,
    rows: usize,
    corpus: &Corpus,
    windows: Scored,
) -> Result<(f64, usize)> {
    let (mut scorer, mut windows) = (Scorer::new(crew, weights.layout.config(), rows), windows.all().peekable());
    let (mut total, mut bytes) = (0.0, 0);
    while windows.peek().is_some() {
        let chunk: Vec<_> = windows.by_ref().take(CHUNK).map(|window| corpus.train.ids(window)).collect();
        total += scorer.total_loss(weights, &chunk);
        bytes += corpus.predicted_bytes(&chunk);
        scorer.crew().check()?;
    }
    Ok((total, bytes))
}
