//! The full state of a run, from which it goes on as if it had never stopped.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytemuck::{cast_slice, pod_collect_to_vec};
use gpt_core::{Config, Layout, Vocabulary, safetensors_header};
use gpt_kernels::cuda;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::Spool;
use crate::engine::{State, Trainer};
use crate::events::Evaluation;
use crate::flags::TokenizerChoice;
use crate::machine::Device;
use crate::plan::{MOST_SCORED_TOKENS, Plan};
use crate::ranks::Ranks;
use crate::recipe::Recipe;
use crate::snapshot::StateSource;

const FORMAT_VERSION: u64 = 2;
const KEY: &str = "gpt-train";
const LONGEST_HEADER: usize = 100_000_000;

/// What a run has done so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub evaluations: Vec<Evaluation>,
    pub best: Option<Best>,
    /// The hash of what the run last wrote to `--out`, by which it knows that file as its own.
    pub written: Option<u64>,
    pub seconds: f64,
    /// The `--time` that last sized it.
    pub time: Option<Duration>,
}

/// The model with the lowest validation loss so far.
#[derive(Clone, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub val_loss: f64,
    #[serde(skip)]
    pub file: Option<Spool>,
}

/// The order of the data and the dropout masks follow from the seed and the step, so no generator is saved.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub config: Config,
    pub recipe: Recipe,
    pub eval_every: usize,
    /// The corpus's fingerprint and its tokens.
    pub corpus: (u64, usize),
    pub step: usize,
    pub progress: Progress,
    // Version 1 has none of the rest: its runs were of characters, from the start.
    #[serde(default = "most_scored")]
    pub most_scored: usize,
    pub vocabulary: Option<Vocabulary>,
    #[serde(default)]
    pub tokenizer: TokenizerChoice,
    pub init: Option<PathBuf>,
    /// The `--device` on which it resumes. A state without this key counts as the CPU's.
    #[serde(default = "get_default_device", serialize_with = "serialize_device", deserialize_with = "parse_device")]
    pub device: cuda::Device,
}

fn get_default_device() -> cuda::Device {
    cuda::Device::Cpu
}

fn serialize_device<S: Serializer>(device: &cuda::Device, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(device)
}

fn parse_device<'de, D: Deserializer<'de>>(deserializer: D) -> Result<cuda::Device, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}

fn most_scored() -> usize {
    MOST_SCORED_TOKENS
}

/// A checkpoint, whose numbers are still in its file.
pub struct Saved {
    pub checkpoint: Checkpoint,
    /// The weights and the moments. Of several ranks, only the lead has them.
    numbers: Option<[Spool; 2]>,
}

impl Checkpoint {
    /// `model.safetensors` has `model.state`, so that the two still pair up under numbered names.
    pub fn path_for(model: &Path) -> PathBuf {
        let is_usual = model.extension().is_some_and(|extension| extension == "safetensors");
        if is_usual { model.with_extension("state") } else { model.with_added_extension("state") }
    }

    pub fn write(&self, source: &mut impl StateSource, to: &mut dyn Write) -> Result<()> {
        const BUFFERS: [(&str, State); 2] = [("weights", State::Weights), ("moments", State::Moments)];
        let (best, mut checksum) = (self.progress.best.as_ref().and_then(|best| best.file.as_ref()), 0);
        for (_, state) in BUFFERS {
            let mut hasher = Xxh3::with_seed(checksum);
            source.visit_chunks(state, |chunk| hasher.write_all(cast_slice(chunk)))?;
            checksum = hasher.digest();
        }
        checksum = best.map_or(Ok(Xxh3::with_seed(checksum).digest()), |best| best.hash(checksum))?;

        let mut json = serde_json::to_value(self)?;
        (json["format_version"], json["checksum"]) = (FORMAT_VERSION.into(), checksum.into());
        let tensors = BUFFERS.map(|(name, state)| (name.into(), Dtype::F32, vec![source.get_len(state)]));
        let tensors = tensors.into_iter().chain([("best".into(), Dtype::U8, vec![best.map_or(0, |best| best.len)])]);
        to.write_all(&safetensors_header((KEY, json.to_string()), tensors)?)?;
        for (_, state) in BUFFERS {
            source.visit_chunks(state, |chunk| to.write_all(cast_slice(chunk)))?;
        }
        source.check_device()?;
        Ok(best.map_or(Ok(()), |best| best.each_chunk(|chunk| to.write_all(chunk)))?)
    }
}

