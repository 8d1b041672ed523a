//! What the console and the report both say of a run.

use std::fmt;

use crate::corpus::Baselines;
use crate::events::Evaluation;

/// A validation loss, in three units.
pub struct Score {
    pub name: &'static str,
    pub nats: f64,
}

impl Score {
    pub fn table(Baselines { uniform, unigram, bigram }: Baselines, model: f64) -> [Self; 4] {
        [("uniform", uniform), ("unigram", unigram), ("bigram", bigram), ("model", model)]
            .map(|(name, nats)| Self { name, nats })
    }

    pub fn bits(&self) -> f64 {
        self.nats / std::f64::consts::LN_2
    }

    pub fn perplexity(&self) -> f64 {
        self.nats.exp()
    }
}

/// A mean loss over so many tokens, spread over their bytes.
pub fn bits_per_byte(nats: f64, tokens: usize, bytes: usize) -> f64 {
    nats / std::f64::consts::LN_2 * tokens as f64 / bytes.max(1) as f64
}

/// How the validation loss was moving at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Improving,
    Settled,
    Overfitting,
    Unstable,
}

impl Verdict {
    /// Changes of a loss that are smaller than this are noise.
    const NOISE: f64 = 0.005;

    pub fn of(evaluations: &[Evaluation]) -> Self {
        let Some((last, earlier)) = evaluations.split_last() else { return Self::Improving };
        let lowest = |evaluations: &'_ [Evaluation]| {
            evaluations.iter().map(|it| (it.val_loss, it.train_loss)).reduce(|a, b| if b < a { b } else { a })
        };
        // The end of the schedule flattens every curve, so the end is compared with the first three quarters.
        let before_the_end = &earlier[..earlier.partition_point(|it| 4 * it.step <= 3 * last.step)];
        match (lowest(earlier), lowest(before_the_end)) {
            (Some((val, train)), _) if last.val_loss > val + Self::NOISE => {
                if last.train_loss < train {
                    Self::Overfitting
                } else {
                    Self::Unstable
                }
            }
            (_, Some((val, _))) if last.val_loss > val - Self::NOISE => Self::Settled,
            _ => Self::Improving,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Improving => "The run was still improving.",
            Self::Settled => "The run had settled: it was neither still improving nor overfitting.",
            Self::Overfitting => {
                "The run was overfitting, so an earlier model was saved. More text or more --dropout would help."
            }
            Self::Unstable => "The run was getting worse, so an earlier model was saved. A lower --lr would help.",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shape_of_curve_gets_its_verdict() {
        let verdict = |losses: [(f64, f64); 3]| {
            let evaluation = |(step, (train_loss, val_loss))| Evaluation {
                step,
                train_loss,
                val_loss,
                bits_per_byte: 0.0,
                seconds: 0.0,
                samples: Vec::new(),
            };
            Verdict::of(&losses.into_iter().enumerate().map(evaluation).collect::<Vec<_>>())
        };
        assert_eq!(verdict([(4.0, 4.0), (2.0, 2.1), (1.5, 1.8)]), Verdict::Improving);
        assert_eq!(verdict([(4.0, 4.0), (2.0, 2.1), (1.9, 2.099)]), Verdict::Settled);
        assert_eq!(verdict([(4.0, 4.0), (2.0, 2.1), (1.0, 2.4)]), Verdict::Overfitting);
        assert_eq!(verdict([(4.0, 4.0), (2.0, 2.1), (3.0, 3.0)]), Verdict::Unstable);
    }
}
