//! The calls on slices, untyped memory and values. Three of them take tensors too.

use std::ops::{Deref, DerefMut};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::background;
use super::blocks::{self, Counts};
use super::buffer::{Buffer, Untyped};
use super::handle::Handle;
use super::shared::SharedSlice;
use super::tuner::{self, Finding};
use super::{Communicator, messages, whole};
use crate::collective::Collective;
use crate::element::{DataType, Element, ReduceOperation};
use crate::error::Result;
use crate::group::{Traffic, control, values};
use crate::signature::{Purpose, Signature};
use crate::strategies::TuningTable;

impl Communicator {
    /// Combines all ranks' values position by position, and gives every rank the result, bit for
    /// bit the same.
    ///
    /// A tensor is consumed and the result returned; clones of it are left alone. The result is
    /// not tracked by autodiff. A slice is changed in place.
    pub fn all_reduce<B: Buffer>(&self, buffer: B, op: ReduceOperation) -> Result<B::Output> {
        buffer.lend(self, |view| whole::all_reduce(self, view, op))
    }

    /// Like [`all_reduce`](Self::all_reduce), but only `root` gets the result. Other ranks' slices
    /// are left as they are.
    pub fn reduce<B: Buffer>(
        &self,
        buffer: B,
        op: ReduceOperation,
        root: usize,
    ) -> Result<B::RootOutput> {
        let output = buffer.lend(self, |view| whole::reduce(self, view, op, root))?;
        Ok(B::on_root(output, self.rank() == root))
    }

    /// Gives every rank the values of `root`. All pass a buffer of the same shape and type; for
    /// ranks that do not know those, there is `broadcast_from`.
    pub fn broadcast<B: Buffer>(&self, buffer: B, root: usize) -> Result<B::Output> {
        buffer.lend(self, |view| whole::broadcast(self, view, root))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        control::barrier(&self.endpoint, Signature::new(Purpose::Barrier))
    }

    /// All-reduces many slices in one call, as if they lay end to end, without copying them there.
    pub fn all_reduce_many_slices<T: Element>(
        &self,
        slices: &mut [impl AsMut<[T]>],
        op: ReduceOperation,
    ) -> Result<()> {
        whole::all_reduce_many_slices(self, slices, op)
    }

    /// Gives every rank all ranks' blocks. The input is this rank's block and the output is the
    /// whole; in place, the block already lies where it belongs in the whole.
    ///
    /// This call and the next four take [`Slices`](crate::Slices) or [`Untyped`] memory.
    ///
    /// ```
    /// # use burn_ccl::{Communicator, Counts};
    /// # let comm = Communicator::from_env()?;
    /// let own = [comm.rank() as u32; 2];
    /// let mut all = vec![0; 2 * comm.size()];
    /// comm.all_gather_slice((&own[..], &mut all[..]), Counts::Even)?;
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn all_gather_slice(&self, slices: impl Buffer<Output = ()>, counts: Counts) -> Result<()> {
        slices.lend(self, |view| blocks::transfer(self, Collective::AllGather, view, counts))
    }

    /// Reduces the whole, and gives each rank its block of the result. The input is the whole and
    /// the output is this rank's block; in place, the block is overwritten where it lies.
    pub fn reduce_scatter_slice(
        &self,
        slices: impl Buffer<Output = ()>,
        op: ReduceOperation,
        counts: Counts,
    ) -> Result<()> {
        slices.lend(self, |view| blocks::reduce_scatter(self, view, op, counts))
    }

    /// Gives `root` all ranks' blocks. It passes what [`all_gather_slice`](Self::all_gather_slice)
    /// takes; the others pass their block, and any output is ignored.
    pub fn gather_slice(
        &self,
        slices: impl Buffer<Output = ()>,
        root: usize,
        counts: Counts,
    ) -> Result<()> {
        let gather = Collective::Gather(self.endpoint.check_rank("root", root)?.as_root());
        slices.lend(self, |view| blocks::transfer(self, gather, view, counts))
    }

    /// Gives each rank its block of the whole that `root` has. The root passes what
    /// [`reduce_scatter_slice`](Self::reduce_scatter_slice) takes; the others pass room for their
    /// block, and any input is ignored.
    pub fn scatter_slice(
        &self,
        slices: impl Buffer<Output = ()>,
        root: usize,
        counts: Counts,
    ) -> Result<()> {
        let scatter = Collective::Scatter(self.endpoint.check_rank("root", root)?.as_root());
        slices.lend(self, |view| blocks::transfer(self, scatter, view, counts))
    }

    /// Sends block `i` of the input to rank `i`, and puts what rank `i` sends into block `i` of the
    /// output. All blocks have the same length.
    pub fn all_to_all_slice(&self, slices: impl Buffer<Output = ()>) -> Result<()> {
        slices.lend(self, |view| blocks::all_to_all(self, view))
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
        (input, output)
            .lend(self, |view| blocks::all_to_all_v(self, view, send_counts, receive_counts))
    }

    /// [`all_to_all_v_slice`](Self::all_to_all_v_slice) on untyped memory, which must not be in
    /// place.
    pub fn all_to_all_v_untyped(
        &self,
        memory: Untyped,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<()> {
        memory.lend(self, |view| blocks::all_to_all_v(self, view, send_counts, receive_counts))
    }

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
        let root = self.endpoint.check_rank("root", root)?;
        let signature = Signature::of(Collective::Broadcast(root.as_root()));
        values::broadcast(&self.endpoint, signature, value, root)
    }

