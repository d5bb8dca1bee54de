//! The collectives in which the data is one block for each rank, on slices.

use smallvec::SmallVec;

use super::Communicator;
use super::buffer::{Buffer, Slices, View};
use crate::element::{DataType, Element, ReduceOperation};
use crate::error::{CollectiveError, Result};
use crate::executor::{Blocks, Cut};
use crate::signature::{Collective, Signature};
use crate::strategies::Pattern;

/// How many elements each rank's block has. Blocks lie end to end, in rank order.
#[derive(Clone, Copy, Debug)]
pub enum Counts<'a> {
    /// All the same number.
    Even,
    /// One number for each rank. Every rank passes the same list.
    PerRank(&'a [usize]),
}

/// Where each block starts, and where the last one ends, in bytes.
type Offsets = SmallVec<[usize; 65]>;

impl Communicator {
    /// Gives every rank all ranks' blocks. The input is this rank's block and the output is the
    /// whole; in place, the block already lies where it belongs in the whole.
    ///
    /// ```
    /// # use burn_ccl::{Communicator, Counts};
    /// # let comm = Communicator::from_env()?;
    /// let own = [comm.rank() as u32; 2];
    /// let mut all = vec![0; 2 * comm.size()];
    /// comm.all_gather_slice((&own[..], &mut all[..]), Counts::Even)?;
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn all_gather_slice(&self, slices: impl Slices, counts: Counts) -> Result<()> {
        let signature = Signature::new(Collective::AllGather);
        slices.lend(self, |view| self.run_blocks(signature, Pattern::AllGather, view, counts))
    }

    /// Reduces the whole, and gives each rank its block of the result. The input is the whole and
    /// the output is this rank's block; in place, the block is overwritten where it lies.
    pub fn reduce_scatter_slice(
        &self,
        slices: impl Slices,
        op: ReduceOperation,
        counts: Counts,
    ) -> Result<()> {
        slices.lend(self, |view| {
            let signature = self.reduction(Collective::ReduceScatter, view.data_type, op)?;
            self.run_blocks(signature, Pattern::ReduceScatter, view, counts)
        })
    }

    /// Gives `root` all ranks' blocks. It passes what [`all_gather_slice`](Self::all_gather_slice)
    /// takes; the others pass their block, and any output is ignored.
    pub fn gather_slice(&self, slices: impl Slices, root: usize, counts: Counts) -> Result<()> {
        let root = self.named("root", root)?;
        let signature = Signature::new(Collective::Gather).with_root(root);
        slices.lend(self, |view| self.run_blocks(signature, Pattern::Gather(root), view, counts))
    }

    /// Gives each rank its block of the whole that `root` has. The root passes what
    /// [`reduce_scatter_slice`](Self::reduce_scatter_slice) takes; the others pass room for their
    /// block, and any input is ignored.
    pub fn scatter_slice(&self, slices: impl Slices, root: usize, counts: Counts) -> Result<()> {
        let root = self.named("root", root)?;
        let signature = Signature::new(Collective::Scatter).with_root(root);
        slices.lend(self, |view| self.run_blocks(signature, Pattern::Scatter(root), view, counts))
    }

    /// Sends block `i` of the input to rank `i`, and puts what rank `i` sends into block `i` of the
    /// output. All blocks have the same length.
    pub fn all_to_all_slice(&self, slices: impl Slices) -> Result<()> {
        slices.lend(self, |view| {
            let total = self.equal_lengths(&view)?;
            let blocks = Blocks::Even(self.even_block(total, view.data_type)?);
            let signature = view.sign(Signature::new(Collective::AllToAll), total);
            let cut = Cut::Blocks { input: blocks, output: blocks, total };
            view.run(self, signature, Pattern::AllToAll, cut)
        })
    }

    /// An all-to-all in which this rank sends `send_counts[i]` elements to rank `i`, and expects
    /// `receive_counts[i]` from it.
    pub fn all_to_all_v_slice<T: Element>(
        &self,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        receive_counts: &[usize],
    ) -> Result<()> {
        (input, output).lend(self, |view| {
            let signature = Signature::new(Collective::AllToAll).on(view.data_type, &[]);
            self.check_counts(view.data_type, send_counts, receive_counts)?;
            self.all_to_all_view(signature, view, send_counts, receive_counts, false)
        })
    }

    /// The signature cannot hold counts that differ from pair to pair, so they are compared first.
    fn check_counts(&self, data_type: DataType, sent: &[usize], expected: &[usize]) -> Result<()> {
        self.offsets(expected, data_type)?;
        self.offsets(sent, data_type)?;
        let mut coming: SmallVec<[u64; 64]> = sent.iter().map(|&count| count as u64).collect();
        (&mut coming[..]).lend(self, |view| {
            let (signature, blocks) =
                (Signature::new(Collective::AllToAll).preamble(), Blocks::Even(8));
            let cut = Cut::Blocks { input: blocks, output: blocks, total: 8 * self.size() };
            view.run(self, signature, Pattern::AllToAll, cut)
        })?;
        let Some(peer) = (0..self.size()).find(|&peer| coming[peer] != expected[peer] as u64)
        else {
            return Ok(());
        };
        let calls = [
            format!("all_to_all sending {} elements to rank {}", coming[peer], self.rank()),
            format!("all_to_all expecting {} elements from rank {peer}", expected[peer]),
        ];
        Err(self.abort(CollectiveError::Mismatch { ranks: [peer, self.rank()], calls }))
    }

