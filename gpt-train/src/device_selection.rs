//! Turns `--device` into a [`Machine`], with the same decision on every rank.

use std::collections::HashSet;
use std::panic::resume_unwind;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use gpt_kernels::cuda::{Card, Device, load_nccl};
use serde_json::json;

use crate::flags::{MachineFlags, Precision};
use crate::machine::{Gpu, Machine, resolve_gpu_format};
use crate::ranks::Ranks;
use crate::self_check::verify_training;
use crate::show::Console;

/// A GPU that is being opened and checked on another thread, which takes about a second. All ranks must call each
/// method together.
pub struct DeviceSelection {
    cpu: Machine,
    device: Device,
    thread: Option<JoinHandle<Result<Option<Gpu>>>>,
}

impl DeviceSelection {
    /// Starts to open `device`, which takes the place of the one in `flags`.
    pub fn start(flags: &MachineFlags, device: Device, precision: Precision, console: &Console) -> Result<Self> {
        let ranks = flags.ranks;
        let mut device = if device == Device::Auto && precision == Precision::Int16 { Device::Cpu } else { device };
        if ranks.count > 1 && ranks.any(device == Device::Auto) {
            let has_gpus = has_gpu_per_rank(device, ranks).inspect_err(|reason| console.report_cpu_fallback(reason));
            if !has_gpus.unwrap_or(false) && device == Device::Auto {
                device = Device::Cpu;
            }
        }
        let spawn_thread = || thread::Builder::new().spawn(move || open_gpu(device, ranks, precision));
        let thread = (device != Device::Cpu).then(spawn_thread).transpose().context("cannot start a thread")?;
        Ok(Self { cpu: Machine::on_cpu(flags), device, thread })
    }

    /// Waits for the GPU. One that cannot be used is an error, unless the device is `auto`.
    pub fn finish(mut self, console: &Console) -> Result<Machine> {
        let ranks = self.cpu.ranks;
        let join_thread = |thread: JoinHandle<_>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        let opened = self.thread.take().map_or(Ok(None), join_thread);
        let opened = ranks.agree(if self.device == Device::Auto { Ok(opened) } else { opened.map(Ok) })?;
        let gpu = ranks.agree(opened).inspect_err(|reason| console.report_cpu_fallback(reason)).unwrap_or(None);
        let mut machine = Machine { gpu, ..self.cpu.clone() };
        if ranks.count == 1 {
            return Ok(machine);
        }

        let free_memory = ranks.compute_min(machine.gpu.as_ref().map_or(u64::MAX, |gpu| gpu.free_memory));
        machine.gpu.iter_mut().for_each(|gpu| gpu.free_memory = free_memory);
        if ranks.any(machine.has_optional_gpu())
            && let Err(reason) = ranks.ensure_same(json!({ "the device": machine.kind() }))
        {
            console.report_cpu_fallback(&reason);
            machine.gpu.take_if(|gpu| gpu.requested == Device::Auto);
        }
        Ok(machine)
    }
}

impl Drop for DeviceSelection {
    /// The driver's exit handlers must not run while another thread is inside it.
    fn drop(&mut self) {
        self.thread.take().map(JoinHandle::join);
    }
}

fn open_gpu(device: Device, ranks: Ranks, precision: Precision) -> Result<Option<Gpu>> {
    let verify_card = |card: Card| {
        verify_training(&card, resolve_gpu_format(&card, precision)?)?;
        Ok(Gpu { free_memory: card.free_memory()?, card, requested: device })
    };
    device.open_card(ranks.local_index)?.map(verify_card).transpose()
}

/// Returns false if no rank has a GPU, and an error if the ranks cannot train on theirs together. It creates no
/// context, since many ranks may see the same GPU.
fn has_gpu_per_rank(device: Device, ranks: Ranks) -> Result<bool> {
    let uuid = ranks.agree(device.read_uuid(ranks.local_index).map_err(Into::into))?;
    if !ranks.any(uuid.is_some()) {
        return Ok(false);
    }
    let uuids: Vec<_> = (0..ranks.count).map(|rank| ranks.of_rank(rank, uuid)).collect::<Result<_>>()?;
    let gpu_count = HashSet::<_>::from_iter(uuids.into_iter().flatten()).len();
    ensure!(gpu_count == ranks.count, "each of the {} ranks needs its own GPU, and they have {gpu_count}", ranks.count);
    ranks.agree(load_nccl().map_err(Into::into)).map(|()| true)
}
