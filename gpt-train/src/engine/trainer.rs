//! A training step: replicate, reduce, update, repack.

use gpt_core::{Config, FileError, Keep, Layout, OwnedWeights, Tensor, WeightSource};
use gpt_kernels::{Buffer, Format, Training};

use super::backward::Gradient;
use super::crew::{Crew, pieces};
use super::optimizer::Optimizer;
use super::packed;
use super::scorer::{Scorer, read, sum};
use super::worker::{Learning, Worker};
use crate::recipe::{Recipe, Stream};

/// The numbers that are read back at a time.
const CHUNK: usize = 1 << 18;

/// The buffers that a run needs in order to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// In the order of [`Layout::flat`].
    Weights,
    /// The optimizer's.
    Moments,
}

/// A model, its optimizer and the replicas that train it. The same inputs and crew give the same bytes.
pub struct Trainer<B: Training> {
    scorer: Scorer<B>,
    packed: OwnedWeights<B>,
    recipe: Recipe,
    layout: Layout,
    weights: B::Owned<f32>,
    /// One for each replica. After the reduction the first holds their sum.
    gradients: Vec<B::Owned<f32>>,
    /// Each replica's part of the gradient's squared norm.
    squares: B::Owned<f32>,
    /// Of each token in the last batch.
    losses: B::Owned<f32>,
    optimizer: Optimizer<B>,
    /// Of the last batch, and of this rank's share of it.
    last_tokens: usize,
    own_tokens: usize,
    steps_done: usize,
}

impl<B: Training> Trainer<B> {
    /// `weights` is in the order of [`Layout::flat`]. Each pass takes up to `micro_batch` of the batch's windows.
    pub fn new(
        mut crew: Crew<B>,
        config: Config,
        recipe: Recipe,
        format: Format,
        micro_batch: usize,
        weights: &[f32],
    ) -> Self {
        let (layout, replicas) = (Layout::flat(config), crew.len());
        let gradients = crew.each(0..replicas, |backend, _| backend.zeros(layout.buffer_len()));
        let backend = crew.lead();
        let (weights, squares) = (backend.copy_of(weights), backend.zeros(replicas));
        let losses = backend.zeros(recipe.batch * recipe.context(&config));
        let optimizer = Optimizer::new(backend, &layout, &recipe, format);
        let packed = packed::new(&mut crew, config, format, &weights);
        let scorer = Scorer::keeping(Keep::EveryBlock, crew, &config, micro_batch * recipe.context(&config));
        Self {
            scorer,
            packed,
            recipe,
            layout,
            weights,
            gradients,
            squares,
            losses,
            optimizer,
            last_tokens: 0,
            own_tokens: 0,
            steps_done: 0,
        }
    }

    /// About how many bytes [`Self::new`] takes.
    pub fn memory_needed(config: Config, recipe: Recipe, format: Format, replicas: usize, micro_batch: usize) -> u64 {
        let (flat, context) = (Layout::flat(config).buffer_len() as u64, recipe.context(&config));
        let shared =
            3 * flat + packed::layout::<B>(config, format).buffer_len() as u64 + 2 * (recipe.batch * context) as u64;
        let each = flat + Worker::<B>::memory_len(&config, micro_batch * context, Keep::EveryBlock) as u64;
        size_of::<f32>() as u64 * (shared + replicas as u64 * each)
    }

    /// Trains on equally long windows, which together predict at most `batch × context` tokens.
    pub fn step(&mut self, windows: &[Vec<u32>]) {
        self.find_gradient(windows);
        let (crew, factor) = (&mut self.scorer.crew, self.recipe.rate_factor(self.steps_done));
        self.steps_done += 1;
        self.optimizer.step(crew, &mut self.weights, &self.gradients[0], &self.squares, self.steps_done, factor);
        packed::refresh(&mut self.packed, crew, &self.weights);
        crew.lead().submit();
    }

    /// The first half of [`Self::step`], which changes no weight.
    pub fn find_gradient(&mut self, windows: &[Vec<u32>]) {
        let Scorer { crew, workers, rows } = &mut self.scorer;
        let (weights, recipe, context) = (self.packed.get(), &self.recipe, self.recipe.context(self.layout.config()));
        let length = windows[0].len() - 1;
        assert!(length <= context && windows.iter().all(|window| window.len() == length + 1));
        self.last_tokens = windows.len() * length;
        let mut random = recipe.random(Stream::Dropout).branch(self.steps_done as u64);
        let keys: Vec<u32> = windows.iter().map(|_| random.next_u64() as u32).collect();
        let (dropout, embedding_dropout) = (recipe.dropout as f32, recipe.embedding_dropout as f32);
        let (scale, pass_windows) = (1.0 / self.last_tokens as f32, *rows / length);

        // Every rank draws the whole batch and its keys, so that neither depends on the number of ranks.
        let own = crew.ranks.share(windows.len());
        let (windows, keys) = (&windows[own.clone()], &keys[own]);
        self.own_tokens = windows.len() * length;
        let shares = crew.shares(windows.len());
        let losses = pieces(&mut *self.losses, shares.iter().map(|share| share.start * length..share.end * length));
        let jobs = workers.iter_mut().zip(&mut self.gradients).zip(shares.into_iter().zip(losses));
        crew.each(jobs, |backend, ((worker, buffer), (share, mut losses))| {
            backend.clear(buffer);
            let gradient = &mut Gradient { layout: &self.layout, buffer: &mut **buffer };
            for (windows, keys) in windows[share.clone()].chunks(pass_windows).zip(keys[share].chunks(pass_windows)) {
                let learning = Learning { gradient, scale, dropout, embedding_dropout, keys };
                worker.pass(backend, &weights, windows, losses, Some(learning));
                losses = losses.split_mut(windows.len() * length).1;
            }
        });
        self.reduce();
    }