    /// The ranks must know that their counts agree, and whether all of them are equal.
    pub(crate) fn all_to_all_view(
        &self,
        signature: Signature,
        view: View,
        sent: &[usize],
        received: &[usize],
        is_even: bool,
    ) -> Result<()> {
        let (sent, received) =
            (self.offsets(sent, view.data_type)?, self.offsets(received, view.data_type)?);
        self.check_length("input", view.buffers.input_bytes(), sent[self.size()], view.data_type)?;
        self.check_length(
            "output",
            view.buffers.output_bytes(),
            received[self.size()],
            view.data_type,
        )?;
        let (input, output) = (Blocks::Uneven(&sent), Blocks::Uneven(&received));
        let cut = match is_even {
            true => Cut::Blocks { input, output, total: sent[self.size()] },
            false => Cut::Ragged { input, output, total: 0 },
        };
        view.run(self, signature, Pattern::AllToAll, cut)
    }

    /// Fills in the other ranks' blocks of `all`, as part of the call that `signature` names.
    #[cfg(feature = "gpu")]
    pub(crate) fn all_gather_bytes(&self, signature: Signature, all: &mut [u8]) -> Result<()> {
        let (blocks, total) = (Blocks::Even(all.len() / self.size()), all.len());
        let cut = Cut::Blocks { input: blocks, output: blocks, total };
        all.lend(self, |view| view.run(self, signature, Pattern::AllGather, cut))
    }

    /// Runs a collective in which one side is the whole, and the other this rank's block.
    pub(crate) fn run_blocks(
        &self,
        mut signature: Signature,
        pattern: Pattern,
        view: View,
        counts: Counts,
    ) -> Result<()> {
        let View { data_type, ref buffers, .. } = view;
        let gathers = matches!(pattern, Pattern::AllGather | Pattern::Gather(_));
        let has_whole = !matches!(pattern, Pattern::Gather(root) | Pattern::Scatter(root) if root != self.0.rank);
        let (input, output) =
            (("input", buffers.input_bytes()), ("output", buffers.output_bytes()));
        let (whole, own) = if gathers { (output, input) } else { (input, output) };

        let offsets;
        let is_even = !matches!(counts, Counts::PerRank(counts) if counts.iter().any(|&count| count != counts[0]));
        let blocks = match counts {
            Counts::Even if has_whole => Blocks::Even(self.even_block(whole.1, data_type)?),
            Counts::Even => Blocks::Even(own.1),
            Counts::PerRank(counts) => {
                offsets = self.offsets(counts, data_type)?;
                if !is_even {
                    signature = signature.with_parts(counts.iter().copied());
                }
                Blocks::Uneven(&offsets)
            }
        };
        let total = blocks.get(self.size() - 1).end;
        let block = Blocks::Own(blocks.get(self.rank()).len());
        let whole_side = if has_whole { blocks } else { block };
        let own_side = if has_whole && buffers.is_in_place() { blocks } else { block };
        if has_whole {
            self.check_length(whole.0, whole.1, total, data_type)?;
        }
        if let Blocks::Own(bytes) = own_side {
            self.check_length(own.0, own.1, bytes, data_type)?;
        }

        let (input, output) = if gathers { (own_side, whole_side) } else { (whole_side, own_side) };
        let cut = if is_even {
            Cut::Blocks { input, output, total }
        } else {
            Cut::Ragged { input, output, total }
        };
        let signature = view.sign(signature, total);
        view.run(self, signature, pattern, cut)
    }

    fn even_block(&self, bytes: usize, data_type: DataType) -> Result<usize> {
        let (count, size) = (data_type.count(bytes), self.size());
        match count % size {
            0 => Ok(bytes / size),
            _ => Err(self.invalid(format!(
                "{count} elements do not divide evenly among {size} ranks; pass counts"
            ))),
        }
    }

    fn offsets(&self, counts: &[usize], data_type: DataType) -> Result<Offsets> {
        if counts.len() != self.size() {
            return Err(self.invalid(format!(
                "it passed {} counts for {} ranks",
                counts.len(),
                self.size()
            )));
        }
        let mut offsets = Offsets::from_slice(&[0]);
        for (at, count) in counts.iter().enumerate() {
            let end = count
                .checked_mul(data_type.size())
                .and_then(|bytes| bytes.checked_add(offsets[at]));
            let end = end.filter(|&end| isize::try_from(end).is_ok());
            offsets.push(
                end.ok_or_else(|| self.invalid("its counts add up to more than any memory holds"))?,
            );
        }
        Ok(offsets)
    }

    fn check_length(
        &self,
        side: &str,
        found: usize,
        needed: usize,
        data_type: DataType,
    ) -> Result<()> {
        if found != needed {
            let (found, needed) = (data_type.count(found), data_type.count(needed));
            return Err(self
                .invalid(format!("its {side} has {found} elements, but the call needs {needed}")));
        }
        Ok(())
    }
}
