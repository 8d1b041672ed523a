//! Downloads from the Hugging Face Hub, into the cache that Python's `huggingface_hub` uses.

mod cache;
mod checksum;
mod client;
mod download;
mod environment;
mod error;
mod model_id;
mod retry;

use alloc::format;
use core::cell::Cell;
use std::path::PathBuf;

use cache::{Cache, CacheEntry};
use client::Client;
use error::HubError;
use model_id::{ModelId, is_commit_hash};
use retry::{MAX_ATTEMPTS, run_with_retries};

use crate::file::open::Find;
use crate::{FileError, ModelFiles};

/// Requests each file that it needs through its argument.
type Gather<'a> = &'a dyn Fn(Find) -> Result<ModelFiles, FileError>;

/// Returns the files of `name`, which is `owner/name` or `owner/name@revision`. All come from one commit: the one that
/// the cache has for the revision, if any. If the cache has an entry for every file, no request is sent.
pub fn fetch(name: &str, gather: Gather) -> Result<ModelFiles, FileError> {
    let model = ModelId::parse(name)?;
    let cache = Cache::new(&environment::get_cache_directory()?, &model);
    let cached_commit =
        if is_commit_hash(model.revision) { Some(model.revision.into()) } else { cache.read_ref(model.revision) };

    // Another client may have skipped a file that it had no use for.
    let has_unknown_file = Cell::new(false);
    let cached_files = gather(&|file| {
        match cached_commit.as_ref().map_or(CacheEntry::Unknown, |commit| cache.get_entry(commit, file)) {
            CacheEntry::Present(path) => return Ok(Some(path)),
            CacheEntry::Absent => {}
            CacheEntry::Unknown => has_unknown_file.set(true),
        }
        Ok(None)
    });
    let is_offline = environment::is_offline();
    let usable_files = match cached_files {
        Ok(files) if is_offline || !has_unknown_file.get() => return Ok(files),
        Ok(files) => Some(files),
        Err(FileError::Missing(file)) if is_offline => {
            return Err(FileError::Download(format!("the cache does not have its {file}, and HF_HUB_OFFLINE is set")));
        }
        Err(FileError::Missing(_)) => None,
        Err(error) => return Err(error),
    };

    let client = Client::new(&model)?;
    let revision = cached_commit.as_deref().unwrap_or(model.revision);
    // A usable cache must not wait for an unreachable hub.
    let max_attempts = if usable_files.is_some() { 1 } else { MAX_ATTEMPTS };
    let commit = match run_with_retries(max_attempts, || client.resolve_commit(revision)) {
        Ok(commit) => commit,
        Err(error) => return usable_files.ok_or_else(|| explain_cached_ref(error, &cache, &model, revision)),
    };

    let is_cache_read_only = Cell::new(false);
    let downloaded_files = gather(&|file| {
        fetch_file(&client, &cache, &commit, file).map_err(|error| {
            is_cache_read_only.set(error.is_read_only());
            FileError::Download(format!("cannot download {file}: {error}"))
        })
    });
    let files = match downloaded_files {
        Ok(files) => files,
        Err(error) if is_cache_read_only.get() => return usable_files.ok_or(error),
        Err(FileError::Missing(file)) => return Err(FileError::Download(format!("its commit {commit} has no {file}"))),
        Err(error) => return Err(error),
    };
    // Written last, so that a failed download leaves no ref to an incomplete snapshot.
    if cached_commit.is_none() {
        cache.write_ref(model.revision, &commit)?;
    }
    Ok(files)
}

/// Returns the path of `file` in the snapshot of `commit`, or `None` if that commit has no such file.
fn fetch_file(client: &Client, cache: &Cache, commit: &str, file: &str) -> Result<Option<PathBuf>, HubError> {
    match cache.get_entry(commit, file) {
        CacheEntry::Present(path) => return Ok(Some(path)),
        CacheEntry::Absent => return Ok(None),
        CacheEntry::Unknown => {}
    }
    let Some(remote_file) = run_with_retries(MAX_ATTEMPTS, || client.get_metadata(commit, file))? else {
        // The marker only saves a request, and the cache may be read-only.
        _ = cache.mark_absent(commit, file);
        return Ok(None);
    };
    download::download_blob(client, cache, &remote_file)?;
    cache.link_blob(&remote_file.etag, commit, file).map(Some)
}

/// Names the cached ref if the hub no longer has `commit`, as after a force push.
fn explain_cached_ref(error: HubError, cache: &Cache, model: &ModelId, commit: &str) -> FileError {
    let is_not_found = matches!(error, HubError::RevisionNotFound(_) | HubError::NoModelFiles(_));
    if !is_not_found || commit == model.revision {
        return error.into();
    }
    FileError::Download(format!(
        "the cached commit is incomplete, and {error}: delete {} to download the current commit",
        cache.get_ref_path(model.revision).display()
    ))
}
