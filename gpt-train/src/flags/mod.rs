//! The command line.

mod settings;
mod values;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use encoding_rs::Encoding;
use gpt_core::{Isa, Specials};
use gpt_kernels::Format;
use gpt_kernels::cuda::Device;
pub use settings::{ModelFlags, RecipeFlags, as_flags, changes};
use sysinfo::{RefreshKind, System};
pub use values::TokenizerChoice;
use values::{count, encoding, number};

use crate::corpus::{Source, Template};
use crate::presets::Preset;
use crate::ranks::Ranks;

/// Trains a small GPT on your text.
///
/// With no other flag than --data, it chooses the model and the length of the run from the corpus.
#[derive(Debug, Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, args_override_self = true)]
#[command(allow_negative_numbers = true)]
pub struct Cli {
    /// What to do instead of training.
    #[command(subcommand)]
    pub command: Option<Command>,
    /// How to train.
    #[command(flatten)]
    pub train: TrainFlags,
}

impl Cli {
    /// Parses a command line, which starts with the program's name. A preset's flags go before the others.
    pub fn from_arguments(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, clap::Error> {
        let arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
        let mut cli = Self::try_parse_from(&arguments)?;
        if let Some(preset) = cli.train.preset {
            let mut expanded = arguments.clone();
            expanded.splice(1..1, preset.flags().map(OsString::from));
            cli = Self::try_parse_from(expanded)?;
        }
        cli.train.arguments = arguments.iter().map(|argument| argument.to_string_lossy().into_owned()).collect();
        Ok(cli)
    }
}

/// The subcommands.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Measure a model's loss over the whole of some text
    Eval(EvalFlags),
}

/// The flags of a training run.
#[derive(Clone, Debug, Args)]
pub struct TrainFlags {
    /// Where the text is.
    #[command(flatten)]
    pub data: DataFlags,
    /// Each line, or each record, is one item of a list, such as a name or a title
    #[arg(long)]
    pub lines: bool,
    /// char, bpe:N to learn N tokens from the text, or a model whose tokens to borrow [default: char]
    #[arg(long, value_name = "char|bpe:N|MODEL")]
    pub tokenizer: Option<TokenizerChoice>,
    /// Fine-tune this model file, Hugging Face folder or hf:owner/name
    #[arg(long, value_name = "MODEL")]
    pub init: Option<PathBuf>,
    /// The share of the text that is held out to measure on
    #[arg(long, value_name = "SHARE", default_value_t = 0.1, value_parser = number(0.0001..=0.9))]
    pub val_fraction: f64,
    /// Where the best model goes
    #[arg(long, value_name = "FILE", default_value = "model.safetensors")]
    pub out: PathBuf,
    /// Replace existing files, rather than keep them under numbered names
    #[arg(long)]
    pub overwrite: bool,
    /// Go on from the state that is saved beside --out, if there is one
    #[arg(long)]
    pub resume: bool,
    /// Keep the model of every evaluation too, as model.step-000250.safetensors
    #[arg(long)]
    pub keep_all: bool,
    /// Write an HTML page with the loss curves, the samples and the settings
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Print a sample that starts with this at each evaluation; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub sample_prompt: Vec<String>,
    /// Write the plan, each evaluation and the result as JSON lines
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// Print the plan and stop
    #[arg(long)]
    pub dry_run: bool,
    /// Steps between evaluations [default: as often as takes a few percent of the run]
    #[arg(long, value_name = "STEPS", value_parser = count(1..=1 << 40))]
    pub eval_every: Option<usize>,
    /// Start from a classic recipe; any other flag overrides it
    #[arg(long)]
    pub preset: Option<Preset>,
    /// The model's shape.
    #[command(flatten)]
    pub model: ModelFlags,
    /// How it is trained.
    #[command(flatten)]
    pub recipe: RecipeFlags,
    /// What it runs on.
    #[command(flatten)]
    pub machine: MachineFlags,
    /// Sequences in one pass; a batch's passes add up their gradients [default: about 256 tokens a thread, or what fits a GPU]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 16), help_heading = "Machine")]
    pub micro_batch: Option<usize>,
    /// What matrices are multiplied in; weights and sums stay 32-bit
    #[arg(long, value_enum, default_value_t = Precision::Auto, help_heading = "Machine")]
    pub precision: Precision,
    /// The command line, as it was typed.
    #[arg(skip)]
    pub arguments: Vec<String>,
}

