//! The hash that an ETag holds: SHA-256 for a large file, and Git's object id for any other.

use alloc::format;
use alloc::string::String;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::model_id::is_lowercase_hex;

#[derive(Clone, Copy)]
pub enum HashAlgorithm {
    Sha256,
    GitBlobSha1,
}

impl HashAlgorithm {
    /// Returns `None` for an opaque ETag, which a mirror may send.
    pub fn from_etag(etag: &str) -> Option<Self> {
        match etag.len() {
            64 if is_lowercase_hex(etag) => Some(Self::Sha256),
            40 if is_lowercase_hex(etag) => Some(Self::GitBlobSha1),
            _ => None,
        }
    }

    /// Returns the hash of all of `file`, in lowercase hexadecimal.
    pub fn hash_file(self, mut file: &File) -> io::Result<String> {
        let mut context = match self {
            Self::Sha256 => Context::new(&SHA256),
            Self::GitBlobSha1 => {
                let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
                context
            }
        };
        file.rewind()?;
        let mut reader = BufReader::with_capacity(1 << 20, file);
        while !reader.fill_buf()?.is_empty() {
            context.update(reader.buffer());
            reader.consume(reader.buffer().len());
        }
        Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}
