use std::io::Write;

use gpt_core::{
    Description, Dtype, FileError, Generator, Image, ModelFile, ModelFiles, Options, Random, Sampling, Vocabulary,
};
use gpt_tests::{alphabet, assert_close, image, model_path, pick, random_config, random_weights, untrusted};

use crate::read;

fn random_model(random: &mut Random) -> (Description, Vec<f32>) {
    let config = random_config(random);
    let items = pick(random, &[None, Some([1, 2, 3])]).map(|bytes| gpt_core::ItemFilter(bytes.to_vec()));
    let tokenizer = Vocabulary::Char { alphabet: alphabet(config.vocab) };
    (
        Description { config, tokenizer, items, training: serde_json::json!({ "step": 3 }) },
        random_weights(random, config),
    )
}

/// A golden model file with `from` replaced in its header.
fn edited(from: &str, to: &str) -> Vec<u8> {
    let file = read("goldens/default.safetensors");
    let (len, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let header = str::from_utf8(header).unwrap();
    assert!(header.contains(from), "{from} is not in {header}");
    let header = header.replacen(from, to, 1);
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn a_model_survives_its_file_and_its_image() {
    let random = &mut Random::new(0);
    for _ in 0..30 {
        let (description, weights) = random_model(random);
        let (dtype, tolerance) = pick(
            random,
            &[
                (Dtype::F32, 0.0),
                (Dtype::F16, 0.5_f64.powi(11)),
                (Dtype::Bf16, 0.5_f64.powi(8)),
                (Dtype::Int8, 0.5_f64.powi(5)),
            ],
        );
        let bytes = ModelFile::serialize(&description, &weights, dtype).unwrap();
        let file = ModelFile::parse(&bytes).unwrap();
        assert_eq!((file.description(), file.dtype()), (&description, dtype));
        assert_close(&file.weights().unwrap(), &weights, tolerance, "weights");

        let mut again = Vec::new();
        ModelFile::write(&description, &mut &file, dtype, &mut |bytes| Ok(again.write_all(bytes)?)).unwrap();
        assert!(again == bytes, "converting {dtype:?} to itself changed it");

        let packed = file.image().unwrap();
        assert_eq!(packed.as_bytes(), image(description.config, &weights, dtype).as_bytes());
        assert_eq!((packed.model().config(), packed.model().dtype()), (&description.config, dtype));
    }
}

/// `fixtures/README.md` says how it was made.
#[test]
fn a_file_of_each_format_version_still_says_the_same() {
    for fixture in ["v1", "v2"] {
        let image = Image::from_safetensors(&read(&format!("fixtures/{fixture}.safetensors"))).unwrap();
        let options = Options { sampling: Sampling { temperature: 0.0, ..Sampling::default() }, ..Options::default() };
        let text: String = Generator::new(image.model(), options).unwrap().stream("the quick", 35).unwrap().collect();
        assert!(text.starts_with(" brown fox jumps over the lazy dog\n"), "{fixture}: {text}");
    }
}

#[test]
fn each_fault_of_a_file_is_named() {
    let whole = read("goldens/default.safetensors");
    let not_finite = [&whole[..whole.len() - 4], &f32::NAN.to_le_bytes()].concat();
    for (bytes, message) in [
        (Vec::new(), "not a safetensors file"),
        (b"First Citizen: before we proceed".to_vec(), "not a safetensors file"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (read("goldens/default.expected.safetensors"), "not one of this toolkit's models"),
        (edited(r#"version\": 1"#, r#"version\": 3"#), "format version 3"),
        (edited(r#"layers\": 2"#, r#"layers\": 3"#), "blocks.2.attention_norm.weight is missing"),
        (edited(r#"layers\": 2"#, r#"layers\": 1"#), "no place for the tensor \"blocks.1."),
        (edited(r#"hidden\": 24"#, r#"hidden\": 25"#), "blocks.0.mlp_in.weight is [48, 16]"),
        (edited(r#"width\": 16"#, r#"width\": 1000000000000"#), "width must be"),
        (edited(r#"heads\": 2"#, r#"heads\": 0"#), "heads must be"),
        (edited("swiglu", "mish"), "mish"),
        (edited(r#"\"tied"#, r#"\"experts\": 4, \"tied"#), "experts"),
        (edited(r#"\"a\", \"b\""#, r#"\"b\", \"a\""#), "out of order"),
        (edited(r#"\"a\", "#, ""), "not as long as its vocabulary"),
        (edited("F32", "I32"), "unsupported type"),
        (edited("[0,", "[4,"), "offset"),
        ([&(1_u64 << 60).to_le_bytes(), &whole[8..]].concat(), "its header claims"),
        (not_finite, "not finite"),
    ] {
        let error = Image::from_safetensors(&bytes).err().expect(message).to_string();
        assert!(error.contains(message), "{error:?} does not say {message:?}");
    }
}

#[test]
fn a_weight_that_f16_cannot_hold_is_refused() {
    let (description, mut weights) = random_model(&mut Random::new(0));
    weights[0] = 1e5;
    assert!(matches!(ModelFile::serialize(&description, &weights, Dtype::F16), Err(FileError::OutOfRange { .. })));
}

#[test]
fn random_damage_never_panics() {
    let subwords = ModelFiles::open(model_path("llama")).unwrap();
    let subwords = subwords.parse().unwrap();
    let files = [
        read("goldens/default.safetensors"),
        ModelFile::serialize(subwords.description(), &subwords.weights().unwrap(), Dtype::Int8).unwrap(),
    ];
    let folder = |name| {
        let paths = ModelFiles::open(model_path(name)).unwrap().paths();
        let named = |path: &std::path::PathBuf| {
            let name = path.file_name().unwrap().as_encoded_bytes();
            [untrusted::NEXT_FILE, name, b"\n", &std::fs::read(path).unwrap()].concat()
        };
        paths.iter().flat_map(named).collect::<Vec<u8>>()
    };

    let random = &mut Random::new(0);
    let mut damage = |whole: &[u8], turns: usize, reader: fn(&[u8]) -> bool| {
        assert!(reader(whole));
        let accepted = (0..turns).filter(|_| {
            // Headers and tables are at the start, so a place is as likely in the first hundred as in the next 900.
            let (mut bytes, at) = (whole.to_vec(), (whole.len() as f32).powf(random.uniform()) as usize - 1);
            bytes[at] = pick(random, b"0129-e.\"\\{}[], \0\x01\x11\xd8\xff");
            reader(&bytes)
        });
        let accepted = accepted.count();
        assert!(0 < accepted && accepted < turns, "{accepted} of {turns} were accepted");
    };
    for file in files {
        damage(&file, 600, untrusted::model_file);
        damage(Image::from_safetensors(&file).unwrap().as_bytes(), 3_000, untrusted::image);
    }
    ["gpt2-old", "llama"].into_iter().for_each(|name| damage(&folder(name), 300, untrusted::folder));
}
