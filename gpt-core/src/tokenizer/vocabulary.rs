//! The tokens of a model as its file holds them, and the tables that are made from those.

use alloc::collections::{BTreeMap, BinaryHeap};
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use serde::{Deserialize, Serialize};
use unicode_general_category::{GeneralCategory as Category, get_general_category};

use super::tables::{NONE, TABLES, bucket};
use super::words::{ALONE, CLASS_BITS, LETTER, MARK, NUMBER, OTHER, SPACE};
use super::{LONGEST_TOKEN, Tokenizer};
use crate::FileError;

/// No later plane of Unicode has a letter, a number or a space.
const LAST_CLASSED: char = '\u{3ffff}';
const LAST_CASED: char = '\u{1e943}';

/// The tokens of a model, as its file holds them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", try_from = "Fields")]
pub enum Vocabulary {
    /// A token for each character.
    Char {
        /// In rising order.
        alphabet: Vec<char>,
    },
    /// Runs of bytes.
    Bpe(Bpe),
}

/// Byte-level byte-pair encoding, as GPT-2 has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Bpe {
    /// The bytes of each id, as [`spell`] writes them. An id that is not in use has none.
    pub tokens: Vec<String>,
    /// The left token, the right one and the result of each merge, in the order in which they are tried.
    pub merges: Vec<[u32; 3]>,
    /// The tokens that are looked for in a text before it is cut into words.
    pub added: Vec<AddedToken>,
    /// Whether each digit is a word of its own.
    pub splits_digits: bool,
    /// The token before a text, if the model was trained with one.
    pub start: Option<u32>,
    /// The tokens that end a text.
    pub ends: Vec<u32>,
    /// The text of the `bos_token`, the `eos_token` and their like, for templates and for transformers.
    pub roles: BTreeMap<String, String>,
    /// The Jinja template of a conversation, if the model was trained on such.
    pub chat_template: Option<String>,
}

/// Those of both kinds. serde would read a tagged enum twice, in twice the time and the code.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Fields {
    kind: String,
    alphabet: Vec<char>,
    tokens: Vec<String>,
    merges: Vec<[u32; 3]>,
    added: Vec<AddedToken>,
    splits_digits: bool,
    start: Option<u32>,
    ends: Vec<u32>,
    roles: BTreeMap<String, String>,
    chat_template: Option<String>,
}

impl TryFrom<Fields> for Vocabulary {
    type Error = &'static str;

    fn try_from(fields: Fields) -> Result<Self, Self::Error> {
        let Fields { kind, alphabet, tokens, merges, added, splits_digits, start, ends, roles, chat_template } = fields;
        match kind.as_str() {
            "char" if tokens.is_empty() => Ok(Self::Char { alphabet }),
            "bpe" if alphabet.is_empty() => {
                Ok(Self::Bpe(Bpe { tokens, merges, added, splits_digits, start, ends, roles, chat_template }))
            }
            _ => Err("its tokenizer is neither of the kind char nor of the kind bpe"),
        }
    }
}

/// A token that no merge leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddedToken {
    /// Its id.
    pub id: u32,
    /// Whether it is looked for only on request.
    pub special: bool,
}

/// A [`Tokenizer`]'s tables, on the heap.
#[derive(Clone, Debug)]
pub struct OwnedTokenizer(Vec<u32>);

impl OwnedTokenizer {
    /// The tokenizer. This checks the tables, so call it once for many texts.
    pub fn get(&self) -> Tokenizer<'_> {
        Tokenizer::from_words(&self.0).expect("they were checked when they were made")
    }
}

impl Vocabulary {
    /// How many ids it has.
    pub fn size(&self) -> usize {
        match self {
            Self::Char { alphabet } => alphabet.len(),
            Self::Bpe(bpe) => bpe.tokens.len(),
        }
    }

    /// Its tokenizer, unless its parts disagree.
    pub fn tokenizer(&self) -> Result<OwnedTokenizer, FileError> {
        let mut tables: [Vec<u32>; TABLES] = Default::default();
        let fault = match self {
            Self::Char { alphabet } => {
                [tables[0], tables[1]] = joined(alphabet.iter().map(|&character| String::from(character)));
                tables[2] = alphabet.iter().copied().map(u32::from).collect();
                tables[9] = classes(&mut alphabet.iter().copied(), false);
                let small = Vec::from_iter(alphabet.iter().map(|&character| fold(character)));
                tables[10] = cases(&|letter| letter == ' ' || small.contains(&letter));
                "its alphabet is empty or out of order"
            }
            Self::Bpe(bpe) => {
                tables = bpe.tables().map_err(FileError::Damaged)?;
                "its tokenizer names a token that it does not have"
            }
        };
        let words: Vec<u32> = tables.iter().map(|table| table.len() as u32).chain(tables.concat()).collect();
        Tokenizer::from_words(&words).ok_or_else(|| FileError::Damaged(fault.into()))?;
        Ok(OwnedTokenizer(words))
    }
}

