//! Keeps ranks that seed their devices alike from drawing the same dropout masks.

use burn::tensor::{DType, Device, Distribution, Tensor};

use crate::communicator::Communicator;
use crate::device::side_stream;
use crate::rank::Rank;
use crate::signature::digest;

/// Reseeds the device from its own next random numbers and the rank. So a seeded run is
/// reproducible, and an unseeded one stays random.
///
/// Burn has one generator in a process, so only the first rank of each process reseeds it. That of
/// rank 0's process is left alone.
pub fn diverge(comm: &Communicator, device: &Device) {
    let process = |rank| comm.endpoint.topology().location(Rank::new(rank)).process;
    if comm.rank() == 0 || (0..comm.rank()).any(|rank| process(rank) == process(comm.rank())) {
        return;
    }
    // A GPU's generator is on the host. So earlier draws need only be launched, not waited for.
    let draw = || Tensor::<1>::random([4], Distribution::Default, (device, DType::F32));
    // A device that has failed reports that again in the step's collectives.
    if device.flush().is_ok()
        && let Ok(draws) = side_stream().executes(|| draw().try_into_data())
    {
        let bits = draws.iter::<f32>().map(|draw| draw.to_bits().into());
        device.seed(digest(bits.chain([comm.rank() as u64])));
    }
}
