//! AVX2 with FMA and F16C, and with or without AVX-VNNI: a vector is two registers.

#![allow(unsafe_code)]

use core::arch::x86_64::*;
use core::convert::identity;

use super::kind::{BYTES, PLAIN, fuses};
use super::{LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2<const KIND: u8 = PLAIN>(());

type Lanes = [__m256; 2];

cpufeatures::new!(cpu_features, "avx2", "fma", "f16c");
cpufeatures::new!(vnni_feature, "avxvnni");

impl<const KIND: u8> Avx2<KIND> {
    pub fn detect() -> Option<Self> {
        (cpu_features::get() && (KIND != BYTES || vnni_feature::get())).then_some(Self(()))
    }

    /// All ones in the first `count` lanes.
    #[inline(always)]
    fn first(self, count: usize) -> [__m256i; 2] {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let count = _mm256_set1_epi32(count.min(LANES) as i32);
            let (low, high) =
                (_mm256_set_epi32(7, 6, 5, 4, 3, 2, 1, 0), _mm256_set_epi32(15, 14, 13, 12, 11, 10, 9, 8));
            [_mm256_cmpgt_epi32(count, low), _mm256_cmpgt_epi32(count, high)]
        }
    }
}

/// Defines methods that do the same to both registers. `$view` gives a register the type that `$body` needs.
macro_rules! on_both_halves {
    ($view:ident, $back:ident: $($method:ident($($input:ident),* $(; $bits:ident)?) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method(self, $($input: Lanes),* $(, $bits: u32)?) -> Lanes {
            // SAFETY: `self` proves AVX2 and FMA, and these intrinsics touch only registers.
            unsafe {
                [
                    { $(let $input = $view($input[0]);)* $back($body) },
                    { $(let $input = $view($input[1]);)* $back($body) },
                ]
            }
        }
    )*};
}

