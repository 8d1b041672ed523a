//! Writes a model's samples: running text as it is drawn, or whole items of a list. Several are drawn as one batch.

use std::collections::{HashSet, VecDeque};
use std::io::Write;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpt_core::{Generator, ItemFilter, Line, Options, Random, Status};
use serde::Serialize;

use crate::device_selection::{Workload, create_generator};
use crate::flags::{GenerateFlags, Settings};
use crate::loaded::Loaded;
use crate::prompt::{Prompt, Prompter};
use crate::rules::RuleTexts;

/// A small model writes a character faster than the system takes it, so output is flushed no more often than this.
const FLUSH_EVERY: Duration = Duration::from_millis(15);
/// After this many useless items in a row, the model is taken to have no others.
const MOST_REJECTS: usize = 1_000;
/// The most samples in a batch, and the most numbers that their memory may take.
const MOST_AT_ONCE: usize = 32;
const MOST_MEMORY: usize = 256 << 20;
/// The speaker who reads the prompt. Each sample is a fork of it.
const READER: usize = 0;
/// Items and chat replies usually end long before `--tokens`. These lengths only serve to choose the device.
const EXPECTED_ITEM_TOKENS: usize = 16;
const EXPECTED_REPLY_TOKENS: usize = 128;
const EXPECTED_INTERACTIVE_TURNS: f64 = 5.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    Json,
    /// As `Plain`, but running text goes on from what was written before.
    CarriedOn,
}

#[derive(Serialize)]
struct Sample<'a> {
    text: String,
    prompt_ids: &'a [u32],
    ids: Vec<u32>,
    seed: u64,
    stop: &'static str,
    /// Who is still drawing it.
    #[serde(skip)]
    speaker: Option<usize>,
    /// How much of `text` has been printed, once its prompt has.
    #[serde(skip)]
    printed: Option<usize>,
}

pub struct Writer<'a> {
    generator: Generator<'a>,
    speakers: usize,
    pub prompter: Prompter<'a>,
    known: Option<&'a ItemFilter<Vec<u8>>>,
    printed: HashSet<String>,
    /// While it is set, no more is written.
    pub interrupted: Arc<AtomicBool>,
}

impl<'a> Writer<'a> {
    pub fn new(loaded: &'a Loaded, flags: &GenerateFlags) -> Result<Self> {
        let (model, prompter) = (loaded.image.model(), Prompter::new(loaded, flags));
        let (config, rules) = (model.config(), RuleTexts::read(&flags.rules)?);
        let mut window = flags.window.map_or(config.context, |window| window.get());
        ensure!(window <= config.context, "--window is more than the model's context, {}", config.context);
        let prompt_tokens = if flags.interactive { 0 } else { prompter.prompt(&flags.prompt, 0)?.ids.len() };
        // A window that is never filled changes nothing, and a large model's would take much memory.
        if !flags.interactive {
            window = window.min(prompt_tokens.saturating_add(flags.settings.tokens).saturating_add(8));
        }
        let (cache, exact, rules_len) = (flags.cache, flags.exact, rules.room());
        let with = |speakers| Options { speakers, window, cache, exact, rules_len, ..flags.machine.options(config) };
        let mut counts = 2..=1 + flags.settings.count.clamp(1, MOST_AT_ONCE);
        let speakers = counts.rfind(|&count| Generator::memory_len(config, &with(count)) <= MOST_MEMORY).unwrap_or(2);

        let workload = estimate_workload(loaded, flags, prompt_tokens.min(window), speakers - 1);
        let mut generator = create_generator(flags.machine.device, model, with(speakers), workload)?;
        rules.apply(generator.rules(), model.tokenizer())?;
        let (known, printed) = (loaded.items.as_ref(), HashSet::new());
        Ok(Self { generator, speakers, prompter, known, printed, interrupted: Arc::default() })
    }

    /// Forgets the text so far.
    pub fn forget(&mut self) {
        self.generator.session().clear();
        self.prompter.forget();
    }

