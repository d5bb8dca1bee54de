//! Sends and receives of slices and untyped memory.

use super::buffer::{Untyped, with_bytes};
use crate::element::{DataType, Element};
use crate::error::Result;
use crate::group::{Endpoint, Exchange};
use crate::signature::{Purpose, Signature};

fn signature(data_type: DataType, bytes: &[u8]) -> Signature {
    Signature::new(Purpose::Message).on(data_type, &[data_type.count(bytes.len())])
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
        Exchange::open(endpoint, to, from)?.run(
            Some((signature(DataType::of::<S>(), sent), sent)),
            Some((signature(DataType::of::<R>(), received), received)),
        )
    })
}

pub fn untyped(
    endpoint: &Endpoint,
    memory: Untyped,
    to: Option<usize>,
    from: Option<usize>,
) -> Result<()> {
    memory.check_lengths(endpoint)?;
    let Untyped { data_type, input, output } = memory;
    let (sent, received): (&[u8], &mut [u8]) = match (input, to, from) {
        (Some(input), _, _) => (input, output),
        (None, _, None) => (output, &mut []),
        (None, None, Some(_)) => (&[], output),
        (None, Some(_), Some(_)) => {
            return Err(
                endpoint.invalid("it sends and receives in place; pass an input and an output")
            );
        }
    };
    Exchange::open(endpoint, to, from)?.run(
        Some((signature(data_type, sent), sent)),
        Some((signature(data_type, received), received)),
    )
}
