//! Sends and receives of tensors: a description, then the values, through host memory.

use std::marker::PhantomData;

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};
use smallvec::SmallVec;

use super::description::Description;
use super::flat::{Flat, Origin};
use super::host_tensor::HostTensor;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::group::messages::{Part, Recipient, exchange};
use crate::group::{OwnedPart, values};
use crate::signature::{Purpose, Signature};

/// Returns a tensor if there is a `source`.
pub fn send_receive<const D: usize, K: Basic>(
    comm: &Communicator,
    sent: Option<(Tensor<D, K>, usize)>,
    source: Option<(usize, &Device)>,
) -> Result<Option<Tensor<D, K>>> {
    comm.endpoint.in_message(|| {
        let (tensor, to) = sent.unzip();
        let sent = tensor.map(|tensor| Outgoing::new(tensor, comm)).transpose()?;
        let parts: SmallVec<_, 3> = sent.iter().flat_map(Outgoing::parts).collect();
        let Some((from, device)) = source else {
            return exchange(&comm.endpoint, (&parts, to), (&mut None, None)).map(|()| None);
        };
        let sender = comm.endpoint.check_rank("source", from)?;
        let description = values::Incoming::new(&comm.endpoint, sender);
        let mut incoming = Incoming { comm, device, description, values: None, kind: PhantomData };
        exchange(&comm.endpoint, (&parts, to), (&mut incoming, Some(from)))?;
        incoming.into_tensor().map(Some)
    })
}

/// The message that carries `tensor`.
pub fn message_of<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    comm: &Communicator,
) -> Result<Vec<OwnedPart>> {
    let outgoing = Outgoing::new(tensor, comm)?;
    Ok(outgoing.parts().map(|(signature, bytes)| (signature, bytes.to_vec())).collect())
}

fn signature_of(values: &HostTensor) -> Signature {
    Signature::new(Purpose::Message).on(values.data_type(), values.shape())
}

struct Outgoing {
    description: values::Outgoing,
    values: HostTensor,
}

impl Outgoing {
    fn new<const D: usize, K: Basic>(tensor: Tensor<D, K>, comm: &Communicator) -> Result<Self> {
        let values = Flat::of(tensor, comm)?.0.into_host(comm)?;
        Ok(Self {
            description: values::Outgoing::new(&comm.endpoint, &values.description())?,
            values,
        })
    }

    fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let description = self.description.parts(Signature::new(Purpose::Message));
        description.chain([(signature_of(&self.values), self.values.bytes())])
    }
}

struct Incoming<'a, const D: usize, K> {
    comm: &'a Communicator,
    device: &'a Device,
    description: values::Incoming<'a>,
    /// With an empty tensor on the device.
    values: Option<(HostTensor, (Flat, Origin))>,
    kind: PhantomData<K>,
}

impl<const D: usize, K: Basic> Recipient for Incoming<'_, D, K> {
    fn next_part(&mut self) -> Result<Option<(Signature, &mut [u8])>> {
        if self.values.is_some() {
            return Ok(None);
        } else if self.description.needs_more()? {
            return Ok(Some(self.description.next_part(Signature::new(Purpose::Message))));
        }
        let description: Description = self.description.value()?;
        let placeholder = Flat::placeholder::<D, K>(self.device, &description, self.comm)?;
        let (values, _) =
            self.values.insert((HostTensor::allocate(&description, self.comm)?, placeholder));
        Ok(Some((signature_of(values), values.bytes_mut())))
    }
}

impl<const D: usize, K: Basic> Incoming<'_, D, K> {
    fn into_tensor(self) -> Result<Tensor<D, K>> {
        let (values, (placeholder, origin)) = self.values.expect("all parts have arrived");
        Ok(origin.restore(Flat::Host(values).move_to(&placeholder, self.comm)?))
    }
}
