//! Sends and receives of tensors: a description, then the values, through host memory.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::description::Description;
use super::flat::{Flat, Origin};
use super::host_tensor::HostTensor;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::group::{Exchange, values};
use crate::signature::{Purpose, Signature};

/// Returns a tensor if there is a `source`.
pub fn send_receive<const D: usize, K: Basic>(
    comm: &Communicator,
    sent: Option<(Tensor<D, K>, usize)>,
    source: Option<(usize, &Device)>,
) -> Result<Option<Tensor<D, K>>> {
    let (tensor, to) = sent.unzip();
    let sent = tensor.map(|tensor| Flat::of(tensor, comm)?.0.into_host(comm)).transpose()?;
    let signature = Signature::new(Purpose::Message);
    let mut exchange = Exchange::open(&comm.endpoint, to, source.map(|(from, _)| from))?;

    let described: Option<Description> = values::send_receive(
        &mut exchange,
        signature,
        sent.as_ref().map(HostTensor::description).as_ref(),
    )?;
    let mut received = match described.zip(source) {
        Some((description, (_, device))) => Some((
            Flat::placeholder::<D, K>(device, &description, comm)?,
            HostTensor::allocate(&description, comm)?,
        )),
        None => None,
    };
    let sign = |host: &HostTensor| signature.on(host.data_type(), host.shape());
    exchange.run(
        sent.as_ref().map(|host| (sign(host), host.bytes())),
        received.as_mut().map(|(_, host)| (sign(host), host.bytes_mut())),
    )?;
    let deliver = |((placeholder, origin), host): ((Flat, Origin), HostTensor)| {
        Ok(origin.restore(Flat::Host(host).move_to(&placeholder, comm)?))
    };
    received.map(deliver).transpose()
}
