//! A tokenizer's tables, as words of an image: the length of each table, and then the tables.

use bytemuck::cast_slice;

use super::words::Classes;

pub const TABLES: usize = 11;
/// No token, or no merge.
pub const NONE: u32 = u32::MAX;

/// A character tokenizer has only the first three and the last two. All ids in them are in the vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct Tables<'a> {
    #[cfg_attr(not(feature = "safetensors"), allow(dead_code))]
    pub whole: &'a [u32],
    /// Where each token starts in `token_bytes`, and where the last one ends.
    pub token_starts: &'a [u32],
    pub token_bytes: &'a [u8],
    pub alphabet: &'a [char],
    /// The token of each byte, or [`NONE`].
    byte_ids: &'a [u32],
    /// Where the merges of each [`bucket`] start in `merges`, and where the last ones end.
    merge_starts: &'a [u32],
    /// Each merge's two tokens, rank and result. Within a bucket they are in order.
    merges: &'a [[u32; 4]],
    /// The id of each added token, and 1 if it is special.
    pub added: &'a [[u32; 2]],
    /// One token, or none.
    pub start: &'a [u32],
    pub ends: &'a [u32],
    pub classes: Classes<'a>,
    /// Capital letters and white space, in order, each with its plain form. A character model has only its own.
    pub cases: &'a [[u32; 2]],
}

impl<'a> Tables<'a> {
    /// Nothing, if using them could panic.
    pub fn check(whole: &'a [u32]) -> Option<Self> {
        let (lens, mut rest) = whole.split_first_chunk::<TABLES>()?;
        let mut next = lens.iter().map(|&len| rest.split_off(..len as usize));
        let mut next = || next.next().flatten();
        let tables = Self {
            whole,
            token_starts: next()?,
            token_bytes: cast_slice(next()?),
            alphabet: bytemuck::checked::try_cast_slice(next()?).ok()?,
            byte_ids: next()?,
            merge_starts: next()?,
            merges: next()?.as_chunks().0,
            added: next()?.as_chunks().0,
            start: next()?,
            ends: next()?,
            classes: Classes(next()?),
            cases: next()?.as_chunks().0,
        };

        let vocab = tables.token_starts.len().checked_sub(1).filter(|&vocab| vocab > 0)?;
        let are_starts =
            |starts: &[u32], len| starts.len() == vocab + 1 && starts.is_sorted() && starts[vocab] as usize <= len;
        let mut ids = (tables.byte_ids.iter().filter(|&&id| id != NONE))
            .chain(tables.merges.iter().map(|[.., merged]| merged))
            .chain(tables.added.iter().map(|[id, _]| id))
            .chain(tables.start);
        let is_whole = match tables.alphabet {
            [] => are_starts(tables.merge_starts, tables.merges.len()),
            alphabet => alphabet.len() == vocab && alphabet.is_sorted_by(|a, b| a < b),
        };
        let is_sound =
            are_starts(tables.token_starts, tables.token_bytes.len()) && ids.all(|&id| (id as usize) < vocab);
        (is_whole && is_sound).then_some(tables)
    }

    #[inline]
    pub fn byte_id(&self, byte: u8) -> Option<u32> {
        self.byte_ids.get(usize::from(byte)).copied().filter(|&id| id != NONE)
    }

    /// The rank and the result of merging two tokens. The rank is [`NONE`] if they do not merge.
    #[inline]
    pub fn merge(&self, left: u32, right: u32) -> (u32, u32) {
        let bucket = bucket(left, right, self.merge_starts.len() - 1);
        let merges = &self.merges[self.merge_starts[bucket] as usize..self.merge_starts[bucket + 1] as usize];
        let pair = |left, right| u64::from(left) << 32 | u64::from(right);
        let found = merges.binary_search_by_key(&pair(left, right), |merge| pair(merge[0], merge[1]));
        found.map_or((NONE, 0), |at| (merges[at][2], merges[at][3]))
    }
}

/// There are as many buckets as tokens, so most hold one merge or none.
#[inline]
pub fn bucket(left: u32, right: u32, buckets: usize) -> usize {
    let hash = left.wrapping_mul(0x9e37_79b9).wrapping_add(right).wrapping_mul(0x85eb_ca6b);
    ((u64::from(hash) * buckets as u64) >> 32) as usize
}
