//! The peer interface: collectives by peer id, over a table of communicators for each backend.

mod peer_id;
mod table;

use burn::backend::Backend;
use burn::backend::tensor::FloatTensor;

pub use self::peer_id::PeerId;
use crate::communicator::whole;
use crate::config::CollectiveConfig;
use crate::element::ReduceOperation;
use crate::error::Result;
use crate::tensor::{broadcast_primitive, lend_primitive};

/// Joins a group as peer `id`, and waits until every peer of every node has. Each peer of a
/// process calls this from its own thread, with the same `config`.
///
/// ```
/// use burn::backend::{Flex, ops::FloatTensorOps};
/// use burn_ccl::{CollectiveConfig, PeerId, ReduceOperation};
///
/// let config = CollectiveConfig::default().with_num_devices(2);
/// let peers = [3, 7].map(PeerId::from).map(|id| {
///     let config = config.clone();
///     std::thread::spawn(move || {
///         burn_ccl::register::<Flex>(id, Default::default(), config)?;
///         let tensor = Flex::float_from_data([1.0_f32, 2.0].into(), &Default::default());
///         let sum = burn_ccl::all_reduce::<Flex>(id, tensor, ReduceOperation::Sum)?;
///         assert_eq!(sum.as_slice(), Some(&[2.0_f32, 4.0][..]));
///         burn_ccl::finish_collective::<Flex>(id)
///     })
/// });
/// peers.into_iter().try_for_each(|peer| peer.join().unwrap())?;
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
pub fn register<B: Backend>(id: PeerId, device: B::Device, config: CollectiveConfig) -> Result<()> {
    table::of::<B>().register(id, Box::new(device), config)
}

/// Combines all peers' tensors position by position, and gives every peer the result.
pub fn all_reduce<B: Backend>(
    id: PeerId,
    tensor: FloatTensor<B>,
    op: ReduceOperation,
) -> Result<FloatTensor<B>> {
    let comm = &table::of::<B>().peer(id)?.comm;
    lend_primitive::<B>(tensor, comm, |view| whole::all_reduce(comm, view, op))
}

/// Like [`all_reduce`], but only `root` gets the result.
pub fn reduce<B: Backend>(
    id: PeerId,
    tensor: FloatTensor<B>,
    op: ReduceOperation,
    root: PeerId,
) -> Result<Option<FloatTensor<B>>> {
    let comm = &table::of::<B>().peer(id)?.comm;
    let mut ranks = (0..comm.size()).filter(|&rank| comm.endpoint.group().ids[rank] == root.0);
    let rank = match (ranks.next(), ranks.next()) {
        (Some(rank), None) => rank,
        (None, _) => {
            return Err(comm
                .endpoint
                .invalid(format!("its root is {root}, which is not in the group")));
        }
        _ => {
            return Err(comm
                .endpoint
                .invalid(format!("its root is {root}, an id that several nodes use")));
        }
    };
    let result = lend_primitive::<B>(tensor, comm, |view| whole::reduce(comm, view, op, rank))?;
    Ok((comm.rank() == rank).then_some(result))
}

/// Gives every peer the tensor of the one peer that passes `Some`, on the device that it
/// registered with.
pub fn broadcast<B: Backend>(id: PeerId, tensor: Option<FloatTensor<B>>) -> Result<FloatTensor<B>> {
    let peer = table::of::<B>().peer(id)?;
    let device = peer.device.downcast_ref().expect("each backend has its own table");
    broadcast_primitive::<B>(tensor, device, &peer.comm)
}

/// Leaves the group. The id can then register again.
pub fn finish_collective<B: Backend>(id: PeerId) -> Result<()> {
    table::of::<B>().finish(id)
}

/// Makes every peer of backend `B` in this process leave, and fails any registration under way.
pub fn reset_collective<B: Backend>() {
    table::of::<B>().reset();
}
