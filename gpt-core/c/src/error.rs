//! Errors as codes with a message, and the one place where a panic is stopped.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpt_core::{Error, FileError};

/// What went wrong. `gpt_error_message` says more.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum GptError {
    /// Nothing did.
    None,
    /// A pointer is null, a text is not UTF-8, or a number is out of its range.
    Argument,
    /// The model cannot be read.
    Model,
    /// The text has characters that the model does not know.
    UnknownCharacters,
    /// The system does not grant the memory.
    Memory,
    /// The buffer is too short.
    Buffer,
    /// The bytes are no saved speaker of this model, window and cache.
    Saved,
    /// A fault of this library. Free the generator.
    Internal,
}

pub struct Failure(GptError, String);

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

pub fn bad_argument(reason: impl Display) -> Failure {
    Failure(GptError::Argument, reason.to_string())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Image(_) | Error::Config(_) => GptError::Model,
            Error::UnknownCharacters(_) => GptError::UnknownCharacters,
            Error::OutOfMemory(_) => GptError::Memory,
            Error::Buffer { .. } => GptError::Buffer,
            Error::Saved(_) => GptError::Saved,
            _ => GptError::Argument,
        };
        Self(code, error.to_string())
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Self {
        let code = if matches!(error, FileError::OutOfMemory(_)) { GptError::Memory } else { GptError::Model };
        Self(code, format!("cannot load the model: {error}"))
    }
}

pub fn guarded(work: impl FnOnce() -> Result<(), Failure>) -> GptError {
    let panicked = |_| Err(Failure(GptError::Internal, "the library has a fault".into()));
    let Err(Failure(code, message)) = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked) else {
        return GptError::None;
    };
    // A thread that is ending has nowhere to keep it.
    MESSAGE.try_with(|kept| kept.replace(CString::new(message.replace('\0', "")).unwrap_or_default())).ok();
    code
}

/// The message of this thread's last error. It lasts until the thread's next one.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_error_message() -> *const c_char {
    MESSAGE.try_with(|kept| kept.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
