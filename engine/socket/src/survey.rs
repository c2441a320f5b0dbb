//! Every running engine that the caller may see. `/proc` leads to their pages and inboxes, so the
//! programs do nothing, and may even be stopped.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use keelgram_ops::stats::groups::{self, GroupRow};
use keelgram_ops::stats::messages::MessageRow;
use keelgram_ops::stats::sessions::SessionRow;
use keelgram_ops::stats::waits::WaitRow;
use keelgram_ops::stats::{Counter, Snapshot, files};
use keelgram_proto::Kind;
use keelgram_shm::Store;
use keelgram_sys::process;
use rustix::fs::OFlags;
use rustix::mm::MapFlags;

use crate::Runtime;

#[derive(Default)]
pub struct Engine {
    pub pid: u32,
    /// As the process named itself: any bytes, made valid UTF-8.
    pub command: String,
    /// It is in the caller's network namespace.
    pub shares_network: bool,
    pub sessions: Vec<SessionRow>,
    pub waits: Vec<WaitRow>,
    pub groups: Vec<GroupRow>,
    counters: Vec<u64>,
    pub(crate) messages: Vec<MessageRow>,
    pub(crate) inboxes: Vec<Store>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketRow {
    pub kind: Kind,
    pub inode: u64,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub queued_datagrams: usize,
    pub queued_bytes: usize,
    pub high_water_bytes: usize,
    pub quota_bytes: usize,
    pub is_stalled: bool,
    /// The kernel's count of its drops includes the copies of routed feeds, and so means nothing.
    pub discards_copies: bool,
}

/// In order of process id.
pub fn survey() -> Vec<Engine> {
    let network = |process: &Path| fs::metadata(process.join("ns/net")).map(|it| it.ino()).ok();
    let own_network = network(Path::new("/proc/self"));
    let mut engines: Vec<_> = Engine::own().into_iter().collect();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if let Some(pid) = pid.filter(|&pid| pid != process::id())
            && let Some(engine) = Engine::read(&entry.path())
        {
            engines.push(Engine {
                pid,
                shares_network: network(&entry.path()) == own_network,
                ..engine
            });
        }
    }
    engines.sort_by_key(|engine| engine.pid);
    engines
}

impl Engine {
    pub fn counter(&self, counter: Counter) -> u64 {
        self.counters.get(counter as usize).copied().unwrap_or(0)
    }

    pub fn sockets(&self) -> Vec<SocketRow> {
        let row = |inbox: &Store| {
            let (names, depth) = (inbox.names(), inbox.queue().depth());
            SocketRow {
                kind: inbox.kind(),
                inode: inbox.identity().1,
                local: names.local,
                peer: names.peer,
                queued_datagrams: depth.datagrams,
                queued_bytes: depth.bytes,
                high_water_bytes: inbox.high_water_bytes(),
                quota_bytes: inbox.quota_bytes(),
                is_stalled: inbox.stalled_since().is_some(),
                discards_copies: inbox.state().has_subscribed(),
            }
        };
        self.inboxes.iter().map(row).collect()
    }

    /// Needs no `/proc`.
    fn own() -> Option<Self> {
        let mut engine = Self { pid: process::id(), shares_network: true, ..Self::default() };
        Runtime::get()
            .registry()
            .all()
            .iter()
            .for_each(|socket| engine.add_inbox(socket.share_inbox_file()));
        Snapshot::own().into_iter().for_each(|page| engine.add_page(page));
        engine.named(Path::new("/proc/self"))
    }

    /// The engine of the process that has this directory in `/proc`.
    pub fn read(process: &Path) -> Option<Self> {
        let mut engine = Self::default();
        for file in files::of(process).ok()? {
            if let Some(inbox) = file.open_if(keelgram_shm::FILE_NAME, OFlags::RDONLY) {
                engine.add_inbox(inbox.as_fd());
            } else if let Some(page) = Snapshot::read(&file) {
                engine.add_page(page);
            } else if let Some(rows) = groups::read(&file) {
                engine.groups = rows;
            }
        }
        engine.named(process)
    }

    fn add_inbox(&mut self, file: BorrowedFd<'_>) {
        self.inboxes
            .extend(Store::open(file, MapFlags::PRIVATE).ok().filter(|it| it.identity().0 != 0));
    }

    fn add_page(&mut self, page: Snapshot) {
        let Snapshot { counters, sessions, messages, waits } = page;
        (self.counters, self.sessions, self.messages, self.waits) =
            (counters, sessions, messages, waits);
    }

    fn named(mut self, process: &Path) -> Option<Self> {
        if self.counters.is_empty() && self.inboxes.is_empty() {
            return None;
        }
        let name = fs::read(process.join("comm")).unwrap_or_default();
        self.command =
            String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned();
        Some(self)
    }
}
