//! gpt-core for C. `include/gpt.h` is written from these comments, and states at its top what pointers must be.

// Exported names are `unsafe`, and each function has the one contract of the header.
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod arguments;
mod error;
mod settings;

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use arguments::{buffer, bytes, give, given, text};
use error::{Failure, GptError, bad_argument, guarded};
use gpt_core::{Generator, Image, Line, ModelFile, Speaker, normalize};
use settings::{GptOptions, GptSampling, GptStatus};

/// A model, which any number of generators can share.
pub struct GptModel {
    image: Arc<Image>,
    is_list: bool,
}

/// The texts of some speakers, on one model.
pub struct GptGenerator(Owned);

self_cell::self_cell!(
    struct Owned {
        owner: Arc<Image>,
        #[not_covariant]
        dependent: Generator,
    }
);

/// May change the `count` logits of a speaker before a token is drawn. It must neither use the generator nor throw.
pub type GptHook = Option<unsafe extern "C" fn(context: *mut c_void, speaker: usize, logits: *mut f32, count: usize)>;

fn with_generator(
    generator: Option<&mut GptGenerator>,
    work: impl FnOnce(&mut Generator) -> Result<(), Failure>,
) -> GptError {
    guarded(|| given(generator)?.0.with_dependent_mut(|_, generator| work(generator)))
}

fn with_speaker(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    work: impl FnOnce(&mut Speaker) -> Result<(), Failure>,
) -> GptError {
    with_generator(generator, |generator| work(generator.speaker(speaker)?))
}

/// Loads the bytes of a model file, which are not needed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_model_load(
    file: *const u8,
    len: usize,
    model: Option<&mut MaybeUninit<Box<GptModel>>>,
) -> GptError {
    guarded(|| {
        // SAFETY: the header's contract.
        let file = unsafe { bytes(file, len) }?;
        let file = ModelFile::parse(file)?;
        given(model)?
            .write(Box::new(GptModel { image: file.image()?.into(), is_list: file.description().items.is_some() }));
        Ok(())
    })
}

/// Its generators keep what they need, and may outlive it. Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_model_free(_model: Option<Box<GptModel>>) {}

/// How many tokens the model has, and how many it sees at once. If it `is_list`, its prompts start with a new line and
/// its lines are items. Each output may be null.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_model_shape(
    model: Option<&GptModel>,
    vocab: Option<&mut MaybeUninit<usize>>,
    context: Option<&mut MaybeUninit<usize>>,
    is_list: Option<&mut MaybeUninit<bool>>,
) -> GptError {
    guarded(|| {
        let config = *given(model)?.image.model().config();
        give(vocab, config.vocab);
        give(context, config.context);
        give(is_list, given(model)?.is_list);
        Ok(())
    })
}

/// The bytes that a generator with these options will take, beside the model.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_generator_bytes(
    model: Option<&GptModel>,
    options: Option<&GptOptions>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> GptError {
    guarded(|| {
        let len = Generator::memory_len(given(model)?.image.model().config(), &(*given(options)?).into());
        let len = Some(len).filter(|&len| len > 0).ok_or_else(|| bad_argument("an option is out of its range"))?;
        given(bytes)?.write(len.saturating_mul(size_of::<f32>()));
        Ok(())
    })
}

/// Takes all the memory that the generator will use. Each speaker starts with its number as its seed.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_generator_new(
    model: Option<&GptModel>,
    options: Option<&GptOptions>,
    generator: Option<&mut MaybeUninit<Box<GptGenerator>>>,
) -> GptError {
    guarded(|| {
        let (image, options) = (Arc::clone(&given(model)?.image), (*given(options)?).into());
        given(generator)?
            .write(Box::new(GptGenerator(Owned::try_new(image, |image| Generator::new(image.model(), options))?)));
        Ok(())
    })
}

/// Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_generator_free(_generator: Option<Box<GptGenerator>>) {}

/// The bytes of a token, which last as long as the model and do not end in a zero. It is for set-up, not for a hook.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_token(
    model: Option<&GptModel>,
    id: u32,
    bytes: Option<&mut MaybeUninit<*const u8>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> GptError {
    guarded(|| {
        let (tokenizer, bytes, len) = (given(model)?.image.model().tokenizer(), given(bytes)?, given(len)?);
        if id as usize >= tokenizer.vocab() {
            return Err(gpt_core::Error::UnknownToken(id).into());
        }
        bytes.write(tokenizer.token(id).as_ptr());
        len.write(tokenizer.token(id).len());
        Ok(())
    })
}

/// Ends every line where this would begin. It is case-sensitive, and up to 60 characters long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_stop_at(generator: Option<&mut GptGenerator>, stop: *const c_char) -> GptError {
    // SAFETY: the header's contract.
    with_generator(generator, |generator| Ok(generator.rules().stop(&normalize(unsafe { text(stop) }?)).map(drop)?))
}

/// Blocks each line of `words`: a whole word or phrase, in any letter case. A file's text will do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_block(generator: Option<&mut GptGenerator>, words: *const c_char) -> GptError {
    // SAFETY: the header's contract.
    with_generator(generator, |generator| Ok(generator.rules().block(&normalize(unsafe { text(words) }?)).map(drop)?))
}

/// Allows these characters. Once any is allowed, no other is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_allow(generator: Option<&mut GptGenerator>, characters: *const c_char) -> GptError {
    with_generator(generator, |generator| {
        // SAFETY: the header's contract.
        Ok(generator.rules().allow(&normalize(unsafe { text(characters) }?)).map(drop)?)
    })
}

