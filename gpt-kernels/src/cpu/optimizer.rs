//! The updates of AdamW and Muon.

use super::pack::Factor;
use super::tile::Base;
use super::view::{View, ViewMut};
use super::{Cpu, ELEMENT_COST, elementwise};
use crate::isa::with_simd;
use crate::simd::{Vectors, for_vectors};
use crate::{AdamW, Format, Isa, Memory, Muon, Update};

/// An [`Update`]'s numbers, read from its buffers.
#[derive(Clone, Copy)]
struct Step {
    count: f32,
    rate: f32,
    /// What weight decay leaves of a weight.
    kept: f32,
    /// What clipping leaves of the gradient.
    clipped: f32,
}

impl Step {
    fn of(update: &Update<Cpu>) -> Self {
        let (norm, rate) = (libm::sqrtf(update.squares.iter().sum()), update.rate * update.clock[1]);
        let clipped = (update.clip / (norm + 1e-6)).min(1.0);
        Self { count: update.clock[0], rate, kept: 1.0 - rate * update.decay, clipped }
    }
}

pub fn adamw(cpu: &mut Cpu, weights: &mut [f32], moments: &mut [f32], update: Update<Cpu>, AdamW { betas }: AdamW) {
    let (isa, step, share) = (cpu.isa, Step::of(&update), cpu.share(weights.len(), ELEMENT_COST));
    let [unbias_mean, unbias_square] =
        betas.map(|beta| (1.0 / (1.0 - libm::pow(beta.into(), step.count.into()))) as f32);
    let (means, squares) = moments.split_at_mut(weights.len());
    let moments = means.chunks_mut(share).zip(squares.chunks_mut(share));
    let parts = weights.chunks_mut(share).zip(update.gradient.chunks(share)).zip(moments);
    cpu.team.each(parts, |((weights, gradient), (means, squares))| {
        with_simd!(isa, |simd| {
            for_vectors!(weights.len(), |weights, gradient, means, squares| {
                let gradient = simd.load(gradient) * step.clipped;
                let mean = simd.load(means).mul_add(betas[0], gradient * (1.0 - betas[0]));
                let square = simd.load(squares).mul_add(betas[1], gradient * gradient * (1.0 - betas[1]));
                let change = mean * (-step.rate * unbias_mean) / ((square * unbias_square).sqrt() + 1e-8);
                simd.load(weights).mul_add(step.kept, change).store(weights);
                mean.store(means);
                square.store(squares);
            });
        });
    });
}

pub fn muon(cpu: &mut Cpu, weights: &mut [f32], momentum: &mut [f32], update: Update<Cpu>, muon: Muon) {
    let (isa, step, inputs, outputs) = (cpu.isa, Step::of(&update), muon.inputs, weights.len() / muon.inputs);
    let mut memory = cpu.iterates.take().unwrap_or_else(|| Memory::owned(0));
    let scratch = memory.reserve(2 * weights.len() + 2 * inputs.min(outputs).pow(2));
    let (direction, scratch) = scratch.split_at_mut(weights.len());

    let share_of_gradient = (1.0 - muon.beta) * step.clipped;
    blend(isa, momentum, muon.beta, update.gradient, share_of_gradient);
    direction.copy_from_slice(momentum);
    blend(isa, direction, muon.beta, update.gradient, share_of_gradient);
    let direction = orthogonalize(cpu, direction, scratch, inputs, muon.format);

    blend(isa, weights, step.kept, direction, -step.rate * muon.tallness(direction.len()));
    cpu.iterates = Some(memory);
}

/// The iterations of [`Muon::COEFFICIENTS`]. A tall matrix is multiplied from the right, so that `G` is always the smaller square.
fn orthogonalize<'a>(
    cpu: &mut Cpu,
    mut x: &'a mut [f32],
    scratch: &'a mut [f32],
    columns: usize,
    format: Format,
) -> &'a [f32] {
    let ([a, b, c], isa, rows) = (Muon::COEFFICIENTS, cpu.isa, x.len() / columns);
    let (side, wide) = (rows.min(columns), rows <= columns);
    let (mut next, squares) = scratch.split_at_mut(x.len());
    let (gram, factor) = squares.split_at_mut(side * side);

    let norm = libm::sqrtf(elementwise::sum_squares(isa, x)) + 1e-7;
    elementwise::divide_rows(isa, ViewMut::new(x, x.len()), &[norm]);
    for _ in 0..Muon::ITERATIONS {
        let matrix = View::new(x, columns);
        let lines = if wide { Factor::Rows(matrix) } else { Factor::Columns(matrix) };
        cpu.pack_and_multiply(ViewMut::new(gram, side), lines, lines, format, Base::Zero);

        // `gram` and `factor` are symmetric, so each is read in whichever direction is cheaper to pack.
        let square = View::new(gram, side);
        let out = ViewMut::new(factor, side);
        cpu.pack_and_multiply(out, Factor::Rows(square), Factor::Columns(square), format, Base::Zero);
        blend(isa, factor, c, gram, b);

        let (left, right) = if wide { (View::new(factor, side), matrix) } else { (matrix, View::new(factor, side)) };
        let out = ViewMut::new(next, columns);
        cpu.pack_and_multiply(out, Factor::Rows(left), Factor::Columns(right), format, Base::Zero);
        blend(isa, next, 1.0, x, a);
        core::mem::swap(&mut x, &mut next);
    }
    x
}

/// `x = x · own + y · other`.
fn blend(isa: Isa, x: &mut [f32], own: f32, y: &[f32], other: f32) {
    with_simd!(isa, |simd| {
        for_vectors!(x.len(), |x, y| simd.load(x).mul_add(own, simd.load(y) * other).store(x));
    });
}
