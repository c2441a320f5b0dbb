//! Receiving from the inbox and the kernel socket as if they were one queue.

pub(crate) mod call;
pub(crate) mod lookout;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;
use keelgram_proto::Kind;
use keelgram_shm::{
    Corrupt, Flags, Inbox, KernelQueue, Peeked, Reader, Record, RecordFlags, Reports, Slot,
};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::raw::{Incoming, Received};
use keelgram_sys::{Errno, Result, clock, raw};

use crate::wait::waiter::Trigger;
use crate::wait::{link_use, pattern};
use crate::{Socket, capture, udp};

/// More than a kernel socket holds, so that only a flood from elsewhere can use it up.
const MAX_KERNEL_FIRST: u32 = 1 << 14;

#[derive(Default)]
pub(crate) struct ReceiverState {
    is_kernels_turn: AtomicBool,
    kernel_first: AtomicU32,
    /// Senders left for the kernel before the first read, and may have left datagrams at the door.
    door_is_older: AtomicBool,
    /// When the datagram last read arrived: 1 if nobody noted it, 0 if the kernel knows.
    last_arrival: AtomicU64,
    has_read_kernel: AtomicBool,
    is_damaged: AtomicBool,
}

pub(crate) enum Front {
    Taken,
    BehindKernel,
    Empty,
}

/// Takes one socket's next datagram, from whichever queue has it.
#[derive(Clone, Copy)]
pub(crate) struct Receiver<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a ReceiverState,
}

