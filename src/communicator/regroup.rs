//! A new group in place of this one: without the ranks that failed, or with those that wait.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Communicator;
use super::formation::Seats;
use super::group::{Group, Network};
use crate::config::{CollectiveConfig, Launch, Settings};
use crate::element::ReduceOperation;
use crate::error::{CollectiveError, Result};
use crate::global::{Decision, Patience, Role, Standing, Summons, decide, random_id};
use crate::rank::Rank;

/// How long a node gets to answer, unless the timeout for calls is shorter.
const SILENCE: Duration = Duration::from_secs(5);
/// How often the silent nodes are asked before the rest give up for want of a quorum.
const CHANCES: usize = 3;
const PAUSE: Duration = Duration::from_millis(5);

/// The ranks of one process that ask for the new group. The first of them acts for all.
#[derive(Default)]
pub struct Survivors {
    ranks: BTreeSet<Rank>,
    is_closed: bool,
    outcome: Option<Result<()>>,
}

impl Communicator {
    /// Like [`with_config`](Self::with_config), but if the job is running already, waits until it
    /// [admits](Self::admit) this process.
    pub fn join(config: &CollectiveConfig) -> Result<Self> {
        Self::connect_one(config, Role::Elastic)
    }

    /// How many times the job has re-formed before this group: 0 for its first.
    pub fn generation(&self) -> u64 {
        self.0.group.lineage.generation
    }

    /// After a failure, forms a new group of all ranks that call this, numbered from 0 in the order
    /// of their processes. The old group is of no more use.
    ///
    /// Ranks that have died are left out. So are those that do not answer, if the rest are a
    /// majority: they might only be cut off, and two groups must never both go on. Such a rank gets
    /// [`Excluded`](CollectiveError::Excluded) or [`NoQuorum`](CollectiveError::NoQuorum).
    ///
    /// A call may have succeeded on some survivors and failed on others.
    ///
    /// ```
    /// # use burn_ccl::{Communicator, ReduceOperation::Sum};
    /// let mut comm = Communicator::from_env()?;
    /// while comm.all_reduce(&mut [1.0], Sum).is_err() {
    ///     comm = comm.shrink()?;
    /// }
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn shrink(&self) -> Result<Self> {
        self.regroup(false)
    }

    /// Returns a new group in place of this one, if processes wait to [`join`](Self::join). They
    /// get the last ranks. Every rank calls this, at a point where a newcomer can start.
    pub fn admit(&self) -> Result<Option<Self>> {
        let mut has_heard = [u8::from(self.0.group.health.has_newcomers())];
        self.all_reduce(&mut has_heard, ReduceOperation::Max)?;
        (has_heard == [1]).then(|| self.regroup(true)).transpose()
    }

    fn regroup(&self, admits: bool) -> Result<Self> {
        // Those still in a call come out of it with this error, unless there is an earlier one.
        let cause =
            self.abort(CollectiveError::Finished { rank: self.rank(), calls: self.calls() });
        let (group, own) = (&*self.0.group, self.0.rank);
        let blamed = match group.health.fault().unwrap_or(cause) {
            CollectiveError::Timeout { rank, .. } | CollectiveError::Lost { rank, .. }
                if rank < self.size() =>
            {
                Some(Rank::new(rank))
            }
            _ => None,
        };
        let regrouping = Regrouping { group, blamed, admits, since: Instant::now() };

        let mut survivors = group.survivors.lock();
        if survivors.is_closed {
            return Err(CollectiveError::Excluded);
        }
        survivors.ranks.insert(own);
        let is_first = survivors.ranks.len() == 1;
        let is_awaited = |rank: &Rank| {
            group.health.departure(*rank).is_none() && !regrouping.is_overdue(Some(*rank) == blamed)
        };
        while is_first
            && group
                .threads
                .ranks()
                .iter()
                .any(|rank| !survivors.ranks.contains(rank) && is_awaited(rank))
        {
            parking_lot::MutexGuard::unlocked(&mut survivors, || std::thread::sleep(PAUSE));
        }
        if is_first {
            survivors.is_closed = true;
            let ranks = survivors.ranks.clone();
            let ids = Vec::from_iter(ranks.iter().map(|rank| group.ids[rank.index()]));
            let formed =
                parking_lot::MutexGuard::unlocked(&mut survivors, || regrouping.form(own, ids));
            let hand_over = |formed: Vec<_>| {
                ranks.into_iter().zip(formed).for_each(|(rank, comm)| self.hand_over(rank, comm))
            };
            survivors.outcome = Some(formed.map(hand_over));
        }
        loop {
            match survivors.outcome.clone() {
                Some(outcome) => return outcome.map(|()| self.take_over(own)),
                None => {
                    parking_lot::MutexGuard::unlocked(&mut survivors, || std::thread::sleep(PAUSE))
                }
            }
        }
    }
}

