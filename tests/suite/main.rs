//! The integration tests, in one binary since each one links Burn.

mod background;
#[cfg(all(feature = "cli", unix))]
mod cli;
#[cfg(all(feature = "cli", unix))]
mod commands;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod cycles;
mod device_slots;
mod errors;
mod failures;
mod harness;
#[cfg(all(feature = "cli", unix))]
mod hooks;
mod joining;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod launching;
mod messages;
mod mistakes;
mod mscclpp;
mod network;
mod observing;
mod plans;
#[cfg(all(feature = "cli", unix))]
mod processes;
mod random_plans;
mod recovery;
mod reference;
mod resources;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod signals;
mod slices;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod stopped;
mod stored;
mod subgroups;
mod untyped;
mod values;
#[cfg(feature = "burn")]
mod with_burn;
