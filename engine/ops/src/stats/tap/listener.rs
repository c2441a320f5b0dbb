//! A capture's side of one process's tap.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use keelgram_sys::clock;
use rustix::fs::OFlags;
use rustix::mm::MapFlags;

use super::ring::{self, Reader, Sighting};
use super::{LEASE, datagrams_counted};
use crate::stats::{FILE_NAME, Page, files};

/// Has the writers of a file, if it is an inbox, note each arrival until this time.
type StampUntil = fn(&files::MemoryFile, u64);

pub struct Listener {
    /// Its directory in `/proc`.
    process: PathBuf,
    stamp_until: StampUntil,
    page: Page,
    page_inode: u64,
    ring: Option<Reader>,
    rings_seen: u64,
    /// The process's datagram counters, as far as they are accounted for, while there is no ring.
    counted: u64,
    /// Until the tap first opens, what passes is from before the capture.
    is_starting: bool,
    missed: u64,
}

impl Listener {
    /// `None` if the process has routed nothing yet. `is_new`: it began after the capture did, so
    /// whatever it has done so far was missed.
    pub fn attach(
        process: &Path,
        is_new: bool,
        stamp_until: StampUntil,
    ) -> io::Result<Option<Self>> {
        let Some((file, page_inode)) = page_file(&files::of(process)?) else { return Ok(None) };
        let Some(page) = Page::open(file, MapFlags::SHARED) else { return Ok(None) };
        let mut listener = Self {
            process: process.into(),
            rings_seen: page.tap_control().rings_made.load(Acquire),
            counted: if is_new { 0 } else { datagrams_counted(&page) },
            stamp_until,
            page,
            page_inode,
            ring: None,
            is_starting: !is_new,
            missed: 0,
        };
        if let Some(mut ring) = listener.find_ring() {
            if !is_new {
                ring.skip_to_present();
            }
            listener.follow(ring);
        }
        listener.renew();
        Ok(Some(listener))
    }

    /// Call well within each [`LEASE`]. Returns false once the process has ended, has become
    /// another program or may no longer be inspected.
    pub fn renew(&self) -> bool {
        let files = files::of(&self.process).unwrap_or_default();
        if page_file(&files).is_none_or(|(_, inode)| inode != self.page_inode) {
            return false;
        }
        let until = clock::wall_time() + LEASE.as_nanos() as u64;
        self.page.tap_control().leased_until.store(until, Relaxed);
        files.iter().for_each(|file| (self.stamp_until)(file, until));
        true
    }

    /// Visits each datagram that has passed since the last call, with as much of its payload as
    /// was copied.
    pub fn drain(&mut self, mut visit: impl FnMut(Sighting, &[u8])) {
        let rings_made = self.page.tap_control().rings_made.load(Acquire);
        self.drain_ring(&mut visit);
        if self.ring.is_none() && self.rings_seen != rings_made {
            self.rings_seen = rings_made;
            if let Some(ring) = self.find_ring() {
                self.follow(ring);
                self.drain_ring(&mut visit);
            }
        }
    }

    /// Drains once more, and returns how many datagrams were missed in all.
    pub fn finish(mut self, visit: impl FnMut(Sighting, &[u8])) -> u64 {
        let counted = datagrams_counted(&self.page);
        self.drain(visit);
        let untapped = if self.ring.is_none() { counted.saturating_sub(self.counted) } else { 0 };
        self.missed.saturating_add(untapped)
    }

    fn drain_ring(&mut self, visit: impl FnMut(Sighting, &[u8])) {
        let Some(ring) = &mut self.ring else { return };
        let is_closed = ring.is_closed();
        self.missed = self.missed.saturating_add(ring.drain(visit));
        if is_closed {
            (self.counted, self.ring) = (ring.counted(), None);
        }
    }

    fn find_ring(&self) -> Option<Reader> {
        let files = files::of(&self.process).ok()?;
        // After `exec` the ring would be another page's.
        page_file(&files).filter(|&(_, inode)| inode == self.page_inode)?;
        let open =
            |it: &files::MemoryFile| Reader::open(it.open_if(ring::FILE_NAME, OFlags::RDONLY)?);
        files.iter().filter_map(open).find(|ring| !ring.is_closed())
    }

    fn follow(&mut self, ring: Reader) {
        if !std::mem::take(&mut self.is_starting) {
            self.missed = self.missed.saturating_add(ring.counted().saturating_sub(self.counted));
        }
        self.ring = Some(ring);
    }
}

fn page_file(files: &[files::MemoryFile]) -> Option<(OwnedFd, u64)> {
    let file = files.iter().find_map(|file| file.open_if(FILE_NAME, OFlags::RDWR))?;
    let inode = rustix::fs::fstat(&file).ok()?.st_ino;
    Some((file, inode))
}
