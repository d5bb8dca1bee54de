//! Strategies in which data goes straight to the rank that needs it.
//!
//! `shares[i]` belongs to the rank at position `i`. There may be fewer shares than ranks.

use super::plan::Operand::{Input, Loan, Output, Peer, Reply};
use super::plan::{Builder, Operand, Span, Team, Terms};
use crate::rank::Rank;

/// Every rank's term, in the same order on every rank so that floats round alike.
fn all_terms(team: Team, own: Operand) -> impl Iterator<Item = Operand> {
    (0..team.size()).map(move |at| if at == team.me { own } else { team.peer(at) })
}

fn owners(team: Team, shares: &[Span]) -> impl DoubleEndedIterator<Item = (Rank, Span)> {
    team.others().filter_map(move |at| Some((team.ranks[at], *shares.get(at)?)))
}

/// Sends each share to its owner as the operand that `send` makes. The owner reduces it into
/// `results`.
fn reduce_shares(
    plan: &mut Builder,
    team: Team,
    shares: &[Span],
    terms: Terms,
    send: fn(Rank) -> Operand,
    results: impl IntoIterator<Item = Operand>,
) {
    for (owner, share) in owners(team, shares) {
        plan.copy(share, terms.source, [send(owner)]);
    }
    if let Some(&own) = shares.get(team.me) {
        plan.reduce(own, all_terms(team, terms.source), results, terms.completes);
    }
}

fn collect(plan: &mut Builder, team: Team, shares: &[Span], receive: fn(Rank) -> Operand) {
    for (owner, share) in owners(team, shares).rev() {
        plan.copy(share, receive(owner), [Output]);
    }
}

pub fn reduce_scatter(plan: &mut Builder, team: Team, shares: &[Span], terms: Terms) {
    reduce_shares(plan, team, shares, terms, Peer, [Output]);
}

pub fn all_gather(plan: &mut Builder, team: Team, shares: &[Span], source: Operand) {
    if let Some(&own) = shares.get(team.me) {
        plan.copy(own, source, [Output].into_iter().chain(team.others().map(|at| team.peer(at))));
    }
    collect(plan, team, shares, Peer);
}

pub fn one_shot(plan: &mut Builder, team: Team, span: Span, terms: Terms) {
    plan.copy(span, terms.source, team.others().map(|at| team.peer(at)));
    plan.reduce(span, all_terms(team, terms.source), [Output], terms.completes);
}

/// A reduce-scatter whose replies are the all-gather.
pub fn two_shot(plan: &mut Builder, team: Team, shares: &[Span], terms: Terms) {
    let replies = team.others().map(|at| Reply(team.ranks[at]));
    reduce_shares(plan, team, shares, terms, Loan, [Output].into_iter().chain(replies));
    collect(plan, team, shares, Loan);
}

/// A reduce-scatter whose results go to the root.
pub fn two_shot_reduce(plan: &mut Builder, team: Team, shares: &[Span], root: Rank) {
    let is_root = team.ranks[team.me] == root;
    let result = if is_root { Output } else { Peer(root) };
    reduce_shares(plan, team, shares, Terms::WHOLE, Peer, [result]);
    if is_root {
        collect(plan, team, shares, Peer);
    }
}

pub fn all_to_all(plan: &mut Builder, team: Team, blocks: &[Span]) {
    scatter_blocks(plan, team, blocks);
    collect(plan, team, blocks, Peer);
}

fn scatter_blocks(plan: &mut Builder, team: Team, blocks: &[Span]) {
    for (owner, block) in owners(team, blocks) {
        plan.copy(block, Input, [Peer(owner)]);
    }
    plan.copy(blocks[team.me], Input, [Output]);
}

pub fn scatter(plan: &mut Builder, team: Team, blocks: &[Span], root: Rank) {
    if team.ranks[team.me] == root {
        scatter_blocks(plan, team, blocks);
    } else {
        plan.copy(blocks[team.me], Peer(root), [Output]);
    }
}

pub fn gather(plan: &mut Builder, team: Team, blocks: &[Span], root: Rank) {
    if team.ranks[team.me] == root {
        plan.copy(blocks[team.me], Input, [Output]);
        collect(plan, team, blocks, Peer);
    } else {
        plan.copy(blocks[team.me], Input, [Peer(root)]);
    }
}
