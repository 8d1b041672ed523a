//! `gpt-run bench`.

use std::hint::black_box;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpt_core::kernels::cuda::Device;
use gpt_core::{Error, Generator, Line, Options, Random, Speaker};
use serde::Serialize;

use crate::device_selection::{Workload, create_generator};
use crate::flags::BenchFlags;

/// Each test is repeated at least this often, and for at least this long.
const LEAST_LAPS: usize = 3;
const LEAST_TIME: Duration = Duration::from_millis(500);

/// Mean speeds after a warm-up, on random tokens and without sampling, as llama-bench times them.
#[derive(Clone, Copy, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Speeds {
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
    /// Of all the speakers together, with sampling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crowd_tokens_per_second: Option<f64>,
}

impl Speeds {
    /// Times a prompt of `prompt_tokens`, and then `tokens` one at a time, each from an empty cache.
    pub fn measure(session: &mut Speaker, prompt_tokens: usize, tokens: usize) -> Result<Self, Error> {
        Ok(Self {
            prefill_tokens_per_second: tokens_per_second(session, 1, prompt_tokens)?,
            decode_tokens_per_second: tokens_per_second(session, tokens, 1)?,
            crowd_tokens_per_second: None,
        })
    }
}

pub fn bench(flags: &BenchFlags, out: &mut impl Write) -> Result<()> {
    let image = crate::load(&flags.model, |file| flags.machine.image(file))?;
    let (model, context) = (image.model(), image.model().config().context);
    let prompt_tokens = flags.prompt_tokens.map_or(context.min(512), |count| count.get());
    // Tokens that fall out of the window are never computed, and would count as free.
    ensure!(prompt_tokens <= context, "--prompt-tokens is more than the model's context, {context}");

    let options = Options { cache: flags.cache, exact: flags.exact, ..flags.machine.options(model.config()) };
    // The device of a benchmark must not depend on its length.
    let device = if flags.machine.device == Device::Auto { Device::Cpu } else { flags.machine.device };
    let mut generator = create_generator(device, model, options, Workload::default())?;
    let mut speeds = Speeds::measure(generator.session(), prompt_tokens, flags.tokens.get())?;
    crate::check(&generator)?;
    if let Some(speakers) = flags.speakers.map(|count| count.get()) {
        let crowd = &mut create_generator(device, model, Options { speakers, ..options }, Workload::default())?;
        speeds.crowd_tokens_per_second = Some(crowd_tokens_per_second(crowd, speakers, flags.tokens.get())?);
        crate::check(crowd)?;
    }
    if flags.json {
        writeln!(out, "{}", serde_json::to_string(&speeds)?)?;
    } else {
        match device.open_card(0)? {
            Some(card) => writeln!(out, "{card}")?,
            None => writeln!(out, "{}, threads: {}", options.isa, options.threads)?,
        }
        writeln!(out, "prefill {:>9.0} tokens/s over {prompt_tokens}", speeds.prefill_tokens_per_second)?;
        writeln!(out, "decode  {:>9.0} tokens/s over {}", speeds.decode_tokens_per_second, flags.tokens)?;
        if let (Some(speed), Some(speakers)) = (speeds.crowd_tokens_per_second, flags.speakers) {
            writeln!(out, "crowd   {speed:>9.0} tokens/s over {speakers} x {}", flags.tokens)?;
        }
    }
    Ok(())
}

/// A lap asks for logits `batches` times, after `batch` new tokens each time.
fn tokens_per_second(session: &mut Speaker, batches: usize, batch: usize) -> Result<f64, Error> {
    let (vocab, mut random) = (session.model().config().vocab, Random::new(0));
    let laps = laps_per_second(|| {
        session.clear();
        for _ in 0..batches {
            (0..batch).try_for_each(|_| session.push(random.below(vocab) as u32))?;
            black_box(session.logits());
        }
        Ok(())
    });
    Ok(laps? * (batches * batch) as f64)
}

fn crowd_tokens_per_second(crowd: &mut Generator, speakers: usize, tokens: usize) -> Result<f64, Error> {
    let laps = laps_per_second(|| {
        for index in 0..speakers {
            crowd.speaker(index)?.clear().speak(Line { min_tokens: tokens, ..Line::up_to(tokens) });
        }
        while crowd.step(speakers) > 0 {
            (0..speakers)
                .try_for_each(|index| crowd.speaker(index).map(|speaker| _ = black_box(speaker.read().count())))?;
        }
        Ok(())
    });
    Ok(laps? * (speakers * tokens) as f64)
}

fn laps_per_second(mut lap: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    // A GPU compiles its kernels in the first lap, and makes its graphs in the second.
    lap().and_then(|()| lap())?;
    let (started, mut laps) = (Instant::now(), 0);
    while laps < LEAST_LAPS || started.elapsed() < LEAST_TIME {
        lap()?;
        laps += 1;
    }
    Ok(laps as f64 / started.elapsed().as_secs_f64())
}
