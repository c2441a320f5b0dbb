//! Sending one datagram by whichever path its route names.

pub(crate) mod blocked;
pub(crate) mod cache;
pub(crate) mod gate;
pub(crate) mod repeater;
pub(crate) mod role;
pub(crate) mod routes;

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use keelgram_ops::stats::Counter;
use keelgram_ops::{settings, stats};
use keelgram_proto::{Envelope, Fallback, Kind, Loss, SendError};
use keelgram_shm::{Flags, Inbox, Record, RecordFlags, Rejected};
use keelgram_sys::clock::Tick;
use keelgram_sys::lock::Freeze;
use keelgram_sys::{Result, clock, throttled};

use crate::backpressure::{Admission, Debt, Shares};
use crate::door::client::Outcome;
use crate::door::sign::Sign;
use crate::runtime::order::{Rank, Ranked};
use crate::send::cache::{Cacheable, CachedPath, SendCache};
use crate::send::role::Audience;
use crate::send::routes::{Origin, Path, Route, Routes, Target};
use crate::udp::send::Corked;
use crate::wait::{link_use, pattern};
use crate::{Socket, capture};

/// The sender, its gate and its repeater share one lock, so that a send takes no other.
pub(crate) struct SenderState {
    sending: Ranked<Sending>,
    /// Changes with the cache in `sending`, and under its lock.
    cache_version: AtomicU64,
    /// Whether `sending` has a corked datagram, readable without its lock.
    is_corked: AtomicBool,
}

impl SenderState {
    pub fn new() -> Self {
        Self {
            sending: Ranked::new(Rank::Sender, Sending::default()),
            cache_version: AtomicU64::new(0),
            is_corked: AtomicBool::new(false),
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
            if self.socket.gate().is_full_client() && !datagram.is_under_way {
                if self.socket.gate().is_held_back(&mut sending.debt, target, datagram.bytes) {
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
            self.socket.repeater().set_cache(&mut sending, cache);
            return Ok(());
        }
        self.socket.repeater().set_cache(&mut sending, None);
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
                    self.socket
                        .repeater()
                        .set_cache(&mut self.state.sending.lock(), datagram.cacheable.map(cache));
                })
            }
            Path::Door(_) if self.send_by_ring(&route, &record, datagram) => Ok(()),
            Path::Door(door) => {
                record.arrived_at = clock::wall_time();
                let terms = self.socket.gate().terms(target);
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
                        let reason = self
                            .socket
                            .gate()
                            .reason_to_drop(target, since)
                            .ok_or(SendError::Stalled)?;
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
        let Some(ring) = route.ring.as_ref().filter(|ring| ring.send(record, datagram.parts))
        else {
            return false;
        };
        self.count_sent(datagram.bytes);
        let way = || CachedPath::Ring { record: *record, ring: Arc::clone(ring) };
        let cache = datagram.cacheable.map(|it| SendCache::new(it, route, way()));
        self.socket.repeater().set_cache(&mut self.state.sending.lock(), cache);
        true
    }

    #[inline(always)]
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
            match self.socket.gate().admission(inbox, inbox.level(), since, target) {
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
            let reason = inbox
                .stalled_since()
                .and_then(|since| self.socket.gate().reason_to_drop(target, since));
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

    /// The most unacknowledged payload that this socket may have between hosts.
    pub(crate) fn limit(self) -> usize {
        let buffer = self.inbox.state().send_buffer_bytes();
        match self.socket.kind() {
            Kind::Rds => buffer / 2,
            Kind::Udp => buffer.max(settings::get().inbox_bytes),
        }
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
        self.socket.repeater().set_cache(&mut sending, None);
    }

    pub(crate) fn forget_routes(self) {
        let mut sending = self.state.sending.lock();
        sending.routes = Routes::default();
        self.socket.repeater().set_cache(&mut sending, None);
    }

    /// Lets go of everything, since the socket is closed.
    pub(crate) fn reset(self) {
        let mut sending = self.state.sending.lock();
        *sending = Sending::default();
        self.socket.repeater().set_cache(&mut sending, None);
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
        self.socket.repeater().set_cache(&mut sending, None);
    }
}

#[cold]
fn report_drop(reason: Loss, target: &Target) {
    let reason = Counter::from(reason);
    stats::add(reason, 1);
    throttled!(warn, "{}: to {}. {}", reason.name(), target.destination, reason.help());
}
