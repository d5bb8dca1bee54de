//! What the executor asks of a link. A link lends memory, never blocks, and keeps each pair's
//! messages in order.

use std::io;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::rank::Rank;
use crate::signature::Signature;

/// How many messages a link holds for one peer.
pub(crate) const DEPTH: usize = 8;

/// The most connections that a pair may have for its collectives.
pub(crate) const MAX_CHANNELS: usize = 16;

/// The largest message in a group of `size` ranks. It shrinks as the group grows, which bounds the
/// memory that a rank's links take.
pub(crate) fn largest_message(size: usize) -> usize {
    ((2 << 20) / size.next_power_of_two()).clamp(32 << 10, 512 << 10)
}

/// The header of a message. The receiver checks every field against what it expects.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    /// The low half of the call's number.
    pub call: u32,
    /// A digest of the earlier calls. It reveals a mismatch in one of those to a rank that only
    /// sent in it, and so had nothing to compare.
    pub history: u32,
    pub bytes: u32,
    pub signature: Signature,
}

/// Point-to-point messages have a queue of their own, so that they can overtake collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) enum Queue {
    /// With the number of the channel.
    Collectives(u8),
    Messages,
}

/// The part that a message plays in its plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Plain,
    Loan,
    Reply,
}

pub(crate) struct Outgoing<'a> {
    pub envelope: &'a Envelope,
    pub role: Role,
    /// Set if the peer may use the caller's own memory in place of a copy.
    pub zero_copy: Option<ZeroCopy>,
    /// The offset of the caller's data within a cache line. A copy is fastest if its destination
    /// has the same offset.
    pub skew: usize,
}

/// Memory that its owner leaves alone until [`Link::settle`] or [`Link::reclaim`].
#[derive(Clone, Copy)]
pub(crate) struct ZeroCopy {
    /// Holds the payload from the message's commit on.
    pub payload: *const u8,
    /// Where the reply to a loan belongs.
    pub reply: *mut u8,
}

/// A payload that has arrived.
pub(crate) struct Incoming {
    pub payload: *const u8,
    /// Whether it lies in the memory of another process, which may take that back at any moment.
    /// What is read from there counts only once [`Link::confirm`] has succeeded.
    pub is_revocable: bool,
}

impl Incoming {
    pub fn stable(payload: *const u8) -> Self {
        Self { payload, is_revocable: false }
    }
}

#[derive(Debug)]
pub(crate) enum LinkError {
    /// The peer is in another call.
    Unexpected(Envelope),
    /// The peer is gone, or sent something that no rank would.
    Broken(String),
    /// This process lacks descriptors or memory for a connection, which is no fault of the peer's.
    Exhausted(io::Error),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

pub(crate) type LinkResult<T> = Result<T, LinkError>;

/// What a link can tell of a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Presence {
    /// Its end would show, in order with the data.
    Connected,
    /// Its end would not show.
    Unconnected,
    /// Nothing more will come from it, beyond what is here already.
    Gone,
}

/// One rank's end of its connections to some peers.
///
/// A step first waits until all its messages have [`arrived`](Self::arrived) and all its peers
/// have room. It then peeks, reserves, computes, confirms, commits and releases without waiting
/// again.
pub(crate) trait Link: Send {
    /// Prepares for traffic with `peer`, before any step needs it.
    fn open(&mut self, _peer: Rank) -> LinkResult<()> {
        Ok(())
    }

    fn has_room(&mut self, peer: Rank, role: Role) -> LinkResult<bool>;

    /// Whether the next message, or with [`Role::Loan`] the next reply, is there in full.
    ///
    /// # Safety
    ///
    /// `landing` is the payload's final destination, and the link may write it there at once. It
    /// must be writable for `expected.bytes`, and the same each time until the message is released.
    unsafe fn arrived(
        &mut self,
        peer: Rank,
        role: Role,
        expected: &Envelope,
        landing: Option<*mut u8>,
    ) -> LinkResult<bool>;

    /// The next message's envelope, for a receiver that cannot know it in advance.
    fn envelope(&mut self, _peer: Rank) -> LinkResult<Option<Envelope>> {
        Ok(None)
    }

    /// The payload that has arrived, readable until it is released.
    fn peek(&mut self, peer: Rank, role: Role) -> LinkResult<Incoming>;

    /// Where the step must write the payload, if this link needs one more copy of it. The step may
    /// read it back from there only if the role is plain: the peer may overwrite a loan or a reply.
    fn reserve(&mut self, _peer: Rank, _message: &Outgoing) -> LinkResult<Option<*mut u8>> {
        Ok(None)
    }

    /// Fails if `peer` may have taken back a revocable payload while the step was using it.
    fn confirm(&mut self, _peer: Rank) -> LinkResult<()> {
        Ok(())
    }

    /// Sends the reserved message.
    ///
    /// # Safety
    ///
    /// `payload` is readable for the envelope's length, unless [`reserve`](Self::reserve) gave a
    /// place for it. The memory in `message.zero_copy` is left alone as [`ZeroCopy`] requires.
    unsafe fn commit(
        &mut self,
        peer: Rank,
        message: &Outgoing,
        payload: *const u8,
    ) -> LinkResult<()>;

    fn release(&mut self, peer: Rank, role: Role);

    /// Pushes out what is queued. Returns a peer that must act before the call can end.
    fn settle(&mut self) -> Result<Option<Rank>, (Rank, LinkError)>;

    /// Whether queued data moves only while [`settle`](Self::settle) is being called.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Sleeps until `peer` may have acted, or for `limit`.
    fn sleep(&mut self, peer: Rank, limit: Duration);

    fn presence(&self, peer: Rank) -> Presence;

    /// Fails if the way to `peer` is cut. It may take a system call, so it is for long waits.
    fn check(&self, _peer: Rank) -> LinkResult<()> {
        Ok(())
    }

    /// Ends all traffic after a failure, and stops using any payload that was peeked at.
    fn withdraw(&mut self);

    /// After this no peer changes zero-copy memory, or relies on what it holds. All of the thread's
    /// links must have withdrawn.
    fn reclaim(&mut self) {}
}
