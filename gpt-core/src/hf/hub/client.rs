//! Requests to the hub's `/OWNER/NAME/resolve/REVISION/FILE`.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use core::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderValue, Method, Request, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::checksum::HashAlgorithm;
use super::environment;
use super::error::HubError;
use super::model_id::{ModelId, is_commit_hash, is_identifier};
use super::retry::parse_retry_delay;
use crate::hf::names;

type Response = ureq::http::Response<Body>;

const MAX_REDIRECTS: usize = 10;
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The metadata of a file in one commit. The size is known, or the ETag is a hash, or both.
pub struct RemoteFile<'a> {
    pub commit: &'a str,
    pub name: &'a str,
    pub etag: String,
    pub size: Option<u64>,
}

/// A file's content from `offset` to its end.
pub struct FileContent {
    pub offset: u64,
    pub host: String,
    pub body: Body,
}

/// The client for one repository.
pub struct Client {
    metadata_agent: Agent,
    download_agent: Agent,
    repository_url: String,
    authorization: Option<HeaderValue>,
}

impl Client {
    pub fn new(model: &ModelId) -> Result<Self, HubError> {
        Ok(Self {
            metadata_agent: create_agent(environment::get_timeout("HF_HUB_ETAG_TIMEOUT")?),
            download_agent: create_agent(environment::get_timeout("HF_HUB_DOWNLOAD_TIMEOUT")?),
            repository_url: format!("{}/{}/{}", environment::get_endpoint()?, model.owner, model.name),
            authorization: environment::get_authorization()?,
        })
    }

    /// Returns the commit hash of `revision`. It requests files, since a mirror may serve nothing else.
    pub fn resolve_commit(&self, revision: &str) -> Result<String, HubError> {
        for file in [names::CONFIG, names::TOKENIZER, names::OLD_TOKENIZER[0]] {
            let (response, _) = self.send_request(Method::HEAD, revision, file, 0)?;
            if let Some(commit) = get_commit(&response, revision)? {
                return Ok(commit.into());
            }
            if response.status() != StatusCode::NOT_FOUND {
                return Err(create_header_error("X-Repo-Commit"));
            }
        }
        Err(HubError::NoModelFiles(revision.into()))
    }

    /// Returns `None` if `commit` has no file `name`.
    pub fn get_metadata<'a>(&self, commit: &'a str, name: &'a str) -> Result<Option<RemoteFile<'a>>, HubError> {
        let (response, _) = self.send_request(Method::HEAD, commit, name, 0)?;
        get_commit(&response, commit)?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let etag = get_header(&response, "x-linked-etag")
            .or_else(|| get_header(&response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| is_identifier(etag))
            .ok_or_else(|| create_header_error("ETag"))?;
        // A redirect's `Content-Length` is that of its own body.
        let content_length = get_header(&response, "content-length").filter(|_| response.status().is_success());
        let size = get_header(&response, "x-linked-size").or(content_length).and_then(|size| size.parse().ok());
        if size.is_none() && HashAlgorithm::from_etag(etag).is_none() {
            return Err(create_header_error("Content-Length"));
        }
        Ok(Some(RemoteFile { commit, name, etag: etag.into(), size }))
    }

    /// Requests `file` from `offset` on. A server that ignores `Range` sends it from 0.
    pub fn get_content(&self, file: &RemoteFile, offset: u64) -> Result<FileContent, HubError> {
        let (response, host) = self.send_request(Method::GET, file.commit, file.name, offset)?;
        let offset = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT => get_header(&response, "content-range")
                .filter(|range| range.starts_with(&format!("bytes {offset}-")))
                .map(|_| offset)
                .ok_or_else(|| create_header_error("Content-Range"))?,
            status => return Err(HubError::Status { status, retry_after: None }),
        };
        Ok(FileContent { offset, host, body: response.into_body() })
    }

