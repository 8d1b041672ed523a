//! Selects an NVRTC that suits the driver and the device, and calls it.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::string::{String, ToString};
use std::sync::{Arc, Mutex, PoisonError};
use std::vec::Vec;
use std::{format, vec};

use super::libraries::{SharedLibrary, define_api};
use super::search_path::OVERRIDE_VARIABLE;
use super::{CudaError, Result, discovery};

const FILE_NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
};
const MIN_MAJOR_VERSION: i32 = 12;

type Program = *mut c_void;
type Strings = *const *const c_char;

define_api!(Api {
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcGetErrorString(c_int) -> *const c_char;
    nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
    nvrtcCompileProgram(Program, c_int, Strings) -> c_int;
    nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    nvrtcGetProgramLog(Program, *mut u8) -> c_int;
    nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    nvrtcDestroyProgram(*mut Program) -> c_int;
});

/// The name and the text of a source file.
pub struct SourceFile<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    pub log: String,
}

/// What an NVRTC must suit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    capability: u32,
    /// The driver's major CUDA version. It refuses code from a later NVRTC.
    driver_major: Option<i32>,
}

/// An NVRTC that compiles for one compute capability. Several threads may compile at once.
pub struct Nvrtc {
    /// Such as "12.8".
    pub version: String,
    /// The architecture to compile for, such as 90.
    pub architecture: u32,
    api: Api,
    _builtins: Option<SharedLibrary>,
}

impl Nvrtc {
    /// Returns the first installed NVRTC whose code for `capability` the installed driver can load.
    pub fn find_for_driver(capability: u32) -> Result<Arc<Self>> {
        Self::find(Target { capability, driver_major: Some(discovery::get_cuda_version()? / 1000) })
    }

    /// Returns the first installed NVRTC that compiles for `capability`. It needs no driver.
    pub fn find_for_capability(capability: u32) -> Result<Arc<Self>> {
        Self::find(Target { capability, driver_major: None })
    }

    fn find(target: Target) -> Result<Arc<Self>> {
        static SELECTED: Mutex<BTreeMap<Target, Result<Arc<Nvrtc>>>> = Mutex::new(BTreeMap::new());
        let mut selected = SELECTED.lock().unwrap_or_else(PoisonError::into_inner);
        selected.entry(target).or_insert_with(|| Self::search(target).map(Arc::new)).clone()
    }

