//! The first byte of an input chooses the reader. `docs/design.md` has the command.

#![no_main]

#[path = "../src/untrusted.rs"]
mod untrusted;

use std::sync::LazyLock;

use gpt_core::Image;

static MODEL: LazyLock<Image> =
    LazyLock::new(|| Image::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../hugging-face/llama")).expect("a fixture"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match input {
        [b'f', bytes @ ..] => untrusted::model_file(bytes),
        [b'h', bytes @ ..] => untrusted::folder(bytes),
        [b'i', bytes @ ..] => untrusted::image(bytes),
        text => untrusted::text(MODEL.model().tokenizer(), text),
    };
});
