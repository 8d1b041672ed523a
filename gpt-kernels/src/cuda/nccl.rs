//! Sums over the GPUs of several processes, through NCCL.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use std::format;
use std::sync::LazyLock;

use super::driver::{Handle, Stream};
use super::libraries::{SharedLibrary, define_api};
use super::{CudaError, Result};

/// `ncclFloat32` and `ncclSum` of nccl.h.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

define_api!(Api {
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetUniqueId(*mut Invitation) -> c_int;
    ncclCommInitRank(*mut *mut c_void, c_int, Invitation, c_int) -> c_int;
    ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, *mut c_void, *mut c_void) -> c_int;
    ncclCommAbort(*mut c_void) -> c_int;
});

impl Api {
    fn get() -> Result<&'static Self> {
        static API: LazyLock<Result<Api>> = LazyLock::new(|| {
            let library = SharedLibrary::load_each(&["libnccl.so.2", "libnccl.so"]).next();
            let message = "NCCL is not installed: libnccl.so.2 cannot be loaded. Run `pip install nvidia-nccl-cu13`, \
                           or nvidia-nccl-cu12 with a driver for CUDA 12";
            Api::load(library.ok_or_else(|| CudaError(message.into()))?)
        });
        API.as_ref().map_err(Clone::clone)
    }

    fn check_status(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for every status.
        let reason = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        Err(CudaError(format!("NCCL failed: {reason}. Each rank needs a GPU of its own; NCCL_DEBUG=WARN says more")))
    }
}

/// Loads NCCL, or says how to install it.
pub fn load_nccl() -> Result<()> {
    Api::get().map(drop)
}

/// What the processes find each other by. One of them makes it, and all must have it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Invitation(pub [u8; 128]);

impl Invitation {
    /// An error, if NCCL is not installed.
    pub fn new() -> Result<Self> {
        let api = Api::get()?;
        let mut id = Self([0; _]);
        // SAFETY: `Self` has the layout of the `ncclUniqueId` that it writes.
        api.check_status(unsafe { (api.ncclGetUniqueId)(&mut id) }).map(|()| id)
    }
}

pub struct Peers {
    api: &'static Api,
    communicator: Handle<c_void>,
}

impl Peers {
    /// Returns once all `count` have come. The card's context must be current.
    pub fn meet(invitation: Invitation, index: usize, count: usize) -> Result<Self> {
        let api = Api::get()?;
        let mut communicator = null_mut();
        // SAFETY: it writes the handle.
        let status = unsafe { (api.ncclCommInitRank)(&mut communicator, count as c_int, invitation, index as c_int) };
        api.check_status(status).map(|()| Self { api, communicator: Handle(communicator) })
    }

    pub fn sum(&self, address: u64, len: usize, stream: &Stream) -> Result<()> {
        let buffer = address as *mut c_void;
        // SAFETY: the handles are alive, and the address is on the card. Summing in place is allowed.
        self.api.check_status(unsafe {
            (self.api.ncclAllReduce)(buffer, buffer, len, FLOAT32, SUM, self.communicator.0, stream.0.0.cast())
        })
    }
}

impl Drop for Peers {
    /// The stream has been waited for. Unlike `ncclCommDestroy`, this does not wait for a process that has failed.
    fn drop(&mut self) {
        // SAFETY: it is alive, and not used again.
        unsafe { (self.api.ncclCommAbort)(self.communicator.0) };
    }
}
