use gpt_core::Random;
use gpt_kernels::{Activation, Dropout, Gradients, Heads, Norm, NormKind, Training, dropout_keeps};
use gpt_tests::{assert_close, ids, normal};

use crate::{F32_TOLERANCE, assert_gradient, on_every_backend, operand, oracle, poisoned, read, widen};

on_every_backend!(norms, norms_of_heads, activations, activations_of_huge_inputs, dropout, cross_entropy);

/// Rows and their width. The last is large enough to be shared among threads.
const SHAPES: [(usize, usize); 7] = [(1, 3), (2, 15), (3, 16), (17, 17), (5, 47), (1, 520), (101, 200)];

fn norms<B: Training>(backend: &mut B, random: &mut Random) {
    for ((rows, width), kind) in SHAPES.into_iter().flat_map(|shape| [(shape, NormKind::Layer), (shape, NormKind::Rms)])
    {
        let ((gain_on, gain), (bias_on, bias)) = (operand(backend, random, width), operand(backend, random, width));
        let norm = Norm { kind, epsilon: 0.125, gain: &*gain_on, bias: Some(&*bias_on) };
        // A mean that is far from zero shows whether it leaks into a ragged vector's padding.
        let x: Vec<f32> = normal(random, rows * width).iter().map(|x| x + 3.0).collect();
        let (x_on, x, what) = (backend.copy_of(&x), widen(&x), format!("{kind:?} of {rows} x {width}"));
        let (mut out, mut saved) = (poisoned(backend, x.len()), poisoned(backend, x.len() + rows));
        backend.norm(&mut out, &mut saved, &x_on, norm);
        let expected = |x: &[f64], gain: &[f64], bias: &[f64]| oracle::norm(x, kind, 0.125, gain, bias);
        assert_close(&read(backend, &out), &expected(&x, &gain, &bias), F32_TOLERANCE, &what);

        let ((mut d, d_out), mut d_gain, mut d_bias) =
            (operand(backend, random, x.len()), backend.zeros(width), backend.zeros(width));
        backend.norm_backward(&mut d, Gradients { weight: &mut *d_gain, bias: Some(&mut *d_bias) }, &saved, norm);
        assert_gradient(&read(backend, &d), &x, &d_out, |x| expected(x, &gain, &bias), &what);
        assert_gradient(&read(backend, &d_gain), &gain, &d_out, |gain| expected(&x, gain, &bias), &what);
        assert_gradient(&read(backend, &d_bias), &bias, &d_out, |bias| expected(&x, &gain, bias), &what);
    }
}

fn norms_of_heads<B: Training>(backend: &mut B, random: &mut Random) {
    // In the last case the one key head is aligned, and ends in the middle of a GPU's pack.
    for ((rows, size), kv) in SHAPES.map(|shape| (shape, 2)).into_iter().chain([((3, 12), 1)]) {
        let (heads, (gain_on, gain)) = (Heads { query: 2, kv, size }, operand(backend, random, size));
        let norm = Norm { kind: NormKind::Rms, epsilon: 0.125, gain: &*gain_on, bias: None };
        let expected = |qkv: &[f64], gain: &[f64]| -> Vec<f64> {
            let head = |(index, head): (usize, &[f64])| {
                let is_key = heads.keys().contains(&(index % (2 + 2 * kv)));
                if is_key { oracle::norm(head, NormKind::Rms, 0.125, gain, &vec![0.0; size]) } else { head.to_vec() }
            };
            qkv.chunks(size).enumerate().flat_map(head).collect()
        };
        let ((mut qkv_on, qkv), mut saved) =
            (operand(backend, random, rows * heads.qkv_width()), poisoned(backend, rows * kv * (size + 1)));
        backend.norm_heads(&mut qkv_on, &mut saved, heads, heads.keys(), norm);
        assert_close(&read(backend, &qkv_on), &expected(&qkv, &gain), F32_TOLERANCE, "normalized keys");

        let ((mut d, d_out), mut d_gain) = (operand(backend, random, qkv.len()), backend.zeros(size));
        backend.norm_heads_backward(
            &mut d,
            Gradients { weight: &mut *d_gain, bias: None },
            &saved,
            heads,
            heads.keys(),
            norm,
        );
        assert_gradient(&read(backend, &d), &qkv, &d_out, |qkv| expected(qkv, &gain), "d_qkv");
        assert_gradient(&read(backend, &d_gain), &gain, &d_out, |gain| expected(&qkv, gain), "d_gain");
    }
}

const ACTIVATIONS: [Activation; 4] = [Activation::Gelu, Activation::GeluTanh, Activation::Relu, Activation::Swiglu];

