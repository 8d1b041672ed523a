//! A crowd talks at 60 frames a second, on a fixed budget of work a frame: `crowd [FRAMES]`.

use std::error::Error;
use std::time::{Duration, Instant};

use gpt_core::{Dtype, Generator, Image, Line, Options, Sampling, Status};

const MODEL: &[u8] = include_bytes!("../../shakespeare.safetensors");
const FRAME: Duration = Duration::from_micros(16_667);
/// Tokens a frame, for all the citizens together.
const BUDGET: usize = 12;
const CITIZENS: usize = 24;
/// The speaker who holds the scene, from which every line is forked.
const SCENE: usize = CITIZENS;

fn main() -> Result<(), Box<dyn Error>> {
    let frames: u32 = std::env::args().nth(1).map_or(Ok(300), |frames| frames.parse())?;
    let image = Image::from_safetensors(MODEL)?;
    let options =
        Options { speakers: CITIZENS + 1, window: 64, cache: Dtype::F16, prefill_batch: BUDGET, ..Options::default() };
    let mut crowd = Generator::new(image.model(), options)?;
    crowd.rules().stop("\n")?.block("villain\nmurder\ndeath")?;
    crowd.speaker(SCENE)?.feed("Second Citizen:\nWhat news?\n\nFirst Citizen:\n")?;
    crowd.step(usize::MAX);
    // The system hands out memory when it is first written, which should be while the level loads.
    (0..CITIZENS).try_for_each(|citizen| crowd.fork(SCENE, citizen).map(drop))?;

    let (mut bubbles, mut lines_begun, mut times) = (vec![String::new(); CITIZENS], 0, Vec::new());
    let started = Instant::now();
    for frame in 1..=frames {
        let began = Instant::now();
        for (citizen, bubble) in bubbles.iter_mut().enumerate() {
            if crowd.speaker(citizen)?.status() != Status::Speaking {
                lines_begun += 1;
                let sampling = Sampling { seed: lines_begun, min_p: 0.05, ..Sampling::default() };
                crowd.fork(SCENE, citizen)?.set_sampling(sampling)?.speak(Line { min_tokens: 12, ..Line::up_to(60) });
                bubble.clear();
            }
        }
        crowd.step(BUDGET);
        for (citizen, bubble) in bubbles.iter_mut().enumerate() {
            bubble.extend(crowd.speaker(citizen)?.read());
        }
        times.push(began.elapsed());

        // This stands for drawing the frame.
        for (citizen, bubble) in bubbles.iter().enumerate() {
            if crowd.speaker(citizen)?.status() != Status::Speaking {
                println!("frame {frame:>4}, citizen {citizen:>2}: {bubble}");
            }
        }
        std::thread::sleep((started + frame * FRAME).saturating_duration_since(Instant::now()));
    }

    let (mean, worst) =
        (times.iter().sum::<Duration>() / frames.max(1), times.iter().max().copied().unwrap_or_default());
    let kilobytes = size_of::<f32>() * Generator::memory_len(image.model().config(), &options) / 1_000;
    println!(
        "{CITIZENS} citizens in {kilobytes} KB: a frame's talk took {mean:.2?} on average, and {worst:.2?} at worst"
    );
    Ok(())
}
