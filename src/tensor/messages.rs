//! Sends and receives of tensors: a header, then the values.
//!
//! Those go through host memory, unless the header offers them on a device and the receiver can
//! copy them from there.

use std::marker::PhantomData;

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};
use smallvec::SmallVec;

use super::description::Description;
#[cfg(feature = "gpu")]
use super::device_tensor::DeviceTensor;
use super::flat::{Flat, Origin};
use super::host_tensor::HostTensor;
use crate::communicator::Communicator;
#[cfg(feature = "gpu")]
use crate::device::{gpu::OfferedSend, on_callers_stream};
use crate::error::Result;
use crate::group::messages::{Part, Recipient, WANTED, exchange, question};
#[cfg(feature = "gpu")]
use crate::group::messages::{receive_beside, send_offer};
use crate::group::{OwnedPart, values};
use crate::rank::Rank;
use crate::signature::{Purpose, Signature};

/// The tensor, and the offer of its values if there is one.
type Header = (Description, Option<Vec<u8>>);

/// Returns a tensor if there is a `source`.
pub fn send_receive<const D: usize, K: Basic>(
    comm: &Communicator,
    sent: Option<(Tensor<D, K>, usize)>,
    source: Option<(usize, &Device)>,
) -> Result<Option<Tensor<D, K>>> {
    comm.endpoint.in_message(|| {
        let (tensor, to) = sent.unzip();
        let flat = tensor.map(|tensor| Flat::of(tensor, comm)).transpose()?.map(|(flat, _)| flat);
        let Some((from, device)) = source else {
            return transfer(comm, flat.zip(to), (&mut None, None)).map(|()| None);
        };
        let sender = comm.endpoint.check_rank("source", from)?;
        let header = values::Incoming::new(&comm.endpoint, sender);
        let (answer, values, kind) = (None, None, PhantomData);
        let mut incoming = Incoming { comm, device, sender, header, answer, values, kind };
        transfer(comm, flat.zip(to), (&mut incoming, Some(sender)))?;
        incoming.into_tensor().map(Some)
    })
}

fn transfer(
    comm: &Communicator,
    sent: Option<(Flat, usize)>,
    (recipient, from): (&mut impl Recipient, Option<Rank>),
) -> Result<()> {
    #[cfg(feature = "gpu")]
    if let Some((Flat::Device(tensor), to)) = &sent {
        let to = comm.endpoint.check_rank("destination", *to)?;
        if let Some(offered) = OfferedSend::new(&comm.endpoint, to, tensor.buffers()) {
            let send = on_callers_stream(|| send_from_device(comm, tensor, offered, to));
            return match from {
                Some(from) => receive_beside(&comm.endpoint, send, (recipient, from)),
                None => send(),
            };
        }
    }
    let (flat, to) = sent.unzip();
    let sent = flat.map(|flat| Outgoing::new(flat, comm)).transpose()?;
    let parts: SmallVec<_, 3> = sent.iter().flat_map(Outgoing::parts).collect();
    exchange(&comm.endpoint, (&parts, to), (recipient, from.map(Rank::index)))
}

#[cfg(feature = "gpu")]
fn send_from_device(
    comm: &Communicator,
    tensor: &DeviceTensor,
    offered: OfferedSend,
    to: Rank,
) -> Result<()> {
    let description = Description::new(tensor.data_type(), tensor.shape());
    let last_part = (description.sign(Signature::new(Purpose::Message)), description.bytes());
    let values = || Ok(tensor.download(comm)?.bytes().to_vec());
    let header: Header = (description, Some(offered.offer.clone()));
    let outcome = values::Outgoing::new(&comm.endpoint, &header).and_then(|header| {
        let parts: Vec<_> = header.parts(Signature::new(Purpose::Message)).collect();
        send_offer(&comm.endpoint, (&parts, to), last_part, values)
    });
    offered.end(outcome.is_ok());
    outcome
}

/// The message that carries `tensor`.
pub fn message_of<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    comm: &Communicator,
) -> Result<Vec<OwnedPart>> {
    let outgoing = Outgoing::new(Flat::of(tensor, comm)?.0, comm)?;
    Ok(outgoing.parts().map(|(signature, bytes)| (signature, bytes.to_vec())).collect())
}

fn signature_of(values: &HostTensor) -> Signature {
    Signature::new(Purpose::Message).on(values.data_type(), values.shape())
}

struct Outgoing {
    header: values::Outgoing,
    values: HostTensor,
}

impl Outgoing {
    fn new(flat: Flat, comm: &Communicator) -> Result<Self> {
        let values = flat.into_host(comm)?;
        let header: Header = (values.description(), None);
        Ok(Self { header: values::Outgoing::new(&comm.endpoint, &header)?, values })
    }

    fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let header = self.header.parts(Signature::new(Purpose::Message));
        header.chain([(signature_of(&self.values), self.values.bytes())])
    }
}

struct Incoming<'a, const D: usize, K> {
    comm: &'a Communicator,
    device: &'a Device,
    sender: Rank,
    header: values::Incoming<'a>,
    /// To an offer: whether the values must be sent after all.
    answer: Option<[u8; 8]>,
    /// With an empty tensor on the device.
    values: Option<(Flat, (Flat, Origin))>,
    kind: PhantomData<K>,
}

impl<const D: usize, K: Basic> Recipient for Incoming<'_, D, K> {
    fn next_part(&mut self) -> Result<Option<(Signature, &mut [u8])>> {
        if self.values.is_some() {
            return Ok(None);
        } else if self.header.needs_more()? {
            return Ok(Some(self.header.next_part(Signature::new(Purpose::Message))));
        }
        let (description, offer): Header = self.header.value()?;
        let placeholder = Flat::placeholder::<D, K>(self.device, &description, self.comm)?;
        if let Some(offer) = offer.filter(|_| self.answer.is_none()) {
            let taken = placeholder.0.take_offer(&description, &offer, self.sender, self.comm)?;
            let answer = self.answer.insert(if taken.is_some() { [0; 8] } else { WANTED });
            self.values = taken.map(|values| (values, placeholder));
            let signature = question(description.sign(Signature::new(Purpose::Message)));
            return Ok(Some((signature, &mut answer[..description.data_type.size()])));
        }
        let values = Flat::Host(HostTensor::allocate(&description, self.comm)?);
        match self.values.insert((values, placeholder)) {
            (Flat::Host(values), _) => Ok(Some((signature_of(values), values.bytes_mut()))),
            #[cfg(feature = "gpu")]
            _ => unreachable!("it has just been put in"),
        }
    }
}

impl<const D: usize, K: Basic> Incoming<'_, D, K> {
    fn into_tensor(self) -> Result<Tensor<D, K>> {
        let (values, (placeholder, origin)) = self.values.expect("all parts have arrived");
        Ok(origin.restore(values.move_to(&placeholder, self.comm)?))
    }
}
