//! Keeps a second run away from a model that one is training.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use same_file::Handle;

/// The system's lock on a hidden file beside the model. The system lets go of it however the process ends.
pub struct Lock {
    path: PathBuf,
    _held: Handle,
}

impl Lock {
    pub fn take(model: &Path) -> Result<Self> {
        let state = super::Checkpoint::path_for(model);
        let name = OsString::from_iter([".".as_ref(), state.file_name().unwrap_or_default(), ".lock".as_ref()]);
        let path = model.with_file_name(name);
        let cannot_lock = || format!("cannot lock {}", model.display());
        loop {
            let file =
                File::options().create(true).truncate(false).write(true).open(&path).with_context(cannot_lock)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    bail!("another run is writing {}: choose another --out", model.display())
                }
                outcome => outcome.with_context(cannot_lock)?,
            }
            // A run that just ended may have removed the file between our opening and our locking it.
            let held = Handle::from_file(file).with_context(cannot_lock)?;
            if Handle::from_path(&path).is_ok_and(|named| named == held) {
                return Ok(Self { path, _held: held });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
