//! Budgets, batches, forks and scores.

use gpt_core::{Config, Dtype, Error, Generator, Image, Line, Options, Random, Status, Unknown};
use gpt_tests::{REFERENCE_CONFIG, image, pick, random_weights};

use crate::{SHAKESPEARE, finish, seeded};

pub fn small_model(context: usize) -> Image {
    let config = Config { context, layers: 1, width: 32, hidden: 16, heads: 2, kv_heads: 1, ..REFERENCE_CONFIG };
    image(config, &random_weights(&mut Random::new(0), config), Dtype::F32)
}

#[test]
fn a_forked_speaker_in_a_crowd_says_what_it_would_alone() {
    let (image, random) = (small_model(40), &mut Random::new(0));
    for _ in 0..12 {
        let (window, prefill_batch, cache) =
            (pick(random, &[1, 7, 40]), pick(random, &[1, 3, 256]), pick(random, &[Dtype::F32, Dtype::F16]));
        let (options, prompt) = (Options { window, cache, ..Options::default() }, "A PROMPT".repeat(random.below(9)));
        let mut crowd = Generator::new(image.model(), Options { speakers: 6, prefill_batch, ..options }).unwrap();
        crowd.speaker(5).unwrap().feed(&prompt).unwrap();
        crowd.step(random.below(50));
        let lengths = [0, 1, 30, 90, 700];
        for (speaker, tokens) in lengths.into_iter().enumerate() {
            let forked = crowd.fork(5, speaker).unwrap().feed(&"!".repeat(speaker)).unwrap();
            forked.set_sampling(seeded(speaker as u64)).unwrap().speak(Line::up_to(tokens));
        }
        for (speaker, tokens) in lengths.into_iter().enumerate() {
            let mut alone =
                Generator::new(image.model(), Options { sampling: seeded(speaker as u64), ..options }).unwrap();
            let expected: String = alone.stream(&(prompt.clone() + &"!".repeat(speaker)), tokens).unwrap().collect();
            assert_eq!((finish(&mut crowd, speaker, 1 + random.below(20)), expected.len()), (expected, tokens));
        }
    }
}

#[test]
fn a_prompt_and_a_refill_are_spread_over_steps_and_nobody_starves() {
    let image = small_model(40);
    let mut generator = Generator::new(image.model(), Options { speakers: 2, ..Options::default() }).unwrap();
    generator.speaker(0).unwrap().feed(&"A".repeat(39)).unwrap().speak(Line::up_to(3));
    generator.speaker(1).unwrap().speak(Line::up_to(35));
    let mut heard = || {
        assert_eq!(generator.step(4), 4);
        [0, 1].map(|speaker| generator.speaker(speaker).unwrap().read().count())
    };
    assert!((0..13).all(|_| matches!(heard(), [0, 1..=2])));

    // It reads 39 tokens, draws twice, and then reads 21 again.
    generator.speaker(1).unwrap().clear();
    generator.speaker(0).unwrap().clear().feed(&"A".repeat(39)).unwrap().speak(Line::up_to(3));
    let mut drawn_at = Vec::new();
    for step in 1..=61 {
        assert_eq!(generator.step(1), 1);
        drawn_at.extend(generator.speaker(0).unwrap().read().map(|_| step));
    }
    assert_eq!((drawn_at, generator.step(9)), (vec![39, 40, 61], 0));
}

#[test]
fn a_score_is_the_sum_of_the_tokens_log_probabilities_and_leaves_the_text_alone() {
    let image = small_model(16);
    let [mut scorer, mut plain] = [(); 2].map(|()| Generator::new(image.model(), Options::default()).unwrap());
    let line = "A LINE THAT IS LONGER THAN THE WINDOW";
    assert_eq!(scorer.score(&"A".repeat(512)).unwrap().tokens, 512);
    scorer.feed("HARK").unwrap();
    let (score, mut expected) = (scorer.score(line).unwrap(), 0.0);
    plain.feed("HARK").unwrap();
    for id in image.model().tokenizer().encode(line).unwrap() {
        let logits = plain.session().logits();
        expected +=
            f64::from(logits[id as usize]) - logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        plain.session().push(id).unwrap();
    }
    assert!((f64::from(score.log_probability) - expected).abs() < 1e-3 && score.tokens == line.len(), "{score:?}");

    assert!(matches!(scorer.score(&"A".repeat(513)), Err(Error::Rule(_))) && scorer.score(&"A".repeat(512)).is_ok());
    plain.session().clear();
    assert!(scorer.stream("", 30).unwrap().eq(plain.stream("HARK", 30).unwrap()));

    scorer.session().speak(Line::up_to(3));
    scorer.step(usize::MAX);
    assert!(scorer.score("A").is_err() && scorer.session().read().count() == 3);
}

#[test]
fn unknown_characters_are_refused_or_skipped() {
    let with =
        |unknown| Generator::new(SHAKESPEARE.model(), Options { unknown, window: 16, ..Options::default() }).unwrap();
    assert!(matches!(with(Unknown::Error).feed("O, 海!"), Err(Error::UnknownCharacters(_))));
    assert!(with(Unknown::Skip).stream("O, 海!", 9).unwrap().eq(with(Unknown::Error).stream("O, !", 9).unwrap()));
}

#[test]
fn a_shorter_window_and_a_half_cache_take_less_memory_and_absurd_options_are_refused() {
    let (model, usual) = (SHAKESPEARE.model(), Options { prefill_batch: 1, ..Options::default() });
    let [whole, short, half] =
        [usual, Options { window: 64, ..usual }, Options { window: 64, cache: Dtype::F16, ..usual }]
            .map(|options| Generator::memory_len(model.config(), &options));
    assert!(whole > 3 * short && 2 * short > 3 * half, "{whole}, {short}, {half}");
    for options in [
        Options { speakers: 0, ..usual },
        Options { speakers: usize::MAX, ..usual },
        Options { window: 257, ..usual },
        Options { cache: Dtype::Int8, ..usual },
        Options { rules_len: usize::MAX, ..usual },
        Options { threads: usize::MAX, ..usual },
    ] {
        assert!(matches!(Generator::new(model, options), Err(Error::Options(_))), "{options:?}");
    }
    let mut generator = Generator::new(model, usual).unwrap();
    assert_eq!(generator.fork(0, 1).err(), Some(Error::UnknownSpeaker(1)));
    assert_eq!(generator.fork(0, 0).unwrap().status(), Status::Idle);
}
