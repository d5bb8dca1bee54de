//! Reads environment variables.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use super::typed::{Switch, means_default, means_off, means_on};
use crate::error::{CollectiveError, Result};

/// A variable that names a file or a folder, or only switches the feature.
pub enum PathSetting {
    NotSet,
    On,
    Off,
    Path(PathBuf),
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

/// As [`or_variable`], but `auto` counts as not set too.
pub fn setting<T: FromStr<Err: Display>>(value: Option<T>, name: &str) -> Result<Option<T>> {
    let is_default = variable::<String>(name)?.is_some_and(|text| means_default(&text));
    if is_default { Ok(value) } else { or_variable(value, name) }
}

/// A switch that is on by default.
pub fn is_on(value: Option<bool>, name: &str) -> Result<bool> {
    Ok(setting(value.map(Switch), name)?.is_none_or(|Switch(is_on)| is_on))
}

pub fn path_setting(name: &str) -> PathSetting {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_str().map(str::trim) {
        Some(text) if text.is_empty() || means_default(text) => PathSetting::NotSet,
        Some(text) if means_on(text) => PathSetting::On,
        Some(text) if means_off(text) => PathSetting::Off,
        Some(text) => PathSetting::Path(expand_home(text.into())),
        None => PathSetting::Path(expand_home(value.into())),
    }
}

/// No shell does this for a value in quotes, in an env file or in a manifest.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
