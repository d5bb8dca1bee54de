//! Many tensors in one all-reduce.

use std::borrow::BorrowMut;

use burn::backend::flex::FlexTensor;
use burn::backend::{BackendTensor, DispatchTensor, DispatchTensorKind};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor};

use super::flat::{Flat, Home, untrack};
use super::host::{CARRIER, Host};
use crate::communicator::{Communicator, View};
use crate::element::{DataType, ReduceOperation};
use crate::error::Result;
use crate::executor::{Buffers, Piece};
use crate::signature::{Collective, Signature};

impl Communicator {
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
            let hosts = flex.into_iter().map(|flex| Host::new(flex, self));
            self.all_reduce_hosts(&mut hosts.collect::<Result<Vec<_>>>()?, op)?;
            return Ok(tensors.into_iter().map(Tensor::from_dispatch).collect());
        }
        let tensors = Vec::from_iter(tensors.into_iter().map(untrack));

        #[cfg(feature = "gpu")]
        {
            use super::resident::Resident;
            let device = Resident::device_of(&tensors[0].0);
            if device.is_some() && tensors.iter().all(|(it, _)| Resident::device_of(it) == device) {
                let split = |(tensor, context)| (Resident::of(tensor), Home::Near(context));
                let (mut all, homes): (Vec<_>, Vec<_>) = tensors.into_iter().map(split).collect();
                let (layout, types) =
                    self.layout(all.iter().map(|it| (it.data_type(), it.shape())), op)?;
                for data_type in types {
                    let mut some =
                        Vec::from_iter(all.iter_mut().filter(|it| it.data_type() == data_type));
                    Resident::lend_many(&mut some, |view| self.all_reduce_fused(layout, view))?;
                }
                return Ok(homes
                    .into_iter()
                    .zip(all)
                    .map(|(home, it)| home.receive(Flat::Device(it)))
                    .collect());
            }
        }

        let fetch = |(tensor, context)| Home::fetch::<D, K>(tensor, context, self);
        let (mut hosts, homes): (Vec<_>, Vec<_>) =
            tensors.into_iter().map(fetch).collect::<Result<_>>()?;
        self.all_reduce_hosts(&mut hosts, op)?;
        Ok(homes
            .into_iter()
            .zip(hosts)
            .map(|(home, host)| home.receive(Flat::Host(host)))
            .collect())
    }

    fn all_reduce_hosts(
        &self,
        hosts: &mut [Host<impl BorrowMut<FlexTensor>>],
        op: ReduceOperation,
    ) -> Result<()> {
        let (layout, types) =
            self.layout(hosts.iter().map(|it| (it.data_type(), it.shape())), op)?;
        for data_type in types {
            let of_type = hosts.iter_mut().filter(|host| host.data_type() == data_type);
            let mut pieces = Piece::join(of_type.map(Host::bytes_mut));
            let view = View {
                data_type,
                shape: None,
                buffers: Buffers::fused(&mut pieces),
                carrier: CARRIER,
            };
            self.all_reduce_fused(layout, view)?;
        }
        Ok(())
    }

    /// The signature of all the calls, and the type of each.
    fn layout<'a, I: Iterator<Item = (DataType, &'a [usize])>>(
        &self,
        tensors: I,
        op: ReduceOperation,
    ) -> Result<(Signature, smallvec::SmallVec<[DataType; 16]>)> {
        let mut present = 0_u32;
        let parts = tensors.flat_map(|(data_type, shape)| {
            present |= 1 << data_type as u32;
            shape.iter().copied().chain([data_type as usize])
        });
        let signature = Signature::new(Collective::AllReduce).with_op(op).with_parts(parts);
        // With no tensors there is still a call, since other ranks may have passed some.
        let types =
            DataType::ALL.iter().copied().filter(move |&it| present.max(1) >> it as u32 & 1 == 1);
        types.clone().try_for_each(|it| self.reduction(Collective::AllReduce, it, op).map(drop))?;
        Ok((signature, types.collect()))
    }
}

/// The Flex tensor within `tensor`, if there is one that can be worked on where it lies.
fn flex_within(tensor: &mut DispatchTensor) -> Option<&mut FlexTensor> {
    match &mut tensor.kind {
        DispatchTensorKind::Flex(BackendTensor::Float(flex) | BackendTensor::Int(flex))
            if flex.dtype() != DType::Flex32 =>
        {
            Some(flex)
        }
        _ => None,
    }
}
