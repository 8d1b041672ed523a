//! The copy of the weights that the kernels read, packed again after every step.

use gpt_core::{Config, Kind, Layout, OwnedWeights, write_angles};
use gpt_kernels::{Buffer, Floats, Format, Training};

use super::crew::{Crew, pieces};

pub fn layout<B: Training>(config: Config, format: Format) -> Layout {
    Layout::packed(config, |outputs, inputs| B::packed_len(format, outputs, inputs))
}

/// `flat` is in the order of [`Layout::flat`].
pub fn new<B: Training>(crew: &mut Crew<B>, config: Config, format: Format, flat: &Floats<B>) -> OwnedWeights<B> {
    let (layout, mut angles) = (layout::<B>(config, format), vec![0.0; config.angles_len()]);
    write_angles(&mut angles, &config);
    let (packed, angles) = (crew.lead().zeros(layout.buffer_len()), crew.lead().copy_of(&angles));
    let mut weights = OwnedWeights { layout, format, packed, angles };
    refresh(&mut weights, crew, flat);
    weights
}

pub fn refresh<B: Training>(weights: &mut OwnedWeights<B>, crew: &mut Crew<B>, flat: &Floats<B>) {
    let OwnedWeights { layout, format, packed, .. } = weights;
    let targets = pieces(&mut **packed, layout.tensors().map(|tensor| tensor.range()));
    let jobs = Layout::flat(*layout.config()).tensors().zip(targets).collect();
    crew.share_out(jobs, |backend, (tensor, target)| match tensor.kind {
        Kind::Matrix => backend.pack(target, flat.part(tensor.range()), tensor.columns, *format),
        _ => backend.copy(target, flat.part(tensor.range()), None),
    });
}
