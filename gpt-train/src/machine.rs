//! What a run computes on, and what it takes to fit there.

use std::fmt;

use anyhow::{Result, ensure};
use gpt_core::{Config, Layout};
use gpt_kernels::cuda::{self, Card, Cuda, Invitation};
use gpt_kernels::{Cpu, Format, Isa, Training};
use indicatif::HumanBytes;

use crate::engine::Crew;
use crate::flags::{MachineFlags, Precision};
use crate::ranks::Ranks;
use crate::self_check::verify_blas;
use crate::show::Console;

/// The tokens that a thread takes in one pass: enough to pay for reading the weights, few enough to stay in cache.
const PASS_TOKENS: usize = 256;
/// The most that a GPU takes. More would be no faster.
const GPU_PASS_TOKENS: usize = 32 * 1_024;
/// What a GPU needs beside the buffers that are counted: its context, the kernels' scratch and the graphs.
const GPU_OVERHEAD: u64 = 1 << 30;

/// The device that the flags ask for.
#[derive(Clone, Debug)]
pub struct Machine {
    /// Of the CPU, which draws the samples even beside a GPU.
    pub isa: Isa,
    /// Of the CPU.
    pub threads: usize,
    /// The GPU, if one does the work.
    pub gpu: Option<Gpu>,
    /// Its place among the machines of a job.
    pub ranks: Ranks,
}

/// A GPU that has passed its self-check.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// The opened device.
    pub card: Card,
    /// The `--device` that selected it.
    pub requested: cuda::Device,
    /// In bytes, at start-up. It is the minimum over the ranks, so that all of them accept or refuse a plan.
    pub free_memory: u64,
}

/// A run exceeds a GPU's memory or the index range of its kernels, or needs a cuBLASLt that fails its self-check.
#[derive(Debug)]
struct UnsuitableGpuError(String);

impl fmt::Display for UnsuitableGpuError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UnsuitableGpuError {}

impl Gpu {
    /// Refuses passes of `rows` tokens that need more `bytes` than are free. The error ends with `remedy`.
    pub fn validate_capacity(&self, config: &Config, rows: usize, bytes: u64, remedy: &str) -> Result<()> {
        let needed = HumanBytes(bytes + GPU_OVERHEAD);
        let free = HumanBytes(self.free_memory);
        let widest = config.attention_heads().qkv_width().max(config.activation.inputs(config.hidden));
        let largest = count_largest_tensor(config);
        let message = if needed.0 > free.0 {
            format!("this run needs {needed} of memory, and {} has {free} free: {remedy}", self.card)
        } else if largest > Cuda::MOST_ELEMENTS {
            format!("a tensor of {largest} numbers is too large for the GPU's kernels")
        } else if rows * widest > Cuda::MOST_ELEMENTS {
            format!("a pass is too large for the GPU's kernels: {remedy}")
        } else {
            return Ok(());
        };
        Err(UnsuitableGpuError(message).into())
    }

    /// Runs cuBLASLt's self-check, if training passes of `rows` tokens in `format` would use that library.
    pub fn validate_blas(&self, config: &Config, rows: usize, format: Format) -> Result<()> {
        let max_flop = 2 * rows as u64 * count_largest_tensor(config) as u64;
        if format != Format::Bf16Dot || max_flop < Cuda::MIN_BLAS_FLOP {
            return Ok(());
        }
        verify_blas(&self.card).map_err(|reason| UnsuitableGpuError(format!("with cuBLASLt, {reason:#}")).into())
    }
}

fn count_largest_tensor(config: &Config) -> usize {
    Layout::flat(*config).tensors().map(|tensor| tensor.parameters()).max().unwrap_or(0)
}

/// Returns what `precision` means on `card`.
pub(crate) fn resolve_gpu_format(card: &Card, precision: Precision) -> Result<Format> {
    ensure!(precision != Precision::Int16, "--precision int16 is for CPUs: use bf16 or f32");
    Ok(precision.to_format().unwrap_or(card.training_format()))
}

impl Machine {
    /// The CPU that `flags` describe.
    pub fn on_cpu(flags: &MachineFlags) -> Self {
        Self { isa: flags.isa(), threads: flags.threads(), gpu: None, ranks: flags.ranks }
    }

