//! The vector trait that every kernel is written over.
//!
//! A vector has 16 lanes on every instruction set: one register of AVX-512, two of AVX2, four of NEON. So the packed layouts, and
//! the order of every sum, are the same everywhere.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod math;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod neon;
mod portable;
#[cfg(any(
    all(target_arch = "aarch64", target_feature = "neon"),
    all(target_arch = "wasm32", target_feature = "simd128")
))]
mod quarters;
mod rows;
mod vector;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod wasm;

pub use math::ROUNDER;
pub use portable::Portable;
pub use rows::Row;
pub(crate) use rows::for_vectors;
pub use vector::{F32, U32, Vectors};
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
pub use {neon::Neon, quarters::Quarters};
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
pub use {quarters::Quarters, wasm::Simd128};

pub const LANES: usize = 16;
/// There, code is kept small: a second way to do something gains little without vectors, and flash is scarce.
pub const IS_BARE_METAL: bool = cfg!(target_os = "none");

/// The variants of an instruction set. An enum cannot be a const parameter.
#[allow(dead_code)]
pub mod kind {
    pub const PLAIN: u8 = 0;
    /// With no fused multiply-add.
    pub const EXACT: u8 = 1;
    /// With a dot product of bytes. It fuses nothing, so that one copy of the int8 kernels serves both modes.
    pub const BYTES: u8 = 2;
    /// With a dot product of bf16.
    pub const BF16: u8 = 3;

    pub const fn fuses(kind: u8) -> bool {
        matches!(kind, PLAIN | BF16)
    }
}

/// A zero-sized proof that the CPU has an instruction set, and that set's operations on 16 untyped 32-bit lanes.
/// Kernels use them through [`F32`] and [`U32`].
pub trait Simd: Copy + Send + Sync {
    type Lanes: Copy;

    /// How many vectors a matmul tile can keep in registers, beside its operands.
    const ACCUMULATORS: usize;
    /// How many of them may be side by side.
    const MOST_PANELS: usize = Self::ACCUMULATORS;

    /// With an instruction for [`Self::dot_bytes`], what it adds to each byte of its second factor.
    const BYTE_DOT_BIAS: Option<u8> = None;

    /// Runs `kernel` in a function that is compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn broadcast(self, bits: u32) -> Self::Lanes;
    /// Fewer than 16 words, and zeros after them.
    fn read_part(self, from: &[u32]) -> Self::Lanes;
    /// As many lanes as fit, which is fewer than 16.
    fn write_part(self, to: &mut [u32], lanes: Self::Lanes);
    fn read(self, from: &[u32; LANES]) -> Self::Lanes;
    fn write(self, to: &mut [u32; LANES], lanes: Self::Lanes);
    fn read_u16(self, from: &[u16; LANES]) -> Self::Lanes;
    fn read_f16(self, from: &[u16; LANES]) -> Self::Lanes;
    fn write_f16(self, to: &mut [u16; LANES], lanes: Self::Lanes);

    /// A hint that `address` will soon be used.
    #[inline(always)]
    fn prefetch(self, _address: *const f32) {}

    fn add(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn sub(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn mul(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn div(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn sqrt(self, a: Self::Lanes) -> Self::Lanes;
    /// `a * b + c`, with one rounding where the instruction set can and its kind fuses.
    fn mul_add(self, a: Self::Lanes, b: Self::Lanes, c: Self::Lanes) -> Self::Lanes;
    /// `if a > b { a } else { b }`, so a NaN in `b` survives.
    fn max(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    /// `if a < b { a } else { b }`, so a NaN in `b` survives.
    fn min(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    /// `if a < b { then } else { otherwise }`.
    fn select_less(self, a: Self::Lanes, b: Self::Lanes, then: Self::Lanes, otherwise: Self::Lanes) -> Self::Lanes;
    /// Adds lane `i + 8` to lane `i`, then `i + 4`, `i + 2` and `i + 1`.
    fn sum(self, a: Self::Lanes) -> f32;
    fn greatest(self, a: Self::Lanes) -> f32;

    fn add_words(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn mul_words(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn and(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn xor(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn shift_left(self, a: Self::Lanes, bits: u32) -> Self::Lanes;
    fn shift_right(self, a: Self::Lanes, bits: u32) -> Self::Lanes;
    fn i32_to_f32(self, a: Self::Lanes) -> Self::Lanes;
    /// `a0 b0 a1 b1 …`, over two vectors.
    fn interleave(self, a: Self::Lanes, b: Self::Lanes) -> [Self::Lanes; 2];

    /// Each lane of `a` and of `b` holds two i16. Adds both products to the i32 in `sum`.
    fn dot_i16(self, a: Self::Lanes, b: Self::Lanes, sum: Self::Lanes) -> Self::Lanes;

    /// Each lane holds two i16. Shifts both right by 8 bits, keeping their signs.
    fn high_bytes(self, a: Self::Lanes) -> Self::Lanes;

    /// `a` and each word of `b` hold four i8. Adds each word's products to its i32 in `sum`, with the bias on `b`.
    /// Its operands stay where they are, since a level with no vector registers would have to copy them.
    fn dot_bytes(self, _a: u32, _b: &[u32; LANES], _sum: &mut Self::Lanes) {
        unreachable!("only for a level that has a BYTE_DOT_BIAS")
    }

    /// Each lane of `a` and of `b` holds two bf16. Adds both products to the f32 in `sum`.
    #[inline(always)]
    fn dot_bf16(self, a: Self::Lanes, b: Self::Lanes, sum: Self::Lanes) -> Self::Lanes {
        dot_bf16_by_halves(self, a, b, sum)
    }
}

#[inline(always)]
fn dot_bf16_by_halves<S: Simd>(simd: S, a: S::Lanes, b: S::Lanes, sum: S::Lanes) -> S::Lanes {
    let high = simd.broadcast(0xffff_0000);
    let sum = simd.mul_add(simd.and(a, high), simd.and(b, high), sum);
    simd.mul_add(simd.shift_left(a, 16), simd.shift_left(b, 16), sum)
}
