//! A copy of one process's statistics page.

use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;
use rustix::mm::MapFlags;

use super::files::MemoryFile;
use super::messages::{self, MessageRow};
use super::sessions::{self, SessionRow};
use super::waits::{self, WaitRow};
use super::{Counter, FILE_NAME, PAGE, Page};

pub struct Snapshot {
    /// In the order of [`Counter::ALL`].
    pub counters: Vec<u64>,
    pub sessions: Vec<SessionRow>,
    pub messages: Vec<MessageRow>,
    pub waits: Vec<WaitRow>,
}

impl Snapshot {
    /// `None` until this process has counted something.
    pub fn own() -> Option<Self> {
        PAGE.get().map(Self::of)
    }

    /// `None` unless `file` is a statistics page.
    pub fn read(file: &MemoryFile) -> Option<Self> {
        Some(Self::of(&Page::open(file.open_if(FILE_NAME, OFlags::RDONLY)?, MapFlags::PRIVATE)?))
    }

    fn of(page: &Page) -> Self {
        let rows = page.rows().iter().take(page.rows_in_use().load(Relaxed) as usize);
        Self {
            counters: Counter::ALL.iter().map(|&counter| page.value(counter)).collect(),
            sessions: rows.filter_map(sessions::read).collect(),
            messages: messages::read(page),
            waits: waits::read(page),
        }
    }
}
