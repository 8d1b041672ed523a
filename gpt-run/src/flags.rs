//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use gpt_core::kernels::cuda::Device;
use gpt_core::{Choice, Config, Dtype, FileError, Image, Isa, Layout, ModelFile, Options, Sampling};

/// A thread with fewer weights than this to read for each token would mostly wait for the others.
const PARAMETERS_A_THREAD: usize = 300_000;

/// Generates text from a model that gpt-train wrote, or a small one from Hugging Face.
#[derive(Debug, Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, args_override_self = true)]
#[command(allow_negative_numbers = true)]
pub struct Cli {
    /// What to do instead of generating.
    #[command(subcommand)]
    pub command: Option<Command>,
    /// How to generate.
    #[command(flatten)]
    pub generate: GenerateFlags,
}

/// The subcommands.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show a model's shape, tokenizer, training record and memory needs
    Info(InfoFlags),
    /// Write a model again with another type of weights, or in another format
    Convert(ConvertFlags),
    /// Time prefill and decode, each from an empty cache
    Bench(BenchFlags),
}

/// The flags of generation.
#[derive(Debug, Args)]
pub struct GenerateFlags {
    /// A model file, a Hugging Face folder, or hf:owner/name
    #[arg(required = true)]
    pub model: Option<PathBuf>,
    /// The text to go on from
    #[arg(default_value = "", hide_default_value = true)]
    pub prompt: String,
    /// What is written.
    #[command(flatten)]
    pub settings: Settings,
    /// What it must not write.
    #[command(flatten)]
    pub rules: RuleFlags,
    /// Leave out characters of the prompt that the model does not know, rather than refuse it
    #[arg(long)]
    pub skip_unknown: bool,
    /// The most tokens that the model sees [default: its context]
    #[arg(long, value_name = "N")]
    pub window: Option<NonZeroUsize>,
    /// The type of the cache of keys and values: f32 or f16
    #[arg(long, value_name = "TYPE", default_value = "f32", value_parser = cache_type)]
    pub cache: Dtype,
    /// Write the same text on every platform, given the same model, prompt, seed, window and cache
    #[arg(long)]
    pub exact: bool,
    /// Answer the prompt as a turn of a conversation, through the model's chat template
    #[arg(long)]
    pub chat: bool,
    /// The system message of the conversation [default: the template's own]
    #[arg(long, value_name = "TEXT", requires = "chat")]
    pub system: Option<String>,
    /// Take special tokens that are written in the prompt, such as <|endoftext|>, as those tokens and not as text
    #[arg(long)]
    pub special_tokens: bool,
    /// Load the model once, and take prompts and commands from the keyboard
    #[arg(long, conflicts_with = "json")]
    pub interactive: bool,
    /// Print a line of JSON for each sample, with the text after the prompt, the ids and the seed
    #[arg(long)]
    pub json: bool,
    /// What it runs on.
    #[command(flatten)]
    pub machine: MachineFlags,
}

/// What samples must not have. None of it is ever shown, even in part.
#[derive(Debug, Args)]
pub struct RuleFlags {
    /// End a sample where this would begin; \n is a new line. It may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// Never write this whole word or phrase, in any letter case. It may be given several times
    #[arg(long, value_name = "WORD")]
    pub block: Vec<String>,
    /// Block each line of this file
    #[arg(long, value_name = "FILE")]
    pub block_file: Vec<PathBuf>,
    /// Write only these characters; \n is a new line
    #[arg(long, value_name = "CHARACTERS", allow_hyphen_values = true)]
    pub allow: Vec<String>,
}

/// The flags that an interactive session can change.
#[derive(Clone, Debug, Parser)]
#[command(args_override_self = true, allow_negative_numbers = true, about = None, long_about = None)]
pub struct Settings {
    /// The most tokens to write
    #[arg(long, value_name = "N", default_value_t = 500)]
    pub tokens: usize,
    /// Let nothing end a sample before it has so many tokens
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub min_tokens: usize,
    /// Higher is wilder; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature)]
    #[arg(value_parser = checked(|sampling| &mut sampling.temperature))]
    pub temperature: f32,
    /// Draw from only the K likeliest tokens; 0 for all
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub top_k: usize,
    /// Draw from only the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", default_value_t = 1.0, value_parser = checked(|sampling| &mut sampling.top_p))]
    pub top_p: f32,
    /// Draw from only the tokens that are at least this share as likely as the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = checked(|sampling| &mut sampling.min_p))]
    pub min_p: f32,
    /// Above 1, it makes the last 64 tokens less likely
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = checked(|sampling| &mut sampling.repeat_penalty))]
    pub repeat_penalty: f32,
    /// The same seed gives the same text [default: a new one each time]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// How many samples to write; for a model of a list, how many items
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub count: usize,
    /// For a model of a list: only items that are neither in that list nor already printed
    #[arg(long)]
    pub novel: bool,
}

