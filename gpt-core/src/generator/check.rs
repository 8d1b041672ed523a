//! Holds the unchecked end of a line against the rules.

use super::rules::{Kind, Rules, is_new};
use super::text::{Place, Text};
use super::voice::{LineState, MOST_UNREAD};
use crate::Stop;

pub enum Verdict {
    /// The text before this token is final, and whether it ends inside a word.
    Keep { checked: u32, is_after_word: bool },
    /// The line ends at the first place, and its tokens at the second.
    End(Place, Place, Stop),
    /// This token, or the first after it that is not final, must be drawn again.
    Reject(u32),
}

/// Whether an entry of the rules stands at some place.
enum Found {
    No,
    /// The text ends too soon to tell.
    Maybe,
    /// It ends here.
    Yes(Place),
}

pub struct Check<'c> {
    pub rules: &'c Rules<'c>,
    pub text: Text<'c>,
    pub line: &'c LineState,
    /// Why the line is to end after these tokens, if it is.
    pub ending: Option<Stop>,
    /// How far the text has been looked at.
    pub reach: Place,
}

impl Check<'_> {
    /// Tokens are final only where nothing before them was decided by what comes after: else backing up could leave
    /// a blocked word that a letter after it had made harmless.
    pub fn verdict(mut self) -> Verdict {
        let (line, len) = (self.line, self.text.tokens.len() as u32);
        let (mut at, mut is_after_word) = (Place::at(line.checked), line.is_after_word != 0);
        let mut kept = Verdict::Keep { checked: at.token, is_after_word };
        loop {
            let is_overdue = (len - at.token) as usize > MOST_UNREAD / 2;
            if at.byte == 0 && (self.reach <= at || is_overdue) {
                kept = Verdict::Keep { checked: at.token, is_after_word };
            }
            let (character, next) = match (self.text.at(at), self.ending) {
                (Ok(found), _) => found,
                (Err(_), Some(stop)) => return Verdict::End(at, Place::at(len), stop),
                (Err(start), None) if self.rules.allows_start(start.as_bytes()) || start.as_bytes().is_empty() => {
                    return kept;
                }
                (Err(_), None) => return Verdict::Reject(len - 1),
            };

            match if at >= line.start { self.stop_at(at) } else { Found::No } {
                Found::Yes(_) if line.drawn.saturating_sub(len - at.tokens_before()) < line.min_tokens => {
                    return Verdict::Reject(at.token);
                }
                Found::Yes(end) if line.is_item != 0 && character == '\n' => return Verdict::End(at, end, Stop::End),
                Found::Yes(end) => return Verdict::End(at, end, Stop::Text),
                Found::Maybe => return kept,
                Found::No => {}
            }
            // A line may be shown without its prompt, so its start is that of a word too.
            match if is_after_word && self.joins(character) && at != line.start {
                Found::No
            } else {
                self.blocked_at(at)
            } {
                Found::Yes(_) => return Verdict::Reject(at.token),
                Found::Maybe => return kept,
                Found::No if next > line.start && !self.rules.allows(character) => {
                    return Verdict::Reject(next.tokens_before() - 1);
                }
                Found::No => (at, is_after_word) = (next, self.joins(character)),
            }
        }
    }

    fn stop_at(&mut self, mut at: Place) -> Found {
        let mut candidates = self.rules.candidates(Kind::Stop);
        if let (true, Ok(('\n', next))) = (self.line.is_item != 0, self.text.at(at)) {
            return Found::Yes(next);
        }
        while !candidates.is_empty() {
            let Some((character, next)) = self.look(at) else { return self.at_the_end() };
            (candidates, at) = (candidates.after(character), next);
            if candidates.has_whole() {
                return Found::Yes(at);
            }
        }
        Found::No
    }

    fn blocked_at(&mut self, mut at: Place) -> Found {
        let (mut candidates, mut last) = (self.rules.candidates(Kind::Blocked), '\0');
        while !candidates.is_empty() {
            let Some((character, next)) = self.look(at) else { return self.at_the_end() };
            let folded = self.text.tokenizer.fold(character);
            if is_new(&mut last, folded) {
                candidates = candidates.after(folded);
            }
            at = next;
            // A word that the prompt has said is not the line's doing.
            if candidates.has_whole() && at > self.line.start {
                match if self.joins(character) { self.word_end_at(at) } else { Found::Yes(at) } {
                    Found::No => {}
                    found => return found,
                }
            }
        }
        Found::No
    }

    fn word_end_at(&mut self, at: Place) -> Found {
        match self.look(at) {
            Some((character, _)) if self.joins(character) => self.stop_at(at),
            None if self.ending.is_none() => Found::Maybe,
            _ => Found::Yes(at),
        }
    }

    fn look(&mut self, at: Place) -> Option<(char, Place)> {
        self.text.at(at).ok().inspect(|&(_, next)| self.reach = self.reach.max(next))
    }

    fn at_the_end(&self) -> Found {
        if self.ending.is_some() { Found::No } else { Found::Maybe }
    }

    /// In Thai, Lao, Myanmar, Khmer, Chinese and Japanese no space tells where a word ends, so one may end anywhere.
    fn joins(&self, character: char) -> bool {
        let is_unspaced = matches!(u32::from(character),
            0xe00..=0xeff | 0x1000..=0x109f | 0x1780..=0x17ff | 0x3000..=0x9fff | 0xf900..=0xfaff | 0x2_0000..);
        self.text.tokenizer.is_in_word(character) && !is_unspaced
    }
}
