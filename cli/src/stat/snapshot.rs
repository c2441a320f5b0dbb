//! One reading of every visible engine. Its fields are the JSON's, so they never change.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use keelgram_ops::stats::Counter;
use keelgram_ops::stats::groups::{Carriage, GroupRow};
use keelgram_ops::stats::sessions::SessionRow;
use keelgram_ops::stats::waits::WaitRow;
use keelgram_proto::Kind;
use keelgram_socket::survey::{Engine, SocketRow};
use serde::Serialize;

use crate::network;
use crate::procfs::{self, UdpSocket};

#[derive(Serialize)]
pub struct Snapshot {
    #[serde(skip)]
    taken: Instant,
    pub processes: Vec<Process>,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub user: u32,
    pub name: String,
    counters: BTreeMap<&'static str, u64>,
    pub rates: Option<Rates>,
    pub sockets: Vec<Socket>,
    pub sessions: Vec<Session>,
    /// The longest first.
    pub waits: Vec<Wait>,
    pub groups: Vec<Group>,
}

/// One member of a feed that this process sends, or one feed that it receives.
#[derive(Serialize)]
pub struct Group {
    pub group: SocketAddr,
    pub source: SocketAddr,
    pub direction: &'static str,
    /// The member's host. `None` in a feed that is received, or that has no routed member.
    pub member: Option<IpAddr>,
    pub by: &'static str,
    pub lag: u64,
    pub repairs: u64,
    pub left_behind: bool,
}

/// Each a second.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Rates {
    pub tx_pkts: u64,
    pub tx_bytes: u64,
    pub rx_pkts: u64,
    pub rx_bytes: u64,
}

#[derive(Serialize)]
pub struct Socket {
    pub kind: &'static str,
    pub address: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub queued_datagrams: u64,
    pub queued_bytes: u64,
    pub limit_bytes: u64,
    pub stalled: bool,
    pub high_water_bytes: u64,
    /// `None` where the kernel has no UDP socket that could drop, or counts discarded copies as drops.
    pub kernel_drops: Option<u64>,
}

/// What one receiver has cost this process's sends. With no name, it is all those long unused.
#[derive(Serialize)]
pub struct Wait {
    pub kind: Option<&'static str>,
    pub receiver: Option<SocketAddr>,
    pub seconds: f64,
    pub refused_sends: u64,
}

/// The kernel's UDP sockets, read once for each network namespace.
#[derive(Default)]
struct KernelSockets(HashMap<Option<PathBuf>, HashMap<u64, UdpSocket>>);

impl KernelSockets {
    fn seen_by(&mut self, pid: u32) -> &HashMap<u64, UdpSocket> {
        let process = PathBuf::from(format!("/proc/{pid}"));
        let namespace = fs::read_link(process.join("ns/net")).ok();
        self.0.entry(namespace).or_insert_with(|| procfs::udp_sockets(&process))
    }
}

#[derive(Serialize)]
pub struct Session {
    pub rail: IpAddr,
    pub peer: IpAddr,
    pub link: Option<&'static str>,
    pub sent: u64,
    pub received: u64,
    pub unacknowledged: u64,
    pub stalled_ports: u64,
    pub failovers: u64,
}

impl Snapshot {
    /// Of these processes or, if none is named, of all.
    pub fn take(pids: &[u32]) -> Self {
        let engines = keelgram_socket::survey::survey();
        let chosen = engines.iter().filter(|engine| pids.is_empty() || pids.contains(&engine.pid));
        let mut kernel = KernelSockets::default();
        let processes = chosen.filter_map(|engine| Process::of(engine, kernel.seen_by(engine.pid)));
        Self { taken: Instant::now(), processes: processes.collect() }
    }

