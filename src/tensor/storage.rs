//! Memory of our own as the storage of a Burn tensor.

use std::mem::MaybeUninit;
use std::ops::DerefMut;

use burn::tensor::Bytes;
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty};

/// `memory` must be aligned for every element type, and always lead to the same bytes.
pub fn into_bytes(memory: impl DerefMut<Target = [u8]> + Send + Sync + 'static) -> Bytes {
    let length = memory.len();
    // SAFETY: the controller's memory is that long, and initialised since it is a slice.
    unsafe { Bytes::from_controller(Box::new(Storage(memory)), length) }
}

struct Storage<M>(M);

impl<M: DerefMut<Target = [u8]>> AllocationController for Storage<M> {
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
