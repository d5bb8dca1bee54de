//! Keeps ranks that seed their devices alike from drawing the same dropout masks.

use burn::tensor::{DType, Device, Distribution, Tensor};

use crate::communicator::Communicator;
use crate::rank::Rank;
use crate::signature::digest;

/// Seeds the device anew, from its own next numbers and this rank's. So a seeded run repeats, and
/// any other does not.
///
/// Burn has one generator in a process, so one rank acts for each. That of rank 0 is left alone.
pub fn diverge(comm: &Communicator, device: &Device) {
    let process = |rank| comm.endpoint.topology().location(Rank::new(rank)).process;
    if comm.rank() == 0 || (0..comm.rank()).any(|rank| process(rank) == process(comm.rank())) {
        return;
    }
    let draws = Tensor::<1>::random([4], Distribution::Default, (device, DType::F32));
    // A device that has failed says so again in the step's collectives.
    if let Ok(draws) = draws.try_into_data() {
        let bits = draws.iter::<f32>().map(|draw| draw.to_bits().into());
        device.seed(digest(bits.chain([comm.rank() as u64])));
    }
}
