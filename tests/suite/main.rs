//! The integration tests, in one binary since each one links Burn.

mod background;
#[cfg(all(feature = "cli", unix))]
mod cli;
mod devices;
mod failures;
mod harness;
mod joining;
mod mistakes;
mod peers;
mod reference;
mod resources;
mod slices;
mod tensors;
mod values;
