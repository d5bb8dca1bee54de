//! The memory of one call.

#[cfg(feature = "gpu")]
use super::gpu::DeviceBuffers;
use crate::executor::Buffers;

pub(crate) enum Memory<'a> {
    Host(Buffers<'a>),
    #[cfg(feature = "gpu")]
    Device(&'a DeviceBuffers),
}

impl Memory<'_> {
    /// The bytes of the input, and of the output.
    #[inline]
    pub fn lengths(&self) -> (usize, usize) {
        match self {
            Self::Host(buffers) => (buffers.input_bytes(), buffers.output_bytes()),
            #[cfg(feature = "gpu")]
            Self::Device(buffers) => (buffers.input_bytes, buffers.output_bytes),
        }
    }

    /// Whether one buffer holds the whole data, and this rank's block within it.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        matches!(self, Self::Host(buffers) if buffers.is_in_place())
    }
}