    fn search(target: Target) -> Result<Self> {
        let mut rejections = Vec::new();
        for library in SharedLibrary::load_each(FILE_NAMES) {
            match Self::from_library(library, target) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(error) => rejections.push(error.to_string()),
            }
        }
        if rejections.is_empty() {
            rejections.push("NVRTC is not installed".into());
        }
        let package = if target.driver_major == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        Err(CudaError(format!(
            "{}. Run `pip install --upgrade {package}`, install the CUDA toolkit, or name the directory of a suitable \
             NVRTC in {OVERRIDE_VARIABLE}",
            rejections.join("; ")
        )))
    }

    fn from_library(library: SharedLibrary, target: Target) -> Result<Self> {
        let api = Api::load(library)?;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: it writes the two numbers.
        api.check_status(unsafe { (api.nvrtcVersion)(&mut major, &mut minor) })?;
        let version = format!("{major}.{minor}");
        let path = &api.library.path;
        let reject = |reason: String| CudaError(format!("NVRTC {version} ({}) {reason}", path.display()));
        if major < MIN_MAJOR_VERSION {
            return Err(reject(format!("is older than version {MIN_MAJOR_VERSION}")));
        }
        if let Some(driver_major) = target.driver_major.filter(|&driver_major| driver_major < major) {
            return Err(reject(format!("is newer than the NVIDIA driver, which is for CUDA {driver_major}")));
        }

        // Machine code also runs on later minor revisions of its architecture.
        let supported = api.list_architectures()?;
        let compatible_range = target.capability / 10 * 10..=target.capability;
        let compatible = supported.iter().copied().filter(|architecture| compatible_range.contains(architecture));
        let architecture = compatible.max().ok_or_else(|| {
            let capability = format_capability(target.capability);
            let supported = Vec::from_iter(supported.iter().copied().map(format_capability)).join(", ");
            reject(format!("cannot compile for compute capability {capability}, only for {supported}"))
        })?;

        // NVRTC opens this by file name at its first compilation, which fails off the loader's path unless it is loaded.
        let builtins = SharedLibrary::load(&path.with_file_name(if cfg!(windows) {
            format!("nvrtc-builtins64_{major}{minor}.dll")
        } else {
            format!("libnvrtc-builtins.so.{version}")
        }));
        Ok(Self { version, architecture, api, _builtins: builtins })
    }

    /// Compiles `source`, which may include `headers`, to machine code.
    pub fn compile(&self, source: &SourceFile, headers: &[SourceFile], options: &[String]) -> Result<Compiled> {
        let api = &self.api;
        let main = CStrings::new([source.text, source.name])?;
        let header_texts = CStrings::new(headers.iter().map(|header| header.text))?;
        let header_names = CStrings::new(headers.iter().map(|header| header.name))?;
        let options = CStrings::new(options.iter().map(String::as_str))?;
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, and both header arrays have the given length.
        api.check_status(unsafe {
            (api.nvrtcCreateProgram)(
                &mut program,
                main.pointers[0],
                main.pointers[1],
                headers.len() as c_int,
                header_texts.pointers.as_ptr(),
                header_names.pointers.as_ptr(),
            )
        })?;
        let read_output = |get_size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
                           get_bytes: unsafe extern "C" fn(Program, *mut u8) -> c_int| {
            let mut size = 0;
            // SAFETY: the program is alive.
            api.check_status(unsafe { get_size(program, &mut size) })?;
            let mut bytes = vec![0; size];
            // SAFETY: the buffer has the size that NVRTC asked for.
            api.check_status(unsafe { get_bytes(program, bytes.as_mut_ptr()) }).map(|()| bytes)
        };
        // SAFETY: the program is alive, and the array has the given length.
        let status =
            unsafe { (api.nvrtcCompileProgram)(program, options.pointers.len() as c_int, options.pointers.as_ptr()) };
        let log = read_output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).unwrap_or_default();
        let cubin = api.check_status(status).and_then(|()| read_output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN));
        // SAFETY: the program is alive, and not used again.
        unsafe { (api.nvrtcDestroyProgram)(&mut program) };

        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
        match cubin {
            Ok(cubin) => Ok(Compiled { cubin, log }),
            Err(error) => Err(CudaError(format!("cannot compile {}: {error}\n{log}", source.name))),
        }
    }
}

impl Api {
    fn check_status(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for every status.
        let reason = unsafe { CStr::from_ptr((self.nvrtcGetErrorString)(status)) };
        Err(CudaError(format!("NVRTC ({}) failed: {}", self.library.path.display(), reason.to_string_lossy())))
    }

    fn list_architectures(&self) -> Result<Vec<u32>> {
        let mut count = 0;
        // SAFETY: it writes the number.
        self.check_status(unsafe { (self.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut architectures = vec![0_u32; count as usize];
        // SAFETY: the buffer has the length that NVRTC asked for.
        self.check_status(unsafe { (self.nvrtcGetSupportedArchs)(architectures.as_mut_ptr().cast()) })?;
        Ok(architectures)
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let strings: core::result::Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
        let strings = strings.map_err(|error| CudaError(format!("invalid kernel source: {error}")))?;
        Ok(Self { pointers: strings.iter().map(|string| string.as_ptr()).collect(), _strings: strings })
    }
}

/// Formats 86 as "8.6".
pub fn format_capability(capability: u32) -> String {
    format!("{}.{}", capability / 10, capability % 10)
}
