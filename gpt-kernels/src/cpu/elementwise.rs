//! Small sums and scalings.

use super::view::{View, ViewMut};
use crate::Isa;
use crate::isa::with_simd;
use crate::simd::{LANES, Simd, Vectors, for_vectors};

/// Divides each row of `out` by its own number.
pub fn divide_rows(isa: Isa, mut out: ViewMut, divisors: &[f32]) {
    with_simd!(isa, |simd| {
        for (row, divisor) in divisors[..out.height()].iter().enumerate() {
            let (out, factor) = (out.row(row), divisor.recip());
            for_vectors!(out.len(), |out| (simd.load(out) * factor).store(out));
        }
    });
}

/// Adds to `sums` each row of `x`, times the same row of `factors` if there are any.
pub fn add_rows(isa: Isa, sums: &mut [f32], x: View, factors: Option<View>) {
    with_simd!(isa, |simd| {
        for row in 0..x.rows {
            let (x, factors) = (x.row(row), factors.map(|factors| factors.row(row)));
            for_vectors!(sums.len(), |sums, x, factors| match factors {
                Some(factors) => simd.load(x).mul_add(simd.load(factors), simd.load(sums)).store(sums),
                None => (simd.load(x) + simd.load(sums)).store(sums),
            });
        }
    });
}

/// Asks for all of `views` at once, since the processor does not foresee short rows that lie far apart.
pub fn prefetch(isa: Isa, views: [View; 3]) {
    with_simd!(isa, |simd| {
        for view in views {
            for row in 0..view.rows {
                for line in view.row(row).chunks(LANES) {
                    simd.prefetch(line.as_ptr());
                }
            }
        }
    });
}

pub fn sum_squares(isa: Isa, x: &[f32]) -> f32 {
    // Short runs, added up in f64, keep the error small however long `x` is.
    with_simd!(isa, |simd| {
        let mut sum = 0.0;
        for run in x.chunks(4096) {
            sum += f64::from(simd.dot(run, run));
        }
        sum as f32
    })
}
