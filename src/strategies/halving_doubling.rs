//! Recursive halving and doubling: the ring's bytes in a logarithmic number of steps.

use super::plan::Operand::Output;
use super::plan::{Builder, Span, Team, Terms};

/// How many of `size` ranks take part in the halving, and so how many chunks it needs.
pub fn core_size(size: usize) -> usize {
    1 << size.ilog2()
}

/// Ranks beyond the largest power of two hand their terms to a partner, and get the result back.
pub fn all_reduce(plan: &mut Builder, team: Team, whole: Span, terms: Terms) {
    let core = core_size(team.size());
    if team.me >= core {
        plan.copy(whole, terms.source, [team.peer(team.me - core)]);
        plan.copy(whole, team.peer(team.me - core), [Output]);
        return;
    }
    let extra = (team.me + core < team.size()).then(|| team.peer(team.me + core));
    let mut source = terms.source;
    if let Some(extra) = extra {
        plan.reduce(whole, [source, extra], [Output], false);
        source = Output;
    }

    // The aligned run of `count` chunks that holds the chunk of the rank at `position`.
    let part =
        |position: usize, count| Span { start: whole.start + position / count * count, count };
    let distances = (0..core.ilog2()).map(|level| 1 << level);
    for distance in distances.clone().rev() {
        let partner = team.me ^ distance;
        let completes = terms.completes && distance == 1;
        plan.copy(part(partner, distance), source, [team.peer(partner)]);
        plan.reduce(part(team.me, distance), [source, team.peer(partner)], [Output], completes);
        source = Output;
    }
    for distance in distances {
        let partner = team.me ^ distance;
        plan.copy(part(team.me, distance), Output, [team.peer(partner)]);
        plan.copy(part(partner, distance), team.peer(partner), [Output]);
    }
    plan.copy(whole, Output, extra);
}
