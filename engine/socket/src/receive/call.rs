//! One `recvmsg`: what it does when nothing has come, and how its wait ends.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_shm::Flags;
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::{Incoming, Received};
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, raw};

use crate::Socket;
use crate::wait::waiter::{Sources, Trigger};
use crate::wait::{Entries, Wait, link_use, pattern};

/// The kernel's own `ERESTARTSYS`: run the handlers, then make the call again.
pub const RESTART: Errno = Errno::from_raw_os_error(512);

/// A kernel socket with a full error queue is always ready, and so cannot be slept on.
const ERROR_QUEUE_CHECK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(crate) struct ReceiveCall<'a> {
    pub socket: &'a Arc<Socket>,
    pub fd: RawFd,
}

impl ReceiveCall<'_> {
    /// Fails as `recvmsg` does, or with [`RESTART`].
    #[inline(always)]
    pub(crate) fn receive(self, room: &mut Incoming<'_, '_>, now: Tick) -> Result<Received> {
        // Filled in place: handing it up through results costs as much as the copy of a datagram.
        let mut received = Received::default();
        self.receive_into(room, now, &mut received)?;
        Ok(received)
    }

    #[inline(always)]
    fn receive_into(
        self,
        room: &mut Incoming<'_, '_>,
        now: Tick,
        out: &mut Received,
    ) -> Result<()> {
        let Self { socket, fd } = self;
        if room.flags & libc::MSG_ERRQUEUE != 0 {
            return match socket.kind() {
                Kind::Udp => raw::receive(fd, room).map(|error| *out = error),
                Kind::Rds => Err(Errno::AGAIN),
            };
        }
        if !socket.inbox().has(Flags::READER_SEEN) {
            socket.receiver().note_first_read();
        }
        pattern::note_receive();
        socket.lookout().look_if_due(fd, now);
        if socket.receiver().try_receive(fd, room, out)? {
            Ok(())
        } else if room.flags & libc::MSG_DONTWAIT != 0 || socket.is_nonblocking() {
            self.receive_after_look(room, out)
        } else {
            self.receive_after_wait(room, out)
        }
    }

    #[inline(never)]
    fn receive_after_look(self, room: &mut Incoming<'_, '_>, out: &mut Received) -> Result<()> {
        let Self { socket, fd } = self;
        link_use::poll_for_empty(socket);
        if socket.waiter().has_datagram() && socket.receiver().try_receive(fd, room, out)? {
            return Ok(());
        }
        socket.lookout().look(fd);
        socket.receiver().try_receive(fd, room, out)?.then_some(()).ok_or(Errno::AGAIN)
    }

    #[inline(never)]
    fn receive_after_wait(self, room: &mut Incoming<'_, '_>, out: &mut Received) -> Result<()> {
        let Self { socket, fd } = self;
        let timeout = socket.inbox().state().receive_timeout();
        let mut wait = Wait::on(socket, timeout);
        let position = socket.inbox().queue().position();
        if pattern::is_chasing() && !link_use::polls_links_for(socket) {
            wait.give_head_start(socket);
        }
        // Nobody has the inbox of a new socket, whose first datagram comes by door or kernel.
        let has_first_come = |_| position == 0 && self.look_for_input();
        let (waiter, mut kernel_events, mut was_notified) = (socket.waiter(), 0, false);
        loop {
            if !wait.spin_with(|| socket.waiter().expect_datagram(), has_first_come)
                && waiter.arm(Trigger::Level { was_notified })
            {
                let sources = self.sleep(&wait, kernel_events & libc::POLLERR != 0);
                (kernel_events, was_notified) =
                    (sources.kernel.revents, sources.doorbell.revents != 0);
                waiter.woke(&sources);
                socket.lookout().note_look();
            }
            if socket.receiver().try_receive(fd, room, out)? || kernel_events & libc::POLLRDHUP != 0
            {
                return Ok(());
            }
            match interruption() {
                Some(Interruption::Restart) if timeout.is_none() => return Err(RESTART),
                Some(_) => return Err(Errno::INTR),
                None if !wait.is_over() => {}
                None if socket.kind() == Kind::Udp => return Err(Errno::AGAIN),
                None => return Err(Errno::TIMEDOUT),
            }
        }
    }

    #[cold]
    fn look_for_input(self) -> bool {
        self.socket.lookout().look(self.fd);
        self.socket.waiter().has_input() || self.socket.lookout().is_kernel_ready()
    }

    /// `is_error_stuck`: the kernel socket has an error queued, and so is always ready.
    fn sleep(self, wait: &Wait, is_error_stuck: bool) -> Sources {
        let Sources { kernel, door, doorbell } = self.socket.lookout().sources(self.fd);
        let mut entries = Entries::from_slice(&[kernel, door, doorbell]);
        if is_error_stuck {
            entries[0].fd = -1;
        }
        let check = is_error_stuck.then_some(ERROR_QUEUE_CHECK);
        let longest = check.or(self.socket.waiter().review_interval(wait));
        let _ = wait.sleep(&mut entries, longest, None);
        if is_error_stuck {
            entries[0].revents = raw::events_now(self.fd, kernel.events);
        }
        Sources { kernel: entries[0], door: entries[1], doorbell: entries[2] }
    }
}
