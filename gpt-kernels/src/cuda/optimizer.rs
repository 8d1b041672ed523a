//! The updates of AdamW and Muon. Under `side_by_side`, each launch is shared with the other tensors'.

use bytemuck::NoUninit;

use super::arguments::{Epilogue, Fusion, Rows, TaggedPointer, int, pointer};
use super::launch::{Launch, PACK, count_blocks};
use super::matmul::{LARGE_TILE, Matmul, SMALL_TILE};
use super::module::Module;
use super::operand::MatmulOperand;
use super::{Cuda, Slice};
use crate::{AdamW, Buffer, Format, Muon};

/// From this shorter side on, a model's matrices together have large tiles for the whole device.
const MIN_SIDE_FOR_LARGE_TILES: usize = 384;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Update {
    gradient: u64,
    squares: u64,
    clock: u64,
    square_count: i32,
    clip: f32,
    peak_learning_rate: f32,
    weight_decay: f32,
}

impl Update {
    fn new(crate::Update { gradient, squares, clip, clock, rate, decay }: crate::Update<Cuda>, len: usize) -> Self {
        assert_eq!(gradient.len(), len);
        assert_eq!(clock.len(), 2);
        Self {
            gradient: pointer(gradient),
            squares: pointer(squares),
            clock: pointer(clock),
            square_count: int(squares.len()),
            clip,
            peak_learning_rate: rate,
            weight_decay: decay,
        }
    }
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct AdamWTask {
    update: Update,
    weights: u64,
    moments: u64,
    len: u64,
    betas: [f32; 2],
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct MuonTask {
    update: Update,
    x: Rows,
    weights: u64,
    momentum: u64,
    block_squares: TaggedPointer,
    beta: f32,
    aspect_factor: f32,
}

impl Cuda {
    pub(super) fn update_adamw(
        &mut self,
        weights: &mut Slice<f32>,
        moments: &mut Slice<f32>,
        update: crate::Update<Self>,
        adamw: AdamW,
    ) {
        let len = weights.len();
        assert_eq!(moments.len(), 2 * len);
        let update = Update::new(update, len);
        let task = AdamWTask {
            update,
            weights: weights.address(),
            moments: moments.address(),
            len: len as u64,
            betas: adamw.betas,
        };
        self.launch(Launch::for_packs(Module::Optimizer, c"update_adamw", 1, len).with_task(task));
    }

    pub(super) fn update_muon(
        &mut self,
        weights: &mut Slice<f32>,
        momentum: &mut Slice<f32>,
        update: crate::Update<Self>,
        muon: Muon,
    ) {
        let len = weights.len();
        assert_eq!(momentum.len(), len);
        let (row_count, width) = Rows::of(weights, muon.inputs).shape();
        let x = self.allocate_matrix(row_count, width, muon.format);
        let task = MuonTask {
            update: Update::new(update, len),
            x,
            weights: weights.address(),
            momentum: momentum.address(),
            block_squares: self.allocate_scratch(count_blocks(row_count, width)),
            beta: muon.beta,
            aspect_factor: muon.tallness(len),
        };
        self.launch(x.launch(Module::Optimizer, c"update_momentum").with_task(task));
        self.launch(x.launch(Module::Optimizer, c"normalize_direction").with_task(task));
        let x = self.orthogonalize(x, muon.format);
        self.launch(x.launch(Module::Optimizer, c"apply_direction").with_task(MuonTask { x, ..task }));
    }

    /// The Newton-Schulz iterations, with each sum in the epilogue of its matmul. Returns the buffer of the result.
    fn orthogonalize(&mut self, mut x: Rows, format: Format) -> Rows {
        let (row_count, width) = x.shape();
        let side = row_count.min(width);
        let mut next = self.allocate_matrix(row_count, width, format);
        let gram = self.allocate_matrix(side, side, format);
        let polynomial = self.allocate_matrix(side, side, format);
        let tile = if side >= MIN_SIDE_FOR_LARGE_TILES { LARGE_TILE } else { SMALL_TILE };
        let mut multiply = |epilogue, left, right| {
            let matmul = Matmul::new(epilogue, left, right, format);
            let module = Module::Matmul { elements: matmul.get_elements(), tile, fusion: Fusion::None };
            self.launch(matmul.build_launch(module, matmul.split_depth(usize::MAX), TaggedPointer::default()));
        };
        let blend =
            |out, alpha, beta, addend: Rows| Epilogue { alpha, beta, addend: addend.data, ..Epilogue::overwrite(out) };
        let [a, b, c] = Muon::COEFFICIENTS;
        let is_wide = row_count <= width;
        for _ in 0..Muon::ITERATIONS {
            let vectors = if is_wide { MatmulOperand::from_rows(x) } else { MatmulOperand::from_columns(x) };
            multiply(Epilogue::overwrite(gram), vectors, vectors);
            multiply(blend(polynomial, c, b, gram), MatmulOperand::from_rows(gram), MatmulOperand::from_rows(gram));
            let (left, right) = if is_wide { (polynomial, x) } else { (x, polynomial) };
            multiply(blend(next, 1.0, a, x), MatmulOperand::from_rows(left), MatmulOperand::from_columns(right));
            (x, next) = (next, x);
        }
        x
    }

    fn allocate_matrix(&mut self, row_count: usize, width: usize, format: Format) -> Rows {
        let is_bf16 = format == Format::Bf16Dot;
        let stride = width.next_multiple_of(PACK);
        let data = self.allocate_scratch(row_count * stride / if is_bf16 { 2 } else { 1 });
        Rows::strided(data.with_bf16(is_bf16), row_count, width, stride)
    }
}
