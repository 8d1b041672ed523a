//! Encodes any amount of text, and remembers the words that it has met.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Piece, Specials, Tokenizer, merges};
use crate::Error;

const MOST_SLOTS: usize = 1 << 17;
/// A word is remembered if it has fewer bytes than a key, and no more tokens than this.
const SLOT_IDS: usize = 4;
/// A slot's first id also holds the count of them, in its top bits.
const COUNT_SHIFT: u32 = 28;

/// A [`Tokenizer`] with memory of its own. Its ids are those of Hugging Face's `tokenizers`, for words of any length.
pub struct Encoder<'a> {
    tokenizer: Tokenizer<'a>,
    scratch: Vec<u32>,
    /// A word's key, then its ids. Each word has one slot that it can be in.
    slots: Vec<[[u32; SLOT_IDS]; 2]>,
}

impl<'a> Encoder<'a> {
    /// One for much text.
    pub fn new(tokenizer: Tokenizer<'a>) -> Self {
        Self::sized_for(tokenizer, usize::MAX)
    }

    pub(super) fn sized_for(tokenizer: Tokenizer<'a>, text_len: usize) -> Self {
        let slots = if tokenizer.alphabet().is_some() { 1 } else { (text_len / 4).min(MOST_SLOTS).next_power_of_two() };
        Self { tokenizer, scratch: Vec::new(), slots: vec![[[0; SLOT_IDS]; 2]; slots] }
    }

    /// Appends the ids of `text`. After an error it has appended none.
    pub fn encode(&mut self, text: &str, specials: Specials, ids: &mut Vec<u32>) -> Result<(), Error> {
        let tokenizer = self.tokenizer;
        tokenizer.check(text)?;
        ids.reserve(text.len() / 4);
        tokenizer.each_piece(text, specials, |piece| match piece {
            Piece::Token(id) => ids.push(id),
            Piece::Word(word) => self.encode_word(text.as_bytes(), word, ids),
        });
        Ok(())
    }

    #[inline]
    fn encode_word(&mut self, text: &[u8], word: Range<usize>, ids: &mut Vec<u32>) {
        let Some(key) = key(text, word.clone()) else { return self.merge(&text[word], ids) };
        let hash = ((key as u64) ^ ((key >> 64) as u64).rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (index, before) = ((hash >> 47) as usize & (self.slots.len() - 1), ids.len());
        let (key, [known, mut slot]) = (bytemuck::cast(key), self.slots[index]);
        if known == key {
            let count = (slot[0] >> COUNT_SHIFT) as usize;
            slot[0] %= 1 << COUNT_SHIFT;
            ids.extend(slot);
            return ids.truncate(before + count);
        }
        self.merge(&text[word], ids);
        if let new @ [_, ..] = &ids[before..]
            && new.len() <= SLOT_IDS
        {
            slot[..new.len()].copy_from_slice(new);
            slot[0] |= (new.len() as u32) << COUNT_SHIFT;
            self.slots[index] = [key, slot];
        }
    }

    #[inline(never)]
    fn merge(&mut self, word: &[u8], ids: &mut Vec<u32>) {
        if self.scratch.len() < merges::scratch_len(word.len()) {
            self.scratch = vec![0; merges::scratch_len(word.len())];
        }
        merges::encode(&self.tokenizer.tables, word, &mut self.scratch, |id| ids.push(id));
    }
}

/// A short word's bytes, with a one above them that tells its length.
#[inline]
fn key(text: &[u8], word: Range<usize>) -> Option<u128> {
    let end = 1_u128.checked_shl(u32::try_from(word.len()).ok()?.checked_mul(8)?)?;
    let bytes = text[word.start..].first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; 16];
        padded[..word.len()].copy_from_slice(&text[word]);
        padded
    });
    Some(u128::from_le_bytes(bytes) & (end - 1) | end)
}
