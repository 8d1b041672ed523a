//! What a backend does in bf16 or in one kernel, against its own plain operations, which the oracle has checked.

use gpt_core::Random;
use gpt_kernels::{
    Activation, Buffer, Dropout, Floats, Format, Gradients, HeadNorm, HeadNormsBackward, Heads, Linear, Matrix, Norm,
    NormKind, Residual, Span, Training,
};
use gpt_tests::{assert_close, normal};
use half::bf16;

use crate::{F32_TOLERANCE, on_every_backend, operand, poisoned, read};

on_every_backend!(
    attention,
    linear_and_activation,
    activation_and_linear_backward,
    residual_and_norm,
    norms_and_rotation
);

#[test]
#[ignore = "needs a GPU"]
#[cfg(feature = "desktop")]
fn cuda_products_through_cublaslt() {
    assert!(gpt_kernels::cuda::Card::open(0).unwrap().has_blas(), "cuBLASLt is not installed");
    linear_and_activation(&mut gpt_tests::gpu().with_blas_from(0), &mut Random::new(1));
}

/// Rounding the result, and in attention the weights too, each by up to 2⁻⁹.
const BF16_TOLERANCE: f64 = 1.5e-2;

/// Random numbers that bf16 holds exactly: plain, and to be read through [`Buffer::narrow`].
fn both<B: Training>(backend: &mut B, random: &mut Random, len: usize) -> [B::Owned<f32>; 2] {
    let values: Vec<f32> = normal(random, len).into_iter().map(|x| bf16::from_f32(x).to_f32()).collect();
    let (plain, mut narrow) = (backend.copy_of(&values), poisoned(backend, len));
    backend.copy(narrow.narrow(), &plain, None);
    [plain, narrow]
}

fn view<B: Training>(buffer: &mut B::Owned<f32>, is_narrow: bool) -> &mut Floats<B> {
    if is_narrow { buffer.narrow() } else { buffer }
}

fn widened<B: Training>(backend: &mut B, buffer: &Floats<B>) -> Vec<f32> {
    let mut plain = poisoned(backend, buffer.len());
    backend.copy(&mut plain, buffer, None);
    read(backend, &plain)
}

#[track_caller]
fn assert_all_close<const N: usize>([expected, found]: [[Vec<f32>; N]; 2], tolerance: f64, what: &str) {
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        assert_close(found, expected, tolerance, &format!("result {index} of {what}"));
    }
}

fn attention<B: Training>(backend: &mut B, random: &mut Random) {
    for ([query, kv, size], length, rate) in [
        ([2, 1, 64], 150, 0.0),
        ([6, 2, 64], 260, 0.3),
        ([2, 2, 32], 70, 0.3),
        ([1, 1, 70], 67, 0.0),
        ([3, 1, 6], 9, 0.3),
        ([2, 1, 18], 1, 0.0),
        ([1, 1, 32], 49, 0.0),
    ] {
        let (heads, rows, [keys, start]) =
            (Heads { query, kv, size }, 2 * length, [&[7, 8][..], &[0]].map(|words| backend.copy_of(words)));
        let (span, dropout) =
            (Span { length, start: &*start }, (rate > 0.0).then_some(Dropout { rate, site: 1, keys: &*keys }));
        let [mut qkv, mut d_out] = [heads.qkv_width(), heads.width()].map(|width| both(backend, random, rows * width));
        let results = [false, true].map(|is_narrow| {
            let [qkv, d_out] =
                [&mut qkv, &mut d_out].map(|both| view::<B>(&mut both[usize::from(is_narrow)], is_narrow));
            let [mut out, mut d_qkv, mut log_sums] =
                [d_out.len(), qkv.len(), rows * query].map(|len| poisoned(backend, len));
            let [out, d_qkv] = [&mut out, &mut d_qkv].map(|buffer| view::<B>(buffer, is_narrow));
            backend.relax_attention(if is_narrow { Format::Bf16Dot } else { Format::F32 });
            backend.attend(out, &mut log_sums, None, qkv, heads, span, dropout);
            backend.attend_backward(d_qkv, d_out, out, &log_sums, qkv, heads, span, dropout);
            [widened(backend, out), widened(backend, d_qkv)]
        });
        // The first queries have few keys, and so gradients several times the typical size to round.
        assert_all_close(results, 3.0 * BF16_TOLERANCE, &format!("{heads:?} x {length}"));
    }
}

