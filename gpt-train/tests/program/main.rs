//! `gpt-train`, as a user runs it.

mod auto_device;
mod data;
mod devices;
mod failures;
mod learning;
mod pretrained;
mod ranks;
mod resuming;
mod sizing;

use std::fs;
use std::path::PathBuf;

use assert_cmd::Command;
use gpt_core::Random;
use serde_json::Value;
use tempfile::TempDir;

/// A model and a run that take a moment. Later flags override these.
const SMALL: &str = "--layers 1 --width 32 --context 16 --batch 8 --steps 40";

/// `tests/cuda/check` runs these tests far from where they were built.
fn program() -> std::path::PathBuf {
    let moved = std::env::var_os("GPT_PROGRAMS").map(|folder| std::path::Path::new(&folder).join("gpt-train"));
    moved.unwrap_or(env!("CARGO_BIN_EXE_gpt-train").into())
}

/// A command under which `gpt-train` uses the CPU unless `--device` is given, also on a machine with a GPU.
fn create_command(program: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    let mut command = std::process::Command::new(program);
    command.env("GPT_DEVICE", "cpu");
    command
}

/// A folder to work in, with a corpus in `input.txt`.
struct Folder(TempDir);

fn corpus(seed: u64, words: usize) -> String {
    let (vocabulary, mut random) = (["café ", "north ", "wind ", "blows\n", "über ", "stone "], Random::new(seed));
    (0..words).map(|_| vocabulary[random.below(vocabulary.len())]).collect()
}

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("input.txt", corpus(0, 2_000));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = Command::from_std(create_command(program()));
        command.current_dir(self.0.path()).args(flags.split_whitespace());
        command
    }

    /// Standard output and standard error of a run that ends with `code`.
    #[track_caller]
    fn run(&self, flags: &str, code: i32) -> [String; 2] {
        let output = self.command(flags).assert().code(code).get_output().clone();
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    }

    /// The log of a small run.
    #[track_caller]
    fn train(&self, flags: &str) -> Vec<Value> {
        self.logged(&format!("{SMALL} {flags}"))
    }

    /// The log of a run with just these flags.
    #[track_caller]
    fn logged(&self, flags: &str) -> Vec<Value> {
        fs::remove_file(self.path("log.jsonl")).ok();
        self.run(&format!("--log log.jsonl --overwrite {flags}"), 0);
        serde_json::Deserializer::from_slice(&self.read("log.jsonl")).into_iter().map(Result::unwrap).collect()
    }

    /// The model that a small run writes.
    #[track_caller]
    fn model(&self, flags: &str) -> Vec<u8> {
        self.train(flags);
        self.read("model.safetensors")
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}
