//! One send to a group. It reaches every member or, if it fails, none.

use std::io::IoSlice;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter, waits};
use keelgram_proto::{Kind, Loss, group};
use keelgram_shm::{Inbox, Record};
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::{self, Outgoing};
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, sleep};

use super::backlog::Backlog;
use super::census::Stamp;
use super::engine::Engine;
use super::stripe::Stripe;
use super::{NAP, member};
use crate::send::cache::{Cacheable, CachedPath, SendKey};
use crate::send::routes::{Path, Target};
use crate::udp::kernel::send_as;
use crate::udp::send::{Plan, Sent, joined};
use crate::wait::{Wait, pattern};
use crate::{RESTART, Socket, capture};

/// Datagrams of a backlog that leave before other work gets a turn.
const BATCH: usize = 256;

/// What a send is waiting for.
enum Obstacle {
    /// The feed pauses for a member, or has yet to catch up after that.
    Handshake,
    /// The inbox is there for a member on this host.
    SlowMember(Option<Arc<Inbox>>),
    KernelBuffer,
    /// The kernel must be asked something, and has been by the time that the engine is let go.
    Unknown,
}

/// Whether a send to `target` may be one to a listed group.
#[inline]
pub(crate) fn is_for_group(socket: &Arc<Socket>, target: &Target) -> bool {
    let (settings, group) = (settings::get(), target.destination);
    let is_broadcast = || matches!(socket.sender().route(target, Tick::now()).path, Path::Unrouted);
    settings.groups.contains(group.ip())
        && settings.udp_ports.contains(group.port())
        && (group.ip().is_multicast() || group.is_ipv4() && is_broadcast())
}

/// Whether a send to `target` would have to wait for a member.
pub(crate) fn would_refuse(socket: &Arc<Socket>, target: &Target) -> bool {
    if !settings::get().groups.contains(target.destination.ip()) {
        return false;
    }
    let plan = Plan::plain(*target, 0, 0);
    let Some(fd) = socket.descriptors().with_any(|fd| fd) else { return false };
    let sender = GroupSender::new(socket, Some(fd), &plan);
    socket.runtime().progress(socket.shard());
    let outcome = sender.attempt(|engine, moment| {
        let feed = sender.feed(engine)?;
        feed.and_then(|it| sender.obstacle_behind_backlog(engine, it, moment)).map_or(Ok(()), Err)
    });
    matches!(outcome, Some(Err(_)))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    WhenDue,
    /// The feed is about to close, so nothing may wait.
    LastChance,
}

/// Sends from a feed's backlog, and says whether none is left.
pub(super) fn release(engine: &mut Engine, feed: u64, urgency: Urgency) -> bool {
    let Some(mut backlog) = engine.backlogs().remove(&feed) else { return true };
    let Some(outlet) = engine.outlet(feed) else { return true };
    let (Some(socket), target, ttl) = (outlet.socket(), outlet.target(), outlet.course().ttl)
    else {
        return true;
    };
    let (now, may_wait) = (Instant::now(), urgency == Urgency::WhenDue);
    for _ in 0..if may_wait { BATCH } else { usize::MAX } {
        let Some(held) = backlog.front().filter(|_| !may_wait || backlog.is_due(now)) else {
            break;
        };
        let plan = Plan::plain(target, held.tos, ttl).deferred();
        let sender = GroupSender::new(&socket, None, &plan);
        let message = Outgoing { parts: &[IoSlice::new(&held.payload)], ..Outgoing::default() };
        let outcome = match sender.obstacle(engine, feed, held.moment).filter(|_| may_wait) {
            Some(obstacle) => Err(obstacle),
            None => sender.deliver(engine, feed, &message, held.moment, None),
        };
        match outcome {
            Ok(Ok(_)) => {}
            Err(Obstacle::Unknown) if may_wait => break,
            Err(_) if may_wait => {
                backlog.postpone(now);
                break;
            }
            _ => member::report_loss(Loss::NoLink, target.destination),
        }
        backlog.pop(now);
    }
    let is_empty = backlog.is_empty();
    engine.backlogs().extend((!is_empty).then_some((feed, backlog)));
    is_empty
}

