//! Sending one datagram by whichever path its route names, and waiting while that path refuses.

pub(crate) mod cache;
pub(crate) mod role;
pub(crate) mod routes;

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use keelgram_ops::stats::{Counter, tap, waits};
use keelgram_ops::{settings, stats};
use keelgram_proto::{Envelope, Fallback, Kind, Loss, SendError};
use keelgram_shm::{Flags, Inbox, Level, Record, RecordFlags, Rejected};
use keelgram_sys::clock::Tick;
use keelgram_sys::lock::Freeze;
use keelgram_sys::raw::Outgoing;
use keelgram_sys::section::interruption;
use keelgram_sys::{Result, background, clock, process, sockaddr, throttled};

use crate::backpressure::{Admission, Debt, Reader, Shares, Terms, idle_since};
use crate::door::client::Outcome;
use crate::door::sign::Sign;
use crate::runtime::order::{Rank, Ranked};
use crate::send::cache::{Cacheable, CachedPath, SendCache, SendKey};
use crate::send::role::{Audience, Role};
use crate::send::routes::{Origin, Path, Route, Routes, Target};
use crate::udp::send::Corked;
use crate::wait::{Wait, link_use, pattern};
use crate::{Socket, capture, multicast};

/// How soon a waiting sender notices that the receiver was killed.
const LIVENESS_CHECK: Duration = Duration::from_millis(50);
const MAX_BLOCKED: usize = 1024;
const REPEATED: u64 = 1;

pub(crate) struct SenderState {
    sending: Ranked<Sending>,
    /// Changes with the cache in `sending`, and under its lock. The lowest bit is `REPEATED`.
    cache_version: AtomicU64,
    /// Whether `sending` has blocked destinations, readable without its lock.
    is_blocked: AtomicBool,
    /// The same for its corked datagram.
    is_corked: AtomicBool,
    /// Counts sends refused for want of room, each of which promises an edge to `epoll`.
    refusals: AtomicU32,
}

impl SenderState {
    pub fn new() -> Self {
        Self {
            sending: Ranked::new(Rank::Sender, Sending::default()),
            cache_version: AtomicU64::new(0),
            is_blocked: AtomicBool::new(false),
            is_corked: AtomicBool::new(false),
            refusals: AtomicU32::new(0),
        }
    }

    pub fn fork_lock(&self) -> &dyn Freeze {
        self.sending.fork_lock()
    }
}

#[derive(Default)]
struct Sending {
    routes: Routes,
    cache: Option<SendCache>,
    cork: Option<Corked>,
    /// Where non-blocking sends were refused, until each takes datagrams again.
    blocked_destinations: Vec<Target>,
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
    pub cacheable: Option<Cacheable>,
}

/// Sends from one socket.
#[derive(Clone, Copy)]
pub(crate) struct Sender<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a SenderState,
}

