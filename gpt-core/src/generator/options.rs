//! What is settled when a generator is made.

use gpt_kernels::Isa;

use crate::{Config, Dtype, Error, Sampling};

/// How a [`Generator`](crate::Generator) runs. Of these, the text depends on `sampling`, `window`, `cache`, and on
/// `isa` unless `exact` is set.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How tokens are chosen. Each speaker starts with the seed plus its number.
    pub sampling: Sampling,
    /// How many texts it holds at once, up to 4,096.
    pub speakers: usize,
    /// The most tokens that the model sees, or 0 for its whole context. Fewer take less memory and less time.
    pub window: usize,
    /// The type of the cache of keys and values: f32, or f16 in half the memory.
    pub cache: Dtype,
    /// Gives the same text on every platform, a little more slowly.
    pub exact: bool,
    /// What becomes of characters that the model does not know.
    pub unknown: Unknown,
    /// The room for [`Rules`](crate::Rules): each takes its characters and two more.
    pub rules_len: usize,
    /// The threads that share each token's work, the caller's among them. More than one needs the `std` feature.
    pub threads: usize,
    /// The most tokens that run at once. Fewer take less memory and more time.
    pub prefill_batch: usize,
    /// The instruction set.
    pub isa: Isa,
}

/// What becomes of characters that a model does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unknown {
    /// The text is refused.
    #[default]
    Error,
    /// They are left out.
    Skip,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            speakers: 1,
            window: 0,
            cache: Dtype::F32,
            exact: false,
            unknown: Unknown::Error,
            rules_len: 2_048,
            threads: 1,
            prefill_batch: 256,
            isa: Isa::detect(),
        }
    }
}

impl Options {
    /// With the window and the batch as the model of `config` will have them.
    pub(super) fn settled(self, config: &Config) -> Result<Self, Error> {
        self.sampling.validate()?;
        let ensure = |holds: bool, rule| if holds { Ok(()) } else { Err(Error::Options(rule)) };
        ensure((1..=4_096).contains(&self.speakers), "there must be from 1 to 4,096 speakers")?;
        ensure(self.window <= config.context, "the window must be no longer than the model's context")?;
        ensure(matches!(self.cache, Dtype::F32 | Dtype::F16), "the cache must be f32 or f16")?;
        ensure(self.rules_len <= 1 << 26, "rules_len must be no more than 67,108,864")?;
        ensure(self.threads <= 1_024, "there must be no more than 1,024 threads")?;
        let window = if self.window == 0 { config.context } else { self.window };
        let prefill_batch = self.prefill_batch.clamp(1, window.max(self.speakers.min(config.context)));
        Ok(Self { window, prefill_batch, isa: if self.exact { self.isa.exact() } else { self.isa }, ..self })
    }
}