    /// Whether `--device auto` chose a GPU.
    pub(crate) fn has_optional_gpu(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.requested == cuda::Device::Auto)
    }

    /// Calls `work` with this machine, and again with its CPU if `--device auto` chose a GPU that cannot run it.
    pub(crate) fn run_with_cpu_fallback<T>(&self, console: &Console, work: impl Fn(&Self) -> Result<T>) -> Result<T> {
        match work(self) {
            Err(reason) if self.has_optional_gpu() && reason.is::<UnsuitableGpuError>() => {
                console.report_cpu_fallback(&reason);
                work(&Self { gpu: None, ..*self })
            }
            result => result,
        }
    }

    /// Returns the `--device` on which a run of this machine resumes.
    pub(crate) fn get_resume_device(&self) -> cuda::Device {
        match self.gpu.as_ref().map(|gpu| gpu.requested) {
            None => cuda::Device::Cpu,
            Some(cuda::Device::Cuda(index)) if self.ranks.count == 1 => cuda::Device::Cuda(index),
            Some(_) => cuda::Device::Cuda(None),
        }
    }

    /// What `precision` means here.
    pub fn format(&self, precision: Precision) -> Result<Format> {
        match &self.gpu {
            Some(gpu) => resolve_gpu_format(&gpu.card, precision),
            None => Ok(precision.to_format().unwrap_or(self.isa.training_format())),
        }
    }

    /// What must be the same on every rank, or their weights would drift apart by rounding. On a GPU it loads cuBLASLt,
    /// which is slow.
    pub fn kind(&self) -> String {
        match &self.gpu {
            Some(Gpu { card, .. }) => {
                format!("{}, {} cuBLASLt", card.name, if card.has_blas() { "with" } else { "without" })
            }
            None => self.to_string(),
        }
    }

    /// How many of this rank take a share of a batch of sequences, each with a gradient of so many `parameters`.
    pub fn replicas(&self, parameters: usize, batch: usize) -> usize {
        if self.gpu.is_some() {
            1
        } else {
            Crew::replicas_for(self.threads, parameters, batch.div_ceil(self.ranks.count))
        }
    }

    /// The sequences in one pass of each of so many replicas. On a GPU it is halved until the bytes that it `needs`
    /// fit. It decides the rounding, so what is free matters only if other programs use over a fifth of the memory.
    pub fn micro_batch(&self, context: usize, replicas: usize, needs: impl Fn(usize) -> u64) -> usize {
        let Some(gpu) = &self.gpu else { return (self.threads / replicas * PASS_TOKENS / context).max(1) };
        let max_bytes = gpu.free_memory.min(gpu.card.memory / 10 * 8);
        let mut halves =
            std::iter::successors(Some(GPU_PASS_TOKENS / context), |count| (*count > 1).then_some(count / 2));
        halves.find(|&count| needs(count) + GPU_OVERHEAD <= max_bytes).unwrap_or(1).max(1)
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.gpu {
            Some(Gpu { card, .. }) => write!(f, "cuda:{}, {}", card.index, card.name),
            None => write!(f, "{}, threads: {}", self.isa, self.threads),
        }
    }
}

/// A backend that a [`Machine`] can stand for.
pub trait Device: Training {
    /// The replicas for a model of `parameters` and batches of `batch` sequences.
    fn crew(machine: &Machine, parameters: usize, batch: usize) -> Result<Crew<Self>>;
}

impl Device for Cpu<'static> {
    fn crew(machine: &Machine, parameters: usize, batch: usize) -> Result<Crew<Self>> {
        let Machine { isa, threads, ranks, .. } = *machine;
        let crew = Crew::on_cpu(isa, threads, parameters, batch.div_ceil(ranks.count))?;
        Ok(crew.among(ranks, |_, ranks, numbers| ranks.sum_each(numbers)))
    }
}

impl Device for Cuda {
    fn crew(machine: &Machine, _: usize, _: usize) -> Result<Crew<Self>> {
        let ranks = machine.ranks;
        let mut crew = Crew::new(machine.gpu.iter().map(|gpu| Cuda::new(&gpu.card)).collect::<Result<_, _>>()?)?;
        if ranks.count == 1 {
            return Ok(crew);
        }
        let mut invitation = ranks.on_lead(|| Ok(Invitation::new()?))?.unwrap_or(Invitation([0; _]));
        ranks.spread(&mut invitation.0);
        crew.lead().meet(invitation, ranks.index, ranks.count)?;
        Ok(crew.among(ranks, |cuda, _, numbers| cuda.sum_with_peers(numbers)))
    }
}

/// Evaluates an expression in which the type `$device` is the backend of a [`Machine`].
macro_rules! on_device {
    ($machine:expr, |$device:ident| $work:expr) => {
        if $machine.gpu.is_some() {
            type $device = gpt_kernels::cuda::Cuda;
            $work
        } else {
            type $device = gpt_kernels::Cpu<'static>;
            $work
        }
    };
}

pub(crate) use on_device;
