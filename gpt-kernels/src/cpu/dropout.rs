//! Dropout masks, drawn from a counter: any element's fate follows from its key, site, row and column.

use super::view::{View, ViewMut};
use crate::isa::with_simd;
use crate::simd::{F32, Simd, Vectors, for_vectors};
use crate::{Cpu, Dropout, Isa};

const GOLDEN_RATIO: u32 = 0x9e37_79b9;

/// A bijection on words in which every bit affects every other. It is a macro so that vectors and scalars share it.
/// The constants are those of MurmurHash3's finalizer.
macro_rules! mix {
    ($word:expr) => {{
        let x = $word;
        let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
        let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
        x ^ (x >> 16)
    }};
}

/// Whether dropout keeps an element. Every backend draws this mask.
///
/// For [`add`](crate::Backend::add) and [`copy`](crate::Backend::copy), `row` is 0 and `column` counts the elements of
/// the key's sequence. For attention, `row` is `head * length + query` and `column` is the key's position.
pub fn dropout_keeps(rate: f32, key: u32, site: u32, row: usize, column: usize) -> bool {
    let mask = Mask::new(rate, key, site, row);
    let draw = mix!((column as u32).wrapping_mul(GOLDEN_RATIO) ^ mask.seed);
    draw.cast_signed() as f32 >= mask.threshold
}

/// Draws, read as i32, that are below the threshold drop their element. The others multiply it by the gain.
#[inline(always)]
pub fn threshold_and_gain(rate: f32) -> (f32, f32) {
    ((rate - 0.5) * 4_294_967_296.0, 1.0 / (1.0 - rate))
}

/// The mask of one row.
#[derive(Clone, Copy)]
pub struct Mask {
    seed: u32,
    threshold: f32,
    pub gain: f32,
}

impl Mask {
    #[inline(always)]
    fn new(rate: f32, key: u32, site: u32, row: usize) -> Self {
        let seed = mix!(mix!(key ^ site.wrapping_mul(GOLDEN_RATIO)) ^ row as u32);
        let (threshold, gain) = threshold_and_gain(rate);
        Self { seed, threshold, gain }
    }

    /// What to multiply the 16 elements from `column` on by.
    #[inline(always)]
    pub fn at<S: Simd>(self, simd: S, column: usize) -> F32<S> {
        self.choose(simd, column, 0.0, self.gain)
    }

    #[inline(always)]
    pub fn choose<S: Simd>(self, simd: S, column: usize, if_dropped: f32, if_kept: f32) -> F32<S> {
        let counters = simd.lane_numbers().wrapping_mul(GOLDEN_RATIO) + (column as u32).wrapping_mul(GOLDEN_RATIO);
        mix!(counters ^ self.seed).signed_to_floats().if_below(self.threshold, if_dropped, if_kept)
    }
}

/// A [`Dropout`] that borrows no backend.
#[derive(Clone, Copy)]
pub struct Masks<'a> {
    rate: f32,
    site: u32,
    keys: &'a [u32],
}

impl<'a> Masks<'a> {
    pub fn of(dropout: Option<Dropout<'a, Cpu>>) -> Option<Self> {
        assert!(cfg!(feature = "training") || dropout.is_none(), "dropout needs the training feature");
        dropout.map(|Dropout { rate, site, keys }| Self { rate, site, keys })
    }

    pub fn sequences(self) -> usize {
        self.keys.len()
    }

    #[inline(always)]
    pub fn row(self, sequence: usize, row: usize) -> Mask {
        Mask::new(self.rate, self.keys[sequence], self.site, row)
    }
}

/// `out = x`, or `out += x` if `ADD`, with dropout on `x`. Each row is a sequence's elements from `first_column` on.
pub fn apply<const ADD: bool>(isa: Isa, mut out: ViewMut, x: View, masks: Option<Masks>, first_column: usize) {
    with_simd!(isa, |simd| {
        for sequence in 0..x.rows {
            let (out, x) = (out.row(sequence), x.row(sequence));
            // A build that never trains can drop the code of the masks.
            let mask = masks.filter(|_| cfg!(feature = "training")).map(|masks| masks.row(sequence, 0));
            for_vectors!(x.len(), |out, x, first_column| {
                let mut value = simd.load(x);
                if let Some(mask) = mask {
                    value = value * mask.at(simd, first_column);
                }
                if ADD {
                    value += simd.load(out);
                }
                value.store(out);
            });
        }
    });
}
