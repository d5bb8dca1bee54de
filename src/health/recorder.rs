//! A rank's last calls: written by the rank without a lock, and read by any thread.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::signature::{Signature, digest};

/// A rank's collective calls are numbered from 1.
pub(crate) type CallNumber = u64;

const DEPTH: u64 = 64;

pub(crate) struct Recorder {
    calls: AtomicU64,
    ended: AtomicU64,
    history: AtomicU64,
    entries: [[AtomicU64; 4]; DEPTH as usize],
}

impl Default for Recorder {
    fn default() -> Self {
        Self {
            calls: 0.into(),
            ended: 0.into(),
            history: 0.into(),
            entries: std::array::from_fn(|_| Default::default()),
        }
    }
}

impl Recorder {
    /// Notes the next call. Returns its number, and a digest of the calls before it. One thread at
    /// a time may call this.
    #[inline]
    pub fn record(&self, signature: Signature) -> (CallNumber, u32) {
        let (words, history) =
            (bytemuck::cast::<_, [u64; 4]>(signature), self.history.load(Relaxed));
        self.history.store(digest([history].into_iter().chain(words)), Relaxed);
        let call = self.calls.load(Relaxed) + 1;
        // A reader that sees a word of the new entry then also sees that the old one is stale.
        fence(Release);
        for (slot, word) in self.entry(call).iter().zip(words) {
            slot.store(word, Relaxed);
        }
        self.calls.store(call, Release);
        (call, (history >> 32) as u32)
    }

    #[inline]
    pub fn end(&self, call: CallNumber) {
        self.ended.store(call, Relaxed);
    }

    /// The number of the last call that has ended.
    pub fn ended(&self) -> CallNumber {
        self.ended.load(Relaxed)
    }

    pub fn is_in_call(&self) -> bool {
        self.ended() < self.calls()
    }

    pub fn calls(&self) -> CallNumber {
        self.calls.load(Acquire)
    }

    /// `None` if the rank has not made that call yet, or made it too long ago.
    pub fn get(&self, call: CallNumber) -> Option<Signature> {
        if call == 0 || call > self.calls() {
            return None;
        }
        let words = self.entry(call).each_ref().map(|slot| slot.load(Relaxed));
        fence(Acquire);
        (self.calls() - call < DEPTH - 1).then(|| bytemuck::cast(words))
    }

    fn entry(&self, call: CallNumber) -> &[AtomicU64; 4] {
        &self.entries[(call % DEPTH) as usize]
    }
}
