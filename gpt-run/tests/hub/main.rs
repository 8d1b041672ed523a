//! `gpt-run` on `hf:` models, against a mock of the hub.

#![cfg(all(feature = "hub", unix))]

mod cache;
mod failures;
mod repository;
mod requests;
mod server;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use assert_cmd::Command;
use tempfile::TempDir;

use repository::{COMMIT, compute_etag, read_file};
use server::{Request, Response, Server};

const MODEL: &str = "hf:owner/name";

/// A mock hub, and an empty home directory.
struct Fixture {
    hub: Server,
    home: TempDir,
}

impl Fixture {
    fn new(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        Self { hub: Server::start(handler), home: TempDir::new().unwrap() }
    }

    /// The environment is cleared, so that no real token, proxy or cache is used.
    fn create_command(&self, model: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpt-run"));
        command.args(["info", model]).current_dir(&self.home).timeout(Duration::from_mins(5));
        command.env_clear().env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.url);
        command
    }

    fn load_model(&self) {
        self.create_command(MODEL).assert().success();
    }

    fn get_cache_path(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--name").join(path)
    }

    fn get_snapshot_path(&self, file: &str) -> PathBuf {
        self.get_cache_path(&format!("snapshots/{COMMIT}/{file}"))
    }

    fn get_blob_path(&self, file: &str) -> PathBuf {
        self.get_cache_path(&format!("blobs/{}", compute_etag(file)))
    }

    /// Returns the `Range` header of each download of `file` since the previous call, or "none".
    fn take_ranges(&self, file: &str) -> Vec<String> {
        let downloads = self.hub.take_requests().into_iter().filter(|request| request.is_download_of(file));
        downloads.map(|request| request.get_header("range").unwrap_or("none").into()).collect()
    }

    #[track_caller]
    fn assert_cached(&self, file: &str) {
        assert!(fs::read(self.get_snapshot_path(file)).ok() == read_file(file), "{file} differs from the hub's");
    }

    #[track_caller]
    fn assert_not_cached(&self, file: &str) {
        assert!(!self.get_snapshot_path(file).exists());
        assert!(!self.get_blob_path(file).exists());
        assert!(!self.get_cache_path(&format!(".no_exist/{COMMIT}/{file}")).exists());
    }
}

#[track_caller]
fn assert_fails_with(command: &mut Command, expected: &str) {
    let assertion = command.assert().code(1);
    let stderr = String::from_utf8_lossy(&assertion.get_output().stderr);
    assert!(stderr.contains(expected), "{stderr}");
}

fn write_file(path: &std::path::Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}
