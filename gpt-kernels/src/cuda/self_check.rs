//! Compares a GPU's results with the CPU's before its first use, and caches the verdict.

use std::string::String;
use std::{format, fs};

use super::disk_cache::CacheEntry;
use super::nvrtc::Nvrtc;
use super::{Card, CudaError, compile, discovery};

/// The result of a self-check that ran to its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The GPU agrees with the CPU.
    Passed,
    /// Names the result that differs, and by how much.
    Failed(String),
}

impl Verdict {
    /// Passes if the L2 norm of `actual − expected` is at most `tolerance` times that of `expected`. NaN fails.
    pub fn compare(name: &str, actual: &[f32], expected: &[f32], tolerance: f64) -> Self {
        assert_eq!(actual.len(), expected.len(), "{name}");
        let differences = actual.iter().zip(expected).map(|(actual, expected)| actual - expected);
        let error = compute_norm(differences);
        let norm = compute_norm(expected.iter().copied());
        if error <= tolerance * norm {
            return Self::Passed;
        }
        Self::Failed(format!("the relative error of {name} is {:.1e}, and the tolerance {tolerance:.0e}", error / norm))
    }
}

fn compute_norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

impl Card {
    /// Runs `check`, unless its verdict is cached for this device, driver, NVRTC and kernel sources.
    ///
    /// `check_name` must tell apart all checks that can have different verdicts.
    ///
    /// # Errors
    /// If the verdict is a failure, or `check` returns an error. Such an error may be transient, as a lack of memory
    /// is, so it is not cached.
    pub fn run_self_check<E: From<CudaError>>(
        &self,
        check_name: &str,
        check: impl FnOnce() -> Result<Verdict, E>,
    ) -> Result<(), E> {
        let device = (discovery::read_uuid(self.index)?, &self.name, self.capability);
        // The driver's API has only its CUDA version, which many of its releases share.
        let driver = (discovery::get_cuda_version()?, fs::read_to_string("/proc/driver/nvidia/version").ok());
        let nvrtc = Nvrtc::find_for_driver(self.capability)?;
        let kernels = (env!("CARGO_PKG_VERSION"), &nvrtc.version, compile::hash_sources()?);
        let entry = CacheEntry::new((check_name, device, driver, kernels), "verdict");

        // The cached text is the failure's description, and empty for a pass.
        let failure = match entry.as_ref().and_then(CacheEntry::read) {
            Some(cached) => String::from_utf8_lossy(&cached).into_owned(),
            None => {
                let failure = match check()? {
                    Verdict::Passed => String::new(),
                    Verdict::Failed(description) => description,
                };
                entry.as_ref().inspect(|entry| entry.write(failure.as_bytes()));
                failure
            }
        };
        if failure.is_empty() {
            return Ok(());
        }
        let retry = entry.map(|entry| format!(", or delete {} to check again", entry.path.display()));
        Err(E::from(CudaError(format!(
            "{self} failed its self-check against the CPU: {failure}. Update the NVIDIA driver and NVRTC{}",
            retry.unwrap_or_default()
        ))))
    }
}
