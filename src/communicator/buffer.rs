//! What calls accept as their data.

use super::Communicator;
use super::shared::SharedSlice;
use crate::collective::Collective;
use crate::device::Memory;
use crate::element::{DataType, Element};
use crate::error::Result;
use crate::executor::{Buffers, CallSpec, Cut};
use crate::group::Endpoint;
use crate::signature::Signature;

/// A buffer with its type erased.
pub struct View<'a> {
    pub(crate) data_type: DataType,
    /// `None` for slices.
    pub(crate) shape: Option<&'a [usize]>,
    pub(crate) memory: Memory<'a>,
}

impl<'a> View<'a> {
    pub(crate) fn of_slices(data_type: DataType, buffers: Buffers<'a>) -> Self {
        Self { data_type, shape: None, memory: Memory::Host(buffers) }
    }

    /// Adds the type and the shape to `signature`. A slice counts as `bytes` long.
    #[inline]
    pub(super) fn sign(&self, signature: Signature, bytes: usize) -> Signature {
        signature.on(self.data_type, self.shape.unwrap_or(&[self.data_type.count(bytes)]))
    }

    /// The bytes of the input, which the output must have too.
    #[inline]
    pub(super) fn equal_lengths(&self, endpoint: &Endpoint) -> Result<usize> {
        let (input, output) = self.memory.lengths();
        if input != output {
            let [input, output] = [input, output].map(|bytes| self.data_type.count(bytes));
            let reason = format!("its input has {input} elements, but its output has {output}");
            return Err(endpoint.invalid(reason));
        }
        Ok(input)
    }

    #[inline]
    pub(super) fn run(
        self,
        comm: &Communicator,
        signature: Signature,
        collective: Collective,
        cut: Cut<'a>,
    ) -> Result<()> {
        comm.router.run(&comm.endpoint, CallSpec { signature, collective, cut }, self.memory)
    }
}

/// The data of a call: a Burn tensor, [`Slices`] or [`Untyped`] memory.
pub trait Buffer: Sized {
    /// What a call returns: the resulting tensor, or `()` for slices.
    type Output;
    /// What a reduce returns: the tensor on the root and `None` elsewhere, or `()` for slices.
    type RootOutput;

    #[doc(hidden)]
    fn lend(
        self,
        comm: &Communicator,
        call: impl FnOnce(View) -> Result<()>,
    ) -> Result<Self::Output>;

    #[doc(hidden)]
    fn on_root(output: Self::Output, is_root: bool) -> Self::RootOutput;
}

/// Host memory for a call: `&mut [T]` to work in place, or `(&[T], &mut [T])` for an input and an
/// output.
pub trait Slices: Sized {
    /// The type of the elements.
    type Element: Element;

    /// The input, unless the call is in place, and the output.
    fn split(&mut self) -> (Option<&[Self::Element]>, &mut [Self::Element]);
}

macro_rules! in_place {
    ($($type:ty $(, const $length:ident)?;)*) => {$(
        impl<T: Element $(, const $length: usize)?> Slices for &mut $type {
            type Element = T;

            fn split(&mut self) -> (Option<&[T]>, &mut [T]) {
                (None, &mut self[..])
            }
        }
    )*};
}

in_place!([T]; [T; N], const N; Vec<T>; SharedSlice<T>;);

impl<T: Element> Slices for (&[T], &mut [T]) {
    type Element = T;

    fn split(&mut self) -> (Option<&[T]>, &mut [T]) {
        (Some(self.0), self.1)
    }
}

impl<S: Slices> Buffer for S {
    type Output = ();
    type RootOutput = ();

    #[inline]
    fn lend(mut self, _: &Communicator, call: impl FnOnce(View) -> Result<()>) -> Result<()> {
        let (input, output) = self.split();
        with_bytes(output, |output| {
            let buffers = Buffers::new(input.map(bytemuck::cast_slice), output);
            call(View::of_slices(DataType::of::<S::Element>(), buffers))
        })
    }

    fn on_root((): (), _: bool) {}
}

/// Host memory whose element type is known only at run time, as in a binding to another language.
///
/// Calls take it where they take [`Slices`], and ranks may mix the two. Counts are still in elements.
/// The bytes may have any alignment, but must be a whole number of elements.
///
/// ```
/// use burn_ccl::{Communicator, DataType, ReduceOperation, Untyped};
///
/// let comm = Communicator::from_env()?;
/// let mut bytes = 1.5_f32.to_ne_bytes();
/// comm.all_reduce(Untyped::in_place(DataType::F32, &mut bytes), ReduceOperation::Mean)?;
/// assert_eq!(f32::from_ne_bytes(bytes), 1.5);
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
#[derive(Debug)]
pub struct Untyped<'a> {
    pub(super) data_type: DataType,
    pub(super) input: Option<&'a [u8]>,
    pub(super) output: &'a mut [u8],
}

impl<'a> Untyped<'a> {
    /// Like `&mut [T]`.
    pub fn in_place(data_type: DataType, bytes: &'a mut [u8]) -> Self {
        Self { data_type, input: None, output: bytes }
    }

    /// Like `(&[T], &mut [T])`.
    pub fn new(data_type: DataType, input: &'a [u8], output: &'a mut [u8]) -> Self {
        Self { data_type, input: Some(input), output }
    }

    pub(super) fn check_lengths(&self, endpoint: &Endpoint) -> Result<()> {
        let (data_type, lengths) = (self.data_type, [self.input.unwrap_or_default(), self.output]);
        match lengths.map(<[u8]>::len).into_iter().find(|bytes| bytes % data_type.size() != 0) {
            Some(bytes) => {
                Err(endpoint.invalid(format!("{bytes} bytes are no whole number of {data_type}")))
            }
            None => Ok(()),
        }
    }
}

impl Buffer for Untyped<'_> {
    type Output = ();
    type RootOutput = ();

    #[inline]
    fn lend(self, comm: &Communicator, call: impl FnOnce(View) -> Result<()>) -> Result<()> {
        self.check_lengths(&comm.endpoint)?;
        call(View::of_slices(self.data_type, Buffers::new(self.input, self.output)))
    }

    fn on_root((): (), _: bool) {}
}

/// Lets `write` put any bytes into `elements`.
#[inline]
pub(super) fn with_bytes<T: Element, R>(
    elements: &mut [T],
    write: impl FnOnce(&mut [u8]) -> R,
) -> R {
    /// Another process may send anything, and only 0 and 1 are a `bool`.
    struct Booleans<'a>(&'a mut [u8]);

    impl Drop for Booleans<'_> {
        fn drop(&mut self) {
            self.0.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }

    let length = size_of_val(elements);
    // SAFETY: elements have no padding. All but `bool` are valid with any bytes, and those are
    // normalised before the borrow ends.
    let bytes = unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), length) };
    if DataType::of::<T>() == DataType::Bool { write(Booleans(bytes).0) } else { write(bytes) }
}
