//! Calls on any `serde` value.
//!
//! Values travel as MessagePack, which describes itself and so suits every `serde` type. A first
//! call carries a header: the length and the first bytes. Most values need no second call.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::control;
use super::endpoint::Endpoint;
use super::messages::Part;
use crate::collective::Collective;
use crate::error::{CollectiveError, Result};
use crate::executor::{Blocks, Cut};
use crate::rank::Rank;
use crate::signature::Signature;

/// The longest encoding that is accepted.
const LARGEST_VALUE: usize = 1 << 30;
/// An all-gather connects every pair of ranks. A larger group gathers the headers by an all-reduce
/// of zeros around each, since that has trees.
const LARGEST_MESH: usize = 8;
const LENGTH: usize = size_of::<u32>();
/// How many bytes of the value fit the header.
const INLINE: usize = 124;

type Header = [u8; LENGTH + INLINE];

/// What the header does not hold.
fn tail(encoded: &[u8]) -> &[u8] {
    encoded.get(INLINE..).unwrap_or_default()
}

/// Gives every rank the value of `root`. `signature` must name the root.
pub(crate) fn broadcast<T: Serialize + DeserializeOwned>(
    endpoint: &Endpoint,
    signature: Signature,
    value: Option<&T>,
    root: Rank,
) -> Result<T> {
    let is_root = endpoint.rank() == root;
    let (mut header, mut encoded) = match value {
        _ if !is_root => ([0; _], Vec::new()),
        Some(value) => encode(endpoint, value)?,
        None => return Err(endpoint.invalid("it is the root, but has nothing to send")),
    };
    control::broadcast(endpoint, signature.announcing_sizes(), &mut header, root)?;
    if !is_root {
        encoded = make_room(endpoint, &header, root)?;
    }
    if encoded.len() > INLINE {
        control::broadcast(endpoint, signature, &mut encoded[INLINE..], root)?;
    }
    decode(endpoint, &encoded, root)
}

/// Gives every rank the bytes of `root`, however many they are.
pub(crate) fn broadcast_bytes(
    endpoint: &Endpoint,
    own: Option<Vec<u8>>,
    root: Rank,
) -> Result<Vec<u8>> {
    let signature = Signature::of(Collective::Broadcast(root.as_root()));
    let length = broadcast(endpoint, signature, own.as_ref().map(Vec::len).as_ref(), root)?;
    let no_memory =
        |()| endpoint.fail(CollectiveError::out_of_memory(format!("allocate {length} bytes")));
    let mut bytes = match own.filter(|_| endpoint.rank() == root) {
        Some(own) => own,
        None => bytemuck::try_zeroed_vec(length).map_err(no_memory)?,
    };
    control::broadcast(endpoint, signature, &mut bytes, root).map(|()| bytes)
}

/// Gives every rank all ranks' values, in rank order.
pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
    endpoint: &Endpoint,
    signature: Signature,
    value: &T,
) -> Result<Vec<T>> {
    let (header, encoded) = encode(endpoint, value)?;
    let headers = gather_headers(endpoint, signature.announcing_sizes(), header)?;
    let ranks = || Rank::all(endpoint.size());
    let values = ranks().zip(&headers).map(|(rank, header)| make_room(endpoint, header, rank));
    let mut values = values.collect::<Result<Vec<_>>>()?;
    if values.iter().any(|value| value.len() > INLINE) {
        values[endpoint.rank().index()] = encoded;
        gather_tails(endpoint, signature, &mut values)?;
    }
    ranks().zip(&values).map(|(rank, value)| decode(endpoint, value, rank)).collect()
}

fn gather_headers(endpoint: &Endpoint, signature: Signature, own: Header) -> Result<Vec<Header>> {
    // The all-reduce would replace the signature's operator, and hide a mismatch in that.
    if endpoint.size() <= LARGEST_MESH || signature.op().is_some() {
        return control::all_gather(endpoint, signature, own);
    }
    let mut headers = vec![[0; _]; endpoint.size()];
    headers[endpoint.rank().index()] = own;
    control::maximum(endpoint, signature, headers.as_flattened_mut()).map(|()| headers)
}

