//! A backend whose buffers cannot be read, as a GPU's cannot. That the trainer compiles for it proves that nothing
//! above the backend touches a slice.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpt_core::{Config, Random};
use gpt_kernels::{Cpu, Format, Isa};
use gpt_tests::{REFERENCE_CONFIG, random_weights};
use gpt_train::engine::{Crew, Trainer};
use gpt_train::recipe::Recipe;

use crate::{RECIPE, random_windows, trainer};

#[test]
fn a_step_runs_on_opaque_buffers_and_reads_nothing_back() {
    let (config, random) =
        (Config { context: 20, width: 32, hidden: 40, layers: 2, ..REFERENCE_CONFIG }, &mut Random::new(0));
    let (weights, recipe) = (random_weights(random, config), Recipe { dropout: 0.1, ..RECIPE });
    let downloads = Arc::new(AtomicUsize::new(0));
    let crew =
        Crew::new(vec![device::Device { cpu: Cpu::new(Isa::detect(), 1), downloads: downloads.clone() }]).unwrap();
    let (mut opaque, mut plain) =
        (Trainer::new(crew, config, recipe, Format::F32, 3, &weights), trainer(config, recipe, &weights));
    for _ in 0..2 {
        let windows = random_windows(random, &config, recipe.batch);
        opaque.step(&windows);
        plain.step(&windows);
    }
    assert_eq!(downloads.load(Relaxed), 0);
    assert_eq!(opaque.weights(), plain.weights());
    assert_ne!(opaque.weights(), weights);
}

#[allow(unsafe_code)]
mod device {
    use std::ops::{Deref, DerefMut, Range};

    use bytemuck::{Pod, TransparentWrapper};
    use gpt_kernels::*;

    use super::{Arc, AtomicUsize, Relaxed};

    pub struct Device {
        pub cpu: Cpu<'static>,
        pub downloads: Arc<AtomicUsize>,
    }

    #[repr(transparent)]
    pub struct Sealed<T>([T]);

    // SAFETY: it is a transparent wrapper of its one field.
    unsafe impl<T> TransparentWrapper<[T]> for Sealed<T> {}

    impl<T: Send + Sync> Buffer for Sealed<T> {
        fn len(&self) -> usize {
            self.0.len()
        }

        fn part(&self, range: Range<usize>) -> &Self {
            Self::wrap_ref(&self.0[range])
        }

        fn split_mut(&mut self, middle: usize) -> (&mut Self, &mut Self) {
            let (before, after) = self.0.split_at_mut(middle);
            (Self::wrap_mut(before), Self::wrap_mut(after))
        }
    }

    pub struct Allocation<T>(Vec<T>);

    impl<T> Deref for Allocation<T> {
        type Target = Sealed<T>;

        fn deref(&self) -> &Sealed<T> {
            Sealed::wrap_ref(&self.0)
        }
    }

    impl<T> DerefMut for Allocation<T> {
        fn deref_mut(&mut self) -> &mut Sealed<T> {
            Sealed::wrap_mut(&mut self.0)
        }
    }

    /// Gives an argument's twin on the CPU.
    trait Open {
        type Opened;
        fn open(self) -> Self::Opened;
    }

