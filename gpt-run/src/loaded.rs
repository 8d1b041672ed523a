//! What generating keeps of a model's files.

use std::path::Path;

use anyhow::Result;
use gpt_core::{Image, ItemFilter};

use crate::chat::Chat;
use crate::flags::GenerateFlags;

pub struct Loaded {
    pub image: Image,
    /// The list that it was trained on, if it was trained on one.
    pub items: Option<ItemFilter<Vec<u8>>>,
    /// An empty conversation, with `--chat`.
    pub chat: Option<Chat>,
}

impl Loaded {
    pub fn open(name: &Path, flags: &GenerateFlags) -> Result<Self> {
        let (image, items, chat) = crate::load(name, |file| {
            let chat = flags.chat.then(|| Chat::new(&file.description().tokenizer, flags.system.clone()));
            Ok((flags.machine.image(file)?, file.description().items.clone().filter(|_| !flags.chat), chat))
        })?;
        Ok(Self { image, items, chat: chat.transpose()? })
    }
}