impl TrainFlags {
    /// The tokens of a model that is trained from the start.
    pub fn tokenizer(&self) -> TokenizerChoice {
        let of_gpt2 = || TokenizerChoice::Of("hf:openai-community/gpt2".into());
        self.tokenizer.clone().or((self.preset == Some(Preset::Gpt2)).then(of_gpt2)).unwrap_or(TokenizerChoice::Char)
    }

    /// The command line, quoted for a shell, without the flags that are `dropped` and with the words that are `added`.
    pub fn command_line(&self, dropped: &[&str], added: &[&str]) -> String {
        let (mut typed, mut words) = (self.arguments.iter().map(String::as_str), Vec::new());
        while let Some(word) = typed.next() {
            if word == "--sample-prompt" {
                words.extend([word].into_iter().chain(typed.next()));
            } else if !dropped.contains(&word.split('=').next().unwrap_or(word)) {
                words.push(word);
            } else if word != "--resume" && !word.contains('=') {
                typed.next();
            }
        }
        shlex::Quoter::new().allow_nul(true).join(words.into_iter().chain(added.iter().copied())).unwrap_or_default()
    }
}

/// The flags of `gpt-train eval`.
#[derive(Debug, Args)]
pub struct EvalFlags {
    /// A model file, a Hugging Face folder, or hf:owner/name
    pub model: PathBuf,
    /// Where the text is.
    #[command(flatten)]
    pub data: DataFlags,
    /// The tokens that a window predicts [default: the model's context]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 16))]
    pub context: Option<usize>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// What it runs on.
    #[command(flatten)]
    pub machine: MachineFlags,
}

/// Where the text is.
#[derive(Clone, Debug, Args)]
pub struct DataFlags {
    /// Text files or folders; - is standard input
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    pub data: Vec<PathBuf>,
    /// Read JSON Lines, a JSON array or CSV, and write each record as this, such as '{author}: {text}'
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub template: Option<Template>,
    /// The encoding of files that have no byte order mark [default: utf-8]
    #[arg(long, value_name = "LABEL", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
    /// Take special tokens that are written in the text, such as <|endoftext|>, as those tokens and not as text
    #[arg(long)]
    pub special_tokens: bool,
}

impl DataFlags {
    /// What becomes of special tokens in the text.
    pub fn specials(&self) -> Specials {
        if self.special_tokens { Specials::AsTokens } else { Specials::AsText }
    }

    /// What to read, as a list if `lines` is set.
    pub fn source(&self, lines: bool) -> Source {
        Source { paths: self.data.clone(), encoding: self.encoding, template: self.template.clone(), lines }
    }
}

/// What a run may use.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Machine")]
pub struct MachineFlags {
    /// cpu, cuda or cuda:N; auto takes a usable GPU if there is one, and keeps a resumed run on its device
    #[arg(long, env = "GPT_DEVICE", default_value = "auto")]
    pub device: Device,
    /// Of each rank [default: one for each core]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    pub threads: Option<usize>,
    /// Use no higher instruction set than portable, avx2, avx512 or neon
    #[arg(long, value_name = "LEVEL", env = "GPT_ISA", value_parser = Isa::at_most)]
    pub isa: Option<Isa>,
    /// The job that this process is part of.
    #[arg(skip)]
    pub ranks: Ranks,
}

impl MachineFlags {
    /// The threads to use.
    pub fn threads(&self) -> usize {
        let granted = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        // Ranks that are not bound to cores are each granted them all.
        let refresh_kind = RefreshKind::nothing().with_cpu(Default::default());
        let count_cores = || System::new_with_specifics(refresh_kind).map_or(granted, |system| system.cpus().len());
        let shared = || (count_cores() / self.ranks.local_count).clamp(1, granted);
        self.threads.unwrap_or_else(|| if self.ranks.local_count > 1 { shared() } else { granted })
    }

    /// The instruction set to use.
    pub fn isa(&self) -> Isa {
        self.isa.unwrap_or_else(Isa::detect)
    }
}

/// What matrices are multiplied in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Precision {
    /// The fastest on this device
    Auto,
    /// 32-bit floats
    F32,
    /// Bfloat16, which on a CPU is slow without AVX-512 BF16
    Bf16,
    /// 16-bit integers with a scale for each vector; only on a CPU, which --device auto then takes
    Int16,
}

impl Precision {
    /// Returns `None` for [`Self::Auto`], which depends on the device.
    pub fn to_format(self) -> Option<Format> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(Format::F32),
            Self::Bf16 => Some(Format::Bf16Dot),
            Self::Int16 => Some(Format::I16Dot),
        }
    }
}
