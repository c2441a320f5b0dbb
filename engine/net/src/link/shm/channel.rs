//! An open channel: a ring each way, and the connection that carries wake-ups and tells of death.

use std::io::IoSlice;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};

use keelgram_sys::fd::PrivateFd;
use rustix::net::{RecvFlags, SendFlags};

use crate::link::{ChannelId, Event, Sink};
use crate::ring::{Corrupt, MAX_RECORD_BYTES, PushError, Reader, Rings, Wake, Writer};

const PACKET: u32 = 1;
const ACKNOWLEDGEMENT: u32 = 2;

/// The number of the ring that each side writes.
#[derive(Clone, Copy)]
pub enum Side {
    Caller = 0,
    Callee = 1,
}

pub struct Channel {
    id: ChannelId,
    socket: PrivateFd,
    writer: Writer,
    reader: Reader,
    /// The latest that has found no room yet.
    acknowledgement: Option<u64>,
    is_blocked: bool,
    is_dirty: bool,
}

impl Channel {
    pub fn new(id: ChannelId, socket: PrivateFd, rings: &Rings<2>, side: Side) -> Self {
        // SAFETY: a forked child abandons its parent's links without dropping them.
        let _ = unsafe { rings.keep_from_children() };
        let (writer, reader) = (rings.writer(side as usize), rings.reader(1 - side as usize));
        Self {
            id,
            socket,
            writer,
            reader,
            acknowledgement: None,
            is_blocked: false,
            is_dirty: false,
        }
    }

    pub fn id(&self) -> ChannelId {
        self.id
    }

    /// Says whether the channel was not yet waiting for a flush.
    #[inline]
    pub fn mark_dirty(&mut self) -> bool {
        !mem::replace(&mut self.is_dirty, true)
    }

    #[inline]
    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<(), PushError> {
        self.writer.push(PACKET, parts).inspect_err(|_| self.is_blocked = true)
    }

    pub fn acknowledge(&mut self, value: u64) {
        self.acknowledgement = Some(value);
    }

    #[inline]
    pub fn flush(&mut self) {
        self.is_dirty = false;
        if let Some(value) = self.acknowledgement {
            match self.writer.push(ACKNOWLEDGEMENT, &[IoSlice::new(&value.to_le_bytes())]) {
                Ok(()) => self.acknowledgement = None,
                Err(_) => self.is_blocked = true,
            }
        }
        let wake = self.writer.publish().unwrap_or(Wake::No);
        self.wake(wake);
        if self.is_blocked {
            let wake = self.writer.ask_for_room();
            self.wake(wake);
        }
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.reader.has_news() || self.is_blocked
    }

    /// Reports what has come, and room that has appeared.
    #[inline]
    pub fn poll(&mut self, room: &mut [u8], sink: Sink<'_>) -> Result<(), Corrupt> {
        let (channel, mut is_known) = (self.id, true);
        let wake = self.reader.drain(room, |tag, bytes| match (tag, bytes.try_into()) {
            _ if !is_known => {}
            (PACKET, _) => sink(Event::Packet { channel, bytes }),
            (ACKNOWLEDGEMENT, Ok(value)) => {
                sink(Event::Acknowledged { channel, value: u64::from_le_bytes(value) });
            }
            _ => is_known = false,
        })?;
        self.wake(wake);
        if self.is_blocked && self.writer.has_room(MAX_RECORD_BYTES) {
            self.is_blocked = false;
            self.flush();
            sink(Event::Writable { channel });
        }
        if is_known { Ok(()) } else { Err(Corrupt) }
    }

    pub fn arm(&self) {
        self.reader.arm();
    }

    /// Takes the peer's wake-ups, and says whether it is still there.
    pub fn clear_doorbell(&self) -> bool {
        match rustix::net::recv(&self.socket, &mut [0; 256], RecvFlags::DONTWAIT) {
            Ok((bytes, _)) => bytes > 0,
            Err(error) => error == rustix::io::Errno::AGAIN,
        }
    }

    /// A full connection is readable already, and a broken one is noticed elsewhere.
    #[inline]
    fn wake(&self, wake: Wake) {
        if wake == Wake::Peer {
            let _ =
                rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
