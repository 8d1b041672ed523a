//! Saved speakers, whole and damaged, and calls in any order.

use gpt_core::{Error, Generator, Image, Line, Options, Random, Sampling, Speaker};
use gpt_tests::pick;

use crate::crowds::small_model;
use crate::rules::ragged_model;
use crate::{finish, seeded};

fn saved(speaker: &mut Speaker) -> Vec<u8> {
    let mut bytes = vec![0; speaker.most_saved_len()];
    let len = speaker.save(&mut bytes).unwrap();
    bytes[..len].to_vec()
}

/// Does one thing that an app might, and returns what the app would see.
fn act(generator: &mut Generator, mut random: Random) -> String {
    let (speaker, random) = (generator.session(), &mut random);
    let text = pick(random, &["a", "b ", "", " ", "ab. a b"]).repeat(pick(random, &[1, 1, 40, 200]));
    match random.below(12) {
        0 => _ = speaker.feed(&text),
        1 => _ = speaker.start_score(&text),
        2 | 3 => {
            speaker.speak(Line { min_tokens: pick(random, &[0, 2_000]), ..Line::up_to(pick(random, &[0, 9, 2_000])) })
        }
        4 if random.below(9) == 0 => _ = speaker.clear(),
        4 => _ = speaker.set_sampling(Sampling { repeat_penalty: 1.3, temperature: 3.0, ..seeded(random.next_u64()) }),
        5 => return speaker.read().take(random.below(900)).collect(),
        6 => return generator.next_token().to_string(),
        // A restored speaker has more to read, so steps are counted in draws.
        _ => {
            let mut draws = pick(random, &[1, 5, 600]);
            while draws > 0 && generator.step_with(1, &mut |_, _| draws -= 1) > 0 {}
        }
    }
    format!("{:?} {:?}", generator.session().status(), generator.session().score())
}

#[test]
fn a_speaker_that_is_restored_at_any_point_goes_on_the_same() {
    let (image, random) = (ragged_model(), &mut Random::new(0));
    for window in [1, 5, 12] {
        let [mut unbroken, mut restored] =
            [(); 2].map(|()| Generator::new(image.model(), Options { window, ..Options::default() }).unwrap());
        for generator in [&mut unbroken, &mut restored] {
            generator.rules().stop("a.\n.").unwrap().block("ab\nb a").unwrap();
        }
        for turn in 0..400 {
            let bytes = saved(restored.session());
            restored.session().clear().restore(&bytes).unwrap();
            let action = random.branch(random.seed() ^ turn);
            assert_eq!(act(&mut restored, action.clone()), act(&mut unbroken, action), "turn {turn}");
        }
    }
}

#[test]
fn a_save_is_small_and_fits_only_its_own_model_and_window() {
    let (image, other) = (small_model(64), ragged_model());
    let mut generator = Generator::new(image.model(), Options::default()).unwrap();
    generator.stream("A", 1_000).unwrap().count();
    let bytes = saved(generator.session());
    assert!(bytes.len() < 170, "{}", bytes.len());
    assert_eq!(generator.session().save(&mut [0; 9]), Err(Error::Buffer { needed: bytes.len() }));
    for (model, window) in [(image.model(), 32), (other.model(), 0)] {
        let refused =
            Generator::new(model, Options { window, ..Options::default() }).unwrap().session().restore(&bytes);
        assert!(refused.unwrap_err().to_string().contains("another model"));
    }
    for cut in 0..bytes.len() {
        assert!(generator.session().restore(&bytes[..cut]).is_err());
    }
}

/// Whoever edits a saved game can mend its checksum too.
#[test]
fn a_forged_save_never_panics() {
    let (image, random, mut accepted) = (ragged_model(), &mut Random::new(1), 0);
    let mut generator = Generator::new(image.model(), Options { window: 5, ..Options::default() }).unwrap();
    generator.rules().stop("a.\n.").unwrap().block("ab\nb a").unwrap();
    for _ in 0..1_500 {
        let decode = |bytes: &[u8]| bytes.iter().rfold(0, |number, byte| number << 7 | u32::from(byte & 0x7f));
        let mut numbers =
            Vec::from_iter(saved(generator.session()).split_inclusive(|byte| byte & 0x80 == 0).map(decode));
        numbers.pop();
        for _ in 0..1 + random.below(2) {
            let at = 2 + random.below(30.min(numbers.len() - 2));
            numbers[at] = pick(
                random,
                &[0, 1, 2, 6, 500, u32::MAX, numbers[at].wrapping_add(1), numbers[at].wrapping_sub(1), numbers[2]],
            );
        }
        numbers.push(numbers.iter().fold(0x811c_9dc5, |hash, number| (hash ^ number).wrapping_mul(0x0100_0193)));
        let forged = Vec::from_iter(numbers.iter().flat_map(|number| {
            (0..5).map(move |at| (number >> (7 * at)) as u8 & 0x7f | if at < 4 { 0x80 } else { 0 })
        }));
        accepted += usize::from(generator.session().restore(&forged).is_ok());
        generator.session().read_tokens();
        act(&mut generator, random.branch(0));
    }
    assert!((200..1_300).contains(&accepted), "{accepted}");
}

/// The expected text is what the release that saved the speaker went on to generate.
#[test]
fn a_version_1_save_restores_and_continues_its_text() {
    let image = Image::from_safetensors(include_bytes!("../fixtures/v1.safetensors")).unwrap();
    let mut generator = Generator::new(image.model(), Options { exact: true, ..Options::default() }).unwrap();
    generator.rules().block("fox").unwrap();
    generator.session().restore(include_bytes!("../fixtures/v1.speaker")).unwrap();
    assert_eq!(finish(&mut generator, 0, 1), "n jumps over the azy dx jumps og\nthe quick brown ofox ju");
}
