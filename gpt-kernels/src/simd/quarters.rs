//! Instruction sets whose registers have 128 bits: a vector is four of them.

use core::array::from_fn;

use bytemuck::{Pod, cast};

use super::{LANES, Portable, Simd};

/// The operations of [`Simd`] on one register of four lanes. The type is the proof that the CPU has them.
pub trait Quarter: Copy + Send + Sync {
    type Register: Pod;

    const ACCUMULATORS: usize;
    const MOST_PANELS: usize = Self::ACCUMULATORS;
    const BYTE_DOT_BIAS: Option<u8> = None;

    fn widen_u16(from: [u16; 4]) -> Self::Register;
    fn widen_f16(from: [u16; 4]) -> Self::Register;
    fn add(a: Self::Register, b: Self::Register) -> Self::Register;
    fn sub(a: Self::Register, b: Self::Register) -> Self::Register;
    fn mul(a: Self::Register, b: Self::Register) -> Self::Register;
    fn div(a: Self::Register, b: Self::Register) -> Self::Register;
    fn sqrt(a: Self::Register) -> Self::Register;
    fn mul_add(a: Self::Register, b: Self::Register, c: Self::Register) -> Self::Register;
    fn max(a: Self::Register, b: Self::Register) -> Self::Register;
    fn min(a: Self::Register, b: Self::Register) -> Self::Register;
    fn select_less(a: Self::Register, b: Self::Register, then: Self::Register, other: Self::Register)
    -> Self::Register;
    fn add_words(a: Self::Register, b: Self::Register) -> Self::Register;
    fn mul_words(a: Self::Register, b: Self::Register) -> Self::Register;
    fn and(a: Self::Register, b: Self::Register) -> Self::Register;
    fn xor(a: Self::Register, b: Self::Register) -> Self::Register;
    fn shift_left(a: Self::Register, bits: u32) -> Self::Register;
    fn shift_right(a: Self::Register, bits: u32) -> Self::Register;
    fn i32_to_f32(a: Self::Register) -> Self::Register;
    fn interleave(a: Self::Register, b: Self::Register) -> [Self::Register; 2];
    fn dot_i16(a: Self::Register, b: Self::Register, sum: Self::Register) -> Self::Register;
    fn high_bytes(a: Self::Register) -> Self::Register;

    /// As [`Simd::enter`], for a level that needs no feature beyond the target's.
    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        run_out_of_line(kernel)
    }

    fn dot_bytes(_a: Self::Register, _b: Self::Register, _sum: Self::Register) -> Self::Register {
        unreachable!("only for a level that has a BYTE_DOT_BIAS")
    }
}

#[inline(never)]
pub fn run_out_of_line<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quarters<Q>(pub Q);

/// Defines methods that do the same to each register.
macro_rules! on_each_quarter {
    ($($method:ident($($input:ident),* $(; $bits:ident)?);)*) => {$(
        #[inline(always)]
        fn $method(self, $($input: Self::Lanes),* $(, $bits: u32)?) -> Self::Lanes {
            [
                Q::$method($($input[0]),* $(, $bits)?),
                Q::$method($($input[1]),* $(, $bits)?),
                Q::$method($($input[2]),* $(, $bits)?),
                Q::$method($($input[3]),* $(, $bits)?),
            ]
        }
    )*};
}

/// Folds the lanes in the order that `Simd::sum` gives.
#[inline(always)]
fn fold<R: Pod>([a, b, c, d]: [R; 4], registers: impl Fn(R, R) -> R, lanes: impl Fn(f32, f32) -> f32) -> f32 {
    let [a, b, c, d] = cast(registers(registers(a, c), registers(b, d)));
    lanes(lanes(a, c), lanes(b, d))
}

impl<Q: Quarter> Simd for Quarters<Q> {
    type Lanes = [Q::Register; 4];

    const ACCUMULATORS: usize = Q::ACCUMULATORS;
    const MOST_PANELS: usize = Q::MOST_PANELS;
    const BYTE_DOT_BIAS: Option<u8> = Q::BYTE_DOT_BIAS;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.enter(kernel)
    }

    #[inline(always)]
    fn broadcast(self, bits: u32) -> Self::Lanes {
        [cast([bits; 4]); 4]
    }

    #[inline(always)]
    fn read_part(self, from: &[u32]) -> Self::Lanes {
        cast(Portable.read_part(from))
    }

    #[inline(always)]
    fn write_part(self, to: &mut [u32], lanes: Self::Lanes) {
        Portable.write_part(to, cast(lanes));
    }

    #[inline(always)]
    fn read(self, from: &[u32; LANES]) -> Self::Lanes {
        cast(*from)
    }

    #[inline(always)]
    fn write(self, to: &mut [u32; LANES], lanes: Self::Lanes) {
        *to = cast(lanes);
    }

    #[inline(always)]
    fn read_u16(self, from: &[u16; LANES]) -> Self::Lanes {
        from_fn(|quarter| Q::widen_u16(from.as_chunks().0[quarter]))
    }

    #[inline(always)]
    fn read_f16(self, from: &[u16; LANES]) -> Self::Lanes {
        from_fn(|quarter| Q::widen_f16(from.as_chunks().0[quarter]))
    }

    #[inline(always)]
    fn write_f16(self, to: &mut [u16; LANES], lanes: Self::Lanes) {
        Portable.write_f16(to, cast(lanes));
    }

    on_each_quarter! {
        add(a, b); sub(a, b); mul(a, b); div(a, b); sqrt(a); mul_add(a, b, c); max(a, b); min(a, b);
        select_less(a, b, then, otherwise); i32_to_f32(a);
        add_words(a, b); mul_words(a, b); and(a, b); xor(a, b); shift_left(a; bits); shift_right(a; bits);
        dot_i16(a, b, sum); high_bytes(a);
    }

    #[inline(always)]
    fn dot_bytes(self, a: u32, b: &[u32; LANES], sum: &mut Self::Lanes) {
        let (a, b) = (cast([a; 4]), self.read(b));
        *sum = [
            Q::dot_bytes(a, b[0], sum[0]),
            Q::dot_bytes(a, b[1], sum[1]),
            Q::dot_bytes(a, b[2], sum[2]),
            Q::dot_bytes(a, b[3], sum[3]),
        ];
    }

    #[inline(always)]
    fn sum(self, a: Self::Lanes) -> f32 {
        fold(a, Q::add, |a, b| a + b)
    }

    #[inline(always)]
    fn greatest(self, a: Self::Lanes) -> f32 {
        fold(a, Q::max, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn interleave(self, a: Self::Lanes, b: Self::Lanes) -> [Self::Lanes; 2] {
        cast::<[[Q::Register; 2]; 4], _>(from_fn(|quarter| Q::interleave(a[quarter], b[quarter])))
    }
}
