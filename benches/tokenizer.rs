//! BPE on one thread, beside both generations of Hugging Face's `tokenizers`:
//!
//!     cargo bench --bench tokenizer -- path/to/tokenizer.json TEXT...
//!
//! Each turn makes its tokenizers anew, so that no cache of words outlives a text. Making them is not timed.

use std::error::Error;
use std::time::Instant;

use gpt_core::{Encoder, Specials, Vocabulary};

const TURNS: usize = 5;

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> Fallible<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let Some((file, texts)) = arguments.split_first() else {
        eprintln!("the tokenizer is not timed: name a tokenizer.json and some texts");
        return Ok(());
    };
    let tables = Vocabulary::load(file)?.0.tokenizer()?;
    println!("| MB/s | ours | tokenizers 0.23 | tokenizers 1.0 |\n| --- | --- | --- | --- |");
    for name in texts {
        let (text, mut seconds) = (&*std::fs::read_to_string(name)?, [const { Vec::new() }; 3]);
        for _ in 0..TURNS {
            let (old, new, tokenizer) =
                (tokenizers_0::Tokenizer::from_file(file)?, tokenizers::from_file(file)?, tables.get());
            let ours = timed(&mut seconds[0], || {
                let mut ids = Vec::new();
                Encoder::new(tokenizer).encode(text, Specials::AsTokens, &mut ids).map(|()| ids)
            })?;
            let old = timed(&mut seconds[1], || old.encode_fast(text, false))?;
            let new = timed(&mut seconds[2], || new.encode(text, &tokenizers::EncodeOptions::default()).wait())?;
            assert!(ours == old.get_ids() && ours.len() == new[0].ids().len(), "the ids of {name} differ");
        }
        let [ours, old, new] = seconds.map(|mut seconds| {
            seconds.sort_by(f64::total_cmp);
            text.len() as f64 / 1e6 / seconds[TURNS / 2]
        });
        println!("| {name} | {ours:.1} | {old:.1} | {new:.1} |");
    }
    Ok(())
}

fn timed<T>(seconds: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let (started, result) = (Instant::now(), work());
    seconds.push(started.elapsed().as_secs_f64());
    result
}
