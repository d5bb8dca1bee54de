//! Values as people type them.

use std::str::FromStr;
use std::time::Duration;

const ON: [&str; 6] = ["on", "1", "true", "yes", "enable", "enabled"];
const OFF: [&str; 7] = ["off", "0", "false", "no", "none", "disable", "disabled"];
const ENDLESS: [&str; 7] = ["inf", "infinite", "infinity", "unlimited", "never", "none", "off"];
/// The names of each unit, and its seconds.
const UNITS: [(&[&str], f64); 5] = [
    (&["ms", "msec", "millisecond", "milliseconds"], 0.001),
    (&["s", "sec", "secs", "second", "seconds"], 1.0),
    (&["m", "min", "mins", "minute", "minutes"], 60.0),
    (&["h", "hr", "hrs", "hour", "hours"], 3600.0),
    (&["d", "day", "days"], 86_400.0),
];

fn is_among(words: &[&str], text: &str) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub fn means_on(text: &str) -> bool {
    is_among(&ON, text)
}

pub fn means_off(text: &str) -> bool {
    is_among(&OFF, text)
}

pub fn means_default(text: &str) -> bool {
    is_among(&["auto", "default"], text)
}

pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if means_on(text) || means_off(text) {
            Ok(Self(means_on(text)))
        } else {
            Err("it must be `on` or `off`")
        }
    }
}

/// A number of things, which is 0 if they are `off`.
pub struct Count(pub usize);

impl FromStr for Count {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count = if means_off(text) { Ok(0) } else { text.parse() };
        count.map(Self).map_err(|_| "it must be a whole number")
    }
}

/// `Duration::MAX` if it is endless.
pub struct Timeout(pub Duration);

impl FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if is_among(&ENDLESS, text) {
            return Ok(Self(Duration::MAX));
        }
        match text.parse().ok().or_else(|| seconds_with_units(text)) {
            Some(seconds) if seconds >= 0.0 => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            _ => Err(
                "it must be a number of seconds, a time such as `30s`, `5m` or `1h30m`, or `inf`",
            ),
        }
    }
}

/// Of terms such as `1h 30min`.
fn seconds_with_units(mut text: &str) -> Option<f64> {
    let mut seconds = 0.0;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let unit_length = rest.find(|it: char| !it.is_alphabetic()).unwrap_or(rest.len());
        let (unit, rest) = rest.split_at(unit_length);
        let (_, scale) = UNITS.iter().find(|(names, _)| is_among(names, unit))?;
        seconds += number.trim().parse::<f64>().ok().filter(|it| *it >= 0.0)? * scale;
        text = rest;
    }
    Some(seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_with_or_without_units() {
        let read = |text: &str| text.parse().map(|Timeout(time)| time);
        for text in ["90", "90.0", "9e1", "90s", "90 S", "1.5m", "1min 30sec", "90000ms", ".025h"] {
            assert_eq!(read(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(read("1d2h"), Ok(Duration::from_secs(26 * 3600)));
        for text in ["inf", "INF", "+inf", "Never", "off", "1e99", "99999999999999999999d"] {
            assert_eq!(read(text), Ok(Duration::MAX), "{text}");
        }
        for text in ["nan", "-1", "-inf", "s", "1m30", "1m-5s", "1,5s", "5:00", "3 weeks", "5µs"] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
