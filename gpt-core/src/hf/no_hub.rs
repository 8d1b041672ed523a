//! The hub, in a build that cannot reach it.

use crate::file::open::Find;
use crate::{FileError, ModelFiles};

pub fn fetch(
    _repository: &str,
    _gather: &dyn Fn(Find) -> Result<ModelFiles, FileError>,
) -> Result<ModelFiles, FileError> {
    Err(FileError::Download("this program was built without the `hub` feature: name a folder instead".into()))
}
