//! `gpt-run info`.

use std::io::Write;

use anyhow::Result;
use gpt_core::{Choice, Description, Generator, Options, Vocabulary};
use serde::Serialize;
use serde_json::{Value, json};

use crate::flags::InfoFlags;

#[derive(Serialize)]
struct Info {
    parameters: usize,
    dtype: &'static str,
    /// Whether it was trained on a list with one item a line.
    lines: bool,
    config: gpt_core::Config,
    tokenizer: Value,
    training: Value,
    memory: Memory,
}

#[derive(Serialize)]
struct Memory {
    /// Shared by all generators.
    image_bytes: usize,
    generator_bytes: usize,
}

pub fn info(flags: &InfoFlags, out: &mut impl Write) -> Result<()> {
    let (description, image) = crate::load(&flags.model, |file| Ok((file.description().clone(), file.image()?)))?;
    let model = image.model();
    let generator_bytes = size_of::<f32>() * Generator::memory_len(model.config(), &Options::default());
    let memory = Memory { image_bytes: image.as_bytes().len(), generator_bytes };
    let Description { config, tokenizer, items, training } = description;
    let tokenizer = match tokenizer {
        Vocabulary::Char { .. } => serde_json::to_value(tokenizer)?,
        Vocabulary::Bpe(bpe) => json!({
            "kind": "bpe", "tokens": bpe.tokens.len(), "merges": bpe.merges.len(), "added": bpe.added.len(),
            "start": bpe.start, "ends": bpe.ends, "chat": bpe.chat_template.is_some(),
        }),
    };
    let (parameters, dtype, lines) = (model.parameters(), model.dtype().name(), items.is_some());
    let info = Info { parameters, dtype, lines, config, tokenizer, training, memory };
    let json = serde_json::to_string(&info)?;
    if flags.json {
        writeln!(out, "{json}")?
    } else {
        outline(&serde_json::from_str(&json)?, 0, out)?
    }
    Ok(())
}

/// Prints an object's fields a line each, with those of inner objects indented.
fn outline(object: &Value, indent: usize, out: &mut impl Write) -> std::io::Result<()> {
    for (name, value) in object.as_object().into_iter().flatten() {
        let label = format!("{:indent$}{}", "", name.escape_debug());
        match value {
            Value::Null => {}
            Value::Object(_) => writeln!(out, "{label}").and_then(|()| outline(value, indent + 2, out))?,
            Value::String(text) => writeln!(out, "{label:24}{}", text.escape_debug())?,
            Value::Array(items) if !items.is_empty() && items.iter().all(Value::is_string) => {
                writeln!(out, "{label:24}{:?}", String::from_iter(items.iter().filter_map(Value::as_str)))?;
            }
            _ => writeln!(out, "{label:24}{value}")?,
        }
    }
    Ok(())
}
