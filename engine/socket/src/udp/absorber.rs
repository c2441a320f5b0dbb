//! `KEELGRAM_ABSORB`: moves plain senders' datagrams from a kernel socket that is filling to its inbox.
//!
//! The background thread looks at the kernel's queue often enough to act before it overflows, but
//! only while datagrams arrive there. An absorbed record holds the payload and, after it, the control
//! messages exactly as the kernel gave them.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;
use keelgram_shm::{Flags, Inbox, KernelQueue, Level, Record, RecordFlags, Slot};
use keelgram_sys::background::{Next, Task};
use keelgram_sys::clock::Tick;
use keelgram_sys::cmsg::{ControlWriter, control_messages};
use keelgram_sys::fd::borrow;
use keelgram_sys::lock::Lock;
use keelgram_sys::raw::{Incoming, Received};
use keelgram_sys::{background, raw, sockaddr, throttled};
use smallvec::SmallVec;

use crate::Socket;

/// The fastest that a buffer is expected to fill: some 400,000 small datagrams a second.
const FILL_BYTES_PER_MICROSECOND: u64 = 320;
const SOONEST_LOOK: Duration = Duration::from_micros(100);
const LATEST_LOOK: Duration = Duration::from_millis(10);
/// A reader is behind once this part of the kernel's buffer is in use, or it has left datagrams there
/// for this long.
const BEHIND_DIVISOR: u32 = 8;
const STANDSTILL: Duration = Duration::from_millis(100);
/// Other tasks run between batches.
const BATCH: usize = 64;
/// `UDP_GRO` and IPv6's largest datagram both stay within this.
const PAYLOAD_BYTES: usize = 1 << 16;
/// Enough for every control message at once, with IPv6's extension headers at their longest.
const CONTROL_BYTES: usize = 10 << 10;

pub(crate) struct Absorber {
    socket: Weak<Socket>,
    memory: Lock<Memory>,
}

/// What earlier looks found.
#[derive(Default)]
struct Memory {
    reads: u32,
    /// Since when datagrams have waited in the kernel with no read.
    unread_since: Option<Instant>,
    /// Since when a reader has been in the way.
    obstructed_since: Option<Instant>,
    is_watching: bool,
    /// The inbox has filled. Topping it up would keep routed senders out for as long as a flood lasts.
    is_saturated: bool,
}

/// The kernel's account of a socket's queue.
struct Usage {
    queued_bytes: u32,
    buffer_bytes: u32,
    drops: u32,
}

impl Absorber {
    /// The result must be dropped before `fd` is closed.
    pub fn start(socket: &Arc<Socket>, fd: RawFd) -> std::io::Result<background::Handle> {
        socket.inbox().set(Flags::ABSORBS, true);
        let absorber = Self { socket: Arc::downgrade(socket), memory: Lock::default() };
        background::start(Arc::new(absorber), Some(borrow(fd)))
    }
}

impl Task for Absorber {
    fn run(&self, now: Instant) -> Next {
        let socket = self.socket.upgrade().filter(|it| !it.inbox().has(Flags::KERNEL_ONLY));
        socket.and_then(|socket| self.memory.lock().look(&socket, now)).unwrap_or_default()
    }
}

impl Memory {
    fn look(&mut self, socket: &Arc<Socket>, now: Instant) -> Option<Next> {
        let usage = socket.descriptors().with_any(Usage::of)??;
        let queue = KernelQueue::of(socket.inbox());
        // The kernel counts the copies that a member discards as drops.
        if !socket.inbox().state().has_subscribed() {
            report_overflow(queue.take_new_drops(usage.drops));
        }

        let has_read = std::mem::replace(&mut self.reads, queue.reads()) != self.reads;
        let is_unread = usage.queued_bytes != 0 && !has_read;
        self.unread_since = is_unread.then(|| self.unread_since.unwrap_or(now));
        let is_behind = usage.queued_bytes > usage.buffer_bytes / BEHIND_DIVISOR
            || self.unread_since.is_some_and(|since| now - since >= STANDSTILL);
        // A wake-up is followed by one timed look, which bounds their rate.
        self.is_watching = usage.queued_bytes == 0 && !has_read && !self.is_watching;
        let delay = if is_behind { self.absorb(socket, now) } else { None };
        let at = now + delay.unwrap_or(usage.time_to_fill());
        Some(Next { watch: self.is_watching, at: (!self.is_watching).then_some(at) })
    }

