//! Messages that stay on the device. The sender offers its buffer, and waits until the receiver has
//! copied from it or has refused.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use cubecl::server::Handle;
use cubecl_environment::stream::StreamId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::buffers::DeviceBuffers;
use super::cuda::{self, Fetcher};
use super::streams::follow;
use crate::element::ReduceOperation;
use crate::group::Endpoint;
use crate::kernels::device::{ReduceKernel, Region, Sources};
use crate::link::{DEPTH, largest_message};
use crate::local::SMALLEST_UNCOPIED;
use crate::rank::Rank;

/// What threads have offered to others of their process, by their numbers.
static OFFERED: Mutex<BTreeMap<u64, Arc<ThreadOffer>>> = Mutex::new(BTreeMap::new());

#[derive(Serialize, Deserialize)]
enum Offer {
    Thread(u64),
    Process(cuda::ProcessOffer),
}

struct ThreadOffer {
    buffers: DeviceBuffers,
    stream: StreamId,
    /// Marks the point of the sender's stream by which the buffer is made.
    before: Handle,
    /// Marks the point of the receiver's stream by which it has been read.
    after: OnceLock<Handle>,
}

/// A send's buffer, from the offer until the answer.
pub(crate) struct OfferedSend {
    /// For the receiver.
    pub offer: Vec<u8>,
    kept: Kept,
}

enum Kept {
    Thread(u64, Arc<ThreadOffer>),
    Process(Handle, cuda::Pinned),
}

impl OfferedSend {
    /// Offers the input of `buffers`, if rank `to` may be able to reach it. A send that the link would
    /// hold is not offered, since it must not wait for its receive.
    pub fn new(endpoint: &Endpoint, to: Rank, buffers: DeviceBuffers) -> Option<Self> {
        let [own, other] = [endpoint.rank(), to].map(|rank| endpoint.topology().location(rank));
        let bytes = buffers.input_bytes;
        let (offer, kept) = if own.process == other.process && bytes >= SMALLEST_UNCOPIED {
            static NEXT: AtomicU64 = AtomicU64::new(0);
            let (number, before) = (NEXT.fetch_add(1, Ordering::Relaxed), buffers.client.empty(4));
            let (stream, after) = (StreamId::current(), OnceLock::new());
            let offer = Arc::new(ThreadOffer { buffers, stream, before, after });
            OFFERED.lock().insert(number, offer.clone());
            (Offer::Thread(number), Kept::Thread(number, offer))
        } else if own.host == other.host && bytes > DEPTH * largest_message(endpoint.size()) {
            let (offer, pinned) = cuda::ProcessOffer::new(&buffers)?;
            (Offer::Process(offer), Kept::Process(buffers.input, pinned))
        } else {
            return None;
        };
        Some(Self { offer: postcard::to_stdvec(&offer).expect("it has only numbers"), kept })
    }

    /// To be called on the stream that made the offer.
    pub fn end(self, is_answered: bool) {
        match self.kept {
            Kept::Thread(number, offer) => {
                OFFERED.lock().remove(&number);
                // The sender must not go on to overwrite what is yet to be read.
                follow(&offer.buffers.client, &offer.buffers.device, offer.after.get().into_iter());
            }
            // A receiver that is only stalled may yet read this, so it must never change.
            Kept::Process(handle, pinned) if !is_answered => std::mem::forget((handle, pinned)),
            Kept::Process(..) => {}
        }
    }
}

/// What a rank keeps from one receive to the next.
#[derive(Default)]
pub(crate) struct OfferTaker(Fetcher);

impl OfferTaker {
    /// Copies what rank `from` has offered to the output of `buffers`. Returns whether it could.
    pub fn take(
        &self,
        endpoint: &Endpoint,
        from: Rank,
        offer: &[u8],
        buffers: &DeviceBuffers,
    ) -> bool {
        let process = |rank| endpoint.topology().location(rank).process;
        let outcome = match postcard::from_bytes(offer) {
            Ok(Offer::Thread(number)) if process(from) == process(endpoint.rank()) => {
                take_from_thread(number, buffers)
            }
            Ok(Offer::Process(offer)) => self.0.fetch(&offer, buffers).map_err(|it| it.to_string()),
            _ => Err("the offer is not understood".into()),
        };
        outcome
            .inspect_err(|cause| tracing::debug!("{from} sends through the host: {cause}"))
            .is_ok()
    }
}

fn take_from_thread(number: u64, buffers: &DeviceBuffers) -> Result<(), String> {
    // The lock keeps a sender that has failed from going on before it knows of the copy.
    let offered = OFFERED.lock();
    let offer = offered.get(&number).ok_or("the sender has given up")?.clone();
    let DeviceBuffers { client, device, data_type, output, output_bytes, .. } = buffers;
    if offer.buffers.device != *device {
        // The clone of the offer keeps its buffer from being written to meanwhile.
        drop(offered);
        return cuda::copy_between_devices(&offer.buffers, offer.stream, buffers)
            .map_err(|error| error.to_string());
    }
    follow(client, device, [&offer.before].into_iter());
    let copy = ReduceKernel { client, data_type: *data_type, op: ReduceOperation::Sum };
    let (from, to) = ([Region::of(&offer.buffers.input)], [Region::of(output)]);
    copy.run(Sources::Apart(&from), &to, data_type.count(*output_bytes));
    _ = offer.after.set(client.empty(4));
    Ok(())
}
