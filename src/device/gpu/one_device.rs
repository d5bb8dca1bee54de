//! Ranks on one device in one process: rank 0 launches the kernels for all. The data never leaves
//! the device, and streams wait for each other there, so the host waits for none.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock, Weak};

use cubecl::server::Handle;
use parking_lot::Mutex;

use super::buffers::{DeviceBuffers, DeviceCall};
use super::streams::follow;
use crate::collective::Collective;
use crate::device::schedule::{ChunkRanges, Moves, Reducers};
use crate::error::Result;
use crate::group::{Endpoint, control};
use crate::kernels::device::{Region, Sources};
use crate::rank::Rank;

/// What a rank leaves for rank 0.
struct Contribution {
    buffers: DeviceBuffers,
    ranges: ChunkRanges,
    /// Marks the point of the rank's stream by which the input is made.
    before: Handle,
    /// Marks the point of rank 0's stream by which the output is filled.
    after: Arc<OnceLock<Handle>>,
}

/// What the ranks of one group share.
#[derive(Default)]
struct Shared {
    contributions: Mutex<BTreeMap<Rank, Contribution>>,
    moves: Mutex<HashMap<Collective, Arc<Moves>>>,
}

impl Shared {
    fn of(endpoint: &Endpoint) -> Arc<Self> {
        static BY_GROUP: Mutex<BTreeMap<u64, Weak<Shared>>> = Mutex::new(BTreeMap::new());
        let (mut groups, id) = (BY_GROUP.lock(), endpoint.group().id());
        groups.retain(|_, shared| shared.strong_count() > 0);
        groups.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shared = Arc::default();
            groups.insert(id, Arc::downgrade(&shared));
            shared
        })
    }

    fn moves(&self, collective: Collective, size: usize) -> Arc<Moves> {
        let derive = || Arc::new(Moves::new(collective, Reducers::One, size));
        self.moves.lock().entry(collective).or_insert_with(derive).clone()
    }
}

#[derive(Default)]
pub struct OneDevice {
    shared: Option<Arc<Shared>>,
}

impl OneDevice {
    pub fn run(&mut self, call: &DeviceCall) -> Result<()> {
        let &DeviceCall { endpoint, spec, buffers } = call;
        let shared = self.shared.get_or_insert_with(|| Shared::of(endpoint));
        let (moves, after) = (shared.moves(spec.collective, endpoint.size()), Arc::default());
        let own = Contribution {
            buffers: buffers.clone(),
            ranges: ChunkRanges::new(spec.cut, moves.chunks),
            before: buffers.client.empty(4),
            after: Arc::clone(&after),
        };
        shared.contributions.lock().insert(endpoint.rank(), own);
        control::barrier(endpoint, spec.signature)?;
        if endpoint.rank() == Rank(0) {
            let all = std::mem::take(&mut *shared.contributions.lock());
            launch(call, &moves, &all.into_values().collect::<Vec<_>>());
        }
        control::barrier(endpoint, spec.signature)?;
        // Even a rank that gets nothing must not go on to overwrite its input.
        follow(&buffers.client, &buffers.device, after.get().into_iter());
        Ok(())
    }
}

fn launch(call: &DeviceCall, moves: &Moves, all: &[Contribution]) {
    let DeviceBuffers { client, device, data_type, .. } = call.buffers;
    follow(client, device, all[1..].iter().map(|other| &other.before));
    let source = |&(rank, chunk): &(Rank, usize)| {
        let Contribution { buffers, ranges, .. } = &all[rank.index()];
        Region { handle: buffers.input.clone(), start: data_type.count(ranges.input[chunk].start) }
    };
    let destination = |&(rank, chunk): &(Rank, usize)| {
        let Contribution { buffers, ranges, .. } = &all[rank.index()];
        Region {
            handle: buffers.output.clone(),
            start: data_type.count(ranges.output[chunk].start),
        }
    };
    for each in &moves.all {
        let (rank, chunk) = each.sources[0];
        let length = data_type.count(all[rank.index()].ranges.input[chunk].len());
        if length > 0 {
            let sources: Vec<_> = each.sources.iter().map(source).collect();
            let destinations: Vec<_> = each.destinations.iter().map(destination).collect();
            call.reduction().run(Sources::Apart(&sources), &destinations, length);
        }
    }
    let after = client.empty(4);
    all[1..].iter().for_each(|other| _ = other.after.set(after.clone()));
}
