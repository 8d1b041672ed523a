//! The directories in which NVIDIA's user-space libraries are installed.

use std::path::{Path, PathBuf};
use std::vec::Vec;
use std::{env, fs};

/// If this variable is set, its directories are the only ones searched.
pub const OVERRIDE_VARIABLE: &str = "GPT_CUDA_LIBRARY_PATH";

/// Where a toolkit, a conda environment or a wheel's package keeps shared libraries.
const LIBRARY_SUBDIRECTORIES: &[&str] =
    if cfg!(windows) { &["bin", "bin/x64", "bin/x86_64", "Library/bin"] } else { &["lib64", "lib"] };

/// Returns the directories to search, in order: those that the environment names, then the usual installations.
pub fn list_library_directories() -> Vec<PathBuf> {
    if is_overridden() {
        return split_variable(OVERRIDE_VARIABLE);
    }
    let mut directories = split_variable(if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" });
    let mut roots = Vec::from_iter(["CUDA_PATH", "CUDA_HOME"].into_iter().flat_map(split_variable));
    roots.extend(list_site_packages().iter().flat_map(|packages| list_children(&packages.join("nvidia"), "")));
    roots.extend(split_variable("CONDA_PREFIX"));
    if cfg!(unix) {
        roots.push("/usr/local/cuda".into());
        roots.extend(list_children(Path::new("/usr/local"), "cuda-"));
    }
    directories.extend(roots.iter().flat_map(|root| LIBRARY_SUBDIRECTORIES.iter().map(|name| root.join(name))));
    directories
}

pub fn is_overridden() -> bool {
    !split_variable(OVERRIDE_VARIABLE).is_empty()
}

/// Finds pip's installation directories from the layout of Python's prefixes, since starting Python is slow.
fn list_site_packages() -> Vec<PathBuf> {
    let mut prefixes = Vec::from_iter(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().flat_map(split_variable));
    for directory in split_variable("PATH") {
        let Some(parent) = directory.parent() else { continue };
        if directory.ends_with("shims") {
            // pyenv puts only forwarding scripts on PATH.
            prefixes.extend(list_children(&parent.join("versions"), ""));
        } else if directory.join("python.exe").is_file() {
            prefixes.extend([directory.clone(), parent.into()]);
        } else if directory.join("python3").is_file() {
            prefixes.push(parent.into());
        }
    }

    let mut libraries = Vec::new();
    if cfg!(windows) {
        libraries.extend(prefixes.iter().map(|prefix| prefix.join("Lib")));
        libraries.extend(dirs::data_dir().iter().flat_map(|data| list_children(&data.join("Python"), "Python3")));
    } else {
        // `pip install --user`, and Debian's pip, install outside the interpreter's prefix.
        prefixes.extend(dirs::home_dir().map(|home| home.join(".local")));
        prefixes.push("/usr/local".into());
        libraries.extend(prefixes.iter().flat_map(|prefix| list_children(&prefix.join("lib"), "python3")));
    }
    let mut directories = split_variable("PYTHONPATH");
    directories
        .extend(libraries.iter().flat_map(|path| ["site-packages", "dist-packages"].map(|name| path.join(name))));
    directories
}

/// Skips relative entries, so that no library is loaded from the working directory.
fn split_variable(name: &str) -> Vec<PathBuf> {
    env::split_paths(&env::var_os(name).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}

/// Returns the entries of `directory` whose names start with `prefix`, sorted so that every run picks the same one.
fn list_children(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let matches = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut children = Vec::from_iter(matches.map(|entry| entry.path()));
    children.sort_by(|left, right| right.cmp(left));
    children
}
