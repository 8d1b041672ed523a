//! One repository's directory in the cache:
//!
//! ```text
//! models--OWNER--NAME/
//!   blobs/ETAG                 a file's content
//!   refs/REVISION              a commit hash
//!   snapshots/COMMIT/FILE      a link to a blob
//!   .no_exist/COMMIT/FILE      marks a file that the commit does not have
//! .locks/models--OWNER--NAME/ETAG.lock
//! ```

use alloc::format;
use alloc::string::String;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::error::HubError;
use super::model_id::{ModelId, is_commit_hash};

pub enum CacheEntry {
    Present(PathBuf),
    /// The commit has no such file.
    Absent,
    /// No client has requested the file yet.
    Unknown,
}

pub struct Cache {
    directory: PathBuf,
    lock_directory: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, model: &ModelId) -> Self {
        let name = format!("models--{}--{}", model.owner, model.name);
        Self { directory: root.join(&name), lock_directory: root.join(".locks").join(name) }
    }

    pub fn get_ref_path(&self, revision: &str) -> PathBuf {
        self.directory.join("refs").join(revision)
    }

    pub fn read_ref(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.get_ref_path(revision)).ok()?;
        Some(text.trim()).filter(|commit| is_commit_hash(commit)).map(String::from)
    }

    pub fn write_ref(&self, revision: &str, commit: &str) -> Result<(), HubError> {
        create_atomically(&self.get_ref_path(revision), |path| fs::write(path, commit))
    }

    pub fn get_entry(&self, commit: &str, file: &str) -> CacheEntry {
        let path = self.get_snapshot_path(commit, file);
        if path.is_file() {
            CacheEntry::Present(path)
        } else if self.get_marker_path(commit, file).is_file() {
            CacheEntry::Absent
        } else {
            CacheEntry::Unknown
        }
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> Result<(), HubError> {
        open_for_update(&self.get_marker_path(commit, file)).map(drop)
    }

    pub fn get_blob_path(&self, etag: &str) -> PathBuf {
        self.directory.join("blobs").join(etag)
    }

    /// Opens the file that a process locks while it downloads the blob `etag`.
    pub fn open_lock_file(&self, etag: &str) -> Result<File, HubError> {
        open_for_update(&self.lock_directory.join(format!("{etag}.lock")))
    }

    /// Adds the blob `etag` to the snapshot of `commit` as `file`, and returns its path there.
    pub fn link_blob(&self, etag: &str, commit: &str, file: &str) -> Result<PathBuf, HubError> {
        let snapshot_path = self.get_snapshot_path(commit, file);
        create_atomically(&snapshot_path, |path| {
            cfg_select! {
                unix => std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), path),
                // A symbolic link needs a privilege on Windows.
                _ => fs::copy(self.get_blob_path(etag), path).map(drop),
            }
        })?;
        Ok(snapshot_path)
    }

    fn get_snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit).join(file)
    }

    fn get_marker_path(&self, commit: &str, file: &str) -> PathBuf {
        self.directory.join(".no_exist").join(commit).join(file)
    }
}

/// Opens `path` for reading and writing, and keeps its content. Creates it and its directory if necessary.
pub fn open_for_update(path: &Path) -> Result<File, HubError> {
    create_parent_directory(path)?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    file.map_err(HubError::from_cache_path(path))
}

/// Calls `create` with a temporary path, and renames that to `path`, so that no reader sees a partial file.
fn create_atomically(path: &Path, create: impl FnMut(&Path) -> io::Result<()>) -> Result<(), HubError> {
    let directory = create_parent_directory(path)?;
    let temporary_file =
        tempfile::Builder::new().make_in(directory, create).map_err(HubError::from_cache_path(path))?;
    temporary_file.persist(path).map_err(|failure| HubError::from_cache_path(path)(failure.error))
}

fn create_parent_directory(path: &Path) -> Result<&Path, HubError> {
    let directory = path.parent().expect("a path in the cache has a parent");
    fs::create_dir_all(directory).map_err(HubError::from_cache_path(directory))?;
    Ok(directory)
}
