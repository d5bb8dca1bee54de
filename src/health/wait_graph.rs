//! Who waits for whom throughout a job, and which waits can never end.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::recorder::CallNumber;
use crate::rank::Rank;

/// The process, and its number for the wait. Any progress ends a wait.
pub(crate) type WaitId = (u64, u64);
/// The group, and the rank in it.
pub(crate) type RankId = (u64, Rank);

/// What a thread needs of another rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Need {
    Collective(CallNumber),
    ToSend,
    ToReceive,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub rank: RankId,
    /// There are two if it sends and receives at once.
    pub needs: Vec<(Rank, Need)>,
    /// The rank's number in the whole job.
    pub job_rank: usize,
    /// For people.
    pub text: String,
}

/// A rank that has a thread in a wait.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlockedRank {
    pub waits: Vec<u64>,
    /// Whether all threads that have used it wait.
    pub is_certain: bool,
}

/// The long waits of one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub waits: BTreeMap<u64, Wait>,
    pub blocked: BTreeMap<RankId, BlockedRank>,
}

/// Waits that form a cycle.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Knot {
    /// Each waits for the next, and the last for the first.
    pub cycle: Vec<WaitId>,
    /// All that they depend on, themselves included.
    pub waits: BTreeSet<WaitId>,
    /// Whether nothing outside could end them.
    pub is_certain: bool,
}

pub(super) struct WaitGraph<'a> {
    waits: BTreeMap<WaitId, &'a Wait>,
    blocked: BTreeMap<RankId, (u64, &'a BlockedRank)>,
}

impl<'a> WaitGraph<'a> {
    /// From each process's snapshot.
    pub fn new(snapshots: &'a BTreeMap<u64, Snapshot>) -> Self {
        let (mut waits, mut blocked) = (BTreeMap::new(), BTreeMap::new());
        for (&process, snapshot) in snapshots {
            waits.extend(snapshot.waits.iter().map(|(&number, wait)| ((process, number), wait)));
            blocked.extend(snapshot.blocked.iter().map(|(&rank, it)| (rank, (process, it))));
        }
        Self { waits, blocked }
    }

    pub fn wait(&self, id: WaitId) -> &'a Wait {
        self.waits[&id]
    }

    /// The knot of which `first` is the first wait. So each knot is found by one process only.
    pub fn knot_of(&self, first: WaitId) -> Option<Knot> {
        // Each wait that has been reached, and the one that led to it.
        let (mut reached, mut queue) = (BTreeMap::from([(first, first)]), VecDeque::from([first]));
        let (mut last, mut is_certain) = (None, true);
        while let Some(id) = queue.pop_front() {
            let (successors, is_complete) = self.successors(id);
            is_certain &= is_complete;
            for next in successors {
                if next == first {
                    last.get_or_insert(id);
                } else if next < first {
                    is_certain = false;
                } else if let Entry::Vacant(entry) = reached.entry(next) {
                    entry.insert(id);
                    queue.push_back(next);
                }
            }
        }
        let back = std::iter::successors(last, |id| (*id != first).then(|| reached[id]));
        let mut cycle: Vec<_> = back.collect();
        cycle.reverse();
        let waits = if is_certain {
            reached.into_keys().collect()
        } else {
            cycle.iter().copied().collect()
        };
        (!cycle.is_empty() && !self.is_one_call(&cycle)).then_some(Knot {
            cycle,
            waits,
            is_certain,
        })
    }

    /// The waits that hold up the ranks that `id` needs, and whether those are all that could help.
    fn successors(&self, id: WaitId) -> (Vec<WaitId>, bool) {
        let Wait { rank: (group, own), needs, .. } = self.wait(id);
        let (mut successors, mut is_complete) = (Vec::new(), true);
        for &(peer, need) in needs {
            let Some(&(process, blocked)) = self.blocked.get(&(*group, peer)) else {
                is_complete = false;
                continue;
            };
            let waits = blocked.waits.iter().map(|&number| (process, number));
            let waits: Vec<_> = waits.filter(|id| self.waits.contains_key(id)).collect();
            let counterpart = match need {
                Need::ToSend => Some((*own, Need::ToReceive)),
                Need::ToReceive => Some((*own, Need::ToSend)),
                Need::Collective(_) => None,
            };
            let answers = |other: &Wait| {
                other.rank == (*group, peer)
                    && counterpart.is_some_and(|it| other.needs.contains(&it))
            };
            // Then it is the network that both wait for.
            if waits.iter().any(|&other| answers(self.wait(other))) {
                is_complete = false;
            } else {
                is_complete &= blocked.is_certain;
                successors.extend(waits);
            }
        }
        (successors, is_complete)
    }

    /// Plans are proved to be free of deadlock, so such a cycle too waits for the network.
    fn is_one_call(&self, cycle: &[WaitId]) -> bool {
        let call = |id: &WaitId| {
            let Wait { rank: (group, _), needs, .. } = self.wait(*id);
            (*group, needs.first().map(|need| need.1))
        };
        let first = call(&cycle[0]);
        matches!(first.1, Some(Need::Collective(_))) && cycle.iter().all(|id| call(id) == first)
    }
}
