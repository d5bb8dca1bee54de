//! Orders CubeCL's streams, of which each thread has one.

use cubecl::Device;
use cubecl::client::Client;
use cubecl::future::reader::read_sync;
use cubecl::server::Handle;
use cubecl_environment::bytes::Bytes;
use cubecl_environment::stream::StreamId;

use super::cuda;
use crate::kernels::device;

/// Makes this thread's stream wait for all that other streams did before they allocated `marks`.
pub fn follow<'a>(client: &Client, device: &Device, marks: impl Iterator<Item = &'a Handle>) {
    match device {
        // Here a write of nothing orders the streams as a launch does, in a third of the time.
        Device::Cuda(_) => {
            marks.for_each(|mark| client.write(mark, Bytes::from_bytes_vec(Vec::new())))
        }
        _ => device::follow(client, marks),
    }
}

/// Makes this thread's stream wait for all that has been queued on `streams` so far.
pub(crate) fn follow_streams(client: &Client, device: &Device, streams: &[StreamId]) {
    let others = streams.iter().filter(|&&stream| stream != StreamId::current());
    let marks: Vec<_> = others.map(|stream| stream.executes(|| client.empty(4))).collect();
    if !marks.is_empty() {
        follow(client, device, marks.iter());
    }
}

/// Makes the host wait for all that has been queued on this thread's stream.
pub(crate) fn wait_for_stream(client: &Client, device: &Device) -> Result<(), String> {
    match cuda::wait_for_stream(client, device) {
        Some(outcome) => outcome.map_err(|error| error.to_string()),
        None => read_sync(client.sync()).map_err(|error| error.to_string()),
    }
}
