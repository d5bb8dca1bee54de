//! How the survivors of a group decide who goes on. No sockets and no clock.
//!
//! Each asks all others for their [`Standing`]. The first that answers leads: it checks the quorum,
//! and summons the rest to a new meeting. Two groups can never both go on, since each needs either
//! a majority, or proof that all others are dead.

use serde::{Deserialize, Serialize};

/// What a node says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// Alive, and yet to ask for a new group.
    #[default]
    Busy,
    /// With `in_doubt`, an earlier attempt may have started without this node hearing of it.
    Ready {
        in_doubt: bool,
    },
    Calling(Summons),
    /// In the group that this attempt formed.
    Moved(u64),
    /// Nothing listens at its port: its process has ended, or it has left.
    Gone,
    /// Stopped, cut off or out of patience. It may be alive, and in another group.
    Silent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summons {
    pub attempt: u64,
    pub nodes: Vec<usize>,
    /// Of the leader's own orchestrator, if the job's meeting point is no more.
    pub port: Option<u16>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Decision {
    Wait,
    Lead(Vec<usize>),
    Follow(usize, Summons),
    /// The others have gone on without this node.
    Excluded,
    NoQuorum,
}

pub(crate) fn decide(own: usize, view: &[Standing]) -> Decision {
    use Standing::*;
    let present =
        Vec::from_iter((0..view.len()).filter(|&node| !matches!(view[node], Gone | Silent)));
    if view.iter().any(|standing| matches!(standing, Moved(_))) {
        return Decision::Excluded;
    } else if present[0] != own {
        return match &view[present[0]] {
            Calling(summons) if summons.nodes.contains(&own) => {
                Decision::Follow(present[0], summons.clone())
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

    /// Every way to put each of up to 6 nodes on one side, on the other, or in the grave.
    #[test]
    fn no_split_lets_both_sides_go_on() {
        for (size, fates) in
            (1..=6).flat_map(|size| (0..3_usize.pow(size)).map(move |it| (size, it)))
        {
            let sides = Vec::from_iter((0..size).map(|node| fates / 3_usize.pow(node) % 3));
            let goes_on = |side: usize| {
                let view = sides.iter().map(|&other| match other {
                    2 => Standing::Gone,
                    _ if other == side => Standing::Ready { in_doubt: false },
                    _ => Standing::Silent,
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
            [Standing::Ready { in_doubt: false }, Standing::Ready { in_doubt: true }, third]
        };
        assert_eq!(decide(0, &view(Standing::Silent)), Decision::NoQuorum);
        assert_eq!(decide(0, &view(Standing::Gone)), Decision::Lead(vec![0, 1]));
        assert_eq!(decide(0, &view(Standing::Moved(7))), Decision::Excluded);
    }
}
