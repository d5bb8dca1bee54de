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
mod learner_batches;
mod loaders;
mod mistakes;
mod models;
mod mscclpp;
mod network;
mod observing;
mod peers;
mod plans;
#[cfg(all(feature = "cli", unix))]
mod processes;
mod random_plans;
mod recovery;
mod reference;
mod replicas;
mod resources;
mod sharded;
mod slices;
mod sorted_data;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod stopped;
mod stored;
mod tensor_parallel;
mod tensors;
mod training;
mod values;
mod weighting;