impl Saved {
    /// Nothing, if there is no such file.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Self::parse(&Spool::whole(file?)?).map(Some),
        }
    }

    /// Tells every rank what the lead has loaded.
    pub fn share(saved: Option<Self>, ranks: Ranks) -> Result<Option<Self>> {
        let (checkpoint, numbers) = saved.map(|saved| (saved.checkpoint, saved.numbers)).unzip();
        Ok(ranks.of_rank(0, checkpoint)?.map(|checkpoint| Self { checkpoint, numbers: numbers.flatten() }))
    }

    /// The trainer as it was, and the progress.
    pub fn restore<B: Device>(self, plan: &Plan) -> Result<(Trainer<B>, Progress)> {
        let (ranks, len) = (plan.machine.ranks, Layout::flat(plan.config).buffer_len());
        let (weights, moments) = self.numbers.map(<(Spool, Spool)>::from).unzip();
        let mut start = Vec::with_capacity(len);
        relay(weights.as_ref(), len, ranks, |_, chunk| start.extend_from_slice(chunk))?;
        let mut trainer = plan.trainer(&start)?;
        drop(start);
        let len = trainer.len_of(State::Moments);
        ensure!(
            moments.as_ref().is_none_or(|moments| moments.len == size_of::<f32>() * len),
            "its moments do not fit the model"
        );
        relay(moments.as_ref(), len, ranks, |first, chunk| trainer.restore(self.checkpoint.step, first, chunk))?;
        Ok((trainer, self.checkpoint.progress))
    }

    fn parse(file: &Spool) -> Result<Self> {
        let (header, data) = header(file).context("it is cut short, or not a state file")?;
        let json =
            header.metadata().as_ref().and_then(|metadata| metadata.get(KEY)).context("it is not a state file")?;
        let json: Value = serde_json::from_str(json).context("it is damaged")?;
        let version = json["format_version"].as_u64().context("it is damaged")?;
        ensure!(
            version <= FORMAT_VERSION,
            "it has format version {version}, and this release reads up to {FORMAT_VERSION}"
        );

        let tensor = |name| {
            let (start, end) =
                header.info(name).with_context(|| format!("it is damaged: it has no {name}"))?.data_offsets;
            anyhow::Ok(data.part(start, end - start))
        };
        let (weights, moments, best) = (tensor("weights")?, tensor("moments")?, tensor("best")?);
        let checksum = [&weights, &moments, &best].into_iter().try_fold(0, |seed, tensor| tensor.hash(seed))?;
        ensure!(json["checksum"] == checksum, "it is damaged: its checksum is wrong");
        let mut checkpoint = Checkpoint::deserialize(&json).context("it is damaged")?;
        let Checkpoint { config, recipe, eval_every, .. } = checkpoint;
        config.validate()?;
        let fits = weights.len == size_of::<f32>() * Layout::flat(config).buffer_len();
        let has_window = (1..=config.context).contains(&recipe.context(&config));
        ensure!(fits && has_window && recipe.batch > 0 && eval_every > 0, "it is damaged: its parts do not agree");
        if let Some(kept) = &mut checkpoint.progress.best {
            kept.file = Some(best);
        }
        Ok(Self { checkpoint, numbers: Some([weights, moments]) })
    }
}

/// Gives `take`, on every rank, each chunk of the `len` numbers in the lead's `spool`, with the place of its first.
fn relay(spool: Option<&Spool>, len: usize, ranks: Ranks, mut take: impl FnMut(usize, &[f32])) -> Result<()> {
    const CHUNK: usize = 1 << 18;
    for first in (0..len).step_by(CHUNK) {
        let [start, len] = [first, CHUNK.min(len - first)].map(|count| count * size_of::<f32>());
        let mut bytes = spool.map_or_else(|| Ok(vec![0; len]), |spool| spool.part(start, len).read())?;
        ranks.spread(&mut bytes);
        take(first, &pod_collect_to_vec(&bytes));
    }
    Ok(())
}

/// The header of a safetensors file, and what follows it.
fn header(file: &Spool) -> Option<(Metadata, Spool)> {
    let len = u64::from_le_bytes(file.part(0, 8).read().ok()?.try_into().ok()?);
    let len = usize::try_from(len).ok().filter(|&len| len <= LONGEST_HEADER)?;
    let header: Metadata = serde_json::from_slice(&file.part(8, len).read().ok()?).ok()?;
    let data = file.part(8 + len, file.len.checked_sub(8 + len)?);
    (header.data_len() == data.len).then_some((header, data))
}
