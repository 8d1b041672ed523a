//! The `HF_*` environment variables, with the precedence that `huggingface_hub` gives them.

use alloc::format;
use alloc::string::String;
use core::num::NonZeroU64;
use core::time::Duration;
use std::path::PathBuf;
use std::{env, fs};

use ureq::http::{HeaderValue, Uri};

use super::error::HubError;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub fn is_offline() -> bool {
    is_enabled("HF_HUB_OFFLINE")
}

pub fn get_cache_directory() -> Result<PathBuf, HubError> {
    get_path("HF_HUB_CACHE")
        .or_else(|| get_path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(get_hf_home()?.join("hub")))
        .ok_or_else(|| HubError::Environment("there is no home directory for the cache: set HF_HOME".into()))
}

/// Returns the hub's URL, without a trailing slash.
pub fn get_endpoint() -> Result<String, HubError> {
    let endpoint = get_text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    if !endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https"))) {
        // The value is not shown, since a URL may hold a password.
        return Err(HubError::Environment("HF_ENDPOINT is not an http:// or https:// URL".into()));
    }
    Ok(endpoint.trim_end_matches('/').into())
}

/// Returns the `Authorization` header, if there is a token to send.
pub fn get_authorization() -> Result<Option<HeaderValue>, HubError> {
    let Some(token) = get_token() else { return Ok(None) };
    let mut header = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| HubError::Environment("HF_TOKEN or the token file contains a control character".into()))?;
    header.set_sensitive(true);
    Ok(Some(header))
}

pub fn get_timeout(variable: &str) -> Result<Duration, HubError> {
    let Some(text) = get_text(variable) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds: NonZeroU64 = text
        .parse()
        .map_err(|_| HubError::Environment(format!("{variable} ({text}) is not a positive integer of seconds")))?;
    Ok(Duration::from_secs(seconds.get()))
}

fn get_token() -> Option<String> {
    if is_enabled("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    get_text("HF_TOKEN").or_else(|| get_text("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
        let path = get_path("HF_TOKEN_PATH").or_else(|| Some(get_hf_home()?.join("token")))?;
        trim_to_non_empty(&fs::read_to_string(path).ok()?)
    })
}

fn get_hf_home() -> Option<PathBuf> {
    get_path("HF_HOME").or_else(|| {
        let cache_home = get_path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
        Some(cache_home.join("huggingface"))
    })
}

/// Expands `~` and `$NAME`, which a quoted value or an `.env` file leaves in place.
fn get_path(variable: &str) -> Option<PathBuf> {
    let value = env::var_os(variable).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let get_home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, get_home, |name| env::var(name).ok()).into_owned().into())
}

fn is_enabled(variable: &str) -> bool {
    get_text(variable).is_some_and(|text| matches!(text.to_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

fn get_text(variable: &str) -> Option<String> {
    trim_to_non_empty(&env::var(variable).ok()?)
}

fn trim_to_non_empty(text: &str) -> Option<String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(String::from)
}
