//! The arithmetic of a small GPT, over flat buffers.
//!
//! [`Backend`] holds the operations of the forward pass, and [`Training`] those of the backward pass and the
//! optimizers. Their buffers are opaque, so code above them runs on any device. [`Cpu`] implements both. Each of its
//! kernels is written once, over a 16-lane vector trait, and runs at the [`Isa`] level that was found at run time.
//! With the `cuda` feature, `cuda::Cuda` implements both on a GPU.
//!
//! ```
//! use gpt_kernels::{Backend, Cpu, Format, Isa, Linear, Matrix};
//!
//! let mut cpu = Cpu::new(Isa::detect(), 1);
//!
//! // Weights are packed once, in a layout that every instruction set shares.
//! let weights = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]; // [2 outputs, 3 inputs]
//! let mut packed = vec![0.0; Format::F16.packed_len(2, 3)];
//! gpt_kernels::pack(cpu.isa(), &mut packed, &weights, 3, Format::F16);
//!
//! let matrix = Matrix { packed: &packed[..], outputs: 2, inputs: 3, format: Format::F16 };
//! let mut out = [0.0; 2];
//! cpu.linear(&mut out, &[1.0, 0.0, -1.0], Linear { matrix, bias: Some(&[0.5, 1.5]) });
//! assert_eq!(out, [-1.5, -0.5]);
//! ```
//!
//! Operations panic if their buffers' lengths do not fit together, as slice indexing does.

#![no_std]
// The backward kernels stand beside their forward twins, and only `Training` calls them.
#![cfg_attr(not(feature = "training"), allow(dead_code, unused_imports))]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(any(feature = "threads", test))]
extern crate std;

mod backend;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod isa;
mod memory;
mod operands;
mod simd;
mod training;

pub use backend::{Backend, Buffer, Floats, Words};
pub use cpu::{Cpu, dropout_keeps, greatest, into_odds};
#[cfg(feature = "alloc")]
pub use cpu::{Quantized, pack};
pub use isa::{Isa, UnknownIsa};
#[cfg(feature = "alloc")]
pub use memory::Aligned;
pub use memory::Memory;
pub use operands::{
    Activation, Cache, Dropout, Format, HeadNorm, Heads, Linear, Matrix, Norm, NormKind, Residual, Span,
};
pub use training::{AdamW, Gradients, HeadNormsBackward, Muon, Training, Update};
