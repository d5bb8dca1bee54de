//! Sends and receives of tensors: a description, then the values, through host memory.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::description::Description;
use super::flat::Flat;
use super::host::Host;
use crate::communicator::{Communicator, Handle};
use crate::error::Result;
use crate::signature::{Collective, Signature};

impl Communicator {
    /// Sends `tensor` to rank `to`. A large one may wait until that rank receives it, so two ranks
    /// that swap tensors use [`send_receive`](Self::send_receive).
    pub fn send<const D: usize, K: Basic>(&self, tensor: Tensor<D, K>, to: usize) -> Result<()> {
        self.swap::<D, K>(Some((tensor, to)), None).map(drop)
    }

    /// Receives the next tensor of rank `from` on `device`, whatever its shape and type.
    pub fn receive<const D: usize, K: Basic>(
        &self,
        from: usize,
        device: &Device,
    ) -> Result<Tensor<D, K>> {
        Ok(self.swap(None, Some((from, device)))?.expect("there is a source"))
    }

    /// Sends and receives at the same time, so that no order of ranks can deadlock. The tensor
    /// arrives on the device of the one that is sent.
    pub fn send_receive<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        to: usize,
        from: usize,
    ) -> Result<Tensor<D, K>> {
        let device = tensor.device();
        Ok(self.swap(Some((tensor, to)), Some((from, &device)))?.expect("there is a source"))
    }

    /// Starts [`send`](Self::send) in the background.
    pub fn start_send<const D: usize, K: Basic + 'static>(
        &self,
        tensor: Tensor<D, K>,
        to: usize,
    ) -> Handle<()> {
        self.start_to(to, move |comm| comm.send(tensor, to))
    }

    /// Starts [`receive`](Self::receive) in the background.
    pub fn start_receive<const D: usize, K: Basic + 'static>(
        &self,
        from: usize,
        device: &Device,
    ) -> Handle<Tensor<D, K>> {
        let device = device.clone();
        self.start_from(from, move |comm| comm.receive(from, &device))
    }

    fn swap<const D: usize, K: Basic>(
        &self,
        sent: Option<(Tensor<D, K>, usize)>,
        source: Option<(usize, &Device)>,
    ) -> Result<Option<Tensor<D, K>>> {
        let (tensor, to) = sent.unzip();
        let sent = tensor.map(|tensor| Flat::of(tensor, self)?.0.into_host(self)).transpose()?;
        let signature = Signature::new(Collective::Message);
        let mut exchange = self.exchange(to, source.map(|(from, _)| from))?;

        let described: Option<Description> =
            exchange.swap_values(signature, sent.as_ref().map(Host::description).as_ref())?;
        let mut received = match described.zip(source) {
            Some((description, (_, device))) => Some((
                Flat::token::<D, K>(device, &description, self)?,
                Host::blank(&description, self)?,
            )),
            None => None,
        };
        let sign = |host: &Host| signature.on(host.data_type(), host.shape());
        exchange.run(
            sent.as_ref().map(|host| (sign(host), host.bytes())),
            received.as_mut().map(|(_, host)| (sign(host), host.bytes_mut())),
        )?;
        let deliver = |((token, home), host): ((Flat, super::Home), Host)| {
            Ok(home.receive(Flat::Host(host).beside(&token, self)?))
        };
        received.map(deliver).transpose()
    }
}
