//! Generation allocates nothing. It is a program of its own, with one test, because it counts on every thread.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpt_core::{Config, Dtype, Generator, Image, Line, Model, Options, Random, Sampling};
use gpt_tests::{REFERENCE_CONFIG, image, random_weights};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Relaxed);
    work();
    ALLOCATIONS.load(Relaxed) - before
}

#[test]
fn no_token_allocates() {
    // Wide enough that decoding is shared among threads.
    let config = Config { context: 48, width: 384, hidden: 1024, layers: 1, ..REFERENCE_CONFIG };
    let image = image(config, &random_weights(&mut Random::new(0), config), Dtype::F16);
    let options = Options { sampling: Sampling { top_k: 20, top_p: 0.9, ..Sampling::default() }, ..Options::default() };
    let speak = |generator: &mut Generator| assert_eq!(generator.stream("A PROMPT", 150).unwrap().count(), 150);
    assert!(allocations(|| drop(Generator::new(image.model(), options))) > 0, "the counter does not count");

    for threads in [1, 2] {
        let mut generator = Generator::new(image.model(), Options { threads, ..options }).unwrap();
        assert_eq!(allocations(|| speak(&mut generator)), 0, "on {threads} threads");
    }

    let mut memory = vec![0.0; Generator::memory_len(&config, &options)];
    let from_the_start = allocations(|| {
        speak(&mut Generator::in_memory(Model::from_image(image.as_bytes()).unwrap(), options, &mut memory).unwrap());
    });
    assert_eq!(from_the_start, 0);

    let subwords = gpt_core::ModelFiles::open(gpt_tests::model_path("llama")).unwrap();
    let subwords: Image = subwords.parse().unwrap().image_as(Dtype::Int8).unwrap();
    let sampling = Sampling { min_p: 0.01, repeat_penalty: 1.2, ..options.sampling };
    let mut crowd =
        Generator::new(subwords.model(), Options { speakers: 3, cache: Dtype::F16, sampling, ..options }).unwrap();
    let prompt = format!("The lamps {} <think> 海 ", "a".repeat(2_000));
    let all_that_a_game_does = allocations(|| {
        crowd.rules().stop("...").unwrap().block("the\nlamps").unwrap().allow("thelamps ").unwrap();
        crowd.speaker(0).unwrap().feed(&prompt).unwrap().start_score("are lit").unwrap();
        crowd.fork(0, 1).unwrap().speak(Line { min_tokens: 90, ..Line::up_to(90) });
        crowd.step(100);
        let mut saved = [0; 4_000];
        let len = crowd.speaker(1).unwrap().save(&mut saved).unwrap();
        crowd.speaker(2).unwrap().restore(&saved[..len]).unwrap();
        crowd.step_with(usize::MAX, &mut |_, logits| logits[5] = 0.0);
        assert!(crowd.speaker(0).unwrap().score().is_some() && crowd.speaker(2).unwrap().read().count() > 50);
    });
    assert_eq!(all_that_a_game_does, 0);
}
