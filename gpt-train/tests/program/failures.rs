//! Errors, and the files that must survive them.

use std::fs;

use gpt_core::Image;

use crate::{Folder, SMALL, corpus};

#[test]
fn no_run_destroys_a_file() {
    let folder = Folder::new();
    for name in ["model.safetensors", "model.1.safetensors", "log.jsonl"] {
        folder.write(name, name);
    }
    let [_, notes] = folder.run(&format!("--data input.txt {SMALL} --log log.jsonl"), 0);
    assert!(notes.contains("as model.2.safetensors"), "{notes}");
    let names = [
        "input.txt",
        "log.1.jsonl",
        "log.jsonl",
        "model.1.safetensors",
        "model.2.safetensors",
        "model.safetensors",
        "model.state",
    ];
    assert_eq!(folder.names(), names);
    assert_eq!(
        [names[1], names[3], names[4]].map(|name| folder.read(name)),
        [names[2], names[3], names[5]].map(str::as_bytes)
    );

    let first = folder.read("model.safetensors");
    assert!(folder.model("--data input.txt --seed 1") != first);
    assert_eq!(folder.names(), names);
}

#[test]
fn a_loss_that_stops_being_finite_leaves_the_last_good_model() {
    let folder = Folder::new();
    let [_, notes] = folder.run(&format!("--data input.txt {SMALL} --optimizer adamw --lr 1e30"), 1);
    assert!(notes.contains("not finite") && notes.contains("--lr"), "{notes}");
    Image::load(folder.path("model.safetensors")).unwrap();
}

#[test]
fn each_failure_has_one_clear_message_and_touches_nothing() {
    let folder = Folder::new();
    folder.model("--data input.txt --steps 1");
    for (name, contents) in
        [("empty.txt", &b""[..]), ("short.txt", b"to be"), ("latin.txt", b"caf\xe9"), ("zero.bin", b"a\0")]
    {
        folder.write(name, contents);
    }
    folder.write("texts/a.txt", corpus(1, 2_000));
    fs::hard_link(folder.path("input.txt"), folder.path("linked.txt")).unwrap();
    let before = (folder.names(), folder.read("input.txt"), folder.read("model.safetensors"));
    for (flags, message) in [
        ("--data missing.txt", "cannot read missing.txt"),
        ("--data empty.txt", "empty"),
        ("--data short.txt", "too short"),
        ("--data latin.txt", "latin.txt: it is not UTF-8 at byte 3: name its encoding, as in --encoding"),
        ("--data latin.txt --encoding shift_jis", "not valid Shift_JIS"),
        ("--data input.txt --sample-prompt Q", "'Q'"),
        ("--data input.txt --report model.state", "the same file"),
        ("--data zero.bin", "not text"),
        ("--data input.txt --width 30 --heads 4", "width (30) must be a multiple of heads (4)"),
        ("--data input.txt --heads 4 --kv-heads 3", "multiple of kv-heads"),
        ("--data input.txt --width 12 --heads 4", "even head size"),
        ("--data input.txt --context 0", "context must be"),
        ("--data input.txt --width 18446744073709551615", "width must be"),
        ("--data input.txt --width 16384 --layers 1000", "lower --width or --layers"),
        ("--data input.txt --context 8192 --layers 500 --batch 60000 --micro-batch 60000", "lower --micro-batch"),
        ("--data input.txt --out missing/model", "cannot write missing/model"),
        ("--data input.txt --out texts", "folder"),
        ("--data input.txt --out new/", "folder"),
        ("--data input.txt --out ./input.txt --overwrite", "one of the inputs"),
        ("--data input.txt --out linked.txt --overwrite", "one of the inputs"),
        ("--data texts --out texts/a.txt", "one of the inputs"),
        ("--data input.txt --log input.txt --overwrite", "one of the inputs"),
        ("--data input.txt --log ./new --out new", "the same file"),
        ("eval input.txt --data input.txt", "not a safetensors file"),
        ("eval model.safetensors --data log.jsonl", "does not know these characters"),
    ] {
        let [out, error] = folder.run(flags, 1);
        assert!(out.is_empty() && error.lines().count() == 1 && error.contains(message), "{flags}: {error}");
    }
    assert!((folder.names(), folder.read("input.txt"), folder.read("model.safetensors")) == before);
}

#[test]
fn wrong_usage_exits_with_2() {
    let folder = Folder::new();
    folder.run("", 2);
    for flags in [
        "--batch 0",
        "--lr -1",
        "--lr nan",
        "--dropout 1",
        "--val-fraction 0",
        "--threads 0",
        "--norm batch",
        "--time soon",
        "--encoding klingon",
        "--template {text",
    ] {
        folder.run(&format!("--data input.txt {flags}"), 2);
    }
    folder.command("--data input.txt").env("GPT_ISA", "sse").assert().code(2);
}

#[test]
fn untrained_weights_never_destroy_a_model() {
    let folder = Folder::new();
    let model = folder.model("--data input.txt");
    folder.run(&format!("--data input.txt {SMALL} --overwrite --optimizer adamw --lr 1e30"), 1);
    assert!(folder.read("model.safetensors") == model);
    assert!(folder.model("--data input.txt --lr 0") != model);
    assert!(folder.read("model.1.safetensors") == model);
}

#[test]
fn a_corpus_on_standard_input_is_an_input_too() {
    let folder = Folder::new();
    let mut command = crate::create_command(env!("CARGO_BIN_EXE_gpt-train"));
    command.args(["--data", "-", "--overwrite", "--out"]).arg(folder.path("input.txt"));
    let output = command.stdin(fs::File::open(folder.path("input.txt")).unwrap()).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("one of the inputs"));
}
