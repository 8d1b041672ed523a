//! `tokenizer.json`, or the older `vocab.json` and `merges.txt`, with the settings that stand beside them.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::INERT;
use super::settings::{Settings, parse, text};
use super::{Folder, names};
use crate::file::error::damaged;
use crate::{AddedToken, Bpe, FileError, Vocabulary, spell};

const MOST_TOKENS: usize = 1 << 21;
const MOST_ENDS: usize = 64;
const CLASSES: [&str; 3] = ["GPT2Tokenizer", "PreTrainedTokenizer", "TokenizersBackend"];
/// What `tokenizer_config.json` says of padding, cutting short, decoding and its own history.
const INERT_BESIDE: &str = "_* *_file *_side pad_* truncation_* max_length model_max_length model_input_names stride \
    clean_up_tokenization_spaces errors trim_offsets split_special_tokens vocab_size name_or_path backend is_local \
    local_files_only legacy use_fast";

/// The text of each added token, and whether it is special.
type Added = BTreeMap<u32, (String, bool)>;
type Ids = BTreeMap<String, u32>;
type Object = Map<String, Value>;

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair([String; 2]),
    Spaced(String),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore {
    One(i64),
    More(Vec<i64>),
}

pub fn vocabulary(folder: Folder) -> Result<Vocabulary, FileError> {
    let mut beside = Settings::read(folder, names::TOKENIZER_CONFIG)?;
    for switch in ["add_prefix_space", "add_bos_token", "add_eos_token", "do_lower_case"] {
        beside.only(switch, false)?;
    }
    // Other classes bring normalizers and patterns of their own, whatever the files say.
    if let Some(class) =
        beside.take::<String>("tokenizer_class")?.filter(|class| !CLASSES.contains(&class.trim_end_matches("Fast")))
    {
        return Err(beside.unsupported("tokenizer_class", class));
    }
    let mut listed = BTreeMap::new();
    for (id, token) in beside.take::<BTreeMap<u32, Object>>("added_tokens_decoder")?.unwrap_or_default() {
        listed.insert(id, added_token(beside.child("added_tokens_decoder", token))?);
    }
    let mut vocabulary = match folder(names::TOKENIZER) {
        Some(_) => from_json(Settings::read(folder, names::TOKENIZER)?, listed)?,
        None => from_old_files(folder, listed)?,
    };
    if let Vocabulary::Bpe(bpe) = &mut vocabulary {
        assign_roles(bpe, &mut Settings::read(folder, names::OLD_TOKENIZER[3])?)?;
        assign_roles(bpe, &mut beside)?;
        (bpe.start, bpe.ends) = bounds(folder, bpe.tokens.len())?;
        let in_config = beside.take::<Value>("chat_template")?;
        let template = text(folder, names::CHAT_TEMPLATE)?.or(in_config.as_ref().and_then(default_template));
        bpe.chat_template = template.map(|template| template.replace("\r\n", "\n"));
    }
    beside.finish(INERT_BESIDE).map(|()| vocabulary)
}

/// Makes special each added token that the settings name, and records the roles.
fn assign_roles(bpe: &mut Bpe, settings: &mut Settings) -> Result<(), FileError> {
    let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(String::from);
    let mut named = BTreeSet::new();
    for role in ["bos_token", "eos_token", "unk_token", "pad_token"] {
        let token = settings.take(role)?.as_ref().and_then(text);
        bpe.roles.extend(token.clone().map(|token| (role.into(), token)));
        named.extend(token.map(|token| spell(token.as_bytes())));
    }
    for list in ["additional_special_tokens", "extra_special_tokens"] {
        let tokens: Value = settings.take(list)?.unwrap_or_default();
        named.extend(tokens.as_array().into_iter().flatten().filter_map(text).map(|token| spell(token.as_bytes())));
    }
    bpe.added.iter_mut().for_each(|added| added.special |= named.contains(&bpe.tokens[added.id as usize]));
    Ok(())
}