/// The plain side multiplies in f32, and activates in a pass of its own.
fn linear_and_activation<B: Training>(backend: &mut B, random: &mut Random) {
    let cases = [
        ([300, 264, 136], Activation::Gelu),
        ([1_030, 24, 40], Activation::Swiglu),
        ([270, 136, 400], Activation::Swiglu),
        ([130, 64, 400], Activation::Relu),
        ([33, 21, 19], Activation::GeluTanh),
        ([2, 72, 48], Activation::Gelu),
    ];
    for ([rows, inputs, outputs], activation) in cases {
        let [[weights, _], [bias, _], mut x, mut d_out] =
            [outputs * inputs, outputs, rows * inputs, rows * outputs].map(|len| both(backend, random, len));
        let [plain, fused, narrow] = [(false, false), (true, false), (true, true)].map(|(is_fused, is_narrow)| {
            let (format, hidden) =
                (if is_narrow { Format::Bf16Dot } else { Format::F32 }, outputs / activation.inputs(1));
            let mut packed = poisoned(backend, B::packed_len(format, outputs, inputs));
            backend.pack(&mut packed, &weights, inputs, format);
            let linear = Linear { matrix: Matrix { packed: &*packed, outputs, inputs, format }, bias: Some(&*bias) };
            let [x, d_out] = [&mut x, &mut d_out].map(|both| view::<B>(&mut both[usize::from(is_narrow)], is_narrow));
            let mut outs = [hidden, outputs, inputs].map(|width| poisoned(backend, rows * width));
            let [out, expanded, d_x] = outs.each_mut().map(|buffer| view::<B>(buffer, is_narrow));
            if is_fused {
                backend.linear_activate(out, expanded, x, linear, activation);
            } else {
                backend.linear(expanded, x, linear);
                backend.activate(out, expanded, hidden, activation);
            }
            let [mut weight, mut bias] = [&weights, &bias].map(|before| {
                let before = read(backend, before);
                backend.copy_of(&before)
            });
            backend.linear_backward(d_x, Gradients { weight: &mut *weight, bias: Some(&mut *bias) }, d_out, x, linear);
            [&*out, expanded, d_x, &weight, &bias].map(|buffer| widened(backend, buffer))
        });
        let what = format!("{rows} x {inputs} -> {outputs}");
        assert_all_close([plain.clone(), fused], F32_TOLERANCE, &what);
        assert_all_close([plain, narrow], BF16_TOLERANCE, &what);
    }
}

