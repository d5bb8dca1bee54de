//! An aggregation server: it holds no data, and reduces whatever share the workers send it.

use std::sync::Arc;
use std::time::Duration;

use super::formation::{self, Outcome, Seats};
use crate::config::{CollectiveConfig, Launch};
use crate::error::{CollectiveError, Result};
use crate::executor::{Buffers, Call, Cut, Executor, Links, Order, Watch, complete};
use crate::global::{Patience, Role, TcpLink};
use crate::health::Notice;
use crate::link::{Queue, largest_message};
use crate::rank::Rank;
use crate::strategies::{Algorithm, Choice, Pattern};

/// Waits for a group to form at the address of `config`, and aggregates for it until it ends.
///
/// With servers, a worker sends and receives its tensor once where a ring needs nearly twice that.
/// `Auto` uses those that were waiting when the group formed; to be sure of them, the workers set
/// [`with_servers`](CollectiveConfig::with_servers).
pub fn serve_aggregation(config: &CollectiveConfig) -> Result<()> {
    let settings = config.settings()?;
    let rendezvous = config.meeting_point()?;
    let launch =
        Launch { node: None, nodes: 0, slot: None, role: Role::Server, rendezvous, venue: None };
    let patience = Patience::new(Duration::MAX, &|| None);
    let group = formation::meet(&settings, launch, Seats::Counted(Vec::new()), &patience)?;
    let topology = Arc::new(group.topology.clone());
    std::thread::scope(|scope| {
        for rail in 0..topology.rails() {
            let (rank, network) =
                (group.ranks[0], group.network.as_ref().expect("it has met others"));
            let mut links = Links::new(topology.endpoints());
            let link = TcpLink::new(
                network.switchboard.clone(),
                rank,
                &topology,
                Queue::Collectives(rail as u8),
                false,
            );
            links.add(link, Rank::all(topology.size()));
            let (executor, group) =
                (Executor::new(rank, topology.clone(), Arc::default(), links), &group);
            scope.spawn(move || aggregate(executor, group));
        }
    });
    group.health.fault().map_or(Ok(()), Err)
}

/// Each message of rank 0 says what the next tile is. The others' must say the same.
fn aggregate(mut executor: Executor, group: &Outcome) {
    let (rank, health) = (group.ranks[0], &*group.health);
    let watch =
        Watch { rank, health, call: None, timeout: Duration::MAX, spins: 0, is_timed: false };
    let largest = largest_message(group.topology.size());
    let mut tile = vec![0; largest];
    while let Some(envelope) = executor.await_envelope(Rank(0), &watch) {
        let (signature, bytes) = (envelope.signature, envelope.bytes as usize);
        let is_whole =
            signature.op().and(signature.data_type()).is_some_and(|it| bytes % it.size() == 0);
        let outcome = match tile.get_mut(..bytes).filter(|_| is_whole) {
            Some(tile) => {
                let call = Call {
                    signature,
                    pattern: Pattern::Aggregate,
                    cut: Cut::Whole(bytes),
                    buffers: Buffers::in_place(tile),
                };
                // The workers have cut the data, and a message must not be cut again.
                let algorithm =
                    Algorithm::Aggregated { layers: 1, single_step: call.request().single_step };
                let order = Order {
                    number: envelope.call.into(),
                    history: envelope.history,
                    choice: Some(Choice { algorithm, tile: Some(largest) }),
                    stripe: None,
                };
                complete(&mut [executor.start(&call, order)], &watch)
            }
            None => Err(CollectiveError::Lost {
                rank: 0,
                cause: "it sent a server something that cannot be reduced".into(),
            }),
        };
        if let Err(mut error) = outcome {
            if let CollectiveError::Mismatch { ranks, .. } = &mut error {
                ranks.iter_mut().filter(|it| **it == rank.index()).for_each(|it| *it = 0);
            }
            return health.publish(Notice::Fault { from: 0, error });
        }
    }
}
