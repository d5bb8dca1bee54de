//! A job at the orchestrator, once it has started. The orchestrator relays its facts, witnesses
//! deaths and lets newcomers in. It has no vote.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::machine::{Action, ConnectionId, Time};
use super::meeting::claimed_twice;
use super::mesh::Mesh;
use super::roster::{GroupId, NodeId, ProcessId, Roster};
use super::slots;
use super::wire::{Fact, JoinKind, JoinRequest, Message, Term, Welcome};
use crate::error::CollectiveError;
use crate::health::Activity;
use crate::rank::Rank;

pub struct RunningJob {
    pub id: GroupId,
    pub mesh: Mesh,
    /// Has the job's name, settings and tuning table.
    pub first_request: JoinRequest,
    /// The latest group that is no subgroup.
    pub roster: Arc<Roster>,
    /// The ranks that have left it.
    pub left: BTreeSet<Rank>,
    /// The number that each worker was launched with.
    launcher_ranks: BTreeMap<NodeId, Option<usize>>,
    /// Each node's answer to the last inquiry.
    pub activities: BTreeMap<NodeId, Vec<(GroupId, Activity)>>,
}

impl RunningJob {
    /// The `founders` have yet to be [let in](Self::welcome).
    pub fn new(id: GroupId, founders: &[(ConnectionId, JoinRequest)], now: Time) -> Self {
        let applicants: Vec<_> = founders.iter().map(|(_, request)| request.applicant()).collect();
        let infos = BTreeMap::from_iter(applicants.iter().map(|it| (it.info.id, &*it.info)));
        let mut members: Vec<_> = applicants.iter().map(|it| it.member.clone()).collect();
        slots::assign(&mut members, &[], |node| infos.get(&node).copied());
        let roster = Roster::first(id, members);
        let (roster, mut mesh) = (Arc::new(roster), Mesh::new(NodeId::ORCHESTRATOR, now));
        mesh.enter(id);
        applicants.into_iter().for_each(|it| mesh.broadcast(Fact::Applied(it)));
        mesh.broadcast(Fact::Formed(Term::NONE, roster.clone()));
        let (left, launcher_ranks, activities) = Default::default();
        let first_request = founders[0].1.clone();
        Self { id, mesh, first_request, roster, left, launcher_ranks, activities }
    }

    pub fn welcome(&mut self, connection: ConnectionId, request: &JoinRequest, host: ProcessId) {
        let tuning = self.first_request.tuning.clone();
        let welcome = Welcome { job: self.id, group: self.roster.id, host, tuning };
        // The members must have the group's record first, even if this process dies now.
        self.mesh.actions.push(Action::Flush);
        self.mesh.actions.push(Action::Send(connection, Message::Welcome(welcome.into())));
        self.mesh.attach(connection, request.info.id);
        if request.kind != JoinKind::Server {
            self.launcher_ranks.insert(request.info.id, request.node);
        }
    }

    pub fn launcher_rank(&self, node: NodeId) -> Option<usize> {
        *self.launcher_ranks.get(&node)?
    }

    fn is_present(&self, node: NodeId) -> bool {
        self.mesh.is_connected(node) && self.mesh.ending(node).is_none()
    }

    pub fn has_workers(&self) -> bool {
        self.launcher_ranks.keys().any(|&node| self.is_present(node))
    }

    /// Whether another process holds the place that `request` asks for. The same process may ask
    /// again, for a second job.
    pub fn objection(&self, request: &JoinRequest) -> Option<CollectiveError> {
        let is_rival = |(&node, &rank): (&NodeId, &Option<usize>)| {
            let process = self.mesh.info(node).map(|info| info.process);
            rank == request.node && self.is_present(node) && process != Some(request.info.process)
        };
        request.node.filter(|_| self.launcher_ranks.iter().any(is_rival)).map(claimed_twice)
    }

    pub fn inquire(&mut self) {
        self.activities.clear();
        self.mesh.broadcast(Fact::Inquiry);
    }

    pub fn has_all_answers(&self) -> bool {
        let mut nodes = self.roster.workers().iter().map(|member| member.node);
        nodes.all(|node| self.activities.contains_key(&node) || !self.is_present(node))
    }

    /// For people, from the answers to [`inquire`](Self::inquire).
    pub fn describe(&self) -> String {
        let mut lines = Vec::new();
        for member in &self.roster.members {
            let Some(info) = self.mesh.info(member.node) else { continue };
            let host = info.address.ip();
            let answer = self.activities.get(&member.node).map_or(&[][..], Vec::as_slice);
            for rank in &member.ranks {
                let is_its =
                    |it: &&(GroupId, Activity)| (it.0, it.1.rank) == (self.roster.id, *rank);
                lines.push(match answer.iter().find(is_its) {
                    _ if self.left.contains(rank) => format!("{rank} has left\n"),
                    _ if !self.is_present(member.node) => format!("{rank}, on {host}, is lost\n"),
                    _ if member.is_server() => {
                        format!("{rank}, on {host}, is an aggregation server\n")
                    }
                    Some((_, activity)) => format!("{activity}\n"),
                    None => {
                        format!("{rank}, on {host}, does not answer: it is stopped or cut off\n")
                    }
                });
            }
            let in_subgroups = answer.iter().filter(|(_, it)| it.is_in_subgroup);
            lines.extend(in_subgroups.map(|(_, activity)| format!("in a subgroup, {activity}\n")));
        }
        lines.concat()
    }
}
