//! The collectives in which the data is one block for each rank.

use smallvec::SmallVec;

use super::Communicator;
use super::buffer::View;
use super::whole::check_reducible;
use crate::collective::Collective;
use crate::element::{DataType, ReduceOperation};
use crate::error::{CollectiveError, Result};
use crate::executor::{Blocks, Buffers, CallSpec, Cut};
use crate::group::Endpoint;
use crate::signature::Signature;

/// How many elements each rank's block has. Blocks lie end to end, in rank order.
#[derive(Clone, Copy, Debug)]
pub enum Counts<'a> {
    /// All the same number.
    Even,
    /// One number for each rank. Every rank passes the same list.
    PerRank(&'a [usize]),
}

/// Where each block starts, and where the last one ends, in bytes.
type Offsets = SmallVec<usize, 65>;

/// An all-gather, a gather or a scatter.
pub fn transfer(
    comm: &Communicator,
    collective: Collective,
    view: View,
    counts: Counts,
) -> Result<()> {
    between_whole_and_block(comm, Signature::of(collective), collective, view, counts)
}

pub fn reduce_scatter(
    comm: &Communicator,
    view: View,
    op: ReduceOperation,
    counts: Counts,
) -> Result<()> {
    check_reducible(&comm.endpoint, view.data_type)?;
    let signature = Signature::of(Collective::ReduceScatter).with_op(op);
    between_whole_and_block(comm, signature, Collective::ReduceScatter, view, counts)
}

/// Runs a collective in which one buffer is the whole, and the other this rank's block.
pub fn between_whole_and_block(
    comm: &Communicator,
    mut signature: Signature,
    collective: Collective,
    view: View,
    counts: Counts,
) -> Result<()> {
    let (endpoint, check) = (&*comm.endpoint, Lengths::of(comm, &view));
    let gathers = matches!(collective, Collective::AllGather | Collective::Gather(_));
    let has_whole = collective.root().is_none_or(|root| root == endpoint.rank());
    let (whole, own) =
        if gathers { (check.output, check.input) } else { (check.input, check.output) };

    let offsets;
    let mut is_even = true;
    let blocks = match counts {
        Counts::Even if has_whole => Blocks::Even(check.even_block(whole.bytes)?),
        Counts::Even => Blocks::Even(own.bytes),
        Counts::PerRank(counts) => {
            offsets = check.offsets(counts)?;
            is_even = counts.iter().all(|&count| count == counts[0]);
            if !is_even {
                signature = signature.with_parts(counts.iter().copied());
            }
            Blocks::Uneven(&offsets)
        }
    };
    let total = blocks.get(endpoint.size() - 1).end;
    let block = Blocks::Own(blocks.get(endpoint.rank().index()).len());
    let whole_side = if has_whole { blocks } else { block };
    let own_side = if has_whole && view.memory.is_in_place() { blocks } else { block };
    if has_whole {
        check.expect(whole, total)?;
    }
    if let Blocks::Own(bytes) = own_side {
        check.expect(own, bytes)?;
    }

    let (input, output) = if gathers { (own_side, whole_side) } else { (whole_side, own_side) };
    let cut = if is_even {
        Cut::Blocks { input, output, total }
    } else {
        Cut::Ragged { input, output, total }
    };
    let signature = view.sign(signature, total);
    view.run(comm, signature, collective, cut)
}

pub fn all_to_all(comm: &Communicator, view: View) -> Result<()> {
    let total = view.equal_lengths(&comm.endpoint)?;
    let cut = Cut::even(Lengths::of(comm, &view).even_block(total)?, comm.endpoint.size());
    let signature = view.sign(Signature::of(Collective::AllToAll), total);
    view.run(comm, signature, Collective::AllToAll, cut)
}

pub fn all_to_all_v(
    comm: &Communicator,
    view: View,
    sent: &[usize],
    received: &[usize],
) -> Result<()> {
    let (endpoint, check) = (&*comm.endpoint, Lengths::of(comm, &view));
    // Two empty buffers may have one address.
    if view.memory.is_in_place() && check.input.bytes > 0 {
        return Err(endpoint.invalid("an all-to-all with counts needs an input and an output"));
    }
    check.offsets(received)?;
    check.offsets(sent)?;
    compare_counts(endpoint, sent, received)?;
    let signature = Signature::of(Collective::AllToAll).on(view.data_type, &[]);
    all_to_all_by_counts(comm, signature, view, sent, received, false)
}

