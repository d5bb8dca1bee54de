//! Training on several ranks.
//!
//! | To | Use |
//! |---|---|
//! | Average gradients in a loop of your own | [`DataParallel`] |
//! | Do the same in burn-train's `Learner` | `Distribute`, with the feature `train` |
//! | Give each rank its part of the data | [`Sharding`] |
//! | Keep one share of the optimizer's state on each rank | [`ShardedOptimizer`] |
//! | Go on when ranks fail, and let them come back | [`Elastic`] |
//! | Split one layer over the ranks | [`Differentiable`] |

mod agreement;
mod averaging;
mod buckets;
mod clipping;
mod differentiable;
mod elastic;
mod graph;
#[cfg(feature = "train")]
mod learner;
mod loader;
mod optimizer;
mod pacing;
mod parallel;
mod parameters;
mod paths;
mod precision;
mod random;
mod records;
mod reducer;
mod replica;
mod roll_call;
mod sharding;
mod statistics;
mod step;
mod weighting;

pub use self::differentiable::Differentiable;
pub use self::elastic::Elastic;
#[cfg(feature = "train")]
pub use self::learner::{Distribute, set_batch_weight};
pub use self::optimizer::{Elementwise, ShardedOptimizer};
pub use self::parallel::DataParallel;
pub use self::sharding::Sharding;
