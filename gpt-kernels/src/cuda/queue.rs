//! Work that waits to run, and the graphs of work that has run before.
//!
//! What changes from step to step is in buffers, and even an upload is a copy from a fixed address. So every step of a
//! run, and every decoded token, queues the same list, and comparing lists is all it takes to replay a graph safely.

use std::sync::Arc;
use std::vec::Vec;

use bytemuck::NoUninit;

use super::blas::{self, Blas};
use super::driver::{Graph, Heap, StagingBuffer, Stream};
use super::launch::Launch;
use super::loader::Loader;
use super::module::Module;
use super::nccl::Peers;
use super::schedule::{Schedule, Work};
use super::{Card, CudaError, Owned, Result};

/// The bytes that are uploaded along with one list, or downloaded at a time.
const STAGING_BYTES: usize = 4 << 20;
/// A shorter list gains nothing as a graph.
const MIN_GRAPH_LEN: usize = 8;
const MAX_LIST_LEN: usize = 50_000;
const MAX_RECENT_LISTS: usize = 32;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct CopyWordsTask {
    to: u64,
    from: u64,
    count: u64,
}

/// A list that has run. It gets its graph when it comes again.
struct RecentList {
    list: Vec<Work>,
    graph: Option<Graph>,
}

pub struct Queue {
    pub card: Card,
    pub schedule: Schedule,
    /// Launches outside a graph, and graphs.
    pub started: (u64, u64),
    pub fault: Option<CudaError>,
    pub peers: Option<Peers>,
    /// The bytes that the list's uploads copy from `upload_buffer`.
    uploads: Vec<u8>,
    /// The latest is at the end.
    recent_lists: Vec<RecentList>,
    loader: Loader,
    /// Loaded when it is first needed.
    blas: Option<Option<Blas>>,
    stream: Stream,
    staging: StagingBuffer,
    upload_buffer: Owned<u32>,
    heap: Arc<Heap>,
}

impl Queue {
    pub fn new(card: &Card) -> Result<Self> {
        card.context.enter()?;
        let stream = Stream::new()?;
        let heap = Arc::new(Heap::new(card.context));
        Ok(Self {
            card: card.clone(),
            schedule: Schedule::default(),
            started: (0, 0),
            fault: None,
            peers: None,
            uploads: Vec::new(),
            recent_lists: Vec::new(),
            loader: Loader::default(),
            blas: None,
            staging: StagingBuffer::new(STAGING_BYTES)?,
            upload_buffer: Owned::new(Some((heap.take(STAGING_BYTES, &stream)?, heap.clone())), STAGING_BYTES / 4),
            stream,
            heap,
        })
    }

    pub fn push(&mut self, work: Work) {
        self.schedule.push(work);
        if self.schedule.len() >= MAX_LIST_LEN {
            self.submit();
        }
    }

    pub fn fail(&mut self, error: CudaError) {
        self.fault.get_or_insert(error);
    }

    pub fn allocate_zeros<T>(&mut self, len: usize) -> Owned<T> {
        let address = self.attempt(|queue| {
            queue.heap.clone().collect(|| queue.run().and_then(|()| queue.stream.finish()))?;
            (len > 0).then(|| queue.heap.take(len.saturating_mul(4), &queue.stream)).transpose()
        });
        Owned::new(address.flatten().map(|address| (address, self.heap.clone())), len)
    }

    pub fn upload(&mut self, to: u64, bytes: &[u8]) {
        for (index, bytes) in bytes.chunks(STAGING_BYTES).enumerate() {
            if self.uploads.len() + bytes.len() > STAGING_BYTES {
                self.submit();
            }
            let from = self.upload_buffer.address() + self.uploads.len() as u64;
            self.uploads.extend_from_slice(bytes);
            self.copy_words(to + (index * STAGING_BYTES) as u64, from, bytes.len() / 4);
        }
    }

    pub fn clear(&mut self, address: u64, word_count: usize) {
        self.copy_words(address, 0, word_count);
    }

    /// After a fault, `to` is filled with NaN.
    pub fn download(&mut self, to: &mut [u8], from: u64) {
        self.submit();
        if self.attempt(|queue| queue.staging.receive(to, from, &queue.stream)).is_none() {
            to.fill(0xff);
        }
    }

