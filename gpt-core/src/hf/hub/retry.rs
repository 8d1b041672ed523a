//! Repeats a request after a transient failure.

use alloc::format;
use core::time::Duration;
use std::time::SystemTime;

use indicatif::ProgressBar;
use ureq::http::{HeaderMap, StatusCode};

use super::error::HubError;

pub const MAX_ATTEMPTS: u32 = 5;
const INITIAL_DELAY: Duration = Duration::from_millis(500);
/// The length of the hub's rate limit window. A longer delay is reported instead of slept.
const MAX_DELAY: Duration = Duration::from_mins(5);

/// Calls `request` up to `max_attempts` times, with exponential backoff or the delay that the server asks for.
pub fn run_with_retries<T>(max_attempts: u32, mut request: impl FnMut() -> Result<T, HubError>) -> Result<T, HubError> {
    for retry_index in 0..max_attempts - 1 {
        let error = match request() {
            Err(error) if error.is_transient() => error,
            result => return result,
        };
        let delay = match error {
            HubError::Status { retry_after: Some(delay), .. } => delay,
            _ => INITIAL_DELAY * (1 << retry_index),
        };
        if delay > MAX_DELAY {
            return Err(error);
        }
        let spinner = ProgressBar::new_spinner();
        spinner.set_message(format!("retrying: {error}"));
        std::thread::sleep(delay);
        spinner.finish_and_clear();
    }
    request()
}

/// Reads `Retry-After`, in seconds or as a date, or the hub's `RateLimit: "api";r=0;t=55`.
pub fn parse_retry_delay(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let get_header = |name| headers.get(name)?.to_str().ok();
    let parse_seconds = |text: &str| text.parse().ok().map(Duration::from_secs);
    if let Some(text) = get_header("retry-after") {
        return parse_seconds(text)
            .or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok());
    }
    // Other responses carry `RateLimit` too, while the quota lasts.
    let rate_limit = get_header("ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS)?;
    parse_seconds(rate_limit.split(';').find_map(|parameter| parameter.trim().strip_prefix("t="))?)
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn parse_header(status: u16, name: &'static str, value: &str) -> Option<u64> {
        let mut headers = HeaderMap::new();
        headers.insert(name, value.parse().unwrap());
        parse_retry_delay(StatusCode::from_u16(status).unwrap(), &headers).map(|delay| delay.as_secs())
    }

    #[test]
    fn parses_each_form_of_retry_delay() {
        assert_eq!(parse_header(503, "retry-after", "7"), Some(7));
        assert_matches!(parse_header(503, "retry-after", "Fri, 31 Dec 9999 23:59:59 GMT"), Some(1_000_000..));
        assert_eq!(parse_header(503, "retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), None);
        assert_eq!(parse_header(503, "retry-after", "soon"), None);
        assert_eq!(parse_header(429, "ratelimit", "\"api\";r=0;t=55"), Some(55));
        assert_eq!(parse_header(503, "ratelimit", "\"api\";r=9;t=55"), None);
    }
}