struct Regrouping<'a> {
    group: &'a Group,
    /// The rank that the failure names. If it is alive it may be stuck, so it gets less time.
    blamed: Option<Rank>,
    admits: bool,
    since: Instant,
}

impl Regrouping<'_> {
    fn silence(&self) -> Duration {
        SILENCE.min(self.group.settings.call_timeout)
    }

    fn is_overdue(&self, is_blamed: bool) -> bool {
        self.since.elapsed()
            > if is_blamed {
                self.silence()
            } else {
                self.group.settings.join_timeout.max(4 * self.silence())
            }
    }

    fn form(&self, own: Rank, mut ids: Vec<u64>) -> Result<Vec<Communicator>> {
        ids.sort_unstable();
        let (settings, lineage) =
            (Settings { servers: 0, ..self.group.settings.clone() }, &self.group.lineage);
        let Some(network) = &self.group.network else {
            let (seats, patience) = (Seats::Counted(ids), Patience::new(Duration::ZERO, &|| None));
            return Communicator::form(
                settings,
                None,
                seats,
                &patience,
                lineage.successor(None, false),
            );
        };
        let outcome = self.agree(network, self.group.topology.place(own).process, &settings, &ids);
        if outcome.is_err() {
            network.switchboard.set_standing(Standing::Silent);
        }
        outcome
    }

    fn agree(
        &self,
        network: &Network,
        own: usize,
        settings: &Settings,
        ids: &[u64],
    ) -> Result<Vec<Communicator>> {
        let Network { switchboard, nodes, venue, .. } = network;
        let blamed = self.blamed.map(|rank| self.group.topology.place(rank).process);
        let mut view = vec![Standing::Busy; nodes.len()];
        let (mut in_doubt, mut chances, mut tried) = (false, CHANCES, None);
        loop {
            view[own] = Standing::Ready { in_doubt };
            switchboard.set_standing(view[own].clone());
            self.survey(network, own, &mut view);
            for (node, standing) in view.iter_mut().enumerate() {
                if *standing == Standing::Busy && self.is_overdue(Some(node) == blamed) {
                    *standing = Standing::Silent;
                }
            }

            let (mut rendezvous, mut _hosted) = (venue.again(false), None);
            let (leader, summons) = match decide(own, &view) {
                Decision::Excluded => return Err(CollectiveError::Excluded),
                Decision::Follow(leader, summons) if tried != Some(summons.attempt) => {
                    (leader, summons)
                }
                Decision::Lead(nodes) => {
                    rendezvous = venue.again(true);
                    _hosted = (!rendezvous.is_open(self.silence()))
                        .then(|| switchboard.host_meeting())
                        .transpose()?;
                    let port = _hosted.as_ref().map(|hosted| hosted.address().port());
                    let summons = Summons { attempt: random_id()?, nodes, port };
                    switchboard.set_standing(Standing::Calling(summons.clone()));
                    (own, summons)
                }
                decision => {
                    let is_stuck =
                        self.since.elapsed() > 2 * settings.join_timeout.max(8 * self.silence());
                    chances -= usize::from(decision == Decision::NoQuorum);
                    let silent = (0..view.len()).filter(|&node| view[node] == Standing::Silent);
                    let silent = Vec::from_iter(silent.map(|node| nodes[node].index()));
                    if chances == 0 || is_stuck {
                        return Err(CollectiveError::NoQuorum { silent });
                    } else if decision == Decision::NoQuorum {
                        view.iter_mut()
                            .filter(|it| **it == Standing::Silent)
                            .for_each(|it| *it = Standing::Busy);
                    }
                    std::thread::sleep(PAUSE);
                    continue;
                }
            };
            if let Some(port) = summons.port {
                rendezvous = switchboard.meeting_at(nodes[leader], port);
            }
            tried = Some(summons.attempt);

            let last_look = Cell::new(Instant::now());
            let interruption = || {
                let is_due = last_look.get().elapsed() > 40 * PAUSE;
                is_due
                    .then(|| self.setback(network, own, leader, &summons))
                    .inspect(|_| last_look.set(Instant::now()))?
            };
            let patience = Patience::new(3 * self.silence(), &interruption);
            let role = Role::Successor {
                parent: self.group.lineage.id,
                generation: self.group.lineage.generation + 1,
                attempt: summons.attempt,
                admits: self.admits,
            };
            let node = summons.nodes.iter().position(|&node| node == own);
            let launch = Launch {
                node,
                nodes: summons.nodes.len(),
                slot: network.slot,
                role,
                rendezvous,
                venue: Some(venue.again(false)),
            };
            let lineage = self
                .group
                .lineage
                .successor(Some(Arc::clone(switchboard)), view.contains(&Standing::Silent));
            match Communicator::form(
                settings.clone(),
                Some(launch),
                Seats::Counted(ids.into()),
                &patience,
                lineage,
            ) {
                Ok(formed) => {
                    switchboard.set_standing(Standing::Moved(summons.attempt));
                    return Ok(formed);
                }
                Err(CollectiveError::NeverJoined { missing, .. }) => {
                    let absent = missing.iter().filter_map(|&at| summons.nodes.get(at));
                    absent.for_each(|&node| view[node] = Standing::Silent);
                }
                Err(error) if error == CollectiveError::Excluded || self.is_overdue(false) => {
                    return Err(error);
                }
                Err(_) => in_doubt |= patience.is_in_doubt.get(),
            }
        }
    }

    /// Asks every node that may still answer, many at a time since some will not.
    fn survey(&self, network: &Network, own: usize, view: &mut [Standing]) {
        let open = view
            .iter_mut()
            .enumerate()
            .filter(|(node, it)| *node != own && !matches!(it, Standing::Gone | Standing::Silent));
        for batch in Vec::from_iter(open).chunks_mut(64) {
            std::thread::scope(|scope| {
                for (node, standing) in batch {
                    scope.spawn(|| {
                        **standing =
                            network.switchboard.inquire(network.nodes[*node], self.silence())
                    });
                }
            });
        }
    }

    /// Why a meeting can no longer come about. The leader watches its members, and they watch it.
    fn setback(
        &self,
        network: &Network,
        own: usize,
        leader: usize,
        summons: &Summons,
    ) -> Option<CollectiveError> {
        let is_watched = |node: usize| {
            if own == leader { summons.nodes.contains(&node) } else { node == leader }
        };
        let mut view = Vec::from_iter(
            (0..network.nodes.len())
                .map(|node| if is_watched(node) { Standing::Busy } else { Standing::Gone }),
        );
        self.survey(network, own, &mut view);
        let is_coming = |node: usize| match &view[node] {
            Standing::Calling(current) => current == summons,
            Standing::Moved(attempt) => *attempt == summons.attempt,
            Standing::Ready { .. } => node != leader,
            _ => node == own,
        };
        let absent = (0..view.len()).find(|&node| is_watched(node) && !is_coming(node))?;
        Some(CollectiveError::Lost {
            rank: network.nodes[absent].index(),
            cause: "it dropped out of the new group".into(),
        })
    }
}
