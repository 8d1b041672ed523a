//! WebAssembly's simd128. It has no fused multiply-add, so it is always exact.

use core::arch::wasm32::*;

use bytemuck::cast;

use super::quarters::Quarter;

/// This module is built only with `-Ctarget-feature=+simd128`, since a module cannot detect it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd128;

macro_rules! on_registers {
    ($($method:ident($($input:ident),* $(; $bits:ident)?) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method($($input: v128),* $(, $bits: u32)?) -> v128 {
            $body
        }
    )*};
}

impl Quarter for Simd128 {
    type Register = v128;

    // The engine may have only the sixteen registers of x86 to give.
    const ACCUMULATORS: usize = 2;
    const MOST_PANELS: usize = 1;

    #[inline(always)]
    fn widen_u16(from: [u16; 4]) -> v128 {
        u32x4_extend_low_u16x8(u64x2_splat(cast(from)))
    }

    /// For finite numbers. The sign and the other bits are put in place, and a product mends the exponent's bias.
    #[inline(always)]
    fn widen_f16(from: [u16; 4]) -> v128 {
        let bits = i32x4_shl(i32x4_extend_low_i16x8(u64x2_splat(cast(from))), 13);
        f32x4_mul(v128_and(bits, u32x4_splat(0x8fff_e000)), u32x4_splat((2 * 127 - 15) << 23))
    }

    on_registers! {
        add(a, b) = f32x4_add(a, b);
        sub(a, b) = f32x4_sub(a, b);
        mul(a, b) = f32x4_mul(a, b);
        div(a, b) = f32x4_div(a, b);
        sqrt(a) = f32x4_sqrt(a);
        mul_add(a, b, c) = f32x4_add(f32x4_mul(a, b), c);
        max(a, b) = f32x4_pmax(b, a);
        min(a, b) = f32x4_pmin(b, a);
        select_less(a, b, then, other) = v128_bitselect(then, other, f32x4_lt(a, b));
        add_words(a, b) = u32x4_add(a, b);
        mul_words(a, b) = u32x4_mul(a, b);
        and(a, b) = v128_and(a, b);
        xor(a, b) = v128_xor(a, b);
        shift_left(a; bits) = u32x4_shl(a, bits);
        shift_right(a; bits) = u32x4_shr(a, bits);
        i32_to_f32(a) = f32x4_convert_i32x4(a);
        high_bytes(a) = i16x8_shr(a, 8);
        dot_i16(a, b, sum) = i32x4_add(sum, i32x4_dot_i16x8(a, b));
    }

    #[inline(always)]
    fn interleave(a: v128, b: v128) -> [v128; 2] {
        [u32x4_shuffle::<0, 4, 1, 5>(a, b), u32x4_shuffle::<2, 6, 3, 7>(a, b)]
    }
}
