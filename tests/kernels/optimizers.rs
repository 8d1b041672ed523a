use gpt_core::Random;
use gpt_kernels::{AdamW, Buffer, Floats, Format, Muon, Training, Update};
use gpt_tests::assert_close;

use crate::{F32_TOLERANCE, on_every_backend, operand, oracle, poisoned, read};

on_every_backend!(adamw, muon, concurrent_jobs_equal_sequential_ones);

const RATE: f64 = 0.5;
const DECAY: f64 = 0.25;
const CLIP: f64 = 8.0;

/// Takes three steps on random gradients. `direction` gives what a step subtracts from the weights, at a rate of 1.
fn check_steps<B: Training>(
    backend: &mut B,
    random: &mut Random,
    (len, tolerance): (usize, f64),
    mut step: impl FnMut(&mut B, &mut Floats<B>, Update<B>),
    mut direction: impl FnMut(i32, &[f64]) -> Vec<f64>,
) {
    let (mut weights_on, mut weights) = (backend.zeros(len), vec![0.0; len]);
    for (count, factor) in [(1, 0.5), (2, 1.0), (3, 0.25)] {
        let ((gradient_on, gradient), mut squares) = (operand(backend, random, len), poisoned(backend, 1));
        backend.sum_squares(&mut squares, &gradient_on);
        let norm = oracle::dot(&gradient, &gradient).sqrt();
        assert_close(&read(backend, &squares), &[norm * norm], F32_TOLERANCE, "the squared norm");

        let (clock, [rate, decay, clip]) =
            (backend.copy_of(&[count as f32, factor as f32]), [RATE, DECAY, CLIP].map(|x| x as f32));
        step(
            backend,
            &mut weights_on,
            Update { gradient: &*gradient_on, squares: &*squares, clip, clock: &*clock, rate, decay },
        );
        let clipped: Vec<f64> = gradient.iter().map(|g| g * (CLIP / norm).min(1.0)).collect();
        for (weight, direction) in weights.iter_mut().zip(direction(count, &clipped)) {
            *weight -= RATE * factor * (DECAY * *weight + direction);
        }
        assert_close(&read(backend, &weights_on), &weights, tolerance, &format!("{len} weights after step {count}"));
    }
}

fn adamw<B: Training>(backend: &mut B, random: &mut Random) {
    for len in [1, 17, 20_001] {
        let (mut moments_on, mut moments) = (backend.zeros(2 * len), vec![(0.0, 0.0); len]);
        let step = |backend: &mut B, weights: &mut _, update: Update<B>| {
            backend.adamw(weights, &mut moments_on, update, AdamW { betas: [0.875, 0.75] });
        };
        check_steps(backend, random, (len, F32_TOLERANCE), step, |count, gradient| {
            let direction = |((mean, square), g): (&mut (f64, f64), &f64)| {
                (*mean, *square) = (0.875 * *mean + 0.125 * g, 0.75 * *square + 0.25 * g * g);
                *mean / (1.0 - 0.875_f64.powi(count)) / ((*square / (1.0 - 0.75_f64.powi(count))).sqrt() + 1e-8)
            };
            moments.iter_mut().zip(gradient).map(direction).collect()
        });
    }
}

/// Fifteen products in a row, by a polynomial with slopes of up to 7, multiply each format's rounding error.
fn muon<B: Training>(backend: &mut B, random: &mut Random) {
    for (outputs, inputs) in [(1, 5), (19, 50), (70, 33), (48, 130)] {
        for (format, tolerance) in [(Format::F32, 1e-4), (Format::I16Dot, 1e-2), (Format::Bf16Dot, 2e-1)] {
            let len = outputs * inputs;
            let (mut momentum_on, mut momentum) = (backend.zeros(len), vec![0.0; len]);
            let step = |backend: &mut B, weights: &mut _, update: Update<B>| {
                backend.muon(weights, &mut momentum_on, update, Muon { beta: 0.75, inputs, format });
            };
            check_steps(backend, random, (len, tolerance), step, |_, gradient| {
                let blend =
                    |momentum: &[f64]| momentum.iter().zip(gradient).map(|(m, g)| 0.75 * m + 0.25 * g).collect();
                momentum = blend(&momentum);
                let tallness = (outputs as f64 / inputs as f64).max(1.0).sqrt();
                oracle::orthogonalize(&blend(&momentum), inputs).iter().map(|x| x * tallness).collect()
            });
        }
    }
}

/// There are more jobs than one batch of a GPU's launches holds, of both kinds and of several shapes.
fn concurrent_jobs_equal_sequential_ones<B: Training>(backend: &mut B, random: &mut Random) {
    let shapes = [[8, 24], [24, 8], [1, 5]];
    let gradients =
        Vec::from_iter((0..100).map(|index| operand(backend, random, shapes[index % 3].iter().product()).0));
    let squares = backend.copy_of(&[1.0]);
    let clock = backend.copy_of(&[1.0, 1.0]);
    let [sequential, concurrent] = [false, true].map(|is_concurrent| {
        let run_job = |backend: &mut B, (index, weights): (usize, &mut B::Owned<f32>)| {
            let gradient = &*gradients[index];
            let (weights, moments) = weights.split_mut(gradient.len());
            let update =
                Update { gradient, squares: &*squares, clip: 1.0, clock: &*clock, rate: index as f32, decay: 0.0 };
            if index % 4 == 0 {
                let muon = Muon { beta: 0.75, inputs: shapes[index % 3][1], format: Format::F32 };
                backend.muon(weights, moments.part_mut(0..gradient.len()), update, muon);
            } else {
                backend.adamw(weights, moments, update, AdamW { betas: [0.875, 0.75] });
            }
        };
        let mut states = Vec::from_iter(gradients.iter().map(|gradient| backend.zeros(3 * gradient.len())));
        if is_concurrent {
            backend.side_by_side(states.iter_mut().enumerate(), run_job);
        } else {
            states.iter_mut().enumerate().for_each(|job| run_job(backend, job));
        }
        Vec::from_iter(states.iter().map(|state| read(backend, state)))
    });
    assert_ne!(sequential[1][0], 0.0);
    assert_eq!(concurrent, sequential);
}
