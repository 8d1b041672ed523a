//! The definitions, in f64, with no regard for speed.

use gpt_kernels::{Activation, Heads, NormKind};

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn plus(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b.iter().cycle()).map(|(a, b)| a + b).collect()
}

pub fn transpose(matrix: &[f64], columns: usize) -> Vec<f64> {
    (0..columns).flat_map(|column| matrix.iter().skip(column).step_by(columns).copied()).collect()
}

/// `a · bᵀ`, where both have rows of `depth`.
pub fn multiply(a: &[f64], b: &[f64], depth: usize) -> Vec<f64> {
    a.chunks(depth).flat_map(|a| b.chunks(depth).map(move |b| dot(a, b))).collect()
}

pub fn norm(x: &[f64], kind: NormKind, epsilon: f64, gain: &[f64], bias: &[f64]) -> Vec<f64> {
    let row = |x: &[f64]| -> Vec<f64> {
        let mean = if kind == NormKind::Layer { x.iter().sum::<f64>() / x.len() as f64 } else { 0.0 };
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64;
        (0..x.len()).map(|i| (x[i] - mean) / (variance + epsilon).sqrt() * gain[i] + bias[i]).collect()
    };
    x.chunks(gain.len()).flat_map(row).collect()
}

/// The normal distribution function, by its Taylor series.
fn normal_below(x: f64) -> f64 {
    let terms = (1..400).scan(x, |term, n| {
        *term *= x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    0.5 + (x + terms.take_while(|term| term.abs() > 1e-20).sum::<f64>()) * (-x * x / 2.0).exp()
        / std::f64::consts::TAU.sqrt()
}

pub fn activate(x: &[f64], hidden: usize, activation: Activation) -> Vec<f64> {
    let element = |row: &[f64], i: usize| match (activation, row[i]) {
        (Activation::Gelu, x) => x * normal_below(x),
        (Activation::GeluTanh, x) => {
            x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        (Activation::Relu, x) => x.max(0.0),
        (Activation::Swiglu, x) => x / (1.0 + (-x).exp()) * row[hidden + i],
    };
    x.chunks(activation.inputs(hidden)).flat_map(|row| (0..hidden).map(move |i| element(row, i))).collect()
}

pub fn rotate(qkv: &[f64], angles: &[f64], heads: Heads, start: usize, length: usize) -> Vec<f64> {
    let (mut turned, half) = (qkv.to_vec(), heads.size / 2);
    for (row, qkv) in turned.chunks_mut(heads.qkv_width()).enumerate() {
        let angles = &angles[(start + row % length) * heads.size..];
        for head in qkv.chunks_mut(heads.size).take(heads.query + heads.kv) {
            for i in 0..half {
                let (x, y, cos, sin) = (head[i], head[half + i], angles[i], angles[half + i]);
                (head[i], head[half + i]) = (x * cos - y * sin, y * cos + x * sin);
            }
        }
    }
    turned
}

fn log_sum_exp(x: &[f64]) -> f64 {
    let greatest = x.iter().copied().fold(f64::MIN, f64::max);
    greatest + x.iter().map(|x| (x - greatest).exp()).sum::<f64>().ln()
}

/// `mask(sequence, head, query, key)` is what dropout multiplies a weight by.
pub fn attend(qkv: &[f64], heads: Heads, length: usize, mask: impl Fn(usize, usize, usize, usize) -> f64) -> Vec<f64> {
    let mut out = Vec::new();
    for (sequence, qkv) in qkv.chunks(length * heads.qkv_width()).enumerate() {
        let vector =
            |position: usize, head: usize| &qkv[position * heads.qkv_width() + head * heads.size..][..heads.size];
        for (query, head) in (0..length).flat_map(|query| (0..heads.query).map(move |head| (query, head))) {
            let key_head = heads.query + head / heads.group();
            let score = |key| dot(vector(query, head), vector(key, key_head)) / (heads.size as f64).sqrt();
            let scores: Vec<f64> = (0..=query).map(score).collect();
            let (total, mut mixed) = (log_sum_exp(&scores), vec![0.0; heads.size]);
            for (key, score) in scores.iter().enumerate() {
                let weight = (score - total).exp() * mask(sequence, head, query, key);
                mixed.iter_mut().zip(vector(key, key_head + heads.kv)).for_each(|(sum, value)| *sum += weight * value);
            }
            out.extend(mixed);
        }
    }
    out
}

pub fn cross_entropy(logits: &[f64], targets: &[u32]) -> Vec<f64> {
    logits
        .chunks(logits.len() / targets.len())
        .zip(targets)
        .map(|(row, &id)| log_sum_exp(row) - row[id as usize])
        .collect()
}

/// Five Newton-Schulz steps on a matrix divided by its Frobenius norm.
pub fn orthogonalize(matrix: &[f64], columns: usize) -> Vec<f64> {
    let (rows, norm) = (matrix.len() / columns, dot(matrix, matrix).sqrt() + 1e-7);
    let mut x: Vec<f64> = matrix.iter().map(|x| x / norm).collect();
    for _ in 0..5 {
        let gram = multiply(&x, &x, columns);
        let once = multiply(&gram, &transpose(&x, columns), rows);
        let twice = multiply(&gram, &transpose(&once, columns), rows);
        x = (0..x.len()).map(|i| 3.4445 * x[i] - 4.7750 * once[i] + 2.0315 * twice[i]).collect();
    }
    x
}
