//! The calls that users make on tensors.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::flat::Flat;
use super::{blocks, broadcast, devices, many, messages, shared};
use crate::collective::Collective;
use crate::communicator::{Buffer, Communicator, Handle, View, background};
use crate::element::ReduceOperation;
use crate::error::Result;

impl<const D: usize, K: Basic> Buffer for Tensor<D, K> {
    type Output = Self;
    type RootOutput = Option<Self>;

    fn lend(self, comm: &Communicator, call: impl FnOnce(View) -> Result<()>) -> Result<Self> {
        let (mut flat, origin) = Flat::of(self, comm)?;
        flat.lend(call)?;
        Ok(origin.restore(flat))
    }

    fn on_root(output: Self, is_root: bool) -> Option<Self> {
        is_root.then_some(output)
    }
}

/// With the feature `burn`.
impl Communicator {
    /// This rank's device of the backend `name`: `cpu`, or the name of a GPU feature such as `cuda`.
    /// The ranks of a machine take its devices in turn, by their [slots](Self::device_slot); `cuda:1`
    /// asks for one in particular.
    ///
    /// ```
    /// # let comm = burn_ccl::Communicator::from_env()?;
    /// let device = comm.device("cpu")?.autodiff();
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn device(&self, name: &str) -> Result<Device> {
        devices::pick(name, self.device_slot())
    }

    /// All-reduces many tensors in one call, for about the cost of one of their total size. They
    /// may differ in shape and type; each type takes a call of its own.
    pub fn all_reduce_many<const D: usize, K: Basic>(
        &self,
        tensors: Vec<Tensor<D, K>>,
        op: ReduceOperation,
    ) -> Result<Vec<Tensor<D, K>>> {
        many::all_reduce(self, tensors, op)
    }

    /// Gives every rank the tensor that `root` passes, on `device`. The others pass `None`, and
    /// need not know its shape or type.
    pub fn broadcast_from<const D: usize, K: Basic>(
        &self,
        root: usize,
        tensor: Option<Tensor<D, K>>,
        device: &Device,
    ) -> Result<Tensor<D, K>> {
        broadcast::broadcast_from(self, root, tensor, device)
    }

    /// Gives every rank all ranks' tensors, joined along `dim` in rank order. They may differ in
    /// length along `dim`.
    ///
    /// ```
    /// # use burn::tensor::{Device, Tensor};
    /// # let comm = burn_ccl::Communicator::from_env()?;
    /// let columns = Tensor::<2>::ones([4, 3], &Device::flex());
    /// assert_eq!(comm.all_gather(columns, 1)?.dims(), [4, 3 * comm.size()]);
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn all_gather<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
    ) -> Result<Tensor<D, K>> {
        let (whole, _) = blocks::gather(self, Collective::AllGather, tensor, dim)?;
        Ok(whole)
    }

    /// Like [`all_gather`](Self::all_gather), but only `root` gets the result.
    pub fn gather<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
        root: usize,
    ) -> Result<Option<Tensor<D, K>>> {
        let gather = Collective::Gather(self.endpoint.check_rank("root", root)?.as_root());
        let (whole, _) = blocks::gather(self, gather, tensor, dim)?;
        Ok((root == self.rank()).then_some(whole))
    }

    /// Reduces all ranks' tensors, and gives each rank its part of the result along `dim`. Where
    /// that does not divide evenly, the first ranks get one more.
    pub fn reduce_scatter<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        op: ReduceOperation,
        dim: usize,
    ) -> Result<Tensor<D, K>> {
        blocks::reduce_scatter(self, tensor, op, dim, None)
    }

    /// Splits the tensor that `root` passes as [`reduce_scatter`](Self::reduce_scatter) does, and
    /// gives each rank its part on `device`. The others pass `None`.
    pub fn scatter<const D: usize, K: Basic>(
        &self,
        root: usize,
        tensor: Option<Tensor<D, K>>,
        dim: usize,
        device: &Device,
    ) -> Result<Tensor<D, K>> {
        blocks::scatter(self, root, tensor, dim, device)
    }

    /// Splits `tensor` along `split_dim` as [`reduce_scatter`](Self::reduce_scatter) does, sends
    /// part `i` to rank `i`, and joins what it receives along `join_dim`. The ranks' tensors may
    /// differ in length along `join_dim`.
    pub fn all_to_all<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        split_dim: usize,
        join_dim: usize,
    ) -> Result<Tensor<D, K>> {
        let (joined, _) = blocks::all_to_all(self, tensor, split_dim, join_dim, None)?;
        Ok(joined)
    }

    /// Sends the next `lengths[i]` of `tensor` along `dim` to rank `i`. Returns what it receives,
    /// joined along `dim`, and how much of that came from each rank.
    pub fn all_to_all_v<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
        lengths: &[usize],
    ) -> Result<(Tensor<D, K>, Vec<usize>)> {
        blocks::all_to_all(self, tensor, dim, dim, Some(lengths.into()))
    }

    /// Sends `tensor` to rank `to`. A large one may wait until that rank receives it, so two ranks
    /// that swap tensors use [`send_receive`](Self::send_receive).
    pub fn send<const D: usize, K: Basic>(&self, tensor: Tensor<D, K>, to: usize) -> Result<()> {
        messages::send_receive::<D, K>(self, Some((tensor, to)), None).map(drop)
    }

    /// Receives the next tensor of rank `from` on `device`, whatever its shape and type.
    pub fn receive<const D: usize, K: Basic>(
        &self,
        from: usize,
        device: &Device,
    ) -> Result<Tensor<D, K>> {
        let received = messages::send_receive(self, None, Some((from, device)))?;
        Ok(received.expect("there is a source"))
    }

    /// Sends and receives at the same time, so that no order of ranks can deadlock. The tensor
    /// arrives on the device of the one that is sent.
    pub fn send_receive<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        to: usize,
        from: usize,
    ) -> Result<Tensor<D, K>> {
        let device = tensor.device();
        let received = messages::send_receive(self, Some((tensor, to)), Some((from, &device)))?;
        Ok(received.expect("there is a source"))
    }

    /// Starts [`send`](Self::send) in the background.
    pub fn start_send<const D: usize, K: Basic + 'static>(
        &self,
        tensor: Tensor<D, K>,
        to: usize,
    ) -> Handle<()> {
        background::start_send(self, to, move |comm| comm.send(tensor, to))
    }

    /// Starts [`receive`](Self::receive) in the background. If the handle is dropped, the message
    /// goes to the next receive.
    pub fn start_receive<const D: usize, K: Basic + 'static>(
        &self,
        from: usize,
        device: &Device,
    ) -> Handle<Tensor<D, K>> {
        let device = device.clone();
        let receive = move |comm: &Self| comm.receive(from, &device);
        background::start_receive(self, from, receive, messages::message_of)
    }

    /// Copies a Flex tensor into [shared memory](Self::shared_slice), where all-reduce, reduce and
    /// broadcast need no staging. It stays there for as long as Burn works on it in place. A tensor
    /// of another backend is returned as it is.
    pub fn shared_tensor<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>> {
        shared::copy_to_shared_memory(self, tensor)
    }
}
