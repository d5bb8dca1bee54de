//! Many tensors in one all-reduce.

use std::borrow::BorrowMut;

use burn::backend::flex::FlexTensor;
use burn::backend::{BackendTensor, DispatchTensor, DispatchTensorKind};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor};

use super::flat::{Flat, Origin, untrack};
use super::host_tensor::HostTensor;
use crate::collective::Collective;
use crate::communicator::{Communicator, View, whole};
use crate::element::{DataType, ReduceOperation};
use crate::error::Result;
use crate::executor::{Buffers, Piece};
use crate::signature::Signature;

pub fn all_reduce<const D: usize, K: Basic>(
    comm: &Communicator,
    tensors: Vec<Tensor<D, K>>,
    op: ReduceOperation,
) -> Result<Vec<Tensor<D, K>>> {
    // Flex tensors are borrowed in place: their structs are large, and moving hundreds of them would
    // take longer than the call.
    let mut tensors: Vec<_> = tensors.into_iter().map(Tensor::into_dispatch).collect();
    if let Some(flex) = tensors.iter_mut().map(flex_within).collect::<Option<Vec<_>>>() {
        let hosts = flex.into_iter().map(|flex| HostTensor::new(flex, comm));
        all_reduce_on_host(comm, &mut hosts.collect::<Result<Vec<_>>>()?, op)?;
        return Ok(tensors.into_iter().map(Tensor::from_dispatch).collect());
    }
    let tensors = Vec::from_iter(tensors.into_iter().map(untrack));

    #[cfg(feature = "gpu")]
    {
        use super::device_tensor::DeviceTensor;
        let device = DeviceTensor::device_of(&tensors[0].0);
        if device.is_some() && tensors.iter().all(|(it, _)| DeviceTensor::device_of(it) == device) {
            let split = |(tensor, context)| (tensor, Origin::Direct(context));
            let (tensors, origins): (Vec<_>, Vec<_>) = tensors.into_iter().map(split).collect();
            let mut all = DeviceTensor::of_many(tensors);
            let (signature, types) =
                signature_and_types(comm, all.iter().map(|it| (it.data_type(), it.shape())), op)?;
            for data_type in types {
                let mut some =
                    Vec::from_iter(all.iter_mut().filter(|it| it.data_type() == data_type));
                DeviceTensor::lend_many(&mut some, |view| {
                    whole::all_reduce_as(comm, signature, view)
                })?;
            }
            return Ok(origins
                .into_iter()
                .zip(all)
                .map(|(origin, it)| origin.restore(Flat::Device(it)))
                .collect());
        }
    }

    let fetch = |(tensor, context)| Origin::fetch::<D, K>(tensor, context, comm);
    let (mut hosts, origins): (Vec<_>, Vec<_>) =
        tensors.into_iter().map(fetch).collect::<Result<_>>()?;
    all_reduce_on_host(comm, &mut hosts, op)?;
    Ok(origins
        .into_iter()
        .zip(hosts)
        .map(|(origin, host)| origin.restore(Flat::Host(host)))
        .collect())
}

fn all_reduce_on_host(
    comm: &Communicator,
    hosts: &mut [HostTensor<impl BorrowMut<FlexTensor>>],
    op: ReduceOperation,
) -> Result<()> {
    let (signature, types) =
        signature_and_types(comm, hosts.iter().map(|it| (it.data_type(), it.shape())), op)?;
    for data_type in types {
        let of_type = hosts.iter_mut().filter(|host| host.data_type() == data_type);
        let mut pieces = Piece::join(of_type.map(HostTensor::bytes_mut));
        let view = View::of_slices(data_type, Buffers::fused(&mut pieces));
        whole::all_reduce_as(comm, signature, view)?;
    }
    Ok(())
}

/// The signature of all the calls, and the type of each.
pub fn signature_and_types<'a, I: Iterator<Item = (DataType, &'a [usize])>>(
    comm: &Communicator,
    tensors: I,
    op: ReduceOperation,
) -> Result<(Signature, smallvec::SmallVec<DataType, 16>)> {
    let mut present = 0_u32;
    let parts = tensors.flat_map(|(data_type, shape)| {
        present |= 1 << data_type as u32;
        shape.iter().copied().chain([data_type as usize])
    });
    let signature = Signature::of(Collective::AllReduce).with_op(op).with_parts(parts);
    // With no tensors there is still a call, since other ranks may have passed some.
    let types =
        DataType::ALL.iter().copied().filter(move |&it| present.max(1) >> it as u32 & 1 == 1);
    types.clone().try_for_each(|it| whole::check_reducible(&comm.endpoint, it))?;
    Ok((signature, types.collect()))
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
