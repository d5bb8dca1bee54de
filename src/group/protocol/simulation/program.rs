//! A process of one rank. It uses its node as `join`, `split`, `shrink` and a waiting call do.

use std::sync::Arc;
use std::time::Duration;

use crate::error::CollectiveError;
use crate::group::protocol::group_state::Delivery;
use crate::group::protocol::machine::{Limits, Time};
use crate::group::protocol::node::Node;
use crate::group::protocol::roster::{NodeId, Roster};
use crate::group::protocol::wire::Candidacy;
use crate::health::Notice;
use crate::rank::Rank;

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Starting,
    Working,
    /// It has had an error, and will shrink at this time.
    Busy(Time),
    Shrinking,
}

/// The program's part in one group. A subgroup has a thread of its own.
pub struct Strand {
    pub roster: Arc<Roster>,
    pub phase: Phase,
    /// When the phase began.
    pub since: Time,
    /// The rank that its call waits for, and since when.
    pub wait: Option<(Rank, Time)>,
    /// Since when that rank has been dead or cut off. The checks keep this.
    pub in_vain_since: Option<Time>,
}

/// What the checks need to hear of.
pub enum Report {
    Started(Arc<Roster>),
    Blamed(Arc<Roster>, Rank, String),
    Failed(&'static str),
}

pub struct Program {
    pub node: Node,
    pub launcher_rank: Option<usize>,
    pub limits: Limits,
    /// The first is in the group of the whole job.
    pub strands: Vec<Strand>,
    pub is_leaving: bool,
    /// How long it takes from an error to the shrink.
    pub slowness: Duration,
}

impl Program {
    pub fn is_joining(&self) -> bool {
        self.strands.is_empty() && !self.is_leaving
    }

    pub fn split(&mut self, roster: Arc<Roster>, now: Time) {
        self.node.open_subgroup(roster.clone());
        self.strands.push(Strand::new(roster, Phase::Working, now));
    }

    pub fn leave(&mut self) {
        for Strand { roster, .. } in std::mem::take(&mut self.strands) {
            let left = Notice::left(own_rank(&roster, self.node.id()), 0);
            self.node.publish(roster.id, left);
        }
        self.node.leave();
        self.is_leaving = true;
    }

    /// `obstacle` gives the rank that keeps a call in a group from ending, if any does.
    pub fn run(&mut self, now: Time, obstacle: impl Fn(&Roster) -> Option<Rank>) -> Vec<Report> {
        let mut reports = Vec::new();
        if self.is_joining() {
            match self.node.admission() {
                Some(Ok((_, roster))) => {
                    let strand = enter(&mut self.node, roster, now);
                    self.strands.push(strand);
                }
                Some(Err(_)) => self.leave(),
                None => {}
            }
        }
        for delivery in self.node.take_deliveries() {
            self.take(delivery, now, &mut reports);
        }
        for at in (0..self.strands.len()).rev() {
            if let Err(outcome) = self.advance(at, now, &obstacle, &mut reports) {
                reports.push(Report::Failed(outcome));
                if at == 0 {
                    self.leave();
                } else {
                    self.node.close(self.strands.remove(at).roster.id);
                }
            }
        }
        reports
    }

    fn take(&mut self, delivery: Delivery, now: Time, reports: &mut Vec<Report>) {
        let (group, error, is_news_to_others) = match delivery {
            Delivery::Notice(group, Notice::Fault { error, .. }) => (group, error, false),
            Delivery::Notice(group, Notice::Left { rank, .. }) => {
                (group, CollectiveError::finished(rank, 0), true)
            }
            Delivery::Missing(group, rank, cause) => {
                (group, CollectiveError::Lost { rank: rank.index(), cause }, true)
            }
            _ => return,
        };
        let Some(strand) = self.strands.iter_mut().find(|it| it.roster.id == group) else { return };
        if let CollectiveError::Lost { rank, cause } = &error {
            reports.push(Report::Blamed(strand.roster.clone(), Rank::new(*rank), cause.clone()));
        }
        if strand.phase == Phase::Starting && matches!(self.node.start_of(group), Some(Ok(_))) {
            strand.phase = Phase::Working;
            reports.push(Report::Started(strand.roster.clone()));
        }
        if strand.phase == Phase::Working {
            strand.turn_to(Phase::Busy(now + self.slowness), now);
            if is_news_to_others {
                self.node.publish(group, Notice::Fault { from: 1, error });
            }
        }
    }

    /// An error ends the strand.
    fn advance(
        &mut self,
        at: usize,
        now: Time,
        obstacle: impl Fn(&Roster) -> Option<Rank>,
        reports: &mut Vec<Report>,
    ) -> Result<(), &'static str> {
        let (node, strand) = (&mut self.node, &mut self.strands[at]);
        let (id, is_server) = (strand.roster.id, self.launcher_rank.is_none());
        match strand.phase {
            Phase::Starting => match node.start_of(id) {
                Some(Ok(_)) => {
                    strand.turn_to(Phase::Working, now);
                    reports.push(Report::Started(strand.roster.clone()));
                }
                Some(Err(_)) if strand.roster.predecessor.is_none() => return Err("never started"),
                Some(Err(_)) => {
                    strand.turn_to(Phase::Busy(now), now);
                    reports.push(Report::Failed("failed to start"));
                }
                None => {}
            },
            Phase::Working if at == 0 && !is_server && node.has_newcomers() => {
                strand.turn_to(Phase::Busy(now), now);
            }
            Phase::Working => {
                let awaited = obstacle(&strand.roster);
                strand.wait.take_if(|(rank, _)| Some(*rank) != awaited);
                let Some(awaited) = awaited else { return Ok(()) };
                let waited = now - strand.wait.get_or_insert((awaited, now)).1;
                if waited > self.limits.call {
                    let mut error = CollectiveError::join_timeout(self.limits.call, "a call");
                    if let CollectiveError::Timeout { rank, .. } = &mut error {
                        *rank = awaited.index();
                    }
                    node.publish(id, Notice::Fault { from: 1, error });
                    strand.turn_to(Phase::Busy(now + self.slowness), now);
                } else if waited > Duration::from_secs(1) {
                    node.watch(id, awaited);
                }
            }
            Phase::Busy(_) if is_server => return Err("served"),
            Phase::Busy(until) if now >= until => {
                let error = CollectiveError::finished(own_rank(&strand.roster, node.id()), 0);
                node.publish(id, Notice::Fault { from: 1, error });
                node.stand(id, Candidacy { ids: vec![0], admits: true, ..Candidacy::default() });
                strand.turn_to(Phase::Shrinking, now);
            }
            Phase::Busy(_) => {}
            Phase::Shrinking => match node.successor_of(id) {
                Some(Ok(roster)) => {
                    node.close(id);
                    *strand = enter(node, roster, now);
                }
                Some(Err(CollectiveError::Excluded)) => return Err("excluded"),
                Some(Err(_)) => return Err("no quorum"),
                None => {}
            },
        }
        Ok(())
    }
}

impl Strand {
    fn new(roster: Arc<Roster>, phase: Phase, now: Time) -> Self {
        Self { roster, phase, since: now, wait: None, in_vain_since: None }
    }

    fn turn_to(&mut self, phase: Phase, now: Time) {
        (self.phase, self.since, self.wait) = (phase, now, None);
    }
}

fn enter(node: &mut Node, roster: Arc<Roster>, now: Time) -> Strand {
    node.report_mapped(roster.id, false);
    Strand::new(roster, Phase::Starting, now)
}

fn own_rank(roster: &Roster, node: NodeId) -> Rank {
    roster.member(node).expect("it is in its groups").ranks[0]
}
