//! `gpt-run convert`.

use std::io::{Write, stderr};

use anyhow::{Context, Result};
use gpt_core::{Destination, FileError, ModelFile, ModelFiles};

use crate::flags::{ConvertFlags, Format};

pub fn convert(ConvertFlags { model, out, dtype, format, overwrite }: &ConvertFlags) -> Result<()> {
    let files = ModelFiles::open(model).with_context(|| crate::cannot_load(model))?;
    let file = files.parse().with_context(|| crate::cannot_load(model))?;
    let (dtype, inputs) = (dtype.unwrap_or(file.dtype()), files.paths());
    let claim = || Destination::claim(out, &inputs, *overwrite);
    let write = || -> Result<Vec<_>, FileError> {
        let (_, kept) = match format {
            Format::Hf => return file.export(out, dtype, &inputs, *overwrite),
            Format::Image => claim()?.write(file.image_as(dtype)?.as_bytes())?,
            Format::Safetensors => claim()?.write_with(|to| {
                ModelFile::write(file.description(), &mut &file, dtype, &mut |bytes| Ok(to.write_all(bytes)?))
            })?,
        };
        Ok(Vec::from_iter(kept))
    };
    for kept in write().with_context(|| format!("cannot write {} from {}", out.display(), model.display()))? {
        writeln!(stderr(), "kept the earlier file as {}", kept.display())?;
    }
    Ok(())
}
