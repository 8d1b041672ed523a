//! The model file: safetensors, with the config, the tokenizer and a format version in its metadata.

pub mod archive;
pub mod error;
#[cfg(feature = "std")]
pub mod open;
pub mod source;
pub mod stored;
pub mod write;

use alloc::vec::Vec;

use archive::Entries;
pub use error::FileError;
use error::damaged;
use gpt_kernels::Quantized;
use serde::{Deserialize, Serialize};
use source::WeightSource;
use stored::{Stored, common_dtype};

use crate::{Config, Dtype, Image, ItemFilter, Kind, Layout, OwnedTokenizer, Tensor, Vocabulary};

/// The version that this release writes. It reads that one and all before it.
pub const FORMAT_VERSION: u32 = 2;

/// Several metadata keys would be written in random order, so one key holds everything as JSON.
const KEY: &str = "gpt";
const ITEMS: &str = "items";

const _: () = assert!(cfg!(target_endian = "little"), "safetensors are little-endian");

/// All that a model file holds beside its weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The model's shape.
    pub config: Config,
    /// Its tokens.
    pub tokenizer: Vocabulary,
    /// If it was trained on a list with one item a line, the items of that list. The file holds them as a tensor.
    #[serde(skip)]
    pub items: Option<ItemFilter<Vec<u8>>>,
    /// How it was trained, for people to read. Nothing depends on it.
    #[serde(default)]
    pub training: serde_json::Value,
}

#[derive(Serialize)]
struct Versioned<T> {
    format_version: u32,
    #[serde(flatten)]
    rest: T,
}

#[derive(Deserialize)]
struct Version {
    format_version: u32,
}

/// A model file, or a Hugging Face folder, whose description and tensors agree.
pub struct ModelFile<'a> {
    description: Description,
    tokenizer: OwnedTokenizer,
    /// In the order of [`Layout::flat`].
    tensors: Vec<(Tensor, Stored<'a>)>,
}

impl<'a> ModelFile<'a> {
    /// Checks all but the weights' values. It allocates nothing in proportion to the sizes that the file claims.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FileError> {
        let mut entries = Entries::default();
        let header = entries.add(bytes, |name| name)?;
        let json = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY)).ok_or(FileError::Foreign)?;
        let Version { format_version } = serde_json::from_str(json).map_err(damaged)?;
        if format_version > FORMAT_VERSION {
            return Err(FileError::Newer(format_version));
        }
        let mut description: Description = serde_json::from_str(json).map_err(damaged)?;
        description.items = entries.take_any(ITEMS).map(|filter| ItemFilter(filter.bytes.to_vec()));
        Self::assemble(description, entries, Stored::take)
    }

    /// `take` finds each tensor among the entries.
    pub(crate) fn assemble(
        description: Description,
        mut entries: Entries<'a>,
        take: impl Fn(&mut Entries<'a>, Tensor) -> Result<Stored<'a>, FileError>,
    ) -> Result<Self, FileError> {
        description.config.validate().map_err(damaged)?;
        let layout = Layout::flat(description.config);
        let tensors = layout.tensors().map(|tensor| take(&mut entries, tensor).map(|stored| (tensor, stored)));
        let tensors = tensors.collect::<Result<_, _>>()?;
        entries.finish()?;
        let (size, vocab) = (description.tokenizer.size(), description.config.vocab);
        if size != vocab {
            return Err(damaged(format_args!("its tokenizer ({size}) is not as long as its vocabulary ({vocab})")));
        }
        Ok(Self { tokenizer: description.tokenizer.tokenizer()?, description, tensors })
    }

    /// What it says of the model.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The type of its matrices, or f32 if they differ.
    pub fn dtype(&self) -> Dtype {
        let matrices = self.tensors.iter().filter(|(tensor, _)| tensor.kind == Kind::Matrix);
        common_dtype(matrices.map(|(_, stored)| stored.dtype()))
    }

    /// Its weights as f32, in the order of [`Layout::flat`].
    pub fn weights(&self) -> Result<Vec<f32>, FileError> {
        let mut weights = source::zeros(Layout::flat(self.description.config).buffer_len())?;
        self.tensors.iter().try_for_each(|(tensor, stored)| stored.read(*tensor, 0, &mut weights[tensor.range()]))?;
        Ok(weights)
    }

    /// Packs it for running.
    pub fn image(&self) -> Result<Image, FileError> {
        self.image_as(self.dtype())
    }

    /// Packs it for running, with its matrices as `dtype`.
    pub fn image_as(&self, dtype: Dtype) -> Result<Image, FileError> {
        Image::pack(self.description.config, self.tokenizer.get(), dtype, &mut &*self)
    }

    /// As [`Self::image`], on so many threads, which end before it returns.
    #[cfg(feature = "std")]
    pub fn image_on(&self, threads: usize) -> Result<Image, FileError> {
        Image::fill(self.description.config, self.tokenizer.get(), self.dtype(), |jobs| {
            let queue = std::sync::Mutex::new(jobs.into_iter());
            let work = || core::iter::from_fn(|| queue.lock().ok()?.next()).try_for_each(|job| job.pack(&mut &*self));
            std::thread::scope(|scope| {
                let helpers = Vec::from_iter(
                    (1..threads).map_while(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok()),
                );
                helpers
                    .into_iter()
                    .fold(work(), |done, helper| done.and(helper.join().expect("packing does not panic")))
            })
        })
    }

    fn stored(&self, tensor: Tensor) -> &Stored<'a> {
        &self.tensors[self.tensors.partition_point(|(own, _)| own.range().start < tensor.range().start)].1
    }
}

impl WeightSource for &ModelFile<'_> {
    fn read(&mut self, tensor: Tensor, first_row: usize, values: &mut [f32]) -> Result<(), FileError> {
        self.stored(tensor).read(tensor, first_row, values)
    }

    /// A matrix that is int8 already is not rounded again.
    fn quantized(&mut self, tensor: Tensor) -> Result<Quantized<'_>, FileError> {
        self.stored(tensor).quantized(tensor)?.map_or_else(|| source::quantize(self, tensor), Ok)
    }
}

impl Image {
    /// Packs the bytes of a model file.
    pub fn from_safetensors(bytes: &[u8]) -> Result<Self, FileError> {
        ModelFile::parse(bytes)?.image()
    }
}
