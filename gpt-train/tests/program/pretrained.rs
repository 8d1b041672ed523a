//! Subword tokens, and fine-tuning.

use gpt_core::{ModelFile, Vocabulary};

use crate::{Folder, SMALL, corpus, number};

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/hugging-face");

fn vocabulary(file: &[u8]) -> Vocabulary {
    ModelFile::parse(file).unwrap().description().tokenizer.clone()
}

#[test]
fn a_vocabulary_is_learned_from_the_training_split_and_bits_a_byte_compare() {
    let folder = Folder::new();
    folder.write("input.txt", corpus(0, 2_000) + &" zebra".repeat(100));
    let flags = "--data input.txt --tokenizer bpe:275";
    let (log, model) = (folder.train(flags), folder.read("model.safetensors"));
    let Vocabulary::Bpe(bpe) = vocabulary(&model) else { panic!("it is not BPE") };
    assert!(log[0]["vocab"] == 275 && bpe.merges.len() == 19 && !bpe.tokens.contains(&"ze".to_owned()));
    assert!(folder.model(flags) == model);

    // Each of six words is as likely as any other, and has 35 / 6 bytes.
    folder.write("input.txt", corpus(0, 4_000));
    for tokenizer in ["char", "bpe:300"] {
        let log = folder.train(&format!("--data input.txt --steps 300 --context 32 --tokenizer {tokenizer}"));
        let bits = number(&log[log.len() - 1]["bits_per_byte"]);
        assert!((0.42..0.56).contains(&bits), "{tokenizer}: {bits}");
    }
    assert!(folder.run("--data input.txt --tokenizer bpe:12", 2)[1].contains("from 256"));
}

#[test]
fn a_tokenizer_is_borrowed_and_special_tokens_count_only_on_request() {
    let folder = Folder::new();
    folder.write("input.txt", "the lamps<|endoftext|>".repeat(200));
    let tokens = |more: &str| folder.train(&format!("--data input.txt --dry-run {more}"))[0].clone();
    let plain = tokens(&format!("--tokenizer {MODELS}/gpt2"));
    let special = tokens(&format!("--tokenizer {MODELS}/gpt2/tokenizer.json --special-tokens"));
    assert!(plain["vocab"] == 380 && number(&plain["train_tokens"]) > 2.0 * number(&special["train_tokens"]));
}

#[test]
fn a_list_is_learned_in_subwords() {
    let folder = Folder::new();
    folder.write(
        "input.txt",
        String::from_iter((0..900).map(|number| format!("{} wind {number}\n", ["north", "south"][number % 2]))),
    );
    let [sample, _] = folder.run(&format!("--data input.txt {SMALL} --steps 200 --lines --tokenizer bpe:280"), 0);
    assert!(sample.lines().count() > 5 && sample.lines().all(|item| item.matches(" wind ").count() == 1), "{sample}");
}

#[test]
fn fine_tuning_starts_from_the_model_and_keeps_its_tokenizer_and_context() {
    let folder = Folder::new();
    folder
        .write("held.txt", String::from_iter(corpus(0, 2_000).chars().skip(corpus(0, 2_000).chars().count() * 9 / 10)));
    for name in ["gpt2", "llama"] {
        let log = folder.logged(&format!("--data input.txt --init {MODELS}/{name} --context 16 --precision f32"));
        let [before, _] = folder.run(&format!("eval {MODELS}/{name} --data held.txt --context 16 --json"), 0);
        let before = number(&serde_json::from_str::<serde_json::Value>(&before).unwrap()["loss"]);
        assert!(
            (number(&log[1]["val_loss"]) - before).abs() < 1e-4
                && number(&log[log.len() - 1]["val_loss"]) < before / 2.0,
            "{log:?}"
        );

        let base = gpt_core::ModelFiles::open(format!("{MODELS}/{name}")).unwrap();
        let (base, tuned) = (base.parse().unwrap().description().clone(), folder.read("model.safetensors"));
        assert!(
            vocabulary(&tuned) == base.tokenizer
                && ModelFile::parse(&tuned).unwrap().description().config == base.config
        );
    }
    for (flags, message) in [
        ("--width 24", "--width was 12 and is 24"),
        ("--context 65", "learned 64 positions"),
        ("--tokenizer char", "keeps its tokenizer"),
    ] {
        assert!(folder.run(&format!("--data input.txt --init {MODELS}/gpt2 {flags}"), 1)[1].contains(message));
    }
}

#[test]
fn a_character_model_grows_its_alphabet_and_forgets_nothing_by_it() {
    let folder = Folder::new();
    let loss = |model: &str| {
        number(
            &serde_json::from_str::<serde_json::Value>(
                &folder.run(&format!("eval {model} --data input.txt --json"), 0)[0],
            )
            .unwrap()["loss"],
        )
    };
    folder.write("more.txt", "A king! 海 ".repeat(100));
    for head in ["", "--tied false --head-bias true"] {
        folder.train(&format!("--data input.txt --steps 200 --out base {head}"));
        folder.logged("--data more.txt --init base --steps 0");
        let Vocabulary::Char { alphabet } = vocabulary(&folder.read("model.safetensors")) else { panic!("it is BPE") };
        assert_eq!(String::from_iter(alphabet), "\n !Aabcdefghiklnorstwéü海");
        assert!((loss("model.safetensors") - loss("base")).abs() < 0.05);
    }
    assert!(folder.run("--data more.txt --init base --out base --overwrite", 1)[1].contains("one of the inputs"));
}

#[test]
fn a_resumed_run_needs_neither_its_first_model_nor_its_tokenizer() {
    let folder = Folder::new();
    folder.train("--data input.txt --tokenizer bpe:270 --out base");
    let flags = "--data input.txt --init base --context 8 --schedule constant --warmup 0 --dropout 0";
    folder.logged(&format!("{flags} --steps 40 --eval-every 20 --out whole"));
    folder.logged(&format!("{flags} --steps 20 --eval-every 20"));
    std::fs::remove_file(folder.path("base")).unwrap();
    folder.logged(&format!("{flags} --steps 40 --resume"));
    assert!(folder.read("model.safetensors") == folder.read("whole"));
    assert!(folder.run("--data input.txt --resume --tokenizer bpe:300", 1)[1].contains("--tokenizer has changed"));
}
