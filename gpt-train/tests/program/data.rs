//! Users' files.

use std::collections::HashSet;

use gpt_train::corpus::{Corpus, Skipped, Source, Text};
use gpt_train::flags::Cli;
use gpt_train::machine::Machine;
use gpt_train::plan::Plan;
use gpt_train::recipe::{Order, Recipe};
use gpt_train::windows::{Batches, Scored};

use crate::{Folder, SMALL, corpus, number};

impl Folder {
    fn corpus(&self, name: &str, template: Option<&str>, lines: bool, val_fraction: f64) -> Result<Corpus, String> {
        let template = template.map(|template| template.parse().unwrap());
        let source = Source { paths: vec![self.path(name)], template, lines, encoding: None };
        Text::read(&source, val_fraction)
            .and_then(|text| Corpus::new(text, None, Default::default()))
            .map_err(|error| format!("{error:#}"))
    }

    /// The text of `contents`, saved as `name` and read as records.
    fn records(&self, name: &str, contents: &str, template: &str) -> Result<String, String> {
        self.write(name, contents);
        self.corpus(name, Some(template), false, 0.0).map(|corpus| corpus.train.text().to_owned())
    }
}

/// Lines of which many repeat, and a few of which are longer than a small context.
fn list() -> String {
    (0..3_000)
        .map(|index| format!("{}{}\n", "n".repeat(if index % 100 == 0 { 40 } else { 1 }), index * index % 1_009))
        .collect()
}

#[test]
fn text_as_people_save_it_gives_the_same_model() {
    let (folder, text) = (Folder::new(), corpus(0, 2_000));
    let clean = folder.model("--data input.txt --steps 2");
    let utf16 = |to_bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect();
    let decomposed = text.replace('é', "e\u{301}").replace('ü', "u\u{308}");
    let variants = [format!("\u{feff}{text}"), text.replace('\n', "\r\n"), text.replace('\n', "\r"), decomposed];
    for bytes in variants.map(String::into_bytes).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)])
    {
        folder.write("saved/input.txt", bytes);
        assert!(folder.model("--data saved --steps 2") == clean);
    }
    folder.command(&format!("{SMALL} --data - --steps 2 --out piped")).write_stdin(text).assert().success();
    assert!(folder.read("piped") == clean);
}

#[test]
fn a_long_validation_split_is_measured_in_part_and_it_says_so() {
    let folder = Folder::new();
    folder.write("input.txt", corpus(0, 100_000));
    let flags = "--data input.txt --val-fraction 0.6 --dry-run";
    // The last window of the split may be a short one.
    assert_eq!(folder.train(flags)[0]["scored_tokens"].as_u64().unwrap().div_ceil(16), 256 * 1024 / 16);
    assert!(folder.run(flags, 0)[1].contains("evenly spaced"));
}

