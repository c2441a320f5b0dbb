//! The sender's end of a ring.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_net::ring::{Rings, Wake, Writer};
use keelgram_shm::Record;
use keelgram_sys::lock::Lock;
use keelgram_sys::process;
use smallvec::SmallVec;

use super::encode;
use crate::door::{self, DoorName};

pub(crate) struct OutboundRing {
    door: DoorName,
    ends: (SocketAddr, SocketAddr),
    /// A ring has one writer, so a forked child leaves it alone.
    generation: u32,
    is_open: AtomicBool,
    /// Nothing is locked under this.
    writer: Lock<Writer>,
}

impl OutboundRing {
    /// `file` is what the holder has granted for the flow of `record`.
    pub(crate) fn open(door: DoorName, record: &Record, file: BorrowedFd<'_>) -> Option<Self> {
        Some(Self {
            door,
            ends: (record.source(), record.destination()),
            generation: process::generation(),
            is_open: AtomicBool::new(true),
            writer: Lock::new(Rings::<1>::open(file).ok()?.writer(0)),
        })
    }

    pub(crate) fn ends(&self) -> (SocketAddr, SocketAddr) {
        self.ends
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed) && self.generation == process::generation()
    }

    /// If this fails, the datagram and all later ones must go through the door.
    pub(crate) fn send(&self, record: &Record, payload: &[IoSlice<'_>]) -> bool {
        let Some(mut writer) = self.is_open().then(|| self.writer.lock()) else { return false };
        let is_sent = self.is_open() && self.write(&mut writer, record, payload).is_some();
        if !is_sent {
            self.is_open.store(false, Relaxed);
            writer.abandon();
        }
        is_sent
    }

    fn write(&self, writer: &mut Writer, record: &Record, payload: &[IoSlice<'_>]) -> Option<()> {
        record.flags.is_empty().then_some(())?;
        // Once the datagram is published, it is too late to find that there is no descriptor.
        let knocker = writer.is_reader_asleep().then(door::new_caller).transpose().ok()?;
        let (tag, prefix) = encode(record);
        let mut parts = SmallVec::<[_; 4]>::from_slice(&[IoSlice::new(&prefix)]);
        parts.extend_from_slice(payload);
        writer.push(tag, &parts).ok()?;
        if writer.publish().ok()? == Wake::Peer
            && let Ok(knocker) = knocker.map_or_else(door::new_caller, Ok)
        {
            self.door.knock(knocker);
        }
        Some(())
    }
}

impl Drop for OutboundRing {
    fn drop(&mut self) {
        if self.is_open() {
            self.writer.lock().abandon();
        }
    }
}
