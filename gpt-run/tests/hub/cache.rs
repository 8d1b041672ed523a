//! The cache's layout, its location, and sharing it with other processes.

use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use crate::repository::*;
use crate::server::Response;
use crate::{Fixture, MODEL, assert_fails_with, write_file};

/// Fills the cache as a client does that requests only `files`.
fn fill_cache(fixture: &Fixture, files: &[&str]) {
    write_file(&fixture.get_cache_path("refs/main"), COMMIT);
    for file in files {
        write_file(&fixture.get_snapshot_path(file), read_file(file).unwrap());
    }
}

const REQUIRED_FILES: &[&str] =
    &["config.json", "tokenizer.json", "model.safetensors.index.json", SHARD, "model-00002-of-00002.safetensors"];

#[test]
fn download_has_the_python_layout_and_is_reused_without_requests() {
    let fixture = Fixture::new(serve_file);
    fixture.load_model();
    assert_eq!(fs::read_to_string(fixture.get_cache_path("refs/main")).unwrap(), COMMIT);
    for file in [TEMPLATE, SHARD] {
        fixture.assert_cached(file);
        let target = fs::read_link(fixture.get_snapshot_path(file)).unwrap();
        assert_eq!(target, Path::new("../../blobs").join(compute_etag(file)));
    }
    assert!(fixture.get_cache_path(&format!(".no_exist/{COMMIT}/model.safetensors")).is_file());

    fixture.hub.take_requests();
    fixture.load_model();
    fixture.create_command(&format!("{MODEL}@{COMMIT}")).assert().success();
    assert_eq!(fixture.hub.take_requests().len(), 0);
}

#[test]
fn all_files_come_from_one_commit_while_the_branch_moves() {
    let has_moved = AtomicBool::new(false);
    let fixture = Fixture::new(move |request| {
        serve_file_at(request, if has_moved.swap(true, Ordering::Relaxed) { NEW_COMMIT } else { COMMIT })
    });
    fixture.load_model();
    fixture.assert_cached(SHARD);
    assert_eq!(fs::read_dir(fixture.get_cache_path("snapshots")).unwrap().count(), 1);
}

#[test]
fn partial_cache_is_completed_from_its_own_commit() {
    for files in [&REQUIRED_FILES[..2], REQUIRED_FILES] {
        let fixture = Fixture::new(|request| serve_file_at(request, NEW_COMMIT));
        fill_cache(&fixture, files);
        fixture.load_model();
        fixture.assert_cached(TEMPLATE);
        fixture.assert_cached(SHARD);
        assert_eq!(fs::read_to_string(fixture.get_cache_path("refs/main")).unwrap(), COMMIT);
        assert_eq!(fixture.take_ranges("config.json").len(), 0);
    }
}

#[test]
fn usable_cache_works_offline_and_during_an_outage() {
    let fixture = Fixture::new(|_| Response::new(503, b"Service Unavailable"));
    fill_cache(&fixture, REQUIRED_FILES);
    fixture.create_command(MODEL).env("HF_HUB_OFFLINE", "True").assert().success();
    assert_eq!(fixture.hub.take_requests().len(), 0);
    fixture.load_model();
    assert_eq!(fixture.hub.take_requests().len(), 1);
    fixture.assert_not_cached(TEMPLATE);
}

#[test]
fn deleted_commit_error_names_the_cached_ref() {
    let fixture = Fixture::new(serve_file);
    let ref_path = fixture.get_cache_path("refs/main");
    write_file(&ref_path, "3".repeat(40));
    assert_fails_with(&mut fixture.create_command(MODEL), &format!("delete {}", ref_path.display()));
}

#[test]
fn corrupt_blob_is_replaced_before_it_is_linked() {
    let fixture = Fixture::new(serve_file);
    write_file(&fixture.get_blob_path(TEMPLATE), "Service Unavailable");
    fixture.load_model();
    fixture.assert_cached(TEMPLATE);
}

#[test]
fn concurrent_processes_download_each_file_once() {
    let (sender, receiver) = mpsc::channel();
    let fixture = Fixture::new(move |request| {
        if request.path.ends_with(SHARD) {
            _ = sender.send(());
        }
        serve_file(request)
    });
    let lock_path = fixture.get_cache_path("").with_file_name(".locks/models--owner--name");
    let lock_path = lock_path.join(format!("{}.lock", compute_etag(SHARD)));
    write_file(&lock_path, "");
    thread::scope(|scope| {
        let lock_file = File::open(lock_path).unwrap();
        lock_file.lock().unwrap();
        for _ in 0..3 {
            scope.spawn(|| fixture.load_model());
        }
        // Each process requests the metadata, and then waits for the lock.
        for _ in 0..3 {
            receiver.recv_timeout(std::time::Duration::from_mins(5)).unwrap();
        }
        fixture.assert_not_cached(SHARD);
    });
    fixture.assert_cached(SHARD);
    assert_eq!(fixture.take_ranges(SHARD), ["none"]);
}

#[test]
fn cache_directory_follows_the_environment() {
    for (variable, value, expected_directory) in [
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HOME", "$HOME/hf", "hf/hub"),
        ("HF_HOME", "", ".cache/huggingface/hub"),
        ("HF_HUB_CACHE", "~/models", "models"),
        ("HUGGINGFACE_HUB_CACHE", "relative", "relative"),
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub"),
    ] {
        let fixture = Fixture::new(serve_file);
        fixture.create_command(MODEL).env(variable, value).assert().success();
        let ref_path = fixture.home.path().join(expected_directory).join("models--owner--name/refs/main");
        assert!(ref_path.is_file(), "{variable}={value}");
    }
}
