//! Every operation, on every level that this CPU has and on a GPU, against a naive f64 oracle.
//!
//! The checks are generic over the backend. The oracle has only forward functions: gradients are checked against its
//! finite differences, so they share no derivation with the kernels.

mod attention;
mod linear;
mod narrow;
mod optimizers;
mod oracle;
mod rows;

use gpt_core::Random;
use gpt_kernels::{Buffer, Floats, Training};
use gpt_tests::normal;

/// Single precision, over sums of up to a few thousand terms.
const F32_TOLERANCE: f64 = 1e-5;

/// Makes a test of each generic check, which runs it on each level with one thread, exactly with three,
/// and on a GPU.
macro_rules! on_every_backend {
    ($($check:ident),* $(,)?) => {
        mod cpu {
            $(#[test]
            fn $check() {
                for isa in gpt_kernels::Isa::available() {
                    for (isa, threads) in [(isa, 1), (isa.exact(), 3)] {
                        println!("{isa}, {threads} threads");
                        let random = &mut gpt_core::Random::new(threads as u64);
                        super::$check(&mut gpt_kernels::Cpu::new(isa, threads), random);
                    }
                }
            })*
        }

        #[cfg(feature = "desktop")]
        mod cuda {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $check() {
                let mut card = gpt_kernels::cuda::Card::open(0).unwrap();
                // Only a card that seems small takes the large tiles at these sizes.
                for processors in std::collections::BTreeSet::from([6, card.processors]) {
                    card.processors = processors;
                    let mut cuda = gpt_kernels::cuda::Cuda::new(&card).unwrap();
                    super::$check(&mut cuda, &mut gpt_core::Random::new(1));
                    assert_eq!(gpt_kernels::Backend::fault(&cuda), None);
                }
            })*
        }
    };
}

use on_every_backend;

fn read<B: Training>(backend: &mut B, buffer: &Floats<B>) -> Vec<f32> {
    let mut values = vec![0.0; buffer.len()];
    backend.download(&mut values, buffer);
    assert_eq!(backend.fault(), None);
    values
}

/// A buffer that an operation must overwrite.
fn poisoned<B: Training>(backend: &mut B, len: usize) -> B::Owned<f32> {
    backend.copy_of(&vec![f32::NAN; len])
}

/// Random numbers on the backend and, widened, on the host.
fn operand<B: Training>(backend: &mut B, random: &mut Random, len: usize) -> (B::Owned<f32>, Vec<f64>) {
    let values = normal(random, len);
    (backend.copy_of(&values), widen(&values))
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// Asserts that `d_x` is the gradient of `d_out · function(x)`, along random directions.
#[track_caller]
fn assert_gradient(d_x: &[f32], x: &[f64], d_out: &[f64], function: impl Fn(&[f64]) -> Vec<f64>, what: &str) {
    const STEP: f64 = 1e-7;
    let (d_x, mut random) = (widen(d_x), Random::new(x.len() as u64));
    for _ in 0..3 {
        let direction = widen(&normal(&mut random, x.len()));
        let moved = |by: f64| function(&x.iter().zip(&direction).map(|(x, v)| x + by * v).collect::<Vec<_>>());
        let slopes: Vec<f64> = moved(STEP).iter().zip(moved(-STEP)).map(|(a, b)| (a - b) / (2.0 * STEP)).collect();
        let (found, expected) = (oracle::dot(&d_x, &direction), oracle::dot(&slopes, d_out));
        let allowed = F32_TOLERANCE * (1.0 + oracle::dot(&d_x, &d_x).sqrt());
        assert!((found - expected).abs() <= allowed, "{what}: the slope is {found}, not {expected} ± {allowed:e}");
    }
}
