//! Matmul and attention on one thread of each level that this CPU has, and on a GPU. An element of throughput is one FLOP.

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use gpt_core::Random;
use gpt_kernels::cuda::{Card, Cuda};
use gpt_kernels::{Buffer, Cpu, Floats, Format, Gradients, Heads, Isa, Linear, Matrix, Span, Training};

/// The MLP's first matrix in each workload: its inputs and outputs.
const MATRICES: [(&str, [usize; 2]); 3] = [("tiny", [128, 512]), ("baby", [384, 1536]), ("gpt2", [768, 3072])];
/// Heads, their size and the context.
const ATTENTION: [(&str, [usize; 3]); 3] =
    [("default", [4, 32, 256]), ("baby", [6, 64, 256]), ("gpt2", [12, 64, 1024])];

struct Contestant<B> {
    name: String,
    backend: B,
    training_format: Format,
    /// The tokens in a training pass, which on a GPU is the whole batch, of each workload.
    rows: [usize; 3],
    /// The runs of an operation that are timed together. A GPU makes one graph of them.
    burst: u64,
}

impl<B: Training> Contestant<B> {
    fn on(name: impl ToString, backend: B, training_format: Format, rows: [usize; 3], burst: u64) -> Self {
        Self { name: name.to_string(), backend, training_format, rows, burst }
    }

    /// Random numbers, to be read through [`view`].
    fn noise(&mut self, len: usize, is_narrow: bool) -> B::Owned<f32> {
        let mut random = Random::new(0);
        let values = Vec::from_iter((0..len.min(65_537)).map(|_| random.normal()));
        let plain = self.backend.copy_of(&Vec::from_iter(values.into_iter().cycle().take(len)));
        let mut noise = self.backend.zeros(len);
        self.backend.copy(view::<B>(&mut noise, is_narrow), &plain, None);
        noise
    }

    fn time(&mut self, criterion: &mut Criterion, group: String, flop: usize, mut work: impl FnMut(&mut B)) {
        let (Self { name, backend, burst, .. }, mut group) = (self, criterion.benchmark_group(group));
        let signal = backend.zeros::<f32>(1);
        let mut bursts = |count: u64| {
            let started = Instant::now();
            for _ in 0..count {
                (0..*burst).for_each(|_| work(backend));
                backend.submit();
            }
            backend.download(&mut [0.0], &signal);
            assert_eq!(backend.fault(), None);
            started.elapsed() / *burst as u32
        };
        let mut is_warm = false;
        group.throughput(Throughput::Elements(flop as u64)).bench_function(&*name, |bencher| {
            if !std::mem::replace(&mut is_warm, true) {
                bursts(3);
            }
            bencher.iter_custom(&mut bursts);
        });
    }

    fn matmul(&mut self, criterion: &mut Criterion) {
        for ((workload, [inputs, outputs]), rows) in MATRICES.into_iter().zip(self.rows) {
            let passes = [
                ("decode", Format::F16, 1),
                ("prefill", Format::F16, rows.min(512)),
                ("train", self.training_format, rows),
            ];
            for (pass, format, rows) in passes {
                let (is_narrow, products) = (format == Format::Bf16Dot, if pass == "train" { 3 } else { 1 });
                let (mut weights, mut packed) =
                    (self.noise(outputs * inputs, false), self.backend.zeros(B::packed_len(format, outputs, inputs)));
                self.backend.pack(&mut packed, &weights, inputs, format);
                let linear = Linear { matrix: Matrix { packed: &*packed, outputs, inputs, format }, bias: None };
                let mut buffers = [inputs, inputs, outputs].map(|width| self.noise(rows * width, is_narrow));
                let [x, d_x, out] = buffers.each_mut().map(|buffer| view::<B>(buffer, is_narrow));
                self.time(
                    criterion,
                    format!("matmul/{workload}/{pass}"),
                    products * 2 * rows * inputs * outputs,
                    |backend| {
                        backend.linear(out, x, linear);
                        if pass == "train" {
                            backend.linear_backward(
                                d_x,
                                Gradients { weight: &mut *weights, bias: None },
                                out,
                                x,
                                linear,
                            );
                        }
                    },
                );
            }
        }
    }

    fn attention(&mut self, criterion: &mut Criterion) {
        for ((workload, [count, size, length]), rows) in ATTENTION.into_iter().zip(self.rows) {
            let (heads, rows, start) =
                (Heads { query: count, kv: count, size }, rows.max(length), self.backend.copy_of(&[0]));
            let (span, is_narrow) = (Span { length, start: &*start }, self.training_format == Format::Bf16Dot);
            let mut log_sums = self.backend.zeros(rows * count);
            let mut buffers = [3, 3, 1, 1].map(|parts| self.noise(parts * rows * heads.width(), is_narrow));
            let [qkv, d_qkv, out, d_out] = buffers.each_mut().map(|buffer| view::<B>(buffer, is_narrow));
            // Each product covers the half of the scores that is not masked. The backward pass needs five.
            for (pass, products) in [("forward", 2), ("train", 7)] {
                self.time(
                    criterion,
                    format!("attention/{workload}/{pass}"),
                    products * rows * length * heads.width(),
                    |backend| {
                        backend.attend(out, &mut log_sums, None, qkv, heads, span, None);
                        if pass == "train" {
                            backend.attend_backward(d_qkv, d_out, out, &log_sums, qkv, heads, span, None);
                        }
                    },
                );
            }
        }
    }
}

fn view<B: Training>(buffer: &mut B::Owned<f32>, is_narrow: bool) -> &mut Floats<B> {
    if is_narrow { buffer.narrow() } else { buffer }
}

fn on_gpu(criterion: &mut Criterion) -> Result<(), gpt_kernels::cuda::CudaError> {
    let card = Card::open(0)?;
    println!("{card}");
    let contestant = |name, least_blas_flop| {
        let cuda = Cuda::new(&card)?.with_blas_from(least_blas_flop);
        Ok(Contestant::on(name, cuda, card.training_format(), [4_096, 16_384, 32_768], 16))
    };
    let mut own = contestant("cuda", u64::MAX)?;
    own.matmul(criterion);
    own.attention(criterion);
    if card.has_blas() {
        contestant("cuda+cublaslt", 0)?.matmul(criterion);
    } else {
        println!("The cuBLASLt rows are missing: it is not installed.");
    }
    Ok(())
}

fn main() {
    let (warm_up, measurement) = (Duration::from_millis(200), Duration::from_secs(1));
    let mut criterion =
        Criterion::default().sample_size(10).warm_up_time(warm_up).measurement_time(measurement).configure_from_args();
    for isa in Isa::available() {
        let mut cpu = Contestant::on(isa, Cpu::new(isa, 1), isa.training_format(), [256, 256, 512], 1);
        cpu.matmul(&mut criterion);
        cpu.attention(&mut criterion);
    }
    if let Err(error) = on_gpu(&mut criterion) {
        println!("The CUDA rows are missing: {error}.");
    }
    criterion.final_summary();
}
