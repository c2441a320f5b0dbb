//! Every running engine that the caller may see. `/proc` leads to their pages and inboxes, so the
//! programs do nothing, and may even be stopped.

use std::ffi::CStr;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::mm::MapFlags;

use super::messages::{self, MessageRow};
use super::sessions::{self, SessionRow};
use super::{Counter, FILE_NAME, FORMAT, PAGE, PAGE_BYTES, Page};
use crate::envelope::Kind;
use crate::inbox::{self, Store};
use crate::socket::registry;
use crate::sys::memory::Mapping;
use crate::sys::process;

#[derive(Default)]
pub struct Engine {
    pub pid: u32,
    /// As the process named itself: any bytes, made valid UTF-8.
    pub command: String,
    /// It is in the caller's network namespace.
    pub shares_network: bool,
    pub sessions: Vec<SessionRow>,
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
    pub quota_bytes: usize,
    pub is_stalled: bool,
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
                quota_bytes: inbox.quota_bytes(),
                is_stalled: inbox.stalled_since().is_some(),
            }
        };
        self.inboxes.iter().map(row).collect()
    }

    /// Needs no `/proc`.
    fn own() -> Option<Self> {
        let mut engine = Self { pid: process::id(), shares_network: true, ..Self::default() };
        registry::all().iter().for_each(|socket| engine.add_inbox(socket.inbox_file()));
        PAGE.get().into_iter().for_each(|page| engine.add_page(page));
        engine.named(Path::new("/proc/self"))
    }

    /// The engine of the process that has this directory in `/proc`.
    pub fn read(process: &Path) -> Option<Self> {
        let mut engine = Self::default();
        for entry in fs::read_dir(process.join("fd")).ok()?.flatten() {
            let Ok(target) = fs::read_link(entry.path()) else { continue };
            let name = target.as_os_str().as_bytes().strip_prefix(b"/memfd:").unwrap_or_default();
            let open = |wanted: &CStr| {
                let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
                let is_wanted = name.strip_prefix(wanted.to_bytes()) == Some(b" (deleted)");
                is_wanted
                    .then(|| rustix::fs::open(entry.path(), flags, Mode::empty()).ok())
                    .flatten()
            };
            if let Some(file) = open(inbox::FILE_NAME) {
                engine.add_inbox(file.as_fd());
            } else if let Some(memory) =
                open(FILE_NAME).and_then(|it| Mapping::new(it, MapFlags::PRIVATE).ok())
            {
                engine.add_page(&Page::new(memory, None));
            }
        }
        engine.named(process)
    }

    fn add_inbox(&mut self, file: BorrowedFd<'_>) {
        self.inboxes
            .extend(Store::open(file, MapFlags::PRIVATE).ok().filter(|it| it.identity().0 != 0));
    }

    fn add_page(&mut self, page: &Page) {
        if page.memory.bytes() == PAGE_BYTES && page.format().load(Relaxed) == FORMAT {
            self.counters = Counter::ALL.iter().map(|&counter| page.value(counter)).collect();
            let rows = page.rows().iter().take(page.rows_in_use().load(Relaxed) as usize);
            self.sessions = rows.filter_map(sessions::read).collect();
            self.messages = messages::read(page);
        }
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
