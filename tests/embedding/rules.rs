//! Stop strings, blocked words, allowed characters and lengths, on tokens that cut words and characters anywhere.

use gpt_core::{
    Bpe, Config, Dtype, Error, Generator, Image, Line, Options, Random, Sampling, Status, Stop, Vocabulary, spell,
};
use gpt_tests::{REFERENCE_CONFIG, pick, random_weights};

use crate::{SHAKESPEARE, finish, seeded};

const TOKENS: [&[u8]; 18] = [
    b"a", b"b", b"A", b" ", b".", b"\n", b"\xc3", b"\xa9", b"\x89", b"ab", b" a", b"b a", b"a b", b". ", b"\xa9 ",
    b" \xc3", b"", b"$",
];

/// It draws every token about as often. The last one ends a text.
pub fn ragged_model() -> Image {
    let config = Config {
        vocab: TOKENS.len(),
        context: 12,
        layers: 1,
        width: 8,
        hidden: 0,
        heads: 1,
        kv_heads: 1,
        ..REFERENCE_CONFIG
    };
    let bpe = Bpe { tokens: TOKENS.map(spell).into(), ends: vec![TOKENS.len() as u32 - 1], ..Bpe::default() };
    let (tokenizer, weights) = (Vocabulary::Bpe(bpe).tokenizer().unwrap(), random_weights(&mut Random::new(1), config));
    Image::pack(config, tokenizer.get(), Dtype::F32, &mut &weights[..]).unwrap()
}

/// Whether `word` stands whole in `text`, and ends after `start`.
fn has_word(text: &str, word: &str, start: usize) -> bool {
    let (text, is_letter) = (text.to_lowercase().replace('\n', " "), |c: char| c.is_alphabetic());
    (0..text.len()).any(|at| {
        text.get(at..).is_some_and(|rest| rest.starts_with(word))
            && at + word.len() > start
            && !text[..at].ends_with(is_letter)
            && !text[at + word.len()..].starts_with(is_letter)
    })
}

#[test]
fn nothing_that_is_ruled_out_is_ever_shown() {
    let (image, random, mut endings) = (ragged_model(), &mut Random::new(0), Vec::new());
    for seed in 0..900 {
        let (stop, words) =
            (pick(random, &["..", "a.", "é a", "aab", "\n\n\n"]), [pick(random, &["a", "ab", "é", "b a", "aé"]), "bb"]);
        let (allowed, prompt) = (pick(random, &["", "abé ", "abAéÉ .\n"]), pick(random, &["", "a", "b ", "ab."]));
        let line = Line {
            min_tokens: pick(random, &[0, 15]),
            max_tokens: pick(random, &[15, 60]),
            is_item: random.below(4) == 0,
        };
        let sampling = Sampling { temperature: pick(random, &[0.0, 3.0, 3.0, 3.0]), ..seeded(seed) };
        let mut generator = Generator::new(image.model(), Options { sampling, ..Options::default() }).unwrap();
        generator
            .rules()
            .stop(stop)
            .unwrap()
            .block(&words.join("\r\n").to_uppercase())
            .unwrap()
            .allow(allowed)
            .unwrap();
        generator.session().feed(prompt).unwrap().speak(line);

        let (mut text, mut tokens, case) =
            (String::new(), 0, format!("{seed}: {prompt:?}, {stop:?}, {words:?}, {allowed:?}, {line:?}"));
        while generator.step(1) > 0 {
            tokens += generator.session().read_tokens().len();
            text.extend(generator.session().read());
            let whole = format!("{prompt}{text}");
            assert!(
                !words.iter().any(|word| has_word(&whole, word, prompt.len()) || has_word(&text, word, 0)),
                "{case}: {text:?}"
            );
        }
        let Status::Stopped(ending) = generator.session().status() else { panic!("{case}: it has not stopped") };
        assert!(!(text.contains(stop) || line.is_item && text.contains('\n')), "{case}: {text:?}");
        assert!(allowed.is_empty() || text.chars().all(|character| allowed.contains(character)), "{case}: {text:?}");
        assert!(tokens <= line.max_tokens && (ending != Stop::Length || tokens == line.max_tokens), "{case}: {tokens}");
        // A token with no bytes at the end of a line is not counted here.
        assert!(ending == Stop::Blocked || tokens + 3 >= line.min_tokens, "{case}: {tokens}");
        endings.push(ending);
    }
    let counts = [Stop::Length, Stop::End, Stop::Text, Stop::Blocked]
        .map(|kind| endings.iter().filter(|&&it| it == kind).count());
    assert!(counts[..3].iter().all(|&count| count > 40) && counts[3] < 20, "{counts:?}");
}

