//! `--device auto`, on the shim's GPUs.

use std::env;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use crate::{Folder, SMALL};

const ON_GPU: &str = "machine   cuda:0, CPU shim";
const FALLBACK_NOTE: &str = "note: using the CPU, not the GPU: ";
const SHORT_RUN: &str = "--data input.txt --steps 2 --val-fraction 0.01 --overwrite";

/// A test directory on a machine whose environment variables configure the shim.
struct ShimMachine {
    directory: Folder,
    variables: Vec<(&'static str, String)>,
}

impl ShimMachine {
    fn new() -> Self {
        Self { directory: Folder::new(), variables: Vec::new() }
    }

    fn set_variable(&mut self, name: &'static str, value: impl ToString) -> &mut Self {
        self.variables.push((name, value.to_string()));
        self
    }

    /// Replaces the GPU by one that has no cached verdict.
    fn replace_gpu(&mut self) -> &mut Self {
        self.set_variable("SHIM_UUID", RandomState::new().hash_one(0) >> 1)
    }

    /// Copies the shim to `path`, and returns the directory of the copy.
    fn install_library(&self, path: &str) -> String {
        let shim = PathBuf::from(env::var_os("SHIM_FOLDER").unwrap()).join("libcuda.so");
        self.directory.write(path, std::fs::read(shim).unwrap());
        self.directory.path(path).parent().unwrap().display().to_string()
    }

    /// Returns the standard error of a run that exits with `code`.
    #[track_caller]
    fn run_program(&self, flags: &str, code: i32) -> String {
        let mut command = self.directory.command(flags);
        command.env_remove("GPT_DEVICE").envs(self.variables.clone());
        String::from_utf8(command.assert().code(code).get_output().stderr.clone()).unwrap()
    }

    #[track_caller]
    fn run_training(&self, flags: &str, code: i32) -> String {
        self.run_program(&format!("{SMALL} {SHORT_RUN} {flags}"), code)
    }

    #[track_caller]
    fn assert_uses_gpu(&self) {
        assert_contains(&self.run_training("--dry-run", 0), ON_GPU);
    }

