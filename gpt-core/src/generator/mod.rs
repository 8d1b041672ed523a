//! Prompts in, lines out: for one speaker or many, all at once or a little each frame.

mod check;
mod engine;
#[cfg(feature = "cuda")]
mod gpu;
mod line;
mod options;
mod rules;
mod sampler;
mod saved;
mod speaker;
mod text;
mod voice;

use bytemuck::cast_slice_mut;
use engine::{Engine, Pass};
use gpt_kernels::Memory;
pub use line::{Line, Status, Stop};
pub use options::{Options, Unknown};
pub use rules::Rules;
pub use sampler::Sampling;
use speaker::Voices;
pub use speaker::{Score, Speaker};
use voice::{STATE_LEN, Voice};

use crate::{Config, Error, Model, carve, carved_len, word_scratch_len};

/// The bytes of the longest word that [`Speaker::feed`] encodes in one piece.
const LONGEST_WORD: usize = 512;

/// Writes the texts of its speakers, on one shared model. After it is made, it allocates nothing.
///
/// For one text, [`stream`](Self::stream) is all that is needed. A game gives each speaker a line, and calls
/// [`step`](Self::step) once a frame:
///
/// ```
/// # fn frames(model: gpt_core::Model) -> Result<(), gpt_core::Error> {
/// use gpt_core::{Generator, Line, Options, Sampling};
///
/// let mut crowd = Generator::new(model, Options { speakers: 9, window: 64, ..Options::default() })?;
/// crowd.rules().stop("\n")?.block("villain")?;
/// crowd.speaker(0)?.feed("First Citizen:\n")?;
/// for citizen in 1..9 {
///     let sampling = Sampling { seed: citizen as u64, ..Sampling::default() };
///     crowd.fork(0, citizen)?.set_sampling(sampling)?.speak(Line::up_to(40));
/// }
/// while crowd.step(16) > 0 {
///     crowd.speaker(1)?.read().for_each(|character| print!("{character}"));
/// }
/// # Ok(()) }
/// ```
///
/// No speaker's text depends on the budgets, or on what the others do.
pub struct Generator<'a> {
    parts: Speaker<'a>,
    /// The ids, the speakers and the starts of those who take one token each in the next pass.
    queue: Memory<'a>,
    /// The speaker whom the next step serves first.
    turn: usize,
}

impl<'a> Generator<'a> {
    /// A generator with its memory on the heap.
    #[cfg(feature = "alloc")]
    pub fn new(model: Model<'a>, options: Options) -> Result<Self, Error> {
        let options = options.settled(model.config())?;
        Self::on_heap(model, options, Self::lens(model.config(), &options))
    }

    /// A generator whose model runs on a GPU. It has no exact mode, rounds differently for different budgets and
    /// batches, and allocates. Look at [`fault`](Self::fault) after making it, and before using what it wrote.
    #[cfg(feature = "cuda")]
    pub fn on_gpu(model: Model<'a>, options: Options, cuda: gpt_kernels::cuda::Cuda) -> Result<Self, Error> {
        let options = Options { threads: 1, ..options }.settled(model.config())?;
        if options.exact {
            return Err(Error::Options("exact mode needs the CPU"));
        }
        let mut lens = Self::lens(model.config(), &options);
        // The cache and the kernels' scratch.
        [lens[0], lens[2]] = [0, 0];
        let mut generator = Self::on_heap(model, options, lens)?;
        generator.parts.engine.gpu = Some(gpu::Gpu::new(cuda, &model, &options).into());
        Ok(generator)
    }

    /// Why its GPU has stopped working, if it has. What was drawn since then means nothing.
    #[cfg(feature = "cuda")]
    pub fn fault(&self) -> Option<&str> {
        gpt_kernels::Backend::fault(&self.parts.engine.gpu.as_ref()?.cuda)
    }

    #[cfg(feature = "alloc")]
    fn on_heap(model: Model<'a>, options: Options, lens: [usize; 7]) -> Result<Self, Error> {
        let refused = Error::OutOfMemory(Self::memory_len(model.config(), &options).saturating_mul(size_of::<f32>()));
        let pieces = lens.map(|len| gpt_kernels::Aligned::try_zeros(len).map(Memory::Owned));
        let [Some(a), Some(b), Some(c), Some(d), Some(e), Some(f), Some(g)] = pieces else { return Err(refused) };
        Ok(Self::from_pieces(model, options, [a, b, c, d, e, f, g]))
    }

    /// A generator in the caller's memory, which must be [`Self::memory_len`] long or more, and may hold anything.
    pub fn in_memory(model: Model<'a>, options: Options, memory: &'a mut [f32]) -> Result<Self, Error> {
        let (options, needed) = (options.settled(model.config())?, Self::memory_len(model.config(), &options));
        if memory.len() < needed {
            return Err(Error::Memory { needed });
        }
        Ok(Self::from_pieces(model, options, carve(memory, Self::lens(model.config(), &options)).map(Memory::Borrowed)))
    }