/// The token that starts a text, and those that end one.
fn bounds(folder: Folder, vocab: usize) -> Result<(Option<u32>, Vec<u32>), FileError> {
    let (mut model, mut generation) =
        (Settings::read(folder, names::CONFIG)?, Settings::read(folder, names::GENERATION)?);
    let mut ids = |key: &str| {
        let ids = match generation.take(key)?.or(model.take(key)?) {
            Some(OneOrMore::One(id)) => vec![id],
            Some(OneOrMore::More(ids)) => ids,
            None => Vec::new(),
        };
        // transformers leaves its default ids in the config of a model with fewer tokens.
        let known = ids.into_iter().filter_map(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < vocab);
        Ok::<Vec<_>, FileError>(known.take(MOST_ENDS).collect())
    };
    let bounds = (ids("bos_token_id")?.first().copied(), ids("eos_token_id")?);
    generation.finish(INERT).map(|()| bounds)
}

/// The setting is one template, or a list of named ones.
fn default_template(setting: &Value) -> Option<&str> {
    let named = setting.as_array().and_then(|all| all.iter().find(|template| template["name"] == "default"));
    named.map_or(setting, |template| &template["template"]).as_str()
}

fn from_json(mut file: Settings, mut added: Added) -> Result<Vocabulary, FileError> {
    let mut model = file.inner("model")?;
    model.only("type", "BPE")?;
    model.only("dropout", 0)?;
    ["byte_fallback", "ignore_merges"].iter().try_for_each(|switch| model.only(switch, false))?;
    ["continuing_subword_prefix", "end_of_word_suffix"].iter().try_for_each(|affix| model.only(affix, ""))?;
    let (ids, merges): (Ids, Vec<Merge>) = (model.need("vocab")?, model.need("merges")?);
    let unknown: Option<String> = model.take("unk_token")?;

    for token in file.take::<Vec<Object>>("added_tokens")?.unwrap_or_default() {
        let mut token = file.child("added_tokens", token);
        added.insert(token.need("id")?, added_token(token)?);
    }
    let kinds = |file: &mut Settings, key, list| steps(file, key, list).map(|steps| steps.join(", "));
    let (cutting, decoding) =
        (kinds(&mut file, "pre_tokenizer", "pretokenizers")?, kinds(&mut file, "decoder", "decoders")?);
    for (key, list) in [("normalizer", "normalizers"), ("post_processor", "processors")] {
        steps(&mut file, key, list)?;
    }

    let vocabulary = match (cutting.as_str(), decoding.as_str()) {
        ("", "" | "Fuse") if merges.is_empty() && added.is_empty() => characters(ids)?,
        ("ByteLevel" | "Digits, ByteLevel", "" | "ByteLevel") => {
            // Only a byte that has no token would become the unknown one.
            let has_every_byte = || (0..=u8::MAX).all(|byte| ids.contains_key(&spell(&[byte])));
            if let Some(unknown) = unknown.filter(|_| !has_every_byte()) {
                return Err(model.unsupported("unk_token", unknown));
            }
            Vocabulary::Bpe(Bpe { splits_digits: cutting != "ByteLevel", ..bpe(&ids, merges, added)? })
        }
        ("ByteLevel" | "Digits, ByteLevel", _) => return Err(file.unsupported("decoder", decoding)),
        _ => return Err(file.unsupported("pre_tokenizer", format!("[{cutting}]"))),
    };
    model.finish("fuse_unk")?;
    // transformers sets the last two anew for each call.
    file.finish("version truncation padding")?;
    Ok(vocabulary)
}

