//! Flex tensors in memory that the processes of a host share.

use std::mem::MaybeUninit;

use burn::tensor::kind::Basic;
use burn::tensor::{Bytes, Tensor};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty};

use super::flat::Flat;
use super::host::Host;
use crate::communicator::{Communicator, SharedSlice};
use crate::error::Result;

impl Communicator {
    /// Copies a Flex tensor into [shared memory](Self::shared_slice), where all-reduce, reduce and
    /// broadcast need no staging. It stays there for as long as Burn works on it in place. A tensor
    /// of another backend is returned as it is.
    pub fn shared_tensor<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>> {
        if tensor.device().without_autodiff() != burn::tensor::Device::flex() {
            return Ok(tensor);
        }
        let (flat, home) = Flat::of(tensor, self)?;
        let host = flat.into_host(self)?;
        let mut slice = self.shared_slice(host.bytes().len())?;
        slice.copy_from_slice(host.bytes());
        // SAFETY: the controller's memory is that long, and all of it has just been written.
        let bytes = unsafe { Bytes::from_controller(Box::new(Storage(slice)), host.bytes().len()) };
        Ok(home.receive(Flat::Host(Host::from_bytes(bytes, &host.description()))))
    }
}

struct Storage(SharedSlice<u8>);

impl AllocationController for Storage {
    fn alloc_align(&self) -> usize {
        align_of::<u128>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        // SAFETY: the layouts are equal, and the caller promises to write initialised bytes only.
        Ok(unsafe { &mut *(std::ptr::from_mut::<[u8]>(&mut self.0) as *mut [MaybeUninit<u8>]) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: the layouts are equal, and nothing can be written through the result.
        Ok(unsafe { &*(std::ptr::from_ref::<[u8]>(&self.0) as *const [MaybeUninit<u8>]) })
    }
}