/// Defines a method that folds the lanes in the order that `Simd::sum` gives.
macro_rules! fold_halves {
    ($method:ident, $wide:ident, $narrow:ident) => {
        #[inline(always)]
        fn $method(self, a: Lanes) -> f32 {
            // SAFETY: `self` proves AVX2, and these intrinsics touch only registers.
            unsafe {
                let eight = $wide(a[0], a[1]);
                let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
                let two = $narrow(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
            }
        }
    };
}

impl<const KIND: u8> Simd for Avx2<KIND> {
    type Lanes = Lanes;

    // Twelve of the sixteen registers.
    const ACCUMULATORS: usize = 6;
    const BYTE_DOT_BIAS: Option<u8> = if KIND == BYTES { Some(128) } else { None };

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn avx2_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves these features, and VNNI too where its kind says so.
        unsafe { if KIND == BYTES { avx2_vnni(kernel) } else { avx2(kernel) } }
    }

    #[inline(always)]
    fn broadcast(self, bits: u32) -> Lanes {
        // SAFETY: `self` proves AVX2.
        [unsafe { _mm256_set1_ps(f32::from_bits(bits)) }; 2]
    }

    #[inline(always)]
    fn read_part(self, from: &[u32]) -> Lanes {
        let ([low, high], start) = (self.first(from.len()), from.as_ptr().cast::<f32>());
        // SAFETY: `self` proves AVX2, and the masks keep the loads inside `from`.
        unsafe { [_mm256_maskload_ps(start, low), _mm256_maskload_ps(start.wrapping_add(8), high)] }
    }

    #[inline(always)]
    fn write_part(self, to: &mut [u32], lanes: Lanes) {
        let ([low, high], start) = (self.first(to.len()), to.as_mut_ptr().cast::<f32>());
        // SAFETY: `self` proves AVX2, and the masks keep the stores inside `to`.
        unsafe {
            _mm256_maskstore_ps(start, low, lanes[0]);
            _mm256_maskstore_ps(start.wrapping_add(8), high, lanes[1]);
        }
    }

    #[inline(always)]
    fn read(self, from: &[u32; LANES]) -> Lanes {
        // SAFETY: `self` proves AVX2, and each load takes one half of `from`.
        unsafe { [_mm256_loadu_ps(from.as_ptr().cast()), _mm256_loadu_ps(from[8..].as_ptr().cast())] }
    }

    #[inline(always)]
    fn write(self, to: &mut [u32; LANES], lanes: Lanes) {
        // SAFETY: `self` proves AVX2, and each store fills one half of `to`.
        unsafe {
            _mm256_storeu_ps(to.as_mut_ptr().cast(), lanes[0]);
            _mm256_storeu_ps(to[8..].as_mut_ptr().cast(), lanes[1]);
        }
    }

    #[inline(always)]
    fn read_u16(self, from: &[u16; LANES]) -> Lanes {
        let [low, high]: [__m128i; 2] = bytemuck::cast(*from);
        // SAFETY: `self` proves AVX2.
        unsafe { [_mm256_castsi256_ps(_mm256_cvtepu16_epi32(low)), _mm256_castsi256_ps(_mm256_cvtepu16_epi32(high))] }
    }

    #[inline(always)]
    fn read_f16(self, from: &[u16; LANES]) -> Lanes {
        let [low, high]: [__m128i; 2] = bytemuck::cast(*from);
        // SAFETY: `self` proves F16C.
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn write_f16(self, to: &mut [u16; LANES], lanes: Lanes) {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        // SAFETY: `self` proves F16C.
        *to = bytemuck::cast(unsafe { [_mm256_cvtps_ph::<NEAREST>(lanes[0]), _mm256_cvtps_ph::<NEAREST>(lanes[1])] });
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    on_both_halves! { identity, identity:
        add(a, b) = _mm256_add_ps(a, b);
        sub(a, b) = _mm256_sub_ps(a, b);
        mul(a, b) = _mm256_mul_ps(a, b);
        div(a, b) = _mm256_div_ps(a, b);
        sqrt(a) = _mm256_sqrt_ps(a);
        mul_add(a, b, c) = if fuses(KIND) { _mm256_fmadd_ps(a, b, c) } else { _mm256_add_ps(_mm256_mul_ps(a, b), c) };
        max(a, b) = _mm256_max_ps(a, b);
        min(a, b) = _mm256_min_ps(a, b);
        select_less(a, b, then, otherwise) = _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        i32_to_f32(a) = _mm256_cvtepi32_ps(_mm256_castps_si256(a));
    }

    on_both_halves! { _mm256_castps_si256, _mm256_castsi256_ps:
        add_words(a, b) = _mm256_add_epi32(a, b);
        mul_words(a, b) = _mm256_mullo_epi32(a, b);
        and(a, b) = _mm256_and_si256(a, b);
        xor(a, b) = _mm256_xor_si256(a, b);
        shift_left(a; bits) = _mm256_sllv_epi32(a, _mm256_set1_epi32(bits.cast_signed()));
        shift_right(a; bits) = _mm256_srlv_epi32(a, _mm256_set1_epi32(bits.cast_signed()));
        dot_i16(a, b, sum) = _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
        high_bytes(a) = _mm256_srai_epi16::<8>(a);
    }

    fold_halves!(sum, _mm256_add_ps, _mm_add_ps);
    fold_halves!(greatest, _mm256_max_ps, _mm_max_ps);

    #[inline(always)]
    fn dot_bytes(self, a: u32, b: &[u32; LANES], sum: &mut Lanes) {
        assert!(KIND == BYTES);
        let (a, unsigned) = (self.broadcast(a), self.xor(self.read(b), self.broadcast(0x8080_8080)));
        for half in 0..2 {
            // SAFETY: of this kind, `self` proves AVX-VNNI.
            sum[half] = bytemuck::cast(unsafe {
                _mm256_dpbusd_avx_epi32(
                    bytemuck::cast(sum[half]),
                    bytemuck::cast(unsigned[half]),
                    bytemuck::cast(a[half]),
                )
            });
        }
    }

    #[inline(always)]
    fn interleave(self, a: Lanes, b: Lanes) -> [Lanes; 2] {
        let mut out = [a; 2];
        for half in 0..2 {
            // SAFETY: `self` proves AVX2.
            out[half] = unsafe {
                let (low, high) = (_mm256_unpacklo_ps(a[half], b[half]), _mm256_unpackhi_ps(a[half], b[half]));
                [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
            };
        }
        out
    }
}