/// The fast path. Returns `None`, with nothing sent, unless every member has room.
#[inline(never)]
pub(crate) fn to_cached(
    record: &Record,
    inboxes: &[(Arc<Inbox>, u32)],
    parts: &[IoSlice<'_>],
    bytes: usize,
) -> Option<usize> {
    if !inboxes.iter().all(|(it, epoch)| it.epoch() == *epoch && it.stalled_since().is_none()) {
        return None;
    }
    let (pattern, mut sent) = (pattern::note_local_send(), 0);
    for (inbox, _) in inboxes {
        if inbox.push(record, parts, bytes).is_ok() {
            inbox.expect_more(pattern, bytes);
            sent += 1;
        } else {
            inbox.note_drops(1);
            member::report_loss(Loss::NoRoom, record.destination());
        }
    }
    stats::add_all([(Counter::TxShm, sent), (Counter::TxBytes, sent * bytes as u64)]);
    Some(bytes)
}

pub(crate) struct GroupSender<'a> {
    socket: &'a Arc<Socket>,
    stripe: Stripe,
    /// `None` outside any call of the program's.
    fd: Option<RawFd>,
    plan: &'a Plan,
}

impl<'a> GroupSender<'a> {
    pub(crate) fn new(socket: &'a Arc<Socket>, fd: Option<RawFd>, plan: &'a Plan) -> Self {
        let stripe = Stripe::for_group(socket.runtime().multicast(), plan.target.destination.ip());
        Self { socket, stripe, fd, plan }
    }

