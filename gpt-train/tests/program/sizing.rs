//! Defaults, presets and `--time`.

use crate::{Folder, corpus, number};

#[test]
fn a_dry_run_writes_only_the_plan() {
    let folder = Folder::new();
    assert_eq!(folder.train("--data input.txt --dry-run").len(), 1);
    assert_eq!(folder.names(), ["input.txt", "log.jsonl"]);
}

#[test]
fn presets_have_the_published_sizes_and_any_flag_overrides_them() {
    let folder = Folder::new();
    folder.write("input.txt", (' '..).take(65).collect::<String>().repeat(100));
    let plan = |flags: &str| folder.logged(&format!("--data input.txt --dry-run {flags}")).remove(0);
    for (preset, parameters, steps) in
        [("tiny", 813_440, 2_000), ("tiny-256", 832_896, 3_000), ("baby", 10_788_929, 5_000)]
    {
        let plan = plan(&format!("--preset {preset}"));
        assert_eq!([&plan["parameters"], &plan["steps"]], [parameters, steps], "{preset}");
    }
    let changed = plan("--layers 2 --preset tiny --dropout 0");
    assert_eq!([&changed["config"]["layers"], &changed["config"]["context"]], [2, 128]);
    assert_eq!([&changed["recipe"]["dropout"], &changed["recipe"]["lr"]], [0.0, 1e-3]);
}

#[test]
#[ignore = "downloads"]
fn the_gpt2_preset_has_the_real_tokens() {
    let plan = &Folder::new().logged("--data input.txt --preset gpt2 --dry-run")[0];
    assert_eq!([&plan["vocab"], &plan["parameters"]], [50_257, 124_439_808]);
}

#[test]
fn the_bigram_preset_reaches_the_bigram_baseline() {
    let log = Folder::new().logged("--data input.txt --preset bigram --steps 150 --batch 16");
    let (model, baseline) = (number(&log[log.len() - 1]["val_loss"]), number(&log[0]["baselines"]["bigram"]));
    // Add-one smoothing costs the baseline a little on so short a text.
    assert!((-0.05..0.01).contains(&(model - baseline)), "{model} against {baseline}");
}

#[test]
fn a_larger_corpus_gets_a_larger_model_and_fewer_epochs() {
    let folder = Folder::new();
    let sizes = [2_000, 30_000, 400_000].map(|words| {
        folder.write("input.txt", corpus(0, words));
        let plan = folder.logged("--data input.txt --dry-run").remove(0);
        let tokens =
            [&plan["steps"], &plan["recipe"]["batch"], &plan["config"]["context"]].map(number).iter().product::<f64>();
        (number(&plan["parameters"]), tokens / number(&plan["train_tokens"]), number(&plan["recipe"]["dropout"]))
    });
    assert!(
        sizes.is_sorted_by(|small, large| small.0 < large.0 && small.1 > large.1 && small.2 >= large.2),
        "{sizes:?}"
    );
}

#[test]
fn the_flags_that_time_prints_repeat_the_run() {
    let folder = Folder::new();
    let [_, notes] = folder.run("--data input.txt --time 1s --out timed", 0);
    let (_, flags) = notes.lines().find_map(|line| line.split_once("in place of --time: ")).unwrap();
    folder.run(&format!("--data input.txt {flags} --out repeated"), 0);
    assert!(folder.read("timed") == folder.read("repeated"));
}
