//! `gpt-run MODEL --interactive`.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, bail};
use clap::Parser;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use signal_hook::consts::SIGINT;

use crate::flags::{GenerateFlags, Settings};
use crate::loaded::Loaded;
use crate::prompt::unescape;
use crate::writer::{Style, Writer};

const HELP: &str = r"Type a prompt, with \n for a new line. An empty line writes with no prompt.
  /settings          show the settings
  /set NAME VALUE    change one, as in /set temperature 0.5
  /carry [on|off]    carry the text on from turn to turn
  /reset             forget the text so far
  /load MODEL        load another model
  /help              show this
  /quit              leave, as Ctrl-D does; Ctrl-C only stops the text
Write \/ for a prompt that starts with a slash and a letter, and \\ for a backslash.";

/// What outlasts a model.
struct Conversation {
    editor: DefaultEditor,
    settings: Settings,
    carry: bool,
    /// The prompt of the command line, which is the first turn.
    opening: Option<String>,
}

/// What a turn leads to.
enum Next {
    Turn,
    Model(Box<Loaded>),
    End,
}

pub fn converse(flags: &GenerateFlags, out: &mut impl Write) -> Result<()> {
    let mut loaded = Loaded::open(flags.model.as_deref().context("no model is named")?, flags)?;
    let opening = Some(flags.prompt.clone()).filter(|prompt| !prompt.is_empty());
    let mut conversation =
        Conversation { editor: DefaultEditor::new()?, settings: flags.settings.clone(), carry: flags.chat, opening };
    let interrupted = Arc::default();
    signal_hook::flag::register(SIGINT, Arc::clone(&interrupted))?;
    note("Type a prompt, or /help.");
    loop {
        let mut writer = Writer::new(&loaded, flags)?;
        writer.interrupted = Arc::clone(&interrupted);
        let next = loop {
            match conversation.turn(&mut writer, flags, out) {
                Ok(Next::Turn) => {}
                Ok(Next::Model(next)) => break next,
                Ok(Next::End) => return Ok(()),
                // Only a broken keyboard or screen ends the session.
                Err(error) if error.is::<std::io::Error>() || error.is::<ReadlineError>() => return Err(error),
                Err(error) => note(format_args!("error: {error:#}")),
            }
        };
        drop(writer);
        loaded = *next;
    }
}

impl Conversation {
    fn turn(&mut self, writer: &mut Writer, flags: &GenerateFlags, out: &mut impl Write) -> Result<Next> {
        if let Some(prompt) = self.opening.take() {
            return self.answer(&prompt, writer, out);
        }
        let line = match self.editor.readline("> ") {
            Err(ReadlineError::Eof) => return Ok(Next::End),
            Err(ReadlineError::Interrupted) => return Ok(Next::Turn),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => bail!("the line is not UTF-8"),
            line => line?,
        };
        self.editor.add_history_entry(&line)?;
        let Some(command) = line.strip_prefix('/').filter(|rest| rest.starts_with(char::is_alphabetic)) else {
            return self.answer(&unescape(&line), writer, out);
        };
        match split_word(command) {
            ("help", _) => note(HELP),
            ("quit" | "exit", _) => return Ok(Next::End),
            ("settings", _) | ("set", "") => self.show_settings(),
            ("set", change) => self.set(split_word(change))?,
            ("carry", choice @ ("" | "on" | "off")) => {
                self.carry = if choice.is_empty() { !self.carry } else { choice == "on" };
                self.show_settings();
            }
            ("reset", _) => writer.forget(),
            ("load", path) if !path.is_empty() => {
                let loaded = Loaded::open(Path::new(path.trim_matches(['"', '\''])), flags)?;
                note(format_args!("loaded {path}"));
                return Ok(Next::Model(Box::new(loaded)));
            }
            _ => bail!("/{command} is no command: see /help"),
        }
        Ok(Next::Turn)
    }

    fn answer(&self, prompt: &str, writer: &mut Writer, out: &mut impl Write) -> Result<Next> {
        if let Err(error) = writer.prompter.tokenizer.check(&writer.prompter.normalized(prompt)) {
            note(format_args!("note: {error}; they are skipped"));
        }
        writer.interrupted.store(false, Relaxed);
        writer.write(prompt, &self.settings, if self.carry { Style::CarriedOn } else { Style::Plain }, out)?;
        Ok(Next::Turn)
    }

    /// The value goes through the parser of its flag.
    fn set(&mut self, (name, value): (&str, &str)) -> Result<()> {
        match (name, value) {
            ("seed", "random") => self.settings.seed = None,
            ("novel", "on" | "off") => self.settings.novel = value == "on",
            _ => {
                let mut arguments = self.settings.as_arguments();
                arguments.push(format!("--{name}={value}"));
                let first_line =
                    |error: clap::Error| error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
                self.settings = Settings::try_parse_from(arguments).map_err(|error| anyhow!(first_line(error)))?;
            }
        }
        self.show_settings();
        Ok(())
    }

    fn show_settings(&self) {
        let on = |is_on| if is_on { "on" } else { "off" };
        let numbers = self.settings.numbers().map(|(name, value)| format!("{name} {value}")).join(", ");
        let seed = self.settings.seed.map_or("random".to_owned(), |seed| seed.to_string());
        note(format_args!("{numbers}, seed {seed}, novel {}; carry {}", on(self.settings.novel), on(self.carry)));
    }
}

impl Settings {
    /// Those that always have a value, by the names of their flags.
    fn numbers(&self) -> [(&str, &dyn Display); 8] {
        [
            ("tokens", &self.tokens),
            ("temperature", &self.temperature),
            ("top-k", &self.top_k),
            ("top-p", &self.top_p),
            ("min-p", &self.min_p),
            ("repeat-penalty", &self.repeat_penalty),
            ("min-tokens", &self.min_tokens),
            ("count", &self.count),
        ]
    }

    /// A command line that gives these settings.
    fn as_arguments(&self) -> Vec<String> {
        let always = self.numbers().map(|(name, value)| format!("--{name}={value}"));
        let sometimes = [self.seed.map(|seed| format!("--seed={seed}")), self.novel.then(|| "--novel".to_owned())];
        ["set".to_owned()].into_iter().chain(always).chain(sometimes.into_iter().flatten()).collect()
    }
}

fn split_word(text: &str) -> (&str, &str) {
    text.trim().split_once(' ').map_or((text.trim(), ""), |(word, rest)| (word, rest.trim()))
}

fn note(line: impl Display) {
    writeln!(stderr(), "{line}").ok();
}
