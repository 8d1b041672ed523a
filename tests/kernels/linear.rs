use gpt_core::Random;
use gpt_kernels::{Backend, Cpu, Format, Gradients, Isa, Linear, Matrix, Quantized, Span, Training};
use gpt_tests::{assert_close, ids, normal, pick};
use half::{bf16, f16};

use crate::oracle::{multiply, plus, transpose};
use crate::{F32_TOLERANCE, on_every_backend, operand, poisoned, read, widen};

on_every_backend!(
    linear_in_every_format,
    embeddings,
    integer_products_survive_extreme_inputs,
    int8_sums_are_exact,
    int8_survives_outliers
);

/// With the error that rounding both factors may cause. That of rounding stored weights is taken out beforehand.
const FORMATS: [(Format, f64); 6] = [
    (Format::F32, F32_TOLERANCE),
    (Format::F16, F32_TOLERANCE),
    (Format::Bf16, F32_TOLERANCE),
    (Format::Bf16Dot, 1.5e-2),
    (Format::I16Dot, 3e-3),
    (Format::I8Dot, 4e-2),
];

/// Weights that `format` holds exactly, packed.
fn weights<B: Training>(
    backend: &mut B,
    random: &mut Random,
    format: Format,
    outputs: usize,
    inputs: usize,
) -> (B::Owned<f32>, Vec<f64>) {
    let round = |value| match format {
        Format::F16 => f16::from_f32(value).to_f32(),
        Format::Bf16 => bf16::from_f32(value).to_f32(),
        _ => value,
    };
    let mut values: Vec<f32> = normal(random, outputs * inputs).into_iter().map(round).collect();
    let (mut packed, plain) = (poisoned(backend, B::packed_len(format, outputs, inputs)), backend.copy_of(&values));
    backend.pack(&mut packed, &plain, inputs, format);
    if format == Format::I8Dot {
        Quantized::new(&values, inputs).widen(&mut values, 0);
    }
    (packed, widen(&values))
}

fn linear_in_every_format<B: Training>(backend: &mut B, random: &mut Random) {
    // Several blocks of rows, several of depth, and enough work to be shared by rows and by columns.
    let mut shapes = vec![[1, 1, 1], [301, 130, 37], [7, 2100, 19], [3, 40, 2100], [1, 600, 530], [2060, 9, 17]];
    shapes.extend((0..25).map(|_| [1 + random.below(30), 1 + random.below(100), 1 + random.below(150)]));
    for [rows, inputs, outputs] in shapes {
        for (format, tolerance) in FORMATS {
            let what = |name| format!("{name} of {rows} x {inputs} -> {outputs} in {format:?}");
            let (packed, w) = weights(backend, random, format, outputs, inputs);
            let ((x_on, x), (bias_on, bias)) =
                (operand(backend, random, rows * inputs), operand(backend, random, outputs));
            let biased = pick(random, &[false, true]);
            let linear = Linear {
                matrix: Matrix { packed: &*packed, outputs, inputs, format },
                bias: biased.then_some(&*bias_on),
            };

            let mut out = poisoned(backend, rows * outputs);
            backend.linear(&mut out, &x_on, linear);
            let expected = plus(&multiply(&x, &w, inputs), if biased { &bias } else { &[0.0] });
            assert_close(&read(backend, &out), &expected, tolerance, &what("out"));
            if matches!(format, Format::F16 | Format::Bf16 | Format::I8Dot) {
                continue;
            }

            let (mut d_x, (d_out_on, d_out)) =
                (poisoned(backend, rows * inputs), operand(backend, random, rows * outputs));
            let ((mut d_w, d_w_before), (mut d_bias, d_bias_before)) =
                (operand(backend, random, w.len()), operand(backend, random, outputs));
            backend.linear_backward(
                &mut d_x,
                Gradients { weight: &mut *d_w, bias: Some(&mut *d_bias) },
                &d_out_on,
                &x_on,
                linear,
            );
            assert_close(
                &read(backend, &d_x),
                &multiply(&d_out, &transpose(&w, inputs), outputs),
                tolerance,
                &what("d_x"),
            );
            let by_output = transpose(&d_out, outputs);
            let expected = plus(&multiply(&by_output, &transpose(&x, inputs), rows), &d_w_before);
            assert_close(&read(backend, &d_w), &expected, tolerance, &what("d_weight"));
            let expected = plus(&multiply(&by_output, &vec![1.0; rows], rows), &d_bias_before);
            assert_close(&read(backend, &d_bias), &expected, F32_TOLERANCE, &what("d_bias"));
        }
    }
}

/// Rows that are parallel to a weight row give the greatest sum that the scaling allows.
fn integer_products_survive_extreme_inputs<B: Training>(backend: &mut B, _: &mut Random) {
    let (format, inputs) = (Format::I16Dot, 2048);
    let spike = |i| if i == 5 { -1.0 } else { 0.0 };
    let w: Vec<f32> = (0..inputs).map(|_| 1.0).chain((0..inputs).map(spike)).collect();
    let (mut packed, plain) = (poisoned(backend, B::packed_len(format, 2, inputs)), backend.copy_of(&w));
    backend.pack(&mut packed, &plain, inputs, format);
    let linear = Linear { matrix: Matrix { packed: &*packed, outputs: 2, inputs, format }, bias: None };
    let mut product = |scale: f32| {
        let (mut out, x) = (poisoned(backend, 4), backend.copy_of(&w.iter().map(|w| w * scale).collect::<Vec<_>>()));
        backend.linear(&mut out, &x, linear);
        read(backend, &out)
    };
    for scale in [0.0, 1e-12, 1.0, -1e12] {
        for (found, expected) in product(scale).into_iter().zip([2048.0, -1.0, -1.0, 1.0]) {
            assert_close(&[found], &[expected * scale], 1e-3, &format!("a product at the scale {scale}"));
        }
    }
    for scale in [f32::NAN, f32::INFINITY] {
        assert!(product(scale).iter().all(|value| !value.is_finite()));
    }
}

