//! Plain Rust, in loops that the compiler vectorizes for whatever the target has.
//!
//! Bare metal has no vectors to gain, and little flash: there the compiler chooses what to inline.

use core::convert::identity;

use half::f16;

use super::{IS_BARE_METAL, LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable;

type Lanes = [f32; LANES];

#[inline(always)]
fn each(lane: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (index, value) in lanes.iter_mut().enumerate() {
        *value = lane(index);
    }
    lanes
}

#[inline(always)]
fn fold_halves(mut lanes: Lanes, operation: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for index in 0..half {
            lanes[index] = operation(lanes[index], lanes[index + half]);
        }
    }
    lanes[0]
}

/// Unlike `half`'s conversion this has no branch, so it vectorizes. Weights are finite, so it ignores infinities.
#[inline(always)]
fn finite_f16_to_f32(bits: u16) -> f32 {
    const SMALLEST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    let normal = f32::from_bits(magnitude + ((127 - 15) << 23));
    let value = if normal < SMALLEST_NORMAL { 2.0 * normal - SMALLEST_NORMAL } else { normal };
    f32::from_bits(value.to_bits() | sign)
}

/// Defines methods by what they do to one lane, which `$view` and `$back` turn into a word and back.
macro_rules! on_each_lane {
    ($view:path, $back:path: $($method:ident($($input:ident),* $(; $bits:ident)?) = $body:expr;)*) => {$(
        #[cfg_attr(not(target_os = "none"), inline(always))]
        fn $method(self, $($input: Lanes),* $(, $bits: u32)?) -> Lanes {
            each(|lane| {
                $(let $input = $view($input[lane]);)*
                $back($body)
            })
        }
    )*};
}

/// The product of the signed fields of `BITS` bits that start `shift` bits up.
#[inline(always)]
fn product<const BITS: u32>(a: u32, b: u32, shift: u32) -> u32 {
    let field = |word: u32| (word << (32 - BITS - shift)).cast_signed() >> (32 - BITS);
    (field(a) * field(b)).cast_unsigned()
}

impl Simd for Portable {
    type Lanes = Lanes;

    // Eight of the sixteen 128-bit registers that a target has at the least.
    const ACCUMULATORS: usize = if IS_BARE_METAL { 1 } else { 2 };
    // A compiler vectorizes products of pairs better, and with no vectors those of bytes take fewer steps.
    const BYTE_DOT_BIAS: Option<u8> = if IS_BARE_METAL { Some(0) } else { None };

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn broadcast(self, bits: u32) -> Lanes {
        [f32::from_bits(bits); LANES]
    }

    #[inline(always)]
    fn read_part(self, from: &[u32]) -> Lanes {
        let mut words = [0; LANES];
        words[..from.len()].copy_from_slice(from);
        self.read(&words)
    }

    #[inline(always)]
    fn write_part(self, to: &mut [u32], lanes: Lanes) {
        to.copy_from_slice(&bytemuck::cast_slice(&lanes)[..to.len()]);
    }

    #[inline(always)]
    fn read(self, from: &[u32; LANES]) -> Lanes {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn write(self, to: &mut [u32; LANES], lanes: Lanes) {
        *to = bytemuck::cast(lanes);
    }

    #[inline(always)]
    fn read_u16(self, from: &[u16; LANES]) -> Lanes {
        each(|i| f32::from_bits(from[i].into()))
    }

    #[inline(always)]
    fn read_f16(self, from: &[u16; LANES]) -> Lanes {
        each(|i| finite_f16_to_f32(from[i]))
    }

    #[inline(always)]
    fn write_f16(self, to: &mut [u16; LANES], lanes: Lanes) {
        to.iter_mut().zip(lanes).for_each(|(half, lane)| *half = f16::from_f32(lane).to_bits());
    }

    on_each_lane! { identity, identity:
        add(a, b) = a + b;
        sub(a, b) = a - b;
        mul(a, b) = a * b;
        div(a, b) = a / b;
        sqrt(a) = libm::sqrtf(a);
        mul_add(a, b, c) = a * b + c;
        max(a, b) = if a > b { a } else { b };
        min(a, b) = if a < b { a } else { b };
        select_less(a, b, then, otherwise) = if a < b { then } else { otherwise };
        i32_to_f32(a) = a.to_bits().cast_signed() as f32;
    }

    on_each_lane! { f32::to_bits, f32::from_bits:
        add_words(a, b) = a.wrapping_add(b);
        mul_words(a, b) = a.wrapping_mul(b);
        and(a, b) = a & b;
        xor(a, b) = a ^ b;
        shift_left(a; bits) = a << bits;
        shift_right(a; bits) = a >> bits;
        high_bytes(a) = u32::from((a as i16 >> 8).cast_unsigned()) | (a.cast_signed() >> 8).cast_unsigned() & 0xffff_0000;
        dot_i16(a, b, sum) = sum.wrapping_add(product::<16>(a, b, 0)).wrapping_add(product::<16>(a, b, 16));
    }

    #[inline(always)]
    fn dot_bytes(self, a: u32, b: &[u32; LANES], sum: &mut Lanes) {
        let (sum, mut lane): (&mut [u32; LANES], _) = (bytemuck::must_cast_mut(sum), 0);
        // An iterator would be left as calls where the compiler saves space.
        while lane < LANES {
            let low = sum[lane].wrapping_add(product::<8>(a, b[lane], 0)).wrapping_add(product::<8>(a, b[lane], 8));
            sum[lane] = low.wrapping_add(product::<8>(a, b[lane], 16)).wrapping_add(product::<8>(a, b[lane], 24));
            lane += 1;
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn sum(self, a: Lanes) -> f32 {
        fold_halves(a, |a, b| a + b)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn greatest(self, a: Lanes) -> f32 {
        fold_halves(a, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn interleave(self, a: Lanes, b: Lanes) -> [Lanes; 2] {
        [each(|i| [&a, &b][i % 2][i / 2]), each(|i| [&a, &b][i % 2][(LANES + i) / 2])]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_finite_f16_widens_exactly() {
        for value in (0..=u16::MAX).map(f16::from_bits).filter(|value| value.is_finite()) {
            assert_eq!(finite_f16_to_f32(value.to_bits()).to_bits(), value.to_f32().to_bits());
        }
    }
}
