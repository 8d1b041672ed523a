//! Threads that share one operation.
//!
//! A small model's token takes microseconds and must not allocate, which rules out a task queue. So each worker
//! watches one word: it spins briefly, then yields, then sleeps. A job that its worker has not started by the time
//! the leader is free is taken back, so a busy core delays nobody.

#![allow(unsafe_code)]

use std::boxed::Box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::without_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};

type Job<'a> = &'a mut (dyn FnMut() + Send);

// A mailbox holds one of these, or the address of a posted `Job`.
const IDLE: *mut () = without_provenance_mut(0);
const RUNNING: *mut () = without_provenance_mut(1);
const PANICKED: *mut () = without_provenance_mut(2);
const DISMISSED: *mut () = without_provenance_mut(3);

const SPINS: u32 = 1_000;
const YIELDS: u32 = 2_000;

/// Alone on its cache lines.
#[repr(align(128))]
struct Mailbox(AtomicPtr<()>);

impl Mailbox {
    fn wait_until_free(&self) {
        let mut waited = 0;
        while self.0.load(Acquire) == RUNNING {
            pause(&mut waited);
        }
    }
}

struct Worker {
    mailbox: Arc<Mailbox>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
pub struct Team {
    workers: Box<[Worker]>,
}

impl Team {
    /// The caller and `threads - 1` workers, or as many as the system gives.
    pub fn new(threads: usize) -> Self {
        let hire = |_| {
            let mailbox = Arc::new(Mailbox(AtomicPtr::new(RUNNING)));
            let watched = Arc::clone(&mailbox);
            let thread = thread::Builder::new().name("gpt-kernels".into()).spawn(move || serve(&watched)).ok()?;
            // A thread allocates as it starts, and that must be over before the first token.
            mailbox.wait_until_free();
            Some(Worker { mailbox, thread })
        };
        Self { workers: (1..threads).map_while(hire).collect() }
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Does `work` on every part. A part goes to the same thread each time, whose cache may still hold its weights.
    pub fn each<Part: Send>(&mut self, mut parts: impl Iterator<Item = Part>, work: impl Fn(Part) + Sync) {
        if let Some(own) = parts.next() {
            hand_out(&self.workers, own, parts, &work);
        }
    }
}

/// Each posted job lives in one frame of this recursion.
fn hand_out<Part: Send>(
    workers: &[Worker],
    own: Part,
    mut parts: impl Iterator<Item = Part>,
    work: &(impl Fn(Part) + Sync),
) {
    let mut part = parts.next();
    let (Some((worker, others)), Some(_)) = (workers.split_first(), &part) else {
        return [own].into_iter().chain(part).chain(parts).for_each(work);
    };
    let mut job: Job = &mut || part.take().into_iter().for_each(work);
    let posted = Posted { mailbox: &worker.mailbox, job: (&raw mut job).cast() };
    worker.mailbox.0.store(posted.job, Release);
    worker.thread.thread().unpark();
    hand_out(others, own, parts, work);
    drop(posted);
    job(); // Does nothing if the worker took the part.
}

/// Keeps the leader, even one that is unwinding, from leaving a frame that a worker may use.
struct Posted<'a> {
    mailbox: &'a Mailbox,
    job: *mut (),
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let state = &self.mailbox.0;
        if state.load(Relaxed) == self.job && state.compare_exchange(self.job, IDLE, Relaxed, Relaxed).is_ok() {
            return;
        }
        self.mailbox.wait_until_free();
        assert!(state.load(Relaxed) != PANICKED || thread::panicking(), "a worker thread panicked");
    }
}

fn serve(Mailbox(state): &Mailbox) {
    state.store(IDLE, Release);
    let mut waited = 0;
    loop {
        let job = state.load(Relaxed);
        if job == DISMISSED {
            return;
        } else if job.addr() > DISMISSED.addr() {
            // What the swap returns is the job now posted, which may be a later one at the same address.
            let Ok(job) = state.compare_exchange(job, RUNNING, Acquire, Relaxed) else { continue };
            // SAFETY: winning the swap means that the job was not taken back, and the leader's `Posted` keeps it
            // alive and untouched until the state changes again.
            let job = unsafe { &mut *job.cast::<Job>() };
            let outcome = catch_unwind(AssertUnwindSafe(job));
            state.store(if outcome.is_ok() { IDLE } else { PANICKED }, Release);
            waited = 0;
        } else if waited < SPINS + YIELDS {
            pause(&mut waited);
        } else {
            thread::park();
            waited = 0;
        }
    }
}

fn pause(waited: &mut u32) {
    if *waited < SPINS {
        std::hint::spin_loop()
    } else {
        thread::yield_now()
    }
    *waited = waited.saturating_add(1);
}

impl Drop for Team {
    fn drop(&mut self) {
        for worker in std::mem::take(&mut self.workers) {
            worker.mailbox.0.store(DISMISSED, Relaxed);
            worker.thread.thread().unpark();
            worker.thread.join().expect("workers catch their jobs' panics");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_part_is_done_once_whatever_their_number() {
        let mut team = Team::new(3);
        let mut counts = [0; 7];
        for round in 0..8_000 {
            team.each(counts.iter_mut().take(round % 8), |count| *count += 1);
        }
        assert_eq!(counts, [7_000, 6_000, 5_000, 4_000, 3_000, 2_000, 1_000]);
    }

    #[test]
    fn a_workers_panic_reaches_the_leader_and_the_team_goes_on() {
        let (mut team, both_started) = (Team::new(2), Barrier::new(2));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            team.each(0..2, |part| {
                both_started.wait();
                assert_eq!(part, 0);
            });
        }));
        assert!(outcome.is_err());

        let mut done = [false; 2];
        team.each(done.iter_mut(), |done| *done = true);
        assert_eq!(done, [true; 2]);
    }
}
