//! What must hold in every history.

use std::collections::BTreeMap;
use std::time::Duration;

use super::network::{Network, Party};
use super::program::{Phase, Program, Strand};
use crate::group::protocol::machine::Time;
use crate::group::protocol::roster::{GroupId, NodeId, Roster};
use crate::rank::Rank;

/// The promise for a host that drops off the network.
const DETECTION: Duration = Duration::from_secs(20);
/// Longer than any stop, cut that heals, or busy rank, and a few of them in a row.
const ELECTION: Duration = Duration::from_secs(150);

#[derive(Debug)]
#[expect(dead_code, reason = "the fields are for the person who reads the failure")]
pub enum Violation {
    TwoGroups(GroupId, GroupId),
    LiveRankBlamed(Party, String),
    /// A rank was told to stop, though nothing worse than deaths had happened.
    SurvivorLost(Party, &'static str),
    EndlessWait(Party, Phase),
    NeverSettled,
}

/// Node `n` is party `n`.
pub fn party(node: NodeId) -> Party {
    node.0 as Party
}

/// Which group has taken the place of which.
#[derive(Default)]
pub struct Lineage {
    predecessors: BTreeMap<GroupId, GroupId>,
    /// The groups in which a rank has finished its work.
    results: Vec<GroupId>,
}

impl Lineage {
    pub fn note(&mut self, roster: &Roster) {
        self.predecessors.extend(roster.predecessor.map(|predecessor| (roster.id, predecessor)));
    }

    pub fn note_result(&mut self, group: GroupId) {
        self.results.push(group);
    }

    /// `group` and its predecessors.
    fn line_of(&self, group: GroupId) -> Vec<GroupId> {
        std::iter::successors(Some(group), |group| self.predecessors.get(group).copied()).collect()
    }

    /// Of two groups that descend from one, one descends from the other. Only those whose ranks
    /// have all died or failed are exempt.
    pub fn check(
        &self,
        started: GroupId,
        others: impl Iterator<Item = GroupId>,
    ) -> Result<(), Violation> {
        let line = self.line_of(started);
        let is_rival = |&other: &GroupId| {
            let theirs = self.line_of(other);
            theirs.last() == line.last() && !theirs.contains(&started) && !line.contains(&other)
        };
        let mut others = others.chain(self.results.iter().copied());
        others.find(is_rival).map_or(Ok(()), |other| Err(Violation::TwoGroups(started, other)))
    }
}

/// A rank is called lost only if it has ended, is out of the group, or was cut off from a member.
pub fn check_blame(
    network: &Network,
    programs: &BTreeMap<Party, Program>,
    (roster, rank, cause): (&Roster, Rank, &str),
) -> Result<(), Violation> {
    let blamed = party(roster.owner_of(rank).expect("the rank is of the group").node);
    let is_in_group = |it: &Program| {
        let is_excluded = matches!(it.node.successor_of(roster.id), Some(Err(_)));
        it.strands.iter().any(|strand| strand.roster.id == roster.id) && !is_excluded
    };
    let was_cut_off = roster.members.iter().any(|it| network.was_ever_cut(party(it.node), blamed));
    if programs.get(&blamed).is_some_and(is_in_group) && !was_cut_off {
        return Err(Violation::LiveRankBlamed(blamed, cause.into()));
    }
    Ok(())
}

/// `now` is the program's own time.
pub fn check_waits(
    own: Party,
    program: &mut Program,
    network: &Network,
    now: Time,
) -> Result<(), Violation> {
    for Strand { roster, phase, since, wait, in_vain_since } in &mut program.strands {
        let awaited = wait.and_then(|(rank, _)| roster.owner_of(rank)).map(|it| party(it.node));
        let is_in_vain = awaited.is_some_and(|awaited| network.is_beyond_reach(own, awaited));
        *in_vain_since = is_in_vain.then(|| in_vain_since.unwrap_or(now));
        let is_overdue = match phase {
            Phase::Working => in_vain_since.is_some_and(|since| now - since > DETECTION),
            Phase::Busy(_) => false,
            Phase::Starting | Phase::Shrinking => now - *since > ELECTION,
        };
        if is_overdue {
            return Err(Violation::EndlessWait(own, phase.clone()));
        }
    }
    Ok(())
}