fn activations<B: Training>(backend: &mut B, random: &mut Random) {
    for ((rows, hidden), activation) in
        SHAPES.into_iter().flat_map(|shape| ACTIVATIONS.map(|activation| (shape, activation)))
    {
        let ((mut x_on, x), mut out) =
            (operand(backend, random, rows * activation.inputs(hidden)), poisoned(backend, rows * hidden));
        let (expected, what) =
            (|x: &[f64]| oracle::activate(x, hidden, activation), format!("{activation:?} of {rows} x {hidden}"));
        backend.activate(&mut out, &x_on, hidden, activation);
        assert_close(&read(backend, &out), &expected(&x), F32_TOLERANCE, &what);

        let (d_out_on, d_out) = operand(backend, random, rows * hidden);
        backend.activate_backward(&mut x_on, &d_out_on, hidden, activation);
        assert_gradient(&read(backend, &x_on), &x, &d_out, expected, &what);
    }
}

/// Far from zero, each of them is a ReLU.
fn activations_of_huge_inputs<B: Training>(backend: &mut B, _: &mut Random) {
    for activation in ACTIVATIONS {
        let x = [-1e6, -100.0, -20.0, 20.0, 100.0, 1e6, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
        let (mut x, mut out, ones) =
            (backend.copy_of(&x[..activation.inputs(6)]), poisoned(backend, 6), backend.copy_of(&[1.0; 6]));
        backend.activate(&mut out, &x, 6, activation);
        backend.activate_backward(&mut x, &ones, 6, activation);
        let found = read(backend, &out).into_iter().chain(read(backend, &x));
        for (found, expected) in found.zip([0.0, 0.0, 0.0, 20.0, 100.0, 1e6, 0.0, 0.0, 0.0, 1.0, 1.0, 1.0]) {
            assert!((found - expected).abs() < 1e-6, "{activation:?} gives {found}, not {expected}");
        }
    }
}

fn dropout<B: Training>(backend: &mut B, random: &mut Random) {
    for (rows, width) in SHAPES {
        let (len, keys) = (rows * width, [3, 0xffff_fff0]);
        let (keys_on, (x_on, x)) = (backend.copy_of(&keys), operand(backend, random, 2 * len));
        let keeps = |index: usize| dropout_keeps(0.25, keys[index / len], 9, 0, index % len);
        let dropped: Vec<f64> =
            x.iter().enumerate().map(|(index, x)| if keeps(index) { x / 0.75 } else { 0.0 }).collect();
        for (dropout, expected) in [(None, &x), (Some(Dropout { rate: 0.25, site: 9, keys: &*keys_on }), &dropped)] {
            let (mut out, (mut sum_on, sum)) = (poisoned(backend, x.len()), operand(backend, random, x.len()));
            backend.copy(&mut out, &x_on, dropout);
            backend.add(&mut sum_on, &x_on, dropout);
            assert_close(&read(backend, &out), expected, F32_TOLERANCE, "the copy");
            assert_close(&read(backend, &sum_on), &oracle::plus(&sum, expected), F32_TOLERANCE, "the sum");
        }
    }
}

#[test]
fn dropout_masks_have_their_rate_and_are_independent() {
    const DRAWS: usize = 200_000;
    let dropped = |[key, site, row, shift]: [usize; 4], index: usize| {
        !dropout_keeps(0.3, key as u32, site as u32, row + index / 500, shift + index % 500)
    };
    let share = |other| {
        (0..DRAWS).filter(|&index| dropped([0; 4], index) && dropped(other, index)).count() as f64 / DRAWS as f64
    };
    assert!((share([0; 4]) - 0.3).abs() < 0.004);
    for neighbour in [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 16]] {
        assert!((share(neighbour) - 0.3 * 0.3).abs() < 0.003, "{neighbour:?}");
    }
}

fn cross_entropy<B: Training>(backend: &mut B, random: &mut Random) {
    for (rows, vocab) in SHAPES {
        // All far below zero, so that a padding lane would outweigh them.
        let logits: Vec<f32> = normal(random, rows * vocab).iter().map(|x| 5.0 * x - 200.0).collect();
        let (mut logits_on, mut losses, targets) =
            (backend.copy_of(&logits), poisoned(backend, rows), ids(random, rows, vocab));
        let (targets_on, logits) = (backend.copy_of(&targets), widen(&logits));
        backend.cross_entropy(&mut losses, &mut logits_on, &targets_on, vocab, Some(0.5));
        let expected = |logits: &[f64]| oracle::cross_entropy(logits, &targets);
        // A loss near zero is only as exact as the sum near one that it is the logarithm of.
        let found: Vec<f32> = read(backend, &losses).iter().map(|loss| loss + 1.0).collect();
        assert_close(&found, &oracle::plus(&expected(&logits), &[1.0]), F32_TOLERANCE, "losses");
        assert_gradient(&read(backend, &logits_on), &logits, &vec![0.5; rows], expected, "d_logits");
    }
}