    /// How many f32 a generator needs, beside the model's image. It is 0 for options that would be refused.
    pub fn memory_len(config: &Config, options: &Options) -> usize {
        let Ok(options) = options.settled(config) else { return 0 };
        let lens = Self::lens(config, &options).map(|len| carved_len([len.min(usize::MAX / 2)]));
        lens.into_iter().fold(0, usize::saturating_add)
    }

    /// The speaker of that number, counted from 0.
    pub fn speaker(&mut self, index: usize) -> Result<&mut Speaker<'a>, Error> {
        if index >= self.parts.engine.options.speakers {
            return Err(Error::UnknownSpeaker(index));
        }
        self.parts.index = index;
        Ok(&mut self.parts)
    }

    /// The rules of every speaker's lines.
    pub fn rules(&mut self) -> &mut Rules<'a> {
        &mut self.parts.rules
    }

    /// Makes the speaker `to` a copy of `from`, with as much of its text as steps have read, and returns it. It would
    /// say the same until it is given another seed.
    pub fn fork(&mut self, from: usize, to: usize) -> Result<&mut Speaker<'a>, Error> {
        let mut voice = self.speaker(to).map(drop).and(self.speaker(from))?.voice();
        voice.pending();
        let (cached, used) = (voice.state.cached, STATE_LEN + voice.len() + voice.state.unscored as usize);
        let (len, Speaker { engine, voices, .. }) = (Voice::memory_len(self.parts.voices.window), &mut self.parts);
        if from != to {
            voices.memory.copy_within(from * len..from * len + used, to * len);
            engine.copy_cache([from as u32, to as u32], cached as usize);
        }
        self.speaker(to)
    }

    /// Runs up to `budget` tokens through the model, in turns among the speakers, and returns how many it ran. Each
    /// token that is drawn, scored, read from a prompt or read again after the window has moved counts as one. Fewer
    /// than `budget` means that nobody has anything to do.
    pub fn step(&mut self, budget: usize) -> usize {
        self.step_with(budget, &mut |_, _| {})
    }

    /// As [`step`](Self::step). `hook` gets a speaker's number and may change its logits, before each draw and before
    /// the rules.
    pub fn step_with(&mut self, budget: usize, hook: &mut dyn FnMut(usize, &mut [f32])) -> usize {
        let (options, mut left) = (self.parts.engine.options, budget);
        while left > 0 {
            let busy = (0..options.speakers).filter(|&index| self.parts.voices.get(index).wanted() > 0).count();
            let Some(share) = left.checked_div(busy) else { break };
            let mut queued = 0;
            for _ in 0..options.speakers {
                let index = self.turn;
                let count = self.parts.voices.get(index).wanted().min(share.clamp(1, options.prefill_batch));
                if count > left {
                    break;
                }
                (self.turn, left) = ((index + 1) % options.speakers, left - count);
                match count {
                    0 => {}
                    1 => queued = self.enqueue(index, queued, hook),
                    _ => self.run_alone(index, count, hook),
                }
            }
            self.run_queue(queued, hook);
        }
        budget - left
    }

    /// Returns how many are queued now.
    fn enqueue(&mut self, index: usize, queued: usize, hook: &mut dyn FnMut(usize, &mut [f32])) -> usize {
        let (queue, mut voice) = (cast_slice_mut(&mut self.queue), self.parts.voices.get(index));
        let (room, first) = (queue.len() / 3, voice.pending().start);
        [queue[queued], queue[room + queued], queue[2 * room + queued]] =
            [voice.tokens[first], index as u32, voice.state.cached];
        if queued + 1 < room {
            return queued + 1;
        }
        self.run_queue(room, hook);
        0
    }

    fn run_queue(&mut self, queued: usize, hook: &mut dyn FnMut(usize, &mut [f32])) {
        let (Speaker { engine, voices, rules, scratch, .. }, queue) =
            (&mut self.parts, &*cast_slice_mut(&mut self.queue));
        let [ids, speakers, starts]: [&[u32]; 3] = [0, 1, 2].map(|row| &queue[row * queue.len() / 3..][..queued]);
        let is_last = |voice: &mut Voice| voice.pending().len() == 1;
        let wants_logits = speakers.iter().any(|&index| is_last(&mut voices.get(index as usize)));
        if queued == 0 {
            return;
        }
        let vocab = engine.model.config().vocab;
        let mut rows = engine.run(Pass { ids, speakers, starts }, wants_logits).chunks_exact_mut(vocab);
        for index in speakers.iter().map(|&index| index as usize) {
            let mut voice = voices.get(index);
            let logits = rows.next().filter(|_| is_last(&mut voice));
            voice.state.cached += 1;
            logits
                .into_iter()
                .for_each(|logits| respond(&mut voice, logits, scratch, rules, &mut |logits| hook(index, logits)));
        }
    }

    fn run_alone(&mut self, index: usize, most: usize, hook: &mut dyn FnMut(usize, &mut [f32])) {
        self.parts.index = index;
        if self.parts.run_alone(most) {
            let Speaker { engine, voices, rules, scratch, .. } = &mut self.parts;
            respond(&mut voices.get(index), engine.logits(), scratch, rules, &mut |logits| hook(index, logits));
        }
    }

    fn lens(config: &Config, options: &Options) -> [usize; 7] {
        let [cache, work, kernels] = Engine::lens(config, options);
        let voices = Voice::memory_len(options.window) * options.speakers;
        let scratch = sampler::scratch_len(config.vocab).max(word_scratch_len(LONGEST_WORD));
        [
            cache,
            work,
            kernels,
            voices,
            Rules::memory_len(config.vocab, options.rules_len),
            scratch,
            3 * Engine::most_speakers(options),
        ]
    }

    fn from_pieces(model: Model<'a>, options: Options, pieces: [Memory<'a>; 7]) -> Self {
        let ([cache, work, kernels, memory, rules, scratch, queue], tokenizer) = (pieces, model.tokenizer());
        let mut voices = Voices { memory, window: options.window, tokenizer, isa: options.isa };
        for index in 0..options.speakers {
            let (state, seed) = (voices.get(index).state, options.sampling.seed.wrapping_add(index as u64));
            *state = bytemuck::Zeroable::zeroed();
            state.set_sampling(Sampling { seed, ..options.sampling });
        }
        let (engine, rules) = (Engine::new(model, options, [cache, work, kernels]), Rules::new(tokenizer, rules));
        Self { parts: Speaker { index: 0, engine, voices, rules, scratch }, queue, turn: 0 }
    }
}

