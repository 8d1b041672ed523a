//! `gpt-run MODEL [PROMPT]`.

use std::io::Write;

use anyhow::{Context, Result};

use crate::flags::GenerateFlags;
use crate::loaded::Loaded;
use crate::writer::{Style, Writer};

pub fn generate(flags: &GenerateFlags, out: &mut impl Write) -> Result<()> {
    let loaded = Loaded::open(flags.model.as_deref().context("no model is named")?, flags)?;
    let style = if flags.json { Style::Json } else { Style::Plain };
    Writer::new(&loaded, flags)?.write(&flags.prompt, &flags.settings, style, out)
}
