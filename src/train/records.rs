//! Optimizer records that mean the same in every process.
//!
//! Burn keys an optimizer's state by parameter ids, which are random. Between processes, and in a
//! sharded optimizer's files, each parameter's first position stands in for its id.

use std::collections::{HashMap, HashSet};

use burn::optim::OptimizerRecord;
use burn::store::RecordError;
use burn::tensor::Bytes;
use burn_pack::{Reader, Writer};

use super::parameters::Parameter;
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::group::values;
use crate::rank::Rank;

/// The entry of a file's metadata that lists the id at each position.
const IDS: &str = "ids";
/// The entry that says how many steps the optimizer has taken.
const STEPS: &str = "steps";

/// Leaves out the state of parameters that are no longer among `all`. Also that of empty ones,
/// since Burn cannot compute with an empty tensor from a record.
fn by_position(record: OptimizerRecord, all: &[Parameter]) -> Result<Writer, RecordError> {
    let filled = all.iter().enumerate().rev().filter(|(_, it)| it.length() > 0);
    let positions: HashMap<_, _> = filled.map(|(at, it)| (it.id.val(), at as u64)).collect();
    rekey(Reader::from_bytes(record.into_bytes()?)?, |id| positions.get(&id).copied())
}

/// The opposite of [`by_position`].
fn by_id(reader: Reader, ids: &[u64]) -> Result<OptimizerRecord, RecordError> {
    OptimizerRecord::from_bytes(rekey(reader, |at| ids.get(at as usize).copied())?.into_bytes()?)
}

fn ids(all: &[Parameter]) -> Vec<u64> {
    all.iter().map(|parameter| parameter.id.val()).collect()
}

pub fn to_file(
    record: OptimizerRecord,
    all: &[Parameter],
    steps: u64,
) -> Result<Bytes, RecordError> {
    let ids: Vec<_> = ids(all).iter().map(u64::to_string).collect();
    let writer = by_position(record, all)?.with_metadata(IDS, &ids.join(" "));
    Ok(writer.with_metadata(STEPS, &steps.to_string()).into_bytes()?)
}

/// A file without a step count still has state, so it counts as one step.
pub fn steps_of_file(bytes: Bytes) -> Result<u64, RecordError> {
    let reader = Reader::from_bytes(bytes)?;
    Ok(reader.metadata().get(STEPS).and_then(|steps| steps.parse().ok()).unwrap_or(1))
}

/// If the model has been loaded with its ids, the state is matched by id, so that a layer that has
/// been added or replaced since gets none. Otherwise it is matched by position.
pub fn from_file(bytes: Bytes, all: &[Parameter]) -> Result<OptimizerRecord, RecordError> {
    let (reader, current) = (Reader::from_bytes(bytes)?, ids(all));
    let saved = reader.metadata().get(IDS).into_iter().flat_map(|ids| ids.split(' '));
    let saved: Vec<u64> = saved.map_while(|id| id.parse().ok()).collect();
    let known: HashSet<_> = current.iter().collect();
    by_id(reader, if saved.iter().any(|id| known.contains(id)) { &saved } else { &current })
}

/// Every name in a record is a key, or a key and then `.field`.
fn rekey(reader: Reader, new_key: impl Fn(u64) -> Option<u64>) -> Result<Writer, RecordError> {
    let rename = |name: &str| {
        let (key, field) = name.split_at(name.find('.').unwrap_or(name.len()));
        Some(format!("{}{field}", new_key(key.parse().ok()?)?))
    };
    let (scalars, paths) = (reader.scalars().clone(), reader.metadata().clone());
    let mut tensors = Vec::new();
    for tensor in reader.into_tensors()? {
        let (name, dtype, shape, key, bytes) = tensor.into_parts()?;
        if let Some(name) = rename(&name) {
            tensors.push(burn_pack::Tensor::new(name, dtype, shape, key.and_then(&new_key), bytes));
        }
    }
    let mut writer = Writer::new(tensors);
    for (name, value) in scalars.iter().filter_map(|(name, value)| Some((rename(name)?, value))) {
        writer = writer.with_scalar(&name, *value);
    }
    for (name, path) in paths.iter().filter_map(|(name, path)| Some((rename(name)?, path))) {
        writer = writer.with_metadata(&name, path);
    }
    Ok(writer)
}

/// Gives every rank the record that `source` encodes.
pub fn broadcast<R>(
    comm: &Communicator,
    source: usize,
    encode: impl FnOnce() -> Result<Bytes, RecordError>,
    decode: impl FnOnce(Bytes) -> Result<R, RecordError>,
) -> Result<R> {
    let failed =
        |error| comm.endpoint.fail(CollectiveError::library("pass on the training state", error));
    let own = (comm.rank() == source).then(encode).transpose().map_err(failed)?;
    let bytes =
        values::broadcast_bytes(&comm.endpoint, own.map(|own| own.to_vec()), Rank::new(source))?;
    decode(Bytes::from_bytes_vec(bytes)).map_err(failed)
}

/// Gives every rank the optimizer's state of `source`, for its own parameters `all`.
pub fn broadcast_optimizer(
    comm: &Communicator,
    source: usize,
    all: &[Parameter],
    record: impl FnOnce() -> OptimizerRecord,
) -> Result<OptimizerRecord> {
    let encode = || Ok(by_position(record(), all)?.into_bytes()?);
    broadcast(comm, source, encode, |bytes| by_id(Reader::from_bytes(bytes)?, &ids(all)))
}
