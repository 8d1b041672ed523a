//! The calls to the CUDA driver. All of them exist since CUDA 12.0, which matters since cudarc panics at a missing one.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_void};
use core::ptr::null_mut;
use std::ffi::CString;
use std::format;
use std::sync::{Mutex, PoisonError};
use std::vec::Vec;

use cudarc::driver::sys::{self, CUresult};

use super::launch::{Kernel, Launch};
use super::{Card, CudaError, Result};

pub fn check(name: &str, result: CUresult) -> Result<()> {
    result.result().map_err(|error| {
        let reason = error.error_string().map_or("unknown error".into(), CStr::to_string_lossy);
        CudaError(match result {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => "the GPU has too little free memory".into(),
            CUresult::CUDA_ERROR_NO_DEVICE => "the NVIDIA driver finds no GPU".into(),
            _ => format!("the GPU failed in {name}: {reason} (error {})", result as u32),
        })
    })
}

/// Calls the driver. With `out` as the first argument, it gives what the driver wrote there.
macro_rules! call {
    ($name:ident(out $(, $argument:expr)*)) => {{
        let mut out = core::mem::MaybeUninit::uninit();
        // SAFETY: on success the driver has written it.
        call!($name(out.as_mut_ptr() $(, $argument)*)).map(|()| unsafe { out.assume_init() })
    }};
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: `start` has found the library. Each handle is owned by a value of this file that is still alive,
        // and each pointer to the host is to as much memory as the call is told. The driver checks the card's addresses.
        $crate::cuda::driver::check(stringify!($name), unsafe { cudarc::driver::sys::$name($($argument),*) })
    };
}

pub(super) use call;

/// Names something of NVIDIA's libraries.
#[derive(Debug)]
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver's and cuBLASLt's objects may be used from any thread on which their context is current.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above; they lock what they share.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

/// A card's primary context. It takes a good part of a second to make, so it is kept until the process ends.
#[derive(Clone, Copy, Debug)]
pub struct Context(pub Handle<sys::CUctx_st>);

impl Context {
    /// A thread must do this before any other call.
    pub fn enter(self) -> Result<()> {
        call!(cuCtxSetCurrent(self.0.0))
    }

    pub fn free_memory(self) -> Result<u64> {
        let mut total = 0;
        self.enter().and_then(|()| call!(cuMemGetInfo_v2(out, &mut total))).map(|free| free as u64)
    }
}

/// Memory that was given up, which queued work may still use.
pub struct Heap {
    context: Context,
    given_up: Mutex<Vec<u64>>,
}

impl Heap {
    pub fn new(context: Context) -> Self {
        Self { context, given_up: Mutex::default() }
    }

    /// Zeros, for all that comes later on `stream`.
    pub fn take(&self, bytes: usize, stream: &Stream) -> Result<u64> {
        let address = call!(cuMemAlloc_v2(out, bytes))?;
        call!(cuMemsetD8Async(address, 0, bytes, stream.0.0)).map(|()| address)
    }

    pub fn give_up(&self, address: u64) {
        self.given_up.lock().unwrap_or_else(PoisonError::into_inner).push(address);
    }

    /// It frees the memory once `finish` has waited for all work.
    pub fn collect(&self, finish: impl FnOnce() -> Result<()>) -> Result<()> {
        let given_up = core::mem::take(&mut *self.given_up.lock().unwrap_or_else(PoisonError::into_inner));
        if !given_up.is_empty() {
            finish()?;
        }
        given_up.into_iter().try_for_each(|address| call!(cuMemFree_v2(address)))
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.collect(|| self.context.enter()).ok();
    }
}

/// Defines the owner of a handle.
macro_rules! owner {
    ($($name:ident($target:ty), $destroy:ident;)*) => {$(
        pub struct $name(pub Handle<$target>);

        impl Drop for $name {
            fn drop(&mut self) {
                call!($destroy(self.0.0)).ok();
            }
        }
    )*};
}

owner! {
    Stream(sys::CUstream_st), cuStreamDestroy_v2;
    Event(sys::CUevent_st), cuEventDestroy_v2;
    Graph(sys::CUgraphExec_st), cuGraphExecDestroy;
    Library(sys::CUmod_st), cuModuleUnload;
    Pinned(c_void), cuMemFreeHost;
}

impl Event {
    pub fn new() -> Result<Self> {
        call!(cuEventCreate(out, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)).map(Handle).map(Self)
    }
}

/// A loaded kernel. It is valid as long as its library.
#[derive(Clone, Copy)]
pub struct Function {
    handle: Handle<sys::CUfunc_st>,
    shared_bytes: u32,
}

impl Library {
    /// `cubin` must be whole, since the driver takes no length.
    pub fn load(cubin: &[u8]) -> Result<Self> {
        call!(cuModuleLoadData(out, cubin.as_ptr().cast())).map(Handle).map(Self)
    }

