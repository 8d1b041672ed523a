//! Error responses, broken connections and corrupt bodies.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::repository::*;
use crate::server::Response;
use crate::{Fixture, MODEL, assert_fails_with, write_file};

/// `alter` changes the first `failure_count` downloads of `file`.
fn create_faulty_hub(
    file: &'static str,
    failure_count: usize,
    alter: impl Fn(&mut Response) + Send + Sync + 'static,
) -> Fixture {
    let download_count = AtomicUsize::new(0);
    Fixture::new(move |request| {
        let mut response = serve_file(request);
        if request.is_download_of(file) && download_count.fetch_add(1, Ordering::Relaxed) < failure_count {
            alter(&mut response);
        }
        response
    })
}

fn create_error_response(status: u16, retry_after: u32) -> Response {
    Response::new(status, b"Service Unavailable").with_header("retry-after", retry_after)
}

#[test]
fn error_body_is_never_cached() {
    for status in [429, 503] {
        let fixture = create_faulty_hub(TEMPLATE, 7, move |response| *response = create_error_response(status, 0));
        assert_fails_with(&mut fixture.create_command(MODEL), &format!("{TEMPLATE}: the hub returned HTTP {status}"));
        fixture.assert_not_cached(TEMPLATE);
        assert!(!fixture.get_cache_path("refs/main").exists());
        assert_eq!(fixture.take_ranges(TEMPLATE).len(), 5);

        fixture.load_model();
        fixture.assert_cached(TEMPLATE);
    }
}

#[test]
fn failed_metadata_request_does_not_mark_the_file_absent() {
    let fixture = Fixture::new(|request| {
        if request.path.ends_with(TEMPLATE) { create_error_response(500, 0) } else { serve_file(request) }
    });
    assert_fails_with(&mut fixture.create_command(MODEL), "HTTP 500");
    fixture.assert_not_cached(TEMPLATE);
}

#[test]
fn long_retry_delay_is_reported() {
    let fixture = Fixture::new(|_| create_error_response(429, 3_600));
    assert_fails_with(&mut fixture.create_command(MODEL), "retry in 3600 s");
    assert_eq!(fixture.hub.take_requests().len(), 1);
}

#[test]
fn body_with_wrong_hash_is_never_cached() {
    let fixture = create_faulty_hub(SHARD, usize::MAX, |response| *response.body.last_mut().unwrap() ^= 1);
    assert_fails_with(&mut fixture.create_command(MODEL), &format!("expected {}", compute_etag(SHARD)));
    fixture.assert_not_cached(SHARD);
}

#[test]
fn corrupt_body_is_downloaded_again() {
    let corruptions: [fn(&mut Response); 3] = [
        |response| response.body[0] ^= 1,
        |response| *response = Response::new(200, b"Log in to this network"),
        |response| *response = Response::new(200, &response.body.repeat(2)),
    ];
    for corrupt in corruptions {
        let fixture = create_faulty_hub(TEMPLATE, 1, corrupt);
        fixture.load_model();
        fixture.assert_cached(TEMPLATE);
        assert_eq!(fixture.take_ranges(TEMPLATE), ["none", "none"]);
    }
}

#[test]
fn size_is_verified_when_the_etag_is_opaque() {
    let download_count = AtomicUsize::new(0);
    let fixture = Fixture::new(move |request| {
        if request.is_download_of(TEMPLATE) && download_count.fetch_add(1, Ordering::Relaxed) == 0 {
            return Response::new(200, b"Log in to this network");
        }
        let response = serve_file(request);
        if request.path.ends_with(TEMPLATE) { response.with_header("etag", "W/\"opaque\"") } else { response }
    });
    fixture.load_model();
    fixture.assert_cached(TEMPLATE);
}

#[test]
fn dropped_connection_is_resumed_while_the_file_grows() {
    let fixture = create_faulty_hub(SHARD, 5, |response| response.body.truncate(100));
    fixture.load_model();
    fixture.assert_cached(SHARD);
    let expected_ranges = ["none", "bytes=100-", "bytes=200-", "bytes=300-", "bytes=400-", "bytes=500-"];
    assert_eq!(fixture.take_ranges(SHARD), expected_ranges);
}

#[test]
fn stalled_download_times_out_and_is_resumed() {
    let fixture = create_faulty_hub(SHARD, 1, |response| {
        response.body.truncate(100);
        response.stalls = true;
    });
    fixture.create_command(MODEL).env("HF_HUB_DOWNLOAD_TIMEOUT", "2").assert().success();
    fixture.assert_cached(SHARD);
    assert_eq!(fixture.take_ranges(SHARD).last().unwrap(), "bytes=100-");
}

#[test]
fn partial_file_of_an_earlier_process_is_resumed() {
    let content = read_file(SHARD).unwrap();
    let full_range = format!("bytes={}-", content.len());
    for (partial_content, expected_ranges) in [
        (&content[..100], &["bytes=100-"][..]),
        (&content[..], &[full_range.as_str()]),
        (b"corrupt", &["bytes=7-", "none"]),
    ] {
        let fixture = Fixture::new(serve_file);
        write_file(&fixture.get_blob_path(SHARD).with_extension("incomplete"), partial_content);
        fixture.load_model();
        fixture.assert_cached(SHARD);
        assert_eq!(fixture.take_ranges(SHARD), expected_ranges);
    }
}

#[test]
fn server_may_ignore_the_range() {
    let fixture = create_faulty_hub(SHARD, 1, |response| *response = Response::new(200, &read_file(SHARD).unwrap()));
    write_file(&fixture.get_blob_path(SHARD).with_extension("incomplete"), &read_file(SHARD).unwrap()[..100]);
    fixture.load_model();
    fixture.assert_cached(SHARD);
    assert_eq!(fixture.take_ranges(SHARD), ["bytes=100-"]);
}

#[test]
fn invalid_metadata_is_refused() {
    for (header, value, expected) in [
        ("etag", "../escape", "no valid ETag"),
        ("x-repo-commit", "../escape", "no valid X-Repo-Commit"),
        ("x-repo-commit", NEW_COMMIT, "it is for commit 2222"),
    ] {
        let fixture = Fixture::new(move |request| {
            let response = serve_file(request);
            if request.path.ends_with(TEMPLATE) { response.with_header(header, value) } else { response }
        });
        assert_fails_with(&mut fixture.create_command(MODEL), expected);
        fixture.assert_not_cached(TEMPLATE);
    }
}
