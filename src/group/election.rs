//! How the survivors of a group decide who goes on. No sockets and no clock.
//!
//! Each asks all others for their [`NodeStatus`]. The first that answers leads: it checks the quorum,
//! and proposes a new meeting to the rest. Two groups can never both go on, since each needs either
//! a majority, or proof that all others are dead.

use serde::{Deserialize, Serialize};

/// What a node says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum NodeStatus {
    /// Alive, and yet to ask for a new group.
    Busy,
    /// With `in_doubt`, an earlier attempt may have started without this node hearing of it.
    Ready {
        in_doubt: bool,
    },
    Proposing(Proposal),
    /// In the group that this attempt formed.
    Moved(u64),
    /// Nothing listens at its port: its process has ended, or it has left.
    Gone,
    /// Stopped, cut off or too slow. It may be alive, and in another group.
    Silent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub attempt: u64,
    pub nodes: Vec<usize>,
    /// Of the leader's own orchestrator, if the job's meeting point is gone.
    pub port: Option<u16>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Decision {
    Wait,
    Lead(Vec<usize>),
    Follow(usize, Proposal),
    /// The others have gone on without this node.
    Excluded,
    NoQuorum,
}

pub(crate) fn decide(own: usize, view: &[NodeStatus]) -> Decision {
    use NodeStatus::*;
    let present =
        Vec::from_iter((0..view.len()).filter(|&node| !matches!(view[node], Gone | Silent)));
    if view.iter().any(|status| matches!(status, Moved(_))) {
        return Decision::Excluded;
    } else if present[0] != own {
        return match &view[present[0]] {
            Proposing(proposal) if proposal.nodes.contains(&own) => {
                Decision::Follow(present[0], proposal.clone())
            }
            _ => Decision::Wait,
        };
    } else if view.contains(&Busy) {
        return Decision::Wait;
    }
    // Of two equal halves, the one with the first node counts as the larger.
    let is_majority = 2 * present.len() + usize::from(own == 0) > view.len();
    let is_sure = present.iter().all(|&node| view[node] == Ready { in_doubt: false });
    if !view.contains(&Silent) || is_majority && is_sure {
        Decision::Lead(present)
    } else {
        Decision::NoQuorum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every way to put each of up to 6 nodes on one side, on the other, or among the dead.
    #[test]
    fn no_split_lets_both_sides_go_on() {
        for (size, fates) in
            (1..=6).flat_map(|size| (0..3_usize.pow(size)).map(move |it| (size, it)))
        {
            let sides = Vec::from_iter((0..size).map(|node| fates / 3_usize.pow(node) % 3));
            let goes_on = |side: usize| {
                let view = sides.iter().map(|&other| match other {
                    2 => NodeStatus::Gone,
                    _ if other == side => NodeStatus::Ready { in_doubt: false },
                    _ => NodeStatus::Silent,
                });
                let leader = sides.iter().position(|&other| other == side);
                leader.is_some_and(|leader| {
                    matches!(decide(leader, &Vec::from_iter(view)), Decision::Lead(_))
                })
            };
            assert!(!(goes_on(0) && goes_on(1)), "{sides:?}");
            let is_whole = !sides.contains(&2) || !sides.contains(&1);
            assert!(!is_whole || !sides.contains(&0) || goes_on(0) || goes_on(1), "{sides:?}");
        }
    }

    #[test]
    fn a_node_in_doubt_needs_to_hear_from_all() {
        let view = |third| {
            [NodeStatus::Ready { in_doubt: false }, NodeStatus::Ready { in_doubt: true }, third]
        };
        assert_eq!(decide(0, &view(NodeStatus::Silent)), Decision::NoQuorum);
        assert_eq!(decide(0, &view(NodeStatus::Gone)), Decision::Lead(vec![0, 1]));
        assert_eq!(decide(0, &view(NodeStatus::Moved(7))), Decision::Excluded);
    }
}
