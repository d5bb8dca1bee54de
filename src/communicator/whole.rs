//! The collectives in which every rank holds the whole data.

use super::Communicator;
use super::buffer::{Buffer, View};
use crate::element::{DataType, Element, ReduceOperation};
use crate::error::Result;
use crate::executor::{Buffers, Call, Cut, Piece};
use crate::signature::{Collective, Signature};
use crate::strategies::Pattern;

impl Communicator {
    /// Combines all ranks' values position by position, and gives every rank the result, bit for
    /// bit the same.
    ///
    /// A tensor is consumed and the result returned; clones of it are left alone. The result is
    /// not tracked by autodiff. A slice is changed in place.
    pub fn all_reduce<B: Buffer>(&self, buffer: B, op: ReduceOperation) -> Result<B::Output> {
        buffer.lend(self, |view| self.all_reduce_view(view, op))
    }

    /// Like [`all_reduce`](Self::all_reduce), but only `root` gets the result. Other ranks' slices
    /// are left as they are.
    pub fn reduce<B: Buffer>(
        &self,
        buffer: B,
        op: ReduceOperation,
        root: usize,
    ) -> Result<B::RootOutput> {
        let output = buffer.lend(self, |view| self.reduce_view(view, op, root))?;
        Ok(B::on_root(output, self.rank() == root))
    }

    /// Gives every rank the values of `root`. All pass a buffer of the same shape and type; for
    /// ranks that do not know those, there is [`broadcast_from`](Self::broadcast_from).
    pub fn broadcast<B: Buffer>(&self, buffer: B, root: usize) -> Result<B::Output> {
        buffer.lend(self, |view| {
            self.broadcast_view(Signature::new(Collective::Broadcast), view, root)
        })
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.synchronize(Signature::new(Collective::Barrier))
    }

    /// All-reduces many slices in one call, as if they lay end to end, without copying them there.
    pub fn all_reduce_many_slices<T: Element>(
        &self,
        slices: &mut [impl AsMut<[T]>],
        op: ReduceOperation,
    ) -> Result<()> {
        let signature = self.reduction(Collective::AllReduce, DataType::of::<T>(), op)?;
        let bytes = slices.iter_mut().map(|slice| {
            let slice = slice.as_mut();
            let (length, start) = (size_of_val(slice), slice.as_mut_ptr());
            // SAFETY: `reduction` has refused `bool`, and other elements are valid with any bytes.
            unsafe { std::slice::from_raw_parts_mut(start.cast(), length) }
        });
        let mut pieces = Piece::join(bytes);
        let signature = signature.with_parts(pieces.iter().map(Piece::bytes));
        self.all_reduce_fused(
            signature,
            View::of_slices(DataType::of::<T>(), Buffers::fused(&mut pieces)),
        )
    }

    pub(crate) fn all_reduce_fused(&self, signature: Signature, view: View) -> Result<()> {
        let bytes = view.buffers.input_bytes();
        self.run_whole(signature, Pattern::AllReduce, view, bytes)
    }

    pub(crate) fn synchronize(&self, signature: Signature) -> Result<()> {
        let buffers = Buffers::in_place(&mut []);
        self.execute(&Call { signature, pattern: Pattern::AllReduce, cut: Cut::Whole(0), buffers })
    }

    pub(crate) fn all_reduce_view(&self, view: View, op: ReduceOperation) -> Result<()> {
        let signature = self.reduction(Collective::AllReduce, view.data_type, op)?;
        let bytes = self.equal_lengths(&view)?;
        self.run_whole(signature, Pattern::AllReduce, view, bytes)
    }

    pub(crate) fn reduce_view(&self, view: View, op: ReduceOperation, root: usize) -> Result<()> {
        let root = self.named("root", root)?;
        let signature = self.reduction(Collective::Reduce, view.data_type, op)?.with_root(root);
        let bytes = if root == self.0.rank {
            self.equal_lengths(&view)?
        } else {
            view.buffers.input_bytes()
        };
        self.run_whole(signature, Pattern::Reduce(root), view, bytes)
    }

    pub(crate) fn broadcast_view(
        &self,
        signature: Signature,
        view: View,
        root: usize,
    ) -> Result<()> {
        let root = self.named("root", root)?;
        let bytes = if root == self.0.rank {
            self.equal_lengths(&view)?
        } else {
            view.buffers.output_bytes()
        };
        self.run_whole(signature.with_root(root), Pattern::Broadcast(root), view, bytes)
    }

    #[inline]
    fn run_whole(
        &self,
        signature: Signature,
        pattern: Pattern,
        view: View,
        bytes: usize,
    ) -> Result<()> {
        let signature = view.sign(signature, bytes);
        view.run(self, signature, pattern, Cut::Whole(bytes))
    }

    /// The signature of a call that reduces, if its type can be.
    pub(crate) fn reduction(
        &self,
        collective: Collective,
        data_type: DataType,
        op: ReduceOperation,
    ) -> Result<Signature> {
        match data_type {
            DataType::Bool => {
                Err(self
                    .invalid("bool values can be moved, but not reduced; cast them to integers"))
            }
            _ => Ok(Signature::new(collective).with_op(op)),
        }
    }

    pub(super) fn equal_lengths(&self, view: &View) -> Result<usize> {
        let (input, output) = (view.buffers.input_bytes(), view.buffers.output_bytes());
        if input != output {
            let [input, output] = [input, output].map(|bytes| view.data_type.count(bytes));
            return Err(self
                .invalid(format!("its input has {input} elements, but its output has {output}")));
        }
        Ok(input)
    }
}
