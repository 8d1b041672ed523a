//! Reads a JSON object of settings so that none is overlooked: each is taken, or known to do nothing, or refused.

use alloc::format;
use alloc::string::{String, ToString};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Folder;
use crate::FileError;
use crate::file::archive::LONGEST_JSON;
use crate::file::error::damaged;

/// A file of text, without the byte order mark that an editor may have added.
pub fn text<'a>(folder: Folder<'_, 'a>, name: &str) -> Result<Option<&'a str>, FileError> {
    let Some(bytes) = folder(name) else { return Ok(None) };
    if bytes.len() > LONGEST_JSON {
        return Err(FileError::Unsupported(format!("a {name} of more than 32 MiB")));
    }
    let text = str::from_utf8(bytes).map_err(|_| damaged(format_args!("{name} is not UTF-8")))?;
    Ok(Some(text.trim_start_matches('\u{feff}')))
}

pub fn parse<T: DeserializeOwned>(folder: Folder, name: &str) -> Result<Option<T>, FileError> {
    let parsed = text(folder, name)?.map(serde_json::from_str).transpose();
    parsed.map_err(|error| damaged(format_args!("{name}: {error}")))
}

/// The settings that have not been taken yet. One that is null counts as absent.
pub struct Settings {
    /// The file, and the keys that lead to the object.
    place: String,
    left: Map<String, Value>,
}

impl Settings {
    /// A file that is absent has none.
    pub fn read(folder: Folder, name: &str) -> Result<Self, FileError> {
        Ok(Self::new(format!("{name}: "), parse(folder, name)?.unwrap_or_default()))
    }

    fn new(place: String, mut left: Map<String, Value>) -> Self {
        left.retain(|_, value| !value.is_null());
        Self { place, left }
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, FileError> {
        let taken = self.left.remove(key).map(serde_json::from_value).transpose();
        taken.map_err(|error| damaged(format_args!("{}{key}: {error}", self.place)))
    }

    pub fn need<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, FileError> {
        self.take(key)?.ok_or_else(|| damaged(format_args!("{}{key} is missing", self.place)))
    }

    /// The object under `key`, which is empty if there is none.
    pub fn inner(&mut self, key: &str) -> Result<Self, FileError> {
        let object = self.take(key)?;
        Ok(self.child(key, object.unwrap_or_default()))
    }

    /// An object that was taken from under `key`.
    pub fn child(&self, key: &str, object: Map<String, Value>) -> Self {
        Self::new(format!("{}{key}.", self.place), object)
    }

    /// Refuses any value of `key` but this one.
    pub fn only(&mut self, key: &str, implemented: impl Into<Value>) -> Result<(), FileError> {
        let implemented = implemented.into();
        let is_same =
            |value: &Value| *value == implemented || value.is_number() && value.as_f64() == implemented.as_f64();
        self.left.remove(key).filter(|value| !is_same(value)).map_or(Ok(()), |value| Err(self.unsupported(key, value)))
    }

    /// Refuses any that are left, but for the `inert` ones. Those are names parted by spaces, with `*` at either end
    /// for any text.
    pub fn finish(self, inert: &str) -> Result<(), FileError> {
        let is_inert = |key: &str| {
            inert.split_whitespace().any(|name| match (name.strip_prefix('*'), name.strip_suffix('*')) {
                (Some(end), _) => key.ends_with(end),
                (_, Some(start)) => key.starts_with(start),
                _ => key == name,
            })
        };
        let refused = self.left.iter().find(|(key, _)| !is_inert(key));
        refused.map_or(Ok(()), |(key, value)| Err(self.unsupported(key, value.clone())))
    }

    pub fn unsupported(&self, key: &str, value: impl Into<Value>) -> FileError {
        let value = value.into().to_string();
        let (shown, rest) = value.split_at(value.floor_char_boundary(100));
        let more = if rest.is_empty() { "" } else { "…" };
        FileError::Unsupported(format!("{}{} = {shown}{more}", self.place, key.escape_debug()))
    }
}
