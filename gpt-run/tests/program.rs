//! `gpt-run`, as a user runs it, on a model that gpt-train has just written.

use std::fs;
use std::process::Stdio;
use std::sync::LazyLock;

use assert_cmd::Command;
use serde_json::Value;
use tempfile::TempDir;

const LINE: &str = "the quick brown fox jumps over the lazy dog at the café\n";

static MODEL: LazyLock<Vec<u8>> = LazyLock::new(|| train(&LINE.repeat(100), ""));
static LIST_MODEL: LazyLock<Vec<u8>> = LazyLock::new(|| train(&list().join("\n"), "--lines"));

/// A third of the three-digit numbers under one tag, and all two-letter words of `a` to `e` under another.
fn list() -> Vec<String> {
    let mut random = gpt_core::Random::new(0);
    let numbers = (100..1_000).filter(|_| random.below(3) == 0).map(|number| format!("n|{number}"));
    let words = ('a'..='e').flat_map(|first| ('a'..='e').map(move |second| format!("w|{first}{second}")));
    numbers.chain(words.cycle().take(300)).collect()
}

fn train(text: &str, more_flags: &str) -> Vec<u8> {
    let folder = TempDir::new().unwrap();
    let [data, out] = ["input.txt", "model"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    fs::write(&data, text).unwrap();
    let flags = "gpt-train --layers 1 --width 32 --context 32 --steps 400 --lr 0.01 --threads 1 --precision f32"
        .split(' ')
        .chain(more_flags.split_whitespace())
        .chain(["--device", "cpu", "--tied", "true", "--data", &data, "--out", &out]);
    gpt_train::train(&gpt_train::flags::Cli::from_arguments(flags).unwrap().train).unwrap();
    fs::read(out).unwrap()
}

/// `tests/cuda/check` runs these tests far from where they were built.
fn program() -> std::path::PathBuf {
    let moved = std::env::var_os("GPT_PROGRAMS").map(|folder| std::path::Path::new(&folder).join("gpt-run"));
    moved.unwrap_or(env!("CARGO_BIN_EXE_gpt-run").into())
}

/// A folder to work in, with the models as `model` and `list`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("model"), &*MODEL).unwrap();
        fs::write(folder.path().join("list"), &*LIST_MODEL).unwrap();
        Self(folder)
    }

    fn command(&self, arguments: &[&str]) -> std::process::Command {
        let mut command = std::process::Command::new(program());
        // The expected texts are the CPU's, also on a machine with a GPU.
        command.current_dir(self.0.path()).env("GPT_DEVICE", "cpu").args(arguments);
        command
    }

    /// Standard output and standard error of a run that ends with `code`.
    #[track_caller]
    fn run(&self, arguments: &[&str], code: i32) -> [String; 2] {
        let output = Command::from_std(self.command(arguments)).assert().code(code).get_output().clone();
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[track_caller]
    fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat(), 0)[0]).unwrap()
    }
}

#[test]
fn it_prints_the_prompt_and_goes_on_past_the_context() {
    let folder = Folder::new();
    let expected: String = LINE.chars().cycle().take("the quick".len() + 500).chain(['\n']).collect();
    for choice in [["--temperature", "0"], ["--top-k", "1"], ["--top-p", "0.01"]] {
        assert_eq!(folder.run(&[&["model", "the quick"], &choice[..]].concat(), 0), [&expected, ""]);
    }
    let portable = folder.command(&["model", "the quick", "--top-k", "1"]).env("GPT_ISA", "portable").output().unwrap();
    assert_eq!(portable.stdout, expected.as_bytes());
}

#[test]
fn it_starts_a_line_when_there_is_no_prompt() {
    assert_eq!(Folder::new().run(&["model", "--tokens", "9", "--temperature", "0"], 0)[0], "the quick\n");
}

#[test]
fn json_has_the_seed_that_repeats_the_text() {
    let (folder, wild) = (Folder::new(), ["model", "the ", "--temperature", "5", "--tokens", "40"]);
    let sample = folder.json(&wild);
    assert_eq!([&sample["prompt_ids"], &sample["ids"]].map(|ids| ids.as_array().unwrap().len()), [4, 40]);
    assert_eq!(sample["stop"], "length");
    assert_ne!(folder.json(&wild)["text"], sample["text"]);
    let [again, _] = folder.run(&[&wild[..], &["--seed", &sample["seed"].to_string()]].concat(), 0);
    assert_eq!(again, format!("the {}\n", sample["text"].as_str().unwrap()));
}