/// The signature cannot hold counts that differ from pair to pair, so they are compared first.
fn compare_counts(endpoint: &Endpoint, sent: &[usize], expected: &[usize]) -> Result<()> {
    let (own, size) = (endpoint.rank().index(), endpoint.size());
    let mut coming: SmallVec<u64, 64> = sent.iter().map(|&count| count as u64).collect();
    let spec = CallSpec {
        signature: Signature::of(Collective::AllToAll).announcing_sizes(),
        collective: Collective::AllToAll,
        cut: Cut::even(size_of::<u64>(), size),
    };
    endpoint.execute(&spec.on(Buffers::in_place(bytemuck::cast_slice_mut(&mut coming))))?;
    let Some(peer) = (0..size).find(|&peer| coming[peer] != expected[peer] as u64) else {
        return Ok(());
    };
    let calls = [
        format!("all_to_all sending {} elements to rank {own}", coming[peer]),
        format!("all_to_all expecting {} elements from rank {peer}", expected[peer]),
    ];
    Err(endpoint.fail(CollectiveError::Mismatch { ranks: [peer, own], calls }))
}

/// The ranks must know that their counts agree, and whether all of them are equal.
pub fn all_to_all_by_counts(
    comm: &Communicator,
    signature: Signature,
    view: View,
    sent: &[usize],
    received: &[usize],
    is_even: bool,
) -> Result<()> {
    let (check, size) = (Lengths::of(comm, &view), comm.endpoint.size());
    let (sent, received) = (check.offsets(sent)?, check.offsets(received)?);
    check.expect(check.input, sent[size])?;
    check.expect(check.output, received[size])?;
    let (input, output) = (Blocks::Uneven(&sent), Blocks::Uneven(&received));
    let cut = if is_even {
        Cut::Blocks { input, output, total: sent[size] }
    } else {
        Cut::Ragged { input, output, total: 0 }
    };
    view.run(comm, signature, Collective::AllToAll, cut)
}

/// Checks a call's counts against its group and its buffers.
struct Lengths<'a> {
    endpoint: &'a Endpoint,
    data_type: DataType,
    input: Side,
    output: Side,
}

#[derive(Clone, Copy)]
struct Side {
    name: &'static str,
    bytes: usize,
}

impl<'a> Lengths<'a> {
    #[inline]
    fn of(comm: &'a Communicator, view: &View) -> Self {
        let (input, output) = view.memory.lengths();
        Self {
            endpoint: &comm.endpoint,
            data_type: view.data_type,
            input: Side { name: "input", bytes: input },
            output: Side { name: "output", bytes: output },
        }
    }

    /// The bytes of each rank's block, in a whole of this many.
    fn even_block(&self, bytes: usize) -> Result<usize> {
        let (count, size) = (self.data_type.count(bytes), self.endpoint.size());
        if count % size != 0 {
            let reason =
                format!("{count} elements do not divide evenly among {size} ranks; pass counts");
            return Err(self.endpoint.invalid(reason));
        }
        Ok(bytes / size)
    }

    fn offsets(&self, counts: &[usize]) -> Result<Offsets> {
        let Self { endpoint, data_type, .. } = self;
        if counts.len() != endpoint.size() {
            let reason = format!("it passed {} counts for {} ranks", counts.len(), endpoint.size());
            return Err(endpoint.invalid(reason));
        }
        let mut offsets = Offsets::from(&[0]);
        for (rank, count) in counts.iter().enumerate() {
            let bytes = count.checked_mul(data_type.size());
            match bytes.and_then(|bytes| bytes.checked_add(offsets[rank])) {
                Some(end) if isize::try_from(end).is_ok() => offsets.push(end),
                _ => {
                    return Err(endpoint.invalid("its counts add up to more than any memory holds"));
                }
            }
        }
        Ok(offsets)
    }

    fn expect(&self, Side { name, bytes }: Side, needed: usize) -> Result<()> {
        if bytes != needed {
            let (found, needed) = (self.data_type.count(bytes), self.data_type.count(needed));
            let reason = format!("its {name} has {found} elements, but the call needs {needed}");
            return Err(self.endpoint.invalid(reason));
        }
        Ok(())
    }
}
