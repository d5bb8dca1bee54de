//! All data connections of a job, for what must go on while their ranks do not look.
//!
//! A send returns once the system has the data. If the sender then exits, the system gives up on a
//! busy receiver after some minutes, or at once if a container ends. So the receiver's process takes
//! in whatever a rank that has left has sent, and the sender waits for that before it exits.

use std::net::Shutdown;
use std::sync::Arc;

use parking_lot::Mutex;

use super::stream::Inlet;
use super::tcp_state::TcpState;
use crate::rank::Rank;

struct Entry {
    /// The group, and the rank at the other end.
    peer: (u64, Rank),
    inlet: Arc<Inlet>,
    is_draining: bool,
    /// Whether a group of the job has failed since it was opened.
    has_seen_failure: bool,
}

#[derive(Default)]
pub(crate) struct DataSockets {
    entries: Mutex<Vec<Entry>>,
}

impl DataSockets {
    pub(super) fn add(&self, peer: (u64, Rank), inlet: Arc<Inlet>) {
        self.entries.lock().push(Entry {
            peer,
            inlet,
            is_draining: false,
            has_seen_failure: false,
        });
    }

    pub fn note_departure(&self, group: u64, rank: Rank) {
        let mut entries = self.entries.lock();
        entries
            .iter_mut()
            .filter(|it| it.peer == (group, rank))
            .for_each(|it| it.is_draining = true);
    }

    pub fn note_failure(&self) {
        self.entries.lock().iter_mut().for_each(|entry| entry.has_seen_failure = true);
    }

    /// Takes in what ranks that have left are sending, and closes connections that no link has any
    /// more. Returns whether data has come.
    pub fn tend(&self) -> bool {
        let mut has_moved = false;
        self.entries.lock().retain_mut(|Entry { inlet, is_draining, .. }| {
            if Arc::strong_count(inlet) == 1 {
                // The other side may be waiting in the same way.
                has_moved |= inlet.discard();
                let is_delivering = is_delivering(inlet);
                // The other side sees the end after the data.
                let _ = inlet.socket.shutdown(Shutdown::Write);
                return is_delivering;
            } else if *is_draining {
                let drained = inlet.drain();
                has_moved |= drained.as_ref().is_ok_and(|&bytes| bytes > 0);
                *is_draining = drained.is_ok();
            }
            true
        });
        has_moved
    }

    /// Without `after_failure`, connections that have seen one do not count.
    pub fn is_delivering(&self, after_failure: bool) -> bool {
        let counts = |entry: &&Entry| after_failure || !entry.has_seen_failure;
        self.entries.lock().iter().filter(counts).any(|entry| is_delivering(&entry.inlet))
    }

    /// Whether nothing of `group` is on the network. Without a way to tell, it is not.
    pub fn is_quiet(&self, group: u64) -> bool {
        let is_quiet = |it: &Entry| TcpState::of(&it.inlet.socket).is_some_and(|it| it.is_quiet());
        self.entries.lock().iter().filter(|entry| entry.peer.0 == group).all(is_quiet)
    }
}

fn is_delivering(inlet: &Inlet) -> bool {
    TcpState::of(&inlet.socket).is_some_and(|state| state.is_delivering())
}
