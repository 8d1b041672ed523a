//! Merges the bytes of one word: always the pair of the lowest rank, and of those the first.
//!
//! A tournament tree finds that pair, so a word of `n` bytes takes `n log n` steps.

use super::tables::{NONE, Tables};

/// The scratch that encoding a word of so many bytes takes.
pub const fn scratch_len(word_len: usize) -> usize {
    5 * word_len.next_power_of_two()
}

/// The longest word that has room in so much scratch.
pub fn longest_word(scratch_len: usize) -> Option<usize> {
    (scratch_len / 5).checked_ilog2().map(|power| 1 << power)
}

pub fn encode(tables: &Tables, word: &[u8], scratch: &mut [u32], mut emit: impl FnMut(u32)) {
    // A token stands at the place of its first byte, with what it would merge into. `lens` has its length at both ends.
    let (ids, scratch) = scratch.split_at_mut(word.len());
    let (merged, scratch) = scratch.split_at_mut(word.len());
    let (lens, scratch) = scratch.split_at_mut(word.len());
    // As in Hugging Face's `tokenizers`, a byte that has no token is left out.
    let known = word.iter().filter_map(|&byte| tables.byte_id(byte));
    let len = ids.iter_mut().zip(known).map(|(slot, id)| *slot = id).count();
    lens.fill(1);
    let mut ranks = Tournament::new(scratch, len, |at| {
        let rank;
        (rank, merged[at]) = ids[..len].get(at + 1).map_or((NONE, 0), |&right| tables.merge(ids[at], right));
        rank
    });

    while let Some(at) = ranks.first_lowest() {
        let right = at + lens[at] as usize;
        let end = right + lens[right] as usize;
        (ids[at], lens[at], lens[end - 1]) = (merged[at], (end - at) as u32, (end - at) as u32);
        ranks.set(right, NONE);
        let rank;
        (rank, merged[at]) = if end < len { tables.merge(ids[at], ids[end]) } else { (NONE, 0) };
        ranks.set(at, rank);
        if at > 0 {
            let (before, rank);
            before = at - lens[at - 1] as usize;
            (rank, merged[before]) = tables.merge(ids[before], ids[at]);
            ranks.set(before, rank);
        }
    }

    let mut at = 0;
    while at < len {
        emit(ids[at]);
        at += lens[at] as usize;
    }
}

/// A binary tree whose leaves are the second half, and in which node `n` is the lower of `2n` and `2n + 1`.
struct Tournament<'a>(&'a mut [u32]);

impl<'a> Tournament<'a> {
    fn new(memory: &'a mut [u32], len: usize, mut rank: impl FnMut(usize) -> u32) -> Self {
        let leaves = len.next_power_of_two();
        let nodes = &mut memory[..2 * leaves];
        (0..leaves).for_each(|at| nodes[leaves + at] = if at < len { rank(at) } else { NONE });
        (1..leaves).rev().for_each(|node| nodes[node] = nodes[2 * node].min(nodes[2 * node + 1]));
        Self(nodes)
    }

    fn first_lowest(&self) -> Option<usize> {
        let (lowest, leaves, mut node) = (self.0[1], self.0.len() / 2, 1);
        while lowest != NONE && node < leaves {
            node = 2 * node + usize::from(self.0[2 * node] != lowest);
        }
        (lowest != NONE).then(|| node - leaves)
    }

    fn set(&mut self, at: usize, mut rank: u32) {
        let mut node = self.0.len() / 2 + at;
        while node > 0 {
            self.0[node] = rank;
            (rank, node) = (rank.min(self.0[node ^ 1]), node / 2);
        }
    }
}
