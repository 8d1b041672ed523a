//! Revisions, tokens, redirects and proxies.

use std::fs;

use crate::repository::*;
use crate::server::{Response, Server};
use crate::{Fixture, MODEL, assert_fails_with, write_file};

#[track_caller]
fn assert_authorization(server: &Server, expected: Option<&str>) {
    let requests = server.take_requests();
    assert!(!requests.is_empty());
    for request in requests {
        assert_eq!(request.get_header("authorization"), expected, "{request:?}");
    }
}

#[test]
fn pull_request_ref_is_a_revision() {
    let fixture = Fixture::new(serve_file);
    fixture.create_command("hf:owner/name@refs/pr/1").assert().success();
    assert_eq!(fs::read_to_string(fixture.get_cache_path("refs/refs/pr/1")).unwrap(), NEW_COMMIT);
    fixture.create_command("hf:owner/name@refs/pr/1").env("HF_HUB_OFFLINE", "1").assert().success();
}

#[test]
fn errors_name_their_cause() {
    let fixture = Fixture::new(serve_file);
    for (model, expected) in [
        ("hf:owner/name@v9", "no revision v9"),
        ("hf:owner/other", "no such model"),
        ("hf:owner/name@../up", "is not a branch"),
        ("hf:owner/name@", "is not a branch"),
        ("hf:name", "hf:owner/name"),
    ] {
        assert_fails_with(&mut fixture.create_command(model), expected);
    }
    for (variable, value) in [("HF_ENDPOINT", "mirror"), ("HF_HUB_ETAG_TIMEOUT", "soon"), ("HF_TOKEN", "a\nb")] {
        assert_fails_with(fixture.create_command(MODEL).env(variable, value), variable);
    }
    let gated = Fixture::new(|_| Response::new(403, b"").with_header("x-error-code", "GatedRepo"));
    assert_fails_with(&mut gated.create_command(MODEL), "gated");
    let redirect_loop = Fixture::new(|request| Response::new(307, b"").with_header("location", &request.path));
    assert_fails_with(&mut redirect_loop.create_command(MODEL), "redirects");
}

#[test]
fn token_comes_from_the_environment_or_the_token_file() {
    for (variable, value, expected) in [
        ("HF_TOKEN", "variable\n", Some("Bearer variable")),
        ("HF_TOKEN", "", Some("Bearer stored")),
        ("HF_TOKEN_PATH", "~/other-token", Some("Bearer other")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0", Some("Bearer stored")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", None),
    ] {
        let fixture = Fixture::new(serve_file);
        write_file(&fixture.home.path().join(".cache/huggingface/token"), "stored\n");
        write_file(&fixture.home.path().join("other-token"), "other");
        fixture.create_command(MODEL).env(variable, value).assert().success();
        assert_authorization(&fixture.hub, expected);
    }
}

/// The hub redirects a small file to a path of its own, and a large one to a storage host.
#[test]
fn token_follows_a_redirect_only_within_the_hub() {
    let storage = Server::start(|request| serve_file(request).with_header("etag", "0".repeat(64)));
    let storage_url = storage.url.clone();
    let fixture = Fixture::new(move |request| {
        let file = serve_file(request);
        if file.status != 200 || request.path.starts_with("/resolve-cache") {
            return file;
        }
        let redirect = Response::new(302, b"Found")
            .with_header("x-repo-commit", COMMIT)
            .with_header("x-linked-etag", &file.headers["etag"]);
        if request.path.ends_with(".safetensors") {
            let redirect = redirect.with_header("x-linked-size", file.body.len());
            redirect.with_header("location", format!("{storage_url}{}", request.path))
        } else {
            redirect.with_header("location", format!("/resolve-cache{}", request.path))
        }
    });
    fixture.create_command(MODEL).env("HF_TOKEN", "secret").assert().success();
    fixture.assert_cached(TEMPLATE);
    fixture.assert_cached(SHARD);
    assert_authorization(&fixture.hub, Some("Bearer secret"));
    assert_authorization(&storage, None);
}

#[test]
fn renamed_repository_is_followed() {
    let fixture = Fixture::new(|request| match request.path.strip_prefix("/owner/old") {
        Some(path) => Response::new(307, b"").with_header("location", format!("/owner/name{path}")),
        None => serve_file(request),
    });
    fixture.create_command("hf:owner/old").assert().success();
}

#[test]
fn proxy_is_used_unless_the_host_is_excluded() {
    let proxy = Server::start(serve_file);
    let proxied = Fixture::new(serve_file);
    proxied.create_command(MODEL).env("http_proxy", &proxy.url).assert().success();
    assert_eq!(proxied.hub.take_requests().len(), 0);
    assert!(!proxy.take_requests().is_empty());

    let direct = Fixture::new(serve_file);
    direct.create_command(MODEL).env("http_proxy", &proxy.url).env("NO_PROXY", "127.0.0.1").assert().success();
    assert_eq!(proxy.take_requests().len(), 0);
}
