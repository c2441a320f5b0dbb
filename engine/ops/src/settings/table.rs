//! The one list of variables: their names, accepted forms and parsers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use super::{Problem, Settings, values};
use crate::log::Filter;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const MILLISECOND: Duration = Duration::from_millis(1);

pub struct Variable {
    pub name: &'static str,
    /// Completes "expected ...".
    pub accepted: &'static str,
    reader: Reader,
}

enum Reader {
    /// Gets the value trimmed, in lower case and not empty.
    Text(fn(&mut Settings, &str) -> Option<()>),
    /// Gets the value trimmed and not empty. File names keep their case.
    Path(fn(&mut Settings, PathBuf)),
}

impl Variable {
    pub(super) fn apply(&self, settings: &mut Settings, value: &OsStr) -> Result<(), Problem> {
        let trimmed = OsStr::from_bytes(values::unquoted(value.as_bytes()));
        let applied = match self.reader {
            _ if trimmed.is_empty() => Some(()),
            Reader::Text(read) => {
                trimmed.to_str().and_then(|text| read(settings, &text.to_ascii_lowercase()))
            }
            Reader::Path(read) => {
                read(settings, trimmed.into());
                Some(())
            }
        };
        applied.ok_or_else(|| Problem::bad_value(self.name, value, self.accepted))
    }
}

macro_rules! text {
    ($name:literal, $field:ident, $accepted:literal, $parse:expr) => {
        Variable {
            name: $name,
            accepted: $accepted,
            reader: Reader::Text(|settings, text| {
                let parse: fn(&str) -> Option<_> = $parse;
                settings.$field = parse(text)?;
                Some(())
            }),
        }
    };
}

const fn path(name: &'static str, read: fn(&mut Settings, PathBuf)) -> Variable {
    Variable { name, accepted: "a file name", reader: Reader::Path(read) }
}

#[rustfmt::skip]
pub static VARIABLES: &[Variable] = &[
    text!("KEELGRAM_UDP_PORTS", udp_ports,
        "ports from 1 to 65535 and ranges, such as 5000,6000-6010, or all, or none",
        values::port_set),
    text!("KEELGRAM_NO_WAIT_PORTS", no_wait_ports,
        "ports from 1 to 65535 and ranges, such as 5000,6000-6010, or all, or none",
        values::port_set),
    text!("KEELGRAM_GROUPS", groups,
        "multicast groups, subnets of them and broadcast addresses, such as 239.1.2.3,ff05::/16,10.0.0.255, or all, or none",
        values::groups),
    text!("KEELGRAM_PLAIN_MEMBERS", plain_members,
        "on or off",
        values::switch),
    text!("KEELGRAM_FAMILY", family,
        "rds, off, or a number from 3 to 65535 other than 10 (IPv6) and 16 (netlink)",
        values::family),
    text!("KEELGRAM_LINKS", links,
        "a list of shm, verbs and tcp",
        values::links),
    text!("KEELGRAM_RAILS", rails,
        "a list of interface names, addresses and subnets, such as eth1,10.0.2.5, or all",
        values::rails),
    text!("KEELGRAM_PEERS", peers,
        "a list of subnets and addresses, such as 10.0.0.0/24,fd00::/64, or all",
        |text| values::subnets(text).map(Some)),
    text!("KEELGRAM_FALLBACK", fallback,
        "on or off",
        values::switch),
    text!("KEELGRAM_GO", go,
        "on or off",
        values::switch),
    text!("KEELGRAM_ABSORB", absorb,
        "on or off",
        values::switch),
    text!("KEELGRAM_DISCOVERY_TIMEOUT", discovery_timeout,
        "a time with its unit, from 1ms to 24h, such as 250ms",
        |text| values::duration(text).filter(|time| *time >= MILLISECOND)),
    text!("KEELGRAM_STALL_TIMEOUT", stall_timeout,
        "a time with its unit, up to 24h, such as 2s or 500ms, or 0, or never",
        values::duration_or_never),
    text!("KEELGRAM_LINGER", linger,
        "a time with its unit, up to 24h, such as 5s or 500ms, or 0",
        values::duration),
    text!("KEELGRAM_SPIN", spin,
        "a time with its unit, up to 24h, such as 50us, or 0",
        values::duration),
    text!("KEELGRAM_LOG", log,
        "off, error, warn, info, debug or trace, and MODULE=LEVEL entries, such as warn,session=debug",
        |text| Filter::from_directives(values::items(text))),
    path("KEELGRAM_LOG_FILE", |settings, path| {
        settings.log_file = Some(path).filter(|path| !path.as_os_str().eq_ignore_ascii_case("stderr"));
    }),
    path("KEELGRAM_STATS_FILE", |settings, path| settings.stats_file = Some(path)),
    Variable {
        accepted: "a directory",
        ..path("KEELGRAM_SHARED_DIR", |settings, path| settings.shared_dir = Some(path))
    },
    path("KEELGRAM_KEY_FILE", |settings, path| settings.key_file = Some(path)),
    text!("KEELGRAM_DISCOVERY_PORT", discovery_port,
        "a port from 1 to 65535",
        values::port),
    text!("KEELGRAM_LISTEN_PORTS", listen_ports,
        "one range of ports, such as 6560-6599",
        |text| values::port_range(text).map(Some)),
    text!("KEELGRAM_TRAFFIC_CLASS", traffic_class,
        "a number from 0 to 255, such as 106 or 0x6a, or a code point, such as dscp 26",
        |text| super::traffic_class::parse(text).map(Some)),
    text!("KEELGRAM_SEGMENT_SIZE", segment_bytes,
        "a size from 1KiB to 64KiB",
        |text| values::size(text, KIB..=64 * KIB)),
    text!("KEELGRAM_HEARTBEAT", heartbeat,
        "a time with its unit, from 1ms to 24h, such as 50ms",
        |text| values::duration(text).filter(|time| *time >= MILLISECOND)),
    text!("KEELGRAM_IDLE_TIMEOUT", idle_timeout,
        "a time with its unit, from 1ms to 24h, such as 60s, or never",
        |text| values::duration_or_never(text).filter(|time| time.is_none_or(|time| time >= MILLISECOND))),
    text!("KEELGRAM_MAX_SESSIONS", max_sessions,
        "a number from 1 to 65536",
        |text| values::number(text, 1..=65536)),
    text!("KEELGRAM_RECEIVE_MEMORY", receive_memory_bytes,
        "a size from 64KiB to 1024GiB, such as 256MiB",
        |text| values::size(text, 64 * KIB..=1024 * GIB)),
    text!("KEELGRAM_INBOX_SIZE", inbox_bytes,
        "a size from 64KiB to 8MiB, such as 1MiB",
        |text| values::size(text, 64 * KIB..=8 * MIB)),
];
