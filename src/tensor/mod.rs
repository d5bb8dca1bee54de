//! Burn tensors as buffers. Flex tensors are used where they lie; any other backend's go through
//! their data.

mod blocks;
mod description;
mod host;
mod messages;
mod primitive;
mod shared;

use std::borrow::BorrowMut;

use burn::backend::flex::FlexTensor;
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use self::description::Description;
use self::host::{Home, Host, flex_within};
pub(crate) use self::primitive::{broadcast_primitive, lend_primitive};
use crate::communicator::{Buffer, Communicator, View};
use crate::element::{DataType, ReduceOperation};
use crate::error::Result;
use crate::executor::Piece;
use crate::signature::{Collective, Signature};

impl<const D: usize, K: Basic> Buffer for Tensor<D, K> {
    type Output = Self;
    type RootOutput = Option<Self>;

    fn lend(self, comm: &Communicator, call: impl FnOnce(View) -> Result<()>) -> Result<Self> {
        let (mut host, home) = Host::of(self, comm)?;
        host.lend(call)?;
        Ok(home.receive(host))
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
        let (host, description) = self.describe_from(signature, root, tensor)?;
        let home = Home::on::<D, K>(device, &description, self)?;
        Ok(home.receive(self.broadcast_host(root, host, &description)?))
    }

    /// All-reduces many tensors in one call, for about the cost of one of their total size. They
    /// may differ in shape and type; each type takes a call of its own.
    pub fn all_reduce_many<const D: usize, K: Basic>(
        &self,
        tensors: Vec<Tensor<D, K>>,
        op: ReduceOperation,
    ) -> Result<Vec<Tensor<D, K>>> {
        // Tensors are large enough that moving hundreds of them about would take most of the time.
        let mut tensors: Vec<_> = tensors.into_iter().map(Tensor::into_dispatch).collect();
        if let Some(flex) = tensors.iter_mut().map(flex_within).collect::<Option<Vec<_>>>() {
            let mut hosts =
                flex.into_iter().map(|flex| Host::new(flex, self)).collect::<Result<Vec<_>>>()?;
            self.all_reduce_hosts(&mut hosts, op)?;
            return Ok(tensors.into_iter().map(Tensor::from_dispatch).collect());
        }
        let fetch = |tensor| Host::of(Tensor::<D, K>::from_dispatch(tensor), self);
        let (mut hosts, homes): (Vec<_>, Vec<_>) =
            tensors.into_iter().map(fetch).collect::<Result<_>>()?;
        self.all_reduce_hosts(&mut hosts, op)?;
        Ok(homes.into_iter().zip(hosts).map(|(home, host)| home.receive(host)).collect())
    }

    fn all_reduce_hosts(
        &self,
        hosts: &mut [Host<impl BorrowMut<FlexTensor>>],
        op: ReduceOperation,
    ) -> Result<()> {
        let parts = hosts
            .iter()
            .flat_map(|host| host.shape().iter().copied().chain([host.data_type() as usize]));
        let layout = Signature::new(Collective::AllReduce).with_op(op).with_parts(parts);
        // With no tensors there is still a call, since other ranks may have passed some.
        let present =
            hosts.iter().map(|host| 1 << host.data_type() as u32).reduce(|a, b| a | b).unwrap_or(1);
        for &data_type in
            DataType::ALL.iter().filter(|&&data_type| present >> data_type as u32 & 1 == 1)
        {
            self.reduction(Collective::AllReduce, data_type, op)?;
            let of_type = hosts.iter_mut().filter(|host| host.data_type() == data_type);
            self.all_reduce_pieces(
                layout,
                data_type,
                &mut Piece::join(of_type.map(Host::bytes_mut)),
            )?;
        }
        Ok(())
    }

    /// Tells every rank what the root's tensor is like. Only the root's is kept.
    fn describe_from<const D: usize, K: Basic>(
        &self,
        signature: Signature,
        root: usize,
        tensor: Option<Tensor<D, K>>,
    ) -> Result<(Option<Host>, Description)> {
        let host = tensor
            .filter(|_| self.rank() == root)
            .map(|tensor| Host::of(tensor, self))
            .transpose()?;
        let host = host.map(|(host, _)| host);
        let description =
            self.announce(signature, host.as_ref().map(Host::description).as_ref(), root)?;
        Ok((host, description))
    }

    fn broadcast_host(
        &self,
        root: usize,
        host: Option<Host>,
        description: &Description,
    ) -> Result<Host> {
        let mut host = host.map_or_else(|| Host::zeros(description, self), Ok)?;
        host.lend(|view| self.broadcast_view(Signature::new(Collective::Broadcast), view, root))?;
        Ok(host)
    }
}
