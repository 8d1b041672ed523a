//! Sums over many rows, in slices that are then added in a fixed order.

use bytemuck::NoUninit;

use super::arguments::{BatchPositions, Epilogue, Rows, TaggedPointer, int};
use super::launch::{BLOCK, Launch, PACK};
use super::module::{Elements, Module};
use super::schedule::Work;
use super::{Cuda, Slice};

const WARP: usize = 32;
/// The threads that saturate a device's memory.
const SATURATING_THREADS: usize = 1 << 17;
const MAX_SLICES: usize = 1_024;
/// The rows that `scatter_rows` scans at once.
const SCAN_ROWS: usize = 256;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct AddSlicesTask {
    epilogue: Epilogue,
    slices: TaggedPointer,
    slice_count: i32,
    stride: i32,
    threads_per_pack: u64,
}

/// Partial sums in scratch, `[count, rows, stride]`, whose total goes through `target`.
#[derive(Clone, Copy)]
pub struct Slices {
    pub data: TaggedPointer,
    count: usize,
    stride: usize,
    target: Epilogue,
}

impl Slices {
    fn new(target: Epilogue, count: usize) -> Self {
        Self { data: TaggedPointer::default(), count, stride: (target.columns as usize).next_multiple_of(PACK), target }
    }

    fn len(self) -> usize {
        self.count * self.target.rows as usize * self.stride
    }

    /// For the kernel that writes the slices.
    pub fn build_epilogue(self) -> Epilogue {
        let (row_count, width) = self.target.shape();
        Epilogue::overwrite(Rows::strided(self.data, row_count, width, self.stride))
    }

    fn build_launch(self) -> Launch {
        let (row_count, width) = self.target.shape();
        let threads_per_pack = self.count.div_ceil(16).next_power_of_two().min(WARP);
        let task = AddSlicesTask {
            epilogue: self.target,
            slices: self.data,
            slice_count: int(self.count),
            stride: int(self.stride),
            threads_per_pack: threads_per_pack as u64,
        };
        Launch::for_packs(Module::Sums, c"add_slices", threads_per_pack * row_count, width).with_task(task)
    }
}

impl Cuda {
    /// Slices for [`Self::defer_slices`].
    pub(super) fn allocate_slices(&mut self, target: Epilogue, count: usize) -> Slices {
        let slices = Slices::new(target, count);
        Slices { data: self.allocate_scratch(slices.len()), ..slices }
    }

    /// Slices without padding, to be added to the vector `gradient`.
    pub(super) fn allocate_packed_slices(&mut self, gradient: Rows, count: usize) -> Slices {
        assert_eq!(gradient.count, 1);
        Slices { stride: gradient.width as usize, ..self.allocate_slices(Epilogue::accumulate(gradient), count) }
    }

    /// Adds `slices` to their gradient by the next [`Self::flush`], in one launch with the other deferred slices.
    pub(super) fn defer_slices(&mut self, slices: Slices) {
        self.queue.schedule.defer(Work::Kernel(slices.build_launch()), slices.target.get_target());
    }

    /// `build_launch` makes a kernel that writes `count` slices through the epilogue that it is given.
    pub(super) fn sum_in_slices(
        &mut self,
        target: Epilogue,
        count: usize,
        build_launch: impl FnOnce(Epilogue) -> Launch,
    ) {
        if count == 1 {
            return self.launch(build_launch(target));
        }
        let slices = Slices::new(target, count);
        self.with_temporary(slices.len(), |cuda, data| {
            let slices = Slices { data, ..slices };
            cuda.launch(build_launch(slices.build_epilogue()));
            cuda.launch(slices.build_launch());
        });
    }

    /// Adds the sum of each column of `x` to `gradient`.
    pub(super) fn add_column_sums(&mut self, gradient: Rows, x: Rows) {
        let module = Module::ReduceRows { elements: x.get_elements(&[]) };
        let (row_count, width) = x.shape();
        let count = (SATURATING_THREADS / width.div_ceil(PACK)).min(row_count / 8).clamp(1, MAX_SLICES);
        let slices = self.allocate_packed_slices(gradient, count);
        self.launch(Launch::for_packs(module, c"sum_columns", count, width).with(slices.data).with(int(count)).with(x));
        self.defer_slices(slices);
    }

    /// Adds each row of `x` to the row of `table` that its id selects, or its position if `ids` is null.
    pub(super) fn scatter_rows(&mut self, table: &mut Slice<f32>, x: Rows, ids: u64, positions: BatchPositions) {
        let (row_count, width) = x.shape();
        let table = Rows::of(table, width);
        let target_count = table.count as usize;
        let strip_count = width.div_ceil(WARP * PACK);
        let elements = Elements { is_bf16: x.data.is_bf16(), is_aligned: x.is_aligned() && table.is_aligned() };
        let module = Module::ReduceRows { elements };
        let build_launch = |epilogue: Epilogue, slice_count, segment_masks: TaggedPointer, segment_rows| {
            let launch = Launch::new(
                module,
                c"scatter_rows",
                [target_count.div_ceil(BLOCK / WARP), strip_count, slice_count],
                BLOCK,
            );
            launch.with(epilogue).with(x).with(ids).with(positions).with(segment_masks).with(int(segment_rows))
        };
        let split_rows = |count: usize| row_count.div_ceil(count).next_multiple_of(SCAN_ROWS);

        // One warp would take long over all the rows of a frequent character, so a small table has several slices.
        let max_slices = (2 * SATURATING_THREADS / (WARP * target_count * strip_count)).clamp(1, MAX_SLICES);
        let slice_rows = split_rows(max_slices);
        if slice_rows < row_count {
            let slices = self.allocate_slices(Epilogue::accumulate(table), row_count.div_ceil(slice_rows));
            self.launch(build_launch(slices.build_epilogue(), slices.count, TaggedPointer::default(), slice_rows));
            return self.defer_slices(slices);
        }
        if ids == 0 || row_count <= SCAN_ROWS {
            return self.launch(build_launch(Epilogue::accumulate(table), 1, TaggedPointer::default(), row_count));
        }
        // In a large vocabulary most tokens occur in few segments of the rows, or in none.
        self.with_temporary(target_count, |cuda, segment_masks| {
            let segment_rows = split_rows(u32::BITS as usize);
            cuda.queue.clear(segment_masks.address(), target_count);
            let mark = Launch::new(module, c"mark_segments", [row_count.div_ceil(BLOCK), 1, 1], BLOCK);
            cuda.launch(mark.with(segment_masks).with(ids).with(int(row_count)).with(int(segment_rows)));
            cuda.launch(build_launch(Epilogue::accumulate(table), 1, segment_masks, segment_rows));
        });
    }

    /// Writes the sum of the squares of `len` elements to `out`.
    pub(super) fn write_square_sum(&mut self, out: TaggedPointer, x: TaggedPointer, len: usize) {
        let count = len.div_ceil(2 * BLOCK * PACK).clamp(1, MAX_SLICES);
        self.with_temporary(count, |cuda, data| {
            let launch = Launch::new(Module::Sums, c"sum_squares", [count, 1, 1], BLOCK);
            cuda.launch(launch.with(data).with(x).with(len as u64));
            cuda.launch(
                Slices { data, count, stride: 1, target: Epilogue::overwrite(Rows::strided(out, 1, 1, 1)) }
                    .build_launch(),
            );
        });
    }
}