impl<'a> Receiver<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a ReceiverState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    /// The options' revision, if `take_plain` may be used for as long as that and the tick last.
    pub(crate) fn plain_terms(self, now: Tick) -> Option<u64> {
        let (state, revision) = (self.inbox.state(), self.inbox.state().revision());
        let is_plain = state.reports().is_empty()
            && !state.may_have_error()
            && self.socket.lookout().has_looked_at(now)
            && !self.is_abandoned()
            && self.inbox.is_intact()
            && self.has_only_its_inbox(&self.inbox.reader());
        is_plain.then_some(revision)
    }

    /// Whether nothing comes before the inbox's next datagram, and nothing else must hear of it.
    #[inline(always)]
    fn has_only_its_inbox(self, reader: &Reader<'_>) -> bool {
        reader.is_plain()
            && !self.socket.lookout().is_kernel_ready()
            && match self.socket.udp() {
                Some(udp) => !udp.askers().may_have_any(),
                None => self.socket.rds().is_some_and(|rds| !rds.congestion().is_pending()),
            }
    }

    /// What a call does with no flags, for a datagram that fits and has the usual flags. Otherwise
    /// this takes nothing. The caller counts the datagram, and does what `Reader` asks after a take.
    #[inline(always)]
    pub(crate) fn take_plain(
        self,
        reader: &Reader<'_>,
        slot: Slot,
        is_usual: impl FnOnce(RecordFlags) -> bool,
        buffer: &mut [u8],
        name: Option<&mut [u8]>,
    ) -> Option<usize> {
        (self.has_only_its_inbox(reader) && self.socket.lookout().put_off()).then_some(())?;
        let record = reader.record(slot).filter(|record| is_usual(record.flags))?;
        let buffer = buffer.get_mut(..slot.bytes)?;
        let name_bytes = match name {
            Some(name) => record.encode_source(reader.state().is_v6(), name),
            None => 0,
        };
        reader.take(slot, buffer).then_some(())?;
        self.state.last_arrival.store(record.arrived_at.max(1), Relaxed);
        pattern::note_receive();
        Some(name_bytes)
    }

    /// Like `take_from_kernel`, returns whether it has filled `out`. It never waits.
    #[inline(always)]
    fn try_receive(
        self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<bool> {
        if let Some(rds) = self.socket.rds()
            && let Some(notice) = rds.congestion().take_message(room)
        {
            *out = notice;
            return Ok(true);
        }
        // Linux reports an error ahead of any data.
        if self.inbox.state().may_have_error() && self.socket.waiter().has_datagram() {
            self.socket.kernel().take_error(fd)?;
        }
        let peeked = self.inbox.peeked();
        let kernel_is_ready = self.socket.lookout().is_kernel_ready();
        if (peeked == Peeked::Kernel
            || kernel_is_ready && peeked == Peeked::Neither && self.is_kernels_turn())
            && self.take_from_kernel(fd, room, out)?
        {
            return Ok(true);
        }
        let mut yields_to_kernel = peeked != Peeked::Inbox && self.socket.kind() == Kind::Udp;
        loop {
            match self.take_from_inbox(room, yields_to_kernel, out) {
                Front::Taken => return Ok(true),
                Front::Empty if self.socket.lookout().is_kernel_ready() => {
                    if !self.is_kernel_fenced() {
                        return self.take_from_kernel(fd, room, out);
                    }
                }
                Front::Empty => return Ok(false),
                Front::BehindKernel => {
                    // Under a fence the kernel is known to have later datagrams, and only suspected
                    // to have earlier ones.
                    if !self.is_kernel_fenced()
                        && self.state.kernel_first.fetch_add(1, Relaxed) < MAX_KERNEL_FIRST
                        && self.take_from_kernel(fd, room, out)?
                    {
                        return Ok(true);
                    }
                    self.state.kernel_first.store(0, Relaxed);
                    yields_to_kernel = false;
                }
            }
        }
    }

    /// When both queues have datagrams, they take turns.
    fn is_kernels_turn(self) -> bool {
        !self.is_kernel_fenced() && !self.state.is_kernels_turn.fetch_not(Relaxed)
    }

    #[cold]
    fn note_first_read(self) {
        self.socket.door().set_reader_seen(true);
        self.state.door_is_older.store(self.inbox.is_kernel_fenced(), Relaxed);
    }

    /// Whether the inbox has datagrams that must be read before the kernel's.
    fn is_kernel_fenced(self) -> bool {
        if self.state.door_is_older.load(Relaxed) && !self.inbox.is_kernel_fenced() {
            let is_empty = self.socket.door_server().answer_at_once();
            self.state.door_is_older.store(!is_empty, Relaxed);
            self.inbox.fence_kernel();
        }
        self.inbox.is_kernel_fenced() && self.socket.waiter().has_datagram()
    }

    pub(crate) fn has_read(self) -> bool {
        self.inbox.queue().position() != 0 || self.state.has_read_kernel.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn take_from_inbox(
        self,
        room: &mut Incoming<'_, '_>,
        yields_to_kernel: bool,
        out: &mut Received,
    ) -> Front {
        let queue = self.inbox.queue();
        let is_peek = room.flags & libc::MSG_PEEK != 0;
        while let Some(slot) = queue.front().filter(|_| !self.state.is_damaged.load(Relaxed)) {
            let record = match self.inbox.record(slot) {
                Ok(record) => record,
                Err(Corrupt) if queue.is_front(slot) => {
                    self.abandon_inbox();
                    break;
                }
                Err(Corrupt) => continue,
            };
            if yields_to_kernel && record.flags.contains(RecordFlags::AFTER_KERNEL) {
                return Front::BehindKernel;
            }
            if record.flags.contains(RecordFlags::ABSORBED) {
                if self.take_absorbed(slot, room, out) {
                    return Front::Taken;
                }
                continue;
            }
            let copied = self.inbox.copy_payload(slot, room.parts);
            let whole =
                if copied < slot.bytes { capture::whole_payload(self.inbox, slot) } else { None };
            if if is_peek { queue.is_front(slot) } else { queue.take(slot) } {
                self.inbox.set_peeked(if is_peek { Peeked::Inbox } else { Peeked::Neither });
                self.note_arrival(record.arrived_at.max(1));
                if self.socket.udp().is_some_and(|udp| udp.askers().may_have_any()) {
                    self.socket.kernel().note_way_from(record.source(), true);
                }
                if !is_peek {
                    self.inbox.look_past(slot);
                    if record.flags.contains(RecordFlags::REMOTE) {
                        self.note_remote_datagram(record.flags);
                    } else if self.socket.runtime().has_sessions() {
                        link_use::note_local_read(self.socket.runtime());
                    }
                    if !record.flags.contains(RecordFlags::REMOTE)
                        && stats::add_received(Counter::RxShm, slot.bytes)
                    {
                        capture::read(
                            self.inbox,
                            &record,
                            slot.bytes,
                            room.parts,
                            whole.as_deref(),
                        );
                    }
                    self.after_taking();
                }
                self.describe(&record, slot.bytes, copied, room, out);
                return Front::Taken;
            }
        }
        Front::Empty
    }

    #[inline(always)]
    fn note_remote_datagram(self, flags: RecordFlags) {
        link_use::note_remote_datagram();
        // A group's datagrams come by the carrier, wherever the member is.
        if !flags.contains(RecordFlags::GROUP) && self.socket.affinity().count() {
            self.socket.affinity().review(self.socket, false);
        }
    }

    /// Delivers the record as the kernel would have. False if another reader got it.
    #[inline(never)]
    fn take_absorbed(self, slot: Slot, room: &mut Incoming<'_, '_>, out: &mut Received) -> bool {
        let Ok(record) = self.inbox.record(slot) else { return false };
        let (queue, is_peek) = (self.inbox.queue(), room.flags & libc::MSG_PEEK != 0);
        let received = udp::absorber::copy_out(self.inbox, &record, slot, room);
        if !if is_peek { queue.is_front(slot) } else { queue.take(slot) } {
            return false;
        }
        *out = received;
        self.inbox.set_peeked(if is_peek { Peeked::Inbox } else { Peeked::Neither });
        self.note_arrival(record.arrived_at.max(1));
        self.socket.kernel().note_way_from(record.source(), false);
        if !is_peek {
            stats::add(Counter::RxKernel, 1);
            self.after_taking();
        }
        true
    }

    #[inline(always)]
    fn after_taking(self) {
        if self.socket.kind() == Kind::Rds {
            stats::add(Counter::RdsRecvDelivered, 1);
        }
        if self.inbox.make_room() && self.socket.runtime().has_sessions() {
            self.socket.net().announce_room();
        }
        if self.inbox.has(Flags::NOTIFY_ALWAYS) && !self.socket.waiter().has_input() {
            self.socket.waiter().arm(Trigger::Level { was_notified: true });
        }
    }

    #[inline(always)]
    fn describe(
        self,
        record: &Record,
        bytes: usize,
        copied: usize,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) {
        *out = Received {
            bytes: if room.flags & libc::MSG_TRUNC != 0 { bytes } else { copied },
            name_bytes: record.encode_source(self.inbox.state().is_v6(), room.name),
            control_bytes: 0,
            flags: if copied < bytes { libc::MSG_TRUNC } else { 0 },
        };
        let reports = self.inbox.state().reports();
        if !reports.is_empty() {
            udp::write_reports(reports, record, room.control, out);
        }
    }

    #[inline(always)]
    fn note_arrival(self, time: u64) {
        if !self.inbox.state().reports().intersects(Reports::INSTEAD_OF_STAMP) {
            self.state.last_arrival.store(time, Relaxed);
        }
    }

    /// Call before the kernel's first datagram moves to the inbox. False if a reader has peeked at it,
    /// and would then find another in its place.
    pub(crate) fn move_peek(self) -> bool {
        let has_peeked = self.inbox.peeked() == Peeked::Kernel;
        if has_peeked && !self.inbox.has_data() {
            self.inbox.set_peeked(Peeked::Inbox);
            return true;
        }
        !has_peeked
    }

    #[inline(never)]
    fn take_from_kernel(
        self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<bool> {
        let _reading = loop {
            if let Some(reading) = KernelQueue::of(self.inbox).begin_reading() {
                break Some(reading);
            }
            match self.take_from_inbox(room, false, out) {
                Front::Taken => return Ok(true),
                _ if self.state.is_damaged.load(Relaxed) => break None,
                _ => {}
            }
        };
        let result = if self.socket.descriptors().contains(fd) {
            udp::receive_with_source(fd, room)
        } else {
            Err(Errno::AGAIN)
        };
        let has_peeked = result.is_ok() && room.flags & libc::MSG_PEEK != 0;
        self.inbox.set_peeked(if has_peeked { Peeked::Kernel } else { Peeked::Neither });
        self.socket.lookout().set_kernel_ready(result != Err(Errno::AGAIN));
        if result.is_ok() {
            self.note_arrival(0);
            self.state.has_read_kernel.store(true, Relaxed);
            self.socket.runtime().shards().first().note_kernel_datagram();
            stats::add(Counter::RxKernel, u64::from(!has_peeked));
        }
        match result {
            Ok((received, source)) => {
                *out = received;
                source.inspect(|&source| self.socket.kernel().note_way_from(source, false));
            }
            Err(Errno::AGAIN) => return Ok(false),
            Err(error) => return Err(error),
        }
        if self.inbox.has(Flags::COUNT_DROPS) {
            udp::add_routed_drops(self.inbox, room.control, out);
        }
        Ok(true)
    }

    #[cold]
    pub(crate) fn abandon_inbox(self) {
        if !self.state.is_damaged.swap(true, Relaxed) {
            stats::add(Counter::RxErrors, 1);
            tracing::warn!("the inbox of a socket is damaged, and no longer used");
            self.socket.kernel().take_over_receiving();
        }
    }

    /// Whether the inbox has been found damaged.
    #[inline(always)]
    pub(crate) fn is_abandoned(self) -> bool {
        self.state.is_damaged.load(Relaxed)
    }

    /// `SIOCGSTAMP`, in nanoseconds since 1970. `None` leaves the answer to the kernel.
    pub(crate) fn last_arrival(self) -> Option<u64> {
        self.inbox.state().set_asks_for_stamps(true);
        self.inbox.set(Flags::STAMP, true);
        let last = &self.state.last_arrival;
        let _ = last.compare_exchange(1, clock::wall_time(), Relaxed, Relaxed);
        Some(last.load(Relaxed)).filter(|&time| time != 0)
    }

    /// `FIONREAD`: the length of the datagram that the next read will return.
    pub(crate) fn next_length(self, fd: RawFd) -> usize {
        self.socket.lookout().look(fd);
        let reading = KernelQueue::of(self.inbox).begin_reading();
        let front = self.inbox.queue().front().filter(|_| !self.state.is_damaged.load(Relaxed));
        let is_behind = |slot| {
            self.inbox.record(slot).is_ok_and(|it| it.flags.contains(RecordFlags::AFTER_KERNEL))
        };
        let kernel_leads = match self.inbox.peeked() {
            Peeked::Inbox => front.is_none(),
            Peeked::Kernel => true,
            _ => front.is_none_or(|slot| is_behind(slot) && !self.inbox.is_kernel_fenced()),
        };
        if kernel_leads
            && reading.is_some()
            && raw::events_now(fd, libc::POLLIN) & libc::POLLIN != 0
        {
            let length = rustix::io::ioctl_fionread(borrow(fd)).unwrap_or(0);
            // A socket that is shut is readable even when empty.
            if length != 0 || !self.inbox.state().is_read_shut() {
                self.inbox.set_peeked(Peeked::Kernel);
                return length as usize;
            }
        }
        self.inbox.set_peeked(front.map_or(Peeked::Neither, |_| Peeked::Inbox));
        front.map_or(0, |slot| self.inbox.record(slot).map_or(slot, |it| it.payload(slot)).bytes)
    }

    /// Whether the shared state is lost, so that only the kernel can serve the socket. If it is,
    /// senders are turned away, since nothing will read the inbox again.
    #[inline]
    pub(crate) fn is_damaged(self) -> bool {
        if !self.inbox.is_intact() {
            self.abandon_inbox();
        }
        self.state.is_damaged.load(Relaxed)
    }
}
