//! Receiving from the inbox and the kernel socket as if they were one queue.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use keelgram_ops::stats::{self, Counter};
use keelgram_proto::Kind;
use keelgram_shm::{Corrupt, Flag, KernelQueue, Record, Slot};
use keelgram_sys::clock::{self, Tick};
use keelgram_sys::raw::{self, Incoming, Received};
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, process};

use crate::options::INSTEAD_OF_STAMP;
use crate::runtime::net;
use crate::wait::{self, Entries, Wait};
use crate::{Opt, Socket, rhythm, sightings, udp};

/// The kernel's own `ERESTARTSYS`: run the handlers, then make the call again.
pub const RESTART: Errno = Errno::from_raw_os_error(512);

/// While the inbox is busy, the kernel socket and the door get one system call in this many
/// datagrams, and at least one a tick.
const DATAGRAMS_PER_LOOK: u32 = 512;
/// More than a kernel socket holds, so that only a flood from elsewhere can use it up.
const MOST_KERNEL_FIRST: u32 = 1 << 14;
/// A kernel socket with a full error queue is always ready, and so cannot be slept on.
const ERROR_QUEUE_CHECK: Duration = Duration::from_millis(10);

const PEEKED_INBOX: u32 = 1;
const PEEKED_KERNEL: u32 = 2;

/// When to look beyond the inbox. Races between threads cost only an extra or a later look.
#[derive(Default)]
pub(crate) struct Pace {
    until_look: AtomicU32,
    looked_at: AtomicU64,
    kernel_is_ready: AtomicBool,
    is_kernels_turn: AtomicBool,
    kernel_first: AtomicU32,
    /// When the datagram last read arrived: 1 if nobody noted it, 0 if the kernel knows.
    last_arrival: AtomicU64,
    /// The thread that last looked, or 0.
    reader: AtomicU64,
    has_read_kernel: AtomicBool,
    pub is_damaged: AtomicBool,
}

pub(crate) enum Front {
    Taken,
    BehindKernel,
    Empty,
}

impl Pace {
    pub fn look_soon(&self) {
        self.until_look.store(0, Relaxed);
    }

    fn note_look(&self) {
        self.until_look.store(DATAGRAMS_PER_LOOK, Relaxed);
        self.looked_at.store(Tick::now().0, Relaxed);
        self.reader.store(process::thread(), Relaxed);
    }
}

impl Socket {
    /// `recvmsg`, with its errors, or [`RESTART`].
    #[inline(always)]
    pub fn receive(
        self: &Arc<Self>,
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
        self: &Arc<Self>,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        now: Tick,
        out: &mut Received,
    ) -> Result<()> {
        if room.flags & libc::MSG_ERRQUEUE != 0 {
            return match self.kind() {
                Kind::Udp => raw::receive(fd, room).map(|error| *out = error),
                Kind::Rds => Err(Errno::AGAIN),
            };
        }
        if !self.inbox.has(Flag::Heard) {
            self.set_heard(true);
        }
        rhythm::note_receive();
        self.keep_pace(fd, now);
        if self.try_receive(fd, room, out)? {
            Ok(())
        } else if room.flags & libc::MSG_DONTWAIT != 0 || self.is_nonblocking() {
            self.receive_after_look(fd, room, out)
        } else {
            self.receive_after_wait(fd, room, out)
        }
    }

    #[inline(always)]
    fn keep_pace(self: &Arc<Self>, fd: RawFd, now: Tick) {
        let left = self.pace.until_look.load(Relaxed);
        self.pace.until_look.store(left.saturating_sub(1), Relaxed);
        if (left == 0 || self.pace.looked_at.load(Relaxed) != now.0) && self.has_datagram()
            || left == 0 && wait::is_spinning()
        {
            self.look(fd);
        }
    }

