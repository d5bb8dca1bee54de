//! Trees of any arity. The centralized strategy is the tree whose root has every rank as a child.

use super::choice::Strategy;
use super::plan::Operand::Output;
use super::plan::{Builder, Operand, Span, Team, Terms};

/// One rank's neighbours in a tree.
pub struct TreeNode {
    pub parent: Option<Operand>,
    pub children: Vec<Operand>,
}

impl TreeNode {
    /// The tree is filled level by level, starting from the rank at position `root`.
    pub fn new(team: Team, root: usize, strategy: Strategy) -> Self {
        let size = team.size();
        let arity = match strategy {
            Strategy::Tree(arity) => size.min(arity as usize),
            _ => size,
        };
        let index = (team.me + size - root) % size;
        let peer = |index| team.peer(index + root);
        Self {
            parent: index.checked_sub(1).map(|before| peer(before / arity)),
            children: (index * arity + 1..size).take(arity).map(peer).collect(),
        }
    }

    /// Makes `subtree`, of which this rank is the root, part of this tree.
    pub fn graft(mut self, subtree: Self) -> Self {
        self.children.extend(subtree.children);
        self
    }

    pub fn reduce(&self, plan: &mut Builder, span: Span, terms: Terms) {
        let sources = [terms.source].into_iter().chain(self.children.iter().copied());
        let completes = terms.completes && self.parent.is_none();
        plan.reduce(span, sources, [self.parent.unwrap_or(Output)], completes);
    }

    pub fn broadcast(&self, plan: &mut Builder, span: Span, source: Operand) {
        let destinations = [Output].into_iter().chain(self.children.iter().copied());
        plan.copy(span, self.parent.unwrap_or(source), destinations);
    }

    pub fn all_reduce(&self, plan: &mut Builder, span: Span, terms: Terms) {
        self.reduce(plan, span, terms);
        self.broadcast(plan, span, Output);
    }

    /// The root hears that every rank is in the same call.
    pub fn signal_up(&self, plan: &mut Builder) {
        plan.signal(self.children.iter().copied(), self.parent);
    }

    /// Every rank hears that the root has got this far.
    pub fn signal_down(&self, plan: &mut Builder) {
        plan.signal(self.parent, self.children.iter().copied());
    }
}
