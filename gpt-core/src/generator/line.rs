//! What a speaker does with logits: it draws a token of its line and holds that against the rules, or it scores one.

use super::check::{Check, Verdict};
use super::rules::Rules;
use super::sampler::sample;
use super::text::Place;
use super::voice::{LineState, MOST_BANS, MOST_UNREAD, RECENT, Voice};

/// After backing up this often with nothing gained, a line is given up.
const MOST_REJECTS: u32 = 1_000;
/// After this often, it no longer tries tokens that are only allowed as part of a stop string.
const LENIENT_REJECTS: u32 = 4;

/// How long a line may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line {
    /// Nothing ends it before it has so many tokens.
    pub min_tokens: usize,
    /// It is cut here.
    pub max_tokens: usize,
    /// Whether a new line ends it, as one does an item of a list.
    pub is_item: bool,
}

impl Line {
    /// Running text of up to so many tokens.
    pub fn up_to(max_tokens: usize) -> Self {
        Self { min_tokens: 0, max_tokens, is_item: false }
    }
}

/// What a speaker is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It has been given no line since its text last changed. Steps still read that text.
    Idle,
    /// Steps draw its line.
    Speaking,
    /// Its line is over, though some of it may still be unread.
    Stopped(Stop),
    /// Steps score a text.
    Scoring,
    /// The score is ready.
    Scored,
}

/// Why a line is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has its most tokens.
    Length,
    /// The model has ended its text, or its item.
    End,
    /// A stop string came.
    Text,
    /// The rules left no way to go on.
    Blocked,
}

impl Status {
    /// Saved speakers hold the index, so a new one goes last.
    pub(super) const ALL: [Self; 8] = [
        Self::Idle,
        Self::Speaking,
        Self::Stopped(Stop::Length),
        Self::Stopped(Stop::End),
        Self::Stopped(Stop::Text),
        Self::Stopped(Stop::Blocked),
        Self::Scoring,
        Self::Scored,
    ];

    /// `idle`, `speaking`, `scoring` or `scored`; or, once stopped, `length`, `end`, `stop` or `blocked`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Speaking => "speaking",
            Self::Stopped(Stop::Length) => "length",
            Self::Stopped(Stop::End) => "end",
            Self::Stopped(Stop::Text) => "stop",
            Self::Stopped(Stop::Blocked) => "blocked",
            Self::Scoring => "scoring",
            Self::Scored => "scored",
        }
    }
}

