//! The ring: each share travels once around, from neighbour to neighbour.
//!
//! `shares[i]` belongs to the rank at position `i`. There may be fewer shares than ranks.

use super::plan::Operand::Output;
use super::plan::{Builder, Operand, Span, Team, Terms};

/// The shares that pass this rank, each with the ranks that it comes from and goes to. A share
/// starts `lead` positions after its owner.
fn hops(
    team: Team,
    shares: &[Span],
    lead: usize,
) -> impl Iterator<Item = (Span, Option<Operand>, Option<Operand>)> {
    let size = team.size();
    (0..size).filter_map(move |hop| {
        let share = *shares.get((team.me + 2 * size - lead - hop) % size)?;
        let previous = (hop > 0).then(|| team.peer(team.me + size - 1));
        let next = (hop < size - 1).then(|| team.peer(team.me + 1));
        Some((share, previous, next))
    })
}

/// A share starts just after its owner, and gains a term at each rank until it reaches the owner.
pub fn reduce_scatter(plan: &mut Builder, team: Team, shares: &[Span], terms: Terms) {
    for (share, previous, next) in hops(team, shares, 1) {
        let sources = previous.into_iter().chain([terms.source]);
        plan.reduce(share, sources, [next.unwrap_or(Output)], terms.completes && next.is_none());
    }
}

/// A share starts at its owner, and leaves a copy at each rank.
pub fn all_gather(plan: &mut Builder, team: Team, shares: &[Span], source: Operand) {
    for (share, previous, next) in hops(team, shares, 0) {
        plan.copy(share, previous.unwrap_or(source), [Output].into_iter().chain(next));
    }
}

pub fn all_reduce(plan: &mut Builder, team: Team, shares: &[Span], terms: Terms) {
    reduce_scatter(plan, team, shares, terms);
    all_gather(plan, team, shares, Output);
}