#[test]
fn a_named_encoding_gives_the_same_model() {
    let (folder, text) = (Folder::new(), corpus(0, 2_000));
    let clean = folder.model("--data input.txt --steps 2");
    folder.write("latin.txt", text.chars().map(|character| character as u8).collect::<Vec<_>>());
    folder.write("wide/input.txt", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for flags in ["latin.txt --encoding latin-1", "wide --encoding utf-16le", "input.txt --encoding utf-8"] {
        assert!(folder.model(&format!("--steps 2 --data {flags}")) == clean, "{flags}");
    }
}

#[test]
fn a_folder_gives_its_text_files_and_validation_comes_from_each() {
    let folder = Folder::new();
    for (name, letter) in [("a.txt", "a"), ("inner/b.rs", "b"), (".hidden", "h"), ("out/c.txt", "c"), ("d.png", "d\0")]
    {
        folder.write(&format!("texts/{name}"), (letter.repeat(99) + "\n").repeat(50));
    }
    folder.write("texts/.gitignore", "out/\n");
    let corpus = folder.corpus("texts", None, false, 0.1).unwrap();
    assert_eq!(corpus.tokenizer.get().alphabet().unwrap(), ['\n', 'a', 'b']);
    assert_eq!(corpus.validation.text(), ["a", "b"].map(|letter| (letter.repeat(99) + "\n").repeat(5)).concat());
    assert_eq!(corpus.files.skipped, Skipped { hidden: 2, ignored: 1, binary: 1 });
    assert!(folder.run("--data texts --dry-run", 0)[1].contains("2 read; skipped 2 hidden, 1 ignored, 1 binary"));
}

#[test]
fn every_kind_of_record_gives_the_same_text() {
    let folder = Folder::new();
    let (one, two) =
        (r#"{"who": "Zoe\u0308", "n": 1, "text": "a, b;\r\n\"c\""}"#, r#"{"text": "{who}", "who": "Al", "n": 2}"#);
    for (name, contents) in [
        ("a.jsonl", format!("{one}\r\n\r\n{two}")),
        ("lines.json", format!("\u{feff}{one}\n{two}\n")),
        ("a.json", format!("[\n{one},\n{two}\n]\n")),
        ("a.csv", "who,n,text\nZoë,1,\"a, b;\n\"\"c\"\"\"\n,,\nAl,2,{who}\n".to_owned()),
        ("b.csv", "\u{feff}text; who;n\r\n\"a, b;\r\n\"\"c\"\"\";Zoë;1\r\n{who};Al;2".to_owned()),
        ("table.txt", "n\twho\ttext\n1\tZoë\t\"a, b;\n\"\"c\"\"\"\n2\tAl\t{who}\n".to_owned()),
    ] {
        let text = folder.records(name, &contents, r"{{{n}}} {who}:\t{text}");
        assert_eq!(text.as_deref(), Ok("{1} Zoë:\ta, b;\n\"c\"\n{2} Al:\t{who}"), "{name}");
    }
    assert_eq!(
        folder.records("a.csv", "ID, Who, Text\n1, Al, \"hi, you\"\n", "{who}:{text}").as_deref(),
        Ok("Al:hi, you")
    );
    assert_eq!(folder.records("a.jsonl", r#"{"user": {"names": ["Al"]}}"#, "{user.names.0}").as_deref(), Ok("Al"));
}

#[test]
fn a_bad_record_gets_its_line_number() {
    let folder = Folder::new();
    for (name, contents, parts) in [
        ("a.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \"b\n{\"text\": \"c\"}", ["line 3", "string"]),
        ("a.jsonl", "{\"text\": \"a\"}\n{\"txt\": \"b\"}", ["line 2", "no field \"text\""]),
        ("a.jsonl", "{\"text\": null}", ["line 1", "null"]),
        ("a.json", "[\n{\"text\": \"a\"},\n{\"txt\": \"b\"}\n,\n{\"text\": \"c\"}]", ["line 3", "no field \"text\""]),
        ("a.json", "[\n{\"text\": \"a\"}\n{\"text\": \"b\"}]", ["line 3", "expected"]),
        ("a.csv", "id,text\n1,\"two\nlines\"\n2\n", ["line 4", "1 fields"]),
        ("a.csv", "id,text\n1,a\n\n\n2,b,c\n", ["line 5", "3 fields"]),
        ("a.csv", "id,text\n1,a\n2,\"never closed\n3,c\n", ["line 3", "quote"]),
        ("a.csv", "id,text\n1,\"stray\n2,b\n3,\"c\"\n", ["line 2", "quote"]),
        ("a.csv", "id,body\n1,a\n", ["line 1", "no field \"text\""]),
    ] {
        let error = folder.records(name, contents, "{text}").unwrap_err();
        assert!(error.contains(name) && parts.iter().all(|part| error.contains(part)), "{contents:?}: {error}");
    }
}

#[test]
fn a_list_loses_its_blank_lines_and_no_item_is_on_both_sides() {
    let folder = Folder::new();
    folder.write("clean.txt", list());
    folder.write("untidy.txt", list().replace('\n', " \r\n\r\n\t\n").trim_end());
    let [corpus, untidy] = ["clean.txt", "untidy.txt"].map(|name| folder.corpus(name, None, true, 0.1).unwrap());
    assert_eq!((corpus.fingerprint(), corpus.items().count()), (untidy.fingerprint(), 3_000));
    assert_eq!([corpus.item_count, untidy.item_count], [3_000; 2]);
    let [train, validation] = [&corpus.train, &corpus.validation].map(|split| split.items().collect::<HashSet<_>>());
    assert!(train.is_disjoint(&validation) && (200..400).contains(&corpus.validation.items().count()));
}

#[test]
fn scored_windows_predict_every_token_once_and_keep_items_whole() {
    let folder = Folder::new();
    folder.write("list.txt", list());
    for (lines, context) in [(false, 1), (false, 256), (true, 16), (true, 64)] {
        let tokens = &folder.corpus("list.txt", None, lines, 0.0).unwrap().train;
        let windows: Vec<_> = Scored { tokens, lines, context }.all().collect();
        assert!(windows.iter().flat_map(|window| window.clone().skip(1)).eq(1..tokens.count()));
        assert!(windows.iter().all(|window| window.len() <= context + 1));
        let are_whole = windows.iter().all(|window| tokens.new_lines(window.start, 1).count() == 1);
        assert_eq!(are_whole, context == 64);
    }
}

#[test]
fn each_epoch_of_a_list_has_its_own_order_and_any_batch_can_be_drawn_alone() {
    let folder = Folder::new();
    folder.write("list.txt", list());
    let corpus = folder.corpus("list.txt", None, true, 0.1).unwrap();
    let flags =
        Cli::from_arguments("gpt-train --data list.txt --lines --context 96 --batch 1".split(' ')).unwrap().train;
    let Plan { recipe, .. } = Plan::usual(&flags, &Machine::on_cpu(&flags.machine), &corpus, None).unwrap();
    let (mut batches, per_epoch) = (Batches::new(&corpus, recipe, 96), (corpus.train.count() - 1) / 96);
    let text = |ids: &[u32]| String::from_iter(corpus.tokenizer.get().decode(ids.to_vec()));
    let windows: Vec<String> = (0..2 * per_epoch).map(|step| text(&batches.at(step)[0])).collect();

    let items: HashSet<&str> = corpus.train.items().collect();
    for window in &windows {
        let (whole, _) = window.strip_prefix('\n').unwrap().rsplit_once('\n').unwrap();
        assert!(window.len() == 97 && whole.split('\n').all(|item| items.contains(item)), "{window:?}");
    }
    let random = text(&Batches::new(&corpus, Recipe { order: Order::Random, ..recipe }, 96).at(0)[0]);
    assert!(random[1..].rsplit_once('\n').unwrap().0.split('\n').all(|item| items.contains(item)), "{random:?}");
    assert_eq!(windows.iter().collect::<HashSet<_>>().len(), windows.len());
    assert_eq!(text(&Batches::new(&corpus, recipe, 96).at(per_epoch + 3)[0]), windows[per_epoch + 3]);
}

#[test]
fn thousands_of_distinct_characters_are_learned() {
    let folder = Folder::new();
    folder
        .write("input.txt", ('一'..).take(3_000).flat_map(|character| [character, '。']).collect::<String>().repeat(5));
    let log = folder.train("--data input.txt");
    assert_eq!(log[0]["vocab"], 3_001);
    assert!(number(&log[0]["baselines"]["bigram"]) < number(&log[0]["baselines"]["uniform"]));
    assert!(number(&log[log.len() - 1]["val_loss"]) < number(&log[1]["val_loss"]) - 1.0);
}
