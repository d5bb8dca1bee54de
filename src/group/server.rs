//! An aggregation server: it holds no data, and reduces whatever share the workers send it.

use std::sync::Arc;
use std::time::Duration;

use super::form::{Draft, MemoryOffer};
use super::join::join;
use super::network::Deadline;
use super::protocol::JoinKind;
use crate::collective::Collective;
use crate::config::{CollectiveConfig, Placement};
use crate::error::{CollectiveError, Result};
use crate::executor::{Buffers, CallSpec, Cut, Executor, Links, RunOptions, WaitContext, complete};
use crate::global::TcpLink;
use crate::health::Notice;
use crate::link::{Envelope, Queue, largest_message};
use crate::local::install_fork_handlers;
use crate::rank::Rank;
use crate::strategies::{Algorithm, Choice, Topology};

/// Waits for a group to form at the address of `config`, and aggregates for it until it ends.
///
/// With servers, a worker sends and receives its tensor once where a ring needs nearly twice that.
/// `Auto` uses those that were waiting when the group formed; to be sure of them, the workers set
/// [`with_servers`](CollectiveConfig::with_servers).
pub fn serve_aggregation(config: &CollectiveConfig) -> Result<()> {
    let mut settings = config.settings()?;
    if settings.installs_hooks {
        install_fork_handlers();
    }
    let placement = Placement { node: None, nodes: 0, meeting_point: config.meeting_point()? };
    let deadline = Deadline::new(Duration::MAX, &|| None);
    let draft =
        join(&mut settings, &placement, JoinKind::Server, (&[], &MemoryOffer::NONE), &deadline)?;
    let topology = draft.topology(&draft.start()?);
    std::thread::scope(|scope| {
        for channel in 0..topology.channels() {
            let (draft, topology) = (&draft, &topology);
            scope.spawn(move || aggregate(draft, topology, channel));
        }
    });
    draft.health.fault().map_or(Ok(()), Err)
}

/// Each message of rank 0 says what the next tile is. The others' must say the same.
fn aggregate(draft: &Draft, topology: &Topology, channel: usize) {
    let (rank, queue, health) =
        (draft.own_ranks()[0], Queue::Collectives(channel as u8), &*draft.health);
    let connector = draft.registration.as_ref().expect("it has met others").connector.clone();
    let mut links = Links::new(topology.size_with_servers());
    links.add(TcpLink::new(connector, rank, topology, queue, false), Rank::all(topology.size()));
    let mut executor = Executor::new(rank, Arc::new(topology.clone()), Arc::default(), links);

    let context =
        WaitContext { rank, health, call: None, timeout: Duration::MAX, spins: 0, is_timed: false };
    let mut buffer = vec![0; largest_message(topology.size())];
    while let Some(envelope) = executor.await_envelope(Rank(0), &context) {
        if let Err(mut error) = reduce_tile(&mut executor, envelope, &mut buffer, &context) {
            // What the server expected is what rank 0 called.
            if let CollectiveError::Mismatch { ranks, .. } = &mut error {
                ranks.iter_mut().filter(|it| **it == rank.index()).for_each(|it| *it = 0);
            }
            return health.publish(Notice::Fault { from: 0, error });
        }
    }
}

fn reduce_tile(
    executor: &mut Executor,
    envelope: Envelope,
    buffer: &mut [u8],
    context: &WaitContext,
) -> Result<()> {
    let (signature, bytes, largest) = (envelope.signature, envelope.bytes as usize, buffer.len());
    let data_type = signature.op().and(signature.data_type());
    let is_whole = data_type.is_some_and(|data_type| bytes % data_type.size() == 0);
    let Some(tile) = buffer.get_mut(..bytes).filter(|_| is_whole) else {
        let cause = "it sent a server something that cannot be reduced".into();
        return Err(CollectiveError::Lost { rank: 0, cause });
    };
    let spec = CallSpec { signature, collective: Collective::AllReduce, cut: Cut::Whole(bytes) };
    // The workers have cut the data, and a message must not be cut again.
    let algorithm = Algorithm::Aggregated { layers: 1, single_step: spec.request().single_step };
    let options = RunOptions {
        number: envelope.call.into(),
        history: envelope.history,
        choice: Some(Choice { algorithm, tile: Some(largest) }),
        stripe: None,
    };
    complete(&mut executor.start(&spec.on(Buffers::in_place(tile)), options), context)
}
