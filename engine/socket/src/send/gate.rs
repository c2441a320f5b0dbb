//! Applies the rules of `backpressure` to one socket's sends, and waits while they refuse.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_ops::settings;
use keelgram_ops::stats::waits;
use keelgram_proto::{Envelope, Kind, Loss, SendError};
use keelgram_shm::{Flags, Inbox, Level};
use keelgram_sys::clock::Tick;
use keelgram_sys::section::interruption;
use keelgram_sys::{background, process};

use super::SenderState;
use super::role::Role;
use super::routes::{Path, Target};
use crate::backpressure::{Admission, Debt, Reader, Terms, idle_since};
use crate::wait::Wait;
use crate::{Socket, multicast};

/// How soon a waiting sender notices that the receiver was killed.
const LIVENESS_CHECK: Duration = Duration::from_millis(50);

/// Decides whether a datagram goes, waits or is dropped.
#[derive(Clone, Copy)]
pub(crate) struct Gate<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a SenderState,
}

impl<'a> Gate<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a SenderState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    pub(super) fn terms(self, target: &Target) -> Terms {
        self.terms_between(target.source_port, target.destination.port())
    }

    /// RDS has its own rule: a congested port refuses everything, and nothing is dropped.
    pub(crate) fn terms_between(self, source_port: u16, destination_port: u16) -> Terms {
        match self.socket.kind() {
            Kind::Udp => Terms::new(self.inbox, source_port, destination_port),
            Kind::Rds => Terms { role: Role::Client, never_waits: false, stall_timeout: None },
        }
    }

    pub(super) fn reason_to_drop(self, target: &Target, since: Tick) -> Option<Loss> {
        self.terms(target).reason_to_drop(idle_since(since))
    }

    pub(super) fn admission(
        self,
        inbox: &Inbox,
        level: Level,
        since: Tick,
        target: &Target,
    ) -> Admission {
        let has_share = self.socket.kind() == Kind::Udp
            && self.state.sending.lock().shares.of(target.destination).has_room(inbox);
        self.judge(inbox, level, since, target, has_share)
    }

    /// What becomes of a datagram for a group, at the member that has `inbox`.
    pub(crate) fn admit_to_group(self, inbox: &Inbox, target: &Target) -> Admission {
        let judge = |since| self.judge(inbox, inbox.level(), since, target, false);
        inbox.confirm_stall().map_or(Admission::Write, judge)
    }

    fn judge(
        self,
        inbox: &Inbox,
        level: Level,
        since: Tick,
        target: &Target,
        has_share: bool,
    ) -> Admission {
        let reader = || {
            let held_here = self.socket.runtime().registry().by_cookie(inbox.identity().0);
            held_here.map_or(Reader::Another, |socket| socket.gate().reader(level == Level::Spent))
        };
        self.terms(target).admit(inbox, level, idle_since(since), has_share, reader)
    }

    /// Who reads this socket, as the calling thread sees it. Being sure costs a system call.
    pub(crate) fn reader(self, must_be_sure: bool) -> Reader {
        let is_alone = || {
            let threads = 1 + u64::from(background::is_running());
            !self.inbox.has(Flags::SHARED)
                && process::thread_count().is_some_and(|it| it <= threads)
        };
        match self.socket.lookout().last_reader() {
            Some(thread) if thread != process::thread() => Reader::Another,
            _ if must_be_sure && is_alone() => Reader::Sender,
            _ => Reader::ProbablySender,
        }
    }

    #[inline(always)]
    pub(super) fn is_full_client(self) -> bool {
        self.inbox.stalled_since().is_some() && self.inbox.has(Flags::ASKS)
    }

    #[cold]
    pub(super) fn is_held_back(self, debt: &mut Debt, target: &Target, bytes: usize) -> bool {
        let terms = self.terms(target);
        let is_held = terms.role != Role::Server
            && !terms.never_waits
            && !self.inbox.has(Flags::SHEDS)
            && debt.holds_back(self.inbox, target.destination, bytes);
        let Some(since) = self.inbox.confirm_stall().filter(|_| is_held) else { return false };
        let is_stuck = terms.reason_to_drop(idle_since(since)).is_some();
        self.inbox.set(Flags::SHEDS, is_stuck);
        !is_stuck
    }

    /// A blocking send is held back. If no other thread will read the replies, it goes after all and
    /// the socket loses what has no room, as with UDP. Returns whether that is so.
    pub(crate) fn refuse_to_wait_for_itself(self) -> bool {
        let is_futile = match self.reader(true) {
            Reader::Sender => true,
            Reader::ProbablySender => self.socket.lookout().last_reader().is_some(),
            Reader::Another => false,
        };
        if is_futile && settings::get().stall_timeout.is_some() {
            self.inbox.set(Flags::SHEDS, true);
        } else if is_futile {
            self.state.sending.lock().debt = Debt::default();
        }
        is_futile
    }

    /// Whether a send to `target` would be refused for now.
    pub(super) fn would_refuse(self, target: &Target) -> bool {
        if self.is_full_client() && {
            let mut sending = self.state.sending.lock();
            let bytes = sending.debt.request_bytes();
            self.is_held_back(&mut sending.debt, target, bytes)
        } {
            return true;
        }
        let route = self.socket.sender().route(target, Tick::now());
        match &route.path {
            Path::Inbox { inbox, .. } => inbox.confirm_stall().is_some_and(|since| {
                self.admission(inbox, inbox.level(), since, target) == Admission::Wait
            }),
            Path::Door(door) => (self
                .socket
                .runtime()
                .door_clients()
                .full_since(door.name, self.terms(target).may_overdraw()))
            .is_some_and(|since| self.reason_to_drop(target, since).is_none()),
            Path::Net => {
                let (source, destination) = (route.source, target.destination);
                let envelope =
                    Envelope { kind: self.socket.kind(), source, destination, tos: 0, ttl: 0 };
                let refusal = self.socket.net().refusal(self.socket, &envelope);
                matches!(refusal, Some(SendError::Stalled | SendError::QueueFull))
            }
            Path::Unrouted => multicast::send::would_refuse(self.socket, target),
            Path::Kernel(_) => false,
        }
    }

    /// Returns when it is worth trying again, or a signal has come.
    pub(crate) fn await_room(self, target: &Target, wait: &mut Wait) {
        let began = Instant::now();
        match self.socket.sender().route(target, Tick::now()).path {
            Path::Inbox { inbox, .. } if inbox.stalled_since().is_some() => {
                self.await_inbox(&inbox, wait);
            }
            Path::Net if wait.spin(|| !self.would_refuse(target)) => {}
            _ => wait.nap(),
        }
        waits::add_wait(self.socket.kind(), target.destination, began.elapsed());
    }

    /// Returns when a stalled inbox may have room.
    pub(crate) fn await_inbox(self, inbox: &Inbox, wait: &mut Wait) {
        // A spinning sender would jump the queue of those that sleep.
        let has_ended =
            !inbox.has_sleeping_senders() && wait.spin(|| inbox.stalled_since().is_none());
        if !has_ended && interruption().is_none() {
            let limit = settings::get().stall_timeout.unwrap_or(Duration::MAX);
            inbox.await_relief(wait.at_most(LIVENESS_CHECK.min(limit)));
        }
    }
}
