//! Hugging Face folders: GPT-2, Llama and Qwen3 models as transformers saves them.

mod config;
#[cfg(feature = "save")]
mod export;
#[cfg(feature = "std")]
#[cfg_attr(not(feature = "hub"), path = "no_hub.rs")]
pub mod hub;
mod settings;
mod tensors;
mod tokenizer;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;

pub use config::config;
use serde::Deserialize;
use settings::parse;
pub use tokenizer::vocabulary;

use crate::file::archive::Entries;
use crate::file::error::damaged;
use crate::{Description, FileError, ItemFilter, ModelFile, Vocabulary};

/// The names of a folder's files.
pub mod names {
    pub const CONFIG: &str = "config.json";
    pub const GENERATION: &str = "generation_config.json";
    pub const TOKENIZER: &str = "tokenizer.json";
    pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
    pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
    pub const OLD_TOKENIZER: [&str; 4] = ["vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"];
    pub const WEIGHTS: &str = "model.safetensors";
    pub const INDEX: &str = "model.safetensors.index.json";
    /// This toolkit's own: the filter of a model of a list.
    pub const ITEMS: &str = "items.bloom";
    #[cfg(feature = "std")]
    pub const SETTINGS: [&str; 5] = [CONFIG, GENERATION, TOKENIZER_CONFIG, CHAT_TEMPLATE, ITEMS];
}

/// Gives the bytes of one of a folder's files by its name, if it has that file.
pub type Folder<'f, 'a> = &'f dyn Fn(&str) -> Option<&'a [u8]>;

impl<'a> ModelFile<'a> {
    /// As [`Self::parse`], for a Hugging Face folder. `folder` gives each of its files by name.
    pub fn from_folder(folder: Folder<'_, 'a>) -> Result<Self, FileError> {
        let ((family, config), mut tokenizer) = (config(folder)?, vocabulary(folder)?);
        // An embedding is often padded to a round size.
        if let Vocabulary::Bpe(bpe) = &mut tokenizer {
            bpe.tokens.resize(config.vocab.max(bpe.tokens.len()), String::new());
        }
        let mut entries = Entries::default();
        for shard in shards(folder)? {
            let bytes = folder(&shard).ok_or_else(|| FileError::Missing(shard.clone()))?;
            entries.add(bytes, tensors::without_prefix).map_err(|error| match error {
                FileError::NotSafetensors(reason) => FileError::NotSafetensors(alloc::format!("{shard}: {reason}")),
                other => other,
            })?;
        }
        family.tidy(&mut entries, &config)?;
        let items = folder(names::ITEMS).map(|filter| ItemFilter(filter.to_vec()));
        let description = Description { config, tokenizer, items, training: serde_json::Value::Null };
        Self::assemble(description, entries, |entries, tensor| family.take(entries, tensor, &config))
    }
}

/// The files that hold the weights.
pub fn shards(folder: Folder) -> Result<BTreeSet<String>, FileError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if folder(names::WEIGHTS).is_some() {
        return Ok([names::WEIGHTS.into()].into());
    }
    let index: Index = parse(folder, names::INDEX)?.ok_or_else(|| FileError::Missing(names::WEIGHTS.into()))?;
    let shards = BTreeSet::from_iter(index.weight_map.into_values());
    match shards.iter().find(|shard| shard.contains(['/', '\\', ':']) || !shard.ends_with(".safetensors")) {
        Some(shard) => Err(damaged(format_args!("{} names {shard:?}, which is no file of its folder", names::INDEX))),
        None => Ok(shards),
    }
}
