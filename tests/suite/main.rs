//! The integration tests, in one binary since each one links Burn.

mod background;
#[cfg(all(feature = "cli", unix))]
mod cli;
#[cfg(all(feature = "cli", unix))]
mod commands;
mod devices;
mod failures;
mod generator;
mod harness;
mod joining;
mod learner;
mod loaders;
mod mistakes;
mod models;
mod network;
mod observing;
mod peers;
mod plans;
#[cfg(all(feature = "cli", unix))]
mod processes;
mod recovery;
mod reference;
mod replicas;
mod resources;
mod sharded;
mod slices;
mod sorted_data;
mod tensor_parallel;
mod tensors;
mod training;
mod values;
mod weighting;