/// Removes the stop strings, the blocked words and the allowed characters.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_clear_rules(generator: Option<&mut GptGenerator>) -> GptError {
    with_generator(generator, |generator| {
        generator.rules().clear();
        Ok(())
    })
}

/// Forgets a speaker's text.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_clear(generator: Option<&mut GptGenerator>, speaker: usize) -> GptError {
    with_speaker(generator, speaker, |speaker| {
        speaker.clear();
        Ok(())
    })
}

/// Appends to a speaker's text, which ends its line. Steps read it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_feed(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    prompt: *const c_char,
) -> GptError {
    // SAFETY: the header's contract.
    with_speaker(generator, speaker, |speaker| Ok(speaker.feed(unsafe { text(prompt) }?).map(drop)?))
}

/// Makes the speaker `to` a copy of `from`. It would say the same until it is given another seed.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_fork(generator: Option<&mut GptGenerator>, from: usize, to: usize) -> GptError {
    with_generator(generator, |generator| Ok(generator.fork(from, to).map(drop)?))
}

/// A speaker's settings, with the seed from which its random numbers would go on as they do.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_sampling(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    sampling: Option<&mut MaybeUninit<GptSampling>>,
) -> GptError {
    with_speaker(generator, speaker, |speaker| {
        given(sampling).map(|sampling| _ = sampling.write(speaker.sampling().into()))
    })
}

/// Goes on with other settings, and from the start of their seed.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_set_sampling(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    sampling: Option<&GptSampling>,
) -> GptError {
    with_speaker(generator, speaker, |speaker| Ok(speaker.set_sampling((*given(sampling)?).into()).map(drop)?))
}

/// Begins a line that goes on from the speaker's text. With `is_item` a new line ends it, as one does an item of a list.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_speak(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    min_tokens: usize,
    max_tokens: usize,
    is_item: bool,
) -> GptError {
    with_speaker(generator, speaker, |speaker| {
        speaker.speak(Line { min_tokens, max_tokens, is_item });
        Ok(())
    })
}

/// Runs up to `budget` tokens through the model, in turns among the speakers. `ran` gets how many, which is fewer if
/// nobody has more to do. `hook`, `context` and `ran` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_step(
    generator: Option<&mut GptGenerator>,
    budget: usize,
    hook: GptHook,
    context: *mut c_void,
    ran: Option<&mut MaybeUninit<usize>>,
) -> GptError {
    with_generator(generator, |generator| {
        let mut call = |speaker, logits: &mut [f32]| {
            if let Some(hook) = hook {
                // SAFETY: the hook is the caller's, and is given logits that last for its call.
                unsafe { hook(context, speaker, logits.as_mut_ptr(), logits.len()) }
            }
        };
        give(ran, generator.step_with(budget, &mut call));
        Ok(())
    })
}

/// Writes as many whole characters of the speaker's line as are ready and fit, and a zero. `capacity` must be 5 or
/// more. `len` gets their bytes, and may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_read(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    to: *mut c_char,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> GptError {
    with_speaker(generator, speaker, |speaker| {
        if capacity < 5 {
            return Err(gpt_core::Error::Buffer { needed: 5 }.into());
        }
        // SAFETY: the header's contract.
        let to = unsafe { buffer(to.cast(), capacity) }?;
        give(len, speaker.read_into(&mut to[..capacity - 1]).len());
        Ok(())
    })
}

/// What a speaker is doing, or why its line is over. Some of a line that is over may still be unread.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_status(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    status: Option<&mut MaybeUninit<GptStatus>>,
) -> GptError {
    with_speaker(generator, speaker, |speaker| given(status).map(|status| _ = status.write(speaker.status().into())))
}

/// Begins to score a text of up to 512 tokens as what the speaker says next. The speaker's own text stays as it is.
/// Its line must be over, and read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_start_score(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    line: *const c_char,
) -> GptError {
    // SAFETY: the header's contract.
    with_speaker(generator, speaker, |speaker| Ok(speaker.start_score(unsafe { text(line) }?)?))
}

/// The natural logarithm of that text's probability, once the status is `GPT_STATUS_SCORED`. `tokens` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn gpt_score(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    log_probability: Option<&mut MaybeUninit<f32>>,
    tokens: Option<&mut MaybeUninit<usize>>,
) -> GptError {
    with_speaker(generator, speaker, |speaker| {
        let score = speaker.score().ok_or_else(|| bad_argument("the speaker has no score ready"))?;
        given(log_probability)?.write(score.log_probability);
        give(tokens, score.tokens);
        Ok(())
    })
}

/// Writes all that a speaker needs to go on with the same text, but for the rules. `len` gets its bytes, even if they
/// do not fit. If `to` is null, `len` gets a capacity that is always enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_save(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    to: *mut u8,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> GptError {
    with_speaker(generator, speaker, |speaker| {
        let Err(gpt_core::Error::Buffer { needed }) = speaker.save(&mut []) else { unreachable!("a save has bytes") };
        given(len)?.write(if to.is_null() { speaker.most_saved_len() } else { needed });
        if !to.is_null() {
            // SAFETY: the header's contract. A buffer that is too short is left as it is.
            speaker.save(if capacity < needed { &mut [] } else { unsafe { buffer(to, needed) }? })?;
        }
        Ok(())
    })
}

/// Makes a speaker the one that was saved, from the same model, window and type of cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpt_restore(
    generator: Option<&mut GptGenerator>,
    speaker: usize,
    saved: *const u8,
    len: usize,
) -> GptError {
    // SAFETY: the header's contract.
    with_speaker(generator, speaker, |speaker| Ok(speaker.restore(unsafe { bytes(saved, len) }?)?))
}
