//! Receiving from the inbox and the kernel socket as if they were one queue.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;
use keelgram_proto::Kind;
use keelgram_shm::{
    Corrupt, Flags, Inbox, KernelQueue, Peeked, Reader, Record, RecordFlags, Reports, Slot,
};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::raw::{Incoming, Received};
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, clock, process, raw};

use crate::wait::waiter::{Sources, Trigger};
use crate::wait::{Entries, Wait, link_use, pattern};
use crate::{Socket, capture, udp, wait};

/// The kernel's own `ERESTARTSYS`: run the handlers, then make the call again.
pub const RESTART: Errno = Errno::from_raw_os_error(512);

/// While the inbox is busy, the kernel socket and the door get one system call in this many
/// datagrams, and at least one a tick.
const DATAGRAMS_PER_LOOK: u32 = 512;
/// More than a kernel socket holds, so that only a flood from elsewhere can use it up.
const MAX_KERNEL_FIRST: u32 = 1 << 14;
/// A kernel socket with a full error queue is always ready, and so cannot be slept on.
const ERROR_QUEUE_CHECK: Duration = Duration::from_millis(10);

/// When to look beyond the inbox. Races between threads cost only an extra or a later look.
#[derive(Default)]
pub(crate) struct ReceiverState {
    until_look: AtomicU32,
    looked_at: AtomicU64,
    kernel_is_ready: AtomicBool,
    is_kernels_turn: AtomicBool,
    kernel_first: AtomicU32,
    /// Senders left for the kernel before the first read, and may have left datagrams at the door.
    door_is_older: AtomicBool,
    /// When the datagram last read arrived: 1 if nobody noted it, 0 if the kernel knows.
    last_arrival: AtomicU64,
    /// The thread that last looked, or 0.
    reader: AtomicU64,
    has_read_kernel: AtomicBool,
    is_damaged: AtomicBool,
}

pub(crate) enum Front {
    Taken,
    BehindKernel,
    Empty,
}