/// The kinds of the steps of one stage, such as the pre-tokenizer. A sequence has its steps under the key `list`.
fn steps(parent: &mut Settings, key: &str, list: &str) -> Result<Vec<String>, FileError> {
    let Some(mut stage) = parent.take::<Object>(key)? else { return Ok(Vec::new()) };
    let objects = match stage.remove(list) {
        Some(steps) => serde_json::from_value(steps).map_err(|error| damaged(format_args!("{key}: {error}")))?,
        None => vec![stage],
    };
    let checked = |object| {
        let mut step = parent.child(key, object);
        let kind: String = step.need("type")?;
        match (key, kind.as_str()) {
            ("pre_tokenizer", "ByteLevel") => step.only("add_prefix_space", false).and(step.only("use_regex", true))?,
            ("pre_tokenizer", "Digits") => step.only("individual_digits", true)?,
            ("post_processor", "TemplateProcessing") => {
                step.only("single", serde_json::json!([{ "Sequence": { "id": "A", "type_id": 0 } }]))?;
            }
            ("post_processor" | "decoder", "ByteLevel") | ("decoder", "Fuse") => {}
            _ => return Err(parent.unsupported(key, kind)),
        }
        step.finish("add_prefix_space use_regex trim_offsets pair special_tokens").map(|()| kind)
    };
    objects.into_iter().map(checked).collect()
}

/// Its text, and whether it is special.
fn added_token(mut token: Settings) -> Result<(String, bool), FileError> {
    ["single_word", "lstrip", "rstrip"].iter().try_for_each(|switch| token.only(switch, false))?;
    let added = (token.need("content")?, token.take("special")?.unwrap_or(false));
    token.finish("normalized __type").map(|()| added)
}

fn from_old_files(folder: Folder, listed: Added) -> Result<Vocabulary, FileError> {
    let [vocab, merges, added_tokens, _] = names::OLD_TOKENIZER;
    let missing = || FileError::Missing(names::TOKENIZER.into());
    let (ids, merges): (Ids, _) =
        (parse(folder, vocab)?.ok_or_else(missing)?, text(folder, merges)?.ok_or_else(missing)?);
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));

    let plain = parse::<Ids>(folder, added_tokens)?.into_iter().flatten().map(|(text, id)| (id, (text, false)));
    let mut added: Added = plain.collect();
    added.extend(ids.get_key_value("<|endoftext|>").map(|(text, &id)| (id, (text.clone(), true))));
    added.extend(listed);
    Ok(Vocabulary::Bpe(bpe(&ids, merges.map(|line| Merge::Spaced(line.into())), added)?))
}

fn bpe(ids: &Ids, merges: impl IntoIterator<Item = Merge>, added: Added) -> Result<Bpe, FileError> {
    let mut bpe = Bpe::default();
    let mut place = |id: u32, spelled: String| {
        let too_many = || FileError::Unsupported(format!("a token with the id {id}"));
        let id = Some(id as usize).filter(|&id| id < MOST_TOKENS).ok_or_else(too_many)?;
        bpe.tokens.resize(bpe.tokens.len().max(id + 1), String::new());
        Ok::<_, FileError>(core::mem::replace(&mut bpe.tokens[id], spelled))
    };
    for (token, &id) in ids {
        if !place(id, token.clone())?.is_empty() {
            return Err(damaged(format_args!("two of its tokens have the id {id}")));
        }
    }
    for (id, (text, special)) in added {
        place(id, spell(text.as_bytes()))?;
        bpe.added.push(AddedToken { id, special });
    }
    for merge in merges {
        let (left, right) = match &merge {
            Merge::Pair([left, right]) => (left.as_str(), right.as_str()),
            Merge::Spaced(pair) => pair.split_once(' ').unwrap_or((pair, "")),
        };
        let [Some(&left), Some(&right), Some(&merged)] =
            [left, right, &[left, right].concat()].map(|token| ids.get(token))
        else {
            return Err(damaged(format_args!("its merge of {left:?} and {right:?} is not in its vocabulary")));
        };
        bpe.merges.push([left, right, merged]);
    }
    Ok(bpe)
}

/// A character model that was exported: its tokens are single characters, in rising order.
fn characters(ids: Ids) -> Result<Vocabulary, FileError> {
    let character = |(place, (token, id)): (u32, (String, u32))| token.parse().ok().filter(|_| id == place);
    let alphabet = (0..).zip(ids).map(character).collect::<Option<_>>();
    let other = || FileError::Unsupported(format!("{}: a vocabulary with no pre_tokenizer", names::TOKENIZER));
    Ok(Vocabulary::Char { alphabet: alphabet.ok_or_else(other)? })
}