    pub fn with_rates_since(mut self, earlier: &Self) -> Self {
        let seconds = (self.taken - earlier.taken).as_secs_f64();
        for process in &mut self.processes {
            let before = earlier.processes.iter().find(|before| before.pid == process.pid);
            process.rates = before.map(|before| {
                let rate = |counter| {
                    // Counters start again at exec.
                    let added = process.count(counter).saturating_sub(before.count(counter));
                    (added as f64 / seconds).round() as u64
                };
                Rates {
                    tx_pkts: rate(Counter::TxPkts),
                    tx_bytes: rate(Counter::TxBytes),
                    rx_pkts: rate(Counter::RxPkts),
                    rx_bytes: rate(Counter::RxBytes),
                }
            });
        }
        self
    }
}

impl Process {
    /// `None` if it has ended meanwhile.
    fn of(engine: &Engine, kernel: &HashMap<u64, UdpSocket>) -> Option<Self> {
        let mut sockets: Vec<_> =
            engine.sockets().iter().map(|row| Socket::of(row, kernel.get(&row.inode))).collect();
        sockets.sort_by_key(|socket| (socket.kind, socket.address, socket.peer));
        let mut waits = engine.waits.clone();
        waits.sort_by_key(|row| Reverse((row.waited, row.refusals)));
        Some(Self {
            pid: engine.pid,
            user: fs::metadata(format!("/proc/{}", engine.pid)).ok()?.uid(),
            name: engine.command.clone(),
            counters: Counter::ALL
                .iter()
                .map(|&each| (each.name(), engine.counter(each)))
                .collect(),
            rates: None,
            sockets,
            sessions: engine.sessions.iter().map(Session::of).collect(),
            waits: waits.iter().map(Wait::of).collect(),
            groups: engine.groups.iter().map(Group::of).collect(),
        })
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.counters[counter.name()]
    }
}

impl Socket {
    fn of(row: &SocketRow, kernel: Option<&UdpSocket>) -> Self {
        Self {
            kind: kind_name(row.kind),
            address: row.local,
            peer: row.peer,
            queued_datagrams: row.queued_datagrams as u64,
            queued_bytes: row.queued_bytes as u64,
            limit_bytes: row.quota_bytes as u64,
            stalled: row.is_stalled,
            high_water_bytes: row.high_water_bytes as u64,
            kernel_drops: kernel.filter(|_| !row.discards_copies).map(|socket| socket.drops),
        }
    }

    pub fn name(&self) -> String {
        self.address.map_or("unbound".into(), |address| address.to_string())
    }
}

impl Wait {
    fn of(row: &WaitRow) -> Self {
        Self {
            kind: row.receiver.map(|(kind, _)| kind_name(kind)),
            receiver: row.receiver.map(|(_, address)| address),
            seconds: row.waited.as_secs_f64(),
            refused_sends: row.refusals,
        }
    }

    pub fn name(&self) -> String {
        self.receiver.map_or("others".into(), |address| address.to_string())
    }
}

impl Group {
    fn of(row: &GroupRow) -> Self {
        Self {
            group: row.group,
            source: row.source,
            direction: if row.is_sent { "sent" } else { "received" },
            member: row.member.map(|member| member.ip()),
            by: match row.carriage {
                Carriage::Kernel => "kernel",
                Carriage::SharedMemory => "shm",
                Carriage::Session => "session",
                Carriage::Fabric => "rdma-multicast",
            },
            lag: row.lag,
            repairs: row.repairs,
            left_behind: row.is_left_behind,
        }
    }

    pub fn member_name(&self) -> String {
        let unnamed = if self.direction == "sent" { "none" } else { "this process" };
        self.member.map_or(unnamed.into(), |member| member.to_string())
    }
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Udp => "udp",
        Kind::Rds => "rds",
    }
}

impl Session {
    fn of(row: &SessionRow) -> Self {
        Self {
            rail: row.local,
            peer: row.peer,
            link: row.link.map(network::link_name),
            sent: row.sent,
            received: row.received,
            unacknowledged: row.unacknowledged,
            stalled_ports: row.stalled_ports,
            failovers: row.failovers,
        }
    }
}