    /// Each replica adds up one stretch of all the gradients, in a fixed order. Then the ranks add theirs.
    fn reduce(&mut self) {
        let crew = &mut self.scorer.crew;
        let (total, others) = self.gradients.split_first_mut().expect("a crew has a replica");
        let stretches = crew.shares(total.len());
        crew.each(pieces(&mut **total, stretches.clone()).into_iter().zip(&stretches), |backend, (total, stretch)| {
            others.iter().for_each(|other| backend.add(total, other.part(stretch.clone()), None));
        });
        let (ranks, sum_over_ranks) = (crew.ranks, crew.sum_over_ranks);
        sum_over_ranks(crew.lead(), ranks, total);
        let squares = pieces(&mut *self.squares, (0..stretches.len()).map(|replica| replica..replica + 1));
        crew.each(squares.into_iter().zip(stretches), |backend, (squares, stretch)| {
            backend.sum_squares(squares, total.part(stretch));
        });
    }

    /// Gives back the memory of the passes and the gradients. It can take no step after this.
    pub fn retire(&mut self) {
        self.scorer.workers.clear();
        self.gradients.clear();
    }

    /// Its replicas. What was read back counts only if [`Crew::check`] passes afterwards.
    pub fn crew(&mut self) -> &mut Crew<B> {
        self.scorer.crew()
    }

    /// How many steps it has taken.
    pub fn steps_done(&self) -> usize {
        self.steps_done
    }

    /// [`Scorer::total_loss`], with the present weights.
    pub fn total_loss(&mut self, windows: &[Vec<u32>]) -> f64 {
        self.scorer.total_loss(&self.packed.get(), windows)
    }

    /// Reads back the mean loss of the last batch.
    pub fn batch_loss(&mut self) -> f64 {
        let own = sum(self.scorer.crew.lead(), self.losses.part(0..self.own_tokens));
        self.scorer.crew.ranks.sum(own) / self.last_tokens as f64
    }

    /// Reads back the weights.
    pub fn weights(&mut self) -> Vec<f32> {
        read(self.scorer.crew.lead(), &self.weights)
    }

    /// Reads back the weights to look.
    pub fn has_finite_weights(&mut self) -> bool {
        let check =
            |chunk: &[f32]| chunk.iter().fold(true, |all, weight| all & weight.is_finite()).then_some(()).ok_or(());
        self.each_chunk(State::Weights, check).is_ok()
    }

    /// The length of a buffer.
    pub fn len_of(&self, state: State) -> usize {
        if state == State::Weights { self.weights.len() } else { self.optimizer.moments.len() }
    }

    /// Reads back a buffer in chunks, which spares a copy of it.
    pub fn each_chunk<E>(&mut self, state: State, mut take: impl FnMut(&[f32]) -> Result<(), E>) -> Result<(), E> {
        let buffer = if state == State::Weights { &self.weights } else { &self.optimizer.moments };
        let mut chunks =
            (0..buffer.len()).step_by(CHUNK).map(|start| buffer.part(start..buffer.len().min(start + CHUNK)));
        chunks.try_for_each(|chunk| take(&read(self.scorer.crew.lead(), chunk)))
    }

    /// Goes on as the trainer that had these weights after so many steps. Its moments follow, from `first` on.
    pub fn restore(&mut self, steps_done: usize, first: usize, moments: &[f32]) {
        self.scorer.crew.lead().upload(self.optimizer.moments.part_mut(first..first + moments.len()), moments);
        self.steps_done = steps_done;
    }

    /// Reads back the last batch's gradient, before clipping.
    pub fn gradient(&mut self) -> Vec<f32> {
        read(self.scorer.crew.lead(), &self.gradients[0])
    }
}

impl<B: Training> WeightSource for Trainer<B> {
    fn read(&mut self, tensor: Tensor, first_row: usize, values: &mut [f32]) -> Result<(), FileError> {
        let start = tensor.range().start + first_row * tensor.columns;
        self.scorer.crew.lead().download(values, self.weights.part(start..start + values.len()));
        Ok(())
    }
}
