//! Rotary positions.

use super::view::{View, ViewMut};
use crate::Isa;
use crate::isa::with_simd;
use crate::simd::{Vectors, for_vectors};

/// Turns every head in each row of `heads` by the row of `angles` that `positions` names.
/// A `direction` of -1 turns them back, which is also the backward pass.
pub fn rotate(isa: Isa, mut heads: ViewMut, angles: View, positions: impl Iterator<Item = usize>, direction: f32) {
    let half = angles.columns / 2;
    with_simd!(isa, |simd| {
        for (row, position) in positions.enumerate() {
            let (cos, sin) = angles.row(position).split_at(half);
            for head in heads.row(row).chunks_mut(2 * half) {
                let (low, high) = head.split_at_mut(half);
                for_vectors!(half, |low, high, cos, sin| {
                    let (x, y, cos, sin) =
                        (simd.load(low), simd.load(high), simd.load(cos), simd.load(sin) * direction);
                    (x * cos - y * sin).store(low);
                    y.mul_add(cos, x * sin).store(high);
                });
            }
        }
    });
}
