//! What a game relies on. It reads no file and starts no program, so it also runs on aarch64 and in WebAssembly.

mod crowds;
mod rules;
mod saving;

use std::sync::LazyLock;

use gpt_core::{Dtype, Generator, Image, Isa, Line, Options, Sampling, Status};

static SHAKESPEARE: LazyLock<Image> =
    LazyLock::new(|| Image::from_safetensors(include_bytes!("../../examples/shakespeare.safetensors")).unwrap());

fn seeded(seed: u64) -> Sampling {
    Sampling { seed, ..Sampling::default() }
}

/// Steps until the speaker's line is over, and returns what was unread of it.
fn finish(generator: &mut Generator, speaker: usize, budget: usize) -> String {
    let mut text = String::new();
    loop {
        text.extend(generator.speaker(speaker).unwrap().read());
        if generator.speaker(speaker).unwrap().status() != Status::Speaking {
            return text;
        }
        assert!((1..=budget).contains(&generator.step(budget)));
    }
}

/// The C example, the browser's test and the firmware print this hash too.
#[test]
fn exact_mode_gives_one_hash_on_every_level_whatever_the_threads_the_budget_and_the_batch() {
    let ways = [(1, 1, 1), (2, 3, 17), (1, 2, usize::MAX)].into_iter().cycle();
    for (isa, (threads, speakers, budget)) in Isa::available().chain([Isa::detect(); 2]).zip(ways) {
        let options =
            Options { window: 64, cache: Dtype::F16, exact: true, isa, threads, speakers, ..Options::default() };
        let mut generator = Generator::new(SHAKESPEARE.model(), options).unwrap();
        generator.rules().block("the").unwrap();
        (1..speakers).for_each(|other| generator.speaker(other).unwrap().speak(Line::up_to(20 * other)));
        generator.speaker(0).unwrap().feed("ROMEO:").unwrap().set_sampling(seeded(7)).unwrap().speak(Line::up_to(200));

        let mut hash = 0x811c_9dc5_u32;
        let mut hook = |speaker, logits: &mut [f32]| {
            logits
                .iter()
                .filter(|_| speaker == 0)
                .for_each(|logit| hash = (hash ^ logit.to_bits()).wrapping_mul(0x0100_0193));
        };
        while generator.step_with(budget, &mut hook) > 0 {
            if budget == 17 && generator.speaker(0).unwrap().read().count() > 2 {
                let mut saved = [0; 1_000];
                let len = generator.speaker(0).unwrap().save(&mut saved).unwrap();
                generator.speaker(0).unwrap().restore(&saved[..len]).unwrap();
            }
        }
        assert_eq!(format!("{hash:08x}"), include_str!("../../examples/exact-hash.txt").trim(), "{isa}");
    }
}

#[test]
fn exact_mode_gives_the_same_logits_on_every_level_for_any_shape_and_type() {
    let random = &mut gpt_core::Random::new(0);
    for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16, Dtype::Int8].into_iter().cycle().take(24) {
        let config = gpt_tests::random_config(random);
        let image = gpt_tests::image(config, &gpt_tests::random_weights(random, config), dtype);
        let ids = gpt_tests::ids(random, 40, config.vocab);
        let logits = Vec::from_iter(Isa::available().map(|isa| {
            let mut generator =
                Generator::new(image.model(), Options { isa, exact: true, ..Options::default() }).unwrap();
            generator.session().replace(&ids).unwrap().logits().to_vec()
        }));
        assert!(logits.array_windows().all(|[a, b]| a == b), "{config:?} in {dtype:?}");
    }
}