    /// Like `take_from_kernel`, returns whether it has filled `out`.
    #[inline(always)]
    fn try_receive(
        &self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<bool> {
        if self.kind() == Kind::Rds
            && let Some(notice) = self.take_notice(room)
        {
            *out = notice;
            return Ok(true);
        }
        // Linux reports an error ahead of any data.
        if self.inbox.is(Opt::MayHaveError) && self.has_datagram() {
            self.take_kernel_error(fd)?;
        }
        let peeked = self.inbox.header().readers.peeked.load(Relaxed);
        let kernel_is_ready = self.pace.kernel_is_ready.load(Relaxed);
        if (peeked == PEEKED_KERNEL || kernel_is_ready && peeked == 0 && self.is_kernels_turn())
            && self.take_from_kernel(fd, room, out)?
        {
            return Ok(true);
        }
        let mut yields_to_kernel = peeked != PEEKED_INBOX && self.kind() == Kind::Udp;
        loop {
            match self.take_from_inbox(room, yields_to_kernel, out) {
                Front::Taken => return Ok(true),
                Front::Empty if self.pace.kernel_is_ready.load(Relaxed) => {
                    return self.take_from_kernel(fd, room, out);
                }
                Front::Empty => return Ok(false),
                Front::BehindKernel => {
                    if self.pace.kernel_first.fetch_add(1, Relaxed) < MOST_KERNEL_FIRST
                        && self.take_from_kernel(fd, room, out)?
                    {
                        return Ok(true);
                    }
                    self.pace.kernel_first.store(0, Relaxed);
                    yields_to_kernel = false;
                }
            }
        }
    }

    /// When both queues have datagrams, they take turns.
    fn is_kernels_turn(&self) -> bool {
        !self.inbox.is_kernel_fenced() && !self.pace.is_kernels_turn.fetch_not(Relaxed)
    }

    pub(crate) fn has_read(&self) -> bool {
        self.inbox.queue().position() != 0 || self.pace.has_read_kernel.load(Relaxed)
    }

    /// The thread of this process that has read the socket lately, if any has.
    pub(crate) fn last_reader(&self) -> Option<u64> {
        Some(self.pace.reader.load(Relaxed)).filter(|&thread| thread != 0)
    }

    #[inline(always)]
    pub(crate) fn take_from_inbox(
        &self,
        room: &mut Incoming<'_, '_>,
        yields_to_kernel: bool,
        out: &mut Received,
    ) -> Front {
        let queue = self.inbox.queue();
        let is_peek = room.flags & libc::MSG_PEEK != 0;
        while let Some(slot) = queue.front().filter(|_| !self.pace.is_damaged.load(Relaxed)) {
            let record = match self.inbox.record(slot) {
                Ok(record) => record,
                Err(Corrupt) if queue.is_front(slot) => {
                    self.abandon_inbox();
                    break;
                }
                Err(Corrupt) => continue,
            };
            if yields_to_kernel && record.flags & Record::AFTER_KERNEL != 0 {
                return Front::BehindKernel;
            }
            if record.flags & Record::ABSORBED != 0 {
                if self.take_absorbed(slot, room, out) {
                    return Front::Taken;
                }
                continue;
            }
            let copied = self.inbox.copy_payload(slot, room.parts);
            let whole = if copied < slot.bytes {
                sightings::whole_payload(&self.inbox, slot)
            } else {
                None
            };
            if if is_peek { queue.is_front(slot) } else { queue.take(slot) } {
                self.note_peek(if is_peek { PEEKED_INBOX } else { 0 });
                self.note_arrival(record.arrived_at.max(1));
                if self.askers.may_have_any() {
                    self.note_way_from(record.source(), true);
                }
                if !is_peek {
                    self.inbox.look_past(slot);
                    if record.flags & Record::REMOTE == 0
                        && stats::add_received(Counter::RxShm, slot.bytes)
                    {
                        sightings::read(
                            &self.inbox,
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

    /// Delivers the record as the kernel would have. False if another reader got it.
    #[inline(never)]
    fn take_absorbed(&self, slot: Slot, room: &mut Incoming<'_, '_>, out: &mut Received) -> bool {
        let Ok(record) = self.inbox.record(slot) else { return false };
        let (queue, is_peek) = (self.inbox.queue(), room.flags & libc::MSG_PEEK != 0);
        let received = udp::absorber::copy_out(&self.inbox, &record, slot, room);
        if !if is_peek { queue.is_front(slot) } else { queue.take(slot) } {
            return false;
        }
        *out = received;
        self.note_peek(if is_peek { PEEKED_INBOX } else { 0 });
        self.note_arrival(record.arrived_at.max(1));
        self.note_way_from(record.source(), false);
        if !is_peek {
            stats::add(Counter::RxKernel, 1);
            self.after_taking();
        }
        true
    }

    #[inline(always)]
    fn after_taking(&self) {
        if self.kind() == Kind::Rds {
            stats::add(Counter::RdsRecvDelivered, 1);
        }
        if self.inbox.make_room() && net().is_active() {
            net().announce_room();
        }
        if self.inbox.has(Flag::Mirror) && !self.has_input() {
            self.prepare_to_sleep(true);
        }
    }

    #[inline(always)]
    fn describe(
        &self,
        record: &Record,
        bytes: usize,
        copied: usize,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) {
        *out = Received {
            bytes: if room.flags & libc::MSG_TRUNC != 0 { bytes } else { copied },
            name_bytes: record.encode_source(self.inbox.is(Opt::IsV6), room.name),
            control_bytes: 0,
            flags: if copied < bytes { libc::MSG_TRUNC } else { 0 },
        };
        let reports = self.inbox.option(Opt::Reports);
        if reports != 0 {
            udp::write_reports(reports, record, room.control, out);
        }
    }

    #[inline(always)]
    fn note_arrival(&self, time: u64) {
        if self.inbox.option(Opt::Reports) & INSTEAD_OF_STAMP == 0 {
            self.pace.last_arrival.store(time, Relaxed);
        }
    }

    /// A peek and the read after it must find the same datagram, even in another process.
    #[inline(always)]
    fn note_peek(&self, queue: u32) {
        self.inbox.header().readers.peeked.store(queue, Relaxed);
    }

    /// Call before the kernel's first datagram moves to the inbox. False if a reader has peeked at it,
    /// and would then find another in its place.
    pub(crate) fn move_peek(&self) -> bool {
        let has_peeked = self.inbox.header().readers.peeked.load(Relaxed) == PEEKED_KERNEL;
        if has_peeked && !self.inbox.has_data() {
            self.note_peek(PEEKED_INBOX);
            return true;
        }
        !has_peeked
    }

    #[inline(never)]
    fn take_from_kernel(
        &self,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<bool> {
        let _reading = loop {
            if let Some(reading) = KernelQueue::of(&self.inbox).begin_reading() {
                break Some(reading);
            }
            match self.take_from_inbox(room, false, out) {
                Front::Taken => return Ok(true),
                _ if self.pace.is_damaged.load(Relaxed) => break None,
                _ => {}
            }
        };
        let result = if self.has_descriptor(fd) {
            udp::receive_with_source(fd, room)
        } else {
            Err(Errno::AGAIN)
        };
        let has_peeked = result.is_ok() && room.flags & libc::MSG_PEEK != 0;
        self.note_peek(if has_peeked { PEEKED_KERNEL } else { 0 });
        self.pace.kernel_is_ready.store(result != Err(Errno::AGAIN), Relaxed);
        if result.is_ok() {
            self.note_arrival(0);
            self.pace.has_read_kernel.store(true, Relaxed);
            net().note_kernel_datagram();
            stats::add(Counter::RxKernel, u64::from(!has_peeked));
        }
        match result {
            Ok((received, source)) => {
                *out = received;
                source.inspect(|&source| self.note_way_from(source, false));
            }
            Err(Errno::AGAIN) => return Ok(false),
            Err(error) => return Err(error),
        }
        if self.inbox.has(Flag::CountDrops) {
            udp::add_routed_drops(&self.inbox, room.control, out);
        }
        Ok(true)
    }

    #[cold]
    pub(crate) fn abandon_inbox(&self) {
        if !self.pace.is_damaged.swap(true, Relaxed) {
            stats::add(Counter::RxErrors, 1);
            tracing::warn!("the inbox of a socket is damaged, and no longer used");
            self.leave_to_kernel();
        }
    }

    #[inline(never)]
    fn receive_after_look(
        self: &Arc<Self>,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<()> {
        if net().is_active() {
            net().progress();
            if self.try_receive(fd, room, out)? {
                return Ok(());
            }
        }
        self.look(fd);
        self.try_receive(fd, room, out)?.then_some(()).ok_or(Errno::AGAIN)
    }

    #[inline(never)]
    fn receive_after_wait(
        self: &Arc<Self>,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        out: &mut Received,
    ) -> Result<()> {
        let timeout = self.inbox.timeout(Opt::ReceiveTimeout);
        let mut wait = Wait::new(timeout);
        let position = self.inbox.queue().head.load(Relaxed);
        if rhythm::is_chasing(position) && !net().is_active() {
            wait.give_head_start();
        }
        // Nobody has the inbox of a new socket, whose first datagram comes by door or kernel.
        let has_first_come = |_| position == 0 && self.look_for_input(fd);
        let (mut kernel_events, mut bell_was_heard) = (0, false);
        loop {
            if !wait.spin_with(|| self.expect_datagram(), has_first_come)
                && self.prepare_to_sleep(bell_was_heard)
            {
                let is_error_stuck = kernel_events & libc::POLLERR != 0;
                let mut entries = self.entries(fd);
                if is_error_stuck {
                    entries[0].fd = -1;
                }
                entries.push(raw::poll_entry(self.inbox.bell_fd().as_raw_fd(), libc::POLLIN));
                let check = is_error_stuck.then_some(ERROR_QUEUE_CHECK);
                let _ = wait.sleep(
                    &mut entries,
                    check.or(self.needs_review().then(|| wait.backoff())),
                    None,
                );
                if is_error_stuck {
                    entries[0].revents = raw::events_now(fd, entries[0].events);
                }
                (kernel_events, bell_was_heard) = (entries[0].revents, entries[2].revents != 0);
                self.heed(&entries, Self::attend_door);
                self.review();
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
                None if self.kind() == Kind::Udp => return Err(Errno::AGAIN),
                None => return Err(Errno::TIMEDOUT),
            }
        }
    }

    /// Asks the kernel, without waiting, about everything that is not the inbox.
    #[inline(never)]
    pub(crate) fn look(self: &Arc<Self>, fd: RawFd) {
        let mut entries = self.entries(fd);
        let _ = raw::poll_now(&mut entries);
        self.heed(&entries, |socket| _ = socket.answer_door());
        self.await_other_answerer();
        self.review();
    }

    #[cold]
    fn look_for_input(self: &Arc<Self>, fd: RawFd) -> bool {
        self.look(fd);
        self.has_input() || self.pace.kernel_is_ready.load(Relaxed)
    }

    /// The kernel socket and the door, each -1 if there is none to watch.
    fn entries(&self, fd: RawFd) -> Entries {
        let fd = if self.has_descriptor(fd) { fd } else { -1 };
        let kernel = if self.kind() == Kind::Udp { fd } else { -1 };
        let door = self.door_fd(fd).unwrap_or(-1);
        let kernel = raw::poll_entry(kernel, libc::POLLIN | libc::POLLRDHUP);
        Entries::from_slice(&[kernel, raw::poll_entry(door, libc::POLLIN)])
    }

    fn heed(self: &Arc<Self>, entries: &Entries, answer_door: fn(&Arc<Self>)) {
        self.pace.note_look();
        self.note_kernel_events(entries[0].revents);
        if entries[1].revents != 0 {
            answer_door(self);
        }
        if !self.inbox.is_intact() {
            self.abandon_inbox();
        }
    }

    /// Tells the socket what a wait has learnt about the kernel's side of it.
    pub fn note_kernel_events(&self, events: i16) {
        if events & (libc::POLLIN | libc::POLLRDNORM | libc::POLLERR) != 0 {
            self.pace.kernel_is_ready.store(true, Relaxed);
        }
        if events & libc::POLLERR != 0 {
            self.inbox.set_option(Opt::MayHaveError, true);
        }
    }

    /// `SIOCGSTAMP`, in nanoseconds since 1970. `None` leaves the answer to the kernel.
    pub fn last_arrival(&self) -> Option<u64> {
        self.inbox.set_option(Opt::AsksForStamps, true);
        self.inbox.set(Flag::Stamp, true);
        let last = &self.pace.last_arrival;
        let _ = last.compare_exchange(1, clock::wall_time(), Relaxed, Relaxed);
        Some(last.load(Relaxed)).filter(|&time| time != 0)
    }

    /// `FIONREAD`: the length of the datagram that the next read will return.
    pub fn next_length(self: &Arc<Self>, fd: RawFd) -> usize {
        let peeked = &self.inbox.header().readers.peeked;
        self.look(fd);
        let reading = KernelQueue::of(&self.inbox).begin_reading();
        let front = self.inbox.queue().front().filter(|_| !self.pace.is_damaged.load(Relaxed));
        let is_behind =
            |slot| self.inbox.record(slot).is_ok_and(|it| it.flags & Record::AFTER_KERNEL != 0);
        let kernel_leads = match peeked.load(Relaxed) {
            PEEKED_INBOX => front.is_none(),
            PEEKED_KERNEL => true,
            _ => front.is_none_or(is_behind),
        };
        if kernel_leads
            && reading.is_some()
            && raw::events_now(fd, libc::POLLIN) & libc::POLLIN != 0
        {
            let length = rustix::io::ioctl_fionread(keelgram_sys::fd::borrow(fd)).unwrap_or(0);
            // A socket that is shut is readable even when empty.
            if length != 0 || !self.inbox.is(Opt::ReadShut) {
                self.note_peek(PEEKED_KERNEL);
                return length as usize;
            }
        }
        self.note_peek(front.map_or(0, |_| PEEKED_INBOX));
        front.map_or(0, |slot| self.inbox.record(slot).map_or(slot, |it| it.payload(slot)).bytes)
    }
}
