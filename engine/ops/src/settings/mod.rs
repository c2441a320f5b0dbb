//! The `KEELGRAM_*` variables, read once for the life of the process.

mod groups;
mod key;
mod ports;
mod problem;
mod table;
#[cfg(test)]
mod tests;
mod traffic_class;
mod values;

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use groups::GroupSet;
use ipnet::IpNet;
pub use key::Key;
use once_cell::race::OnceBox;
pub use ports::PortSet;
pub use problem::Problem;
pub use table::{VARIABLES, Variable};
pub use values::duration as parse_duration;

use crate::log::{self, Filter};

const PREFIX: &str = "KEELGRAM_";
const INBOX_BYTES: usize = 1 << 20;
/// Plain senders cannot be made to wait, so the inbox's size is the longest pause that loses nothing.
const ABSORBING_INBOX_BYTES: usize = 8 << 20;

/// Lock-free, so that a fork during the first call cannot strand the child.
static SETTINGS: OnceBox<Settings> = OnceBox::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkChoice {
    Shm,
    Verbs,
    Tcp,
}

/// One entry of `KEELGRAM_RAILS`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RailChoice {
    Interface(String),
    /// One address, or every local address in a subnet.
    Addresses(IpNet),
}

impl RailChoice {
    pub fn matches(&self, interface: &str, address: IpAddr) -> bool {
        match self {
            Self::Interface(name) => name.eq_ignore_ascii_case(interface),
            Self::Addresses(subnet) => subnet.contains(&address),
        }
    }
}

/// Every setting. `docs/settings.md` gives their meanings.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub udp_ports: PortSet,
    /// Sends to or from these never wait.
    pub no_wait_ports: PortSet,
    /// Routed when the destination port is listed too.
    pub groups: GroupSet,
    /// Whether a group may have members without the library on other hosts.
    pub plain_members: bool,
    /// The address family served as RDS.
    pub family: Option<i32>,
    /// Best first.
    pub links: Vec<LinkChoice>,
    /// Best first. Empty means every usable interface.
    pub rails: Vec<RailChoice>,
    /// `None` means the directly attached subnets.
    pub peers: Option<Vec<IpNet>>,
    pub fallback: bool,
    pub go: bool,
    pub absorb: bool,
    pub discovery_timeout: Duration,
    /// `None` never drops.
    pub stall_timeout: Option<Duration>,
    pub linger: Duration,
    pub spin: Duration,
    pub log: Filter,
    /// `None` means standard error.
    pub log_file: Option<PathBuf>,
    pub stats_file: Option<PathBuf>,
    pub shared_dir: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// What `key_file` held at load: the program may later lose the right or the root to read it.
    pub key: Option<Key>,
    pub discovery_port: u16,
    /// Where the engine's own sockets bind. `None` leaves the choice to the kernel.
    pub listen_ports: Option<RangeInclusive<u16>>,
    /// The IP header's byte on RoCE packets. `None` keeps the port's default.
    pub traffic_class: Option<u8>,
    /// The most payload in one packet of a session.
    pub segment_bytes: usize,
    /// The interval between tests of a path. Silent loss is found in about four of them.
    pub heartbeat: Duration,
    /// `None` keeps idle sessions for ever.
    pub idle_timeout: Option<Duration>,
    pub max_sessions: usize,
    /// The cap on what all of a process's sockets together hold unread.
    pub receive_memory_bytes: usize,
    /// The least that a UDP socket queues before it stalls.
    pub inbox_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            udp_ports: PortSet::default(),
            no_wait_ports: PortSet::default(),
            groups: GroupSet::default(),
            plain_members: true,
            family: Some(libc::AF_RDS),
            links: vec![LinkChoice::Shm, LinkChoice::Verbs, LinkChoice::Tcp],
            rails: Vec::new(),
            peers: None,
            fallback: true,
            go: true,
            absorb: false,
            discovery_timeout: Duration::from_millis(250),
            stall_timeout: Some(Duration::from_secs(2)),
            linger: Duration::from_secs(5),
            spin: Duration::from_micros(50),
            log: Filter::default(),
            log_file: None,
            stats_file: None,
            shared_dir: None,
            key_file: None,
            key: None,
            discovery_port: 6556,
            listen_ports: None,
            traffic_class: None,
            segment_bytes: 32 << 10,
            heartbeat: Duration::from_millis(50),
            idle_timeout: Some(Duration::from_secs(60)),
            max_sessions: 4096,
            receive_memory_bytes: 256 << 20,
            inbox_bytes: INBOX_BYTES,
        }
    }
}