impl Settings {
    /// How the sample of this seed is drawn.
    pub fn sampling(&self, seed: u64) -> Sampling {
        let Self { temperature, top_k, top_p, min_p, repeat_penalty, .. } = *self;
        Sampling { temperature, top_k, top_p, min_p, repeat_penalty, seed }
    }
}

/// The flags of `gpt-run info`.
#[derive(Debug, Args)]
pub struct InfoFlags {
    /// A model file, a Hugging Face folder, or hf:owner/name
    pub model: PathBuf,
    /// Print it as JSON
    #[arg(long)]
    pub json: bool,
}

/// The flags of `gpt-run convert`.
#[derive(Debug, Args)]
pub struct ConvertFlags {
    /// A model file, a Hugging Face folder, or hf:owner/name
    pub model: PathBuf,
    /// The new file or folder
    #[arg(long, value_name = "PATH")]
    pub out: PathBuf,
    /// The type of its matrices: f32, f16, bf16 or int8 [default: the model's]
    #[arg(long, value_parser = |name: &str| Dtype::named(name).ok_or("the types are f32, f16, bf16 and int8"))]
    pub dtype: Option<Dtype>,
    /// What to write
    #[arg(long, value_enum, default_value_t = Format::Safetensors)]
    pub format: Format,
    /// Replace an existing file, rather than keep it under a numbered name
    #[arg(long)]
    pub overwrite: bool,
}

/// What `gpt-run convert` can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// A model file
    Safetensors,
    /// A folder that transformers loads
    Hf,
    /// What gpt-core of this release runs in place, with no allocator
    Image,
}

/// The flags of `gpt-run bench`.
#[derive(Debug, Args)]
pub struct BenchFlags {
    /// A model file, a Hugging Face folder, or hf:owner/name
    pub model: PathBuf,
    /// The length of the prompt [default: the model's context, up to 512]
    #[arg(long, value_name = "N")]
    pub prompt_tokens: Option<NonZeroUsize>,
    /// How many tokens to decode
    #[arg(long, value_name = "N", default_value = "128")]
    pub tokens: NonZeroUsize,
    /// Also time so many speakers, who each draw a line of --tokens in one batch
    #[arg(long, value_name = "N")]
    pub speakers: Option<NonZeroUsize>,
    /// The type of the cache of keys and values: f32 or f16
    #[arg(long, value_name = "TYPE", default_value = "f32", value_parser = cache_type)]
    pub cache: Dtype,
    /// Time exact mode
    #[arg(long)]
    pub exact: bool,
    /// Print the speeds as JSON
    #[arg(long)]
    pub json: bool,
    /// What it runs on.
    #[command(flatten)]
    pub machine: MachineFlags,
}

/// What a run may use.
#[derive(Debug, Args)]
pub struct MachineFlags {
    /// cpu, cuda or cuda:N; auto takes a GPU for work that repays its start-up, and never for --exact or bench
    #[arg(long, env = "GPT_DEVICE", default_value = "auto")]
    pub device: Device,
    /// [default: as many as the cores and the model's size make useful]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub threads: Option<usize>,
    /// Use no higher instruction set than portable, avx2, avx512 or neon
    #[arg(long, value_name = "LEVEL", env = "GPT_ISA", value_parser = Isa::at_most)]
    pub isa: Option<Isa>,
}

impl MachineFlags {
    /// The options for running a model of this shape.
    pub fn options(&self, config: &Config) -> Options {
        let threads = self.threads.unwrap_or_else(|| count_useful_threads(config));
        Options { threads, isa: self.isa.unwrap_or_else(Isa::detect), ..Options::default() }
    }

    /// Packs `file` on the threads that will run it.
    pub fn image(&self, file: &ModelFile) -> Result<Image, FileError> {
        file.image_on(self.options(&file.description().config).threads)
    }
}

/// Returns the default of `--threads`.
pub(crate) fn count_useful_threads(config: &Config) -> usize {
    let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    (Layout::flat(*config).parameters() / PARAMETERS_A_THREAD).clamp(1, core_count)
}

fn cache_type(name: &str) -> Result<Dtype, &'static str> {
    Dtype::named(name).filter(|dtype| matches!(dtype, Dtype::F32 | Dtype::F16)).ok_or("the types are f32 and f16")
}

/// Parses one field of the sampling settings, by their own rules.
fn checked(field: fn(&mut Sampling) -> &mut f32) -> impl Fn(&str) -> anyhow::Result<f32> + Clone {
    move |text| {
        let mut sampling = Sampling::default();
        *field(&mut sampling) = text.parse()?;
        sampling.validate()?;
        Ok(*field(&mut sampling))
    }
}