#[test]
fn a_prompt_is_normalized_as_the_corpus_was() {
    let folder = Folder::new();
    assert_eq!(
        folder.json(&["model", "cafe\u{301}\r\n"])["prompt_ids"],
        folder.json(&["model", "café\n"])["prompt_ids"]
    );
}

#[test]
fn info_shows_the_shape_the_tokenizer_and_the_training() {
    let folder = Folder::new();
    let info = folder.json(&["info", "model"]);
    assert_eq!(
        [&info["config"]["width"], &info["config"]["vocab"], &info["training"]["recipe"]["steps"]],
        [32, 29, 400]
    );
    assert!(info["memory"]["image_bytes"].as_u64().unwrap() > 4 * info["parameters"].as_u64().unwrap());
    assert!(folder.run(&["info", "model"], 0)[0].contains("abcdefghijklmnopqrstuvwxyzé"));
}

#[test]
fn a_converted_model_says_the_same_and_no_file_is_lost() {
    let folder = Folder::new();
    let greedy = |model| folder.run(&[model, "the q", "--temperature", "0"], 0);
    for dtype in ["f16", "bf16"] {
        folder.run(&["convert", "model", "--out", "small", "--dtype", dtype], 0);
        assert_eq!(folder.json(&["info", "small"])["dtype"], dtype);
        assert_eq!(greedy("small"), greedy("model"));
    }
    assert_eq!(folder.json(&["info", "small.1"])["dtype"], "f16");
}

#[test]
fn bench_gives_both_speeds() {
    let speeds = Folder::new().json(&["bench", "model", "--prompt-tokens", "8", "--tokens", "8"]);
    assert!(
        ["prefill", "decode"].iter().all(|test| speeds[format!("{test}_tokens_per_second")].as_f64().unwrap() > 0.0)
    );
}

