//! Folders that transformers wrote, against what it computes from them. `hugging-face/generate.py` made both.

use std::fs;

use gpt_core::{
    Description, Dtype, FileError, Generator, Image, ModelFile, ModelFiles, Options, Random, Sampling, Vocabulary,
};
use gpt_tests::{alphabet, expected, model_path, random_config, random_weights};
use serde_json::{Value, json};
use tempfile::TempDir;

const TINY: [&str; 4] = ["gpt2", "gpt2-old", "llama", "qwen3"];

fn assert_as_in_transformers(name: &str) {
    let (image, expected) = (Image::load(model_path(name)).unwrap(), expected(name));
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    let mut generator = Generator::new(image.model(), Options { sampling, ..Options::default() }).unwrap();
    generator.feed(expected["prompt"].as_str().unwrap()).unwrap();
    assert_eq!(json!(generator.session().window()), expected["ids"], "{name}");

    let found = generator.session().logits().iter().step_by(expected["stride"].as_u64().unwrap() as usize);
    let errors = found
        .zip(expected["logits"].as_array().unwrap())
        .map(|(&ours, theirs)| (f64::from(ours) - theirs.as_f64().unwrap()).abs());
    let worst = errors.max_by(f64::total_cmp).unwrap();
    println!("{name}: the logits differ by up to {worst:e}");
    assert!(worst < 1e-3, "{name}: {worst}");
    let greedy = expected["greedy"].as_array().unwrap();
    assert_eq!(greedy, &Vec::from_iter(greedy.iter().map(|_| json!(generator.next_token()))), "{name}");
}

#[test]
fn tiny_models_compute_what_transformers_does() {
    TINY.into_iter().for_each(assert_as_in_transformers);
}

#[test]
#[ignore = "downloads"]
fn real_models_compute_what_transformers_does() {
    let real = ["hf:openai-community/gpt2", "hf:distilbert/distilgpt2", "hf:HuggingFaceTB/SmolLM2-135M-Instruct"];
    real.into_iter().for_each(assert_as_in_transformers);
}

#[test]
fn an_exported_folder_loads_as_the_same_model() {
    let folder = TempDir::new().unwrap();
    for name in TINY {
        let files = ModelFiles::open(model_path(name)).unwrap();
        let file = files.parse().unwrap();
        file.export(folder.path(), file.dtype(), &[], true).unwrap();
        let again = ModelFiles::open(folder.path()).unwrap();
        assert_eq!(again.parse().unwrap().description(), file.description());
        assert!(again.parse().unwrap().image().unwrap().as_bytes() == file.image().unwrap().as_bytes(), "{name}");
    }
}

#[test]
fn any_shape_is_exported_with_its_logits_or_refused() {
    let (folder, random, mut exported) = (TempDir::new().unwrap(), &mut Random::new(0), 0);
    let logits = |image: Image| Generator::new(image.model(), Options::default()).unwrap().session().logits().to_vec();
    for _ in 0..1_000 {
        let config = random_config(random);
        let tokenizer = Vocabulary::Char { alphabet: alphabet(config.vocab) };
        let description = Description { config, tokenizer, items: None, training: Value::Null };
        let bytes = ModelFile::serialize(&description, &random_weights(random, config), Dtype::F32).unwrap();
        let file = ModelFile::parse(&bytes).unwrap();
        match file.export(folder.path(), Dtype::F32, &[], true) {
            Err(FileError::Inexpressible(_)) => continue,
            written => exported += written.map(|_| 1).unwrap(),
        }
        assert_eq!(logits(Image::load(folder.path()).unwrap()), logits(file.image().unwrap()), "{config:?}");
    }
    assert!(exported >= 10, "{exported}");
}

