//! Turns records (JSON Lines, a JSON array or CSV) into text, through a template.

use std::borrow::Cow;
use std::fmt;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Text with fields in braces, such as `{author}: {text}`. It knows `{{`, `}}`, `\n`, `\t` and `\\`.
#[derive(Clone, Debug)]
pub struct Template {
    /// Each field, with the text before it.
    fields: Vec<(String, String)>,
    end: String,
}

impl FromStr for Template {
    type Err = anyhow::Error;

    fn from_str(template: &str) -> Result<Self> {
        const ESCAPES: [(&str, char); 5] = [("{{", '{'), ("}}", '}'), ("\\n", '\n'), ("\\t", '\t'), ("\\\\", '\\')];
        let template = gpt_core::normalize(template);
        let (mut fields, mut text, mut rest) = (Vec::new(), String::new(), &*template);
        while let Some(first) = rest.chars().next() {
            if let Some((after, meant)) =
                ESCAPES.iter().find_map(|(escape, meant)| Some((rest.strip_prefix(escape)?, meant)))
            {
                text.push(*meant);
                rest = after;
            } else if first == '{' {
                let (name, after) =
                    rest[1..].split_once('}').context("a { is not closed; write {{ for the character")?;
                fields.push((std::mem::take(&mut text), name.trim().to_owned()));
                rest = after;
            } else {
                text.push(first);
                rest = &rest[first.len_utf8()..];
            }
        }
        ensure!(!fields.is_empty(), "it names no field, as '{{text}}' would");
        Ok(Self { fields, end: text })
    }
}

impl Template {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(_, name)| name.as_str())
    }

    /// `value` is given each field's index and name.
    pub(super) fn fill<'a>(&self, value: impl Fn(usize, &str) -> Result<Cow<'a, str>>) -> Result<String> {
        let mut text = String::new();
        for (index, (before, name)) in self.fields.iter().enumerate() {
            text.extend([before, &*value(index, name)?]);
        }
        Ok(text + &self.end)
    }

    /// A name with dots, such as `user.name`, also reaches into objects and arrays.
    fn fill_from_json(&self, record: &Value) -> Result<String> {
        ensure!(record.is_object(), "the record is not an object");
        self.fill(|_, name| {
            match record.get(name).or_else(|| record.pointer(&format!("/{}", name.replace('.', "/")))) {
                Some(Value::String(text)) => Ok(text.into()),
                Some(value @ (Value::Number(_) | Value::Bool(_))) => Ok(value.to_string().into()),
                Some(Value::Null) => bail!("the field {name:?} is null"),
                Some(_) => bail!("the field {name:?} is not text or a number"),
                None => bail!("the record has no field {name:?}"),
            }
        })
    }
}

/// Gives `add` the text of each record. The file's extension or else its first character tells its kind.
pub fn read(mut text: impl BufRead, path: &Path, template: &Template, add: impl FnMut(&str)) -> Result<()> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match (extension.as_str(), text.fill_buf()?.trim_ascii_start().first()) {
        (_, None) => Ok(()),
        ("csv" | "tsv", _) => super::table::read(text, template, add),
        (_, Some(b'[')) => {
            let mut json = serde_json::Deserializer::from_reader(BufReader::new(text));
            json.deserialize_seq(&mut JsonArray { template, add })?;
            Ok(json.end()?)
        }
        ("json" | "jsonl" | "ndjson", _) | (_, Some(b'{')) => read_json_lines(text, template, add),
        _ => super::table::read(text, template, add),
    }
}

fn read_json_lines(text: impl BufRead, template: &Template, mut add: impl FnMut(&str)) -> Result<()> {
    for (number, line) in (1_u64..).zip(text.lines()) {
        let line = line?;
        if !line.trim().is_empty() {
            // The parser sees one line, so its own line number would mislead.
            let record = serde_json::from_str(&line).map_err(|error| anyhow!(error.to_string().replace("line 1 ", "")));
            add(&record
                .and_then(|record| template.fill_from_json(&record))
                .with_context(|| format!("line {number}"))?);
        }
    }
    Ok(())
}

/// Visits an array, and then each of its records. A fault is raised from inside its record, where the parser adds
/// the line that it stands on.
struct JsonArray<'a, F> {
    template: &'a Template,
    add: F,
}

impl<'de, F: FnMut(&str)> Visitor<'de> for &mut JsonArray<'_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut records: A) -> Result<(), A::Error> {
        while records.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<(), A::Error> {
        let record = Value::deserialize(MapAccessDeserializer::new(fields))?;
        (self.add)(&self.template.fill_from_json(&record).map_err(A::Error::custom)?);
        Ok(())
    }
}

impl<'de, F: FnMut(&str)> DeserializeSeed<'de> for &mut JsonArray<'_, F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, record: D) -> Result<(), D::Error> {
        record.deserialize_map(self)
    }
}