    /// Each sample has a seed of its own, which alone repeats it. The first one's is the seed of `settings`.
    pub fn write(&mut self, typed: &str, settings: &Settings, style: Style, out: &mut impl Write) -> Result<()> {
        ensure!(self.known.is_some() || !settings.novel, "--novel needs a model that was trained with --lines");
        ensure!(settings.min_tokens <= settings.tokens, "--min-tokens is more than --tokens");
        if style != Style::CarriedOn {
            self.prompter.forget();
        }
        let prompt = &self.prompter.prompt(typed, settings.tokens)?;
        self.read(prompt, style)?;
        let line = Line { min_tokens: settings.min_tokens, max_tokens: settings.tokens, is_item: self.known.is_some() };
        let (streams, mut seeds) = (self.known.is_none() && style != Style::Json, seeds(settings));

        let (mut free, mut samples) = (Vec::from_iter(READER + 1..self.speakers), VecDeque::<Sample>::new());
        let (mut written, mut rejects, mut flushed, mut last) = (0, 0, None::<Instant>, (READER, String::new()));
        while written < settings.count {
            while let Some(speaker) = free.pop_if(|_| samples.len() < (settings.count - written).min(4 * MOST_AT_ONCE))
            {
                let seed = seeds.next().unwrap_or_default();
                self.generator.fork(READER, speaker)?.set_sampling(settings.sampling(seed))?.speak(line);
                let (text, ids, prompt_ids) = (String::new(), Vec::new(), &prompt.ids[..]);
                samples.push_back(Sample {
                    text,
                    prompt_ids,
                    ids,
                    seed,
                    stop: "",
                    speaker: Some(speaker),
                    printed: None,
                });
                last.0 = speaker;
            }
            self.advance(&mut samples, &mut free)?;

            let is_interrupted = self.interrupted.load(Relaxed);
            while let Some(first) = samples.front_mut() {
                if streams {
                    let opening = [if written > 0 { "\n" } else { "" }, &prompt.shown]
                        .map(|part| first.printed.map_or(part, |_| ""));
                    write!(out, "{}{}{}", opening[0], opening[1], &first.text[first.printed.unwrap_or(0)..])?;
                    first.printed = Some(first.text.len());
                }
                let Some(sample) = samples.pop_front_if(|first| first.speaker.is_none() || is_interrupted && streams)
                else {
                    break;
                };
                if self.is_useless(format!("{}{}", prompt.shown, sample.text).trim(), &sample, settings) {
                    rejects += 1;
                    let may_go_on = rejects < MOST_REJECTS && settings.temperature > 0.0;
                    ensure!(
                        may_go_on,
                        "after {written} items the model gives no more {}",
                        if sample.stop == "blocked" {
                            "that the rules allow"
                        } else {
                            "new ones: try a higher --temperature"
                        }
                    );
                    continue;
                }
                match style {
                    Style::Json => writeln!(out, "{}", serde_json::to_string(&sample)?)?,
                    _ if streams => writeln!(out)?,
                    _ => writeln!(out, "{}{}", prompt.shown, sample.text)?,
                }
                if sample.stop == "blocked" && streams {
                    writeln!(std::io::stderr(), "note: the text ends here, since the rules leave no way to go on")?;
                }
                (written, rejects, last.1) = (written + 1, 0, sample.text);
                if is_interrupted {
                    break;
                }
            }
            if is_interrupted {
                break;
            } else if flushed.is_none_or(|flushed| flushed.elapsed() >= FLUSH_EVERY) {
                out.flush()?;
                flushed = Some(Instant::now());
            }
        }

        self.generator.fork(last.0, READER)?;
        (READER + 1..self.speakers)
            .try_for_each(|speaker| self.generator.speaker(speaker).map(|speaker| _ = speaker.clear()))?;
        self.prompter.remember(typed, &last.1);
        Ok(())
    }

    fn read(&mut self, prompt: &Prompt, style: Style) -> Result<()> {
        let reader = self.generator.speaker(READER)?;
        if self.known.is_some() {
            let start = reader.model().tokenizer().line_id();
            reader.replace(&[&[start], &prompt.ids[..]].concat())?;
        } else if style == Style::CarriedOn && !self.prompter.is_chat() {
            prompt.ids.iter().try_for_each(|&id| reader.push(id))?;
        } else {
            reader.replace(&prompt.ids)?;
        }
        reader.feed(prompt.open)?;
        if reader.status() == Status::Idle {
            self.generator.step(usize::MAX);
        }
        Ok(())
    }

    /// Has each sample draw about one more token, and frees the speakers of those that are done.
    fn advance(&mut self, samples: &mut VecDeque<Sample>, free: &mut Vec<usize>) -> Result<()> {
        let backlogs =
            samples.iter().filter_map(|sample| Some(self.generator.speaker(sample.speaker?).ok()?.backlog()));
        let budget = backlogs.sum();
        self.generator.step(budget);
        crate::check(&self.generator)?;
        for sample in samples {
            let Some(index) = sample.speaker else { continue };
            let speaker = self.generator.speaker(index)?;
            sample.ids.extend(speaker.read_tokens());
            sample.text.extend(speaker.read());
            if speaker.status() != Status::Speaking {
                sample.stop = speaker.status().name();
                free.extend(sample.speaker.take());
            }
        }
        Ok(())
    }

    /// Whether it is an item that is blank or was given up, or had to be novel and is not.
    fn is_useless(&mut self, item: &str, sample: &Sample, settings: &Settings) -> bool {
        let Some(known) = self.known else { return false };
        let is_broken = item.is_empty() && settings.tokens > 0 || sample.stop == "blocked";
        is_broken || settings.novel && (known.contains(item) || !self.printed.insert(item.to_owned()))
    }
}

fn estimate_workload(loaded: &Loaded, flags: &GenerateFlags, prompt_tokens: usize, batch_size: usize) -> Workload {
    let Settings { tokens, min_tokens, count, .. } = flags.settings;
    let expected_tokens = if loaded.items.is_some() {
        EXPECTED_ITEM_TOKENS
    } else if flags.chat {
        EXPECTED_REPLY_TOKENS
    } else {
        tokens
    };
    let sample_tokens = expected_tokens.max(min_tokens).min(tokens) as f64;
    let turn_count = if flags.interactive { EXPECTED_INTERACTIVE_TURNS } else { 1.0 };
    Workload {
        prompt_tokens: prompt_tokens as f64,
        decode_steps: turn_count * sample_tokens * count.div_ceil(batch_size) as f64,
        batch_size: batch_size as f64,
    }
}

/// Drawn seeds are small enough for any reader of JSON.
fn seeds(settings: &Settings) -> impl Iterator<Item = u64> + use<> {
    let first = settings.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let mut random = Random::new(first).branch(0);
    iter::once(first).chain(iter::repeat_with(move || random.next_u64() >> 11))
}
