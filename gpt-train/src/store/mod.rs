//! The files that a run writes, and how none of them is ever lost.

mod checkpoint;
mod lock;
mod outputs;
mod spool;

pub use checkpoint::{Best, Checkpoint, Progress, Saved};
pub use lock::Lock;
pub use outputs::Outputs;
pub use spool::Spool;