/// Completes the other ranks' values, which have their lengths already.
fn gather_tails(endpoint: &Endpoint, signature: Signature, values: &mut [Vec<u8>]) -> Result<()> {
    let (mut tails, mut offsets) = (Vec::new(), vec![0]);
    for value in &*values {
        tails.extend_from_slice(tail(value));
        offsets.push(tails.len());
    }
    let blocks = Blocks::Uneven(&offsets);
    let cut = Cut::Ragged { input: blocks, output: blocks, total: tails.len() };
    control::in_place(endpoint, signature, Collective::AllGather, cut, &mut tails)?;
    for (rank, value) in values.iter_mut().enumerate().filter(|(_, value)| value.len() > INLINE) {
        value[INLINE..].copy_from_slice(&tails[blocks.get(rank)]);
    }
    Ok(())
}

/// A value as the parts of a message.
pub(crate) struct Outgoing {
    header: Header,
    encoded: Vec<u8>,
}

impl Outgoing {
    pub fn new<T: Serialize>(endpoint: &Endpoint, value: &T) -> Result<Self> {
        encode(endpoint, value).map(|(header, encoded)| Self { header, encoded })
    }

    pub fn parts(&self, signature: Signature) -> impl Iterator<Item = Part<'_>> {
        let tail = Some(tail(&self.encoded)).filter(|tail| !tail.is_empty());
        let header = (signature.announcing_sizes(), &self.header[..]);
        [header].into_iter().chain(tail.map(|tail| (signature, tail)))
    }
}

/// Receives the parts of an [`Outgoing`].
pub(crate) struct Incoming<'a> {
    endpoint: &'a Endpoint,
    sender: Rank,
    header: Option<Header>,
    encoded: Option<Vec<u8>>,
}

impl<'a> Incoming<'a> {
    pub fn new(endpoint: &'a Endpoint, sender: Rank) -> Self {
        Self { endpoint, sender, header: None, encoded: None }
    }

    /// To be called once the last part has arrived. Returns whether another is due.
    pub fn needs_more(&mut self) -> Result<bool> {
        let Some(header) = &self.header else { return Ok(true) };
        if self.encoded.is_some() {
            return Ok(false);
        }
        let encoded = self.encoded.insert(make_room(self.endpoint, header, self.sender)?);
        Ok(encoded.len() > INLINE)
    }

    /// Where the part that is due belongs.
    pub fn next_part(&mut self, signature: Signature) -> (Signature, &mut [u8]) {
        match &mut self.encoded {
            None => (signature.announcing_sizes(), self.header.insert([0; _])),
            Some(encoded) => (signature, &mut encoded[INLINE..]),
        }
    }

    pub fn value<T: DeserializeOwned>(&self) -> Result<T> {
        decode(self.endpoint, self.encoded.as_deref().unwrap_or_default(), self.sender)
    }
}

fn encode<T: Serialize>(endpoint: &Endpoint, value: &T) -> Result<(Header, Vec<u8>)> {
    let encoded = rmp_serde::to_vec_named(value)
        .map_err(|error| endpoint.invalid(format!("its value cannot be encoded: {error}")))?;
    if encoded.len() > LARGEST_VALUE {
        let reason = "its value takes more than 1 GiB; send it as a slice or a tensor";
        return Err(endpoint.invalid(reason));
    }
    let (mut header, inline) = ([0; _], &encoded[..encoded.len().min(INLINE)]);
    header[..LENGTH].copy_from_slice(&(encoded.len() as u32).to_le_bytes());
    header[LENGTH..][..inline.len()].copy_from_slice(inline);
    Ok((header, encoded))
}

/// Room for the whole value, with the header's bytes filled in.
fn make_room(endpoint: &Endpoint, header: &Header, sender: Rank) -> Result<Vec<u8>> {
    let (length, inline) = header.split_first_chunk::<LENGTH>().expect("a header has a length");
    let length = u32::from_le_bytes(*length) as usize;
    if length > LARGEST_VALUE {
        return Err(endpoint.invalid(format!("{sender} announced a value of more than 1 GiB")));
    }
    let mut encoded = vec![0; length];
    encoded[..length.min(INLINE)].copy_from_slice(&inline[..length.min(INLINE)]);
    Ok(encoded)
}

fn decode<T: DeserializeOwned>(endpoint: &Endpoint, encoded: &[u8], sender: Rank) -> Result<T> {
    rmp_serde::from_slice(encoded).map_err(|error| {
        let expected = std::any::type_name::<T>();
        endpoint
            .invalid(format!("it expects a {expected}, but {sender} sent something else: {error}"))
    })
}
