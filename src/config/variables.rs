//! Reads environment variables.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use crate::error::{CollectiveError, Result};

/// A variable that is `on` or `off`.
struct Switch(bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "on" | "1" | "true" => Ok(Self(true)),
            "off" | "0" | "false" => Ok(Self(false)),
            _ => Err("it must be `on` or `off`"),
        }
    }
}

pub fn invalid<T>(reason: impl Into<String>) -> Result<T> {
    Err(CollectiveError::Config(reason.into()))
}

/// A variable that is empty counts as not set.
pub fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let Some(text) = std::env::var_os(name) else { return Ok(None) };
    match text.to_string_lossy().trim() {
        "" => Ok(None),
        text => {
            text.parse().map(Some).or_else(|error| invalid(format!("{name} is `{text}`: {error}")))
        }
    }
}

/// `value` takes precedence.
pub fn or_variable<T: FromStr<Err: Display>>(value: Option<T>, name: &str) -> Result<Option<T>> {
    value.map_or_else(|| variable(name), |value| Ok(Some(value)))
}

/// A switch that is on by default.
pub fn is_on(value: Option<bool>, name: &str) -> Result<bool> {
    Ok(or_variable(value.map(Switch), name)?.is_none_or(|Switch(is_on)| is_on))
}

pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}
