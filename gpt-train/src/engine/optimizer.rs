//! Which rule updates which weights.

use std::cmp::Reverse;
use std::ops::Range;

use gpt_core::{Kind, Layout, Part, Tensor};
use gpt_kernels::{AdamW, Buffer, Floats, Format, Muon, Training, Update};

use super::crew::{Crew, pieces};
use crate::recipe::{Method, Recipe};

/// Beside Muon, AdamW takes these shares of the recipe's rate and weight decay.
const ADAMW_RATE_SHARE: f64 = 1.0 / 4.0;
const ADAMW_DECAY_SHARE: f64 = 1.0 / 3.0;

#[derive(Clone, Copy)]
enum Rule {
    AdamW(AdamW),
    Muon(Muon),
}

/// Weights that are updated together.
struct Group {
    weights: Range<usize>,
    moments: Range<usize>,
    rule: Rule,
    rate: f32,
    decay: f32,
}

pub struct Optimizer<B: Training> {
    groups: Vec<Group>,
    clip: f32,
    /// Each group's, one after the other.
    pub moments: B::Owned<f32>,
    clock: B::Owned<f32>,
}

impl<B: Training> Optimizer<B> {
    pub fn new(backend: &mut B, layout: &Layout, recipe: &Recipe, format: Format) -> Self {
        let (mut groups, mut end) = (Vec::new(), 0);
        for tensor in layout.tensors() {
            let (rule, rate, decay) = settings(tensor, recipe, format);
            for weights in parts(tensor, rule, layout) {
                let start = end;
                end += weights.len() * if matches!(rule, Rule::AdamW(_)) { 2 } else { 1 };
                groups.push(Group { weights, moments: start..end, rule, rate: rate as f32, decay: decay as f32 });
            }
        }
        let clip = if recipe.clip > 0.0 { recipe.clip as f32 } else { f32::INFINITY };
        Self { groups, clip, moments: backend.zeros(end), clock: backend.zeros(2) }
    }

    /// `count` numbers the steps from 1. `squares` adds up to the gradient's squared norm.
    pub fn step(
        &mut self,
        crew: &mut Crew<B>,
        weights: &mut Floats<B>,
        gradient: &Floats<B>,
        squares: &Floats<B>,
        count: usize,
        rate_factor: f64,
    ) {
        crew.lead().upload(&mut self.clock, &[count as f32, rate_factor as f32]);
        let weights = pieces(weights, self.groups.iter().map(|group| group.weights.clone()));
        let moments = pieces(&mut *self.moments, self.groups.iter().map(|group| group.moments.clone()));
        let mut jobs: Vec<_> = self.groups.iter().zip(weights).zip(moments).collect();
        // The largest go first, so that the replicas end together.
        jobs.sort_by_key(|((group, _), _)| Reverse(group.weights.len()));
        crew.share_out(jobs, |backend, ((group, weights), moments)| {
            let (gradient, rate, decay) = (gradient.part(group.weights.clone()), group.rate, group.decay);
            let update = Update { gradient, squares, clip: self.clip, clock: &*self.clock, rate, decay };
            match group.rule {
                Rule::AdamW(adamw) => backend.adamw(weights, moments, update, adamw),
                Rule::Muon(muon) => backend.muon(weights, moments, update, muon),
            }
        });
    }
}

/// A tensor's rule, rate and weight decay.
fn settings(tensor: Tensor, recipe: &Recipe, format: Format) -> (Rule, f64, f64) {
    let adamw = Rule::AdamW(AdamW { betas: [recipe.beta1 as f32, recipe.beta2 as f32] });
    let decay = if tensor.is_two_dimensional() || recipe.decay_vectors { recipe.weight_decay } else { 0.0 };
    match recipe.optimizer {
        Method::Adamw => (adamw, recipe.lr, decay),
        Method::Muon if tensor.kind == Kind::Matrix && tensor.part.is_in_block() => {
            (Rule::Muon(Muon { beta: recipe.momentum as f32, inputs: tensor.columns, format }), recipe.lr, decay)
        }
        Method::Muon => (adamw, recipe.lr * ADAMW_RATE_SHARE, decay * ADAMW_DECAY_SHARE),
    }
}

/// Muon takes queries, keys and values each on their own.
fn parts(tensor: Tensor, rule: Rule, layout: &Layout) -> Vec<Range<usize>> {
    let Range { start, end } = tensor.range();
    if tensor.part != Part::Qkv || matches!(rule, Rule::AdamW(_)) {
        return vec![tensor.range()];
    }
    let kv_len = layout.config().attention_heads().kv_width() * tensor.columns;
    vec![start..end - 2 * kv_len, end - 2 * kv_len..end - kv_len, end - kv_len..end]
}
