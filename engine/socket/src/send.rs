//! Sending one datagram by whichever path its route names, and waiting while that path refuses.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter, waits};
use keelgram_proto::{Envelope, Kind, SendError};
use keelgram_shm::{Flag, Inbox, Level, Record, Rejected};
use keelgram_sys::clock::{self, Tick};
use keelgram_sys::section::interruption;
use keelgram_sys::{Throttle, background, process};

use crate::backpressure::{Admission, Debt, Reader, Shares, Terms, idle_since};
use crate::door::Sign;
use crate::door::approach::Outcome;
use crate::role::{Audience, Role};
use crate::routes::{self, Origin, Path, Route, Routes, Target};
use crate::runtime::net;
use crate::shortcut::{Precedent, Shortcut, Way};
use crate::wait::Wait;
use crate::{Opt, Socket, registry, rhythm, sightings, udp};

/// How soon a waiting sender notices that the receiver was killed.
const LIVENESS_CHECK: Duration = Duration::from_millis(50);
const MOST_OBSTACLES: usize = 1024;

#[derive(Default)]
pub(crate) struct Sending {
    pub routes: Routes,
    pub shortcut: Option<Shortcut>,
    pub cork: Option<udp::Corked>,
    /// Where non-blocking sends were refused, until each takes datagrams again.
    obstacles: Vec<Target>,
    audience: Audience,
    shares: Shares,
    debt: Debt,
    /// When a send last saw to the socket's own door.
    answered_at: Tick,
}

#[derive(Clone, Copy)]
pub(crate) struct Datagram<'a> {
    pub parts: &'a [IoSlice<'a>],
    pub bytes: usize,
    pub tos: u8,
    pub ttl: u8,
    /// Not 0: several datagrams of this size, which go only to an inbox that wants them joined.
    pub segment_bytes: u16,
    /// Part of a send that has begun, which a stall no longer stops.
    pub is_under_way: bool,
    /// The call has `MSG_DONTWAIT`.
    pub is_hurried: bool,
    pub precedent: Option<Precedent>,
}

/// Why a datagram was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Declined {
    Stalled,
    QueueFull,
    /// The sender's own socket is full of this destination's replies.
    HeldBack,
    /// For RDS, this means that nobody holds the port or that resources ran out.
    Fallback(Counter),
    Unrouted,
    /// Send the segments one by one.
    Joined,
}

impl From<SendError> for Declined {
    fn from(refusal: SendError) -> Self {
        match refusal {
            SendError::Stalled => Self::Stalled,
            SendError::QueueFull => Self::QueueFull,
            SendError::Kernel(reason) => Self::Fallback(reason.into()),
        }
    }
}

impl Socket {
    #[inline(always)]
    pub(crate) fn try_send(
        self: &Arc<Self>,
        target: &Target,
        datagram: &Datagram<'_>,
        now: Tick,
    ) -> Result<(), Declined> {
        rhythm::note_send();
        let mut sending = self.sending.lock();
        if self.kind() == Kind::Udp {
            sending.audience.note_send(&self.inbox, target.destination, || self.has_read(), now);
            if self.is_full_client() && !datagram.is_under_way {
                if self.is_held_back(&mut sending.debt, target, datagram.bytes) {
                    return Err(Declined::HeldBack);
                }
                sending.debt.note_request();
            }
        }
        if let Some(route) = sending.routes.get(target).filter(|route| route.is_fresh(now))
            && let Path::Inbox { inbox, epoch } = &route.path
            && !route.used_kernel
            && inbox.stalled_since().is_none()
        {
            let (record, captured_at) = (self.record(route, datagram), sightings::time());
            self.write_to(inbox, target, &record, datagram)?;
            self.show_to_capture(route, datagram, captured_at);
            let way = || Way::Inbox { record, inbox: Arc::clone(inbox), epoch: *epoch };
            sending.shortcut = datagram.precedent.map(|it| Shortcut::new(it, route, way()));
            return Ok(());
        }
        sending.shortcut = None;
        let last_answered_at = std::mem::replace(&mut sending.answered_at, now);
        drop(sending);
        if ![now, Tick::default()].contains(&last_answered_at) {
            self.take_in_replies();
        }
        self.send_by_any_path(target, datagram, now)
    }

