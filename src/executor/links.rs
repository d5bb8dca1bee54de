//! A rank's links, and which of them leads to each peer.

use std::time::Duration;

use crate::link::{Link, LinkError};
use crate::rank::Rank;

/// What went wrong, and on the way to whom.
pub type Failure = (Rank, LinkError);

pub(crate) struct Links {
    links: Vec<Box<dyn Link>>,
    /// An index into `links` for every rank.
    routes: Vec<u8>,
    unopened: Vec<Rank>,
}

impl Links {
    pub fn new(group_size: usize) -> Self {
        Self { links: Vec::new(), routes: vec![0; group_size], unopened: Vec::new() }
    }

    /// Makes `link` the way to `peers`, in place of any earlier one.
    pub fn add(&mut self, link: impl Link + 'static, peers: impl IntoIterator<Item = Rank>) {
        peers.into_iter().for_each(|peer| self.routes[peer.index()] = self.links.len() as u8);
        self.links.push(Box::new(link));
    }

    #[inline]
    pub(super) fn to(&mut self, peer: Rank) -> &mut dyn Link {
        &mut *self.links[usize::from(self.routes[peer.index()])]
    }

    pub(super) fn need(&mut self, peers: impl Iterator<Item = Rank>) {
        self.unopened.extend(peers);
    }

    /// Opens all of a new plan's connections before its first step. Opening them on the way would
    /// make steps wait for each other in ways that the verifier has not seen.
    #[inline]
    pub(super) fn open(&mut self) -> Result<(), Failure> {
        while let Some(peer) = self.unopened.pop() {
            self.to(peer).open(peer).map_err(|error| (peer, error))?;
        }
        Ok(())
    }

    /// Returns a peer that must act before the call can end.
    #[inline]
    pub(super) fn settle(&mut self) -> Result<Option<Rank>, Failure> {
        self.links.iter_mut().try_fold(None, |awaited, link| Ok(link.settle()?.or(awaited)))
    }

    /// Keeps queued data moving while a step waits for something else.
    #[inline]
    pub(super) fn push_backlog(&mut self) -> Result<(), Failure> {
        let mut behind = self.links.iter_mut().filter(|link| link.has_backlog());
        behind.try_for_each(|link| link.settle().map(drop))
    }

    pub(super) fn sleep(&mut self, peer: Rank, limit: Duration) {
        // Only one link can wake the thread, so the sleep is short while another has data queued.
        const NAP: Duration = Duration::from_millis(1);
        let route = usize::from(self.routes[peer.index()]);
        let others_busy =
            self.links.iter().enumerate().any(|(at, link)| at != route && link.has_backlog());
        self.links[route].sleep(peer, if others_busy { limit.min(NAP) } else { limit });
    }

    /// After this, no peer touches the caller's memory.
    pub(super) fn close(&mut self) {
        self.links.iter_mut().for_each(|link| link.withdraw());
        self.links.iter_mut().for_each(|link| link.reclaim());
    }
}
