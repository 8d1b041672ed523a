//! NEON, with or without its dot product of bytes.

#![allow(unsafe_code)]

use core::arch::aarch64::*;

use bytemuck::cast;

use super::kind::{BYTES, PLAIN, fuses};
use super::quarters::{Quarter, Quarters, run_out_of_line};

/// This module is built only for targets that always have NEON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon<const KIND: u8 = PLAIN>(());

impl<const KIND: u8> Neon<KIND> {
    /// Without the standard library only the build's own target tells of `sdot`.
    pub fn detect() -> Option<Quarters<Self>> {
        #[cfg(feature = "threads")]
        let has_sdot = std::arch::is_aarch64_feature_detected!("dotprod");
        #[cfg(not(feature = "threads"))]
        let has_sdot = cfg!(target_feature = "dotprod");
        (KIND != BYTES || has_sdot).then_some(Quarters(Self(())))
    }
}

/// Defines methods on registers, which `cast` gives the types that `$body` needs.
macro_rules! on_registers {
    ($($method:ident($($input:ident),* $(; $bits:ident)?) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method($($input: float32x4_t),* $(, $bits: u32)?) -> float32x4_t {
            // SAFETY: the target has NEON, and these intrinsics touch only registers.
            cast(unsafe { $body })
        }
    )*};
}

impl<const KIND: u8> Quarter for Neon<KIND> {
    type Register = float32x4_t;

    // Twenty-four of the thirty-two registers.
    const ACCUMULATORS: usize = 6;
    const BYTE_DOT_BIAS: Option<u8> = if KIND == BYTES { Some(0) } else { None };

    #[inline(always)]
    fn widen_u16(from: [u16; 4]) -> float32x4_t {
        // SAFETY: the target has NEON.
        cast(unsafe { vmovl_u16(cast(from)) })
    }

    #[inline(always)]
    fn widen_f16(from: [u16; 4]) -> float32x4_t {
        // SAFETY: the target has NEON.
        unsafe { vcvt_f32_f16(vreinterpret_f16_u16(cast(from))) }
    }

    on_registers! {
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        sqrt(a) = vsqrtq_f32(a);
        mul_add(a, b, c) = if fuses(KIND) { vfmaq_f32(c, a, b) } else { vaddq_f32(vmulq_f32(a, b), c) };
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        select_less(a, b, then, other) = vbslq_f32(vcltq_f32(a, b), then, other);
        add_words(a, b) = vaddq_u32(cast(a), cast(b));
        mul_words(a, b) = vmulq_u32(cast(a), cast(b));
        and(a, b) = vandq_u32(cast(a), cast(b));
        xor(a, b) = veorq_u32(cast(a), cast(b));
        shift_left(a; bits) = vshlq_u32(cast(a), vdupq_n_s32(bits.cast_signed()));
        shift_right(a; bits) = vshlq_u32(cast(a), vdupq_n_s32(-bits.cast_signed()));
        i32_to_f32(a) = vcvtq_f32_s32(cast(a));
        high_bytes(a) = vshrq_n_s16::<8>(cast(a));
        dot_i16(a, b, sum) = {
            let (a, b) = (cast(a), cast(b));
            vaddq_s32(cast(sum), vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        };
    }

    #[inline(always)]
    fn interleave(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
        // SAFETY: the target has NEON.
        unsafe { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // `vdotq_s32` is inlined only into a function that has its feature.
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn run_with_dotprod<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` returns a `Neon<BYTES>` only if the CPU has `dotprod`.
        if KIND == BYTES { unsafe { run_with_dotprod(kernel) } } else { run_out_of_line(kernel) }
    }

    #[inline(always)]
    fn dot_bytes(a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        assert!(KIND == BYTES);
        // SAFETY: vectors of this kind exist only if the CPU has `dotprod`.
        cast(unsafe { vdotq_s32(cast(sum), cast(a), cast(b)) })
    }
}
