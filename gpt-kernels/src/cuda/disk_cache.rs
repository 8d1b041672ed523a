//! Files in the user's cache directory. Without them a process only starts more slowly, so errors are ignored.

use core::fmt::Debug;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::path::PathBuf;
use std::vec::Vec;
use std::{format, fs, process};

use xxhash_rust::xxh3::xxh3_128;

pub struct CacheEntry {
    pub path: PathBuf,
}

impl CacheEntry {
    /// `key` holds all that the contents depend on. Returns `None` if the user has no cache directory.
    pub fn new(key: impl Debug, extension: &str) -> Option<Self> {
        let hash = xxh3_128(format!("{key:?}").as_bytes());
        Some(Self { path: dirs::cache_dir()?.join("gpt-kernels").join(format!("{hash:032x}.{extension}")) })
    }

    /// The driver would crash on a damaged cubin, so each file ends with its hash.
    pub fn read(&self) -> Option<Vec<u8>> {
        let file = fs::read(&self.path).ok()?;
        let (contents, hash) = file.split_last_chunk()?;
        (xxh3_128(contents).to_le_bytes() == *hash).then(|| contents.to_vec())
    }

    /// Replaces the file atomically, since other threads and processes may read or write it meanwhile.
    pub fn write(&self, contents: &[u8]) {
        static WRITE_COUNT: AtomicUsize = AtomicUsize::new(0);
        let suffix = format!("{}-{}.tmp", process::id(), WRITE_COUNT.fetch_add(1, Relaxed));
        let temporary_path = self.path.with_extension(suffix);
        let written = (self.path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&temporary_path, [contents, &xxh3_128(contents).to_le_bytes()].concat()))
            .and_then(|()| fs::rename(&temporary_path, &self.path));
        if written.is_err() {
            fs::remove_file(&temporary_path).ok();
        }
    }
}
