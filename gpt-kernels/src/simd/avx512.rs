//! AVX-512, with or without its dot product of bf16 or of bytes: a vector is one register.

#![allow(unsafe_code)]

use core::arch::x86_64::*;
use core::convert::identity;
use core::mem::transmute;

use super::kind::{BF16, BYTES, PLAIN, fuses};
use super::{Avx2, LANES, Simd, dot_bf16_by_halves};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512<const KIND: u8 = PLAIN>(Avx2);

cpufeatures::new!(cpu_features, "avx512f", "avx512bw", "avx512dq", "avx512vl");
cpufeatures::new!(bf16_feature, "avx512bf16");
cpufeatures::new!(vnni_feature, "avx512vnni");

impl<const KIND: u8> Avx512<KIND> {
    pub fn detect() -> Option<Self> {
        let has_extras = (KIND != BF16 || bf16_feature::get()) && (KIND != BYTES || vnni_feature::get());
        Avx2::detect().filter(|_| cpu_features::get() && has_extras).map(Self)
    }

    #[inline(always)]
    fn halves(self, a: __m512) -> [__m256; 2] {
        // SAFETY: `self` proves AVX-512 F and DQ.
        unsafe { [_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)] }
    }
}

/// A mask of the first `count` lanes.
#[inline(always)]
fn first(count: usize) -> __mmask16 {
    ((1_u32 << count.min(LANES)) - 1) as __mmask16
}

/// Defines methods on registers. `$view` gives a register the type that `$body` needs.
macro_rules! on_registers {
    ($view:ident, $back:ident: $($method:ident($($input:ident),* $(; $bits:ident)?) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method(self, $($input: __m512),* $(, $bits: u32)?) -> __m512 {
            // SAFETY: `self` proves AVX-512 F and BW, and these intrinsics touch only registers.
            unsafe {
                $(let $input = $view($input);)*
                $back($body)
            }
        }
    )*};
}

impl<const KIND: u8> Simd for Avx512<KIND> {
    type Lanes = __m512;

    const ACCUMULATORS: usize = 24;
    const BYTE_DOT_BIAS: Option<u8> = if KIND == BYTES { Some(128) } else { None };

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn avx512_bf16<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn avx512_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves these features, and the extra one of its kind.
        unsafe {
            match KIND {
                BF16 => avx512_bf16(kernel),
                BYTES => avx512_vnni(kernel),
                _ => avx512(kernel),
            }
        }
    }

    #[inline(always)]
    fn broadcast(self, bits: u32) -> __m512 {
        // SAFETY: `self` proves AVX-512 F.
        unsafe { _mm512_set1_ps(f32::from_bits(bits)) }
    }

    #[inline(always)]
    fn read_part(self, from: &[u32]) -> __m512 {
        // SAFETY: `self` proves AVX-512 F, and the mask keeps the load inside `from`.
        unsafe { _mm512_maskz_loadu_ps(first(from.len()), from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn write_part(self, to: &mut [u32], lanes: __m512) {
        // SAFETY: `self` proves AVX-512 F, and the mask keeps the store inside `to`.
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr().cast(), first(to.len()), lanes) }
    }

    #[inline(always)]
    fn read(self, from: &[u32; LANES]) -> __m512 {
        // SAFETY: `self` proves AVX-512 F, and `from` is 64 bytes.
        unsafe { _mm512_loadu_ps(from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn write(self, to: &mut [u32; LANES], lanes: __m512) {
        // SAFETY: `self` proves AVX-512 F, and `to` is 64 bytes.
        unsafe { _mm512_storeu_ps(to.as_mut_ptr().cast(), lanes) }
    }

    #[inline(always)]
    fn read_u16(self, from: &[u16; LANES]) -> __m512 {
        // SAFETY: `self` proves AVX-512 F.
        unsafe { _mm512_castsi512_ps(_mm512_cvtepu16_epi32(bytemuck::cast(*from))) }
    }

    #[inline(always)]
    fn read_f16(self, from: &[u16; LANES]) -> __m512 {
        // SAFETY: `self` proves AVX-512 F.
        unsafe { _mm512_cvtph_ps(bytemuck::cast(*from)) }
    }

    #[inline(always)]
    fn write_f16(self, to: &mut [u16; LANES], lanes: __m512) {
        // SAFETY: `self` proves AVX-512 F.
        *to = bytemuck::cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(lanes) });
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        self.0.prefetch(address);
    }

    on_registers! { identity, identity:
        add(a, b) = _mm512_add_ps(a, b);
        sub(a, b) = _mm512_sub_ps(a, b);
        mul(a, b) = _mm512_mul_ps(a, b);
        div(a, b) = _mm512_div_ps(a, b);
        sqrt(a) = _mm512_sqrt_ps(a);
        mul_add(a, b, c) = if fuses(KIND) { _mm512_fmadd_ps(a, b, c) } else { _mm512_add_ps(_mm512_mul_ps(a, b), c) };
        max(a, b) = _mm512_max_ps(a, b);
        min(a, b) = _mm512_min_ps(a, b);
        select_less(a, b, then, otherwise) = _mm512_mask_blend_ps(_mm512_cmplt_ps_mask(a, b), otherwise, then);
        i32_to_f32(a) = _mm512_cvtepi32_ps(_mm512_castps_si512(a));
    }

    on_registers! { _mm512_castps_si512, _mm512_castsi512_ps:
        add_words(a, b) = _mm512_add_epi32(a, b);
        mul_words(a, b) = _mm512_mullo_epi32(a, b);
        and(a, b) = _mm512_and_si512(a, b);
        xor(a, b) = _mm512_xor_si512(a, b);
        shift_left(a; bits) = _mm512_sllv_epi32(a, _mm512_set1_epi32(bits.cast_signed()));
        shift_right(a; bits) = _mm512_srlv_epi32(a, _mm512_set1_epi32(bits.cast_signed()));
        dot_i16(a, b, sum) = _mm512_add_epi32(sum, _mm512_madd_epi16(a, b));
        high_bytes(a) = _mm512_srai_epi16::<8>(a);
    }

    #[inline(always)]
    fn sum(self, a: __m512) -> f32 {
        self.0.sum(self.halves(a))
    }

    #[inline(always)]
    fn greatest(self, a: __m512) -> f32 {
        self.0.greatest(self.halves(a))
    }

    #[inline(always)]
    fn dot_bytes(self, a: u32, b: &[u32; LANES], sum: &mut __m512) {
        assert!(KIND == BYTES);
        let (a, unsigned) = (self.broadcast(a), self.xor(self.read(b), self.broadcast(0x8080_8080)));
        // SAFETY: of this kind, `self` proves AVX-512 VNNI.
        *sum = bytemuck::cast(unsafe {
            _mm512_dpbusd_epi32(bytemuck::cast(*sum), bytemuck::cast(unsigned), bytemuck::cast(a))
        });
    }

    #[inline(always)]
    fn interleave(self, a: __m512, b: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves AVX-512 F.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
    }

    #[inline(always)]
    fn dot_bf16(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        if KIND != BF16 {
            return dot_bf16_by_halves(self, a, b, sum);
        }
        // SAFETY: of this kind, `self` proves AVX-512 BF16. Both register types are 64 plain bytes.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }
}
