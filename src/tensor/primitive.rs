//! A backend's float primitive as a buffer, for the peer interface.

use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, TensorMetadata, read_sync};
use burn::tensor::DType;

use super::broadcast::broadcast_flat;
use super::downcast::downcast;
use super::flat::Flat;
use super::host_tensor::HostTensor;
use crate::collective::Collective;
use crate::communicator::{Communicator, View};
use crate::error::{Result, list};
use crate::group::values;
use crate::signature::Signature;

fn read<B: Backend>(tensor: FloatTensor<B>, comm: &Communicator) -> Result<Flat> {
    #[cfg(feature = "gpu")]
    let tensor = match super::device_tensor::DeviceTensor::of_primitive(tensor) {
        Ok(tensor) => return Ok(Flat::Device(tensor)),
        Err(tensor) => tensor,
    };
    Ok(Flat::Host(match downcast::<_, FlexTensor>(tensor) {
        Ok(flex) if flex.dtype() == DType::Flex32 => {
            HostTensor::from_data(Ok::<_, String>(flex.into_data()), comm)?
        }
        Ok(flex) => HostTensor::new(flex, comm)?,
        Err(tensor) => HostTensor::from_data(read_sync(B::float_into_data(tensor)), comm)?,
    }))
}

fn write<B: Backend>(flat: Flat, device: &B::Device, dtype: DType) -> FloatTensor<B> {
    match flat {
        Flat::Host(host) => write_host::<B>(host, device, dtype),
        #[cfg(feature = "gpu")]
        Flat::Device(tensor) => tensor.into_primitive(),
    }
}

fn write_host<B: Backend>(host: HostTensor, device: &B::Device, dtype: DType) -> FloatTensor<B> {
    let through_tensor_data =
        |flex: FlexTensor| B::float_from_data(flex.into_data().convert_dtype(dtype), device);
    match host.into_flex() {
        flex if flex.dtype() == dtype => downcast(flex).unwrap_or_else(through_tensor_data),
        flex => through_tensor_data(flex),
    }
}

pub(crate) fn lend_primitive<B: Backend>(
    tensor: FloatTensor<B>,
    comm: &Communicator,
    call: impl FnOnce(View) -> Result<()>,
) -> Result<FloatTensor<B>> {
    let (device, dtype) = (tensor.device(), tensor.dtype());
    let mut flat = read::<B>(tensor, comm)?;
    flat.lend(call)?;
    Ok(write::<B>(flat, &device, dtype))
}

/// The root is the one rank that has a tensor.
pub(crate) fn broadcast_primitive<B: Backend>(
    tensor: Option<FloatTensor<B>>,
    device: &B::Device,
    comm: &Communicator,
) -> Result<FloatTensor<B>> {
    let own = tensor.map(|tensor| read::<B>(tensor, comm)).transpose()?;
    let signature = Signature::of(Collective::Broadcast(0)).without_root();
    let offers =
        values::all_gather(&comm.endpoint, signature, &own.as_ref().map(Flat::description))?;
    let senders =
        offers.iter().enumerate().filter_map(|(rank, offer)| Some((rank, offer.as_ref()?)));
    let (roots, descriptions): (Vec<_>, Vec<_>) = senders.unzip();
    match (&roots[..], &descriptions[..]) {
        (&[root], &[description]) if description.data_type.is_float() => {
            let dtype = DType::from(description.data_type);
            let placeholder = read::<B>(B::float_empty([1].into(), device, dtype.into()), comm)?;
            Ok(write::<B>(
                broadcast_flat(comm, root, own, description, &placeholder)?,
                device,
                dtype,
            ))
        }
        (&[root], _) => Err(comm.endpoint.invalid(format!("rank {root} broadcasts no floats"))),
        ([], _) => {
            Err(comm.endpoint.invalid("a broadcast needs one sender, but no peer passed a tensor"))
        }
        _ => Err(comm.endpoint.invalid(format!(
            "a broadcast needs one sender, but it has several: {}",
            list(&roots)
        ))),
    }
}