    macro_rules! open {
        ($([$($generics:tt)*] $from:ty => $to:ty, |$it:ident| $body:expr;)*) => {$(
            impl<$($generics)*> Open for $from {
                type Opened = $to;
                fn open(self) -> $to {
                    let $it = self;
                    $body
                }
            }
        )*};
        ($($plain:ty),*) => { open! { $([] $plain => $plain, |it| it;)* } };
        ($($operand:ident { $($field:ident),* })*) => {
            open! {$(
                ['a] $operand<'a, Device> => $operand<'a, Cpu<'static>>, |it| $operand { $($field: it.$field.open()),* };
            )*}
        };
    }

    open! {
        ['a, T] &'a Sealed<T> => &'a [T], |it| &it.0;
        ['a, T] &'a mut Sealed<T> => &'a mut [T], |it| &mut it.0;
        [T: Open] Option<T> => Option<T::Opened>, |it| it.map(Open::open);
    }
    open!(usize, u32, f32, Range<usize>, Heads, Activation, Format, NormKind, AdamW, Muon);
    open! {
        Span { length, start }
        Cache { memory, texts, slots, format }
        Matrix { packed, outputs, inputs, format }
        Linear { matrix, bias }
        Norm { kind, epsilon, gain, bias }
        Dropout { rate, site, keys }
        Gradients { weight, bias }
        Update { gradient, squares, clip, clock, rate, decay }
    }

    macro_rules! pass_on {
        ($($operation:ident($($argument:ident: $type:ty),*);)*) => {$(
            fn $operation(&mut self, $($argument: $type),*) {
                self.cpu.$operation($($argument.open()),*);
            }
        )*};
    }

    type In<'a> = &'a Sealed<f32>;
    type Out<'a> = &'a mut Sealed<f32>;
    type Ids<'a> = &'a Sealed<u32>;
    type Noise<'a> = Option<Dropout<'a, Device>>;

    impl Backend for Device {
        type Buffer<T: Pod + Send + Sync> = Sealed<T>;

        fn upload<T: Pod + Send + Sync>(&mut self, to: &mut Sealed<T>, from: &[T]) {
            to.0.copy_from_slice(from);
        }

        fn download<T: Pod + Send + Sync>(&mut self, to: &mut [T], from: &Sealed<T>) {
            self.downloads.fetch_add(1, Relaxed);
            to.copy_from_slice(&from.0);
        }

        fn cache_len(heads: Heads, capacity: usize, format: Format) -> usize {
            Cpu::cache_len(heads, capacity, format)
        }

        pass_on! {
            embed(out: Out, ids: Ids, tokens: Matrix<Self>, positions: Option<In>, span: Span<Self>);
            copy_cache(cache: Cache<Self>, heads: Heads, positions: usize);
            norm(out: Out, saved: Out, x: In, norm: Norm<Self>);
            norm_heads(qkv: Out, saved: Out, heads: Heads, range: Range<usize>, norm: Norm<Self>);
            linear(out: Out, x: In, linear: Linear<Self>);
            rotate(qkv: Out, angles: In, heads: Heads, span: Span<Self>);
            attend(out: Out, sums: Out, past: Option<Cache<Self>>, qkv: In, heads: Heads, span: Span<Self>, noise: Noise);
            activate(out: Out, x: In, hidden: usize, activation: Activation);
            add(sum: Out, x: In, noise: Noise);
            copy(out: Out, x: In, noise: Noise);
        }
    }

    impl Training for Device {
        type Owned<T: Pod + Send + Sync> = Allocation<T>;

        fn zeros<T: Pod + Send + Sync>(&mut self, len: usize) -> Allocation<T> {
            Allocation(vec![T::zeroed(); len])
        }

        fn packed_len(format: Format, outputs: usize, inputs: usize) -> usize {
            Cpu::packed_len(format, outputs, inputs)
        }

        pass_on! {
            clear(x: Out);
            relax_attention(format: Format);
            pack(packed: Out, weights: In, inputs: usize, format: Format);
            cross_entropy(losses: Out, logits: Out, targets: Ids, vocab: usize, scale: Option<f32>);
            embed_backward(d_tokens: Out, d_positions: Option<Out>, d_out: In, ids: Ids, span: Span<Self>);
            norm_backward(d: Out, d_norm: Gradients<Self>, saved: In, norm: Norm<Self>);
            norm_heads_backward(d: Out, g: Gradients<Self>, saved: In, heads: Heads, r: Range<usize>, norm: Norm<Self>);
            linear_backward(d_x: Out, d_linear: Gradients<Self>, d_out: In, x: In, linear: Linear<Self>);
            rotate_backward(d_qkv: Out, angles: In, heads: Heads, span: Span<Self>);
            attend_backward(d: Out, d_out: In, out: In, sums: In, qkv: In, heads: Heads, span: Span<Self>, n: Noise);
            activate_backward(x: Out, d_out: In, hidden: usize, activation: Activation);
            sum_squares(out: Out, x: In);
            adamw(weights: Out, moments: Out, update: Update<Self>, adamw: AdamW);
            muon(weights: Out, momentum: Out, update: Update<Self>, muon: Muon);
        }
    }
}
