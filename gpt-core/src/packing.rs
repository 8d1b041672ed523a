//! Makes an image on the heap.

use alloc::vec::Vec;

use bytemuck::{cast_slice, cast_slice_mut};
use gpt_kernels::{Aligned, Isa};

use crate::file::source::each_band;
use crate::image::{HEADER_LEN, Header};
use crate::{
    Config, Dtype, Error, FileError, Kind, Layout, Model, Tensor, Tokenizer, WeightSource, carve, carved_len,
    write_angles,
};

/// An image on the heap.
pub struct Image(Aligned<u32>);

impl Image {
    /// Packs a model, with its matrices as `dtype`.
    pub fn pack(
        config: Config,
        tokenizer: Tokenizer,
        dtype: Dtype,
        weights: &mut impl WeightSource,
    ) -> Result<Self, FileError> {
        Self::fill(config, tokenizer, dtype, |jobs| jobs.into_iter().try_for_each(|job| job.pack(weights)))
    }

    /// `pack` must do every job, in any order.
    pub(crate) fn fill(
        config: Config,
        tokenizer: Tokenizer,
        dtype: Dtype,
        pack: impl FnOnce(Vec<Job>) -> Result<(), FileError>,
    ) -> Result<Self, FileError> {
        config.validate().map_err(Error::from)?;
        if tokenizer.vocab() != config.vocab {
            return Err(Error::Image("its tokenizer is not as long as its vocabulary").into());
        }
        let header = Header { config, dtype, tokenizer_len: tokenizer.as_words().len() };
        let (layout, lens) = header.sections();
        let len = HEADER_LEN + carved_len(lens);
        let mut words = Aligned::try_zeros(len).ok_or(Error::OutOfMemory(len * size_of::<u32>()))?;
        let (start, rest) = words.split_at_mut(HEADER_LEN);
        let [tables, packed, angles] = carve(rest, lens);
        header.write(start);
        tables.copy_from_slice(tokenizer.as_words());

        let mut rest: &mut [f32] = cast_slice_mut(packed);
        let mut job = |(tensor, place): (Tensor, Tensor)| {
            let packed = rest.split_off_mut(..carved_len([place.range().len()]))?;
            Some(Job { tensor, dtype, packed: &mut packed[..place.range().len()] })
        };
        pack(Layout::flat(config).tensors().zip(layout.tensors()).map_while(&mut job).collect())?;
        write_angles(cast_slice_mut(angles), &config);
        Ok(Self(words))
    }

    /// The model in it.
    pub fn model(&self) -> Model<'_> {
        Model::from_image(self.as_bytes()).expect("a packed image is whole")
    }

    /// What [`Model::from_image`] takes. The bytes are the same whichever instruction set packed them.
    pub fn as_bytes(&self) -> &[u8] {
        cast_slice(&self.0)
    }
}

/// A tensor, and its place in an image.
pub(crate) struct Job<'a> {
    tensor: Tensor,
    dtype: Dtype,
    packed: &'a mut [f32],
}

impl Job<'_> {
    pub fn pack(self, weights: &mut impl WeightSource) -> Result<(), FileError> {
        let (format, Self { tensor, dtype, packed }) = (self.dtype.format(), self);
        match (tensor.kind, dtype) {
            (Kind::Matrix, Dtype::Int8) => weights.quantized(tensor).map(|matrix| matrix.pack(packed)),
            (Kind::Matrix, _) => each_band(weights, tensor, |first_row, band| {
                let panels = &mut packed[format.packed_len(first_row, tensor.columns)..];
                gpt_kernels::pack(Isa::detect(), panels, band, tensor.columns, format);
                dtype.check_range(band, tensor)
            }),
            _ => weights.read(tensor, 0, packed),
        }
    }
}
