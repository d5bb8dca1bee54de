//! Burn tensors as buffers. Those of Flex and of the GPU backends are used where they lie; any
//! other backend's go through their data.

mod blocks;
mod checksum;
mod description;
mod device;
mod dtype;
mod flat;
mod host;
mod many;
mod messages;
mod primitive;
#[cfg(feature = "gpu")]
mod resident;
mod shared;
mod spare;
mod storage;

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

pub(crate) use self::checksum::{PendingChecksum, start_checksum};
use self::description::Description;
pub(crate) use self::flat::track;
use self::flat::{Flat, Home};
pub(crate) use self::primitive::{broadcast_primitive, lend_primitive};
use crate::communicator::{Buffer, Communicator, View};
use crate::error::Result;
use crate::signature::{Collective, Signature};

impl<const D: usize, K: Basic> Buffer for Tensor<D, K> {
    type Output = Self;
    type RootOutput = Option<Self>;

    fn lend(self, comm: &Communicator, call: impl FnOnce(View) -> Result<()>) -> Result<Self> {
        let (mut flat, home) = Flat::of(self, comm)?;
        flat.lend(call)?;
        Ok(home.receive(flat))
    }

    fn on_root(output: Self, is_root: bool) -> Option<Self> {
        is_root.then_some(output)
    }
}

impl Communicator {
    /// Gives every rank the tensor that `root` passes, on `device`. The others pass `None`, and
    /// need not know its shape or type.
    pub fn broadcast_from<const D: usize, K: Basic>(
        &self,
        root: usize,
        tensor: Option<Tensor<D, K>>,
        device: &Device,
    ) -> Result<Tensor<D, K>> {
        let signature = Signature::new(Collective::Broadcast);
        let Announced { values, description, token, home } =
            self.announce_tensor(signature, root, tensor, device)?;
        Ok(home.receive(self.broadcast_flat(root, values, &description, &token)?))
    }

    /// Tells every rank what the root's tensor is like.
    fn announce_tensor<const D: usize, K: Basic>(
        &self,
        signature: Signature,
        root: usize,
        tensor: Option<Tensor<D, K>>,
        device: &Device,
    ) -> Result<Announced> {
        let own = tensor.filter(|_| self.rank() == root).map(|tensor| Flat::of(tensor, self));
        let values = own.transpose()?.map(|(flat, _)| flat);
        let description =
            self.announce(signature, values.as_ref().map(Flat::description).as_ref(), root)?;
        let (token, home) = Flat::token::<D, K>(device, &description, self)?;
        Ok(Announced { values, description, token, home })
    }

    /// The result lies beside `token`.
    fn broadcast_flat(
        &self,
        root: usize,
        values: Option<Flat>,
        description: &Description,
        token: &Flat,
    ) -> Result<Flat> {
        let mut flat = match values {
            Some(values) => values.beside(token, self)?,
            None => token.blank(description, self)?,
        };
        flat.lend(|view| self.broadcast_view(Signature::new(Collective::Broadcast), view, root))?;
        Ok(flat)
    }
}

/// The root's tensor, as one rank knows it.
struct Announced {
    /// Only on the root.
    values: Option<Flat>,
    description: Description,
    /// Lies where this rank's result belongs.
    token: Flat,
    home: Home,
}
