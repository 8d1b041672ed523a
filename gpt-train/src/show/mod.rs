//! What a person sees of a run.

mod console;
mod report;
mod summary;

pub use console::Console;
pub use report::{REPORT_START, report};
pub use summary::{Score, Verdict, bits_per_byte};
