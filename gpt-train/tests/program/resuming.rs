//! A run that is stopped, in any way, ends as one that was not.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use gpt_core::{Image, Random};

use crate::{Folder, SMALL, corpus, create_command};

/// Long enough to be stopped, with dropout, several epochs and an evaluation that is not the best.
const RUN: &str =
    "--data input.txt --layers 1 --width 32 --context 16 --batch 8 --steps 1500 --eval-every 50 --dropout 0.1";

impl Folder {
    /// Starts a run, and returns when it has printed a line that starts with `line`.
    fn start(&self, flags: &str, line: &str) -> (Child, BufReader<ChildStderr>) {
        let mut command = create_command(env!("CARGO_BIN_EXE_gpt-train"));
        command.current_dir(self.0.path()).args(flags.split_whitespace()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut notes = BufReader::new(child.stderr.take().unwrap());
        assert!(notes.by_ref().lines().any(|said| said.unwrap().starts_with(line)), "it never said {line:?}");
        (child, notes)
    }
}

fn unbroken(flags: &str) -> Vec<u8> {
    let folder = Folder::new();
    folder.run(flags, 0);
    folder.read("model.safetensors")
}

#[cfg(unix)]
#[test]
fn a_signal_saves_and_prints_the_command_that_goes_on() {
    for (signal, code, flags) in
        [("-INT", 130, RUN.to_owned()), ("-TERM", 143, format!("{RUN} --lines --optimizer adamw"))]
    {
        let folder = Folder::new();
        // A name that a shell would run if it were not quoted.
        let (mut child, notes) = folder.start(&format!("{flags} --out $(false);m"), "step     50");
        assert!(Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap().success());
        let notes = std::io::read_to_string(notes).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(code), "{notes}");
        Image::load(folder.path("$(false);m")).unwrap();

        let (_, command) = notes.split_once("To go on:\n").unwrap();
        let resumed = create_command("sh").args(["-c", command]).current_dir(folder.0.path()).output().unwrap();
        assert!(resumed.status.success() && String::from_utf8(resumed.stderr).unwrap().contains("resuming from step"));
        assert!(folder.read("$(false);m") == unbroken(&flags));
        assert_eq!(folder.names(), ["$(false);m", "$(false);m.state", "input.txt"]);
    }
}

#[test]
fn killing_a_run_at_any_moment_loses_nothing() {
    // It saves at every other step, so that many of the kills fall inside a save.
    let (folder, flags, mut random) =
        (Folder::new(), format!("{RUN} --steps 400 --eval-every 2 --resume"), Random::new(0));
    for _ in 0..15 {
        let (mut child, _notes) = folder.start(&flags, "machine");
        std::thread::sleep(Duration::from_micros(random.below(40_000) as u64));
        child.kill().unwrap();
        child.wait().unwrap();
        if folder.path("model.safetensors").exists() {
            Image::load(folder.path("model.safetensors")).unwrap();
        }
    }
    folder.run(&flags, 0);
    assert!(folder.read("model.safetensors") == unbroken(&flags));
    assert_eq!(folder.names(), ["input.txt", "model.safetensors", "model.state"]);
}

#[test]
fn with_no_state_it_starts_afresh_and_the_printed_command_trains_further() {
    let folder = Folder::new();
    let [_, notes] = folder.run(&format!("--data input.txt {SMALL} --resume"), 0);
    assert!(notes.contains("starting afresh"), "{notes}");
    let (_, command) = notes.split_once("To train it further:\n").unwrap();
    let (_, flags) = command.split_once(" --data").unwrap();
    let before = folder.read("model.safetensors");
    let log = folder.logged(&format!("--data {flags}"));
    assert_eq!([&log[0]["first_step"], &log[0]["steps"], &log[log.len() - 2]["step"]], [40, 100, 100]);
    assert!(folder.read("model.safetensors") != before);
}

#[test]
fn settings_that_are_left_out_are_the_saved_ones_and_a_lost_model_comes_back() {
    let folder = Folder::new();
    let model = folder.model("--data input.txt --seed 5");
    folder.write("model.safetensors", "somebody else's");
    folder.run("--data input.txt --resume", 0);
    assert!(folder.read("model.safetensors") == model);
    assert_eq!(folder.read("model.1.safetensors"), b"somebody else's");
}

