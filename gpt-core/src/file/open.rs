//! Finds a model by its name: a file, a Hugging Face folder, or `hf:owner/name`.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::{FileError, ModelFile};
use crate::hf::{self, names};
use crate::{Image, Vocabulary};

type Bytes = Box<dyn AsRef<[u8]> + Send + Sync>;
/// Gives the path of one of a folder's files, if it has that file.
pub type Find<'a> = &'a dyn Fn(&str) -> Result<Option<PathBuf>, FileError>;

/// The bytes of a model's files.
pub struct ModelFiles {
    /// By their names in a folder. A model file has the empty name.
    files: BTreeMap<String, (PathBuf, Bytes)>,
}

impl ModelFiles {
    /// Opens a model file, a Hugging Face folder or, with the `hub` feature, `hf:owner/name`. That is downloaded,
    /// unless it is in Hugging Face's cache.
    pub fn open(name: impl AsRef<Path>) -> Result<Self, FileError> {
        Self::open_with(name.as_ref(), true)
    }

    /// The model in them.
    pub fn parse(&self) -> Result<ModelFile<'_>, FileError> {
        self.get("").map_or_else(|| ModelFile::from_folder(&|name| self.get(name)), ModelFile::parse)
    }

    /// Where they are.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.values().map(|(path, _)| path.clone()).collect()
    }

    fn open_with(name: &Path, with_weights: bool) -> Result<Self, FileError> {
        if let Some(repository) = name.to_str().and_then(|name| name.strip_prefix("hf:")) {
            return hf::hub::fetch(repository, &|find| Self::gather(find, with_weights));
        }
        if name.is_dir() {
            return Self::gather(&|file| Ok(Some(name.join(file)).filter(|path| path.is_file())), with_weights);
        }
        let key =
            if !with_weights && name.extension().is_some_and(|kind| kind == "json") { names::TOKENIZER } else { "" };
        Ok(Self { files: [(key.into(), (name.into(), map(name)?))].into() })
    }

    /// The small files come first, so that a model that cannot run is refused before its weights are downloaded.
    fn gather(find: Find, with_weights: bool) -> Result<Self, FileError> {
        let mut folder = Self { files: BTreeMap::new() };
        names::SETTINGS.iter().try_for_each(|name| folder.add(name, find).map(drop))?;
        if !folder.add(names::TOKENIZER, find)? {
            names::OLD_TOKENIZER.iter().try_for_each(|name| folder.add(name, find).map(drop))?;
        }
        if with_weights {
            hf::config(&|name| folder.get(name))?;
        }
        if !folder.files.contains_key(names::TOKENIZER) && !folder.files.contains_key(names::OLD_TOKENIZER[1]) {
            return Err(FileError::Missing(names::TOKENIZER.into()));
        }
        if !with_weights {
            return Ok(folder);
        }
        if !folder.add(names::WEIGHTS, find)? {
            folder.add(names::INDEX, find)?;
        }
        for shard in hf::shards(&|name| folder.get(name))? {
            if !folder.add(&shard, find)? {
                return Err(FileError::Missing(shard));
            }
        }
        Ok(folder)
    }

    /// Returns whether there is such a file.
    fn add(&mut self, name: &str, find: Find) -> Result<bool, FileError> {
        let Some(path) = find(name)? else { return Ok(false) };
        let bytes = map(&path)?;
        self.files.insert(name.into(), (path, bytes));
        Ok(true)
    }

    fn get(&self, name: &str) -> Option<&[u8]> {
        self.files.get(name).map(|(_, bytes)| (**bytes).as_ref())
    }
}

/// Mapping spares a copy of the weights, and lets a damaged header be refused before the rest is read.
#[allow(unsafe_code)]
fn map(path: &Path) -> Result<Bytes, FileError> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_file() {
        // SAFETY: it is sound while nobody changes the file in place. This toolkit and the hub's clients rename a new
        // file over an old one, and a map lasts only while a model is loaded.
        return Ok(Box::new(unsafe { Mmap::map(&file) }?));
    }
    let mut piped = Vec::new();
    file.read_to_end(&mut piped)?;
    Ok(Box::new(piped))
}

impl Image {
    /// Packs the model that [`ModelFiles::open`] finds.
    pub fn load(name: impl AsRef<Path>) -> Result<Self, FileError> {
        ModelFiles::open(name)?.parse()?.image()
    }
}

impl Vocabulary {
    /// That of the model that [`ModelFiles::open`] finds, whose weights are not downloaded, or of a `tokenizer.json`.
    /// The paths are those of the files that it came from.
    pub fn load(name: impl AsRef<Path>) -> Result<(Self, Vec<PathBuf>), FileError> {
        let files = ModelFiles::open_with(name.as_ref(), false)?;
        let vocabulary = match files.get("") {
            Some(file) => ModelFile::parse(file)?.description.tokenizer,
            None => hf::vocabulary(&|name| files.get(name))?,
        };
        Ok((vocabulary, files.paths()))
    }
}
