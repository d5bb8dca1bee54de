//! What ranks tell each other about a tensor, before its values.

use serde::{Deserialize, Serialize};

use crate::communicator::Communicator;
use crate::element::DataType;
use crate::error::Result;
use crate::health::mismatch;
use crate::rank::Rank;
use crate::signature::Signature;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub data_type: DataType,
    pub shape: Vec<usize>,
}

impl Description {
    pub fn new(data_type: DataType, shape: &[usize]) -> Self {
        Self { data_type, shape: shape.into() }
    }

    /// The same, with another length along `dim`.
    pub fn resized(&self, dim: usize, length: usize) -> Self {
        let mut resized = self.clone();
        resized.shape[dim] = length;
        resized
    }

    /// The same, with `dim` and the first dimension swapped.
    pub fn swap_to_front(mut self, dim: usize) -> Self {
        self.shape.swap(0, dim);
        self
    }

    /// Saturates, which no allocation survives.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |product: usize, &dim| product.saturating_mul(dim))
    }

    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.data_type.size())
    }

    pub fn sign(&self, signature: Signature) -> Signature {
        signature.on(self.data_type, &self.shape)
    }

    /// Checks that all ranks' tensors are alike, but for their lengths along `free`.
    pub fn check_alike<'a>(
        all: impl IntoIterator<Item = &'a Self>,
        free: usize,
        signature: Signature,
        comm: &Communicator,
    ) -> Result<()> {
        let mut all = Rank::all(comm.size()).zip(all);
        let Some((_, first)) = all.next() else { return Ok(()) };
        let is_alike = |other: &Self| {
            let mut dims = first.shape.iter().zip(&other.shape).enumerate();
            (first.data_type, first.shape.len()) == (other.data_type, other.shape.len())
                && dims.all(|(dim, (a, b))| dim == free || a == b)
        };
        match all.find(|(_, other)| !is_alike(other)) {
            Some((rank, other)) => Err(comm
                .endpoint
                .fail(mismatch((Rank(0), first.sign(signature)), (rank, other.sign(signature))))),
            None => Ok(()),
        }
    }
}