#[test]
fn a_change_that_cannot_be_resumed_is_named() {
    let folder = Folder::new();
    let model = folder.model("--data input.txt");
    let mut state = folder.read("model.state");
    folder.write("longer.txt", corpus(0, 2_001));
    folder.write("other.txt", corpus(0, 2_000).replacen("north", "thorn", 1));
    folder.write("cut.state", &state[..state.len() / 2]);
    *state.last_mut().unwrap() ^= 1;
    folder.write("flipped.state", state);
    for (flags, message) in [
        ("--data longer.txt", "the corpus has changed (from"),
        ("--data other.txt", "the corpus has changed (it is as long"),
        ("--data input.txt --val-fraction 0.2", "--val-fraction"),
        ("--data input.txt --width 64", "--width was 32 and is 64"),
        ("--data input.txt --optimizer adamw", "--optimizer was muon and is adamw"),
        ("--data input.txt --steps 39", "past --steps 39"),
        ("--data input.txt --out cut", "cut short"),
        ("--data input.txt --out flipped", "checksum"),
    ] {
        let [_, error] = folder.run(&format!("--resume {flags}"), 1);
        assert!(error.contains("cannot resume") && error.contains(message), "{flags}: {error}");
    }
    assert!(folder.read("model.safetensors") == model);
}

#[test]
fn a_second_run_on_the_same_model_is_refused() {
    let folder = Folder::new();
    let (mut first, _notes) = folder.start(&format!("{RUN} --steps 100000000 --log log.jsonl"), "step");
    let second = folder.command(&format!("{RUN} --log log.jsonl --overwrite")).output().unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(second.status.code() == Some(1) && String::from_utf8(second.stderr).unwrap().contains("another run"));
    assert!(String::from_utf8(folder.read("log.jsonl")).unwrap().contains("100000000"));
    folder.run(&format!("--data input.txt {SMALL}"), 0);
}

/// A limit on the size of files fails a write halfway, as a full disk does.
#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_earlier_files_whole() {
    let folder = Folder::new();
    folder.model("--data input.txt");
    let files = || (folder.names(), folder.read("model.safetensors"), folder.read("model.state"));
    let before = files();
    for flags in ["--resume --steps 200", "--overwrite", ""] {
        let script = format!("trap '' XFSZ; ulimit -f 16; exec \"$0\" --data input.txt {SMALL} {flags}");
        let mut shell = create_command("sh");
        let output =
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_gpt-train")]).current_dir(folder.0.path()).output().unwrap();
        assert!(
            output.status.code() == Some(1) && String::from_utf8(output.stderr).unwrap().contains("cannot write model")
        );
        assert!(files() == before, "{flags}");
    }
}

#[test]
fn keep_all_keeps_the_model_of_each_evaluation() {
    let folder = Folder::new();
    let last = folder.model("--data input.txt --eval-every 25 --keep-all");
    let [start, middle, end] = [0, 25, 40].map(|step| folder.read(&format!("model.step-{step:06}.safetensors")));
    assert!(start != middle && middle != end && end == last);
}

/// `tests/fixtures/README.md` says how it was made. Fresh weights would start above 3.
#[test]
fn a_state_of_each_format_version_goes_on() {
    for version in ["v1", "v2"] {
        let (folder, fixtures) = (Folder::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures"));
        folder.write("input.txt", "the quick brown fox jumps over the lazy dog\n".repeat(100));
        fs::copy(format!("{fixtures}/{version}.state"), folder.path("model.state")).unwrap();
        folder.run("--data input.txt --resume", 0);
        assert!(
            version != "v1"
                || folder.read("model.safetensors") == fs::read(format!("{fixtures}/v1.safetensors")).unwrap()
        );
        let log = folder.logged("--data input.txt --resume --steps 401");
        assert!(log[0]["first_step"] == 400 && crate::number(&log[1]["val_loss"]) < 0.3, "{log:?}");
    }
}

#[test]
fn a_log_and_a_report_among_the_data_are_no_part_of_it_and_only_a_log_is_appended_to() {
    let folder = Folder::new();
    let flags = format!("--data . {SMALL} --report report.html --resume");
    for more in ["--log log.jsonl", "--log log.jsonl --steps 50"] {
        folder.run(&format!("{flags} {more}"), 0);
    }
    assert_eq!(String::from_utf8(folder.read("log.jsonl")).unwrap().matches(r#""event":"plan""#).count(), 2);
    folder.write("other.bin", "not\0a log");
    folder.run(&format!("{flags} --log other.bin --steps 50"), 0);
    assert_eq!(folder.read("other.1.bin"), b"not\0a log");
}

#[test]
fn a_run_that_was_set_aside_can_be_resumed_and_a_new_time_adds_steps() {
    let folder = Folder::new();
    for seed in [1, 2] {
        folder.run(&format!("--data input.txt {SMALL} --seed {seed}"), 0);
    }
    let plan = folder.logged("--data input.txt --out model.1.safetensors --resume --time 1h --dry-run").remove(0);
    assert!(plan["first_step"] == 40 && plan["recipe"]["seed"] == 1 && crate::number(&plan["steps"]) > 40.0);
}