    pub fn load_function(&self, kernel: Kernel, card: &Card) -> Result<Function> {
        let handle = Handle(call!(cuModuleGetFunction(out, self.0.0, kernel.name.as_ptr()))?);
        if !kernel.has_dynamic_shared {
            return Ok(Function { handle, shared_bytes: 0 });
        }
        let symbol = CString::new([kernel.name.to_bytes(), b"_shared_bytes"].concat()).expect("a name has no NUL");
        let address = call!(cuModuleGetGlobal_v2(out, null_mut(), self.0.0, symbol.as_ptr()))?;
        let mut shared_bytes = 0_u32;
        call!(cuMemcpyDtoH_v2((&raw mut shared_bytes).cast(), address, size_of::<u32>()))?;
        if shared_bytes as usize > card.max_shared_bytes {
            let (name, limit) = (kernel.name, card.max_shared_bytes);
            return Err(CudaError(format!(
                "{name:?} needs {shared_bytes} bytes of shared memory, and {card} has {limit}"
            )));
        }
        // The default limit is 48 KB.
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        call!(cuFuncSetAttribute(handle.0, limit, shared_bytes as i32)).map(|()| Function { handle, shared_bytes })
    }
}

impl Stream {
    pub fn new() -> Result<Self> {
        call!(cuStreamCreate(out, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)).map(Handle).map(Self)
    }

    /// Graphs take programmatic dependent launches from CUDA 12.3 on.
    pub fn can_capture_dependent_launch(&self) -> Result<bool> {
        call!(cuDriverGetVersion(out)).map(|version| version >= 12_030)
    }

    /// With `may_overlap`, it is a programmatic dependent launch: it may start before the previous kernel has ended.
    pub fn launch(&self, function: Function, launch: &Launch, may_overlap: bool) -> Result<()> {
        let parameters = launch.encode_parameters();
        let mut parameter_bytes = parameters.len();
        let mut extra: [*mut c_void; 5] = [
            sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as _,
            parameters.as_ptr() as _,
            sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as _,
            (&raw mut parameter_bytes).cast(),
            sys::CU_LAUNCH_PARAM_END_AS_INT as _,
        ];
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; _],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes,
            hStream: self.0.0,
            attrs: &raw mut overlap,
            numAttrs: may_overlap.into(),
        };
        call!(cuLaunchKernelEx(&config, function.handle.0, null_mut(), extra.as_mut_ptr()))
    }

    /// Makes a graph of what `work` puts on this stream, and runs none of it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // In this mode, other threads stay free to use the driver.
        call!(cuStreamBeginCapture_v2(self.0.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let (captured, mut graph) = (work(), null_mut());
        captured.and(call!(cuStreamEndCapture(self.0.0, &mut graph)))?;
        let instance = call!(cuGraphInstantiateWithFlags(out, graph, 0)).map(Handle).map(Graph);
        call!(cuGraphDestroy(graph)).and(instance)
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.0.0, self.0.0))
    }

    pub fn finish(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.0.0))
    }
}

/// Pinned host memory, which the device copies by itself. So an upload need not wait for earlier work.
pub struct StagingBuffer {
    memory: Pinned,
    capacity: usize,
    /// Recorded after the last upload.
    uploaded: Event,
}

impl StagingBuffer {
    pub fn new(capacity: usize) -> Result<Self> {
        Ok(Self { memory: Pinned(Handle(call!(cuMemAllocHost_v2(out, capacity))?)), capacity, uploaded: Event::new()? })
    }

    /// It waits only until the device has copied what was sent before.
    pub fn send(&mut self, to: u64, bytes: &[u8], stream: &Stream) -> Result<()> {
        assert!(bytes.len() <= self.capacity);
        call!(cuEventSynchronize(self.uploaded.0.0))?;
        // SAFETY: `bytes` fit, and the device has stopped reading the memory.
        unsafe { self.memory.0.0.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        call!(cuMemcpyHtoDAsync_v2(to, self.memory.0.0, bytes.len(), stream.0.0))?;
        call!(cuEventRecord(self.uploaded.0.0, stream.0.0))
    }

    /// It waits for all work on `stream`, which must be the stream that [`Self::send`] is given.
    pub fn receive(&mut self, to: &mut [u8], mut from: u64, stream: &Stream) -> Result<()> {
        if to.is_empty() {
            return stream.finish();
        }
        for chunk in to.chunks_mut(self.capacity) {
            call!(cuMemcpyDtoHAsync_v2(self.memory.0.0, from, chunk.len(), stream.0.0))?;
            stream.finish()?;
            // SAFETY: the device has written so many bytes, and has stopped.
            unsafe { self.memory.0.0.cast::<u8>().copy_to_nonoverlapping(chunk.as_mut_ptr(), chunk.len()) };
            from += chunk.len() as u64;
        }
        Ok(())
    }
}
