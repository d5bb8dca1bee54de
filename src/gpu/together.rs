//! Ranks on one device in one process: rank 0 launches the kernels for all. The data never leaves
//! the device, and streams wait for each other there, so the host waits for none.

use std::sync::{Arc, OnceLock};

use cubecl::server::Handle;

use super::OnDevice;
use super::moves::{Transfers, moves};
use super::streams::follow;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::executor::Call;
use crate::kernels::device::{Region, Terms};
use crate::rank::Rank;

struct Deposit {
    memory: OnDevice,
    transfers: Transfers,
    /// Stands for the work that makes the input.
    before: Handle,
    /// Stands for the work that fills the output.
    after: Arc<OnceLock<Handle>>,
}

pub fn carry(comm: &Communicator, call: &Call, own: &OnDevice) -> Result<()> {
    let (after, transfers) = (Arc::default(), Transfers::of(call, comm.rank(), comm.size()));
    let deposit = Deposit {
        memory: own.clone(),
        transfers,
        before: own.client.empty(4),
        after: Arc::clone(&after),
    };
    comm.hand_over(Rank::new(comm.rank()), deposit);
    comm.synchronize(call.signature)?;
    if comm.rank() == 0 {
        launch(call, own, &Vec::from_iter(Rank::all(comm.size()).map(|rank| comm.take_over(rank))));
    }
    comm.synchronize(call.signature)?;
    // Even a rank that gets nothing must not go on to overwrite its input.
    follow(&own.client, &own.device, after.get().into_iter());
    Ok(())
}

fn launch(call: &Call, own: &OnDevice, all: &[Deposit]) {
    follow(&own.client, &own.device, all[1..].iter().map(|deposit| &deposit.before));
    let regions = |places: Vec<(usize, usize)>, side: fn(&OnDevice) -> &Handle| {
        Vec::from_iter(places.into_iter().map(|(rank, offset)| Region {
            handle: side(&all[rank].memory).clone(),
            start: own.data_type.count(offset),
        }))
    };
    for each in moves(call.pattern, &Vec::from_iter(all.iter().map(|deposit| &deposit.transfers))) {
        let sources = regions(each.sources, |memory| &memory.input);
        let destinations = regions(each.destinations, |memory| &memory.output);
        own.reduction(call).run(
            Terms::Apart(&sources),
            &destinations,
            own.data_type.count(each.bytes),
        );
    }
    let after = own.client.empty(4);
    all[1..].iter().for_each(|deposit| _ = deposit.after.set(after.clone()));
}