    fn send_by_any_path(
        self: &Arc<Self>,
        target: &Target,
        datagram: &Datagram<'_>,
        now: Tick,
    ) -> Result<(), Declined> {
        let route = self.route(target, now);
        let mut record = self.record(&route, datagram);
        let captured_at = sightings::time();
        let result = match &route.path {
            Path::Kernel(reason) => Err(Declined::Fallback(*reason)),
            Path::Unrouted => Err(Declined::Unrouted),
            Path::Inbox { inbox, .. } => {
                let was_armed = inbox.bell().is_armed();
                let result = self.write_if_admitted(inbox, target, &record, datagram);
                if !was_armed && inbox.has_data() {
                    // Once a tick, this heals a wake-up that a holder took with it when it died.
                    inbox.ring();
                }
                result
            }
            Path::Net if datagram.segment_bytes != 0 => Err(Declined::Joined),
            Path::Door(door) if datagram.segment_bytes != 0 && !Sign::Joins.is_at(door.name) => {
                Err(Declined::Joined)
            }
            Path::Net => {
                self.serve_other_hosts();
                let envelope = self.envelope(&route, datagram);
                if envelope.kind == Kind::Udp && !settings::get().fallback {
                    net().resolve(self, &envelope, self.may_sleep_for(datagram));
                }
                self.send_far(&envelope, datagram.parts).map_err(Declined::from).inspect(|()| {
                    let shortcut = |it| Shortcut::new(it, &route, Way::Net(envelope));
                    self.sending.lock().shortcut = datagram.precedent.map(shortcut);
                })
            }
            Path::Door(door) => {
                record.arrived_at = clock::wall_time();
                let terms = self.terms(target);
                match door.send(self, &record, datagram, terms.may_overdraw()) {
                    Outcome::Sent => {
                        self.count_sent(datagram.bytes);
                        Ok(())
                    }
                    Outcome::Granted => return self.send_by_any_path(target, datagram, now),
                    Outcome::Full { since } => {
                        let reason = self.reason_to_drop(target, since).ok_or(Declined::Stalled)?;
                        door.note_drop();
                        report_drop(reason, target);
                        return Ok(());
                    }
                    Outcome::Refused(reason) => Err(Declined::Fallback(routes::explain_refusal(
                        door.name,
                        target.destination,
                        reason,
                    ))),
                }
            }
        };
        self.remember(&route, result, now);
        result.inspect(|()| self.show_to_capture(&route, datagram, captured_at))
    }

    #[inline(always)]
    fn show_to_capture(&self, route: &Route, datagram: &Datagram<'_>, time: Option<u64>) {
        if let Some(time) = time {
            let envelope = self.envelope(route, datagram);
            sightings::sent(envelope, datagram.parts, datagram.segment_bytes, time);
        }
    }

