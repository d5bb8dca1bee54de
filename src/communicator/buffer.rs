//! What calls accept as their data.

use super::{Communicator, SharedSlice};
use crate::element::{DataType, Element};
use crate::error::Result;
use crate::executor::{Buffers, Call, Cut};
use crate::signature::Signature;
use crate::strategies::Pattern;

/// A buffer with its type erased.
pub struct View<'a> {
    pub(crate) data_type: DataType,
    /// `None` for slices.
    pub(crate) shape: Option<&'a [usize]>,
    pub(crate) buffers: Buffers<'a>,
    pub(crate) carrier: Option<&'a dyn Carrier>,
}

/// Takes a call whose data may lie on a device, in place of the executor.
pub(crate) trait Carrier {
    fn carry(&self, comm: &Communicator, call: &Call) -> Result<()>;
}

impl<'a> View<'a> {
    pub(super) fn of_slices(data_type: DataType, buffers: Buffers<'a>) -> Self {
        Self { data_type, shape: None, buffers, carrier: None }
    }

    #[inline]
    pub(super) fn run(
        self,
        comm: &Communicator,
        signature: Signature,
        pattern: Pattern,
        cut: Cut<'a>,
    ) -> Result<()> {
        let call = Call { signature, pattern, cut, buffers: self.buffers };
        match self.carrier {
            Some(carrier) => carrier.carry(comm, &call),
            None => comm.execute(&call),
        }
    }

    /// Adds the type and the shape to `signature`. A slice counts as `bytes` long.
    #[inline]
    pub(super) fn sign(&self, signature: Signature, bytes: usize) -> Signature {
        signature.on(self.data_type, self.shape.unwrap_or(&[self.data_type.count(bytes)]))
    }
}

/// The data of an all-reduce, a reduce or a broadcast: a Burn tensor, or [`Slices`].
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
            let buffers = match input {
                Some(input) => Buffers::apart(bytemuck::cast_slice(input), output),
                None => Buffers::in_place(output),
            };
            call(View::of_slices(DataType::of::<S::Element>(), buffers))
        })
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
    // mended before the borrow ends.
    let bytes = unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), length) };
    if DataType::of::<T>() == DataType::Bool { write(Booleans(bytes).0) } else { write(bytes) }
}
