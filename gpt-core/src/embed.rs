//! Puts an image into a program.

/// Bytes that start on a cache line.
#[doc(hidden)]
#[repr(C, align(64))]
pub struct AlignedBytes<const LEN: usize>(pub [u8; LEN]);

/// As `include_bytes!`, with the alignment that [`Model::from_image`](crate::Model::from_image) needs. The model then
/// runs in place, from flash or from the program's own file. A linker script finds it as `.rodata.*GPT_IMAGE*`.
#[macro_export]
macro_rules! include_image {
    ($path:expr) => {{
        static GPT_IMAGE: $crate::AlignedBytes<{ include_bytes!($path).len() }> =
            $crate::AlignedBytes(*include_bytes!($path));
        &GPT_IMAGE.0[..]
    }};
}