impl Bpe {
    /// In the order of `Tables`.
    fn tables(&self) -> Result<[Vec<u32>; TABLES], String> {
        let bytes = |(id, token): (usize, &String)| match unspell(token) {
            Some(bytes) if bytes.len() <= LONGEST_TOKEN => Ok(bytes),
            _ => Err(format!("its token {id} is not spelled as bytes, or has more than {LONGEST_TOKEN}")),
        };
        let tokens: Vec<Vec<u8>> = self.tokens.iter().enumerate().map(bytes).collect::<Result<_, _>>()?;
        let token = |id: u32| tokens.get(id as usize).map(Vec::as_slice);

        let mut byte_ids = vec![NONE; 256];
        for (id, token) in tokens.iter().enumerate().rev() {
            if let [byte] = token[..] {
                byte_ids[usize::from(byte)] = id as u32;
            }
        }

        let mut merges = Vec::new();
        for (rank, &[left, right, merged]) in (0..).zip(&self.merges) {
            match [left, right, merged].map(token) {
                [Some(left), Some(right), Some(merged)] if merged.strip_prefix(left) == Some(right) => {}
                _ => return Err(format!("its merge {rank} does not join two of its tokens into a third")),
            }
            merges.push([left, right, rank, merged]);
        }
        // Of two merges of one pair, `tokenizers` keeps the later.
        let bucket_of = |&[left, right, ..]: &[u32; 4]| bucket(left, right, tokens.len());
        merges.sort_unstable_by_key(|merge @ &[left, right, rank, _]| (bucket_of(merge), left, right, !rank));
        merges.dedup_by_key(|&mut [left, right, ..]| (left, right));
        let mut passed = 0;
        let merge_starts = (0..=tokens.len()).map(|bucket| {
            passed += merges[passed..].iter().take_while(|merge| bucket_of(merge) < bucket).count();
            passed as u32
        });

        // A second copy of the library's sort would cost a browser 2 KB.
        let added = BinaryHeap::from_iter(self.added.iter().map(|added| (token(added.id), added.id, added.special)));
        let [token_starts, token_bytes] = joined(&tokens);
        Ok([
            token_starts,
            token_bytes,
            Vec::new(),
            byte_ids,
            merge_starts.collect(),
            merges.concat(),
            added.into_sorted_vec().into_iter().flat_map(|(_, id, special)| [id, special.into()]).collect(),
            self.start.into_iter().collect(),
            self.ends.clone(),
            classes(&mut ('\0'..=LAST_CLASSED), self.splits_digits),
            cases(&|_| true),
        ])
    }
}

/// They are right for ASCII and for `characters`, which must rise.
fn classes(characters: &mut dyn Iterator<Item = char>, splits_digits: bool) -> Vec<u32> {
    // `char::is_alphabetic` would also take the marks of Indic scripts, and Roman numerals.
    let class = |character: char| match get_general_category(character) {
        _ if splits_digits && character.is_numeric() => ALONE,
        Category::UppercaseLetter | Category::LowercaseLetter | Category::TitlecaseLetter => LETTER,
        Category::ModifierLetter | Category::OtherLetter => LETTER,
        Category::DecimalNumber | Category::LetterNumber | Category::OtherNumber => NUMBER,
        Category::NonspacingMark | Category::SpacingMark => MARK,
        _ if character.is_whitespace() => SPACE,
        _ => OTHER,
    };
    let mut last = OTHER;
    let runs = characters.filter(|character| !character.is_ascii()).filter_map(|character| {
        let before = core::mem::replace(&mut last, class(character));
        (last != before).then_some((u32::from(character) << CLASS_BITS) | last)
    });
    ('\0'..='\u{7f}').map(class).chain(runs).collect()
}

/// The letters and spaces that fold to another that `is_wanted`, each with that other.
fn cases(is_wanted: &dyn Fn(char) -> bool) -> Vec<u32> {
    let capitals =
        ('\t'..=LAST_CASED).filter(|&letter| letter.is_uppercase() || letter.is_whitespace() || letter == 'ς');
    capitals
        .filter(|&capital| is_wanted(fold(capital)))
        .flat_map(|capital| [capital, fold(capital)].map(u32::from))
        .collect()
}

fn fold(letter: char) -> char {
    match letter {
        'ς' => 'σ',
        _ if letter.is_whitespace() => ' ',
        _ => letter.to_lowercase().next().unwrap_or(letter),
    }
}

/// Where each token starts, and all their bytes.
fn joined(tokens: impl IntoIterator<Item = impl AsRef<[u8]>>) -> [Vec<u32>; 2] {
    let (mut starts, mut bytes) = (vec![0], Vec::new());
    for token in tokens {
        bytes.extend(token.as_ref());
        starts.push(bytes.len() as u32);
    }
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    [starts, bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect()]
}

/// Writes bytes as GPT-2's files do: those that print in Latin-1 as themselves, and the 68 others from U+0100 on.
pub fn spell(bytes: &[u8]) -> String {
    let letter = |byte: u8| match byte {
        ..=b' ' => 0x100 + u32::from(byte),
        0x7f..=0xa0 => 0x121 + u32::from(byte - 0x7f),
        0xad => 0x143,
        _ => byte.into(),
    };
    bytes.iter().filter_map(|&byte| char::from_u32(letter(byte))).collect()
}

/// The bytes that [`spell`] wrote, or nothing if it cannot have written this.
pub fn unspell(spelled: &str) -> Option<Vec<u8>> {
    let byte = |letter: char| match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0x120) => Some(code as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    };
    spelled.chars().map(byte).collect()
}