    #[inline(never)]
    pub(crate) fn send_far(
        self: &Arc<Self>,
        envelope: &Envelope,
        parts: &[IoSlice<'_>],
    ) -> Result<(), SendError> {
        net().send(self, envelope, parts)
    }

    pub(crate) fn may_sleep_for(&self, datagram: &Datagram<'_>) -> bool {
        !datagram.is_hurried && !self.is_nonblocking()
    }

    fn remember(&self, route: &Route, result: Result<(), Declined>, now: Tick) {
        let used_kernel = match result {
            Ok(()) => false,
            Err(Declined::Fallback(_)) if self.kind() == Kind::Udp => true,
            Err(_) => return,
        };
        if (used_kernel || route.used_kernel)
            && let Some(kept) = self.sending.lock().routes.get(&route.target)
        {
            kept.used_kernel = used_kernel;
            if let (Path::Door(_), Err(Declined::Fallback(reason))) = (&route.path, result) {
                kept.fall_back(reason, now);
            }
        }
    }

    /// The kernel is asked with no lock held.
    pub(crate) fn route(&self, target: &Target, now: Tick) -> Route {
        let old = self.sending.lock().routes.get(target).cloned();
        match old {
            Some(route) if route.is_fresh(now) => route,
            _ => {
                let origin = Origin {
                    kind: self.kind(),
                    owner: self.inbox.option(Opt::Owner) as u32,
                    was_asked_by_kernel: self.askers.contains(target.destination, now)
                        && !old.as_ref().is_some_and(|old| self.may_have_queue(old)),
                };
                let route = Route::find(origin, *target, old.as_ref(), now);
                if self.kind() == Kind::Rds && !matches!(route.path, Path::Net) {
                    self.note_local_connection(target.destination.ip());
                }
                self.sending.lock().routes.put(route).clone()
            }
        }
    }

    /// Whether datagrams sent on `route` may still be queued, so that the kernel would overtake them.
    fn may_have_queue(&self, route: &Route) -> bool {
        matches!(route.path, Path::Net)
            && !route.used_kernel
            && net().unacknowledged_bytes(self.cookie, self.send_limit()) != 0
    }

    #[inline(always)]
    fn envelope(&self, route: &Route, datagram: &Datagram<'_>) -> Envelope {
        let (source, destination) = (route.source, route.target.destination);
        Envelope { kind: self.kind(), source, destination, tos: datagram.tos, ttl: datagram.ttl }
    }

    #[inline(always)]
    fn record(&self, route: &Route, datagram: &Datagram<'_>) -> Record {
        Record {
            segment_bytes: datagram.segment_bytes,
            flags: if route.used_kernel { Record::AFTER_KERNEL } else { 0 },
            ..Record::new(&self.envelope(route, datagram), route.interface)
        }
    }

    fn write_if_admitted(
        &self,
        inbox: &Inbox,
        target: &Target,
        record: &Record,
        datagram: &Datagram<'_>,
    ) -> Result<(), Declined> {
        let is_joined = datagram.segment_bytes != 0 && !inbox.has(Flag::Coalesce);
        if let Some(since) = inbox.confirm_stall().filter(|_| !is_joined) {
            match self.admission(inbox, inbox.level(), since, target) {
                Admission::Wait if !datagram.is_under_way => return Err(Declined::Stalled),
                Admission::Drop(reason) => {
                    inbox.note_drops(1);
                    report_drop(reason.into(), target);
                    return Ok(());
                }
                Admission::Write | Admission::Wait => {
                    self.sending.lock().shares.of(target.destination).charge(inbox, datagram.bytes);
                }
            }
        }
        self.write_to(inbox, target, record, datagram)
    }

    #[inline(always)]
    fn write_to(
        &self,
        inbox: &Inbox,
        target: &Target,
        record: &Record,
        datagram: &Datagram<'_>,
    ) -> Result<(), Declined> {
        if datagram.segment_bytes != 0 && !inbox.has(Flag::Coalesce) {
            return Err(Declined::Joined);
        }
        match inbox.push(record, datagram.parts, datagram.bytes) {
            Ok(()) => {
                self.count_sent(datagram.bytes);
                Ok(())
            }
            Err(rejected) => self.handle_rejection(inbox, rejected, target),
        }
    }

    #[cold]
    fn handle_rejection(
        &self,
        inbox: &Inbox,
        why: Rejected,
        target: &Target,
    ) -> Result<(), Declined> {
        static DAMAGE: Throttle = Throttle::new();
        if why == Rejected::Full && inbox.has_data() {
            let reason = inbox.stalled_since().and_then(|since| self.reason_to_drop(target, since));
            report_drop(reason.ok_or(Declined::Stalled)?, target);
            inbox.note_drops(1);
            return Ok(());
        }
        if why == Rejected::NoMemory {
            inbox.fence_kernel();
        }
        if why == Rejected::Corrupt {
            stats::add(Counter::RxErrors, 1);
            inbox.set(Flag::KernelOnly, true);
            inbox.unsettle_routes();
            if DAMAGE.allow() {
                let destination = target.destination;
                tracing::warn!("the inbox of {destination} is damaged, and no longer used");
            }
        }
        Err(Declined::Fallback(Counter::FallbackResources))
    }

    fn terms(&self, target: &Target) -> Terms {
        self.terms_between(target.source_port, target.destination.port())
    }

    /// RDS has its own rule: a congested port refuses everything, and nothing is dropped.
    pub(crate) fn terms_between(&self, source_port: u16, destination_port: u16) -> Terms {
        match self.kind() {
            Kind::Udp => Terms::new(&self.inbox, source_port, destination_port),
            Kind::Rds => Terms { role: Role::Client, never_waits: false, stall_timeout: None },
        }
    }

    fn reason_to_drop(&self, target: &Target, since: Tick) -> Option<Counter> {
        self.terms(target).reason_to_drop(idle_since(since)).map(Counter::from)
    }

    fn admission(&self, inbox: &Inbox, level: Level, since: Tick, target: &Target) -> Admission {
        let has_share = self.kind() == Kind::Udp
            && self.sending.lock().shares.of(target.destination).has_room(inbox);
        let reader = || {
            let held_here = registry::by_cookie(inbox.identity().0);
            held_here.map_or(Reader::Another, |socket| socket.reader(level == Level::Spent))
        };
        self.terms(target).admit(inbox, level, idle_since(since), has_share, reader)
    }

    /// Who reads this socket, as the calling thread sees it. Being sure costs a system call.
    fn reader(&self, must_be_sure: bool) -> Reader {
        let is_alone = || {
            let threads = 1 + u64::from(background::is_running());
            !self.inbox.has(Flag::Shared) && process::thread_count().is_some_and(|it| it <= threads)
        };
        match self.last_reader() {
            Some(thread) if thread != process::thread() => Reader::Another,
            _ if must_be_sure && is_alone() => Reader::Sender,
            _ => Reader::ProbablySender,
        }
    }

    #[inline(always)]
    pub(crate) fn is_full_client(&self) -> bool {
        self.inbox.stalled_since().is_some() && self.inbox.has(Flag::Asks)
    }

    #[cold]
    fn is_held_back(&self, debt: &mut Debt, target: &Target, bytes: usize) -> bool {
        let terms = self.terms(target);
        let is_held = terms.role != Role::Server
            && !terms.never_waits
            && !self.inbox.has(Flag::Sheds)
            && debt.holds_back(&self.inbox, target.destination, bytes);
        let Some(since) = self.inbox.confirm_stall().filter(|_| is_held) else { return false };
        let is_stuck = terms.reason_to_drop(idle_since(since)).is_some();
        self.inbox.set(Flag::Sheds, is_stuck);
        !is_stuck
    }

    /// A blocking send is held back. If no other thread will read the replies, it goes after all and
    /// the socket loses what has no room, as with UDP. Returns whether that is so.
    pub(crate) fn refuse_to_wait_for_itself(&self) -> bool {
        let is_futile = match self.reader(true) {
            Reader::Sender => true,
            Reader::ProbablySender => self.last_reader().is_some(),
            Reader::Another => false,
        };
        if is_futile && settings::get().stall_timeout.is_some() {
            self.inbox.set(Flag::Sheds, true);
        } else if is_futile {
            self.sending.lock().debt = Debt::default();
        }
        is_futile
    }

    /// A client that only sends would otherwise leave its replies at the door, and never see itself
    /// fall behind.
    fn take_in_replies(self: &Arc<Self>) {
        if self.inbox.has(Flag::Asks) && self.own_door_fd().is_some_and(|it| self.has_callers(it)) {
            self.answer_door_at_once();
        }
    }

    #[inline(always)]
    pub(crate) fn count_sent(&self, bytes: usize) {
        stats::add_all([(Counter::TxShm, 1), (Counter::TxBytes, bytes as u64)]);
        if self.kind() == Kind::Rds {
            stats::add(Counter::RdsRecvQueued, 1);
        }
    }

    /// Whether a send to `target` would be declined for now.
    fn is_declining(self: &Arc<Self>, target: &Target) -> bool {
        if self.is_full_client() && {
            let mut sending = self.sending.lock();
            let bytes = sending.debt.request_bytes();
            self.is_held_back(&mut sending.debt, target, bytes)
        } {
            return true;
        }
        let route = self.route(target, Tick::now());
        match &route.path {
            Path::Inbox { inbox, .. } => inbox.confirm_stall().is_some_and(|since| {
                self.admission(inbox, inbox.level(), since, target) == Admission::Wait
            }),
            Path::Door(door) => (door.full_since(self.terms(target).may_overdraw()))
                .is_some_and(|since| self.reason_to_drop(target, since).is_none()),
            Path::Net => {
                let (source, destination) = (route.source, target.destination);
                let envelope = Envelope { kind: self.kind(), source, destination, tos: 0, ttl: 0 };
                let refusal = net().refusal(self, &envelope);
                matches!(refusal, Some(SendError::Stalled | SendError::QueueFull))
            }
            Path::Kernel(_) | Path::Unrouted => false,
        }
    }

    /// Returns when it is worth trying again, or a signal has come.
    pub(crate) fn await_room(self: &Arc<Self>, target: &Target, wait: &mut Wait) {
        let began = Instant::now();
        match self.route(target, Tick::now()).path {
            Path::Inbox { inbox, .. } if inbox.stalled_since().is_some() => {
                // A spinning sender would jump the queue of those that sleep.
                let has_ended =
                    !inbox.has_sleeping_senders() && wait.spin(|| inbox.stalled_since().is_none());
                if !has_ended && interruption().is_none() {
                    let limit = settings::get().stall_timeout.unwrap_or(Duration::MAX);
                    inbox.await_relief(wait.at_most(LIVENESS_CHECK.min(limit)));
                }
            }
            Path::Net if wait.spin(|| !self.is_declining(target)) => {}
            _ => wait.nap(),
        }
        waits::add_wait(self.kind(), target.destination, began.elapsed());
    }

    /// Notes a refusal that the program will wait out with `poll` or its like.
    pub(crate) fn add_obstacle(&self, target: &Target) {
        waits::add_refusal(self.kind(), target.destination);
        let mut sending = self.sending.lock();
        if !sending.obstacles.contains(target) && sending.obstacles.len() < MOST_OBSTACLES {
            sending.obstacles.push(*target);
        }
        drop(sending);
        if !self.is_obstructed.swap(true, Relaxed) {
            self.note_refusal();
        }
    }

    /// A thread already asleep on this socket must start to watch for room.
    pub(crate) fn note_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
        self.inbox.ring();
    }

    /// Forgets the obstacles that have cleared, and passes each to `cleared`.
    pub(crate) fn review_obstacles(self: &Arc<Self>, mut cleared: impl FnMut(&Target)) {
        let mut gone = self.sending.lock().obstacles.clone();
        gone.retain(|target| !self.is_declining(target));
        let mut sending = self.sending.lock();
        sending.obstacles.retain(|target| !gone.contains(target));
        self.is_obstructed.store(!sending.obstacles.is_empty(), Relaxed);
        drop(sending);
        gone.iter().for_each(&mut cleared);
    }

    /// The most unacknowledged payload that this socket may have between hosts.
    pub fn send_limit(&self) -> usize {
        let buffer = self.inbox.option(Opt::SendBuffer) as usize;
        match self.kind() {
            Kind::Rds => buffer / 2,
            Kind::Udp => buffer.max(settings::get().inbox_bytes),
        }
    }
}

#[cold]
fn report_drop(reason: Counter, target: &Target) {
    static DROPS: Throttle = Throttle::new();
    stats::add(reason, 1);
    if DROPS.allow() {
        tracing::warn!("{}: to {}. {}", reason.name(), target.destination, reason.help());
    }
}
