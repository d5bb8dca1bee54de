//! Collectives on any `serde` value.
//!
//! Values travel as MessagePack, which describes itself and so suits every `serde` type. A first
//! call carries the length and the start; most values are short enough to need no second.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::Buffer;
use super::messages::Exchange;
use super::{Communicator, Counts};
use crate::element::ReduceOperation;
use crate::error::{CollectiveError, Result};
use crate::signature::{Collective, Signature};
use crate::strategies::Pattern;

/// The longest encoding that is accepted.
const LARGEST_VALUE: usize = 1 << 30;
/// An all-gather connects every pair of ranks. In a larger group the openings are laid over each
/// other by an all-reduce, which has trees.
const LARGEST_MESH: usize = 8;
const LENGTH: usize = size_of::<u32>();
const START: usize = 124;

/// A value's length, and as much of it as fits.
type Opening = [u8; LENGTH + START];

/// What the opening does not hold.
fn rest(encoded: &[u8]) -> &[u8] {
    encoded.get(START..).unwrap_or_default()
}

impl Communicator {
    /// Gives every rank the value that `root` passes. The others pass `None`, or a value that is
    /// ignored.
    ///
    /// ```
    /// # let comm = burn_ccl::Communicator::from_env()?;
    /// let name = (comm.rank() == 0).then(|| String::from("run 7"));
    /// assert_eq!(comm.broadcast_value(name.as_ref(), 0)?, "run 7");
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Result<T> {
        self.announce(Signature::new(Collective::Broadcast), value, root)
    }

    /// Gives every rank all ranks' values, in rank order.
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.share(Signature::new(Collective::AllGather), value)
    }

    /// Gives every rank the bytes of `root`, however many they are.
    pub(crate) fn broadcast_bytes(&self, own: Option<&[u8]>, root: usize) -> Result<Vec<u8>> {
        let length = self.broadcast_value(own.map(<[u8]>::len).as_ref(), root)?;
        let no_memory = |()| {
            self.abort(CollectiveError::system(format!("allocate {length} bytes"), "out of memory"))
        };
        let mut bytes = bytemuck::try_zeroed_vec(length).map_err(no_memory)?;
        self.broadcast((own.unwrap_or_default(), &mut bytes[..]), root).map(|()| bytes)
    }

    /// Broadcasts a value as part of the call that `signature` names.
    pub(crate) fn announce<T: Serialize + DeserializeOwned>(
        &self,
        signature: Signature,
        value: Option<&T>,
        root: usize,
    ) -> Result<T> {
        let (mut opening, encoded) = match value.filter(|_| self.rank() == root) {
            Some(value) => self.encode(value)?,
            None if self.rank() == root => {
                return Err(self.invalid("it is the root, but has nothing to send"));
            }
            None => ([0; _], Vec::new()),
        };
        let broadcast = |signature, bytes: &mut [u8]| {
            bytes.lend(self, |view| self.broadcast_view(signature, view, root))
        };
        broadcast(signature.preamble(), &mut opening)?;
        let mut encoded = if self.rank() == root { encoded } else { self.reopen(&opening, root)? };
        if encoded.len() > START {
            broadcast(signature, &mut encoded[START..])?;
        }
        self.decode(&encoded, root)
    }

    /// All-gathers a value as part of the call that `signature` names.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(
        &self,
        signature: Signature,
        value: &T,
    ) -> Result<Vec<T>> {
        let gather = |signature, own: &[u8], all: &mut [u8], counts| {
            (own, all)
                .lend(self, |view| self.run_blocks(signature, Pattern::AllGather, view, counts))
        };
        let (opening, encoded) = self.encode(value)?;
        let mut openings = vec![[0; _]; self.size()];
        openings[self.rank()] = opening;
        let all = openings.as_flattened_mut();
        if self.size() > LARGEST_MESH && signature.op().is_none() {
            let signature = signature.preamble().with_op(ReduceOperation::Max);
            all.lend(self, |view| self.all_reduce_fused(signature, view))?;
        } else {
            gather(signature.preamble(), &opening, all, Counts::Even)?;
        }

        let values = openings.iter().enumerate().map(|(rank, opening)| self.reopen(opening, rank));
        let mut values = values.collect::<Result<Vec<_>>>()?;
        let counts: Vec<_> = values.iter().map(|value| rest(value).len()).collect();
        let mut rests = vec![0; counts.iter().sum()];
        if !rests.is_empty() {
            gather(signature, rest(&encoded), &mut rests, Counts::PerRank(&counts))?;
        }
        let mut rests = &rests[..];
        for value in values.iter_mut().filter(|value| value.len() > START) {
            let rest = rests.split_off(..value.len() - START).expect("they were counted");
            value[START..].copy_from_slice(rest);
        }
        values.iter().enumerate().map(|(rank, value)| self.decode(value, rank)).collect()
    }

    fn encode<T: Serialize>(&self, value: &T) -> Result<(Opening, Vec<u8>)> {
        let encoded = rmp_serde::to_vec_named(value)
            .map_err(|error| self.invalid(format!("its value cannot be encoded: {error}")))?;
        if encoded.len() > LARGEST_VALUE {
            return Err(
                self.invalid("its value takes more than 1 GiB; send it as a slice or a tensor")
            );
        }
        let (mut opening, start) = ([0; _], &encoded[..encoded.len().min(START)]);
        opening[..LENGTH].copy_from_slice(&(encoded.len() as u32).to_le_bytes());
        opening[LENGTH..][..start.len()].copy_from_slice(start);
        Ok((opening, encoded))
    }

    /// Room for the whole value, with its start filled in.
    fn reopen(&self, opening: &Opening, sender: usize) -> Result<Vec<u8>> {
        let (length, start) =
            opening.split_first_chunk::<LENGTH>().expect("an opening has a length");
        let length = u32::from_le_bytes(*length) as usize;
        if length > LARGEST_VALUE {
            return Err(self.invalid(format!("rank {sender} announced a value of more than 1 GiB")));
        }
        let mut encoded = vec![0; length];
        encoded[..length.min(START)].copy_from_slice(&start[..length.min(START)]);
        Ok(encoded)
    }

    fn decode<T: DeserializeOwned>(&self, encoded: &[u8], sender: usize) -> Result<T> {
        rmp_serde::from_slice(encoded).map_err(|error| {
            self.invalid(format!(
                "it expects a {}, but rank {sender} sent something else: {error}",
                std::any::type_name::<T>()
            ))
        })
    }
}

impl Exchange<'_> {
    /// Sends `value` if there is one, and receives one if there is a source.
    pub fn swap_values<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: Signature,
        value: Option<&T>,
    ) -> Result<Option<T>> {
        let (comm, preamble) = (self.comm, signature.preamble());
        let sent = value.map(|value| comm.encode(value)).transpose()?;
        let mut opening = [0; _];
        self.run(
            sent.as_ref().map(|(opening, _)| (preamble, &opening[..])),
            Some((preamble, &mut opening[..])),
        )?;

        let mut encoded = self.source().map(|from| comm.reopen(&opening, from)).transpose()?;
        let rest_sent =
            sent.as_ref().map(|(_, encoded)| rest(encoded)).filter(|rest| !rest.is_empty());
        let rest_coming = encoded
            .as_mut()
            .and_then(|encoded| encoded.get_mut(START..))
            .filter(|rest| !rest.is_empty());
        self.run(
            rest_sent.map(|rest| (signature, rest)),
            rest_coming.map(|rest| (signature, rest)),
        )?;
        encoded.zip(self.source()).map(|(encoded, from)| comm.decode(&encoded, from)).transpose()
    }
}
