//! Makes a generator on the device of `--device`. Under `auto`, a GPU is used only where it saves time.

use std::io::{Write, stderr};

use anyhow::Result;
use gpt_core::kernels::cuda::{Cuda, Device};
use gpt_core::{Dtype, Generator, Model, Options};

use crate::flags::count_useful_threads;
use crate::self_check::verify_generation;

/// Initializing the driver, creating a context and loading cached kernels.
const GPU_STARTUP_SECONDS: f64 = 1.0;
/// The CPU must be estimated to take this many times as long, since the estimates are rough.
const MIN_GPU_SPEEDUP: f64 = 1.5;
/// Copying the weights from pageable memory.
const GPU_UPLOAD_BYTES_PER_SECOND: f64 = 4e9;
/// A consumer card in f32.
const GPU_RATES: DeviceRates = DeviceRates { flop_per_second: 4e12, bytes_per_second: 250e9, layer_seconds: 40e-6 };
const CPU_FLOP_PER_THREAD_SECOND: f64 = 50e9;
const CPU_BYTES_PER_THREAD_SECOND: f64 = 12e9;
/// A desktop's memory bandwidth, which its threads share.
const CPU_MAX_BYTES_PER_SECOND: f64 = 60e9;

/// The work that a generator is expected to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workload {
    pub prompt_tokens: f64,
    /// Forward passes that each decode one token of every sequence in the batch.
    pub decode_steps: f64,
    pub batch_size: f64,
}

struct DeviceRates {
    flop_per_second: f64,
    bytes_per_second: f64,
    /// The latency of one layer's kernels in a decode step.
    layer_seconds: f64,
}

impl Workload {
    /// Decides from the model and the core count alone, since even finding a GPU takes much of its start-up time.
    fn repays_gpu_startup(self, model: &Model) -> bool {
        // Not `--threads`, which must not change the text of a seed.
        let thread_count = count_useful_threads(model.config()) as f64;
        let cpu_rates = DeviceRates {
            flop_per_second: thread_count * CPU_FLOP_PER_THREAD_SECOND,
            bytes_per_second: (thread_count * CPU_BYTES_PER_THREAD_SECOND).min(CPU_MAX_BYTES_PER_SECOND),
            layer_seconds: 0.0,
        };
        let startup_seconds = GPU_STARTUP_SECONDS + count_weight_bytes(model) / GPU_UPLOAD_BYTES_PER_SECOND;
        let gpu_seconds = startup_seconds + self.estimate_seconds(model, &GPU_RATES);
        self.estimate_seconds(model, &cpu_rates) > MIN_GPU_SPEEDUP * gpu_seconds
    }

    fn estimate_seconds(self, model: &Model, rates: &DeviceRates) -> f64 {
        let token_seconds = 2.0 * model.parameters() as f64 / rates.flop_per_second;
        let read_seconds = count_weight_bytes(model) / rates.bytes_per_second;
        let latency_seconds = model.config().layers as f64 * rates.layer_seconds;
        let step_seconds = latency_seconds + read_seconds.max(self.batch_size * token_seconds);
        self.prompt_tokens * token_seconds + self.decode_steps * step_seconds
    }
}

fn count_weight_bytes(model: &Model) -> f64 {
    let element_size = match model.dtype() {
        Dtype::F32 => 4.0,
        Dtype::F16 | Dtype::Bf16 => 2.0,
        Dtype::Int8 => 1.0,
    };
    element_size * model.parameters() as f64
}

/// A GPU that cannot be used is an error, unless `device` is `auto`.
pub fn create_generator(device: Device, model: Model, options: Options, workload: Workload) -> Result<Generator> {
    let gpu_generator = match device {
        Device::Auto if options.exact || !workload.repays_gpu_startup(&model) => None,
        Device::Auto => create_gpu_generator(device, model, options).unwrap_or_else(|reason| {
            writeln!(stderr(), "note: using the CPU, not the GPU: {reason:#}").ok();
            None
        }),
        Device::Cpu | Device::Cuda(_) => create_gpu_generator(device, model, options)?,
    };
    Ok(gpu_generator.map_or_else(|| Generator::new(model, options), Ok)?)
}

fn create_gpu_generator(device: Device, model: Model, options: Options) -> Result<Option<Generator>> {
    let Some(card) = device.open_card(0)? else { return Ok(None) };
    verify_generation(&card, &model, options.cache)?;
    let generator = Generator::on_gpu(model, options, Cuda::new(&card)?)?;
    crate::check(&generator).map(|()| Some(generator))
}
