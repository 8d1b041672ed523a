//! Finds and loads NVIDIA's user-space libraries.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::format;
use std::path::{Path, PathBuf};
use std::string::String;
use std::sync::LazyLock;
use std::vec::Vec;

use libloading::Library;

use super::{CudaError, Result, discovery, search_path};

static DIRECTORIES: LazyLock<Vec<PathBuf>> = LazyLock::new(search_path::list_library_directories);

/// A loaded shared library.
pub struct SharedLibrary {
    /// Only a file name, if the system's loader found it.
    pub path: PathBuf,
    library: Library,
}

impl SharedLibrary {
    pub fn load(path: &Path) -> Option<Self> {
        // SAFETY: loading NVIDIA's library runs only its own initializers.
        let library = unsafe { Library::new(path) }.ok()?;
        Some(Self { path: path.into(), library })
    }

    /// Loads each installed library that has one of `file_names`, lazily and in the order of the search path.
    pub fn load_each(file_names: &[impl AsRef<Path>]) -> impl Iterator<Item = Self> {
        let mut visited = HashSet::new();
        let files = DIRECTORIES.iter().flat_map(|directory| file_names.iter().map(|name| directory.join(name)));
        let files = files.filter(move |path| path.canonicalize().is_ok_and(|target| visited.insert(target)));
        let system_names = file_names.iter().filter(|_| !search_path::is_overridden());
        files.chain(system_names.map(|name| name.as_ref().into())).filter_map(|path| Self::load(&path))
    }

    /// Returns the function `name`.
    ///
    /// # Safety
    /// `F` must be the function's pointer type, and the pointer must not be called after `self` is dropped.
    pub unsafe fn get_function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller guarantees the type and the lifetime.
        let symbol = unsafe { self.library.get::<F>(name) };
        let describe = |_| CudaError(format!("{} is too old or damaged: it has no {name}", self.path.display()));
        symbol.map(|symbol| *symbol).map_err(describe)
    }
}

/// Defines a struct of a library's C functions, whose `load` fails with the name of a missing one.
macro_rules! define_api {
    ($name:ident { $($function:ident($($parameter:ty),*) -> $output:ty;)* }) => {
        #[allow(non_snake_case)]
        struct $name {
            $($function: unsafe extern "C" fn($($parameter),*) -> $output,)*
            /// Keeps the functions loaded.
            #[allow(dead_code)]
            library: $crate::cuda::libraries::SharedLibrary,
        }

        impl $name {
            fn load(library: $crate::cuda::libraries::SharedLibrary) -> $crate::cuda::Result<Self> {
                // SAFETY: the signatures are those of the library's header, and the struct owns the library.
                unsafe { Ok(Self { $($function: library.get_function(stringify!($function))?,)* library }) }
            }
        }
    };
}

pub(super) use define_api;

/// Loads cuBLASLt for the rest of the process, and returns whether it is installed. The first call is slow.
///
/// cudarc opens it by file name alone, which the system's loader resolves to a library that is already loaded.
pub fn load_cublaslt() -> bool {
    static LIBRARY: LazyLock<Option<SharedLibrary>> = LazyLock::new(|| {
        // A library of a later major version than the driver's does not start.
        let max_major = discovery::get_cuda_version().ok()? / 1000;
        let format_name =
            |major| if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") };
        let file_names: Vec<String> = (12..=max_major.min(13)).rev().map(format_name).collect();
        // cudarc prefers the unversioned name, so loading any other beside it would be wasted.
        let unversioned = SharedLibrary::load(Path::new(&libloading::library_filename("cublasLt")));
        unversioned.or_else(|| SharedLibrary::load_each(&file_names).next())
    });
    LIBRARY.is_some()
}