    /// Runs `work` for this moment, and again until the engine knows all that it needs to.
    fn attempt<R>(
        &self,
        work: impl Fn(&mut Engine, Stamp) -> Result<R, Obstacle>,
    ) -> Option<Result<R, Obstacle>> {
        let moment = Stamp::now(self.socket.runtime());
        loop {
            match self.stripe.drive(|engine| work(engine, moment)) {
                Some(Err(Obstacle::Unknown)) => {}
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn send(&self, message: &Outgoing<'_>, key: Option<SendKey>) -> Result<Sent> {
        if !self.stripe.multicast.start() {
            stats::add(Counter::FallbackResources, 1);
            return Ok(self.socket.kernel().leave_send());
        }
        let target = &self.plan.target;
        let timeout = self.socket.inbox().state().send_timeout();
        let may_sleep = message.flags & libc::MSG_DONTWAIT == 0 && !self.socket.is_nonblocking();
        let mut waiting = None;
        loop {
            let attempt = self
                .attempt(|engine, moment| self.try_send(engine, message, key, moment, may_sleep));
            let obstacle = match attempt.unwrap_or(Ok(Ok(Sent::LeftToKernel))) {
                Ok(outcome) => return outcome,
                // This is brief, and neither a signal nor a timeout ends it.
                Err(Obstacle::Handshake) if may_sleep => {
                    sleep::briefly(NAP);
                    continue;
                }
                Err(obstacle) => obstacle,
            };
            let wait = waiting.get_or_insert_with(|| Wait::on(self.socket, timeout));
            if !may_sleep || wait.is_over() {
                if !matches!(obstacle, Obstacle::KernelBuffer) {
                    self.socket.blocked().add(target);
                    stats::add(Counter::Ewouldblocks, 1);
                }
                return Err(Errno::AGAIN);
            }
            match interruption() {
                Some(Interruption::Restart) if timeout.is_none() => return Err(RESTART),
                Some(_) => return Err(Errno::INTR),
                None => {}
            }
            let began = Instant::now();
            match obstacle {
                Obstacle::SlowMember(Some(inbox)) => self.socket.gate().await_inbox(&inbox, wait),
                _ => wait.nap(),
            }
            waits::add_wait(Kind::Udp, target.destination, began.elapsed());
        }
    }

    /// `None` if the send is to be left to the kernel.
    fn feed(&self, engine: &mut Engine) -> Result<Option<u64>, Obstacle> {
        let Some(fd) = self.fd else { return Ok(None) };
        let course = engine.course(self.socket, fd, (&self.plan.target, self.plan.own_ttl));
        Ok(course.ok_or(Obstacle::Unknown)?.and_then(|it| engine.feed_for(self.socket, it)))
    }

    fn obstacle(&self, engine: &mut Engine, feed: u64, moment: Stamp) -> Option<Obstacle> {
        match engine.groups().obstacle(feed) {
            Some(group::Wait::Handshake) => return Some(Obstacle::Handshake),
            Some(group::Wait::SlowMember) => return Some(Obstacle::SlowMember(None)),
            None => {}
        }
        let outlet = engine.outlet(feed)?;
        if !outlet.review(moment) {
            return Some(Obstacle::Unknown);
        }
        outlet.slow_member(self.socket, &self.plan.target).map(|it| Obstacle::SlowMember(Some(it)))
    }

    fn obstacle_behind_backlog(
        &self,
        engine: &mut Engine,
        feed: u64,
        moment: Stamp,
    ) -> Option<Obstacle> {
        match release(engine, feed, Urgency::WhenDue) {
            true => self.obstacle(engine, feed, moment),
            false => self.obstacle(engine, feed, moment).or(Some(Obstacle::Handshake)),
        }
    }

    fn try_send(
        &self,
        engine: &mut Engine,
        message: &Outgoing<'_>,
        key: Option<SendKey>,
        moment: Stamp,
        may_sleep: bool,
    ) -> Result<Result<Sent>, Obstacle> {
        let Some(feed) = self.feed(engine)? else {
            return Ok(Ok(self.socket.kernel().leave_send()));
        };
        match self.obstacle_behind_backlog(engine, feed, moment) {
            None => self.deliver(engine, feed, message, moment, key),
            // Only the kernel can say whether it takes an unusual one.
            Some(Obstacle::Handshake) if !may_sleep && !self.plan.is_unusual() => {
                self.hold(engine, feed, message, moment).map(Ok)
            }
            Some(obstacle) => Err(obstacle),
        }
    }

    fn hold(
        &self,
        engine: &mut Engine,
        feed: u64,
        message: &Outgoing<'_>,
        moment: Stamp,
    ) -> Result<Sent, Obstacle> {
        let now = Instant::now();
        let backlog = engine.backlogs().entry(feed).or_insert_with(|| Backlog::new(now));
        if backlog.is_full() {
            return Err(Obstacle::Handshake);
        }
        backlog.push(self.plan.tos, joined(message.parts), moment, now);
        // The next send must not overtake it by the cache.
        self.socket.sender().expire_routes(self.plan.target.destination);
        Ok(Sent::Routed(message.bytes()))
    }

    fn deliver(
        &self,
        engine: &mut Engine,
        feed: u64,
        message: &Outgoing<'_>,
        moment: Stamp,
        key: Option<SendKey>,
    ) -> Result<Result<Sent>, Obstacle> {
        let (plan, bytes) = (self.plan, message.bytes());
        let groups = engine.groups();
        let has_subscribers = groups.has_subscribers(feed);
        let Some(outlet) = groups.host().outlets.get(&feed) else {
            return Ok(Ok(Sent::LeftToKernel));
        };
        let (course, record) = (*outlet.course(), outlet.record(plan.tos));
        if plan.is_unusual() || outlet.needs_kernel(has_subscribers, moment) {
            match self.send_kernel_copy(message) {
                Ok(()) => stats::add(Counter::GroupKernelCopies, 1),
                Err(Errno::AGAIN) => return Err(Obstacle::KernelBuffer),
                // The way out has failed, and the sessions may have another.
                Err(Errno::NETUNREACH | Errno::NETDOWN | Errno::NODEV) if has_subscribers => {}
                Err(error) => return Ok(Err(error)),
            }
        } else if let Some(key) = key.filter(|_| !has_subscribers) {
            let way = CachedPath::Members { record, inboxes: outlet.inboxes() };
            let cacheable = Cacheable { key, max_bytes: plan.max_bytes() };
            self.socket.repeater().cache(cacheable, way, (moment.tick, moment.bindings));
        }
        let mut send = |parts: &[IoSlice<'_>]| {
            groups.send(feed, [plan.tos, course.ttl], parts);
            if let Some(outlet) = groups.host().outlets.get_mut(&feed) {
                outlet.write(self.socket, &plan.target, plan.tos, parts);
            }
        };
        match usize::from(plan.segment_bytes) {
            size if size == 0 || bytes <= size => send(message.parts),
            size => joined(message.parts).chunks(size).for_each(|it| send(&[IoSlice::new(it)])),
        }
        if let Some(time) = capture::time() {
            let envelope = member::envelope(&course.channel, plan.tos, course.ttl);
            capture::sent(envelope, message.parts, plan.segment_bytes, time);
        }
        Ok(Ok(Sent::Routed(bytes)))
    }

    /// The program's own call, so that plain members see nothing changed and errors are Linux's.
    fn send_kernel_copy(&self, message: &Outgoing<'_>) -> Result<()> {
        if self.socket.kernel().hears_errors() && !self.socket.inbox().state().may_have_error() {
            self.socket.kernel().leave_send();
        }
        let Some(fd) = self.fd.filter(|_| !self.plan.is_deferred) else {
            let mut plan =
                Plan::plain(self.plan.target, self.plan.tos, self.plan.own_ttl.unwrap_or(0));
            plan.target.source = plan.target.source.filter(|own| !own.is_multicast());
            let sent = self.socket.kernel().with_fd(|fd| send_as(fd, &plan, message.parts));
            return sent.unwrap_or(Err(Errno::BADF));
        };
        let flags = message.flags | libc::MSG_DONTWAIT;
        raw::send(fd, &Outgoing { flags, ..*message }).map(drop)
    }
}
