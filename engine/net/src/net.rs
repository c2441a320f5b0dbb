//! One shard's driver, as the program's sockets and threads use it.

use std::cell::Cell;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use keelgram_ops::settings;
use keelgram_proto::{Envelope, Fallback, FlowAddrs, LinkKind, SendError};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::{self, Need};
use keelgram_sys::lock::Lock;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{fork_lock, reserve, slow, throttled};

use crate::coalescer::Company;
use crate::driver::{self, Driver};
use crate::link_set::allowed_links;
use crate::rows::Board;
use crate::shards::MAX_SHARDS;
use crate::shared_port::SharedPort;
use crate::turns::Turns;
use crate::{ArmedWait, ShardSet, Sockets, takeover};

/// The longest that `close`, or a send that may not fall back, waits for a session to open.
const RESOLUTION_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest that an exiting process waits for its peers to hear that their sessions are closed.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);
/// How soon an engine that could not start is tried again.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

thread_local! {
    static HOLDS_NEXT: Cell<bool> = const { Cell::new(false) };
    static HOLDING: Cell<ShardSet> = const { Cell::new(ShardSet::NONE) };
}

/// Its methods are no cancellation points, whatever they call.
pub struct Net<S: Sockets> {
    sockets: S,
    shard: usize,
    board: Arc<Board>,
    turns: Turns<S>,
    /// Held while the driver starts, which is slow.
    gate: Lock<Startup>,
    is_running: AtomicBool,
    /// Whether the verbs link has ever listened.
    has_verbs: AtomicBool,
    /// The tick before which a kernel datagram prompts no check of the discovery port.
    next_port_check: AtomicU64,
}

#[derive(Default)]
struct Startup {
    /// Open before the driver is, which the first query starts.
    standby: Option<SharedPort>,
    failed_at: Option<Instant>,
}

impl<S: Sockets> Net<S> {
    pub(crate) fn new(sockets: S, shard: usize, board: Arc<Board>) -> Self {
        Self {
            sockets,
            shard,
            board,
            turns: Turns::new(),
            gate: Lock::default(),
            is_running: AtomicBool::new(false),
            has_verbs: AtomicBool::new(false),
            next_port_check: AtomicU64::new(0),
        }
    }

    pub(crate) fn sockets(&self) -> &S {
        &self.sockets
    }

    pub(crate) fn shard(&self) -> usize {
        self.shard
    }

    pub(crate) fn board(&self) -> &Board {
        &self.board
    }

    pub(crate) fn turns(&self) -> &Turns<S> {
        &self.turns
    }

    /// See [`Turns::with_driver`].
    #[inline(always)]
    pub(crate) fn with_driver<R>(&self, work: impl FnOnce(&mut Driver<S>) -> R) -> Option<R> {
        self.turns.with_driver(work)
    }

    #[cold]
    pub(crate) fn start(&'static self) {
        let mut startup = self.gate.lock();
        if self.is_running() || startup.failed_at.is_some_and(|at| at.elapsed() < RESTART_PAUSE) {
            return;
        }
        let standby = startup.standby.take();
        let start =
            || reserve::set_aside().map_err(Into::into).and_then(|()| Driver::start(self, standby));
        match uncancellable(start) {
            Ok(driver) => {
                self.turns.install(driver);
                self.is_running.store(true, Relaxed);
            }
            Err(error) => {
                startup.failed_at = Some(Instant::now());
                throttled!(warn, "no sessions with other hosts: {error}");
            }
        }
    }

    /// For a task of the driver's, which may run before that is in place.
    pub(crate) fn await_start(&self) {
        if !self.is_running() {
            drop(self.gate.lock());
        }
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        self.is_running.load(Relaxed)
    }

    /// Lets other hosts find this process's sockets.
    pub fn serve(&'static self) {
        self.unless_running(|net| {
            if fd::can_spare(Need::IdleLinks) { net.start() } else { net.stand_by() }
        });
    }