    /// Gives every rank all ranks' values, in rank order.
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        values::all_gather(&self.endpoint, Signature::of(Collective::AllGather), value)
    }

    /// Sends `values` to rank `to`. A large message may wait until that rank receives it, so two
    /// ranks that swap data use [`send_receive_slice`](Self::send_receive_slice).
    pub fn send_slice<T: Element>(&self, values: &[T], to: usize) -> Result<()> {
        messages::slices::<T, T>(&self.endpoint, values, Some(to), &mut [], None)
    }

    /// Receives the next message of rank `from`, which must have this type and length.
    pub fn receive_slice<T: Element>(&self, values: &mut [T], from: usize) -> Result<()> {
        messages::slices::<T, T>(&self.endpoint, &[], None, values, Some(from))
    }

    /// Sends and receives at the same time, so that no order of ranks can deadlock.
    pub fn send_receive_slice<S: Element, R: Element>(
        &self,
        sent: &[S],
        to: usize,
        received: &mut [R],
        from: usize,
    ) -> Result<()> {
        messages::slices(&self.endpoint, sent, Some(to), received, Some(from))
    }

    /// Sends the input of `memory` if there is a rank `to`, and receives into its output if there is
    /// a rank `from`. Memory that is in place can do one or the other. The peers may use slices.
    pub fn send_receive_untyped(
        &self,
        memory: Untyped,
        to: Option<usize>,
        from: Option<usize>,
    ) -> Result<()> {
        messages::untyped(&self.endpoint, memory, to, from)
    }

    /// Runs `calls` on this rank's background thread, and returns at once. This is the
    /// non-blocking form of every collective, and lets one thread drive several ranks.
    ///
    /// Collectives take effect in the order in which they were started or called. `calls` owns
    /// its buffers, since a borrow could end while peers still use them.
    ///
    /// ```
    /// use burn_ccl::{Communicator, ReduceOperation::Sum};
    ///
    /// let ranks = Communicator::threads(2)?;
    /// let handles: Vec<_> = ranks.iter().map(|comm| {
    ///     let mut values = vec![1.0_f32; 4];
    ///     comm.start(move |comm| comm.all_reduce(&mut values, Sum).map(|()| values))
    /// }).collect();
    /// for handle in handles {
    ///     assert_eq!(handle.wait()?, [2.0; 4]);
    /// }
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        background::start(self, Ok(Traffic::Collectives(0)), calls)
    }

    /// Starts [`send_slice`](Self::send_slice) in the background. The handle gives `values` back.
    pub fn start_send_slice<T: Element, B>(&self, values: B, to: usize) -> Handle<B>
    where
        B: Deref<Target = [T]> + Send + 'static,
    {
        background::start_send(self, to, move |comm| comm.send_slice(&values, to).map(|()| values))
    }

    /// Starts [`receive_slice`](Self::receive_slice) in the background. The handle gives `values`
    /// back, filled. If it is dropped, the message goes to the next receive.
    pub fn start_receive_slice<T: Element, B>(&self, mut values: B, from: usize) -> Handle<B>
    where
        B: DerefMut<Target = [T]> + Send + 'static,
    {
        let receive = move |comm: &Self| comm.receive_slice(&mut values, from).map(|()| values);
        let message_of = |values: B, _: &Self| {
            messages::message_of(DataType::of::<T>(), bytemuck::cast_slice(&values))
        };
        background::start_receive(self, from, receive, message_of)
    }

    /// [`start_send_slice`](Self::start_send_slice) for untyped memory.
    pub fn start_send_untyped<B>(&self, data_type: DataType, bytes: B, to: usize) -> Handle<B>
    where
        B: Deref<Target = [u8]> + Send + 'static,
    {
        background::start_send(self, to, move |comm| {
            let memory = Untyped::new(data_type, &bytes, &mut []);
            comm.send_receive_untyped(memory, Some(to), None).map(|()| bytes)
        })
    }

    /// [`start_receive_slice`](Self::start_receive_slice) for untyped memory.
    pub fn start_receive_untyped<B>(
        &self,
        data_type: DataType,
        mut bytes: B,
        from: usize,
    ) -> Handle<B>
    where
        B: DerefMut<Target = [u8]> + Send + 'static,
    {
        let receive = move |comm: &Self| {
            let memory = Untyped::in_place(data_type, &mut bytes);
            comm.send_receive_untyped(memory, None, Some(from)).map(|()| bytes)
        };
        let message_of = move |bytes: B, _: &Self| messages::message_of(data_type, &bytes);
        background::start_receive(self, from, receive, message_of)
    }

    /// Allocates `length` zeros in shared memory. This is not a collective call, and ranks may mix
    /// shared and ordinary buffers in one.
    pub fn shared_slice<T: Element>(&self, length: usize) -> Result<SharedSlice<T>> {
        SharedSlice::new(&self.endpoint, length)
    }

    /// Times every strategy, loaded plan and tile size on `f32` data of these `sizes` in bytes.
    /// Every rank calls this, and gets the same table.
    pub fn tune(&self, sizes: &[usize], report: impl FnMut(Finding)) -> Result<TuningTable> {
        tuner::tune(&self.endpoint, sizes, report)
    }
}
