//! Learns a BPE vocabulary from a text, and encodes a text with one, on every core.

use anyhow::{Result, anyhow, ensure};
use gpt_core::{Bpe, Encoder, Specials, Tokenizer, Vocabulary, spell};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tk_train::BpeTrainer;

use super::Tokens;

/// The bytes that a thread takes at a time.
const PIECE: usize = 2 << 20;
/// The merges of a longer text are learned from this many of its pieces, evenly spaced.
const MOST_LEARNED_PIECES: usize = 128;
/// Learning takes time in the square of a word's length, so a longer one counts as several.
const LONGEST_WORD: usize = 128;

/// A vocabulary of the 256 bytes and of merges, `size` in all unless too few pairs occur twice.
pub fn learn(text: &str, size: usize, lines: bool) -> Result<Vocabulary> {
    let bytes: Vec<String> = (0..=u8::MAX).map(|byte| spell(&[byte])).collect();
    let unmerged = Vocabulary::Bpe(Bpe { tokens: bytes.clone(), ..Bpe::default() }).tokenizer()?;
    let (tokenizer, pieces) = (unmerged.get(), pieces(text));
    let count = |mut counts: FxHashMap<_, u64>, piece| {
        let words = str::split(piece, |c| lines && c == '\n').flat_map(|text| tokenizer.words(text));
        words
            .flat_map(|word| word.as_bytes().chunks(LONGEST_WORD))
            .for_each(|word| *counts.entry(word).or_default() += 1);
        counts
    };
    let sampled = pieces.par_iter().copied().step_by(pieces.len().div_ceil(MOST_LEARNED_PIECES).max(1));
    let counts = sampled.fold(FxHashMap::default, count).reduce(FxHashMap::default, |mut all, more| {
        more.into_iter().for_each(|(word, count)| *all.entry(word).or_default() += count);
        all
    });

    let trainer = BpeTrainer::builder().vocab_size(size).min_frequency(2).show_progress(false);
    let trainer = trainer.initial_alphabet(bytes.concat().chars().collect()).build();
    let word_counts = counts.into_iter().map(|(word, count)| (spell(word).into(), count)).collect();
    let (vocab, merges, _) = trainer.do_train(&word_counts).map_err(|error| anyhow!(error))?;
    let merges =
        merges.iter().map(|(left, right)| [vocab[left], vocab[right], vocab[&format!("{left}{right}")]]).collect();
    let mut tokens = Vec::from_iter(vocab);
    tokens.sort_unstable_by_key(|&(_, id)| id);
    Ok(Vocabulary::Bpe(Bpe { tokens: tokens.into_iter().map(|(token, _)| token).collect(), merges, ..Bpe::default() }))
}

/// The ids of running text; or, given the id of a new line, those of a list whose items are each encoded alone.
pub fn encode(text: &str, tokenizer: Tokenizer, specials: Specials, new_line: Option<u32>) -> Result<Vec<u32>> {
    let encode_piece = |piece: &&str| {
        let (mut encoder, mut ids) = (Encoder::new(tokenizer), Vec::new());
        let Some(new_line) = new_line else { return encoder.encode(piece, specials, &mut ids).map(|()| ids) };
        for (index, item) in piece.split('\n').enumerate() {
            ids.extend((index > 0).then_some(new_line));
            encoder.encode(item, specials, &mut ids)?;
        }
        Ok(ids)
    };
    let mut ids = Vec::new();
    // A few at a time, so that the ids are not all held twice.
    for pieces in pieces(text).chunks(4 * rayon::current_num_threads()) {
        pieces.par_iter().map(encode_piece).collect::<Result<Vec<_>, _>>()?.iter().for_each(|more| ids.extend(more));
    }
    ids.shrink_to_fit();
    Ok(ids)
}

/// Bytes that have no token are left out, as `tokenizers` does. That may lose a stray control character, and no more.
pub fn check_coverage(tokens: &Tokens, tokenizer: Tokenizer) -> Result<()> {
    let (bytes, kept) = (tokens.text().len(), tokens.ids_from(0).map(|id| tokenizer.token(id).len()).sum::<usize>());
    ensure!(
        kept >= bytes - bytes / 1_000,
        "the tokenizer has no tokens for {} of the text's {bytes} bytes",
        bytes - kept
    );
    Ok(())
}

/// Cuts before new lines that follow no white space, where a word always ends.
fn pieces(mut text: &str) -> Vec<&str> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let least = text.ceil_char_boundary(PIECE);
        let mut new_lines = text[least..].match_indices('\n').map(|(distance, _)| least + distance);
        let piece;
        (piece, text) =
            text.split_at(new_lines.find(|&at| !text[..at].ends_with(char::is_whitespace)).unwrap_or(text.len()));
        pieces.push(piece);
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cut_between_pieces_changes_the_ids() {
        let text = "one two \n\n three\n\n\tfour 4\u{a0}\n漢字\n".repeat(PIECE / 16);
        let tokenizer = learn(&text, 280, false).unwrap().tokenizer().unwrap();
        assert!(pieces(&text).len() > 1);
        assert!(
            encode(&text, tokenizer.get(), Specials::AsText, None).unwrap() == tokenizer.get().encode(&text).unwrap()
        );
    }
}