    /// Returns when to come back, unless the kernel's queue is empty now.
    fn absorb(&mut self, socket: &Arc<Socket>, now: Instant) -> Option<Duration> {
        let (inbox, queue) = (socket.inbox(), KernelQueue::of(socket.inbox()));
        self.is_saturated &= queue.has_moved_datagrams();
        let is_leaving = socket.runtime().is_leaving();
        if self.is_saturated || *is_leaving || inbox.is_reader_unseen(Tick::now()) {
            return Some(LATEST_LOOK);
        }
        let Some(moving) = queue.begin_moving() else {
            if now - *self.obstructed_since.get_or_insert(now) >= STANDSTILL * 10 {
                queue.forget_readers();
            }
            return Some(SOONEST_LOOK);
        };
        self.obstructed_since = None;
        if socket.descriptors().with_any(|fd| may_take(socket, fd)) != Some(true)
            || !socket.receiver().move_peek()
        {
            return Some(LATEST_LOOK);
        }
        let mut buffer = socket.runtime().absorber_buffer();
        buffer.resize(PAYLOAD_BYTES + CONTROL_BYTES, 0);
        for _ in 0..BATCH {
            if inbox.level() >= Level::Full {
                self.is_saturated = true;
                return Some(LATEST_LOOK);
            }
            let (record, bytes) =
                socket.descriptors().with_any(|fd| take(inbox, fd, &mut buffer))??;
            if inbox.push(&record, &[IoSlice::new(&buffer[..bytes])], bytes).is_err() {
                inbox.note_drops(1);
                report_overflow(1);
                self.is_saturated = true;
                return Some(LATEST_LOOK);
            }
            moving.note_moved();
            stats::add(Counter::Absorbed, 1);
        }
        Some(Duration::ZERO)
    }
}

impl Usage {
    fn of(fd: RawFd) -> Option<Self> {
        let [queued_bytes, buffer_bytes, .., drops]: [u32; 9] =
            raw::get_option(fd, libc::SOL_SOCKET, libc::SO_MEMINFO).ok()?;
        Some(Self { queued_bytes, buffer_bytes, drops })
    }

    fn time_to_fill(&self) -> Duration {
        Duration::from_micros(u64::from(self.buffer_bytes) / FILL_BYTES_PER_MICROSECOND)
            .clamp(SOONEST_LOOK, LATEST_LOOK)
    }
}

/// A read would use up an error that is the program's to hear. And the program may have closed the
/// descriptor where no hook saw.
fn may_take(socket: &Arc<Socket>, fd: RawFd) -> bool {
    raw::cookie(fd) == Ok(socket.cookie()) && raw::events_now(fd, 0) & libc::POLLERR == 0
}

/// Reads one datagram, and returns its record and the length of the record's content.
fn take(inbox: &Inbox, fd: RawFd, buffer: &mut [u8]) -> Option<(Record, usize)> {
    let (payload, control) = buffer.split_at_mut(PAYLOAD_BYTES);
    let mut name = [0; sockaddr::V6_BYTES];
    let parts = &mut [IoSliceMut::new(payload)];
    let Received { bytes, control_bytes, name_bytes, .. } =
        raw::receive(fd, &mut Incoming { name: &mut name, parts, control, flags: 0 }).ok()?;
    let source = sockaddr::decode(name.get(..name_bytes)?).map(sockaddr::unmapped)?;
    buffer.copy_within(PAYLOAD_BYTES..PAYLOAD_BYTES + control_bytes, bytes);
    let local = inbox.names().local.unwrap_or(SocketAddr::from(([0; 4], 0)));
    let record = Record {
        source_ip: sockaddr::octets(source.ip()),
        source_port: source.port(),
        interface: sockaddr::scope(source),
        destination_ip: sockaddr::octets(local.ip()),
        destination_port: local.port(),
        arrived_at: if inbox.state().asks_for_stamps() { raw::last_arrival(fd) } else { 0 },
        flags: RecordFlags::ABSORBED,
        control_bytes: control_bytes as u16,
        ..Record::default()
    };
    Some((record, bytes + control_bytes))
}

/// Fills `room` from an absorbed record. Like `Store::copy_payload`, this holds only if the slot is
/// still unread afterwards.
pub(crate) fn copy_out(
    inbox: &Inbox,
    record: &Record,
    slot: Slot,
    room: &mut Incoming<'_, '_>,
) -> Received {
    let payload = record.payload(slot);
    let copied = inbox.copy_payload(payload, room.parts);
    let mut received = Received {
        bytes: if room.flags & libc::MSG_TRUNC != 0 { payload.bytes } else { copied },
        name_bytes: record.encode_source(inbox.state().is_v6(), room.name),
        control_bytes: 0,
        flags: if copied < payload.bytes { libc::MSG_TRUNC } else { 0 },
    };
    let mut control = SmallVec::<[u8; 256]>::from_elem(0, slot.bytes - payload.bytes);
    inbox.copy_tail(slot, &mut control);
    let mut out = ControlWriter { room: room.control, received: &mut received };
    control_messages(&control).flatten().for_each(|(level, kind, data)| out.put(level, kind, data));
    if inbox.has(Flags::COUNT_DROPS) {
        super::add_routed_drops(inbox, room.control, &mut received);
    }
    received
}

fn report_overflow(datagrams: u32) {
    if datagrams != 0 {
        let reason = Counter::LostOverflow;
        stats::add(reason, datagrams.into());
        throttled!(warn, "{}: {}", reason.name(), reason.help());
    }
}
