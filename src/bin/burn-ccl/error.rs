//! The command only prints its errors, so any type will do.

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
