//! A backend's float primitive as a buffer, for the peer interface.

use std::any::Any;

use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, TensorMetadata, read_sync};
use burn::tensor::DType;

use super::flat::Flat;
use super::host::Host;
use crate::communicator::{Communicator, View};
use crate::error::{Result, list};
use crate::signature::{Collective, Signature};

/// Gives `value` back as a `To`, if that is what it is.
pub(super) fn cast<From: Any, To: Any>(value: From) -> Result<To, From> {
    let mut slot = Some(value);
    let cast = (&mut slot as &mut dyn Any).downcast_mut::<Option<To>>().and_then(Option::take);
    cast.ok_or_else(|| slot.expect("it was not taken"))
}

fn read<B: Backend>(tensor: FloatTensor<B>, comm: &Communicator) -> Result<Flat> {
    #[cfg(feature = "gpu")]
    let tensor = match super::resident::Resident::of_primitive(tensor) {
        Ok(resident) => return Ok(Flat::Device(resident)),
        Err(tensor) => tensor,
    };
    Ok(Flat::Host(match cast::<_, FlexTensor>(tensor) {
        Ok(flex) if flex.dtype() == DType::Flex32 => {
            Host::from_data(Ok::<_, String>(flex.into_data()), comm)?
        }
        Ok(flex) => Host::new(flex, comm)?,
        Err(tensor) => Host::from_data(read_sync(B::float_into_data(tensor)), comm)?,
    }))
}

fn write<B: Backend>(flat: Flat, device: &B::Device, dtype: DType) -> FloatTensor<B> {
    match flat {
        Flat::Host(host) => write_host::<B>(host, device, dtype),
        #[cfg(feature = "gpu")]
        Flat::Device(resident) => resident.into_primitive(),
    }
}

fn write_host<B: Backend>(host: Host, device: &B::Device, dtype: DType) -> FloatTensor<B> {
    let through_data =
        |flex: FlexTensor| B::float_from_data(flex.into_data().convert_dtype(dtype), device);
    match host.into_flex() {
        flex if flex.dtype() == dtype => cast(flex).unwrap_or_else(through_data),
        flex => through_data(flex),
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
    let values = tensor.map(|tensor| read::<B>(tensor, comm)).transpose()?;
    let offers =
        comm.share(Signature::new(Collective::Broadcast), &values.as_ref().map(Flat::description))?;
    let senders =
        offers.iter().enumerate().filter_map(|(rank, offer)| Some((rank, offer.as_ref()?)));
    let (roots, descriptions): (Vec<_>, Vec<_>) = senders.unzip();
    match (&roots[..], &descriptions[..]) {
        (&[root], &[description]) if description.data_type.is_float() => {
            let dtype = DType::from(description.data_type);
            let token = read::<B>(B::float_empty([1].into(), device, dtype.into()), comm)?;
            Ok(write::<B>(comm.broadcast_flat(root, values, description, &token)?, device, dtype))
        }
        (&[root], _) => Err(comm.invalid(format!("rank {root} broadcasts no floats"))),
        ([], _) => Err(comm.invalid("a broadcast needs one sender, but no peer passed a tensor")),
        _ => Err(comm.invalid(format!(
            "a broadcast needs one sender, but it has several: {}",
            list(&roots)
        ))),
    }
}
