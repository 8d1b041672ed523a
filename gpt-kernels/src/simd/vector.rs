//! Typed vectors with operators, so that kernels read like the formulas.

use core::ops::{Add, AddAssign, BitAnd, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::{must_cast_slice, must_cast_slice_mut};

use super::{LANES, Simd, for_vectors};

/// Sixteen numbers.
#[derive(Clone, Copy)]
pub struct F32<S: Simd>(pub S, pub S::Lanes);

/// Sixteen words, whose arithmetic wraps.
#[derive(Clone, Copy)]
pub struct U32<S: Simd>(pub S, pub S::Lanes);

/// Ways to make a vector.
pub trait Vectors: Simd {
    #[inline(always)]
    fn splat(self, value: f32) -> F32<Self> {
        F32(self, self.broadcast(value.to_bits()))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> U32<Self> {
        U32(self, self.broadcast(word))
    }

    /// `0, 1, 2, …`
    #[inline(always)]
    fn lane_numbers(self) -> U32<Self> {
        U32(self, self.read(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]))
    }

    /// The first 16 numbers, with zeros where there are fewer.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    #[cfg_attr(target_os = "none", inline(never))]
    fn load(self, from: &[f32]) -> F32<Self> {
        let words = must_cast_slice(from);
        F32(self, if words.len() >= LANES { self.read(&words.as_chunks().0[0]) } else { self.read_part(words) })
    }

    /// The first 16 numbers, with `fill` where there are fewer.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn load_or(self, from: &[f32], fill: f32) -> F32<Self> {
        if from.len() >= LANES { self.load(from) } else { self.load(from).first_or(from.len(), fill) }
    }

    #[inline(always)]
    fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        let mut sum = self.splat(0.0);
        for_vectors!(a.len(), |a, b| sum = self.load(a).mul_add(self.load(b), sum));
        sum.sum()
    }
}

impl<S: Simd> Vectors for S {}

/// A vector, or a scalar that stands for 16 copies of itself.
pub trait Spread<V> {
    fn like(self, other: V) -> V;
}

impl<S: Simd> F32<S> {
    /// Writes as many lanes as fit.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    #[cfg_attr(target_os = "none", inline(never))]
    pub fn store(self, to: &mut [f32]) {
        let words = must_cast_slice_mut(to);
        if words.len() >= LANES {
            self.0.write(&mut words.as_chunks_mut().0[0], self.1)
        } else {
            self.0.write_part(words, self.1)
        }
    }

    /// `self * factor + term`.
    #[inline(always)]
    pub fn mul_add(self, factor: impl Spread<Self>, term: impl Spread<Self>) -> Self {
        Self(self.0, self.0.mul_add(self.1, factor.like(self).1, term.like(self).1))
    }

    /// A NaN in `self` survives.
    #[inline(always)]
    pub fn max(self, other: impl Spread<Self>) -> Self {
        Self(self.0, self.0.max(other.like(self).1, self.1))
    }

    /// A NaN in `self` survives.
    #[inline(always)]
    pub fn min(self, other: impl Spread<Self>) -> Self {
        Self(self.0, self.0.min(other.like(self).1, self.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        (self.to_bits() & 0x7fff_ffff).as_floats()
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(self.0, self.0.sqrt(self.1))
    }

    #[inline(always)]
    pub fn recip(self) -> Self {
        self.0.splat(1.0) / self
    }

    /// `if self < bound { then } else { otherwise }`, lane by lane.
    #[inline(always)]
    pub fn if_below(self, bound: f32, then: impl Spread<Self>, otherwise: impl Spread<Self>) -> Self {
        Self(self.0, self.0.select_less(self.1, bound.like(self).1, then.like(self).1, otherwise.like(self).1))
    }

    /// The first `count` lanes, and `fill` in the others.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn first_or(self, count: usize, fill: f32) -> Self {
        self.0.lane_numbers().signed_to_floats().if_below(count as f32, self, fill)
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.sum(self.1)
    }

    #[inline(always)]
    pub fn greatest(self) -> f32 {
        self.0.greatest(self.1)
    }

    #[inline(always)]
    pub fn to_bits(self) -> U32<S> {
        U32(self.0, self.1)
    }

    /// Transposes a 16 × 16 block: each perfect shuffle moves one bit from the row's index to the lane's.
    #[inline(always)]
    pub fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        Self::shuffle(Self::shuffle(Self::shuffle(Self::shuffle(rows))))
    }

    #[inline(always)]
    fn shuffle(rows: [Self; LANES]) -> [Self; LANES] {
        let mut shuffled = rows;
        for index in 0..LANES / 2 {
            [shuffled[2 * index].1, shuffled[2 * index + 1].1] =
                rows[0].0.interleave(rows[index].1, rows[index + LANES / 2].1);
        }
        shuffled
    }
}

impl<S: Simd> U32<S> {
    #[inline(always)]
    pub fn wrapping_mul(self, factor: u32) -> Self {
        Self(self.0, self.0.mul_words(self.1, self.0.broadcast(factor)))
    }

    /// The same bits.
    #[inline(always)]
    pub fn as_floats(self) -> F32<S> {
        F32(self.0, self.1)
    }

    /// The values that the words have as i32.
    #[inline(always)]
    pub fn signed_to_floats(self) -> F32<S> {
        F32(self.0, self.0.i32_to_f32(self.1))
    }
}

impl<S: Simd> AddAssign for F32<S> {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

macro_rules! operators {
    ($vector:ident of $scalar:ty, $splat:ident: $($operator:ident $method:ident = $operation:ident),*) => {
        impl<S: Simd> Spread<Self> for $vector<S> {
            #[inline(always)]
            fn like(self, _: Self) -> Self {
                self
            }
        }

        impl<S: Simd> Spread<$vector<S>> for $scalar {
            #[inline(always)]
            fn like(self, other: $vector<S>) -> $vector<S> {
                other.0.$splat(self)
            }
        }

        $(impl<S: Simd, Other: Spread<Self>> $operator<Other> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Other) -> Self {
                Self(self.0, self.0.$operation(self.1, other.like(self).1))
            }
        })*
    };
}

operators!(F32 of f32, splat: Add add = add, Sub sub = sub, Mul mul = mul, Div div = div);
operators!(U32 of u32, splat_word: Add add = add_words, BitAnd bitand = and, BitXor bitxor = xor);

impl<S: Simd> Shl<u32> for U32<S> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(self.0, self.0.shift_left(self.1, bits))
    }
}

impl<S: Simd> Shr<u32> for U32<S> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(self.0, self.0.shift_right(self.1, bits))
    }
}
