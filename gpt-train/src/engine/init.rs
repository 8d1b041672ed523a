//! The weights that training starts from.

use gpt_core::{Config, Kind, Layout, Part, Random};
use rayon::prelude::*;

use crate::recipe::{Recipe, Stream};

const DEVIATION: f32 = 0.02;

/// Normal matrices, gains of one and no biases, in the order of [`Layout::flat`].
pub fn initial_weights(config: Config, recipe: &Recipe) -> Vec<f32> {
    let layout = Layout::flat(config);
    let mut weights = vec![0.0; layout.buffer_len()];
    for (index, tensor) in layout.tensors().enumerate() {
        let values = &mut weights[tensor.range()];
        match tensor.kind {
            Kind::Gain => values.fill(1.0),
            Kind::Bias => {}
            Kind::Matrix | Kind::Table => {
                // Scaled so that the residual stream's variance does not grow with the depth.
                let scaled = recipe.scaled_init && matches!(tensor.part, Part::AttentionOut | Part::MlpOut);
                let deviation = if scaled { DEVIATION / (2.0 * config.layers as f32).sqrt() } else { DEVIATION };
                fill_normal(values, tensor.columns, deviation, &recipe.random(Stream::Weights).branch(index as u64));
            }
        }
    }
    weights
}

fn fill_normal(matrix: &mut [f32], columns: usize, deviation: f32, random: &Random) {
    matrix.par_chunks_mut(columns).enumerate().for_each(|(row, values)| {
        let mut random = random.branch(row as u64);
        values.fill_with(|| deviation * random.normal());
    });
}
