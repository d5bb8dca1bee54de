//! Sends and receives of slices and untyped memory.

use super::buffer::{Untyped, with_bytes};
use crate::element::{DataType, Element};
use crate::error::Result;
use crate::group::messages::exchange;
use crate::group::{Endpoint, OwnedPart};
use crate::signature::{Purpose, Signature};

fn signature(data_type: DataType, bytes: &[u8]) -> Signature {
    Signature::new(Purpose::Message).on(data_type, &[data_type.count(bytes.len())])
}

/// The message that carries `bytes`.
pub fn message_of(data_type: DataType, bytes: &[u8]) -> Result<Vec<OwnedPart>> {
    Ok(vec![(signature(data_type, bytes), bytes.to_vec())])
}

/// A side without its peer is ignored.
pub fn slices<S: Element, R: Element>(
    endpoint: &Endpoint,
    sent: &[S],
    to: Option<usize>,
    received: &mut [R],
    from: Option<usize>,
) -> Result<()> {
    let sent: &[u8] = bytemuck::cast_slice(sent);
    with_bytes(received, |received| {
        let sent = [(signature(DataType::of::<S>(), sent), sent)];
        let mut received = Some((signature(DataType::of::<R>(), received), received));
        endpoint.in_message(|| exchange(endpoint, (&sent, to), (&mut received, from)))
    })
}

pub fn untyped(
    endpoint: &Endpoint,
    memory: Untyped,
    to: Option<usize>,
    from: Option<usize>,
) -> Result<()> {
    endpoint.in_message(|| memory.check_lengths(endpoint))?;
    let Untyped { data_type, input, output } = memory;
    let (sent, received): (&[u8], &mut [u8]) = match (input, to, from) {
        (Some(input), _, _) => (input, output),
        (None, _, None) => (output, &mut []),
        (None, None, Some(_)) => (&[], output),
        (None, Some(_), Some(_)) => {
            let reason = "it sends and receives in place; pass an input and an output";
            return Err(endpoint.in_message(|| endpoint.invalid(reason)));
        }
    };
    let sent = [(signature(data_type, sent), sent)];
    let mut received = Some((signature(data_type, received), received));
    endpoint.in_message(|| exchange(endpoint, (&sent, to), (&mut received, from)))
}