impl Settings {
    pub fn allows(&self, link: LinkChoice) -> bool {
        self.links.contains(&link)
    }

    /// The place of a local address in `KEELGRAM_RAILS`, lower being better, if it may be used.
    pub fn rail_rank(&self, interface: &str, address: IpAddr) -> Option<usize> {
        if self.rails.is_empty() {
            return Some(0);
        }
        self.rails.iter().position(|choice| choice.matches(interface, address))
    }

    /// Where senders to groups announce themselves.
    pub fn group_port(&self) -> u16 {
        self.discovery_port.checked_add(1).unwrap_or(u16::MAX - 1)
    }

    fn route_nothing(&mut self) {
        self.udp_ports = PortSet::default();
        self.family = None;
    }
}

/// The process's settings. The first call reads the environment and reports its problems.
#[inline]
pub fn get() -> &'static Settings {
    SETTINGS.get().unwrap_or_else(read_environment)
}

/// For a caller that cannot afford the stack frame that reading them would need.
#[inline(always)]
pub fn if_read() -> Option<&'static Settings> {
    SETTINGS.get()
}

/// Makes `settings` the process's own in place of the environment's. Does nothing after [`get`].
pub fn install(settings: Settings) {
    SETTINGS.get_or_init(|| Box::new(settings));
}

#[cold]
fn read_environment() -> &'static Settings {
    // SAFETY: getauxval only reads the vector that the kernel passed to the process.
    let is_setuid = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    // The variables name files to read and write, and a setuid program's caller chose them.
    let (settings, problems) = load(std::env::vars_os().filter(|_| !is_setuid));
    let is_first = SETTINGS.set(Box::new(settings)).is_ok();
    let settings = get();
    if is_first {
        problems.iter().for_each(log::report_problem);
    }
    settings
}

/// [`parse`], and then what depends on the process: its working directory and the key file.
pub fn load<N: AsRef<OsStr>, V: AsRef<OsStr>>(
    variables: impl IntoIterator<Item = (N, V)>,
) -> (Settings, Vec<Problem>) {
    let (mut settings, mut problems) = parse(variables);
    for path in [&mut settings.log_file, &mut settings.stats_file, &mut settings.shared_dir]
        .into_iter()
        .flatten()
    {
        if let Ok(absolute) = std::path::absolute(&*path) {
            *path = absolute;
        }
    }
    if let Some(path) = &settings.key_file {
        match Key::read(path) {
            Ok(key) => settings.key = Some(key),
            Err(error) => {
                problems.push(Problem::BadKey { path: path.clone(), cause: error.to_string() });
                settings.route_nothing();
            }
        }
    }
    (settings, problems)
}

/// Reads settings from names and values, touching nothing else. After a bad value they route
/// nothing.
pub fn parse<N: AsRef<OsStr>, V: AsRef<OsStr>>(
    variables: impl IntoIterator<Item = (N, V)>,
) -> (Settings, Vec<Problem>) {
    let mut settings = Settings { inbox_bytes: 0, ..Settings::default() };
    let mut problems = Vec::new();
    for (name, value) in variables {
        let (name, value) = (name.as_ref(), value.as_ref());
        if !is_ours(name) {
            continue;
        }
        match VARIABLES.iter().find(|variable| name == variable.name) {
            Some(variable) => problems.extend(variable.apply(&mut settings, value).err()),
            None => problems.push(Problem::unknown_name(name)),
        }
    }
    if settings.inbox_bytes == 0 {
        settings.inbox_bytes = if settings.absorb { ABSORBING_INBOX_BYTES } else { INBOX_BYTES };
    }
    settings.udp_ports.leave_out_of_all(settings.discovery_port);
    if !settings.groups.is_empty() {
        settings.udp_ports.leave_out_of_all(settings.group_port());
    }
    if problems.iter().any(Problem::is_fatal) {
        settings.route_nothing();
    }
    (settings, problems)
}

/// Whether a variable's name was meant for Keelgram, even if in the wrong case.
pub fn is_ours(name: &OsStr) -> bool {
    let start = name.as_bytes().get(..PREFIX.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(PREFIX.as_bytes()))
}

/// `pattern` with each `%p` replaced by `pid`.
pub fn path_for_process(pattern: &Path, pid: u32) -> PathBuf {
    let mut path = Vec::new();
    let mut rest = pattern.as_os_str().as_bytes();
    while let Some((&byte, tail)) = rest.split_first() {
        if let Some(after) = rest.strip_prefix(b"%p") {
            path.extend(pid.to_string().bytes());
            rest = after;
        } else {
            path.push(byte);
            rest = tail;
        }
    }
    OsString::from_vec(path).into()
}
