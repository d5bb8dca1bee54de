//! Host lists, as people write them for Open MPI, MPICH and Horovod.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::Ipv6Addr;
use std::path::Path;

use burn_ccl::MAX_RANKS;

use crate::error::Result;

const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub struct Host {
    name: String,
    /// `None` if the list does not say.
    slots: Option<usize>,
}

pub fn read(path: &Path) -> Result<Vec<Host>> {
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES + 1)));
    let text =
        text.map_err(|error| format!("cannot read {} as UTF-8 text: {error}", path.display()))?;
    let hosts = match text.len() as u64 {
        ..=MAX_FILE_BYTES => parse(text.trim_start_matches('\u{feff}')),
        _ => Err("it is larger than 16 MiB".into()),
    };
    Ok(hosts.map_err(|error| format!("{}: {error}", path.display()))?)
}

/// A host that is named again gets more slots, as in the lists that schedulers write.
pub fn parse(text: &str) -> Result<Vec<Host>> {
    let (mut hosts, mut places) = (Vec::<Host>::new(), HashMap::new());
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default());
    for entry in lines.flat_map(|line| line.split(',')).map(str::trim).filter(|it| !it.is_empty()) {
        let host = host(entry).ok_or_else(|| {
            format!("{entry:?} is not `HOST`, `HOST:SLOTS` or `HOST slots=N`, with 1 to {MAX_RANKS} slots and no more than any `max_slots=N`")
        })?;
        let place = *places.entry(host.name.clone()).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(known) => known.slots = Some(known.slots.unwrap_or(1) + host.slots.unwrap_or(1)),
            None => hosts.push(host),
        }
    }
    if hosts.is_empty() { Err("the list names no host".into()) } else { Ok(hosts) }
}

fn host(entry: &str) -> Option<Host> {
    let mut words =
        entry.split(|it: char| it.is_whitespace() || it == '=').filter(|it| !it.is_empty());
    let first = words.next()?;
    let is_ipv6 =
        |name: &str| name.rsplit('@').next().is_some_and(|it| it.parse::<Ipv6Addr>().is_ok());
    let (name, mut slots) = match first.rsplit_once(':') {
        Some((name, slots)) if !is_ipv6(first) && !first.ends_with(']') => (name, Some(slots)),
        _ => (first, None),
    };
    let mut max_slots = None;
    while let Some(key) = words.next() {
        match (key.to_ascii_lowercase().as_str(), words.next()?) {
            ("slots" | "cpu" | "count", value) => slots = Some(value),
            ("max_slots" | "max-slots", value) => max_slots = Some(value.parse().ok()?),
            _ => return None,
        }
    }
    // Open MPI reads 0 as no maximum.
    let max_slots = max_slots.filter(|&most| most > 0);
    let slots = slots.map(str::parse).transpose().ok()?.or(max_slots);
    if max_slots.is_some_and(|most| slots > Some(most)) {
        return None;
    }
    let bare = name.replace(['[', ']'], "");
    // ssh may put the name into a shell command such as `ProxyCommand`, so it must be plain.
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-@".contains(it);
    let is_name = name.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_')
        && name.chars().all(is_plain)
        && !name.chars().all(|it| it.is_ascii_digit());
    let is_address = is_ipv6(&bare)
        && !bare.starts_with('-')
        && bare.chars().all(|it| it == ':' || is_plain(it));
    let is_valid = (is_name || is_address) && slots.is_none_or(|it| (1..=MAX_RANKS).contains(&it));
    is_valid.then_some(Host { name: bare, slots })
}

/// The host of each rank, or `None` for this one. Slots are filled in order; where the list gives
/// none, the ranks are shared out evenly.
pub fn assign(hosts: &[Host], ranks: Option<usize>) -> Result<Vec<Option<String>>> {
    let slots: usize = hosts.iter().map(|host| host.slots.unwrap_or(1)).sum();
    let (ranks, has_no_slot_counts) =
        (ranks.unwrap_or(slots), hosts.iter().all(|host| host.slots.is_none()));
    if ranks > MAX_RANKS {
        return Err(format!("{ranks} ranks are more than the limit of {MAX_RANKS}").into());
    } else if ranks > slots && !has_no_slot_counts {
        return Err(format!("-n is {ranks}, but the hosts have {slots} slots").into());
    }
    let placements = hosts.iter().enumerate().flat_map(|(at, Host { name, slots })| {
        let even = ranks / hosts.len() + usize::from(at < ranks % hosts.len());
        let is_here = matches!(name.as_str(), "localhost" | "127.0.0.1" | "::1");
        let count = if has_no_slot_counts { even } else { slots.unwrap_or(1) };
        std::iter::repeat_n((!is_here).then(|| name.clone()), count)
    });
    Ok(placements.take(ranks).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(list: &str, count: Option<usize>) -> Result<String> {
        let hosts = assign(&parse(list)?, count)?;
        Ok(Vec::from_iter(hosts.iter().map(|it| it.as_deref().unwrap_or("here"))).join(" "))
    }

    #[test]
    fn lists_in_every_style_place_ranks_alike() {
        for list in [
            "a:2,me@b",
            "a max_slots=2\nme@b",
            "a MAX-SLOTS=2\nme@b slots=1 max_slots=0",
            "a\nme@b\na\n",
            "# x\r\n\ta  slots = 2 max_slots=9 # y, z\r\n\r\nme@b,",
        ] {
            assert_eq!(ranks(list, None).unwrap(), "a a me@b");
        }
        assert_eq!(ranks("localhost,b", Some(5)).unwrap(), "here here here b b");
        assert_eq!(
            ranks("fd00::2,[fd00::3]:2,me@[fd00::4]", Some(4)).unwrap(),
            "fd00::2 fd00::3 fd00::3 me@fd00::4"
        );
    }

    #[test]
    fn what_is_no_host_is_refused() {
        for list in [
            "",
            "-oProxyCommand=x",
            "a;b",
            "$(x)",
            "$(x)@::1",
            "a:0",
            "a:b",
            "a max_slots=many",
            "a max_slots=99999",
            "a slots=4 max_slots=2",
            "a b",
            "a,4",
            "node[1-4]",
        ] {
            assert!(ranks(list, None).is_err(), "{list}");
        }
        assert!(ranks("a:2", Some(3)).unwrap_err().to_string().contains("2 slots"));
    }
}
