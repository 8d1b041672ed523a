//! The arithmetic of training, on any backend. It knows nothing of files, text or terminals.

mod backward;
mod crew;
mod init;
mod optimizer;
mod packed;
mod scorer;
mod trainer;
mod worker;

pub use crew::Crew;
pub use init::initial_weights;
pub use scorer::Scorer;
pub use trainer::{State, Trainer};
