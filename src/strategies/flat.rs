//! An all-reduce of one level, by any strategy: over the whole group, or between its hosts.

use super::choice::Strategy;
use super::plan::Operand::Output;
use super::plan::{Builder, Span, Team, Terms};
use super::tree::TreeNode;
use super::{direct, halving_doubling, ring};

/// How many chunks an all-reduce of `size` ranks needs, and how many its widest step spans.
pub fn shape(strategy: Strategy, size: usize) -> (usize, usize) {
    match strategy {
        Strategy::Ring | Strategy::TwoShot => (size, 1),
        Strategy::HalvingDoubling if size.is_power_of_two() => (size, size.div_ceil(2)),
        Strategy::HalvingDoubling => [halving_doubling::core_size(size); 2].into(),
        Strategy::OneShot | Strategy::Centralized | Strategy::Tree(_) => (1, 1),
        Strategy::Auto | Strategy::Hierarchical => unreachable!("the selector replaces these"),
    }
}

pub fn all_reduce(plan: &mut Builder, team: Team, strategy: Strategy, span: Span, terms: Terms) {
    let shares: Vec<_> = span.chunks().map(Span::chunk).collect();
    match strategy {
        _ if team.size() == 1 => plan.reduce(span, [terms.source], [Output], terms.completes),
        Strategy::Ring => ring::all_reduce(plan, team, &shares, terms),
        Strategy::HalvingDoubling => halving_doubling::all_reduce(plan, team, span, terms),
        Strategy::OneShot => direct::one_shot(plan, team, span, terms),
        Strategy::TwoShot => direct::two_shot(plan, team, &shares, terms),
        _ => TreeNode::new(team, 0, strategy).all_reduce(plan, span, terms),
    }
}
