//! Calls in which only the root knows the tensor's shape and type.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::description::Description;
use super::flat::{Flat, Origin};
use crate::collective::Collective;
use crate::communicator::{Communicator, whole};
use crate::error::Result;
use crate::group::values;
use crate::rank::Rank;
use crate::signature::Signature;

/// The root's tensor, as one rank knows it.
pub struct Announced {
    /// Only on the root.
    pub own: Option<Flat>,
    pub description: Description,
    /// On the device where this rank's result belongs.
    pub placeholder: Flat,
    pub origin: Origin,
}

/// Tells every rank what the root's tensor is like.
pub fn announce<const D: usize, K: Basic>(
    comm: &Communicator,
    signature: Signature,
    root: Rank,
    tensor: Option<Tensor<D, K>>,
    device: &Device,
) -> Result<Announced> {
    let own = tensor.filter(|_| comm.endpoint.rank() == root).map(|tensor| Flat::of(tensor, comm));
    let own = own.transpose()?.map(|(flat, _)| flat);
    let description = own.as_ref().map(Flat::description);
    let description = values::broadcast(&comm.endpoint, signature, description.as_ref(), root)?;
    let (placeholder, origin) = Flat::placeholder::<D, K>(device, &description, comm)?;
    Ok(Announced { own, description, placeholder, origin })
}

pub fn broadcast_from<const D: usize, K: Basic>(
    comm: &Communicator,
    root: usize,
    tensor: Option<Tensor<D, K>>,
    device: &Device,
) -> Result<Tensor<D, K>> {
    let root = comm.endpoint.check_rank("root", root)?;
    let signature = Signature::of(Collective::Broadcast(root.as_root()));
    let Announced { own, description, placeholder, origin } =
        announce(comm, signature, root, tensor, device)?;
    Ok(origin.restore(broadcast_flat(comm, root.index(), own, &description, &placeholder)?))
}

/// The result is on the device of `placeholder`.
pub fn broadcast_flat(
    comm: &Communicator,
    root: usize,
    own: Option<Flat>,
    description: &Description,
    placeholder: &Flat,
) -> Result<Flat> {
    let mut flat = match own {
        Some(own) => own.move_to(placeholder, comm)?,
        None => placeholder.allocate(description, comm)?,
    };
    flat.lend(|view| whole::broadcast(comm, view, root))?;
    Ok(flat)
}