    pub(crate) fn unless_running(&'static self, work: fn(&'static Self)) {
        if !self.is_running() && allowed_links().next().is_some() {
            fork_lock::when_free(move || work(self));
        }
    }

    /// Opens only the discovery port, for a program that has few descriptors.
    fn stand_by(&'static self) {
        let mut startup = self.gate.lock();
        if !self.is_running() && startup.standby.is_none() {
            startup.standby = driver::open_shared_port(self);
        }
    }

    /// This process serves an RDS socket, which other hosts can reach only through the discovery port.
    pub fn watch_discovery_port(&'static self) {
        self.unless_running(Self::start);
        fork_lock::when_free(move || {
            _ = self.with_driver(|driver| driver.takeover.check_regularly())
        });
    }

    /// A routed socket has read a datagram from the kernel, whose sender may have asked in vain.
    pub fn note_kernel_datagram(&'static self) {
        let now = Tick::now();
        if self.is_running() && self.next_port_check.load(Relaxed) <= now.0 {
            self.turns.run_if_free(Instant::now(), |driver| {
                self.next_port_check.store(now.after(takeover::INTERVAL).0, Relaxed);
                driver.takeover.check_now();
            });
        }
    }

    /// Queues a datagram and posts it. A UDP datagram that has waited out the stall timeout is dropped
    /// and counted. `None` if the socket has just gone to another shard.
    pub fn send(
        &'static self,
        origin: &S::Socket,
        envelope: &Envelope,
        payload: &[IoSlice<'_>],
    ) -> Option<Result<(), SendError>> {
        if !self.start_for_sending() {
            return Some(Err(SendError::Kernel(Fallback::NoLink)));
        }
        let is_in_batch = HOLDS_NEXT.take();
        if is_in_batch {
            HOLDING.set(HOLDING.get().with(ShardSet::of(self.shard)));
        }
        let sent = self.with_driver(|driver| {
            let company = match self.turns.has_queue() {
                _ if is_in_batch => Company::Batch,
                false => Company::None,
                true => Company::Threads,
            };
            self.sockets.serves(origin).then(|| driver.send(origin, envelope, payload, company))
        });
        sent.unwrap_or(Some(Err(SendError::Kernel(Fallback::Resources))))
    }

    /// This thread's next send, on any shard, is part of a batch and may wait for its end. If that
    /// never comes, because a signal handler has jumped away, it leaves as the end of a stream would.
    #[inline]
    pub fn hold_next_send() {
        HOLDS_NEXT.set(true);
    }

    /// Returns the shards that must [`Self::flush`].
    pub(crate) fn end_batch() -> ShardSet {
        HOLDS_NEXT.set(false);
        HOLDING.take()
    }

    pub(crate) fn flush(&self) {
        self.with_driver(Driver::flush);
    }

    /// False if no link between hosts is allowed.
    #[inline]
    pub fn start_for_sending(&'static self) -> bool {
        self.is_running()
            || allowed_links().next().map(|_| slow::when_allowed(|| self.start())).is_some()
    }

    /// Finds out whether a link can carry a flow, so that the send that none can carry is the one that
    /// fails. A caller that may not wait learns only of a refusal that comes at once.
    pub fn resolve(&'static self, origin: &S::Socket, envelope: &Envelope, may_wait: bool) {
        let is_resolved = |driver: &mut Driver<S>| {
            !driver.endpoint.sending().resolve(origin, FlowAddrs::of(envelope))
        };
        if self.start_for_sending() {
            let limit = if may_wait { RESOLUTION_TIMEOUT } else { Duration::ZERO };
            self.turns.wait_until(limit, |driver| {
                is_resolved(driver) || {
                    driver.read_private_port();
                    is_resolved(driver)
                }
            });
        }
    }

    /// What [`Self::send`] would refuse with now.
    pub fn refusal(&'static self, origin: &S::Socket, envelope: &Envelope) -> Option<SendError> {
        self.with_driver(|driver| {
            let ask = |driver: &mut Driver<S>| {
                driver.endpoint.sending().send_error(origin, FlowAddrs::of(envelope))
            };
            ask(driver)?;
            driver.poll_and_flush();
            ask(driver)
        })?
    }

    /// The payload bytes that this process has sent from a socket and that no peer has acknowledged. At
    /// `limit` the links are polled first.
    pub fn unacknowledged_bytes(&'static self, cookie: u64, limit: usize) -> usize {
        let bytes = self.with_driver(|driver| {
            if driver.endpoint.standing(cookie).unacknowledged_bytes() >= limit {
                driver.poll_and_flush();
            }
            driver.endpoint.standing(cookie).unacknowledged_bytes()
        });
        bytes.unwrap_or(0)
    }

    /// Whether the verbs link listens at this local address.
    pub fn has_verbs_at(&'static self, address: IpAddr) -> bool {
        self.with_driver(|driver| driver.listens_at(LinkKind::Verbs, address)) == Some(true)
    }

    pub(crate) fn has_verbs(&self) -> bool {
        self.has_verbs.load(Relaxed)
    }

    pub(crate) fn note_verbs(&self) {
        self.has_verbs.store(true, Relaxed);
    }

    /// Forgets the unacknowledged messages from a socket to `destination`.
    pub fn cancel(&'static self, cookie: u64, destination: SocketAddr) {
        self.with_driver(|driver| {
            driver.endpoint.sending().cancel(cookie, destination);
            driver.flush();
        });
    }

    /// Some process has handed `socket` what it says is a query from another engine.
    pub fn relayed(&'static self, socket: &S::Socket, query: &[u8]) {
        let (socket, query) = (socket.clone(), query.to_vec());
        fork_lock::when_free(move || {
            self.unless_running(Self::start);
            self.with_driver(|driver| driver.endpoint.handle_relayed(&socket, &query));
        });
    }

    /// The kernel socket is about to become unable to send. Waits, for a bounded time, until no queued
    /// datagram needs it to prove its source or to fall back.
    pub fn finish_discovery(&'static self, cookie: u64) {
        if self.with_driver(|driver| driver.endpoint.standing(cookie).is_resolving()) == Some(true)
        {
            let limit = (settings::get().discovery_timeout + RESOLUTION_TIMEOUT)
                .min(settings::get().linger);
            self.turns.wait_until(limit, |driver| !driver.endpoint.standing(cookie).is_resolving());
        }
    }

    /// This process is about to close its last descriptor for a socket.
    pub fn closing(&'static self, cookie: u64) {
        self.finish_discovery(cookie);
        self.with_driver(|driver| {
            driver.endpoint.handle_socket_closed(cookie);
            driver.flush();
        });
    }

    /// `None` unless [`Self::hand_over`] is likely to succeed, given `patience`. Otherwise the flows
    /// that the next shard must first be able to carry, since RDS has no other way to go.
    pub(crate) fn prepare_handover(
        &self,
        cookie: u64,
        patience: Duration,
    ) -> Option<Vec<FlowAddrs>> {
        self.with_driver(|Driver { endpoint, .. }| {
            // Every peer of the socket will want one more session.
            let is_roomy =
                endpoint.session_count() * 4 * MAX_SHARDS <= settings::get().max_sessions;
            let is_possible = is_roomy
                && (!patience.is_zero() || !endpoint.standing(cookie).has_queued())
                && endpoint.standing(cookie).could_hand_over();
            is_possible.then(|| endpoint.standing(cookie).rds_peers())
        })?
    }

    /// Says whether each of these RDS flows has a session, and sets about opening any that has not.
    pub(crate) fn reaches(&self, peers: &[FlowAddrs]) -> bool {
        let reach = |driver: &mut Driver<S>| {
            let reached =
                peers.iter().filter(|addrs| driver.endpoint.sending().reach(**addrs)).count();
            driver.flush();
            reached == peers.len()
        };
        peers.is_empty() || self.with_driver(reach) == Some(true)
    }

    pub(crate) fn await_acknowledgements(&'static self, cookie: u64, patience: Duration) {
        self.turns.wait_until(patience, |driver| !driver.endpoint.standing(cookie).has_queued());
    }

    /// Lets go of a socket that has nothing under way, after `reassign` has given it to another shard.
    pub(crate) fn hand_over(&self, socket: &S::Socket, reassign: impl FnOnce()) {
        self.with_driver(|driver| {
            let (endpoint, cookie) = (&mut driver.endpoint, S::cookie(socket));
            if self.sockets.serves(socket)
                && !endpoint.standing(cookie).has_queued()
                && endpoint.standing(cookie).could_hand_over()
            {
                reassign();
                endpoint.handle_socket_closed(cookie);
                // Whoever was polling for the socket will now do so elsewhere.
                driver.end_lease();
            }
        });
    }

    /// Whether it has any session, or any datagram that waits for one.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.turns.is_active()
    }

    /// Polls the links from one of the program's threads, unless another thread is at it.
    pub fn progress(&'static self) {
        self.turns.run_if_free(Instant::now(), Driver::poll_for_program);
    }

    /// The same for a thread that is spinning, and has just read the clock.
    pub fn spin(&'static self, now: Instant) {
        if !self.turns.has_queue() {
            self.turns.run_if_free(now, Driver::spin_for_program);
        }
    }

    /// A thread that has been polling the links has stopped.
    #[cold]
    pub fn end_polling(&'static self) {
        self.with_driver(Driver::end_lease);
    }

    /// A read has ended a socket's stall. Its senders are told before this returns.
    #[cold]
    pub fn announce_room(&'static self) {
        self.with_driver(Driver::poll_for_program);
    }

    /// Arms the links for a thread that is about to sleep. It may deliver datagrams.
    pub fn arm(&'static self) -> Option<ArmedWait<S>> {
        self.is_active().then(|| ArmedWait::begin(self))?
    }

    /// Waits for acknowledgements. A slow reader is waited for; the linger limits only the time without
    /// progress.
    pub(crate) fn linger(&'static self, started: Instant) {
        let linger = settings::get().linger;
        let Some(pending) = self.with_driver(|driver| driver.endpoint.flush_mark()) else { return };
        self.turns.wait_until(Duration::MAX, |driver| {
            let has_lingered = |since: Instant| since.elapsed() >= linger;
            driver.endpoint.is_drained()
                || has_lingered(started)
                    && driver.endpoint.last_progress(&pending).is_none_or(has_lingered)
        });
    }

    /// What is still unacknowledged is lost.
    pub(crate) fn close_sessions(&'static self) {
        self.with_driver(|driver| {
            driver.set_leaving(true);
            driver.endpoint.close_all();
        });
        self.turns.wait_until(CLOSE_TIMEOUT, |driver| driver.endpoint.is_closed());
        self.publish_rows();
    }

    /// Call once no thread will drive the engine again.
    pub fn end(&'static self) {
        self.turns.deactivate();
    }

    /// The process goes on after all.
    pub fn resume(&'static self) {
        self.with_driver(|driver| driver.set_leaving(false));
    }

    /// Brings up to date what other processes, and `RDS_INFO`, see of this engine.
    pub fn publish_rows(&'static self) {
        self.with_driver(Driver::publish_rows);
    }
}
