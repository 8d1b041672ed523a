//! Whether a run fits in memory.

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use sysinfo::System;

/// Refuses to take `more` bytes beside those that are `held`, if they cannot be had. The error ends with `remedy`.
pub fn check(held: u64, more: u64, remedy: &str) -> Result<()> {
    let needed = HumanBytes(held + more);
    if let Some(total_bytes) = get_total_memory()
        && needed.0 > total_bytes
    {
        bail!("this run needs {needed} of memory, and the machine has {}: {remedy}", HumanBytes(total_bytes));
    }
    // Reserving touches no page, and finds a limit on the address space.
    if Vec::<u8>::new().try_reserve_exact(more.try_into().unwrap_or(usize::MAX)).is_err() {
        bail!("this run needs {needed} of memory, which the system does not grant: {remedy}");
    }
    Ok(())
}

/// Returns the memory of the cgroup or the machine in bytes, or `None` on a system that sysinfo does not support.
fn get_total_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    Some(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
}
