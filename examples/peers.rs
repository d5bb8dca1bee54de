//! The peer interface, in the shape of burn-collective: four threads average a tensor by id.
//!
//! Under a launcher, each process brings four peers to the same group.

use burn::backend::{Flex, ops::FloatTensorOps};
use burn_ccl::{CollectiveConfig, CollectiveError, PeerId, ReduceOperation};

const PEERS: usize = 4;

fn peer(index: usize) -> Result<(), CollectiveError> {
    let (id, device) = (PeerId::from(index), Default::default());
    burn_ccl::register::<Flex>(id, device, CollectiveConfig::default().with_num_devices(PEERS))?;

    let own = Flex::float_from_data([index as f32; 3].into(), &device);
    let mean = burn_ccl::all_reduce::<Flex>(id, own, ReduceOperation::Mean)?;
    println!("{id} has {}", mean.into_data());

    burn_ccl::finish_collective::<Flex>(id)
}

fn main() -> Result<(), CollectiveError> {
    let threads = Vec::from_iter((0..PEERS).map(|index| std::thread::spawn(move || peer(index))));
    threads.into_iter().try_for_each(|thread| thread.join().expect("a peer panicked"))
}
