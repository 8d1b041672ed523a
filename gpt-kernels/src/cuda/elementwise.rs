//! Copies, activations and rotary positions, as launches of their own.

use bytemuck::NoUninit;

use super::arguments::{Dropout, Rope, Rows};
use super::launch::PACK;
use super::module::{Elements, KernelName, Module};
use super::{Cuda, Slice};
use crate::{Activation, Buffer, Heads, Span};

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct CopyRowsTask {
    out: Rows,
    x: Rows,
    dropout: Dropout,
    is_accumulating: u64,
}

impl Cuda {
    pub(super) fn copy_rows(&mut self, out: Rows, x: Rows, dropout: Dropout, is_accumulating: bool) {
        assert_eq!(out.shape(), x.shape());
        let task = CopyRowsTask { out, x, dropout, is_accumulating: is_accumulating.into() };
        self.launch(x.launch(Module::Copy, c"copy_rows").with_task(task));
    }

    /// `name` is `activate`, for which `hidden` is the output, or `activate_backward`, for which it is its gradient.
    pub(super) fn launch_activation(&mut self, name: KernelName, hidden: Rows, x: Rows, activation: Activation) {
        assert_eq!(hidden.count, x.count);
        let module = Module::Elementwise { elements: hidden.get_elements(&[x]), activation };
        self.launch(hidden.launch(module, name).with(hidden).with(x));
    }

    /// `direction` is 1, or -1 in the backward pass.
    pub(super) fn apply_rope(
        &mut self,
        qkv: &mut Slice<f32>,
        angles: &Slice<f32>,
        heads: Heads,
        span: Span<Self>,
        direction: f32,
    ) {
        let rows = Rows::of_heads(qkv, heads, 0..heads.keys().end);
        let is_aligned =
            rows.is_aligned() && heads.size.is_multiple_of(2 * PACK) && angles.address().is_multiple_of(16);
        let elements = Elements { is_bf16: rows.data.is_bf16(), is_aligned };
        // Rotary models mostly have SwiGLU, and then need only this variant.
        let module = Module::Elementwise { elements, activation: Activation::Swiglu };
        let launch = Rows { width: rows.width / 2, ..rows }.launch(module, c"apply_rope");
        self.launch(launch.with(rows).with(Rope::new(angles, span, qkv.len() / heads.qkv_width())).with(direction));
    }
}
