//! Safetensors files, read in place and written as a stream.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use alloc::{format, vec};

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype as Type, SafeTensors};

use super::error::{FileError, damaged};

/// The most bytes of JSON, in a header or in a file of its own. Parsing can take twenty times as much memory.
pub const LONGEST_JSON: usize = 32 << 20;

/// A tensor as a file has it.
pub struct Entry<'a> {
    pub kind: Type,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
    /// Removing it from the map instead would cost a browser 2 KB of code.
    is_taken: bool,
}

/// The tensors of one or more files, which are taken as they find their places.
#[derive(Default)]
pub struct Entries<'a>(pub BTreeMap<String, Entry<'a>>);

impl<'a> Entries<'a> {
    /// Adds the tensors of a file, which must fill it and not overlap. Returns its header.
    pub fn add(&mut self, file: &'a [u8], rename: impl Fn(&str) -> &str) -> Result<Metadata, FileError> {
        if file.starts_with(b"version https://git-lfs") {
            return Err(FileError::NotSafetensors("it is a pointer of Git LFS: run `git lfs pull`".into()));
        }
        let claimed = file.first_chunk().map_or(0, |len| u64::from_le_bytes(*len));
        if claimed > LONGEST_JSON as u64 {
            return Err(FileError::NotSafetensors(format!(
                "its header claims {claimed} bytes, and 32 MiB is the most"
            )));
        }
        let (len, header) =
            SafeTensors::read_metadata(file).map_err(|error| FileError::NotSafetensors(error.to_string()))?;
        for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in header.tensors() {
            let entry =
                Entry { kind: *dtype, shape: shape.clone(), bytes: &file[8 + len..][*start..*end], is_taken: false };
            if self.0.insert(rename(&name).into(), entry).is_some() {
                return Err(damaged(format_args!("it has the tensor {name:?} twice")));
            }
        }
        Ok(header)
    }

    pub fn take(&mut self, name: &str, expected: &[usize]) -> Result<&Entry<'a>, FileError> {
        match self.take_any(name) {
            None => Err(damaged(format_args!("the tensor {name} is missing"))),
            Some(Entry { shape, .. }) if shape != expected => {
                Err(damaged(format_args!("the tensor {name} is {shape:?}, but its config says {expected:?}")))
            }
            Some(entry) => Ok(entry),
        }
    }

    /// Of any shape, if it is there.
    pub fn take_any(&mut self, name: &str) -> Option<&Entry<'a>> {
        let entry = self.0.get_mut(name)?;
        entry.is_taken = true;
        Some(entry)
    }

    /// Refuses any that are left.
    pub fn finish(self) -> Result<(), FileError> {
        let left_over = self.0.iter().find(|(_, entry)| !entry.is_taken).map(|(name, _)| name);
        left_over.map_or(Ok(()), |name| Err(damaged(format_args!("its config has no place for the tensor {name:?}"))))
    }
}

/// The start of a safetensors file with one metadata key. The bytes of the tensors must follow, in this order.
pub fn safetensors_header(
    (key, value): (&str, String),
    tensors: impl IntoIterator<Item = (String, Type, Vec<usize>)>,
) -> Result<Vec<u8>, FileError> {
    let mut end = 0;
    let tensors = tensors.into_iter().map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * (dtype.bitsize() / 8);
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let header =
        Metadata::new(Some([(key.into(), value)].into_iter().collect()), tensors.collect()).map_err(damaged)?;
    let mut json = serde_json::to_vec(&header).map_err(damaged)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() > LONGEST_JSON {
        return Err(FileError::Unsupported("a header of more than 32 MiB".into()));
    }
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}

/// A vector has one dimension.
pub fn shape(tensor: crate::Tensor) -> Vec<usize> {
    if tensor.is_two_dimensional() { vec![tensor.rows, tensor.columns] } else { vec![tensor.columns] }
}
