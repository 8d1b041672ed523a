//! gpt-core's settings and states, as C has them.

use gpt_core::{Dtype, Options, Sampling, Status, Stop, Unknown};

/// How a generator runs. Start from `gpt_options_default`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct GptOptions {
    /// How many texts it holds at once, up to 4,096.
    pub speakers: usize,
    /// The most tokens that the model sees, or 0 for its whole context.
    pub window: usize,
    /// The threads that share each token's work, the caller's among them.
    pub threads: usize,
    /// The most tokens that run at once.
    pub prefill_batch: usize,
    /// The room for rules: each takes its characters and two more.
    pub rules_len: usize,
    /// Keeps the cache in f16, in half the memory.
    pub half_cache: bool,
    /// Gives the same text on every platform.
    pub exact: bool,
    /// Leaves out characters that the model does not know, rather than refuse the text.
    pub skip_unknown: bool,
}

/// How tokens are chosen. Start from `gpt_sampling_default`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct GptSampling {
    /// Seeds the random numbers.
    pub seed: u64,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: u32,
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// Above 1, it makes the last 64 tokens less likely.
    pub repeat_penalty: f32,
}

/// What a speaker is doing, or why its line is over.
#[repr(C)]
pub enum GptStatus {
    /// It has been given no line since its text last changed.
    Idle,
    /// Steps draw its line.
    Speaking,
    /// The line has its most tokens.
    Length,
    /// The model has ended its text, or its item.
    End,
    /// A stop string came.
    Stop,
    /// The rules left no way to go on.
    Blocked,
    /// Steps score a text.
    Scoring,
    /// The score is ready.
    Scored,
}

/// One speaker, one thread, and the model's whole context.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_options_default() -> GptOptions {
    let Options { speakers, window, threads, prefill_batch, rules_len, exact, .. } = Options::default();
    GptOptions { speakers, window, threads, prefill_batch, rules_len, half_cache: false, exact, skip_unknown: false }
}

/// A temperature of 0.8, and nothing cut off.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_sampling_default() -> GptSampling {
    Sampling::default().into()
}

impl From<Sampling> for GptSampling {
    fn from(Sampling { seed, top_k, temperature, top_p, min_p, repeat_penalty }: Sampling) -> Self {
        Self { seed, top_k: top_k as u32, temperature, top_p, min_p, repeat_penalty }
    }
}

impl From<GptOptions> for Options {
    fn from(options: GptOptions) -> Self {
        let GptOptions { speakers, window, threads, prefill_batch, rules_len, half_cache, exact, skip_unknown } =
            options;
        let (cache, unknown) = (
            if half_cache { Dtype::F16 } else { Dtype::F32 },
            if skip_unknown { Unknown::Skip } else { Unknown::Error },
        );
        Self { speakers, window, threads, prefill_batch, rules_len, cache, exact, unknown, ..Self::default() }
    }
}

impl From<GptSampling> for Sampling {
    fn from(GptSampling { seed, top_k, temperature, top_p, min_p, repeat_penalty }: GptSampling) -> Self {
        Self { seed, top_k: top_k as usize, temperature, top_p, min_p, repeat_penalty }
    }
}

impl From<Status> for GptStatus {
    fn from(status: Status) -> Self {
        match status {
            Status::Idle => Self::Idle,
            Status::Speaking => Self::Speaking,
            Status::Stopped(Stop::Length) => Self::Length,
            Status::Stopped(Stop::End) => Self::End,
            Status::Stopped(Stop::Text) => Self::Stop,
            Status::Stopped(Stop::Blocked) => Self::Blocked,
            Status::Scoring => Self::Scoring,
            Status::Scored => Self::Scored,
        }
    }
}