    pub fn submit(&mut self) {
        if self.attempt(Self::run).is_none() {
            self.schedule.take_list();
            self.uploads.clear();
        }
    }

    /// It stays out of the graphs, since NCCL needs all ranks to capture or none, and theirs may differ.
    pub fn sum_with_peers(&mut self, address: u64, len: usize) {
        self.submit();
        self.attempt(|queue| queue.peers.iter().try_for_each(|peers| peers.sum(address, len, &queue.stream)));
    }

    /// Whether cuBLASLt is installed and has an algorithm for `matmul`.
    pub fn plan_blas(&mut self, matmul: &blas::Matmul) -> bool {
        let plan =
            |queue: &mut Self| Ok(queue.blas.get_or_insert_with(Blas::open).as_mut().map(|blas| blas.plan(matmul)));
        self.attempt(plan).flatten() == Some(true)
    }

    /// Writes zeros if `from` is null.
    fn copy_words(&mut self, to: u64, from: u64, count: usize) {
        if count > 0 {
            let task = CopyWordsTask { to, from, count: count as u64 };
            let launch = Launch::for_packs(Module::Copy, c"copy_words", 1, count).with_task(task);
            self.schedule.push_write(Work::Kernel(launch), to..to + 4 * task.count);
        }
    }

    fn attempt<T>(&mut self, action: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        if self.fault.is_some() {
            return None;
        }
        self.card.context.enter().and_then(|()| action(self)).map_err(|error| self.fail(error)).ok()
    }

    fn run(&mut self) -> Result<()> {
        let list = self.schedule.take_list();
        let recent_index = self.recent_lists.iter().rposition(|recent| recent.list == list);
        if !self.uploads.is_empty() {
            self.staging.send(self.upload_buffer.address(), &self.uploads, &self.stream)?;
            self.uploads.clear();
        }
        match recent_index {
            Some(index) => self.replay(index),
            None => self.run_new(list),
        }
    }

    fn run_new(&mut self, list: Vec<Work>) -> Result<()> {
        let kernels =
            list.iter().filter_map(|work| if let Work::Kernel(launch) = work { Some(launch.kernel) } else { None });
        self.loader.load(kernels, &self.card)?;
        self.started.0 += list.len() as u64;
        self.start_each(&list)?;
        if list.len() >= MIN_GRAPH_LEN {
            self.recent_lists.drain(..self.recent_lists.len().saturating_sub(MAX_RECENT_LISTS - 1));
            self.recent_lists.push(RecentList { list, graph: None });
        }
        Ok(())
    }

    fn replay(&mut self, index: usize) -> Result<()> {
        let RecentList { list, graph } = self.recent_lists.remove(index);
        let graph = graph.map_or_else(|| self.stream.capture(|| self.start_each(&list)), Ok)?;
        self.stream.replay(&graph)?;
        self.recent_lists.push(RecentList { list, graph: Some(graph) });
        self.started.1 += 1;
        Ok(())
    }

    /// Where the device can, a kernel starts while the previous one still runs, and reads weights and uploads before
    /// it waits for that one. So it must not overlap the kernels that write those, which are all in `Module::Copy`.
    fn start_each(&self, list: &[Work]) -> Result<()> {
        let has_dependent_launch = self.card.capability >= 90 && self.stream.can_capture_dependent_launch()?;
        let mut may_overlap = false;
        for work in list {
            match work {
                Work::Kernel(launch) => {
                    self.stream.launch(self.loader.get_function(&launch.kernel), launch, may_overlap)?;
                    may_overlap = has_dependent_launch && launch.kernel.module != Module::Copy;
                }
                Work::Blas(matmul) => {
                    self.blas.iter().flatten().try_for_each(|blas| blas.start(matmul, &self.stream))?;
                    may_overlap = false;
                }
            }
        }
        Ok(())
    }
}

impl Drop for Queue {
    /// The device must be done with what the fields then free.
    fn drop(&mut self) {
        self.card.context.enter().and_then(|()| self.stream.finish()).ok();
    }
}
