//! Why a request or a write to the cache failed.

use alloc::string::{String, ToString};
use core::fmt;
use core::time::Duration;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use ureq::http::StatusCode;

use crate::FileError;

#[derive(Debug)]
pub enum HubError {
    /// An environment variable is invalid, for this reason.
    Environment(String),
    Cache {
        path: PathBuf,
        source: io::Error,
    },
    Network {
        host: String,
        source: ureq::Error,
    },
    Status {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    /// The hub answers alike for a private repository and for none.
    RepositoryNotFound(StatusCode),
    GatedRepository,
    RevisionNotFound(String),
    /// This revision has neither a config nor a tokenizer, or a mirror does not have the repository or the revision.
    NoModelFiles(String),
    /// A response breaks the hub's protocol, for this reason.
    InvalidResponse(String),
    SizeMismatch {
        expected: u64,
        actual: u64,
    },
    HashMismatch {
        expected: String,
        actual: String,
    },
}

impl HubError {
    /// Returns the conversion for an I/O error on `path`.
    pub fn from_cache_path(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Cache { path: path.into(), source }
    }

    /// Returns whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            // rustls reports a rejected certificate as `InvalidData`.
            Self::Network { source: ureq::Error::Io(error), .. } => error.kind() != ErrorKind::InvalidData,
            Self::Network { source, .. } => {
                matches!(source, ureq::Error::Timeout(_) | ureq::Error::ConnectionFailed | ureq::Error::HostNotFound)
            }
            Self::Status { status, .. } => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            Self::SizeMismatch { .. } | Self::HashMismatch { .. } => true,
            _ => false,
        }
    }

    pub fn is_read_only(&self) -> bool {
        let Self::Cache { source, .. } = self else { return false };
        matches!(source.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
    }
}

impl fmt::Display for HubError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Environment(reason) => f.write_str(reason),
            Self::Cache { path, source } => write!(f, "cannot write {}: {source}", path.display()),
            Self::Network { host, source } => write!(f, "the request to {host} failed: {source}"),
            Self::Status { status, retry_after: None } => write!(f, "the hub returned HTTP {status}"),
            Self::Status { status, retry_after: Some(delay) } => {
                write!(f, "the hub returned HTTP {status}: retry in {} s", delay.as_secs())
            }
            Self::RepositoryNotFound(status) => {
                write!(f, "the hub has no such model, or it needs a valid HF_TOKEN (HTTP {status})")
            }
            Self::GatedRepository => f.write_str("the model is gated: request access on its page, and set HF_TOKEN"),
            Self::RevisionNotFound(revision) => write!(f, "the repository has no revision {revision}"),
            Self::NoModelFiles(revision) => {
                write!(f, "the hub has no config or tokenizer for it at revision {revision}")
            }
            Self::InvalidResponse(reason) => write!(f, "invalid response from the hub: {reason}"),
            Self::SizeMismatch { expected, actual } => write!(f, "received {actual} bytes, expected {expected}"),
            Self::HashMismatch { expected, actual } => {
                write!(f, "received data with hash {actual}, expected {expected}")
            }
        }
    }
}

impl From<HubError> for FileError {
    fn from(error: HubError) -> Self {
        Self::Download(error.to_string())
    }
}
