//! `--chat`: a conversation, written out by the model's own template.

use anyhow::{Context, Result};
use gpt_core::{Bpe, Encoder, Specials, Tokenizer, Vocabulary, spell};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value, context};

/// For a model that has ChatML's tokens and no template.
const CHAT_ML: &str = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}\
    <|im_start|>assistant\n\n";
/// A template comes with a model, and so is not trusted to end.
const MOST_INSTRUCTIONS: u64 = 1_000_000;
const MOST_BYTES: usize = 8 << 20;
/// Put inside the special tokens that people type, until the template's own have been found.
const GUARD: char = '\0';

#[derive(Clone)]
pub struct Chat {
    template: String,
    /// The text of the model's start token and of its end token.
    bounds: [String; 2],
    system: Option<String>,
    /// What the user and the model have said, in turns.
    turns: Vec<String>,
}

impl Chat {
    pub fn new(vocabulary: &Vocabulary, system: Option<String>) -> Result<Self> {
        let no_template = "--chat needs a model that was trained on conversations, and this one has no chat template";
        let bpe: &Bpe = if let Vocabulary::Bpe(bpe) = vocabulary { Some(bpe) } else { None }.context(no_template)?;
        let knows_chat_ml = bpe.tokens.contains(&spell(b"<|im_start|>"));
        let template = bpe.chat_template.clone().or(knows_chat_ml.then(|| CHAT_ML.into())).context(no_template)?;
        let bounds = ["bos_token", "eos_token"].map(|role| bpe.roles.get(role).cloned().unwrap_or_default());
        Ok(Self { template, bounds, system, turns: Vec::new() })
    }

    pub fn remember(&mut self, question: &str, answer: &str) {
        self.turns.extend([question, answer].map(str::to_owned));
    }

    pub fn forget(&mut self) {
        self.turns.clear();
    }

    /// The ids of the conversation so far and `question`, up to where the answer starts.
    pub fn prompt(&self, question: &str, tokenizer: Tokenizer, specials: Specials) -> Result<Vec<u32>> {
        let turns =
            ["user", "assistant"].into_iter().cycle().zip(self.turns.iter().map(String::as_str).chain([question]));
        let messages =
            self.system.as_deref().map(|system| ("system", system)).into_iter().chain(turns).map(|(role, text)| {
                let content = if specials == Specials::AsText { guarded(text, tokenizer) } else { text.to_owned() };
                context! { role, content }
            });
        let rendered = self.render(messages.collect()).context("cannot use the model's chat template")?;

        let (mut encoder, mut ids, mut rest) = (Encoder::new(tokenizer), Vec::new(), rendered.as_str());
        while !rest.is_empty() {
            let found = tokenizer.find_added(rest, Specials::AsTokens);
            let place = found.as_ref().map_or(rest.len()..rest.len(), |(place, _)| place.clone());
            encoder.encode(&rest[..place.start].replace(GUARD, ""), Specials::AsText, &mut ids)?;
            ids.extend(found.map(|(_, id)| id));
            rest = &rest[place.end..];
        }
        Ok(ids)
    }

    /// With white space handled as in transformers.
    fn render(&self, messages: Vec<Value>) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_fuel(Some(MOST_INSTRUCTIONS));
        jinja.add_function("raise_exception", |reason: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, reason))
        });
        let [bos_token, eos_token] = self.bounds.clone();
        let (names, mut text) =
            (context! { messages, bos_token, eos_token, add_generation_prompt => true }, vec![0; MOST_BYTES]);
        let mut room = &mut text[..];
        jinja.template_from_str(&self.template)?.render_captured_to(names, &mut room)?;
        let len = MOST_BYTES - room.len();
        text.truncate(len);
        Ok(String::from_utf8(text)?)
    }
}

fn guarded(mut text: &str, tokenizer: Tokenizer) -> String {
    let mut guarded = String::new();
    while let Some((place, _)) = tokenizer.find_added(text, Specials::AsTokens) {
        guarded.push_str(&text[..place.start]);
        guarded.extend(text[place.clone()].chars().flat_map(|character| [character, GUARD]));
        text = &text[place.end..];
    }
    guarded + text
}
