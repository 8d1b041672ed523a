use gpt_core::{
    Activations, Batch, Config, Dtype, Error, Generator, Isa, Keep, Model, Options, Part, Random, Sampling, forward,
};
use gpt_kernels::{Backend, Cpu, Span};
use gpt_tests::{REFERENCE_CONFIG, assert_close, ids, image, pick, random_config, random_weights};

/// The logits at every position, from one pass with no cache.
fn full_forward(model: Model, isa: Isa, ids: &[u32]) -> Vec<f32> {
    let (config, weights, mut cpu) = (model.config(), model.weights(), Cpu::new(isa, 1));
    let mut memory = vec![f32::NAN; config.activations_len(ids.len(), Keep::Nothing)];
    let mut activations = Activations::new(config, &mut memory[..], ids.len(), Keep::Nothing);
    let batch = Batch { ids, span: Span { length: ids.len(), start: &[0][..] }, noise: None };
    forward(&mut cpu, &weights, &batch, &mut activations, None);
    let mut logits = vec![0.0; ids.len() * config.vocab];
    cpu.linear(&mut logits, activations.features.out, weights.linear(Part::Head, 0));
    logits
}

/// Calls `check` on random models, of every type and on every level.
fn for_random_models(mut check: impl FnMut(Model, Isa, &mut Random)) {
    let random = &mut Random::new(0);
    for _ in 0..30 {
        let config = random_config(random);
        let image = image(
            config,
            &random_weights(random, config),
            pick(random, &[Dtype::F32, Dtype::F16, Dtype::Bf16, Dtype::Int8]),
        );
        Isa::available().for_each(|isa| check(image.model(), isa, random));
    }
}

#[test]
fn no_position_sees_the_future() {
    for_random_models(|model, isa, random| {
        let Config { vocab, context, .. } = *model.config();
        let (original, cut) = (ids(random, context, vocab), random.below(context));
        let mut changed = original.clone();
        changed[cut..].iter_mut().for_each(|id| *id = (*id + 1) % vocab as u32);
        let [original, changed] = [original, changed].map(|ids| full_forward(model, isa, &ids));
        assert_eq!(original[..cut * vocab], changed[..cut * vocab]);
        assert_ne!(original[cut * vocab..][..vocab], changed[cut * vocab..][..vocab]);
    });
}

/// Bit for bit, in any mix of prefill and decode, in memory that starts as NaN, and far past the context.
#[test]
fn cached_decode_equals_the_full_forward() {
    for_random_models(|model, isa, random| {
        let Config { vocab, context, .. } = *model.config();
        let options = Options { isa, prefill_batch: pick(random, &[1, 5, 256]), ..Options::default() };
        let mut memory = vec![f32::NAN; Generator::memory_len(model.config(), &options)];
        let mut generator = Generator::in_memory(model, options, &mut memory).unwrap();
        let (session, mut text) = (generator.session(), Vec::new());
        while text.len() < 3 * context {
            let count = pick(random, &[1, 1, 1, 4, 20]);
            let new = ids(random, count, vocab);
            new.iter().for_each(|&id| session.push(id).unwrap());
            text.extend(new);
            let window = session.window().to_vec();
            assert!(text.ends_with(&window) && window.len() <= context);
            assert!(window.len() == text.len() || (text.len() > context && window.len() > context / 2));
            assert_eq!(session.logits(), &full_forward(model, isa, &window)[(window.len() - 1) * vocab..]);
        }
    });
}

#[test]
fn half_precision_weights_change_the_logits_little() {
    let (config, random) = (Config { context: 32, ..REFERENCE_CONFIG }, &mut Random::new(0));
    let (weights, ids) = (random_weights(random, config), ids(random, 32, config.vocab));
    let logits = |dtype| full_forward(image(config, &weights, dtype).model(), Isa::detect(), &ids);
    for (dtype, tolerance) in [(Dtype::F16, 5e-3), (Dtype::Bf16, 4e-2)] {
        assert_close(&logits(dtype), &logits(Dtype::F32), tolerance, "logits");
        assert_ne!(logits(dtype), logits(Dtype::F32));
    }
}

#[test]
fn the_text_depends_on_the_seed_and_not_on_the_threads() {
    let config = Config { context: 64, width: 384, hidden: 1024, layers: 1, ..REFERENCE_CONFIG };
    let image = image(config, &random_weights(&mut Random::new(0), config), Dtype::F16);
    let text = |seed, threads| -> String {
        let options = Options {
            sampling: Sampling { seed, temperature: 3.0, ..Sampling::default() },
            threads,
            ..Options::default()
        };
        Generator::new(image.model(), options).unwrap().stream("A PROMPT OF SOME LENGTH", 100).unwrap().collect()
    };
    assert_eq!(text(1, 1).chars().count(), 100);
    assert_eq!(text(1, 1), text(1, 3));
    assert_ne!(text(1, 1), text(2, 1));
}

/// The published test vector of SplitMix64.
#[test]
fn the_random_generator_is_splitmix64() {
    let mut random = Random::new(1_234_567);
    assert_eq!([(); 3].map(|()| random.next_u64()), [6457827717110365317, 3203168211198807973, 9817491932198370423]);
    assert_eq!(Random::new(1_234_567).branch(2).next_u64(), Random::new(9817491932198370423).next_u64());
}

#[test]
fn bad_input_is_an_error_that_changes_nothing() {
    let config = Config { context: 1, layers: 1, ..REFERENCE_CONFIG };
    let (image, options) =
        (image(config, &random_weights(&mut Random::new(0), config), Dtype::F32), Options::default());
    let needed = Generator::memory_len(&config, &options);
    assert_eq!(
        Generator::in_memory(image.model(), options, &mut vec![0.0; needed - 1]).err(),
        Some(Error::Memory { needed })
    );
    let sampling = Sampling { temperature: f32::NAN, ..Sampling::default() };
    assert!(matches!(Generator::new(image.model(), Options { sampling, ..options }), Err(Error::Sampling(_))));

    let mut generator = Generator::new(image.model(), options).unwrap();
    assert_eq!(generator.session().push(65), Err(Error::UnknownToken(65)));
    let Err(Error::UnknownCharacters(unknown)) = generator.feed("AéBé\n") else { panic!("the text was taken") };
    assert_eq!(unknown.as_slice(), ['é', '\n']);
    assert!(generator.session().window().is_empty());
    assert_eq!(generator.stream("", 5).unwrap().count(), 5);
}