    /// Returns the response and its host. ureq's own redirects would drop the headers that hold a file's metadata.
    fn send_request(
        &self,
        method: Method,
        revision: &str,
        file: &str,
        offset: u64,
    ) -> Result<(Response, String), HubError> {
        let is_head = method == Method::HEAD;
        let agent = if is_head { &self.metadata_agent } else { &self.download_agent };
        let escape = |segment| utf8_percent_encode(segment, ESCAPED_IN_PATH);
        let hub_uri: Uri = format!("{}/resolve/{}/{}", self.repository_url, escape(revision), escape(file))
            .parse()
            .map_err(|error| HubError::Environment(format!("cannot form the URL of {file}: {error}")))?;
        let is_hub = |uri: &Uri| uri.scheme() == hub_uri.scheme() && uri.authority() == hub_uri.authority();

        let mut uri = hub_uri.clone();
        for _ in 0..=MAX_REDIRECTS {
            // Sizes and ranges refer to the uncompressed file.
            let mut request = Request::builder().method(&method).uri(&uri).header("accept-encoding", "identity");
            if let Some(authorization) = self.authorization.as_ref().filter(|_| is_hub(&uri)) {
                request = request.header("authorization", authorization);
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let host = String::from(uri.host().unwrap_or_default());
            let response = match agent.run(request.body(()).expect("the headers are valid")) {
                Ok(response) => response,
                Err(source) => return Err(HubError::Network { host, source }),
            };
            if !response.status().is_redirection() {
                validate_status(&response, revision)?;
                return Ok((response, host));
            }
            uri = get_header(&response, "location")
                .and_then(|location| resolve_location(&uri, location))
                .ok_or_else(|| create_header_error("Location"))?;
            // The ETag of a storage host is not the file's hash.
            let is_storage_redirect = !is_hub(&uri) && response.headers().contains_key("x-repo-commit");
            if is_head && (is_storage_redirect || response.headers().contains_key("x-linked-etag")) {
                return Ok((response, host));
            }
        }
        Err(HubError::InvalidResponse(format!("more than {MAX_REDIRECTS} redirects")))
    }
}

/// `timeout` limits each step and each read, and not a whole download. Proxies come from the environment.
fn create_agent(timeout: Duration) -> Agent {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but far less C to compile than aws-lc")]
    let crypto_provider = rustls::crypto::ring::default_provider();
    let tls_config = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(crypto_provider))
        .build();
    Agent::config_builder()
        .tls_config(tls_config)
        .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_per_write(Some(timeout))
        .timeout_per_read(Some(timeout))
        .build()
        .into()
}

/// Accepts a success, and a 404 that is about the file.
fn validate_status(response: &Response, revision: &str) -> Result<(), HubError> {
    let status = response.status();
    match get_header(response, "x-error-code") {
        Some("RevisionNotFound") => Err(HubError::RevisionNotFound(revision.into())),
        Some("GatedRepo") => Err(HubError::GatedRepository),
        Some("RepoNotFound") => Err(HubError::RepositoryNotFound(status)),
        _ if matches!(status.as_u16(), 401 | 403) => Err(HubError::RepositoryNotFound(status)),
        _ if status.is_success() || status == StatusCode::NOT_FOUND => Ok(()),
        _ => Err(HubError::Status { status, retry_after: parse_retry_delay(status, response.headers()) }),
    }
}

/// Returns the commit that `response` names, which must be `revision` if that is a commit hash.
fn get_commit<'a>(response: &'a Response, revision: &str) -> Result<Option<&'a str>, HubError> {
    match get_header(response, "x-repo-commit") {
        Some(commit) if !is_commit_hash(commit) => Err(create_header_error("X-Repo-Commit")),
        Some(commit) if is_commit_hash(revision) && commit != revision => {
            Err(HubError::InvalidResponse(format!("it is for commit {commit}, expected {revision}")))
        }
        commit => Ok(commit),
    }
}

/// Resolves the reference `location` against `base`.
fn resolve_location(base: &Uri, location: &str) -> Option<Uri> {
    let scheme = base.scheme_str()?;
    let authority = base.authority()?;
    let url = if location.starts_with("https://") || location.starts_with("http://") {
        location.into()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0)
    };
    url.parse().ok()
}

fn get_header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn create_header_error(name: &str) -> HubError {
    HubError::InvalidResponse(format!("no valid {name} header; check HF_ENDPOINT and the proxy settings"))
}
