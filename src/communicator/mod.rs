//! [`Communicator`]: the calls that users make.
//!
//! Its methods are in [`lifecycle`] and [`calls`], and each hands its work on. [`whole`] and
//! [`blocks`] check a call's arguments, and describe it for the layers below.

pub(crate) mod background;
pub(crate) mod blocks;
mod buffer;
mod calls;
mod handle;
mod lifecycle;
mod messages;
mod shared;
mod tuner;
pub(crate) mod whole;

use std::fmt;
use std::sync::Arc;

pub use self::blocks::Counts;
pub(crate) use self::buffer::View;
pub use self::buffer::{Buffer, Slices, Untyped};
pub use self::handle::Handle;
pub use self::shared::SharedSlice;
pub use self::tuner::Finding;
use crate::device::Router;
use crate::group::Endpoint;

/// One rank of a group.
///
/// Every rank must make the same collective calls in the same order. If they do not, or if one
/// dies, the others get an error that names it.
///
/// A clone is the same rank. The rank leaves its group once all clones have been dropped and its
/// non-blocking calls have ended, or when the process exits.
///
/// ```
/// use burn_ccl::{Communicator, ReduceOperation};
///
/// let ranks = Communicator::threads(3)?;
/// std::thread::scope(|scope| {
///     for comm in ranks {
///         scope.spawn(move || {
///             let mut value = [comm.rank() as i32];
///             comm.all_reduce(&mut value, ReduceOperation::Sum).unwrap();
///             assert_eq!(value, [0 + 1 + 2]);
///         });
///     }
/// });
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
#[derive(Clone)]
pub struct Communicator {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) router: Router,
}

pub(crate) fn communicator_of(endpoint: Arc<Endpoint>) -> Communicator {
    Communicator { endpoint, router: Router::default() }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.endpoint.fail_by_panic();
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.endpoint.rank().index())
            .field("size", &self.endpoint.size())
            .finish()
    }
}
