//! Parses `owner/name@revision`. Each part becomes a path in the cache, so none may leave its directory.

use alloc::format;

use crate::FileError;

/// A repository, and a branch, tag, ref or commit in it.
pub struct ModelId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub revision: &'a str,
}

impl<'a> ModelId<'a> {
    pub fn parse(text: &'a str) -> Result<Self, FileError> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = repository.split_once('/').unwrap_or_default();
        if !is_identifier(owner) || !is_identifier(name) {
            return Err(FileError::Download("the hub's models are named hf:owner/name".into()));
        }
        if !revision.split('/').all(is_ref_component) {
            return Err(FileError::Download(format!("the revision {revision:?} is not a branch, tag, ref or commit")));
        }
        Ok(Self { owner, name, revision })
    }
}

/// Returns whether `text` is a file name that is safe on every system.
pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|character: char| character.is_ascii_alphanumeric())
        && text.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
}

pub fn is_commit_hash(text: &str) -> bool {
    text.len() == 40 && is_lowercase_hex(text)
}

pub fn is_lowercase_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Git forbids each of these in a ref.
fn is_ref_component(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('.')
        && !text.contains(|character: char| character.is_control() || " ~^:?*[\\".contains(character))
}
