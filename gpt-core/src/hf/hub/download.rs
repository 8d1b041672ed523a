//! Downloads one blob. It gets its name in the cache only after its size and hash are verified.

use alloc::format;
use alloc::string::String;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::http::StatusCode;

use super::cache::{Cache, open_for_update};
use super::checksum::HashAlgorithm;
use super::client::{Client, RemoteFile};
use super::error::HubError;
use super::retry::{MAX_ATTEMPTS, run_with_retries};

/// Makes the blob of `remote_file` exist in `cache`. Waits for another process that is downloading it.
pub fn download_blob(client: &Client, cache: &Cache, remote_file: &RemoteFile) -> Result<(), HubError> {
    let lock_file = cache.open_lock_file(&remote_file.etag)?;
    if lock_file.try_lock().is_err() {
        let spinner = ProgressBar::new_spinner();
        spinner.set_message(format!("waiting for another download of {}", remote_file.name));
        // Some cluster file systems have no locks. There, processes write the same bytes at the same offsets.
        _ = lock_file.lock();
        spinner.finish_and_clear();
    }

    let blob_path = cache.get_blob_path(&remote_file.etag);
    let partial_path = blob_path.with_added_extension("incomplete");
    let is_cached = || File::open(&blob_path).is_ok_and(|blob| verify_file(&blob, &blob_path, remote_file).is_ok());
    if is_cached() {
        return Ok(());
    }
    let get_partial_size = || fs::metadata(&partial_path).map_or(0, |metadata| metadata.len());
    loop {
        let initial_size = get_partial_size();
        match run_with_retries(MAX_ATTEMPTS, || complete_partial_file(client, remote_file, &partial_path)) {
            Ok(()) => break,
            // A slow connection may drop any number of times, as long as the file grows.
            Err(HubError::Network { .. }) if get_partial_size() > initial_size => {}
            Err(error) => return Err(error),
        }
    }
    // Without locks, another process may have finished first.
    if is_cached() {
        return Ok(());
    }
    fs::rename(&partial_path, &blob_path).map_err(HubError::from_cache_path(&blob_path))
}

/// Downloads what the file at `path` lacks. Keeps it if it can be resumed, and removes it if it is corrupt.
fn complete_partial_file(client: &Client, remote_file: &RemoteFile, path: &Path) -> Result<(), HubError> {
    let file = open_for_update(path)?;
    match write_remainder(client, remote_file, &file, path) {
        // A range is not satisfiable if the file is already complete.
        Ok(()) | Err(HubError::Status { status: StatusCode::RANGE_NOT_SATISFIABLE, .. }) => {}
        Err(error) => return Err(error),
    }
    verify_file(&file, path, remote_file).inspect_err(|_| _ = fs::remove_file(path))?;
    file.sync_all().map_err(HubError::from_cache_path(path))
}

fn write_remainder(client: &Client, remote_file: &RemoteFile, mut file: &File, path: &Path) -> Result<(), HubError> {
    let to_cache_error = HubError::from_cache_path(path);
    let content = client.get_content(remote_file, file.metadata().map_err(&to_cache_error)?.len())?;
    file.seek(SeekFrom::Start(content.offset)).map_err(&to_cache_error)?;
    let size = remote_file.size.or_else(|| content.body.content_length()?.checked_add(content.offset));
    let progress_bar = create_progress_bar(remote_file.name, content.offset, size);
    let mut reader = BufReader::with_capacity(1 << 17, content.body.into_reader());
    let mut offset = content.offset;
    // A body that exceeds `size` fails verification, so the rest is not read.
    while size.is_none_or(|size| offset <= size) {
        let chunk = reader
            .fill_buf()
            .map_err(|error| HubError::Network { host: content.host.clone(), source: error.into() })?;
        let chunk_size = chunk.len();
        if chunk_size == 0 {
            break;
        }
        file.write_all(chunk).map_err(&to_cache_error)?;
        reader.consume(chunk_size);
        offset += chunk_size as u64;
        progress_bar.set_position(offset);
    }
    Ok(())
}

fn verify_file(file: &File, path: &Path, remote_file: &RemoteFile) -> Result<(), HubError> {
    let actual_size = file.metadata().map_err(HubError::from_cache_path(path))?.len();
    if let Some(expected) = remote_file.size.filter(|&size| size != actual_size) {
        return Err(HubError::SizeMismatch { expected, actual: actual_size });
    }
    let Some(algorithm) = HashAlgorithm::from_etag(&remote_file.etag) else { return Ok(()) };
    let actual_hash = algorithm.hash_file(file).map_err(HubError::from_cache_path(path))?;
    if actual_hash != remote_file.etag {
        return Err(HubError::HashMismatch { expected: remote_file.etag.clone(), actual: actual_hash });
    }
    Ok(())
}

/// Draws on standard error, if that is a terminal.
fn create_progress_bar(file_name: &str, offset: u64, size: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {bar:24} {bytes}/{total_bytes}  {eta} left");
    let progress_bar = size
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style.expect("the template is valid"))
        .with_message(String::from(file_name))
        .with_position(offset)
        .with_finish(ProgressFinish::AndClear);
    progress_bar.reset_eta();
    progress_bar
}
