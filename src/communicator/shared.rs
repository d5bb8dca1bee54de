//! Slices in memory that the processes of a host share.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::element::Element;
use crate::error::{CollectiveError, Result};
use crate::group::Endpoint;
use crate::local::Allocation;

/// A slice that other processes on this host reach where it lies, so that calls on it need no
/// staging. Made by [`shared_slice`](crate::Communicator::shared_slice); in any other group it is
/// ordinary memory.
pub struct SharedSlice<T> {
    allocation: Allocation,
    length: usize,
    element: PhantomData<T>,
}

impl<T: Element> SharedSlice<T> {
    pub(super) fn new(endpoint: &Endpoint, length: usize) -> Result<Self> {
        endpoint.check_process()?;
        endpoint.check_usable()?;
        let (host, bytes) = (endpoint.group().host.as_ref(), length.saturating_mul(size_of::<T>()));
        let allocation = Allocation::new(host, bytes).map_err(|error| {
            CollectiveError::system(format!("allocate {length} shared elements"), error)
        })?;
        Ok(Self { allocation, length, element: PhantomData })
    }
}

impl<T: Element> Deref for SharedSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation is aligned and long enough, and zeros are valid elements. Peers
        // write to it only during a call that has borrowed it mutably: one that fails cuts them off.
        unsafe { std::slice::from_raw_parts(self.allocation.start().cast(), self.length) }
    }
}

impl<T: Element> DerefMut for SharedSlice<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.allocation.start().cast(), self.length) }
    }
}

impl<T: Element> AsMut<[T]> for SharedSlice<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element + std::fmt::Debug> std::fmt::Debug for SharedSlice<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self[..].fmt(f)
    }
}
