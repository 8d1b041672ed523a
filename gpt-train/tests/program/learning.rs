//! What a run learns, and what it shows of that.

use serde_json::Value;

use crate::{Folder, SMALL, corpus, number};

#[test]
fn it_learns_and_eval_agrees_with_the_log() {
    let folder = Folder::new();
    let log = folder.train("--data input.txt --steps 100 --eval-every 40 --precision f32");
    let [plan, evaluations @ .., done] = &log[..] else { panic!("{log:?}") };
    let text: Vec<char> = corpus(0, 2_000).chars().collect();
    let cut = text.len() * 9 / 10;
    assert_eq!(
        [&plan["train_tokens"], &plan["val_tokens"], &plan["scored_tokens"]],
        [cut, text.len() - cut, text.len() - cut - 1]
    );
    assert_eq!(evaluations.iter().map(|event| &event["step"]).collect::<Vec<_>>(), [0, 40, 80, 100]);
    assert_eq!([&plan["event"], &evaluations[0]["event"], &done["event"]], ["plan", "eval", "done"]);
    assert!(number(&done["val_loss"]) < 0.8 * number(&plan["baselines"]["bigram"]));

    folder.write("validation.txt", String::from_iter(&text[cut..]));
    let [json, _] = folder.run("eval model.safetensors --data validation.txt --json", 0);
    let scored: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(scored["tokens"], plan["scored_tokens"]);
    assert!((number(&scored["loss"]) - number(&done["val_loss"])).abs() < 1e-6);
}

#[test]
fn a_pipe_gets_plain_lines_and_the_sample() {
    let [sample, notes] = Folder::new().run(&format!("--data input.txt {SMALL} --steps 100"), 0);
    assert!(sample.contains("north ") && sample.contains("café "), "{sample}");
    assert!(notes.contains("parameters") && notes.contains("100 steps") && notes.contains("Saved model.safetensors"));
    assert!(!notes.contains(['\r', '\u{1b}']));
}

#[test]
fn baselines_are_those_of_counting_with_add_one_smoothing() {
    let folder = Folder::new();
    folder.write("input.txt", "aaabaaab".to_owned() + "ba");
    let baselines = &folder.train("--data input.txt --context 2 --val-fraction 0.2 --dry-run")[0]["baselines"];
    // Six of the eight are `a`, and the one `b` that has a follower is followed by it.
    for (name, probability) in [("uniform", 0.5_f64), ("unigram", 7.0 / 10.0), ("bigram", 2.0 / 3.0)] {
        assert!((number(&baselines[name]) + probability.ln()).abs() < 1e-12, "{name}");
    }
}

#[test]
fn the_same_seed_gives_the_same_bytes() {
    let folder = Folder::new();
    let model = |flags| folder.model(&format!("--data input.txt --dropout 0.1 --threads 2 {flags}"));
    assert_eq!(model("--seed 1"), model("--seed 1"));
    assert_ne!(model("--seed 1"), model("--seed 2"));
}

#[test]
fn the_best_model_is_the_one_that_is_saved() {
    let folder = Folder::new();
    folder.write("input.txt", corpus(0, 50));
    let log = folder.train("--data input.txt --steps 300 --eval-every 20 --weight-decay 0 --dropout 0");
    let losses: Vec<f64> = log[1..].iter().map(|event| number(&event["val_loss"])).collect();
    let [evaluated @ .., last, saved] = &losses[..] else { panic!() };
    assert!(*saved == evaluated.iter().copied().fold(f64::MAX, f64::min) && saved < last, "{losses:?}");
    let file = folder.read("model.safetensors");
    assert_eq!(number(&gpt_core::ModelFile::parse(&file).unwrap().description().training["val_loss"]), *saved);
}

#[test]
fn gpt_isa_lowers_the_level() {
    let output = Folder::new().command("--data input.txt --dry-run").env("GPT_ISA", "portable").unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("machine   portable, threads: "));
}

#[test]
fn samples_and_evaluations_have_no_effect_on_the_run() {
    let (folder, flags) = (Folder::new(), "--data input.txt --dropout 0.2 --steps 60");
    let quiet = folder.model(&format!("{flags} --eval-every 60"));
    let prompted = format!("{flags} --eval-every 20 --sample-prompt north --sample-prompt café");
    let log = folder.train(&prompted);
    assert!(folder.read("model.safetensors") == quiet);
    for event in &log[1..5] {
        let [first, second] = [0, 1].map(|index| event["samples"][index].as_str().unwrap());
        assert!(first.starts_with("north") && second.starts_with("café") && first.chars().count() > 100);
    }
    assert_eq!(folder.run(&format!("{SMALL} {prompted}"), 0)[1].matches("\n\n    | café").count(), 4);
}

#[test]
fn the_end_tells_a_copy_from_new_text_and_overfitting_from_progress() {
    let folder = Folder::new();
    let done = |flags: &str| folder.train(&format!("--data input.txt {flags}")).pop().unwrap();
    let untrained = done("--steps 1");
    assert!(number(&untrained["copying"]["longest_run"]) < 10.0 && number(&untrained["copying"]["new_share"]) > 0.9);
    assert_eq!(untrained["verdict"], "improving");

    folder.write("input.txt", "a rose is a rose\n".repeat(100));
    let parrot = done("--steps 200 --lr 0.01");
    assert!(number(&parrot["copying"]["longest_run"]) > 40.0 && number(&parrot["copying"]["new_share"]) < 0.1);

    folder.write("input.txt", corpus(0, 50));
    assert_eq!(done("--steps 300 --weight-decay 0 --dropout 0")["verdict"], "overfitting");
}

#[test]
fn the_report_has_curves_samples_and_settings_and_users_text_stays_text() {
    let folder = Folder::new();
    folder.write("input.txt", "</pre><script>alert('&')</script>\n".repeat(100));
    folder.train("--data input.txt --eval-every 20 --sample-prompt <script> --report report.html");
    let page = String::from_utf8(folder.read("report.html")).unwrap();
    for part in ["<svg", "bigram", "validation", "step 20:", "&lt;script&gt;", "--width 32", "--dropout"] {
        assert!(page.contains(part), "{part} is missing");
    }
    assert!(!page.contains("<script") && !page.contains("src=") && !page.contains("href="));
    assert_eq!(page.matches("<pre>").count(), page.matches("</pre>").count());
}