/// A copy of a fixture.
fn copied(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(model_path(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let bos = json!({ "type": "TemplateProcessing", "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }] });
    let cases = json!([
        ["gpt2", "config", "/model_type", "mamba", "model_type = \"mamba\""],
        ["gpt2", "config", "/architectures", ["GPT2ForSequenceClassification"], "architectures"],
        ["gpt2", "config", "/activation_function", "silu", "activation_function"],
        ["gpt2", "config", "/scale_attn_weights", false, "scale_attn_weights"],
        ["gpt2", "config", "/scale_attn_by_inverse_layer_idx", true, "scale_attn_by_inverse_layer_idx"],
        ["gpt2", "config", "/add_cross_attention", true, "add_cross_attention"],
        ["gpt2", "config", "/quantization_config", { "bits": 4 }, "quantization_config"],
        ["gpt2", "config", "/tie_word_embeddings", false, "lm_head.weight is missing"],
        ["gpt2", "config", "/n_embd", 1_000_000_000_000_u64, "width must be"],
        ["gpt2", "config", "/n_layer", 1, "no place for the tensor \"h.1."],
        ["gpt2", "config", "/n_head", "three", "n_head"],
        ["llama", "config", "/rope_scaling", { "type": "linear", "factor": 2 }, "rope_scaling"],
        ["llama", "config", "/rope_parameters/rope_type", "llama3", "rope_parameters.rope_type"],
        ["llama", "config", "/rope_interleaved", true, "rope_interleaved"],
        ["llama", "config", "/hidden_act", "gelu", "hidden_act"],
        ["llama", "config", "/head_dim", 8, "head_dim"],
        ["llama", "config", "/sliding_window", 4, "sliding_window"],
        ["llama", "config", "/something_new", 1, "something_new"],
        ["qwen3", "config", "/use_sliding_window", true, "use_sliding_window"],
        ["qwen3", "config", "/tie_word_embeddings", true, "lm_head.weight differs"],
        ["gpt2", "tokenizer", "/normalizer", { "type": "NFKC" }, "normalizer = \"NFKC\""],
        ["gpt2", "tokenizer", "/pre_tokenizer", { "type": "Metaspace" }, "Metaspace"],
        ["gpt2", "tokenizer", "/pre_tokenizer/add_prefix_space", true, "pre_tokenizer.add_prefix_space"],
        ["gpt2", "tokenizer", "/pre_tokenizer/use_regex", false, "use_regex"],
        ["gpt2", "tokenizer", "/post_processor", bos, "post_processor.single"],
        ["gpt2", "tokenizer", "/decoder", { "type": "WordPiece" }, "WordPiece"],
        ["gpt2", "tokenizer", "/model/type", "Unigram", "Unigram"],
        ["gpt2", "tokenizer", "/model/byte_fallback", true, "byte_fallback"],
        ["gpt2", "tokenizer", "/model/ignore_merges", true, "ignore_merges"],
        ["gpt2", "tokenizer", "/model/dropout", 0.1, "dropout"],
        ["gpt2", "tokenizer", "/model/vocab/zz", 4_000_000_000_u64, "the id 4000000000"],
        ["gpt2", "tokenizer", "/model/vocab/zz", 380, "not as long as its vocabulary"],
        ["gpt2", "tokenizer", "/model/merges", ["z zz"], "its merge of \"z\" and \"zz\""],
        ["gpt2", "tokenizer", "/added_tokens/0/lstrip", true, "lstrip"],
        ["gpt2", "tokenizer_config", "/tokenizer_class", "Qwen2Tokenizer", "Qwen2Tokenizer"],
        ["gpt2", "tokenizer_config", "/auto_map", ["custom.py"], "auto_map"],
        ["gpt2", "generation_config", "/suppress_tokens", [5], "suppress_tokens"],
        ["gpt2", "tokenizer_config", "/add_bos_token", true, "add_bos_token"],
        ["llama", "model.safetensors.index", "/weight_map/x", "../gpt2/model.safetensors", "no file of its folder"],
        ["llama", "model.safetensors.index", "/weight_map/x", "gone.safetensors", "it has no gone.safetensors"],
    ]);
    let cases: Vec<(String, String, String, Value, String)> = serde_json::from_value(cases).unwrap();
    for (name, file, pointer, value, message) in cases {
        let folder = copied(&name);
        let (path, (parent, key)) = (folder.path().join(file + ".json"), pointer.rsplit_once('/').unwrap());
        let mut json: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        json.pointer_mut(parent).unwrap()[key] = value;
        fs::write(path, json.to_string()).unwrap();
        let error = Image::load(folder.path()).err().expect(&message).to_string();
        assert!(error.contains(&message), "{error:?} does not say {message:?}");
    }
}

#[test]
fn files_that_an_editor_on_windows_saved_give_the_same_model() {
    for name in ["gpt2-old", "llama"] {
        let folder = copied(name);
        for path in fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
            if let Ok(text) = fs::read_to_string(&path) {
                fs::write(path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
            }
        }
        let [saved, clean] = [folder.path(), &model_path(name)].map(|path| ModelFiles::open(path).unwrap());
        assert_eq!(saved.parse().unwrap().description(), clean.parse().unwrap().description());
    }
}

#[test]
fn the_older_files_say_which_added_tokens_are_special() {
    let folder = copied("gpt2-old");
    fs::write(folder.path().join("added_tokens.json"), r#"{"<turn>": 380, "<plain>": 381}"#).unwrap();
    fs::write(folder.path().join("special_tokens_map.json"), r#"{"additional_special_tokens": ["<turn>"]}"#).unwrap();
    let tables = Vocabulary::load(folder.path()).unwrap().0.tokenizer().unwrap();
    let ids = tables.get().encode("<turn><plain>").unwrap();
    assert!(!ids.contains(&380) && ids.ends_with(&[381]), "{ids:?}");
}

/// Random weights draw bytes at random, so characters begin in one token and end in another, or never.
#[test]
fn a_stream_is_whole_characters_however_it_is_cut() {
    let image = Image::load(model_path("gpt2")).unwrap();
    let options = Options { sampling: Sampling { temperature: 5.0, ..Sampling::default() }, ..Options::default() };
    let [mut by_ids, mut by_calls] = [(); 2].map(|()| Generator::new(image.model(), options).unwrap());
    let (tokenizer, ids) = (image.model().tokenizer(), Vec::from_iter((0..3_000).map(|_| by_ids.next_token())));
    let text: String = ids.iter().map(|_| String::from_iter(by_calls.stream("", 1).unwrap())).collect();
    assert!(ids.split(|&id| tokenizer.is_end(id)).flat_map(|ids| tokenizer.decode(ids.to_vec())).eq(text.chars()));
    assert!(text.chars().filter(|&c| c.len_utf8() == 2).count() > 30);
}

#[test]
fn a_last_space_is_brought_by_the_next_token() {
    let image = Image::load(model_path("gpt2")).unwrap();
    let tokenizer = image.model().tokenizer();
    for seed in 0..20 {
        let options = Options { sampling: Sampling { seed, ..Sampling::default() }, ..Options::default() };
        let mut generator = Generator::new(image.model(), options).unwrap();
        let text: String = generator.stream("we sail ", 1).unwrap().collect();
        let (_, before) = generator.session().window().split_last().unwrap();
        assert_eq!(before, tokenizer.encode("we sail").unwrap());
        assert_eq!(
            String::from_iter(tokenizer.decode(generator.session().window().to_vec())),
            format!("we sail {text}")
        );
    }
}