/// The plain side multiplies in f32, and differentiates the activation in a pass of its own.
fn activation_and_linear_backward<B: Training>(backend: &mut B, random: &mut Random) {
    let cases = [
        ([700, 136, 72], Activation::Swiglu),
        ([260, 256, 128], Activation::GeluTanh),
        ([33, 21, 19], Activation::Relu),
        ([9, 12, 16], Activation::Swiglu),
    ];
    for ([row_count, hidden, outputs], activation) in cases {
        let [weights, _] = both(backend, random, outputs * hidden);
        let mut inputs =
            [activation.inputs(hidden), hidden, outputs].map(|width| both(backend, random, row_count * width));
        let [plain, fused, narrow] = [(false, false), (true, false), (true, true)].map(|(is_fused, is_narrow)| {
            let format = if is_narrow { Format::Bf16Dot } else { Format::F32 };
            let mut packed = poisoned(backend, B::packed_len(format, outputs, hidden));
            backend.pack(&mut packed, &weights, hidden, format);
            let linear = Linear { matrix: Matrix { packed: &*packed, outputs, inputs: hidden, format }, bias: None };
            let [preactivation, x, d_out] =
                inputs.each_mut().map(|both| view::<B>(&mut both[usize::from(is_narrow)], is_narrow));
            let mut buffers = [preactivation.len(), x.len()].map(|len| poisoned(backend, len));
            let [expanded, d_hidden] = buffers.each_mut().map(|buffer| view::<B>(buffer, is_narrow));
            backend.copy(expanded, preactivation, None);
            let [mut d_weight, mut d_bias] = [weights.len(), outputs].map(|len| backend.zeros(len));
            let d_linear = Gradients { weight: &mut *d_weight, bias: Some(&mut *d_bias) };
            if is_fused {
                backend.activate_linear_backward([expanded, d_hidden], d_linear, d_out, x, linear, activation);
            } else {
                backend.linear_backward(d_hidden, d_linear, d_out, x, linear);
                backend.activate_backward(expanded, d_hidden, hidden, activation);
            }
            [&*expanded, &d_weight, &d_bias].map(|buffer| widened(backend, buffer))
        });
        let description = format!("{activation:?}, {row_count} x {hidden} -> {outputs}");
        assert_all_close([plain.clone(), fused], F32_TOLERANCE, &description);
        assert_all_close([plain, narrow], BF16_TOLERANCE, &description);
    }
}

/// A GPU fuses the rotation only for heads of 16, 32, 64 and so on.
fn norms_and_rotation<B: Training>(backend: &mut B, random: &mut Random) {
    for ([query, kv, size], length) in [([4, 2, 32], 230), ([1, 1, 16], 3), ([2, 1, 128], 9), ([3, 1, 24], 5)] {
        let heads = Heads { query, kv, size };
        let row_count = 2 * length;
        let mut inputs = [(); 2].map(|()| both(backend, random, row_count * heads.qkv_width()));
        let weights = [(); 2].map(|()| operand(backend, random, size).0);
        let norms =
            weights.each_ref().map(|weight| Norm { kind: NormKind::Rms, epsilon: 0.125, gain: &**weight, bias: None });
        let phases = normal(random, (length + 2) * size / 2);
        let angles =
            phases.chunks(size / 2).flat_map(|row| row.iter().map(|x| x.cos()).chain(row.iter().map(|x| x.sin())));
        let angles = backend.copy_of(&Vec::from_iter(angles));
        let starts = backend.copy_of(&[2]);
        let span = Span { length, start: &*starts };
        let [plain, fused, narrow] = [(false, false), (true, false), (true, true)].map(|(is_fused, is_narrow)| {
            let mut buffers = [(); 2].map(|()| poisoned(backend, row_count * heads.qkv_width()));
            let [qkv, d_qkv] = buffers.each_mut().map(|buffer| view::<B>(buffer, is_narrow));
            for (buffer, both) in [&mut *qkv, &mut *d_qkv].into_iter().zip(&mut inputs) {
                backend.copy(buffer, view::<B>(&mut both[usize::from(is_narrow)], is_narrow), None);
            }
            let mut saved = [query, kv].map(|count| poisoned(backend, row_count * count * (size + 1)));
            let mut d_weights = [(); 2].map(|()| backend.zeros(size));
            let d_norms = d_weights.each_mut().map(|weight| Gradients { weight: &mut **weight, bias: None });
            if is_fused {
                backend.norm_rotate(qkv, Some(pair_head_norms(&mut saved, norms)), Some(&angles), heads, span);
                let head_norms =
                    Some(HeadNormsBackward { norms: pair_head_norms(&mut saved, norms), gradients: d_norms });
                backend.norm_rotate_backward(d_qkv, head_norms, Some(&angles), heads, span);
            } else {
                backend.rotate_backward(d_qkv, &angles, heads, span);
                for (index, (range, d_norm)) in [heads.queries(), heads.keys()].into_iter().zip(d_norms).enumerate() {
                    backend.norm_heads(qkv, &mut saved[index], heads, range.clone(), norms[index]);
                    backend.norm_heads_backward(d_qkv, d_norm, &saved[index], heads, range, norms[index]);
                }
                backend.rotate(qkv, &angles, heads, span);
            }
            [&*qkv, d_qkv, &d_weights[0], &d_weights[1]].map(|buffer| widened(backend, buffer))
        });
        assert_all_close([plain.clone(), fused], F32_TOLERANCE, &format!("{heads:?} x {length}"));
        assert_all_close([plain, narrow], BF16_TOLERANCE, &format!("{heads:?} x {length}"));
    }
}