/// For one text: these act on the first speaker, and do their work at once.
impl<'a> Generator<'a> {
    /// The first speaker.
    pub fn session(&mut self) -> &mut Speaker<'a> {
        self.parts.index = 0;
        &mut self.parts
    }

    /// [`Speaker::feed`].
    pub fn feed(&mut self, text: &str) -> Result<(), Error> {
        self.session().feed(text).map(drop)
    }

    /// [`Speaker::set_sampling`].
    pub fn set_sampling(&mut self, sampling: Sampling) -> Result<(), Error> {
        self.session().set_sampling(sampling).map(drop)
    }

    /// Appends `prompt` to the text so far, and gives the characters of a line of up to `tokens` tokens as they are
    /// drawn. A character that the last token leaves unfinished comes with the next call.
    pub fn stream(&mut self, prompt: &str, tokens: usize) -> Result<impl Iterator<Item = char> + use<'_, 'a>, Error> {
        self.session().feed(prompt)?.speak(Line::up_to(tokens));
        Ok(core::iter::from_fn(|| {
            loop {
                let character = self.parts.read().next();
                if character.is_some() || self.parts.status() != Status::Speaking {
                    return character;
                }
                self.run_alone(0, usize::MAX, &mut |_, _| {});
            }
        }))
    }

    /// How likely `text`, of up to 512 tokens, is to come next.
    pub fn score(&mut self, text: &str) -> Result<Score, Error> {
        self.session().start_score(text)?;
        loop {
            match self.parts.score() {
                Some(score) => return Ok(score),
                None => self.run_alone(0, usize::MAX, &mut |_, _| {}),
            }
        }
    }

    /// For a model of a list: forgets the text so far, and gives the tokens of a new item that starts with `prompt`.
    /// They end before the new line that ends the item.
    pub fn item(&mut self, prompt: &str) -> Result<impl Iterator<Item = u32> + use<'_, 'a>, Error> {
        let start = self.parts.voices.tokenizer.line_id();
        self.session().replace(&[start])?.feed(prompt)?.speak(Line { is_item: true, ..Line::up_to(usize::MAX) });
        Ok(core::iter::from_fn(|| {
            loop {
                if let Some((&id, rest)) = self.parts.read_tokens().split_first() {
                    let put_back = rest.len() as u32;
                    self.parts.voice().state.line.taken -= put_back;
                    return Some(id);
                }
                self.parts.read().for_each(drop);
                (self.parts.status() == Status::Speaking).then(|| self.run_alone(0, usize::MAX, &mut |_, _| {}))?;
            }
        }))
    }

    /// Draws a token with no regard to the rules, and appends it to the text. After an open space it is one that
    /// starts with that space.
    pub fn next_token(&mut self) -> u32 {
        self.session().voice().interrupt();
        self.parts.catch_up();
        let Speaker { engine, voices, scratch, .. } = &mut self.parts;
        let mut voice = voices.get(0);
        let brings_space = core::mem::take(&mut voice.state.has_open_space) != 0;
        let id = voice.choose(engine.logits(), scratch, brings_space, None);
        voice.push_given(id);
        voice.close_line();
        id
    }
}

fn respond(
    voice: &mut Voice,
    logits: &mut [f32],
    scratch: &mut [f32],
    rules: &Rules,
    hook: &mut dyn FnMut(&mut [f32]),
) {
    if voice.state.status() == Status::Scoring {
        return voice.score_next(logits);
    }
    hook(logits);
    voice.draw(logits, scratch, rules);
}
