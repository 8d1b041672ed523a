//! The mock hub's one repository, `owner/name`, which holds the tiny Llama of the workspace's tests.

use std::fs;
use std::path::Path;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use crate::server::{Request, Response};

pub const COMMIT: &str = "1111111111111111111111111111111111111111";
pub const NEW_COMMIT: &str = "2222222222222222222222222222222222222222";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const SHARD: &str = "model-00001-of-00002.safetensors";

pub fn read_file(name: &str) -> Option<Vec<u8>> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/hugging-face/llama").join(name)).ok()
}

pub fn compute_etag(name: &str) -> String {
    let content = read_file(name).unwrap();
    let hash = if name.ends_with(".safetensors") {
        digest(&SHA256, &content)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", content.len()).into_bytes(), content].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Responds as the hub does while `main` is at `COMMIT`.
pub fn serve_file(request: &Request) -> Response {
    serve_file_at(request, COMMIT)
}

pub fn serve_file_at(request: &Request, main_commit: &str) -> Response {
    let Some((_, path)) = request.path.split_once("/owner/name/resolve/") else {
        return Response::new(401, b"").with_header("x-error-code", "RepoNotFound");
    };
    let (revision, name) = path.split_once('/').unwrap();
    let commit = match revision {
        "main" => main_commit,
        "refs%2Fpr%2F1" => NEW_COMMIT,
        COMMIT | NEW_COMMIT => revision,
        _ => return Response::new(404, b"").with_header("x-error-code", "RevisionNotFound"),
    };
    let response = match read_file(name) {
        Some(content) => serve_range(request, &content).with_header("etag", format!("\"{}\"", compute_etag(name))),
        None => Response::new(404, b"").with_header("x-error-code", "EntryNotFound"),
    };
    response.with_header("x-repo-commit", commit)
}

fn serve_range(request: &Request, content: &[u8]) -> Response {
    let Some(range) = request.get_header("range") else { return Response::new(200, content) };
    let offset: usize = range.strip_circumfix("bytes=", "-").unwrap().parse().unwrap();
    let size = content.len();
    if offset >= size {
        return Response::new(416, b"Range Not Satisfiable");
    }
    Response::new(206, &content[offset..]).with_header("content-range", format!("bytes {offset}-{}/{size}", size - 1))
}