/// The greatest levels on both sides would saturate a 16-bit sum, and a wrong bias would show in any of them.
fn int8_sums_are_exact<B: Training>(backend: &mut B, random: &mut Random) {
    let (rows, inputs) = (7, 200);
    let mut signs = |len| Vec::from_iter((0..len).map(|_| pick(random, &[-1.0, 1.0, 1.0, 1.0])));
    let (half, x) = (signs(10 * inputs), signs(rows * inputs));
    // Each column then has the center 0 and the spread 1, so no level is rounded.
    let w: Vec<f32> = half.iter().copied().chain(half.iter().map(|w| -w)).collect();
    assert_close(&int8_product(backend, &x, &w, inputs), &multiply(&widen(&x), &widen(&w), inputs), 1e-6, "out");
}

/// As in GPT-2's head: an input whose activations are huge, and whose weights are all nearly the same.
fn int8_survives_outliers<B: Training>(backend: &mut B, random: &mut Random) {
    let (outputs, inputs) = (50, 128);
    let (mut x, mut w) = (normal(random, inputs), normal(random, outputs * inputs));
    x[3] = 500.0;
    w.iter_mut().skip(3).step_by(inputs).for_each(|w| *w = 2.0 + *w / 500.0);
    let found: Vec<f32> = int8_product(backend, &x, &w, inputs).iter().map(|out| out - 1_000.0).collect();
    assert_close(&found, &plus(&multiply(&widen(&x), &widen(&w), inputs), &[-1_000.0]), 4e-2, "out");
}

fn int8_product<B: Training>(backend: &mut B, x: &[f32], w: &[f32], inputs: usize) -> Vec<f32> {
    let (format, outputs) = (Format::I8Dot, w.len() / inputs);
    let (mut packed, w) = (poisoned(backend, B::packed_len(format, outputs, inputs)), backend.copy_of(w));
    backend.pack(&mut packed, &w, inputs, format);
    let (mut out, x) = (poisoned(backend, x.len() / inputs * outputs), backend.copy_of(x));
    backend.linear(&mut out, &x, Linear { matrix: Matrix { packed: &*packed, outputs, inputs, format }, bias: None });
    read(backend, &out)
}

fn embeddings<B: Training>(backend: &mut B, random: &mut Random) {
    for [vocab, width, sequences, length] in
        [[1, 1, 1, 1], [65, 47, 3, 5], [19, 200, 4, 60], [3, 8, 9, 70], [4_200, 8, 9, 70]]
    {
        for (format, tolerance) in FORMATS {
            let (packed, table) = weights(backend, random, format, vocab, width);
            let (ids, (positions_on, positions)) =
                (ids(random, sequences * length, vocab), operand(backend, random, (length + 2) * width));
            let (ids_on, start) = (backend.copy_of(&ids), backend.copy_of(&[2]));
            let (span, matrix) =
                (Span { length, start: &*start }, Matrix { packed: &*packed, outputs: vocab, inputs: width, format });
            let mut out = poisoned(backend, ids.len() * width);
            backend.embed(&mut out, &ids_on, matrix, Some(&positions_on), span);
            let tokens: Vec<f64> = ids.iter().flat_map(|&id| &table[id as usize * width..][..width]).copied().collect();
            assert_close(&read(backend, &out), &plus(&tokens, &positions[2 * width..]), tolerance, "embeddings");

            let (d_out_on, d_out) = operand(backend, random, tokens.len());
            let ((mut d_tokens_on, mut d_tokens), (mut d_positions_on, mut d_positions)) =
                (operand(backend, random, table.len()), operand(backend, random, positions.len()));
            backend.embed_backward(&mut d_tokens_on, Some(&mut d_positions_on), &d_out_on, &ids_on, span);
            for (index, d) in d_out.iter().enumerate() {
                let (row, column) = (index / width, index % width);
                d_tokens[ids[row] as usize * width + column] += d;
                d_positions[(2 + row % length) * width + column] += d;
            }
            assert_close(&read(backend, &d_tokens_on), &d_tokens, F32_TOLERANCE, "d_tokens");
            assert_close(&read(backend, &d_positions_on), &d_positions, F32_TOLERANCE, "d_positions");
        }
    }
}

#[test]
fn every_level_packs_the_same_bytes() {
    let weights = normal(&mut Random::new(0), 37 * 53);
    for format in [Format::F32, Format::F16, Format::Bf16, Format::I8Dot] {
        let packed = Isa::available().map(|isa| {
            let mut packed = vec![f32::NAN; format.packed_len(37, 53)];
            gpt_kernels::pack(isa, &mut packed, &weights, 53, format);
            packed.into_iter().map(f32::to_bits).collect::<Vec<_>>()
        });
        assert!(packed.collect::<Vec<_>>().array_windows().all(|[a, b]| a == b), "{format:?}");
    }
}

#[test]
#[should_panic(expected = "assertion failed")]
fn a_matrix_that_is_shorter_than_it_claims_is_not_read() {
    let packed = vec![0.0; Format::F32.packed_len(32, 8) - 1];
    let matrix = Matrix { packed: &packed[..], outputs: 32, inputs: 8, format: Format::F32 };
    Cpu::new(Isa::detect(), 1).linear(&mut [0.0; 32], &[0.0; 8], Linear { matrix, bias: None });
}
