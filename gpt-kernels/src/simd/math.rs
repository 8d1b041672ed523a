//! Transcendental functions on vectors.

use core::f32::consts::{LN_2, LOG2_E};

use super::{F32, Simd, Vectors};

/// 1.5 × 2²³. Adding it rounds a small number to an integer, and leaves that integer in the sum's low bits.
pub const ROUNDER: f32 = 12_582_912.0;

impl<S: Simd> F32<S> {
    /// `coefficients` starts with the highest power's.
    #[inline(always)]
    pub fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = self.0.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, coefficient);
        }
        value
    }

    /// Within 3e-7 of `eˣ`, relatively, from -87 to 88. It is zero below -88, and constant above 88.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn exp(self) -> Self {
        // ln 2 in two parts, the first so short that its product with `power` is exact.
        const LN_2_HEAD: f32 = 355.0 / 512.0;
        const LN_2_TAIL: f32 = (core::f64::consts::LN_2 - LN_2_HEAD as f64) as f32;
        const EXPONENT_BIAS: f32 = 127.0;
        const _: () = assert!(LN_2_HEAD + LN_2_TAIL == LN_2);

        let x = self.max(-88.0).min(88.0);
        let biased = x.mul_add(LOG2_E, ROUNDER + EXPONENT_BIAS);
        let power = biased - (ROUNDER + EXPONENT_BIAS);
        let rest = power.mul_add(-LN_2_TAIL, power.mul_add(-LN_2_HEAD, x));
        let series = rest.polynomial([1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
        series * (biased.to_bits() << 23).as_floats()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn sigmoid(self) -> Self {
        ((self * -1.0).exp() + 1.0).recip()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::isa::with_simd;

    fn exp(isa: Isa, x: f32) -> f32 {
        let mut out = [0.0];
        with_simd!(isa, |simd| simd.splat(x).exp().store(&mut out));
        out[0]
    }

    #[test]
    fn exp_keeps_its_error_bound() {
        for isa in Isa::available() {
            for x in (-87_000..=88_000).map(|thousandths| thousandths as f32 / 1000.0) {
                let error = (f64::from(exp(isa, x)) / f64::from(x).exp() - 1.0).abs();
                assert!(error < 3e-7, "{isa}: exp({x}) is off by {error}");
            }
        }
    }

    #[test]
    fn exp_of_a_masked_score_is_zero_and_nan_survives() {
        for isa in Isa::available() {
            assert_eq!(exp(isa, f32::NEG_INFINITY), 0.0);
            assert!(exp(isa, f32::NAN).is_nan());
        }
    }
}
