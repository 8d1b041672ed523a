//! The calls to MPI, all from the main thread.

use anyhow::{Context, Result, ensure};
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Buffer, BufferMut, Communicator, CommunicatorCollectives, Root};

use super::{Ranks, launched};

/// The elements of one message. MPI counts them in an `int`, and a sum needs a copy of them.
const CHUNK: usize = 1 << 20;

/// This process's membership of its job. The ranks leave together when it is dropped.
pub struct Job {
    /// Its place.
    pub ranks: Ranks,
    universe: Option<Universe>,
}

impl Job {
    /// A process that no launcher started is a job of its own, and never calls MPI.
    pub fn join() -> Result<Self> {
        let Some((launched, variable)) = launched() else {
            return Ok(Self { ranks: Ranks::default(), universe: None });
        };
        let (universe, _) =
            mpi::initialize_with_threading(mpi::Threading::Funneled).context("MPI has been started before")?;
        let world = universe.world();
        let local = world.split_shared(world.rank());
        let [index, count, local_index, local_count] =
            [world.rank(), world.size(), local.rank(), local.size()].map(|number| number as usize);
        drop(local);
        ensure!(
            count > 1 || launched == 1,
            "{variable} says that this is one of several ranks, but MPI finds no other: use the launcher of the MPI that \
             gpt-train was built with"
        );
        Ok(Self { ranks: Ranks { index, count, local_index, local_count }, universe: Some(universe) })
    }

    /// Ends every rank at once, since the others may be waiting for this one.
    pub fn abort(&self) {
        if let Some(universe) = &self.universe {
            universe.world().abort(1);
        }
    }
}

impl Drop for Job {
    /// A launcher may kill the lead, which is still saving, when another rank exits with a failure.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort();
        }
        self.universe.iter().for_each(|universe| wait(universe.world().immediate_barrier()));
    }
}

pub fn sum_each(numbers: &mut [f32]) {
    let mut own = Vec::new();
    for sums in numbers.chunks_mut(CHUNK) {
        sums.clone_into(&mut own);
        reduce(&own[..], sums, SystemOperation::sum());
    }
}

pub fn sum(number: f64) -> f64 {
    let mut sum = 0.0;
    reduce(&number, &mut sum, SystemOperation::sum());
    sum
}

pub fn greatest(number: u64) -> u64 {
    let mut greatest = 0;
    reduce(&number, &mut greatest, SystemOperation::max());
    greatest
}

pub fn broadcast(bytes: &mut [u8], from: usize) {
    let world = SimpleCommunicator::world();
    for bytes in bytes.chunks_mut(CHUNK) {
        scope(|scope| wait(world.process_at_rank(from as i32).immediate_broadcast_into(scope, bytes)));
    }
}

fn reduce<T: BufferMut + Buffer + ?Sized>(own: &T, joined: &mut T, operation: SystemOperation) {
    scope(|scope| wait(SimpleCommunicator::world().immediate_all_reduce_into(scope, own, joined, operation)));
}

/// MPI's own waiting spins, which takes the core from any rank that shares it.
fn wait<'a, T: ?Sized, S: Scope<'a>>(mut request: Request<'a, T, S>) {
    while let Err(pending) = request.test() {
        request = pending;
        std::thread::yield_now();
    }
}
