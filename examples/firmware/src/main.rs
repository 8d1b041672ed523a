//! Writes a speech from a model in flash, a token at a time, and says what that took.

#![no_std]
#![no_main]

use cortex_m::peripheral::{SYST, syst::SystClkSource};
use gpt_core::{Dtype, Error, Generator, Line, Model, Options, Sampling, include_image};
use semihosting::io::{Write, stdout};
use semihosting::process;

/// What `Generator::memory_len` gives for the options below, rounded up.
const MEMORY_LEN: usize = 27 * 1024;
const TOKENS: usize = 200;
/// The board's timer has 25 MHz, and the emulator does an instruction a nanosecond.
const INSTRUCTIONS_A_TICK: u32 = 40;
const MOST_TICKS: u32 = 0xff_ffff;

/// It uses no interrupt, and the default table would have 240.
#[unsafe(link_section = ".vector_table.interrupts")]
#[unsafe(no_mangle)]
static __INTERRUPTS: [u32; 1] = [0];

#[cortex_m_rt::entry]
fn main() -> ! {
    static mut MEMORY: [f32; MEMORY_LEN] = [0.0; MEMORY_LEN];
    if let Some(cortex_m::Peripherals { SYST: mut timer, .. }) = cortex_m::Peripherals::take() {
        timer.set_clock_source(SystClkSource::Core);
        timer.set_reload(MOST_TICKS);
        timer.enable_counter();
    }
    let failed = speak(MEMORY).is_err();
    report("bytes of stack", stack_used() as u32, 10);
    process::exit(failed.into())
}

fn speak(memory: &mut [f32]) -> Result<(), Error> {
    let model = Model::from_image(include_image!(concat!(env!("OUT_DIR"), "/model.image")))?;
    let sampling = Sampling { seed: 7, ..Sampling::default() };
    let options = Options {
        sampling,
        window: 64,
        cache: Dtype::F16,
        exact: true,
        prefill_batch: 1,
        rules_len: 64,
        ..Options::default()
    };
    let mut generator = Generator::in_memory(model, options, memory)?;
    generator.rules().block("the")?;
    generator.speaker(0)?.feed("ROMEO:")?.speak(Line::up_to(TOKENS));

    let (mut hash, mut steps, mut total, mut worst) = (0x811c_9dc5_u32, 0, 0, 0);
    let mut hash_logits = |_, logits: &mut [f32]| {
        hash = logits.iter().fold(hash, |hash, logit| (hash ^ logit.to_bits()).wrapping_mul(0x0100_0193));
    };
    loop {
        let began = SYST::get_current();
        if generator.step_with(1, &mut hash_logits) == 0 {
            break;
        }
        let ticks = began.wrapping_sub(SYST::get_current()) & MOST_TICKS;
        (steps, total, worst) = (steps + 1, total + ticks, worst.max(ticks));
        print(generator.speaker(0)?.read_into(&mut [0; 256]).as_bytes());
    }

    print(b"\n\n");
    report("instructions a step", total / steps * INSTRUCTIONS_A_TICK, 10);
    report("instructions in the worst step", worst * INSTRUCTIONS_A_TICK, 10);
    report("instructions a token, with refills and backing up", total / TOKENS as u32 * INSTRUCTIONS_A_TICK, 10);
    report("is the hash", hash, 16);
    Ok(())
}

fn print(text: &[u8]) {
    stdout().and_then(|mut out| out.write_all(text)).ok();
}

/// `core::fmt` would take 2 KB.
fn report(what: &str, number: u32, base: u32) {
    for place in (0..=number.checked_ilog(base).unwrap_or(0)).rev() {
        print(&[b"0123456789abcdef"[(number / base.pow(place) % base) as usize]]);
    }
    [b" ", what.as_bytes(), b"\n"].into_iter().for_each(print);
}

/// How much of the paint that the start-up code put on the stack is gone.
fn stack_used() -> usize {
    unsafe extern "C" {
        static _stack_start: u32;
        static _stack_end: u32;
    }
    let (top, mut word) = (&raw const _stack_start, &raw const _stack_end);
    // SAFETY: the linker script puts these around the stack, all of which has been painted or written.
    while word < top && unsafe { word.read_volatile() } == cortex_m_rt::STACK_PAINT_VALUE {
        word = word.wrapping_add(1);
    }
    top.addr() - word.addr()
}

/// It leaves the message alone, so the linker drops all such messages.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    process::exit(2)
}
