//! A new group in place of this one: without the ranks that failed, or with those that wait.
//!
//! This drives the [election](super::election) over sockets and by the clock.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::bootstrap::{Deadline, JoinKind, Orchestrator, Rendezvous};
use super::control;
use super::election::{Decision, NodeStatus, Proposal, decide};
use super::endpoint::Endpoint;
use super::form::form;
use super::join::{JoinOptions, PeerIds};
use super::state::{Ancestor, Group, LocalRank, Network};
use crate::collective::Collective;
use crate::config::Settings;
use crate::error::{CollectiveError, Result};
use crate::global::handshake::HandshakeError;
use crate::global::secret::random_id;
use crate::rank::Rank;
use crate::signature::Signature;

/// How long a node gets to answer, unless the timeout for calls is shorter.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// How often the silent nodes are asked before the rest give up for want of a quorum.
const QUORUM_TRIES: usize = 3;
/// Between two rounds of status queries while nothing is decided.
const PAUSE: Duration = Duration::from_millis(5);
/// Between two checks that a meeting can still come about.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// Status queries run this many at a time, since some get no answer.
const QUERIES_AT_ONCE: usize = 64;

pub(crate) fn shrink(old: &Endpoint) -> Result<Arc<Endpoint>> {
    replace(old, false)
}

/// `None` if no process waits to join.
pub(crate) fn admit(old: &Endpoint) -> Result<Option<Arc<Endpoint>>> {
    let mut has_heard = [u8::from(old.group().health.has_newcomers())];
    control::maximum(old, Signature::of(Collective::AllReduce), &mut has_heard)?;
    (has_heard == [1]).then(|| replace(old, true)).transpose()
}

fn replace(old: &Endpoint, admits: bool) -> Result<Arc<Endpoint>> {
    old.check_process()?;
    let (group, own) = (old.group(), old.rank());
    // Those still in a call come out of it with this error, unless there is an earlier one.
    let cause = old.fail(CollectiveError::Finished { rank: own.index(), calls: old.calls() });
    let blamed = match group.health.fault().unwrap_or(cause) {
        CollectiveError::Timeout { rank, .. } | CollectiveError::Lost { rank, .. } => {
            Some(rank).filter(|&rank| rank < old.size()).map(Rank::new)
        }
        _ => None,
    };
    let clock = Clock { settings: &group.settings, since: Instant::now() };
    let is_complete = |arrived: &BTreeMap<Rank, ()>| {
        let is_awaited = |&rank: &Rank| {
            !arrived.contains_key(&rank)
                && group.health.departure(rank).is_none()
                && !clock.is_overdue(Some(rank) == blamed)
        };
        Ok(!group.threads.ranks().iter().any(is_awaited))
    };
    let form_successor = |arrived: BTreeMap<Rank, ()>| {
        let mut ids: Vec<_> = arrived.keys().map(|rank| group.ids[rank.index()]).collect();
        ids.sort_unstable();
        let settings = Settings { servers: 0, ..group.settings.clone() };
        let Some(network) = &group.network else {
            let deadline = Deadline::new(Duration::ZERO, &|| None);
            let lineage = group.lineage.successor(None);
            return form(settings, None, PeerIds::counted(ids), &deadline, lineage);
        };
        let node_of = |rank| group.topology.location(rank).process;
        let (own, blamed) = (node_of(own), blamed.map(node_of));
        let driver = Driver { group, network, settings, ids, own, blamed, admits, clock };
        driver.run().inspect_err(|_| network.connector.set_status(&NodeStatus::Silent))
    };
    Endpoint::new(group.survivors.join(own, (), is_complete, form_successor)?)
}

/// The time limits of a shrink.
#[derive(Clone, Copy)]
struct Clock<'a> {
    settings: &'a Settings,
    since: Instant,
}

impl Clock<'_> {
    fn answer_limit(self) -> Duration {
        ANSWER_LIMIT.min(self.settings.call_timeout)
    }

    /// Whether to stop waiting for a rank that is alive. The one that the failure names may be
    /// stuck, so it gets less time.
    fn is_overdue(self, is_blamed: bool) -> bool {
        let usual = self.settings.join_timeout.max(4 * self.answer_limit());
        self.since.elapsed() > if is_blamed { self.answer_limit() } else { usual }
    }

    fn is_hopeless(self) -> bool {
        let limit = self.settings.join_timeout.max(8 * self.answer_limit());
        self.since.elapsed() > limit.saturating_mul(2)
    }
}

