//! Parsers for each kind of value. Their input is trimmed and in lower case.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

use super::{GroupSet, LinkChoice, PortSet, RailChoice};

/// Keeps sums of times and instants far from overflow.
const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);

/// nftables and systemd write a range of ports with the first, iptables and ufw with the second.
const RANGE_MARKS: [char; 2] = ['-', ':'];

/// The kernel's limit on a network interface's name.
const INTERFACE_NAME_BYTES: usize = libc::IFNAMSIZ - 1;

/// A value without the spaces and quotes around it. A shell would remove them, but Docker's env
/// files and Compose's lists pass them on.
pub(super) fn unquoted(value: &[u8]) -> &[u8] {
    match value.trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner.trim_ascii(),
        bare => bare,
    }
}

pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// At least one item, and each only once.
fn list<T: PartialEq>(text: &str, parse: fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let mut list = Vec::new();
    for item in items(text) {
        let item = parse(item)?;
        if !list.contains(&item) {
            list.push(item);
        }
    }
    (!list.is_empty()).then_some(list)
}

pub(super) fn number(text: &str, allowed: RangeInclusive<usize>) -> Option<usize> {
    text.parse().ok().filter(|number| allowed.contains(number))
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match text {
        "on" | "yes" | "true" | "1" => Some(true),
        "off" | "no" | "false" | "0" => Some(false),
        _ => None,
    }
}

pub(super) fn port(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|&port| port != 0)
}

pub(super) fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(RANGE_MARKS).unwrap_or((text, text));
    Some(port(first)?..=port(last)?).filter(|range| !range.is_empty())
}

pub(super) fn port_set(text: &str) -> Option<PortSet> {
    match text {
        "all" => return Some(PortSet::all()),
        "none" | "off" => return Some(PortSet::default()),
        _ => {}
    }
    // Spaces part items, but not in "6000 - 6010".
    let text = text.split(RANGE_MARKS).map(str::trim).collect::<Vec<_>>().join("-");
    let mut ports = PortSet::default();
    for item in items(&text) {
        ports.insert(port_range(item)?);
    }
    (!ports.is_empty()).then_some(ports)
}

pub(super) fn family(text: &str) -> Option<Option<i32>> {
    // Taking over one of these would cut the program, and the engine, off from the network.
    const NEEDED: [i32; 5] =
        [libc::AF_UNSPEC, libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    match text {
        "rds" | "af_rds" | "pf_rds" => Some(Some(libc::AF_RDS)),
        "off" | "none" => Some(None),
        _ => {
            let family = i32::from(text.parse::<libc::sa_family_t>().ok()?);
            (!NEEDED.contains(&family)).then_some(Some(family))
        }
    }
}

pub(super) fn links(text: &str) -> Option<Vec<LinkChoice>> {
    list(text, |item| match item {
        "shm" => Some(LinkChoice::Shm),
        "verbs" => Some(LinkChoice::Verbs),
        "tcp" => Some(LinkChoice::Tcp),
        _ => None,
    })
}

fn subnet(text: &str) -> Option<IpNet> {
    let single = || text.parse::<IpAddr>().ok().map(|address| address.to_canonical().into());
    text.parse::<IpNet>().ok().map(|subnet| subnet.trunc()).or_else(single)
}

pub(super) fn subnets(text: &str) -> Option<Vec<IpNet>> {
    list(if text == "all" { "0.0.0.0/0,::/0" } else { text }, subnet)
}

pub(super) fn groups(text: &str) -> Option<GroupSet> {
    // A subnet's broadcast address ends in at least two one bits.
    let may_be_group = |subnet: &IpNet| match subnet.addr() {
        _ if subnet.network().is_multicast() && subnet.broadcast().is_multicast() => true,
        IpAddr::V4(address) => address.to_bits() & 3 == 3 && subnet.prefix_len() == 32,
        IpAddr::V6(_) => false,
    };
    match text {
        "none" | "off" => Some(GroupSet::default()),
        "all" => subnets(text).map(GroupSet::new),
        _ => subnets(text).filter(|list| list.iter().all(may_be_group)).map(GroupSet::new),
    }
}

pub(super) fn rails(text: &str) -> Option<Vec<RailChoice>> {
    // Linux lets no interface have this name.
    if text == "all" {
        return Some(Vec::new());
    }
    list(text, |item| {
        subnet(item)
            .map(RailChoice::Addresses)
            .or_else(|| is_interface_name(item).then(|| RailChoice::Interface(item.to_owned())))
    })
}

/// Whether the kernel would allow this name, and it is not a mistyped address or list.
fn is_interface_name(text: &str) -> bool {
    text.len() <= INTERFACE_NAME_BYTES
        && !text.contains(|c: char| "/:;*'\"[]".contains(c) || c.is_control())
        && !text.chars().all(|c| c.is_ascii_digit() || c == '.')
}

/// Splits "1.5 ms" into its amount and unit.
fn quantity(text: &str) -> Option<(f64, &str)> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (amount, unit) = text.split_at(digits);
    Some((amount.parse().ok()?, unit.trim_start()))
}

/// A time such as `250ms` or `1.5 s`. Only zero may go without a unit, which would be a guess.
pub fn duration(text: &str) -> Option<Duration> {
    if text == "off" {
        return Some(Duration::ZERO);
    }
    let (amount, unit) = quantity(text)?;
    let nanoseconds = match unit {
        "" if amount == 0.0 => 0.0,
        "ns" | "nsec" => 1.0,
        "us" | "usec" | "\u{b5}s" | "\u{3bc}s" => 1e3,
        "ms" | "msec" => 1e6,
        "s" | "sec" | "secs" | "second" | "seconds" => 1e9,
        "m" | "min" | "minute" | "minutes" => 60e9,
        "h" | "hour" | "hours" => 3600e9,
        _ => return None,
    };
    Some(Duration::from_nanos((amount * nanoseconds).round() as u64))
        .filter(|time| *time <= LONGEST)
}

pub(super) fn duration_or_never(text: &str) -> Option<Option<Duration>> {
    match text {
        "never" => Some(None),
        // It could mean either "never wait" or "never time out".
        "off" => None,
        _ => duration(text).map(Some),
    }
}

/// A size such as `4096`, `64k` or `1.5 MiB`. Every unit is a power of two.
pub(super) fn size(text: &str, allowed: RangeInclusive<usize>) -> Option<usize> {
    let (amount, unit) = quantity(text)?;
    let shift = match unit {
        "" | "b" | "bytes" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    Some((amount * f64::from(1 << shift)) as usize).filter(|bytes| allowed.contains(bytes))
}