fn pair_head_norms<'a, B: Training>(
    [query, key]: &'a mut [B::Owned<f32>; 2],
    norms: [Norm<'a, B>; 2],
) -> [HeadNorm<'a, B>; 2] {
    [HeadNorm { saved: &mut **query, norm: norms[0] }, HeadNorm { saved: &mut **key, norm: norms[1] }]
}

fn residual_and_norm<B: Training>(backend: &mut B, random: &mut Random) {
    for (rows, width, is_new) in [(6, 47, false), (10, 768, true), (2, 4_100, false)] {
        let ([mut branch, mut d_out], keys) =
            ([(); 2].map(|()| both(backend, random, rows * width)), backend.copy_of(&[3, 4]));
        let ([(gain, _), (bias, _)], before) =
            ([(); 2].map(|()| operand(backend, random, width)), normal(random, rows * width));
        let norm = Norm { kind: NormKind::Layer, epsilon: 0.125, gain: &*gain, bias: Some(&*bias) };
        let dropout = Some(Dropout { rate: 0.25, site: 2, keys: &*keys });
        let [plain, fused, narrow] = [(false, false), (true, false), (true, true)].map(|(is_fused, is_narrow)| {
            let [branch, d_out] =
                [&mut branch, &mut d_out].map(|both| view::<B>(&mut both[usize::from(is_narrow)], is_narrow));
            let [mut out, mut d, mut saved] = [0, 0, rows].map(|more| poisoned(backend, rows * width + more));
            let [out, d] = [&mut out, &mut d].map(|buffer| view::<B>(buffer, is_narrow));
            let ([mut stream, mut d_stream], [mut d_gain, mut d_bias]) =
                ([(); 2].map(|()| backend.copy_of(&before)), [(); 2].map(|()| backend.zeros(width)));
            let d_norm = Gradients { weight: &mut *d_gain, bias: Some(&mut *d_bias) };
            backend.copy(d, d_out, None);
            if is_fused {
                backend.add_norm(out, &mut saved, Residual { stream: &mut *stream, branch, dropout, is_new }, norm);
                backend.add_norm_backward(
                    Residual { stream: &mut *d_stream, branch: d, dropout, is_new },
                    d_norm,
                    &saved,
                    norm,
                );
            } else {
                if is_new {
                    [&mut stream, &mut d_stream].into_iter().for_each(|stream| backend.clear(stream));
                }
                backend.add(&mut stream, branch, dropout);
                backend.norm(out, &mut saved, &stream, norm);
                backend.norm_backward(d, d_norm, &saved, norm);
                backend.add(&mut d_stream, d, None);
                backend.copy(d, &d_stream, dropout);
            }
            [&*out, &stream, d, &d_stream, &d_gain, &d_bias].map(|buffer| widened(backend, buffer))
        });
        assert_all_close([plain.clone(), fused], F32_TOLERANCE, &format!("{rows} x {width}"));
        assert_all_close([plain, narrow], BF16_TOLERANCE, &format!("{rows} x {width}"));
    }
}