/// One process's part in the election, and in the meetings that it leads to.
struct Driver<'a> {
    group: &'a Group,
    network: &'a Network,
    settings: Settings,
    ids: Vec<u64>,
    /// This node, and the one that the failure names.
    own: usize,
    blamed: Option<usize>,
    admits: bool,
    clock: Clock<'a>,
}

/// A meeting that a leader has proposed.
struct Attempt {
    leader: usize,
    proposal: Proposal,
    rendezvous: Rendezvous,
    /// Set on a leader that runs the meeting itself.
    _orchestrator: Option<Orchestrator>,
}

impl Driver<'_> {
    fn run(&self) -> Result<Vec<LocalRank>> {
        let mut view = vec![NodeStatus::Busy; self.network.nodes.len()];
        let (mut in_doubt, mut tries, mut last_attempt) = (false, QUORUM_TRIES, None);
        loop {
            view[self.own] = NodeStatus::Ready { in_doubt };
            self.network.connector.set_status(&view[self.own]);
            self.query_all(&mut view);
            for (node, status) in view.iter_mut().enumerate() {
                if *status == NodeStatus::Busy && self.clock.is_overdue(Some(node) == self.blamed) {
                    *status = NodeStatus::Silent;
                }
            }

            let attempt = match decide(self.own, &view) {
                Decision::Excluded => return Err(CollectiveError::Excluded),
                Decision::Lead(nodes) => self.lead(nodes)?,
                Decision::Follow(leader, proposal) if last_attempt != Some(proposal.attempt) => {
                    self.follow(leader, proposal)
                }
                decision => {
                    tries -= usize::from(decision == Decision::NoQuorum);
                    if tries == 0 || self.clock.is_hopeless() {
                        return Err(self.no_quorum(&view));
                    } else if decision == Decision::NoQuorum {
                        let silent = view.iter_mut().filter(|it| **it == NodeStatus::Silent);
                        silent.for_each(|status| *status = NodeStatus::Busy);
                    }
                    thread::sleep(PAUSE);
                    continue;
                }
            };
            let Attempt { leader, proposal, rendezvous, _orchestrator } = attempt;
            last_attempt = Some(proposal.attempt);

            let last_check = Cell::new(Instant::now());
            let interruption = || {
                if last_check.get().elapsed() < CHECK_INTERVAL {
                    return None;
                }
                let dropout = self.find_dropout(leader, &proposal);
                last_check.set(Instant::now());
                dropout
            };
            let deadline = Deadline::new(3 * self.clock.answer_limit(), &interruption);
            match self.meet(&proposal, rendezvous, view.contains(&NodeStatus::Silent), &deadline) {
                Ok(formed) => {
                    self.network.connector.set_status(&NodeStatus::Moved(proposal.attempt));
                    return Ok(formed);
                }
                Err(CollectiveError::NeverJoined { missing, .. }) => {
                    let absent = missing.iter().filter_map(|&at| proposal.nodes.get(at));
                    absent.for_each(|&node| view[node] = NodeStatus::Silent);
                }
                Err(error)
                    if error == CollectiveError::Excluded || self.clock.is_overdue(false) =>
                {
                    return Err(error);
                }
                Err(_) => in_doubt |= deadline.is_in_doubt.get(),
            }
        }
    }

    /// Proposes a meeting of `nodes`: at the job's meeting point, or here if that is gone.
    fn lead(&self, nodes: Vec<usize>) -> Result<Attempt> {
        let mut rendezvous = self.network.job_rendezvous.again(true);
        let is_open = rendezvous.is_open(self.clock.answer_limit());
        let orchestrator = (!is_open).then(|| self.network.host_meeting()).transpose()?;
        let port = orchestrator.as_ref().map(|orchestrator| orchestrator.address().port());
        if let Some(port) = port {
            rendezvous = self.network.meeting_at(self.network.nodes[self.own], port);
        }
        let proposal = Proposal { attempt: random_id()?, nodes, port };
        self.network.connector.set_status(&NodeStatus::Proposing(proposal.clone()));
        Ok(Attempt { leader: self.own, proposal, rendezvous, _orchestrator: orchestrator })
    }

    fn follow(&self, leader: usize, proposal: Proposal) -> Attempt {
        let rendezvous = match proposal.port {
            Some(port) => self.network.meeting_at(self.network.nodes[leader], port),
            None => self.network.job_rendezvous.again(false),
        };
        Attempt { leader, proposal, rendezvous, _orchestrator: None }
    }

    fn meet(
        &self,
        proposal: &Proposal,
        rendezvous: Rendezvous,
        has_absentees: bool,
        deadline: &Deadline,
    ) -> Result<Vec<LocalRank>> {
        let lineage = &self.group.lineage;
        let options = JoinOptions {
            kind: JoinKind::Successor {
                parent: lineage.id,
                generation: lineage.generation + 1,
                attempt: proposal.attempt,
                admits: self.admits,
            },
            node: proposal.nodes.iter().position(|&node| node == self.own),
            nodes: proposal.nodes.len(),
            launcher_rank: self.network.launcher_rank,
            rendezvous,
            job_rendezvous: Some(self.network.job_rendezvous.again(false)),
        };
        let ancestor = Ancestor { _connector: self.network.connector.clone(), has_absentees };
        let (ids, lineage) =
            (PeerIds::counted(self.ids.clone()), lineage.successor(Some(ancestor)));
        form(self.settings.clone(), Some(options), ids, deadline, lineage)
    }

    fn no_quorum(&self, view: &[NodeStatus]) -> CollectiveError {
        let nodes = self.network.nodes.iter().zip(view);
        let silent = nodes.filter(|(_, status)| **status == NodeStatus::Silent);
        CollectiveError::NoQuorum { silent: silent.map(|(rank, _)| rank.index()).collect() }
    }

    /// Updates the status of every other node that may still answer.
    fn query_all(&self, view: &mut [NodeStatus]) {
        let may_answer = |(node, status): &(usize, &mut NodeStatus)| {
            *node != self.own && !matches!(status, NodeStatus::Gone | NodeStatus::Silent)
        };
        let mut asked: Vec<_> = view.iter_mut().enumerate().filter(may_answer).collect();
        for batch in asked.chunks_mut(QUERIES_AT_ONCE) {
            thread::scope(|scope| {
                for (node, status) in batch {
                    scope.spawn(|| **status = self.query(*node));
                }
            });
        }
    }

    fn query(&self, node: usize) -> NodeStatus {
        let (rank, limit) = (self.network.nodes[node], self.clock.answer_limit());
        match self.network.connector.query_status(rank, limit) {
            Ok(status) => status.unwrap_or(NodeStatus::Busy),
            Err(HandshakeError::Io(error)) => match error.kind() {
                // It is just dying, or overloaded. The next query will tell.
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {
                    NodeStatus::Busy
                }
                ErrorKind::ConnectionRefused => NodeStatus::Gone,
                _ => NodeStatus::Silent,
            },
            // Something else has its port now.
            Err(_) => NodeStatus::Gone,
        }
    }

    /// Why a meeting can no longer come about. The leader checks its followers, and they check it.
    fn find_dropout(&self, leader: usize, proposal: &Proposal) -> Option<CollectiveError> {
        let is_checked = |node: usize| {
            if self.own == leader { proposal.nodes.contains(&node) } else { node == leader }
        };
        let mut view: Vec<_> = (0..self.network.nodes.len())
            .map(|node| if is_checked(node) { NodeStatus::Busy } else { NodeStatus::Gone })
            .collect();
        self.query_all(&mut view);
        let is_coming = |node: usize| match &view[node] {
            NodeStatus::Proposing(current) => current == proposal,
            NodeStatus::Moved(attempt) => *attempt == proposal.attempt,
            NodeStatus::Ready { .. } => node != leader,
            _ => node == self.own,
        };
        let dropout = (0..view.len()).find(|&node| is_checked(node) && !is_coming(node))?;
        Some(CollectiveError::Lost {
            rank: self.network.nodes[dropout].index(),
            cause: "it dropped out of the new group".into(),
        })
    }
}
