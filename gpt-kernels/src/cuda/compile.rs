//! Has NVRTC turn a module into machine code for one card, and keeps that in the user's cache.

use core::num::NonZeroUsize;
use std::string::String;
use std::sync::{Mutex, PoisonError};
use std::vec::Vec;
use std::{format, thread, vec};

use xxhash_rust::xxh3::xxh3_128;

use super::Result;
use super::disk_cache::CacheEntry;
use super::module::{Module, read_sources};
use super::nvrtc::{Compiled, Nvrtc, SourceFile};

/// Machine code, and not PTX, which a driver that is older than NVRTC would refuse. Threads may call it concurrently.
pub fn cubin(module: Module, capability: u32) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::find_for_driver(capability)?;
    let options = list_options(module, nvrtc.architecture);
    let entry = CacheEntry::new((&nvrtc.version, &options, module.get_file_name(), hash_sources()?), "cubin");
    if let Some(cubin) = entry.as_ref().and_then(CacheEntry::read) {
        return Ok(cubin);
    }
    let cubin = compile_module(&nvrtc, module, &options)?.cubin;
    entry.inspect(|entry| entry.write(&cubin));
    Ok(cubin)
}

/// Compiles every kernel for a compute capability such as 90, which needs NVRTC and no card. Each report names a
/// module, and says what registers and memory its kernels take.
pub fn assembler_reports(capability: u32) -> Result<Vec<(String, String)>> {
    let nvrtc = Nvrtc::find_for_capability(capability)?;
    let compile_report = |module: Module| {
        let options = [list_options(module, nvrtc.architecture), vec!["--ptxas-options=-v".into()]].concat();
        Ok((format!("{module:?}"), compile_module(&nvrtc, module, &options)?.log))
    };
    let pending = Mutex::new(Vec::from_iter([false, true].into_iter().flat_map(Module::samples)));
    let pop_module = || pending.lock().unwrap_or_else(PoisonError::into_inner).pop();
    thread::scope(|scope| {
        let spawn_worker = |_| scope.spawn(|| Vec::from_iter(core::iter::from_fn(pop_module).map(compile_report)));
        let thread_count = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let workers: Vec<_> = (0..thread_count).map(spawn_worker).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("compiling does not panic")).collect()
    })
}

/// Returns a hash of all kernel sources.
pub fn hash_sources() -> Result<u128> {
    let texts = Vec::from_iter(read_sources()?.iter().map(|source| &*source.text));
    Ok(xxh3_128(texts.join("\0").as_bytes()))
}

fn list_options(module: Module, architecture: u32) -> Vec<String> {
    let target = format!("--gpu-architecture=sm_{architecture}");
    // Generic lambdas would otherwise count as host functions.
    [vec![target, "--std=c++17".into(), "--device-as-default-execution-space".into()], module.definitions()].concat()
}

fn compile_module(nvrtc: &Nvrtc, module: Module, options: &[String]) -> Result<Compiled> {
    let files =
        Vec::from_iter(read_sources()?.iter().map(|source| SourceFile { name: source.name, text: &source.text }));
    let file = files.iter().find(|file| file.name == module.get_file_name()).expect("every module's file is listed");
    nvrtc.compile(file, &files, options)
}