    /// Asserts that `auto` gives `reason` and uses the CPU, and that `cuda` fails with it.
    #[track_caller]
    fn assert_rejects_gpu(&self, reason: &str) {
        let stderr = self.run_training("", 0);
        assert_contains(&stderr, FALLBACK_NOTE);
        assert_contains(&stderr, reason);
        assert_contains(&stderr, "threads: ");
        assert_contains(&self.run_training("--device cuda", 1), reason);
    }
}

#[track_caller]
fn assert_contains(stderr: &str, expected: &str) {
    assert!(stderr.contains(expected), "no {expected:?} in:\n{stderr}");
}

#[track_caller]
fn assert_uses_cpu_silently(stderr: &str) {
    assert_contains(stderr, "threads: ");
    assert!(!stderr.contains(FALLBACK_NOTE), "{stderr}");
}

#[test]
fn auto_uses_the_cpu_silently_without_a_gpu() {
    let mut machine = ShimMachine::new();
    // Hides any GPU from the real driver, and from the shim: 100 is CUDA_ERROR_NO_DEVICE.
    machine.set_variable("CUDA_VISIBLE_DEVICES", "-1").set_variable("SHIM_INIT_STATUS", 100);
    assert_uses_cpu_silently(&machine.run_training("", 0));
    let actual = machine.directory.read("model.safetensors");
    assert_eq!(actual, machine.directory.model(&format!("{SHORT_RUN} --device cpu")));
}

#[test]
#[ignore = "needs the shim"]
fn shim_auto_explains_an_unusable_gpu() {
    ShimMachine::new().set_variable("SHIM_CAPABILITY", 61).assert_rejects_gpu("is too old");
    ShimMachine::new().set_variable("SHIM_CAPABILITY", 120).assert_rejects_gpu("compute capability 12.0, only for 7.5");
    ShimMachine::new().set_variable("SHIM_DRIVER", 11_080).assert_rejects_gpu("it is for CUDA 11");
    ShimMachine::new().set_variable("SHIM_INIT_STATUS", 803).assert_rejects_gpu("cuInit");
    ShimMachine::new().set_variable("SHIM_MEMORY", 100).assert_rejects_gpu("has 100.00 MiB free");
    ShimMachine::new().set_variable("GPT_CUDA_LIBRARY_PATH", "/missing").assert_rejects_gpu("pip install");
    assert_uses_cpu_silently(&ShimMachine::new().run_training("--precision int16", 0));
}

#[test]
#[ignore = "needs the shim"]
fn shim_verdicts_are_cached_by_device_and_driver() {
    let mut machine = ShimMachine::new();
    machine.replace_gpu().set_variable("SHIM_CORRUPT", 1).assert_rejects_gpu("failed its self-check");
    machine.set_variable("SHIM_CORRUPT", 0).assert_rejects_gpu("failed its self-check");
    machine.set_variable("SHIM_DRIVER", 13_010).assert_uses_gpu();
    // A pass is cached too, so the check does not see this.
    machine.set_variable("SHIM_CORRUPT", 1).assert_uses_gpu();
}

#[test]
#[ignore = "needs the shim"]
fn shim_cublaslt_is_checked_for_runs_that_use_it() {
    const LARGE_RUN: &str = "--width 1024 --batch 64 --context 64 --dry-run";
    let mut machine = ShimMachine::new();
    assert_contains(&machine.run_training(LARGE_RUN, 0), "cuda:0, CPU shim");
    machine.replace_gpu().set_variable("SHIM_CORRUPT_BLAS", 1).assert_uses_gpu();
    assert_contains(&machine.run_training(LARGE_RUN, 0), "with cuBLASLt, cuda:0 (CPU shim) failed its self-check");
}

#[test]
#[ignore = "needs the shim"]
fn shim_transient_failures_are_not_cached() {
    let mut machine = ShimMachine::new();
    machine.replace_gpu().set_variable("SHIM_MEMORY", 1).assert_rejects_gpu("too little free memory");
    machine.set_variable("SHIM_MEMORY", 16_384).assert_uses_gpu();
}

#[test]
#[ignore = "needs the shim"]
fn shim_library_search_covers_wheels_and_skips_a_compiler_newer_than_the_driver() {
    let mut machine = ShimMachine::new();
    let toolkit = machine.install_library("toolkit/libnvrtc.so.13");
    machine.set_variable("SHIM_DRIVER", 12_040).set_variable("GPT_CUDA_LIBRARY_PATH", &toolkit);
    machine.assert_rejects_gpu("is newer than the NVIDIA driver, which is for CUDA 12");

    machine.install_library("venv/lib/python3.13/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12");
    let loader_path = format!("{toolkit}:{}", env::var("LD_LIBRARY_PATH").unwrap());
    let virtual_environment = machine.directory.path("venv");
    machine.set_variable("GPT_CUDA_LIBRARY_PATH", "").set_variable("LD_LIBRARY_PATH", loader_path);
    // No NVRTC compiles for this capability, so the error lists all that were tried.
    machine.set_variable("VIRTUAL_ENV", virtual_environment.display()).set_variable("SHIM_CAPABILITY", 990);
    assert_contains(&machine.run_training("--device cuda", 1), "cuda_nvrtc/lib/libnvrtc.so.12) cannot compile");

    let fallback = machine.install_library("older/libnvrtc.so.12");
    machine.variables.clear();
    machine.set_variable("SHIM_DRIVER", 12_040).set_variable("GPT_CUDA_LIBRARY_PATH", format!("{toolkit}:{fallback}"));
    machine.assert_uses_gpu();
}

#[test]
#[ignore = "needs the shim"]
fn shim_resumed_runs_stay_on_their_device() {
    let mut machine = ShimMachine::new();
    machine.run_training("--device cpu", 0);
    assert_uses_cpu_silently(&machine.run_training("--resume --steps 3", 0));
    machine.run_training("--resume --steps 4 --device cuda:1", 0);
    assert_contains(&machine.run_training("--resume --steps 5", 0), "machine   cuda:1");

    machine.set_variable("SHIM_INIT_STATUS", 100);
    assert_contains(&machine.run_training("--resume --steps 6", 1), "it ran on cuda:1, and --device cpu would move it");
    assert_uses_cpu_silently(&machine.run_training("--resume --steps 6 --device cpu", 0));
}

#[test]
#[ignore = "needs the shim"]
fn shim_eval_starts_the_gpu_only_for_much_work() {
    let mut machine = ShimMachine::new();
    machine.run_training("--device cpu --steps 0 --layers 4 --width 512 --optimizer adamw", 0);
    machine.directory.write("short.txt", crate::corpus(1, 40));
    // The note about this GPU shows whether it was tried.
    machine.set_variable("SHIM_CAPABILITY", 61);
    assert_eq!(machine.run_program("eval model.safetensors --data short.txt --threads 1", 0), "");
    assert_contains(&machine.run_program("eval model.safetensors --data input.txt --threads 1", 0), FALLBACK_NOTE);
}

#[test]
#[ignore = "needs the shim"]
fn shim_gpu_budget_changes_only_large_runs() {
    let directory = Folder::new();
    let read_plan = |device: &str| directory.logged(&format!("--data input.txt --dry-run --device {device}")).remove(0);
    // As long as Tiny Shakespeare.
    directory.write("input.txt", crate::corpus(0, 197_000));
    assert_eq!(read_plan("cuda")["config"], read_plan("cpu")["config"]);
    assert_eq!(read_plan("cuda")["recipe"], read_plan("cpu")["recipe"]);
    directory.write("input.txt", crate::corpus(0, 4_000_000));
    assert!(read_plan("cuda")["parameters"].as_u64() > read_plan("cpu")["parameters"].as_u64());
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_stops_a_diverged_run_before_the_next_evaluation() {
    let flags = "--device cuda --optimizer adamw --lr 1000 --weight-decay 1 --steps 1000000 --eval-every 1000000";
    let stderr = ShimMachine::new().run_training(flags, 1);
    assert_contains(&stderr, "the loss is not finite at step");
    assert!(!stderr.contains("at step 1000000"), "{stderr}");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_sizes_a_run_by_time() {
    let flags = "--data input.txt --layers 1 --width 32 --context 16 --device cuda --time 20s --dry-run";
    assert_contains(&ShimMachine::new().run_program(flags, 0), "To repeat this run");
}