impl<'a> Sender<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a SenderState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    #[inline(always)]
    pub(crate) fn try_send(
        self,
        target: &Target,
        datagram: &Datagram<'_>,
        now: Tick,
    ) -> Result<(), SendError> {
        pattern::note_send();
        let mut sending = self.state.sending.lock();
        if self.socket.kind() == Kind::Udp {
            sending.audience.note_send(
                self.inbox,
                target.destination,
                || self.socket.receiver().has_read(),
                now,
            );
            if self.is_full_client() && !datagram.is_under_way {
                if self.is_held_back(&mut sending.debt, target, datagram.bytes) {
                    return Err(SendError::HeldBack);
                }
                sending.debt.note_request();
            }
        }
        if let Some(route) = sending
            .routes
            .get(target)
            .filter(|route| route.is_fresh(now, self.socket.runtime().bindings()))
            && let Path::Inbox { inbox, epoch } = &route.path
            && !route.used_kernel
            && inbox.stalled_since().is_none()
        {
            let (record, captured_at) = (self.record(route, datagram), capture::time());
            self.write_to(inbox, target, &record, datagram)?;
            self.show_to_capture(route, datagram, captured_at);
            let way = || CachedPath::Inbox { record, inbox: Arc::clone(inbox), epoch: *epoch };
            let cache = datagram.cacheable.map(|it| SendCache::new(it, route, way()));
            self.set_cache(&mut sending, cache);
            return Ok(());
        }
        self.set_cache(&mut sending, None);
        let last_answered_at = std::mem::replace(&mut sending.answered_at, now);
        drop(sending);
        if ![now, Tick::default()].contains(&last_answered_at) {
            self.take_in_replies();
        }
        self.send_by_any_path(target, datagram, now)
    }

    fn send_by_any_path(
        self,
        target: &Target,
        datagram: &Datagram<'_>,
        now: Tick,
    ) -> Result<(), SendError> {
        let route = self.route(target, now);
        let mut record = self.record(&route, datagram);
        let captured_at = capture::time();
        let result = match &route.path {
            Path::Kernel(reason) => Err(SendError::Kernel(*reason)),
            Path::Unrouted => Err(SendError::Unrouted),
            Path::Inbox { inbox, .. } => {
                let was_armed = inbox.doorbell().is_armed();
                let result = self.write_if_admitted(inbox, target, &record, datagram);
                if !was_armed && inbox.has_data() {
                    // Once a tick, this heals a wake-up that a holder took with it when it died.
                    inbox.notify();
                }
                result
            }
            Path::Net if datagram.segment_bytes != 0 => Err(SendError::Segmented),
            Path::Door(door) if datagram.segment_bytes != 0 && !Sign::Joins.is_at(door.name) => {
                Err(SendError::Segmented)
            }
            Path::Net => {
                self.socket.service().serve_other_hosts();
                let envelope = self.envelope(&route, datagram);
                if envelope.kind == Kind::Udp && !settings::get().fallback {
                    self.socket.net().resolve(self.socket, &envelope, self.may_sleep_for(datagram));
                }
                self.send_by_link(&envelope, datagram.parts, datagram.is_hurried).inspect(|()| {
                    let cache = |it| SendCache::new(it, &route, CachedPath::Net(envelope));
                    self.set_cache(&mut self.state.sending.lock(), datagram.cacheable.map(cache));
                })
            }
            Path::Door(_) if self.send_by_ring(&route, &record, datagram) => Ok(()),
            Path::Door(door) => {
                record.arrived_at = clock::wall_time();
                let terms = self.terms(target);
                match self.socket.runtime().door_clients().send(
                    *door,
                    self.socket,
                    &record,
                    datagram,
                    terms.may_overdraw(),
                ) {
                    Outcome::Sent => {
                        self.count_sent(datagram.bytes);
                        Ok(())
                    }
                    Outcome::Granted => return self.send_by_any_path(target, datagram, now),
                    Outcome::Full { since } => {
                        let reason =
                            self.reason_to_drop(target, since).ok_or(SendError::Stalled)?;
                        self.socket.runtime().door_clients().note_drop(door.name);
                        report_drop(reason, target);
                        return Ok(());
                    }
                    Outcome::Refused(reason) => Err(SendError::Kernel(routes::explain_refusal(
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
    fn show_to_capture(self, route: &Route, datagram: &Datagram<'_>, time: Option<u64>) {
        if let Some(time) = time {
            let envelope = self.envelope(route, datagram);
            capture::sent(envelope, datagram.parts, datagram.segment_bytes, time);
        }
    }

    fn send_by_ring(self, route: &Route, record: &Record, datagram: &Datagram<'_>) -> bool {
        let Some(ring) = route.ring.as_ref().filter(|ring| ring.send(record, datagram.parts)) else {
            return false;
        };
        self.count_sent(datagram.bytes);
        let way = || CachedPath::Ring { record: *record, ring: Arc::clone(ring) };
        let cache = datagram.cacheable.map(|it| SendCache::new(it, route, way()));
        self.set_cache(&mut self.state.sending.lock(), cache);
        true
    }

    #[inline(never)]
    fn send_by_link(
        self,
        envelope: &Envelope,
        parts: &[IoSlice<'_>],
        is_hurried: bool,
    ) -> Result<(), SendError> {
        link_use::note_remote_datagram();
        if self.socket.affinity().count() {
            self.socket
                .affinity()
                .review(self.socket, !is_hurried && !self.socket.is_nonblocking());
        }
        loop {
            if let Some(result) = self.socket.net().send(self.socket, envelope, parts) {
                return result;
            }
        }
    }

    pub(crate) fn may_sleep_for(self, datagram: &Datagram<'_>) -> bool {
        !datagram.is_hurried && !self.socket.is_nonblocking()
    }

    fn remember(self, route: &Route, result: Result<(), SendError>, now: Tick) {
        let used_kernel = match result {
            Ok(()) => false,
            Err(SendError::Kernel(_)) if self.socket.kind() == Kind::Udp => true,
            Err(_) => return,
        };
        if (used_kernel || route.used_kernel)
            && let Some(kept) = self.state.sending.lock().routes.get(&route.target)
        {
            kept.used_kernel = used_kernel;
            if let (Path::Door(_), Err(SendError::Kernel(reason))) = (&route.path, result) {
                kept.fall_back(reason, now);
            }
        }
    }

    /// The kernel is asked with no lock held.
    pub(crate) fn route(self, target: &Target, now: Tick) -> Route {
        let old = self.state.sending.lock().routes.get(target).cloned();
        match old {
            Some(route) if route.is_fresh(now, self.socket.runtime().bindings()) => route,
            _ => {
                let origin = Origin {
                    runtime: self.socket.runtime(),
                    kind: self.socket.kind(),
                    owner: self.inbox.state().owner(),
                    was_asked_by_kernel: self
                        .socket
                        .udp()
                        .is_some_and(|udp| udp.askers().contains(target.destination, now))
                        && !old.as_ref().is_some_and(|old| self.may_have_queue(old)),
                };
                let route = Route::find(origin, *target, old.as_ref(), now);
                if self.socket.kind() == Kind::Rds && !matches!(route.path, Path::Net) {
                    self.inbox.state().set_last_peer(target.destination.ip());
                }
                self.state.sending.lock().routes.put(route).clone()
            }
        }
    }

    /// Whether datagrams sent on `route` may still be queued, so that the kernel would overtake them.
    fn may_have_queue(self, route: &Route) -> bool {
        matches!(route.path, Path::Net)
            && !route.used_kernel
            && self.socket.net().unacknowledged_bytes(self.socket.cookie(), self.limit()) != 0
    }

    #[inline(always)]
    fn envelope(self, route: &Route, datagram: &Datagram<'_>) -> Envelope {
        let (source, destination) = (route.source, route.target.destination);
        Envelope {
            kind: self.socket.kind(),
            source,
            destination,
            tos: datagram.tos,
            ttl: datagram.ttl,
        }
    }

    #[inline(always)]
    pub(crate) fn record(self, route: &Route, datagram: &Datagram<'_>) -> Record {
        Record {
            segment_bytes: datagram.segment_bytes,
            flags: if route.used_kernel { RecordFlags::AFTER_KERNEL } else { RecordFlags::empty() },
            ..Record::new(&self.envelope(route, datagram), route.interface)
        }
    }

    fn write_if_admitted(
        self,
        inbox: &Inbox,
        target: &Target,
        record: &Record,
        datagram: &Datagram<'_>,
    ) -> Result<(), SendError> {
        let is_joined = datagram.segment_bytes != 0 && !inbox.has(Flags::COALESCE);
        if let Some(since) = inbox.confirm_stall().filter(|_| !is_joined) {
            match self.admission(inbox, inbox.level(), since, target) {
                Admission::Wait if !datagram.is_under_way => return Err(SendError::Stalled),
                Admission::Drop(reason) => {
                    inbox.note_drops(1);
                    report_drop(reason, target);
                    return Ok(());
                }
                Admission::Write | Admission::Wait => {
                    self.state
                        .sending
                        .lock()
                        .shares
                        .of(target.destination)
                        .charge(inbox, datagram.bytes);
                }
            }
        }
        self.write_to(inbox, target, record, datagram)
    }

    #[inline(always)]
    fn write_to(
        self,
        inbox: &Inbox,
        target: &Target,
        record: &Record,
        datagram: &Datagram<'_>,
    ) -> Result<(), SendError> {
        if datagram.segment_bytes != 0 && !inbox.has(Flags::COALESCE) {
            return Err(SendError::Segmented);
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
        self,
        inbox: &Inbox,
        why: Rejected,
        target: &Target,
    ) -> Result<(), SendError> {
        if why == Rejected::Full && inbox.has_data() {
            let reason = inbox.stalled_since().and_then(|since| self.reason_to_drop(target, since));
            report_drop(reason.ok_or(SendError::Stalled)?, target);
            inbox.note_drops(1);
            return Ok(());
        }
        if why == Rejected::NoMemory {
            inbox.fence_kernel();
        }
        if why == Rejected::Corrupt {
            stats::add(Counter::RxErrors, 1);
            inbox.set(Flags::KERNEL_ONLY, true);
            inbox.invalidate_routes();
            let destination = target.destination;
            throttled!(warn, "the inbox of {destination} is damaged, and no longer used");
        }
        Err(SendError::Kernel(Fallback::Resources))
    }

    fn terms(self, target: &Target) -> Terms {
        self.terms_between(target.source_port, target.destination.port())
    }

    /// RDS has its own rule: a congested port refuses everything, and nothing is dropped.
    pub(crate) fn terms_between(self, source_port: u16, destination_port: u16) -> Terms {
        match self.socket.kind() {
            Kind::Udp => Terms::new(self.inbox, source_port, destination_port),
            Kind::Rds => Terms { role: Role::Client, never_waits: false, stall_timeout: None },
        }
    }

    fn reason_to_drop(self, target: &Target, since: Tick) -> Option<Loss> {
        self.terms(target).reason_to_drop(idle_since(since))
    }

    fn admission(self, inbox: &Inbox, level: Level, since: Tick, target: &Target) -> Admission {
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
            held_here
                .map_or(Reader::Another, |socket| socket.sender().reader(level == Level::Spent))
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
        match self.socket.receiver().last_reader() {
            Some(thread) if thread != process::thread() => Reader::Another,
            _ if must_be_sure && is_alone() => Reader::Sender,
            _ => Reader::ProbablySender,
        }
    }

    #[inline(always)]
    fn is_full_client(self) -> bool {
        self.inbox.stalled_since().is_some() && self.inbox.has(Flags::ASKS)
    }

    #[cold]
    fn is_held_back(self, debt: &mut Debt, target: &Target, bytes: usize) -> bool {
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
            Reader::ProbablySender => self.socket.receiver().last_reader().is_some(),
            Reader::Another => false,
        };
        if is_futile && settings::get().stall_timeout.is_some() {
            self.inbox.set(Flags::SHEDS, true);
        } else if is_futile {
            self.state.sending.lock().debt = Debt::default();
        }
        is_futile
    }

    /// A client that only sends would otherwise leave its replies at the door, and never see itself
    /// fall behind.
    fn take_in_replies(self) {
        if self.inbox.has(Flags::ASKS)
            && self.socket.door().own_fd().is_some_and(|it| self.socket.door().has_callers(it))
        {
            self.socket.door_server().answer_at_once();
        }
    }

    #[inline(always)]
    fn count_sent(self, bytes: usize) {
        stats::add_all([(Counter::TxShm, 1), (Counter::TxBytes, bytes as u64)]);
        if self.socket.kind() == Kind::Rds {
            stats::add(Counter::RdsRecvQueued, 1);
        }
    }

    /// Whether a send to `target` would be refused for now.
    fn would_refuse(self, target: &Target) -> bool {
        if self.is_full_client() && {
            let mut sending = self.state.sending.lock();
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
        match self.route(target, Tick::now()).path {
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

    /// Notes a refusal that the program will wait out with `poll` or its like.
    pub(crate) fn add_blocked(self, target: &Target) {
        waits::add_refusal(self.socket.kind(), target.destination);
        let mut sending = self.state.sending.lock();
        if !sending.blocked_destinations.contains(target)
            && sending.blocked_destinations.len() < MAX_BLOCKED
        {
            sending.blocked_destinations.push(*target);
        }
        drop(sending);
        if !self.state.is_blocked.swap(true, Relaxed) {
            self.note_refusal();
        }
    }

    /// A thread already asleep on this socket must start to watch for room.
    pub(crate) fn note_refusal(self) {
        self.state.refusals.fetch_add(1, Relaxed);
        self.inbox.notify();
    }

    /// Forgets the blocked destinations that take datagrams again, and passes each to `cleared`.
    pub(crate) fn review_blocked(self, mut cleared: impl FnMut(&Target)) {
        let mut gone = self.state.sending.lock().blocked_destinations.clone();
        gone.retain(|target| !self.would_refuse(target));
        let mut sending = self.state.sending.lock();
        sending.blocked_destinations.retain(|target| !gone.contains(target));
        self.state.is_blocked.store(!sending.blocked_destinations.is_empty(), Relaxed);
        drop(sending);
        gone.iter().for_each(&mut cleared);
    }

    /// The most unacknowledged payload that this socket may have between hosts.
    pub(crate) fn limit(self) -> usize {
        let buffer = self.inbox.state().send_buffer_bytes();
        match self.socket.kind() {
            Kind::Rds => buffer / 2,
            Kind::Udp => buffer.max(settings::get().inbox_bytes),
        }
    }

    /// Whether some destination has refused a non-blocking send, and has yet to recover.
    #[inline(always)]
    pub(crate) fn is_blocked(self) -> bool {
        self.state.is_blocked.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn refusal_count(self) -> u32 {
        self.state.refusals.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn is_corked(self) -> bool {
        self.state.is_corked.load(Relaxed)
    }

    pub(crate) fn max_unfragmented_bytes(self, target: &Target, now: Tick) -> usize {
        let route = self.route(target, now);
        self.state.sending.lock().routes.put(route).max_unfragmented_bytes()
    }

    /// Has the next send to `destination` choose its path anew.
    pub(crate) fn expire_routes(self, destination: SocketAddr) {
        let mut sending = self.state.sending.lock();
        sending.routes.expire(destination);
        self.set_cache(&mut sending, None);
    }

    pub(crate) fn forget_routes(self) {
        let mut sending = self.state.sending.lock();
        sending.routes = Routes::default();
        self.set_cache(&mut sending, None);
    }

    /// Lets go of everything, since the socket is closed.
    pub(crate) fn reset(self) {
        let mut sending = self.state.sending.lock();
        *sending = Sending::default();
        self.set_cache(&mut sending, None);
    }

    /// Ask before reading any option. `None` for a send that is out of the ordinary.
    #[inline(always)]
    pub(crate) fn key(self, message: &Outgoing<'_>) -> Option<SendKey> {
        let name = message.name.map_or(Some([0; 4]), sockaddr::words)?;
        let revision = self.inbox.state().revision();
        message.control.is_empty().then_some(SendKey { name, flags: message.flags, revision })
    }

    /// Returns the datagram's length if it was sent.
    #[inline(always)]
    pub(crate) fn send_as_cached(self, message: &Outgoing<'_>, now: Tick) -> Option<usize> {
        let sending = self.state.sending.lock();
        let cache = sending.cache.as_ref()?;
        self.may_follow(cache, message, now).then_some(())?;
        let version = &self.state.cache_version;
        version.store(version.load(Relaxed) | REPEATED, Relaxed);
        if let CachedPath::Net(envelope) = cache.way {
            drop(sending);
            return self.repeat_by_link(&envelope, message);
        }
        self.write_as_cached(&cache.way, message)
    }

    /// Call with no lock held, for a send that may follow the cache.
    #[inline(always)]
    pub(crate) fn repeat_by_link(
        self,
        envelope: &Envelope,
        message: &Outgoing<'_>,
    ) -> Option<usize> {
        pattern::note_send();
        let is_hurried = message.flags & libc::MSG_DONTWAIT != 0;
        self.send_by_link(envelope, message.parts, is_hurried).ok().map(|()| message.bytes())
    }

    /// Whether a send may follow what `with_cache` once gave.
    #[inline(always)]
    pub(crate) fn may_follow_copy(
        self,
        cache: &SendCache,
        version: u64,
        message: &Outgoing<'_>,
        now: Tick,
    ) -> bool {
        self.has_cache(version) && self.may_follow(cache, message, now)
    }

    /// Like `send_as_cached` on this host, with no lock and with what `with_cache` once gave.
    #[inline(always)]
    pub(crate) fn send_by_copy_of_cache(
        self,
        cache: &SendCache,
        version: u64,
        message: &Outgoing<'_>,
        now: Tick,
    ) -> Option<usize> {
        if !self.may_follow_copy(cache, version, message, now) {
            return None;
        }
        let bytes = self.write_as_cached(&cache.way, message)?;
        if self.socket.kind() == Kind::Rds {
            stats::add(Counter::RdsSendQueued, 1);
        }
        Some(bytes)
    }

    #[inline(always)]
    fn may_follow(self, cache: &SendCache, message: &Outgoing<'_>, now: Tick) -> bool {
        message.control.is_empty()
            && cache.cacheable.key.matches(
                message.name,
                message.flags,
                self.inbox.state().revision(),
            )
            && message.bytes() <= cache.cacheable.max_bytes
            && cache.checked_at == now
            && cache.bindings == self.socket.runtime().bindings()
            && !self.is_corked()
            && !self.is_full_client()
            && !tap::was_on()
    }

    /// Never waits.
    #[inline(always)]
    fn write_as_cached(self, way: &CachedPath, message: &Outgoing<'_>) -> Option<usize> {
        let bytes = message.bytes();
        let (record, inbox, epoch) = match way {
            CachedPath::Inbox { record, inbox, epoch } => (record, &**inbox, *epoch),
            CachedPath::Ring { record, ring } => {
                pattern::note_send();
                ring.send(record, message.parts).then(|| self.count_sent(bytes))?;
                return Some(bytes);
            }
            CachedPath::Net(_) => return None,
            CachedPath::Members { record, inboxes } => {
                return multicast::send::to_cached(record, inboxes, message.parts, bytes);
            }
        };
        let is_open = epoch == inbox.epoch() && inbox.stalled_since().is_none();
        if !is_open || inbox.push(record, message.parts, bytes).is_err() {
            return None;
        }
        inbox.expect_more(pattern::note_local_send(), bytes);
        self.count_sent(bytes);
        Some(bytes)
    }

    /// Has sends like this one go `way`, for as long as the tick and the count of bindings last.
    pub(crate) fn cache(
        self,
        cacheable: Cacheable,
        way: CachedPath,
        (checked_at, bindings): (Tick, u32),
    ) {
        let cache = SendCache { cacheable, way, checked_at, bindings };
        self.set_cache(&mut self.state.sending.lock(), Some(cache));
    }

    #[inline(always)]
    pub(crate) fn has_cache(self, version: u64) -> bool {
        self.state.cache_version.load(Relaxed) == version
    }

    /// Whether the cache has served a send.
    #[inline(always)]
    pub(crate) fn has_repeated_itself(self) -> bool {
        self.state.cache_version.load(Relaxed) & REPEATED != 0
    }

    /// Shows the cache and its version, under a lock that `fork` takes.
    pub(crate) fn with_cache(self, work: impl FnOnce(&SendCache, u64)) {
        let sending = self.state.sending.lock();
        if let Some(cache) = &sending.cache {
            work(cache, self.state.cache_version.load(Relaxed));
        }
    }

    /// Outdates every copy of the cache too.
    #[inline(always)]
    fn set_cache(self, sending: &mut Sending, cache: Option<SendCache>) {
        let version = &self.state.cache_version;
        version.store((version.load(Relaxed) | REPEATED) + 1, Relaxed);
        sending.cache = cache;
    }

    pub(crate) fn take_cork(self) -> Option<Corked> {
        let mut sending = self.state.sending.lock();
        self.state.is_corked.store(false, Relaxed);
        sending.cork.take()
    }

    pub(crate) fn put_cork(self, corked: Corked) {
        let mut sending = self.state.sending.lock();
        self.state.is_corked.store(true, Relaxed);
        sending.cork = Some(corked);
        self.set_cache(&mut sending, None);
    }
}

#[cold]
fn report_drop(reason: Loss, target: &Target) {
    let reason = Counter::from(reason);
    stats::add(reason, 1);
    throttled!(warn, "{}: to {}. {}", reason.name(), target.destination, reason.help());
}
