//! What must hold for any bytes at all. The seeded tests and the fuzzer both call these.
//!
//! Each returns whether the bytes were accepted, and otherwise only must not panic.

use gpt_core::{Encoder, Generator, Model, ModelFile, Options, Specials, Tokenizer};

/// Parts the files of a folder in one run of bytes. Each file's first line is its name.
pub const NEXT_FILE: &[u8] = b"\n==> ";

/// Reads `bytes` as a model file, and runs it.
pub fn model_file(bytes: &[u8]) -> bool {
    ModelFile::parse(bytes).and_then(|file| file.image()).is_ok_and(|image| run(image.model()))
}

/// Reads `bytes` as a Hugging Face folder, and runs it.
pub fn folder(mut bytes: &[u8]) -> bool {
    let mut files = Vec::new();
    while let Some(start) = bytes.windows(NEXT_FILE.len()).rposition(|window| window == NEXT_FILE) {
        let mut parts = bytes[start + NEXT_FILE.len()..].splitn(2, |&byte| byte == b'\n');
        files.extend(parts.next().zip(parts.next()));
        bytes = &bytes[..start];
    }
    let file = |name: &str| files.iter().find(|(own, _)| *own == name.as_bytes()).map(|&(_, bytes)| bytes);
    ModelFile::from_folder(&file).and_then(|file| file.image()).is_ok_and(|image| run(image.model()))
}

/// Reads `bytes` as an image, and runs it.
pub fn image(bytes: &[u8]) -> bool {
    let words: Vec<u32> = bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect();
    Model::from_image(bytemuck::cast_slice(&words)).is_ok_and(run)
}

/// Every way to encode a text gives the same ids, and those decode to it. The tokenizer must have every byte.
pub fn text(tokenizer: Tokenizer, bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    for specials in [Specials::AsText, Specials::AsTokens] {
        let (mut ids, mut unallocated) = (Vec::new(), Vec::new());
        Encoder::new(tokenizer).encode(&text, specials, &mut ids).expect("BPE takes any text");
        let scratch = &mut vec![u32::MAX; gpt_core::word_scratch_len(text.len())];
        tokenizer.encode_in(&text, specials, scratch, |id| unallocated.push(id)).expect("BPE takes any text");
        assert_eq!(ids, unallocated);
        assert_eq!(String::from_iter(tokenizer.decode(ids)), text);
    }
    true
}

fn run(model: Model) -> bool {
    let (prompt, options) = ("a <think>b's 12 é海 ", Options { prefill_batch: 4, ..Options::default() });
    let Ok(mut generator) = Generator::new(model, options) else { return false };
    generator.feed(prompt).ok();
    model.tokenizer().encode_in(prompt, Specials::AsTokens, &mut [0; 20], drop).ok();
    generator.stream("", 3).map(Iterator::count).is_ok()
}
