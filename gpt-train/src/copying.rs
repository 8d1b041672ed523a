//! How much of a sample was copied from the corpus.

use std::collections::HashSet;

use serde::Serialize;

use crate::corpus::Corpus;

/// What a sample shares with the training split.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Copying {
    /// The sample's characters.
    pub characters: usize,
    /// The characters of its longest run that the training split has too.
    pub longest_run: usize,
    /// The share of its words, or of its items, that the training split does not have.
    pub new_share: f64,
}

impl Copying {
    /// Reads the training split twice, however long the sample is. Only the sample's first 8,000 bytes count.
    pub fn measure(sample: &str, corpus: &Corpus) -> Self {
        let sample = &sample[..sample.floor_char_boundary(8_000)];
        let pieces = |text| str::split(text, |c: char| if corpus.lines { c == '\n' } else { !c.is_alphanumeric() });
        let words: Vec<&str> = pieces(sample).filter(|word| !word.is_empty()).collect();
        let (longest_run, new_words) = rayon::join(
            || longest_shared_run(sample, corpus.train.text()),
            || {
                let mut new_words: HashSet<&str, rustc_hash::FxBuildHasher> = words.iter().copied().collect();
                pieces(corpus.train.text()).for_each(|word| _ = new_words.remove(word));
                words.iter().filter(|word| new_words.contains(*word)).count()
            },
        );
        Self {
            characters: sample.chars().count(),
            longest_run,
            new_share: new_words as f64 / words.len().max(1) as f64,
        }
    }
}

/// Feeds `text` through the automaton of all the substrings of `sample`. Both are taken as bytes.
fn longest_shared_run(sample: &str, text: &str) -> usize {
    let states = suffix_automaton(sample.as_bytes());
    // The longest match, in bytes, that ends in each state.
    let (mut longest, mut state, mut len) = (vec![0; states.len()], 0, 0);
    for byte in text.bytes().map(usize::from) {
        while let (0, Some(shorter)) = (states[state].next[byte], states[state].link) {
            (state, len) = (shorter, states[shorter].len);
        }
        state = states[state].next[byte].into();
        len = if state == 0 { 0 } else { len + 1 };
        longest[state] = longest[state].max(len);
    }
    let characters = |(state, len): (&State, usize)| {
        let (start, end) = (sample.ceil_char_boundary(state.end - len), sample.floor_char_boundary(state.end));
        sample.get(start..end).map_or(0, |run| run.chars().count())
    };
    states.iter().zip(longest).map(characters).max().unwrap_or(0)
}

/// The substrings that end at one set of places.
#[derive(Clone)]
struct State {
    /// By byte. 0 is none, since nothing leads back to the start.
    next: [u16; 256],
    /// The state of their longest suffix that ends at other places too.
    link: Option<usize>,
    /// The length of the longest of them.
    len: usize,
    /// The first of those places.
    end: usize,
}

/// The usual online construction, which makes at most two states for each byte.
fn suffix_automaton(bytes: &[u8]) -> Vec<State> {
    assert!(bytes.len() < 1 << 15, "a state's number must fit in a u16");
    let (mut states, mut last) = (vec![State { next: [0; 256], link: None, len: 0, end: 0 }], 0);
    for (end, byte) in (1..).zip(bytes.iter().map(|&byte| usize::from(byte))) {
        let (new, mut suffix) = (states.len(), Some(last));
        states.push(State { next: [0; 256], link: Some(0), len: end, end });
        while let Some(state) = suffix.filter(|&state| states[state].next[byte] == 0) {
            (states[state].next[byte], suffix) = (new as u16, states[state].link);
        }
        if let Some(state) = suffix {
            let (target, len) = (usize::from(states[state].next[byte]), states[state].len + 1);
            states[new].link = Some(target);
            if states[target].len != len {
                let split = states.len();
                states.push(State { len, ..states[target].clone() });
                (states[target].link, states[new].link) = (Some(split), Some(split));
                while let Some(state) = suffix.filter(|&state| usize::from(states[state].next[byte]) == target) {
                    (states[state].next[byte], suffix) = (split as u16, states[state].link);
                }
            }
        }
        last = new;
    }
    states
}

#[cfg(test)]
mod tests {
    use gpt_core::Random;

    use super::*;

    #[test]
    fn the_longest_run_is_what_trying_every_substring_finds() {
        let mut random = Random::new(0);
        let mut text =
            |most| -> String { (0..random.below(most)).map(|_| ['a', 'b', 'é', 'è'][random.below(4)]).collect() };
        for _ in 0..500 {
            let (sample, corpus) = (text(30), text(200));
            let characters: Vec<char> = sample.chars().collect();
            let is_shared = |&len: &usize| characters.windows(len).any(|run| corpus.contains(&String::from_iter(run)));
            let expected = (1..=characters.len()).rfind(is_shared).unwrap_or(0);
            assert_eq!(longest_shared_run(&sample, &corpus), expected, "{sample} in {corpus}");
        }
    }
}
