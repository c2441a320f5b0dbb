//! Sending one datagram by whichever path its route names, and waiting while that path refuses.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::door::approach::Outcome;
use super::routes::{Path, Route, Routes, Target};
use super::shortcut::{Precedent, Shortcut, Way};
use super::{Opt, Socket, udp};
use crate::envelope::{Envelope, Kind};
use crate::inbox::{Flag, Inbox, Record, Rejected};
use crate::log::Throttle;
use crate::net::{self, Refusal};
use crate::stats::{self, Counter};
use crate::sys::clock::{self, Tick};
use crate::sys::section::{interruption, uncancellable};
use crate::wait::Wait;
use crate::{rhythm, settings};

/// How soon a waiting sender notices that the receiver was killed.
const LIVENESS_CHECK: Duration = Duration::from_millis(50);
const MOST_OBSTACLES: usize = 1024;

#[derive(Default)]
pub(super) struct Sending {
    pub routes: Routes,
    pub shortcut: Option<Shortcut>,
    pub cork: Option<udp::Corked>,
    /// Where non-blocking sends were refused, until each takes datagrams again.
    obstacles: Vec<Target>,
}

#[derive(Clone, Copy)]
pub(super) struct Datagram<'a> {
    pub parts: &'a [IoSlice<'a>],
    pub bytes: usize,
    pub tos: u8,
    pub ttl: u8,
    /// Not 0: several datagrams of this size, which go only to an inbox that wants them joined.
    pub segment_bytes: u16,
    /// Part of a send that has begun, which a stall no longer stops.
    pub is_under_way: bool,
    pub precedent: Option<Precedent>,
}

/// Why a datagram was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Declined {
    Stalled,
    QueueFull,
    /// For RDS, this means that nobody holds the port or that resources ran out.
    Fallback(Counter),
    Unrouted,
    /// Send the segments one by one.
    Joined,
}

impl From<Refusal> for Declined {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Stalled => Self::Stalled,
            Refusal::QueueFull => Self::QueueFull,
            Refusal::Kernel(reason) => Self::Fallback(reason),
        }
    }
}

impl Socket {
    #[inline(always)]
    pub(super) fn try_send(
        self: &Arc<Self>,
        target: &Target,
        datagram: &Datagram<'_>,
        now: Tick,
    ) -> Result<(), Declined> {
        rhythm::note_send();
        let mut sending = self.sending.lock();
        if let Some(route) = sending.routes.get(target).filter(|route| route.is_fresh(now))
            && let Path::Inbox { inbox, epoch } = &route.path
            && !route.used_kernel
        {
            let record = self.record(route, datagram);
            self.write_to(inbox, &record, datagram)?;
            let way = || Way::Inbox { record, inbox: Arc::clone(inbox), epoch: *epoch };
            sending.shortcut = datagram.precedent.map(|it| Shortcut::new(it, route, way()));
            return Ok(());
        }
        sending.shortcut = None;
        drop(sending);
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
        let result = match &route.path {
            Path::Kernel(reason) => Err(Declined::Fallback(*reason)),
            Path::Unrouted => Err(Declined::Unrouted),
            Path::Inbox { inbox, .. } => {
                let was_armed = inbox.bell().is_armed();
                let result = self.write_to(inbox, &record, datagram);
                if !was_armed && inbox.has_data() {
                    // Once a tick, this heals a wake-up that a holder took with it when it died.
                    inbox.ring();
                }
                result
            }
            _ if datagram.segment_bytes != 0 => Err(Declined::Joined),
            Path::Net => {
                self.serve_other_hosts();
                let envelope = self.envelope(&route, datagram);
                self.send_far(&envelope, datagram.parts).map_err(Declined::from).inspect(|()| {
                    let shortcut = |it| Shortcut::new(it, &route, Way::Net(envelope));
                    self.sending.lock().shortcut = datagram.precedent.map(shortcut);
                })
            }
            Path::Door(door) => {
                record.arrived_at = clock::wall_time();
                match door.send(self, &record, datagram) {
                    Outcome::Sent => {
                        self.count_sent(datagram.bytes);
                        Ok(())
                    }
                    Outcome::Granted => return self.send_by_any_path(target, datagram, now),
                    Outcome::Full { since } => self.refuse_or_drop(since, &record),
                    Outcome::Refused(reason) => Err(Declined::Fallback(reason)),
                }
            }
        };
        self.remember(&route, result, now);
        result
    }

