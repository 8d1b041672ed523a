//! The MLP's non-linearities, forward and backward.

use core::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::isa::with_simd;
use crate::simd::{F32, Simd, Vectors, for_vectors};
use crate::{Activation, Isa};

/// The function's value and its slope. For SwiGLU they are those of the gate's SiLU.
#[cfg_attr(not(target_os = "none"), inline(always))]
fn evaluate<S: Simd>(activation: Activation, x: F32<S>) -> (F32<S>, F32<S>) {
    const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let one = x.0.splat(1.0);
    match activation {
        Activation::Gelu => {
            // Abramowitz and Stegun's 26.2.17, which gives the normal tail within 7.5e-8.
            let density = (x * x * -0.5).exp() * (SQRT_2_OVER_PI / 2.0);
            let t = x.abs().mul_add(0.231_641_9, 1.0).recip();
            let tail =
                density * t * t.polynomial([1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53]);
            let below = x.if_below(0.0, tail, one - tail);
            (x * below, x.mul_add(density, below))
        }
        Activation::GeluTanh => {
            // (1 + tanh(u)) / 2 is sigmoid(2u).
            const LINEAR: f32 = 2.0 * SQRT_2_OVER_PI;
            const CUBIC: f32 = LINEAR * 0.044_715;
            let gate = (x * (x * x).mul_add(CUBIC, LINEAR)).sigmoid();
            (x * gate, (x * gate * (one - gate)).mul_add((x * x).mul_add(3.0 * CUBIC, LINEAR), gate))
        }
        Activation::Relu => (x.max(0.0), (x * -1.0).if_below(0.0, 1.0, 0.0)),
        Activation::Swiglu => {
            let gate = x.sigmoid();
            (x * gate, (x * gate).mul_add(one - gate, gate))
        }
    }
}

pub fn forward(isa: Isa, out: &mut [f32], x: &[f32], hidden: usize, activation: Activation) {
    with_simd!(isa, |simd| {
        if activation != Activation::Swiglu {
            return for_vectors!(out.len(), |out, x| evaluate(activation, simd.load(x)).0.store(out));
        }
        for (out, x) in out.chunks_exact_mut(hidden).zip(x.chunks_exact(2 * hidden)) {
            let (gate, up) = x.split_at(hidden);
            for_vectors!(hidden, |out, gate, up| (evaluate(activation, simd.load(gate)).0 * simd.load(up)).store(out));
        }
    });
}

pub fn backward(isa: Isa, x: &mut [f32], d_out: &[f32], hidden: usize, activation: Activation) {
    with_simd!(isa, |simd| {
        if activation != Activation::Swiglu {
            return for_vectors!(x.len(), |x, d_out| (evaluate(activation, simd.load(x)).1 * simd.load(d_out))
                .store(x));
        }
        for (d_out, x) in d_out.chunks_exact(hidden).zip(x.chunks_exact_mut(2 * hidden)) {
            let (gate, up) = x.split_at_mut(hidden);
            for_vectors!(hidden, |gate, up, d_out| {
                let ((value, slope), d_out) = (evaluate(activation, simd.load(gate)), simd.load(d_out));
                (d_out * slope * simd.load(up)).store(gate);
                (d_out * value).store(up);
            });
        }
    });
}