/// Receives from one socket.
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

    /// `recvmsg`, with its errors, or [`RESTART`].
    #[inline(always)]
    pub(crate) fn receive(
        self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        now: Tick,
    ) -> Result<Received> {
        // Filled in place: handing it up through results costs as much as the copy of a datagram.
        let mut received = Received::default();
        self.receive_into(fd, room, now, &mut received)?;
        Ok(received)
    }

    #[inline(always)]
    fn receive_into(
        self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        now: Tick,
        out: &mut Received,
    ) -> Result<()> {
        if room.flags & libc::MSG_ERRQUEUE != 0 {
            return match self.socket.kind() {
                Kind::Udp => raw::receive(fd, room).map(|error| *out = error),
                Kind::Rds => Err(Errno::AGAIN),
            };
        }
        if !self.inbox.has(Flags::READER_SEEN) {
            self.note_first_read();
        }
        pattern::note_receive();
        self.look_if_due(fd, now);
        if self.try_receive(fd, room, out)? {
            Ok(())
        } else if room.flags & libc::MSG_DONTWAIT != 0 || self.socket.is_nonblocking() {
            self.receive_after_look(fd, room, out)
        } else {
            self.receive_after_wait(fd, room, out)
        }
    }

    /// The options' revision, if `take_plain` may be used for as long as that and the tick last.
    pub(crate) fn plain_terms(self, now: Tick) -> Option<u64> {
        let (state, revision) = (self.inbox.state(), self.inbox.state().revision());
        let is_plain = state.reports().is_empty()
            && !state.may_have_error()
            && self.state.looked_at.load(Relaxed) == now.0
            && !self.is_abandoned()
            && self.inbox.is_intact()
            && self.has_only_its_inbox(&self.inbox.reader());
        is_plain.then_some(revision)
    }

    /// Whether nothing comes before the inbox's next datagram, and nothing else must hear of it.
    #[inline(always)]
    fn has_only_its_inbox(self, reader: &Reader<'_>) -> bool {
        reader.is_plain()
            && !self.state.kernel_is_ready.load(Relaxed)
            && match self.socket.udp() {
                Some(udp) => !udp.askers().may_have_any(),
                None => self.socket.rds().is_some_and(|rds| !rds.congestion().is_pending()),
            }
    }

    /// What `receive` does with no flags, for a datagram that fits and has the usual flags. Otherwise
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
        let until_look = self.state.until_look.load(Relaxed).checked_sub(1)?;
        self.has_only_its_inbox(reader).then_some(())?;
        let record = reader.record(slot).filter(|record| is_usual(record.flags))?;
        let buffer = buffer.get_mut(..slot.bytes)?;
        let name_bytes = match name {
            Some(name) => record.encode_source(reader.state().is_v6(), name),
            None => 0,
        };
        reader.take(slot, buffer).then_some(())?;
        self.state.until_look.store(until_look, Relaxed);
        self.state.last_arrival.store(record.arrived_at.max(1), Relaxed);
        pattern::note_receive();
        Some(name_bytes)
    }

    #[inline(always)]
    fn look_if_due(self, fd: RawFd, now: Tick) {
        let left = self.state.until_look.load(Relaxed);
        self.state.until_look.store(left.saturating_sub(1), Relaxed);
        if (left == 0 || self.state.looked_at.load(Relaxed) != now.0)
            && (self.socket.waiter().has_datagram() || wait::is_spinning())
        {
            self.look(fd);
        }
    }

    /// Like `take_from_kernel`, returns whether it has filled `out`.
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
        let kernel_is_ready = self.state.kernel_is_ready.load(Relaxed);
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
                Front::Empty if self.state.kernel_is_ready.load(Relaxed) => {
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

    /// The thread of this process that has read the socket lately, if any has.
    pub(crate) fn last_reader(self) -> Option<u64> {
        Some(self.state.reader.load(Relaxed)).filter(|&thread| thread != 0)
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
        self.state.kernel_is_ready.store(result != Err(Errno::AGAIN), Relaxed);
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

    #[inline(never)]
    fn receive_after_look(
        self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<()> {
        link_use::poll_for_empty(self.socket);
        if self.socket.waiter().has_datagram() && self.try_receive(fd, room, out)? {
            return Ok(());
        }
        self.look(fd);
        self.try_receive(fd, room, out)?.then_some(()).ok_or(Errno::AGAIN)
    }

    #[inline(never)]
    fn receive_after_wait(
        self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<()> {
        let timeout = self.inbox.state().receive_timeout();
        let mut wait = Wait::on(self.socket, timeout);
        let position = self.inbox.queue().position();
        if pattern::is_chasing(position) && !link_use::polls_links_for(self.socket) {
            wait.give_head_start();
        }
        // Nobody has the inbox of a new socket, whose first datagram comes by door or kernel.
        let has_first_come = |_| position == 0 && self.look_for_input(fd);
        let (waiter, mut kernel_events, mut was_notified) = (self.socket.waiter(), 0, false);
        loop {
            if !wait.spin_with(|| self.socket.waiter().expect_datagram(), has_first_come)
                && waiter.arm(Trigger::Level { was_notified })
            {
                let sources = self.sleep(fd, &wait, kernel_events & libc::POLLERR != 0);
                (kernel_events, was_notified) =
                    (sources.kernel.revents, sources.doorbell.revents != 0);
                waiter.woke(&sources);
                self.note_look();
            }
            if self.try_receive(fd, room, out)? {
                return Ok(());
            }
            if kernel_events & libc::POLLRDHUP != 0 {
                return Ok(());
            }
            match interruption() {
                Some(Interruption::Restart) if timeout.is_none() => return Err(RESTART),
                Some(_) => return Err(Errno::INTR),
                None if !wait.is_over() => {}
                None if self.socket.kind() == Kind::Udp => return Err(Errno::AGAIN),
                None => return Err(Errno::TIMEDOUT),
            }
        }
    }

    /// `is_error_stuck`: the kernel socket has an error queued, and so is always ready.
    fn sleep(self, fd: RawFd, wait: &Wait, is_error_stuck: bool) -> Sources {
        let Sources { kernel, door, doorbell } = self.input_sources(fd);
        let mut entries = Entries::from_slice(&[kernel, door, doorbell]);
        if is_error_stuck {
            entries[0].fd = -1;
        }
        let check = is_error_stuck.then_some(ERROR_QUEUE_CHECK);
        let longest = check.or(self.socket.waiter().review_interval(wait));
        let _ = wait.sleep(&mut entries, longest, None);
        if is_error_stuck {
            entries[0].revents = raw::events_now(fd, kernel.events);
        }
        Sources { kernel: entries[0], door: entries[1], doorbell: entries[2] }
    }

    /// Asks the kernel, without waiting, about everything that is not the inbox.
    #[inline(never)]
    fn look(self, fd: RawFd) {
        let Sources { kernel, door, .. } = self.input_sources(fd);
        let mut entries = [kernel, door];
        let _ = raw::poll_now(&mut entries);
        self.note_kernel_events(entries[0].revents);
        if entries[1].revents != 0 {
            self.socket.door_server().answer();
        }
        self.note_look();
        self.socket.door_server().await_other_answerer();
        self.socket.waiter().review();
    }

    #[cold]
    fn look_for_input(self, fd: RawFd) -> bool {
        self.look(fd);
        self.socket.waiter().has_input() || self.state.kernel_is_ready.load(Relaxed)
    }

    fn input_sources(self, fd: RawFd) -> Sources {
        let fd = if self.socket.descriptors().contains(fd) { fd } else { -1 };
        self.socket.waiter().sources(fd, libc::POLLIN | libc::POLLRDHUP)
    }

    fn note_look(self) {
        self.state.until_look.store(DATAGRAMS_PER_LOOK, Relaxed);
        self.state.looked_at.store(Tick::now().0, Relaxed);
        self.state.reader.store(process::thread(), Relaxed);
        if !self.inbox.is_intact() {
            self.abandon_inbox();
        }
    }

    /// Has the next receive ask the kernel.
    pub(crate) fn look_soon(self) {
        self.state.until_look.store(0, Relaxed);
    }

    /// Whether the inbox has been found damaged.
    #[inline(always)]
    pub(crate) fn is_abandoned(self) -> bool {
        self.state.is_damaged.load(Relaxed)
    }

    /// Tells the socket what a wait has learnt about the kernel's side of it.
    pub(crate) fn note_kernel_events(self, events: i16) {
        if events & (libc::POLLIN | libc::POLLRDNORM | libc::POLLERR) != 0 {
            self.state.kernel_is_ready.store(true, Relaxed);
        }
        if events & libc::POLLERR != 0 {
            self.inbox.state().set_may_have_error(true);
        }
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
        self.look(fd);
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
