//! C's pointers as references. That they are valid is the promise that the header asks for.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::error::{Failure, bad_argument};

pub fn given<T>(pointer: Option<T>) -> Result<T, Failure> {
    pointer.ok_or_else(|| bad_argument("a pointer is null"))
}

/// Writes an output that the caller may have no use for.
pub fn give<T>(to: Option<&mut MaybeUninit<T>>, value: T) {
    to.map(|to| to.write(value));
}

/// # Safety
/// It must be null, or end in a zero and outlive the call.
pub unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str, Failure> {
    // SAFETY: the caller vouches for it.
    let text = given((!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }))?;
    text.to_str().map_err(|_| bad_argument("a text is not UTF-8"))
}

/// # Safety
/// It must be null, or point to `len` bytes that outlive the call.
pub unsafe fn bytes<'a>(pointer: *const u8, len: usize) -> Result<&'a [u8], Failure> {
    // SAFETY: the caller vouches for it.
    given((!pointer.is_null()).then(|| unsafe { std::slice::from_raw_parts(pointer, len) }))
}

/// # Safety
/// It must be null, or point to room for `len` bytes that nothing else uses during the call.
pub unsafe fn buffer<'a>(pointer: *mut u8, len: usize) -> Result<&'a mut [u8], Failure> {
    given((!pointer.is_null()).then_some(()))?;
    // SAFETY: the caller vouches for the room, which is cleared first because a slice must hold values.
    unsafe {
        pointer.write_bytes(0, len);
        Ok(std::slice::from_raw_parts_mut(pointer, len))
    }
}