    #[inline(never)]
    pub(super) fn send_far(
        self: &Arc<Self>,
        envelope: &Envelope,
        parts: &[IoSlice<'_>],
    ) -> Result<(), Refusal> {
        uncancellable(|| net::send(self, envelope, parts))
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
    pub(super) fn route(&self, target: &Target, now: Tick) -> Route {
        let old = self.sending.lock().routes.get(target).cloned();
        match old {
            Some(route) if route.is_fresh(now) => route,
            _ => {
                let route = Route::find(self.kind(), *target, old.as_ref(), now);
                if self.kind() == Kind::Rds && !matches!(route.path, Path::Net) {
                    self.note_local_connection(target.destination.ip());
                }
                self.sending.lock().routes.put(route).clone()
            }
        }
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

    #[inline(always)]
    fn write_to(
        &self,
        inbox: &Inbox,
        record: &Record,
        datagram: &Datagram<'_>,
    ) -> Result<(), Declined> {
        if datagram.segment_bytes != 0 && !inbox.has(Flag::Coalesce) {
            return Err(Declined::Joined);
        }
        if !datagram.is_under_way
            && inbox.stalled_since().is_some()
            && let Some(since) = inbox.confirm_stall()
        {
            return self.refuse_or_drop(since, record);
        }
        match inbox.push(record, datagram.parts, datagram.bytes) {
            Ok(()) => {
                self.count_sent(datagram.bytes);
                Ok(())
            }
            Err(rejected) => self.handle_rejection(inbox, rejected, record),
        }
    }

    #[cold]
    fn handle_rejection(
        &self,
        inbox: &Inbox,
        why: Rejected,
        record: &Record,
    ) -> Result<(), Declined> {
        static DAMAGE: Throttle = Throttle::new();
        if why == Rejected::Full && inbox.has_data() {
            let since = inbox.stalled_since();
            return since
                .map_or(Err(Declined::Stalled), |since| self.refuse_or_drop(since, record));
        }
        if why == Rejected::Corrupt {
            stats::add(Counter::RxErrors, 1);
            inbox.set(Flag::KernelOnly, true);
            inbox.unsettle_routes();
            if DAMAGE.allow() {
                tracing::warn!(
                    "the inbox of {} is damaged, and no longer used",
                    record.destination()
                );
            }
        }
        Err(Declined::Fallback(Counter::FallbackResources))
    }

    #[cold]
    fn refuse_or_drop(&self, stalled_since: Tick, record: &Record) -> Result<(), Declined> {
        static DROPS: Throttle = Throttle::new();
        if self.waits_for_stall(stalled_since) {
            return Err(Declined::Stalled);
        }
        stats::add(Counter::LostStallTimeout, 1);
        if DROPS.allow() {
            let destination = record.destination();
            tracing::warn!("{destination} is not reading; dropping datagrams to it until it does");
        }
        Ok(())
    }

    fn waits_for_stall(&self, since: Tick) -> bool {
        let timeout = settings::get().stall_timeout.filter(|_| self.kind() == Kind::Udp);
        timeout.is_none_or(|timeout| Tick::now().since(since) < timeout)
    }

    #[inline(always)]
    pub(super) fn count_sent(&self, bytes: usize) {
        stats::add_all([(Counter::TxShm, 1), (Counter::TxBytes, bytes as u64)]);
        if self.kind() == Kind::Rds {
            stats::add(Counter::RdsRecvQueued, 1);
        }
    }

    /// Whether a send to `target` would be declined for now.
    fn is_declining(&self, target: &Target) -> bool {
        let route = self.route(target, Tick::now());
        match &route.path {
            Path::Inbox { inbox, .. } => {
                inbox.confirm_stall().is_some_and(|it| self.waits_for_stall(it))
            }
            Path::Door(door) => door.full_since().is_some_and(|it| self.waits_for_stall(it)),
            Path::Net => {
                let (source, destination) = (route.source, target.destination);
                let envelope = Envelope { kind: self.kind(), source, destination, tos: 0, ttl: 0 };
                let refusal = uncancellable(|| net::refusal(self, &envelope));
                matches!(refusal, Some(Refusal::Stalled | Refusal::QueueFull))
            }
            Path::Kernel(_) | Path::Unrouted => false,
        }
    }

    /// Returns when it is worth trying again, or a signal has come.
    pub(super) fn await_room(&self, target: &Target, wait: &mut Wait) {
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
    }

    /// Notes a refusal that the program will wait out with `poll` or its like.
    pub(super) fn add_obstacle(&self, target: &Target) {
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
    pub(super) fn note_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
        self.inbox.ring();
    }

    /// Forgets the obstacles that have cleared, and passes each to `cleared`.
    pub(super) fn review_obstacles(&self, mut cleared: impl FnMut(&Target)) {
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
