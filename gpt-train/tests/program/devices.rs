use crate::{Folder, SMALL, number};

const ON_GPU: &str = "--data input.txt --device cuda --steps 12 --eval-every 6 --dropout 0.1 --val-fraction 0.01";

#[test]
fn a_gpu_that_is_not_there_is_named_and_nothing_is_written() {
    let folder = Folder::new();
    for flags in ["--data input.txt", "eval model.safetensors --data input.txt"] {
        let [_, said] = folder.run(&format!("{flags} --device cuda:999"), 1);
        assert!(said.contains("NVIDIA driver"), "{said}");
    }
    assert!(folder.run("--data input.txt --device tpu", 2)[1].contains("cuda:N"));
    assert_eq!(folder.names(), ["input.txt"]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_follows_the_cpu_and_repeats_its_bytes() {
    let folder = Folder::new();
    let last_loss = |flags: &str| number(&folder.train(&format!("{ON_GPU} {flags}")).pop().unwrap()["val_loss"]);
    let expected = last_loss("--device cpu --precision f32");
    assert!(expected < last_loss("--device cpu --steps 0") - 0.3);
    assert!((last_loss("--precision f32") - expected).abs() < 1e-4);
    assert!((last_loss("") - expected).abs() < 0.01);
    assert_eq!(folder.read("model.safetensors"), folder.model(ON_GPU));

    folder.write("short.txt", crate::corpus(1, 40));
    let [found, expected] = ["cuda", "cpu"].map(|device| {
        let [json, _] = folder.run(&format!("eval model.safetensors --data short.txt --json --device {device}"), 0);
        number(&serde_json::from_str::<serde_json::Value>(&json).unwrap()["loss"])
    });
    assert!((found - expected).abs() < 1e-5, "{found}, not {expected}");
    assert!(folder.run(&format!("{ON_GPU} --precision int16"), 1)[1].contains("int16 is for CPUs"));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_and_the_cpu_resume_each_other() {
    let (folder, flags) =
        (Folder::new(), format!("{ON_GPU} --precision f32 --schedule constant --warmup 2 --short-windows 0"));
    let last_loss = |more: &str| number(&folder.train(&format!("{flags} {more}")).pop().unwrap()["val_loss"]);
    let expected = last_loss("--device cpu");
    last_loss("--steps 4 --device cpu");
    last_loss("--resume --steps 8");
    assert!((last_loss("--resume --device cpu") - expected).abs() < 1e-4);
}

#[test]
#[ignore = "needs the shim"]
fn shim_cards_that_are_old_full_or_failing_are_named() {
    let folder = Folder::new();
    let refusal = |name: &str, value: &str| {
        let output =
            folder.command(&format!("{SMALL} {ON_GPU}")).env(name, value).assert().code(1).get_output().clone();
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal("SHIM_CAPABILITY", "61").contains("CPU shim is too old: its compute capability is 6.1"));
    assert!(refusal("SHIM_MEMORY", "100").contains("cuda:0 (CPU shim) has 100.00 MiB free"));
    assert!(refusal("GPT_CUDA_LIBRARY_PATH", "/missing").contains("NVRTC is not installed"));
    assert_eq!(folder.names(), ["input.txt"]);

    // It fails between the second evaluation and the third, and the run goes on from the second.
    let said = refusal("SHIM_GRAPHS", "7");
    assert!(said.contains("error: the GPU failed in") && said.contains("step      6"), "{said}");
    assert_eq!(folder.train(&format!("{ON_GPU} --resume"))[0]["first_step"], 6);
}
