//! Loads the CUDA driver and queries its devices.
#![allow(unsafe_code)]

use core::ffi::CStr;
use std::format;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::driver::{Context, Handle, call};
use super::{Card, CudaError, Result};

fn is_driver_installed() -> bool {
    // `is_culib_present` unloads the library again, so each call would run its initializers.
    // SAFETY: loading NVIDIA's library runs only its own initializers.
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    *IS_INSTALLED
}

/// Returns the CUDA version that the driver supports, as 1000 × major + 10 × minor. It does not initialize the driver.
pub fn get_cuda_version() -> Result<i32> {
    if !is_driver_installed() {
        return Err(CudaError("the NVIDIA driver is not installed: libcuda cannot be loaded".into()));
    }
    call!(cuDriverGetVersion(out))
}

/// Initializes the driver, and returns the number of its devices.
pub fn count_devices() -> Result<usize> {
    let version = get_cuda_version()?;
    call!(cuInit(0))?;
    if version < 12_000 {
        let major = version / 1000;
        return Err(CudaError(format!(
            "the NVIDIA driver is too old: it is for CUDA {major}; install one for CUDA 12 or later"
        )));
    }
    call!(cuDeviceGetCount(out)).map(|count| count as usize)
}

/// Returns false if there is no driver or no device. A driver that fails for another reason has a GPU to report on.
pub fn has_device() -> bool {
    const ABSENT: [CUresult; 2] = [CUresult::CUDA_ERROR_NO_DEVICE, CUresult::CUDA_ERROR_STUB_LIBRARY];
    // SAFETY: the library is installed, and 0 is the only valid flag.
    is_driver_installed() && !ABSENT.contains(&unsafe { sys::cuInit(0) })
}

fn get_device(index: usize) -> Result<sys::CUdevice> {
    let count = count_devices()?;
    if index >= count {
        return Err(CudaError(format!("there is no cuda:{index}: the NVIDIA driver finds {count}, counted from 0")));
    }
    call!(cuDeviceGet(out, index as i32))
}

/// Returns the UUID of the device at `index`. It creates no context.
pub fn read_uuid(index: usize) -> Result<[u8; 16]> {
    let device = get_device(index)?;
    call!(cuDeviceGetUuid_v2(out, device)).map(|uuid| bytemuck::cast(uuid.bytes))
}

/// Queries the device at `index`, and creates its context if `validate` accepts its name and compute capability.
pub fn open_device(index: usize, validate: impl FnOnce(&str, u32) -> Result<()>) -> Result<Card> {
    let device = get_device(index)?;
    let mut name = [0_u8; 256];
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    let attribute = |attribute| call!(cuDeviceGetAttribute(out, attribute, device)).map(i32::cast_unsigned);
    let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    validate(&name, capability)?;
    Ok(Card {
        index,
        name: name.into(),
        capability,
        memory: call!(cuDeviceTotalMem_v2(out, device))? as u64,
        processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        max_shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        context: Context(Handle(call!(cuDevicePrimaryCtxRetain(out, device))?)),
    })
}