impl Voice<'_> {
    pub fn begin_line(&mut self, Line { min_tokens, max_tokens, is_item }: Line) {
        let was_cut = self.state.status() == Status::Stopped(Stop::Length);
        self.interrupt();
        self.start_text();
        let (len, before) = (self.state.len, self.state.line);
        let start = Place { token: len, byte: self.state.has_open_space };
        // A line that was cut short may have left a character unfinished.
        let (shown, limit) = if was_cut && start.byte == 0 { (before.shown, before.limit) } else { (start, start) };
        let ([min_tokens, max_tokens], checked) = (
            [min_tokens, max_tokens].map(|count| count.try_into().unwrap_or(u32::MAX)),
            len.saturating_sub(RECENT as u32),
        );
        let (is_item, is_after_word) = (is_item.into(), (checked > 0).into());
        self.state.line = LineState {
            min_tokens,
            max_tokens,
            is_item,
            drawn: 0,
            start,
            shown,
            limit,
            taken: len,
            checked,
            is_after_word,
            rejects: 0,
        };
        self.state.set_status(if max_tokens == 0 { Status::Stopped(Stop::Length) } else { Status::Speaking });
    }

    /// Ends what it is doing. Tokens that the rules have not passed, or that were being scored, are taken back.
    pub fn interrupt(&mut self) {
        match self.state.status() {
            Status::Speaking => self.end_line(self.state.line.limit, self.first_retractable(), Stop::Length),
            Status::Scoring => self.truncate(self.len() - self.state.scored as usize),
            _ => {}
        }
        (self.state.unscored, self.state.scored) = (0, 0);
        self.state.set_status(Status::Idle);
    }

    /// An empty text gets the start token.
    pub fn start_text(&mut self) {
        if self.len() == 0 {
            self.push_given(self.tokenizer.start_id());
        }
    }

    /// The tokens that it wants run.
    pub fn wanted(&mut self) -> usize {
        let is_read = self.len().saturating_sub(self.state.line.shown.token as usize) < MOST_UNREAD;
        match self.state.status() {
            Status::Speaking if is_read => self.pending().len(),
            Status::Scoring => self.pending().len(),
            // The last token runs when there is a use for its logits.
            Status::Idle => self.pending().len().saturating_sub(1),
            _ => 0,
        }
    }

    /// Draws a token from `logits`, which it changes.
    pub fn choose(
        &mut self,
        logits: &mut [f32],
        scratch: &mut [f32],
        brings_space: bool,
        rules: Option<&Rules>,
    ) -> u32 {
        if brings_space {
            let others = (0..).zip(&mut *logits).filter(|(id, _)| !self.tokenizer.token(*id).starts_with(b" "));
            others.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        }
        rules.inspect(|rules| rules.mask(logits, brings_space.into(), self.state.line.rejects >= LENIENT_REJECTS));
        let (sampling, recent) = (self.state.sampling(), self.len().saturating_sub(RECENT)..self.len());
        sample(self.isa, logits, &sampling, &self.tokens[recent], self.state.uniform(), scratch)
    }

    pub fn draw(&mut self, logits: &mut [f32], scratch: &mut [f32], rules: &Rules) {
        let (len, line) = (self.state.len, self.state.line);
        let ends = if line.drawn < line.min_tokens { self.tokenizer.ends() } else { &[] };
        let bans = self.state.bans().iter().filter(|[token, _]| *token == len).map(|[_, id]| id);
        for &id in bans.chain(ends) {
            logits.get_mut(id as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
        }
        let id = self.choose(logits, scratch, line.start == Place { token: len, byte: 1 }, Some(rules));
        if logits[id as usize] == f32::NEG_INFINITY {
            return self.give_up();
        }

        let is_end = self.tokenizer.is_end(id);
        if !is_end {
            self.push(id);
            self.state.line.drawn += 1;
        }
        let line = &self.state.line;
        let ending = if is_end { Some(Stop::End) } else { (line.drawn >= line.max_tokens).then_some(Stop::Length) };
        match (Check { rules, text: self.text(), line, ending, reach: Place::at(0) }).verdict() {
            Verdict::Keep { checked, is_after_word } => self.keep(checked, is_after_word),
            Verdict::Reject(token) => self.back_up(token, id),
            Verdict::End(limit, end, stop) => {
                self.end_line(limit, end.tokens_before(), stop);
                // The model knows that it has ended, if the text goes on.
                (is_end && stop == Stop::End).then(|| self.push(id));
            }
        }
    }

    /// Adds to the score that of the next token that waits.
    pub fn score_next(&mut self, logits: &mut [f32]) {
        let (id, top) = (self.tokens[self.len()], gpt_kernels::greatest(self.isa, logits));
        let shortfall = top - logits[id as usize];
        self.state.log_probability -= shortfall + libm::logf(gpt_kernels::into_odds(self.isa, logits, top, 1.0));
        (self.state.unscored, self.state.scored) = (self.state.unscored - 1, self.state.scored + 1);
        self.push(id);
        if self.state.unscored == 0 {
            self.interrupt();
            self.state.set_status(Status::Scored);
        }
    }

    fn keep(&mut self, checked: u32, is_after_word: bool) {
        let line = &mut self.state.line;
        if checked > line.checked.max(line.start.token) {
            line.rejects = 0;
        }
        (line.checked, line.is_after_word, line.limit) =
            (checked, is_after_word.into(), line.limit.max(Place::at(checked)));
        self.state.retain_bans(|token| token >= checked);
        if self.len() - checked as usize >= MOST_UNREAD - 1 {
            self.give_up();
        }
    }

    /// `last` is the id that was just drawn, which is not among the tokens if it is an end.
    fn back_up(&mut self, token: u32, last: u32) {
        let token = token.max(self.first_retractable()).min(self.state.len);
        let id = self.text().tokens.get(token as usize).copied().unwrap_or(last);
        self.state.retain_bans(|banned| banned <= token);
        if self.state.ban_count as usize == MOST_BANS || self.state.line.rejects >= MOST_REJECTS {
            return self.give_up();
        }
        self.state.bans[self.state.ban_count as usize] = [token, id];
        self.state.ban_count += 1;
        self.state.line.rejects += 1;
        self.retract_to(token);
    }

    fn give_up(&mut self) {
        self.end_line(self.state.line.limit, self.first_retractable(), Stop::Blocked);
    }

    fn end_line(&mut self, limit: Place, len: u32, stop: Stop) {
        self.retract_to(len);
        let state = &mut *self.state;
        (state.line.limit, state.line.checked, state.ban_count) = (limit, limit.token.min(len), 0);
        state.has_open_space &= u32::from(state.line.drawn == 0);
        state.set_status(Status::Stopped(stop));
    }

    fn retract_to(&mut self, len: u32) {
        self.state.line.drawn = self.state.line.drawn.saturating_sub(self.state.len - len);
        self.truncate(len as usize);
    }

    fn first_retractable(&self) -> u32 {
        self.state.line.checked.max(self.state.line.start.token)
    }
}
