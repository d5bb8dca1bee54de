//! The tests that need Burn. A file named like one in the parent folder has its cases on tensors.

mod backend;
mod buckets;
#[cfg(all(feature = "cli", unix))]
mod cli;
mod devices;
mod elastic;
mod generator;
mod learner;
mod learner_batches;
mod loaders;
mod messages;
mod mistakes;
mod models;
mod peers;
mod plans;
#[cfg(all(feature = "cli", unix))]
mod processes;
mod replicas;
#[cfg(all(feature = "cli", unix))]
mod routes;
mod sharded;
mod sorted_data;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod stopped;
mod tensor_parallel;
mod tensors;
mod training;
mod weighting;
