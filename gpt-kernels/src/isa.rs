//! Which instruction set the kernels use, chosen at run time.

use core::fmt;

use crate::Format;
use crate::simd::*;

/// An instruction set that this CPU has. Only detection makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    pub(crate) level: Level,
    pub(crate) byte_dot: Option<ByteDot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    /// A module that uses simd128 cannot run without it, and is half the size with no second level.
    #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx2Exact(Avx2<{ kind::EXACT }>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Exact(Avx512<{ kind::EXACT }>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<{ kind::BF16 }>),
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    Neon(Quarters<Neon>),
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    NeonExact(Quarters<Neon<{ kind::EXACT }>>),
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    Simd128(Quarters<Simd128>),
}

/// A level that also has a dot product of bytes. Only the int8 kernels are compiled for these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ByteDot {
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<{ kind::BYTES }>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<{ kind::BYTES }>),
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    Neon(Quarters<Neon<{ kind::BYTES }>>),
}

impl Isa {
    #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
    const LOWEST: Self = Self { level: Level::Portable(Portable), byte_dot: None };
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    const LOWEST: Self = Self { level: Level::Simd128(Quarters(Simd128)), byte_dot: None };

    /// Every level that this CPU has, the lowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [
            (Some(Self::LOWEST.level), None),
            #[cfg(target_arch = "x86_64")]
            (Avx2::detect().map(Level::Avx2), Avx2::detect().map(ByteDot::Avx2)),
            #[cfg(target_arch = "x86_64")]
            (Avx512::detect().map(Level::Avx512), Avx512::detect().map(ByteDot::Avx512)),
            #[cfg(target_arch = "x86_64")]
            (Avx512::detect().map(Level::Avx512Bf16), Avx512::detect().map(ByteDot::Avx512)),
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            (Neon::detect().map(Level::Neon), Neon::detect().map(ByteDot::Neon)),
        ];
        levels.into_iter().flat_map(|(level, byte_dot)| {
            let plain = level.map(|level| Self { level, byte_dot: None });
            plain.into_iter().chain(plain.filter(|_| byte_dot.is_some()).map(|plain| Self { byte_dot, ..plain }))
        })
    }

    /// The highest level that this CPU has.
    pub fn detect() -> Self {
        Self::available().last().unwrap_or(Self::LOWEST)
    }

    /// The highest level that this CPU has, up to `ceiling`: `portable`; `avx2` or `neon`, with no dot product of
    /// bytes; or `avx512`.
    pub fn at_most(ceiling: &str) -> Result<Self, UnknownIsa> {
        let levels = match ceiling {
            "portable" => 1,
            "avx2" | "neon" => 2,
            "avx512" => usize::MAX,
            _ => return Err(UnknownIsa),
        };
        Ok(Self::available().take(levels).last().unwrap_or(Self::LOWEST))
    }

    /// This level with no fused multiply-add. A forward pass in f32, f16, bf16 or int8 then gives the same bits on
    /// every level and platform.
    pub fn exact(self) -> Self {
        let level = match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => Avx2::detect().map(Level::Avx2Exact),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) | Level::Avx512Bf16(_) => Avx512::detect().map(Level::Avx512Exact),
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            Level::Neon(_) => Neon::detect().map(Level::NeonExact),
            unfused => Some(unfused),
        };
        level.map_or(Self::LOWEST, |level| Self { level, ..self })
    }

    /// The format in which this level trains fastest.
    pub fn training_format(self) -> Format {
        match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => Format::I16Dot,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(_) => Format::Bf16Dot,
            _ => Format::F32,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self.level {
            #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
            Level::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) | Level::Avx2Exact(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) | Level::Avx512Exact(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(_) => "avx512-bf16",
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            Level::Neon(_) | Level::NeonExact(_) => "neon",
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Level::Simd128(_) => "simd128",
        })?;
        let byte_dot = if cfg!(target_arch = "x86_64") { "-vnni" } else { "-sdot" };
        f.write_str(if self.byte_dot.is_some() { byte_dot } else { "" })
    }
}

/// [`Isa::at_most`] was given a name that it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownIsa;

impl fmt::Display for UnknownIsa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the levels are portable, avx2, avx512 and neon")
    }
}

impl core::error::Error for UnknownIsa {}

/// Evaluates `$body` with `$simd` as the level's token, compiled for that level.
///
/// Whatever the body calls must be `#[inline(always)]` to get the level's instructions, and so closures have no
/// place in a kernel: one that is not inlined stays correct, and gets many times slower.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::isa::with_simd!(@match $isa.level, $simd, $body, Level {
            #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))] Portable,
            #[cfg(target_arch = "x86_64")] Avx2,
            #[cfg(target_arch = "x86_64")] Avx2Exact,
            #[cfg(target_arch = "x86_64")] Avx512,
            #[cfg(target_arch = "x86_64")] Avx512Exact,
            #[cfg(target_arch = "x86_64")] Avx512Bf16,
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))] Neon,
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))] NeonExact,
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))] Simd128,
        })
    };
    (@match $level:expr, $simd:ident, $body:expr, $levels:ident { $($(#[$condition:meta])? $variant:ident,)* }) => {
        match $level {$(
            $(#[$condition])?
            $crate::isa::$levels::$variant($simd) => $crate::simd::Simd::enter($simd, #[inline(always)] || $body),
        )*}
    };
}

/// As `with_simd`, with the level's dot product of bytes if it has one.
macro_rules! with_byte_dot {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.byte_dot {
            None => $crate::isa::with_simd!($isa, |$simd| $body),
            Some(level) => $crate::isa::with_simd!(@match level, $simd, $body, ByteDot {
                #[cfg(target_arch = "x86_64")] Avx2,
                #[cfg(target_arch = "x86_64")] Avx512,
                #[cfg(all(target_arch = "aarch64", target_feature = "neon"))] Neon,
            }),
        }
    };
}

pub(crate) use {with_byte_dot, with_simd};
