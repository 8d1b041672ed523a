//! Why a model's files could not be read or written.

use alloc::string::{String, ToString};
use core::fmt;

use super::FORMAT_VERSION;
use crate::{Choice, Dtype, Error};

/// Why a model could not be read or written.
#[derive(Debug)]
#[non_exhaustive]
pub enum FileError {
    /// The system refused.
    #[cfg(feature = "std")]
    Io(std::io::Error),
    /// It could not be downloaded, for this reason.
    Download(String),
    /// It is cut short, or another kind of file.
    NotSafetensors(String),
    /// It is safetensors, but not from this toolkit.
    Foreign,
    /// A later release wrote it, in this format version.
    Newer(u32),
    /// Its parts do not agree, for this reason.
    Damaged(String),
    /// A Hugging Face folder lacks this file.
    Missing(String),
    /// It has this setting, which is not implemented.
    Unsupported(String),
    /// transformers has no such model, for this reason.
    Inexpressible(String),
    /// The system does not grant so many bytes.
    OutOfMemory(usize),
    /// A weight cannot be stored.
    OutOfRange {
        /// The name of its tensor.
        tensor: String,
        /// The type that cannot hold it.
        dtype: Dtype,
    },
}

pub fn damaged(reason: impl fmt::Display) -> FileError {
    FileError::Damaged(reason.to_string())
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            #[cfg(feature = "std")]
            Self::Io(error) => error.fmt(f),
            Self::Download(reason) => f.write_str(reason),
            Self::NotSafetensors(reason) => write!(f, "it is cut short, or not a safetensors file ({reason})"),
            Self::Foreign => f.write_str(
                "it is a safetensors file, but not one of this toolkit's models; for a Hugging Face model, name its folder",
            ),
            Self::Newer(version) => {
                write!(f, "it has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
            }
            Self::Damaged(reason) => write!(f, "it is damaged: {reason}"),
            Self::Missing(name) => write!(f, "it has no {name}"),
            Self::Unsupported(setting) => write!(f, "{setting} is not implemented"),
            Self::Inexpressible(reason) => write!(f, "transformers cannot express this model: {reason}"),
            Self::OutOfMemory(bytes) => Error::OutOfMemory(*bytes).fmt(f),
            Self::OutOfRange { tensor, dtype } => write!(f, "{tensor} holds a number that {} cannot", dtype.name()),
        }
    }
}

impl core::error::Error for FileError {}

impl From<Error> for FileError {
    fn from(error: Error) -> Self {
        if let Error::OutOfMemory(bytes) = error { Self::OutOfMemory(bytes) } else { damaged(error) }
    }
}

#[cfg(feature = "std")]
impl From<std::io::Error> for FileError {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error)
    }
}