#[test]
fn a_reader_that_leaves_is_no_error() {
    let folder = Folder::new();
    let mut command = folder.command(&["model", "--tokens", "1000000000"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn each_failure_has_one_clear_message() {
    let folder = Folder::new();
    fs::write(folder.0.path().join("cut"), &MODEL[..MODEL.len() / 2]).unwrap();
    for (arguments, message) in [
        (&["missing"][..], "cannot load missing"),
        (&["cut"], "cut short"),
        (&["model", "--novel"], "--lines"),
        (&["info", "cut"], "cut short"),
        (&["model", "the Queen, the Queen!"], "characters: 'Q', ',', '!'"),
        (&["bench", "model", "--prompt-tokens", "33"], "context"),
        (&["convert", "model", "--out", "model", "--dtype", "f16", "--overwrite"], "one of the inputs"),
    ] {
        let [out, error] = folder.run(arguments, 1);
        assert!(out.is_empty() && error.lines().count() == 1 && error.contains(message), "{arguments:?}: {error}");
    }
    for arguments in
        [&[][..], &["model", "--temperature", "-1"], &["model", "--top-p", "0"], &["model", "--threads", "0"]]
    {
        folder.run(arguments, 2);
    }
}

#[test]
fn a_list_gives_whole_items_and_a_tag_steers_them() {
    let folder = Folder::new();
    let items = |prompt| folder.run(&["list", prompt, "--count", "20", "--seed", "1", "--top-p", "0.95"], 0)[0].clone();
    let is_number =
        |item: &str| item.strip_prefix("n|").is_some_and(|rest| rest.len() == 3 && rest.parse::<u32>().is_ok());
    let is_word = |item: &str| {
        item.strip_prefix("w|").is_some_and(|rest| rest.len() == 2 && rest.chars().all(char::is_alphabetic))
    };
    let counts = |prompt| {
        [
            items(prompt).lines().filter(|item| is_number(item)).count(),
            items(prompt).lines().filter(|item| is_word(item)).count(),
        ]
    };
    assert_eq!([counts("n|"), counts("w|")], [[20, 0], [0, 20]]);
    assert!(matches!(counts(""), [numbers @ 1..20, words] if numbers + words == 20));
    assert_eq!(folder.json(&["list"])["stop"], "end");
    assert_eq!(folder.json(&["info", "list"])["lines"], true);
}

#[test]
fn novel_items_are_neither_in_the_list_nor_repeated() {
    let folder = Folder::new();
    folder.run(&["convert", "list", "--dtype", "f16", "--out", "half"], 0);
    let distinct_and_new = |arguments: &[&str]| {
        let [out, _] = folder.run(&[&["half", "n|", "--count", "100", "--seed", "1"], arguments].concat(), 0);
        assert_eq!(out.lines().count(), 100);
        out.lines()
            .filter(|item| !list().iter().any(|known| known == item))
            .collect::<std::collections::HashSet<_>>()
            .len()
    };
    assert!(distinct_and_new(&[]) < 90);
    assert_eq!(distinct_and_new(&["--novel"]), 100);
    assert!(folder.run(&["list", "w|", "--novel", "--top-k", "1"], 1)[1].contains("no more"));
}

#[test]
fn each_of_several_samples_has_the_seed_that_repeats_it() {
    let (folder, wild) = (Folder::new(), ["model", "--temperature", "5", "--tokens", "20"]);
    let [out, _] = folder.run(&[&wild[..], &["--count", "3", "--json"]].concat(), 0);
    let samples: Vec<Value> = out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(samples.len() == 3 && samples[1]["text"] != samples[2]["text"]);
    assert_eq!(folder.json(&[&wild[..], &["--seed", &samples[2]["seed"].to_string()]].concat()), samples[2]);
}

#[test]
fn an_interactive_session_takes_prompts_and_commands() {
    let folder = Folder::new();
    let script = [
        ("/help", "", "/carry"),
        ("/set temperature 0", "", "temperature 0,"),
        ("/set tokens 6", "", "tokens 6, temperature 0,"),
        ("/set top-p 7", "", "top-p must be"),
        ("the quick", "the quick brown\n", ""),
        (r"the café\nthe Qquick!", "the café\nthe quick brown\n", "'Q', '!'; they are skipped"),
        ("/carry on", "", "carry on"),
        ("", " fox j\n", ""),
        ("umps", "umps over \n", ""),
        ("/reset", "", ""),
        ("", "the qu\n", ""),
        ("/load missing", "", "cannot load missing"),
        ("/dance", "", "no command"),
        ("/load list", "", "loaded list"),
        ("n|123", "n|123\n", ""),
        ("/quit", "", ""),
        ("never read", "", ""),
    ];
    let mut command = Command::from_std(folder.command(&["model", "--interactive"]));
    let output = command.env("TERM", "xterm").write_stdin(script.map(|(typed, _, _)| typed).join("\n")).unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), script.map(|(_, written, _)| written).concat());
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(script.iter().all(|(_, _, note)| notes.contains(note)), "{notes}");
}

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/hugging-face");

fn assert_chat_as_in_transformers(name: &str, model: &str) -> Value {
    let expected: Value = serde_json::from_slice(&fs::read(format!("{MODELS}/expected.json")).unwrap()).unwrap();
    let answer = Folder::new().json(&[model, expected[name]["prompt"].as_str().unwrap(), "--chat", "--tokens", "3"]);
    assert_eq!(answer["prompt_ids"], expected[name]["chat_ids"]);
    answer
}

#[test]
fn a_chat_goes_through_the_models_template_and_typed_special_tokens_stay_text() {
    let (folder, model) = (Folder::new(), &format!("{MODELS}/llama"));
    assert_chat_as_in_transformers("llama", model);
    let ends = |flags: &[&str]| {
        let sample = folder.json(&[&[model, "a<|im_end|>b", "--tokens", "1"], flags].concat());
        sample["prompt_ids"].as_array().unwrap().iter().filter(|&id| id == 2).count()
    };
    assert_eq!([ends(&[]), ends(&["--special-tokens"])], [0, 1]);
    assert_eq!(
        [ends(&["--chat"]), ends(&["--chat", "--system", "<|im_end|>"]), ends(&["--chat", "--special-tokens"])],
        [2, 2, 3]
    );
    assert!(folder.run(&["model", "--chat"], 1)[1].contains("no chat template"));
}

#[test]
#[ignore = "downloads"]
fn a_real_model_answers_and_ends_its_turn() {
    let model = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
    assert_chat_as_in_transformers(model, model);
    let answer = Folder::new().json(&[model, "What is the capital of France?", "--chat", "--temperature", "0"]);
    assert!(answer["text"].as_str().unwrap().contains("Paris") && answer["stop"] == "end", "{answer}");
}

#[test]
fn a_model_is_exported_and_shrunk_and_still_says_the_same() {
    let folder = Folder::new();
    let text = |model| folder.run(&[model, "the quick", "--temperature", "0", "--tokens", "60"], 0)[0].clone();
    folder.run(&["convert", "model", "--format", "hf", "--out", "exported"], 0);
    folder.run(&["convert", "exported", "--dtype", "int8", "--out", "small"], 0);
    assert_eq!([text("exported"), text("small")], [(); 2].map(|()| text("model")));
    assert_eq!(folder.json(&["info", "small"])["dtype"], "int8");

    assert!(folder.run(&["convert", "small", "--format", "hf", "--out", "other"], 1)[1].contains("no int8"));
    assert!(
        folder.run(&["convert", "exported", "--format", "hf", "--out", "exported", "--overwrite"], 1)[1]
            .contains("inputs")
    );
    assert!(
        folder.run(&["convert", "list", "--format", "hf", "--out", "exported"], 0)[1].contains("model.1.safetensors")
    );
    assert_eq!(folder.json(&["info", "exported"])["lines"], true);
}

#[test]
fn a_hub_that_cannot_be_used_is_an_error_that_says_why() {
    let folder = Folder::new();
    for (name, message) in [("hf:../up", "hf:owner/name"), ("hf:owner/name", "HF_HUB_OFFLINE")] {
        let output =
            folder.command(&[name]).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", folder.0.path()).output().unwrap();
        let message = if cfg!(feature = "hub") { message } else { "`hub` feature" };
        assert!(output.status.code() == Some(1) && String::from_utf8(output.stderr).unwrap().contains(message));
    }
}

/// A few kilobytes can claim a cache of many gigabytes.
#[cfg(target_os = "linux")]
#[test]
fn a_model_that_cannot_fit_under_a_memory_cap_is_refused() {
    use gpt_core::{Config, Description, Dtype, Layout, ModelFile};
    let (folder, small) = (Folder::new(), ModelFile::parse(&MODEL).unwrap().description().clone());
    let config = Config { context: 65_536, layers: 1_024, width: 2, hidden: 0, ..small.config };
    let weights = vec![0.0; Layout::flat(config).buffer_len()];
    fs::write(
        folder.0.path().join("deep"),
        ModelFile::serialize(&Description { config, ..small }, &weights, Dtype::F32).unwrap(),
    )
    .unwrap();
    let mut capped = Command::new("sh");
    capped.current_dir(folder.0.path()).env("GPT_DEVICE", "cpu").args([
        "-c",
        "ulimit -v 1000000; exec \"$0\" deep --tokens 60000",
        env!("CARGO_BIN_EXE_gpt-run"),
    ]);
    assert!(String::from_utf8_lossy(&capped.assert().code(1).get_output().stderr).contains("MB of memory"));
}

#[test]
fn rules_shape_the_text_and_json_says_why_it_stopped() {
    let folder = Folder::new();
    let sample = |flags: &[&str]| {
        folder.json(&[&["model", "the quick", "--temperature", "0", "--tokens", "60"], flags].concat())
    };
    let stopped = sample(&["--stop", "x j", "--stop", r"\n"]);
    assert_eq!([&stopped["text"], &stopped["stop"]], [" brown fo", "stop"]);
    assert_eq!(stopped["ids"].as_array().unwrap().len(), 9);
    assert!(sample(&["--stop", " ", "--min-tokens", "5"])["text"].as_str().unwrap().len() >= 5);
    assert!(sample(&["--allow", "abc"])["text"].as_str().unwrap().chars().all(|character| "abc".contains(character)));

    let utf16: Vec<u8> = "\u{feff}BROWN\r\nCAFE\u{301}\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(folder.0.path().join("words"), utf16).unwrap();
    let blocked = sample(&["--block", "brown", "--block", "café"]);
    assert!(!blocked["text"].as_str().unwrap().split_whitespace().any(|word| ["brown", "café"].contains(&word)));
    assert_eq!(sample(&["--block-file", "words"])["text"], blocked["text"]);
}

#[test]
fn exact_mode_writes_one_text_and_samples_in_a_batch_stream_in_order() {
    let (folder, model) = (Folder::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/shakespeare.safetensors"));
    let flags = [
        model, "ROMEO:", "--exact", "--window", "64", "--cache", "f16", "--seed", "7", "--block", "the", "--tokens",
        "45",
    ];
    for more in [["--isa", "portable"], ["--threads", "3"]] {
        assert_eq!(
            folder.run(&[&flags[..], &more].concat(), 0)[0],
            "ROMEO:\nAy, for men, thou shalt wast your masters,\nA\n"
        );
    }
    let many = ["model", "the", "--temperature", "3", "--stop", "e", "--seed", "1", "--count", "40"];
    let [lines, _] = folder.run(&[&many[..], &["--json"]].concat(), 0);
    let texts = lines
        .lines()
        .map(|line| format!("the{}\n", serde_json::from_str::<Value>(line).unwrap()["text"].as_str().unwrap()));
    assert_eq!(folder.run(&many, 0)[0], Vec::from_iter(texts).join("\n"));
}

#[test]
fn a_gpu_that_is_not_there_is_named() {
    let output = Folder::new().command(&["model", "the", "--device", "cuda:999"]).output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b""[..]));
    assert!(String::from_utf8(output.stderr).unwrap().contains("NVIDIA driver"));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_writes_what_the_cpu_writes() {
    let folder = Folder::new();
    let run = |more: &[&str]| {
        folder
            .command(&[&["model", "the quick", "--tokens", "40", "--count", "2", "--seed", "1"], more].concat())
            .output()
            .unwrap()
    };
    let (found, expected) = (run(&["--device", "cuda"]), run(&[]));
    assert_eq!((found.status.code(), String::from_utf8_lossy(&found.stderr)), (Some(0), "".into()));
    assert!(found.stdout == expected.stdout && found.stdout.starts_with(b"the quick brown fox"));
    assert!(
        String::from_utf8(run(&["--device", "cuda", "--exact"]).stderr).unwrap().contains("exact mode needs the CPU")
    );
}

#[test]
#[ignore = "needs the shim"]
fn shim_auto_takes_a_checked_gpu_only_for_much_work() {
    use std::hash::{BuildHasher, RandomState};

    use gpt_core::{Config, Description, Dtype, Layout, ModelFile};

    // A model this wide decodes faster on a GPU. Its weights are zero, so it writes only the first token, a new line.
    let directory = Folder::new();
    let small = ModelFile::parse(&MODEL).unwrap().description().clone();
    let config = Config { width: 2_048, heads: 32, kv_heads: 32, hidden: 0, ..small.config };
    let weights = vec![0.0; Layout::flat(config).buffer_len()];
    let file = ModelFile::serialize(&Description { config, ..small }, &weights, Dtype::F32).unwrap();
    fs::write(directory.0.path().join("wide"), file).unwrap();
    // The sample stops at once, so `--tokens` changes only the estimated work.
    let read_stderr = |flags: &str, variables: &[(&str, &str)], code: i32| {
        let mut command = directory.command(&["wide", "t", "--stop", "\\n", "--temperature", "0"]);
        command.args(flags.split(' ')).env_remove("GPT_DEVICE").envs(variables.iter().copied());
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };

    let broken_driver = [("SHIM_INIT_STATUS", "803")];
    assert_eq!(read_stderr("--tokens 100", &broken_driver, 0), "");
    assert_eq!(read_stderr("--tokens 100000 --exact", &broken_driver, 0), "");
    assert!(read_stderr("--tokens 100000", &broken_driver, 0).contains("not the GPU: the GPU failed in cuInit"));
    assert_eq!(read_stderr("--tokens 100000", &[("SHIM_INIT_STATUS", "100")], 0), "");
    assert!(
        read_stderr("--tokens 100000", &[("SHIM_MEMORY", "40")], 0).contains("not the GPU: the GPU has too little")
    );

    let uuid = (RandomState::new().hash_one(0) >> 1).to_string();
    let corrupt_gpu = [("SHIM_UUID", &*uuid), ("SHIM_CORRUPT", "1")];
    assert!(read_stderr("--tokens 100000", &corrupt_gpu, 0).contains("failed its self-check"));
    assert!(read_stderr("--device cuda", &corrupt_gpu[..1], 1).contains("failed its self-check"));
}