#[test]
fn a_stop_string_cuts_the_text_that_would_have_come() {
    let image = ragged_model();
    for seed in 0..200 {
        let options = Options { sampling: Sampling { temperature: 3.0, ..seeded(seed) }, ..Options::default() };
        let [mut free, mut stopped] = [(); 2].map(|()| Generator::new(image.model(), options).unwrap());
        let stops = ["ab a", "b", "é "].map(|stop| format!("{stop}{}", ["", ".", "a"][seed as usize % 3]));
        stops.iter().for_each(|stop| _ = stopped.rules().stop(stop).unwrap());
        let whole: String = free.stream("a", 50).unwrap().collect();
        let cut = stops.iter().filter_map(|stop| whole.find(stop)).min();
        assert_eq!(String::from_iter(stopped.stream("a", 50).unwrap()), whole[..cut.unwrap_or(whole.len())]);
        assert_eq!(stopped.session().status() == Status::Stopped(Stop::Text), cut.is_some());
    }
}

#[test]
fn a_blocked_word_gives_way_and_longer_words_stay() {
    let options =
        Options { sampling: Sampling { temperature: 0.0, ..Sampling::default() }, window: 32, ..Options::default() };
    let mut generator = Generator::new(SHAKESPEARE.model(), options).unwrap();
    let mut say = |words| {
        generator.rules().clear().block(words).unwrap();
        generator.session().clear().feed("KING RICHARD").unwrap().speak(Line::up_to(60));
        finish(&mut generator, 0, 8)
    };
    let (free, blocked) = (say(""), say("\u{feff}THE\n\n ii "));
    assert!(has_word(&free, "the", 0) && free.starts_with(" III:"), "{free}");
    assert!(!has_word(&blocked, "the", 0) && blocked.starts_with(" III:") && blocked.len() == 60, "{blocked}");
}

#[test]
fn a_phrase_is_blocked_across_any_white_space_and_in_items_too() {
    let image = ragged_model();
    let mut generator = Generator::new(image.model(), Options::default()).unwrap();
    generator.rules().block("a \t b").unwrap();
    generator.session().speak(Line::up_to(5));
    let mut wanted = [0, 3, 5, 3, 1].into_iter();
    generator.step_with(usize::MAX, &mut |_, logits| logits[wanted.next().unwrap_or(4)] = 1e9);
    assert_eq!(String::from_iter(generator.session().read()), ".....");

    generator.rules().clear().allow("b").unwrap();
    let ids = Vec::from_iter((0..20).flat_map(|_| Vec::from_iter(generator.item("a").unwrap().take(9))));
    assert!(!ids.is_empty() && ids.iter().all(|&id| id == 1), "{ids:?}");
}

#[test]
fn rules_that_leave_no_way_end_the_line_and_a_hook_cannot_break_them() {
    let image = ragged_model();
    let mut generator = Generator::new(image.model(), Options { rules_len: 10, ..Options::default() }).unwrap();
    generator.rules().allow("z").unwrap();
    generator.session().speak(Line { min_tokens: 5, ..Line::up_to(9) });
    generator.step_with(usize::MAX, &mut |_, logits| logits[0] = f32::INFINITY);
    assert_eq!(generator.session().read().count(), 0);

    generator.rules().clear();
    generator.session().speak(Line::up_to(4));
    generator.step_with(usize::MAX, &mut |_, logits| logits[1] = 1e9);
    assert_eq!(generator.session().read_into(&mut [0; 3]), "bbb");
    generator.session().speak(Line::up_to(4));
    generator.step_with(usize::MAX, &mut |_, logits| logits.fill(f32::NEG_INFINITY));
    assert_eq!(generator.session().status(), Status::Stopped(Stop::Blocked));

    for refused in ["", &"a".repeat(61), "no room for this"] {
        assert!(matches!(generator.rules().stop(refused), Err(Error::Rule(_))));
    }
}
