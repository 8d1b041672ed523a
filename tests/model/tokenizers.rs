//! BPE against Hugging Face's `tokenizers`.

use gpt_core::{Bpe, Encoder, Error, Random, Specials, Tokenizer, Vocabulary, spell, unspell};
use gpt_tests::{model_path, pick};
use serde_json::json;
use tokenizers::EncodeOptions;

/// Marks that `char::is_alphabetic` takes and `\p{L}` does not, numbers that are no digits, odd spaces, and the like.
const SCRAPS: &[&str] = &[
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "\r\n",
    "\u{a0}",
    "\u{85}",
    "\u{1c}",
    "\u{2028}",
    "\u{3000}",
    "\u{180e}",
    "\u{200b}",
    "\u{feff}",
    "\0",
    "\u{4}",
    "'",
    "'s",
    "'S",
    "'ll",
    "'re",
    "'ve",
    "'d",
    "'m",
    "'t",
    "the",
    "The",
    "lamps",
    "aaa",
    "a",
    "=",
    "===",
    "1",
    "2027",
    "١٢",
    "Ⅻ",
    "½",
    "²",
    "é",
    "e\u{301}",
    "Привет",
    "мир",
    "海は",
    "広い",
    "。",
    "안녕",
    "नमस्ते",
    "ि",
    "สวัสดี",
    "مرحبا",
    "ⓐ",
    "ͅ",
    "🙂",
    "👩‍👩‍👧",
    "\u{10ffff}",
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_",
    "<think>",
    "<thin",
    "ä ö",
    "<",
];

fn random_text(random: &mut Random) -> String {
    let scrap = |random: &mut Random| match random.below(8) {
        0 => char::from_u32(random.below(0x2_0000) as u32).unwrap_or('?').to_string(),
        1 => pick(random, SCRAPS).repeat(random.below(40)),
        _ => pick(random, SCRAPS).to_owned(),
    };
    (0..random.below(30)).map(|_| scrap(random)).collect()
}

fn encode_with_reference(reference: &tokenizers::Tokenizer, text: &str, specials: Specials) -> Vec<u32> {
    let options = EncodeOptions::no_specials().with_encode_special_tokens(specials == Specials::AsText);
    reference.encode(text, &options).wait().unwrap()[0].ids().to_vec()
}

fn assert_same_ids(model: &str, texts: impl Iterator<Item = String>) {
    let (vocabulary, paths) = Vocabulary::load(model_path(model)).unwrap();
    let file = paths.iter().find(|path| path.ends_with("tokenizer.json")).unwrap();
    let tables = vocabulary.tokenizer().unwrap();
    let reference = tokenizers::from_file(file).unwrap();
    let mut ours = Encoder::new(tables.get());
    for (text, specials) in texts.zip([Specials::AsText, Specials::AsTokens].into_iter().cycle()) {
        let mut ids = Vec::new();
        ours.encode(&text, specials, &mut ids).unwrap();
        assert!(ids == encode_with_reference(&reference, &text, specials), "{model}, {specials:?}: {text:?}");
    }
}

#[test]
fn ids_are_those_of_tokenizers_across_scripts() {
    for model in ["gpt2", "llama"] {
        let random = &mut Random::new(0);
        assert_same_ids(model, (0..400).map(|_| random_text(random)));
    }
}

#[test]
#[ignore = "downloads"]
fn ids_are_those_of_tokenizers_for_real_vocabularies() {
    for model in ["hf:openai-community/gpt2", "hf:HuggingFaceTB/SmolLM2-135M-Instruct"] {
        let random = &mut Random::new(1);
        let one_word = String::from_iter((0..100_000).map(|_| pick(random, &['a', 'e', 'n', 's', 't', 'é'])));
        assert_same_ids(model, (0..2_000).map(|_| random_text(random)).chain([one_word]));
    }
}

/// A trained table has each merge after those of its parts. One that is shuffled, with repeats, need not.
#[test]
fn merges_in_any_order_give_the_same_ids() {
    let random = &mut Random::new(0);
    for _ in 0..60 {
        let (mut tokens, mut merges) = (Vec::from(["a", "b", "c"].map(String::from)), Vec::new());
        for _ in 0..25 {
            let [left, right] = [(); 2].map(|()| random.below(tokens.len().min(12)));
            let merged = format!("{}{}", tokens[left], tokens[right]);
            let id = tokens.iter().position(|token| *token == merged).unwrap_or(tokens.len());
            tokens.extend((id == tokens.len()).then_some(merged));
            merges.insert(random.below(merges.len() + 1), [left, right, id].map(|id| id as u32));
        }
        let ids = serde_json::Map::from_iter(tokens.iter().cloned().zip((0..).map(|id: u32| id.into())));
        let pairs =
            Vec::from_iter(merges.iter().map(|&[left, right, _]| [&tokens[left as usize], &tokens[right as usize]]));
        let file = json!({ "model": { "type": "BPE", "vocab": ids, "merges": pairs } });
        let reference = tokenizers::from_str(&file.to_string()).unwrap();
        let ours = Vocabulary::Bpe(Bpe { tokens, merges, ..Bpe::default() }).tokenizer().unwrap();
        for _ in 0..20 {
            // `d` has no token.
            let word = String::from_iter((0..random.below(70)).map(|_| pick(random, &['a', 'a', 'b', 'b', 'c', 'd'])));
            assert_eq!(ours.get().encode(&word).unwrap(), encode_with_reference(&reference, &word, Specials::AsText));
        }
    }
}

fn with_llama(check: impl FnOnce(Tokenizer)) {
    check(Vocabulary::load(model_path("llama")).unwrap().0.tokenizer().unwrap().get());
}

#[test]
fn any_text_comes_back_from_its_ids() {
    let random = &mut Random::new(2);
    with_llama(|tokenizer| {
        (0..200).for_each(|_| assert!(gpt_tests::untrusted::text(tokenizer, random_text(random).as_bytes())))
    });
    let bytes = Vec::from_iter(0..=u8::MAX);
    assert_eq!((unspell(&spell(&bytes)), spell(b" \n\xad!")), (Some(bytes), "ĠĊŃ!".into()));
}

/// Anything quadratic would take hours.
#[test]
fn one_enormous_word_is_encoded() {
    with_llama(|tokenizer| {
        let (word, eight) = ("a".repeat(1 << 20), tokenizer.encode("aaaaaaaa").unwrap());
        assert!(eight.len() < 8 && tokenizer.encode(&word).unwrap() == eight.repeat(1 << 17));

        let mut pieces = Vec::new();
        tokenizer.encode_in(&word[..999], Specials::AsText, &mut [0; 99], |id| pieces.push(id)).unwrap();
        assert_eq!(String::from_iter(tokenizer.decode(pieces)), word[..999]);
        assert!(matches!(tokenizer.encode_in("a", Specials::AsText, &mut [], drop), Err(Error::Memory { .. })));
    });
}
