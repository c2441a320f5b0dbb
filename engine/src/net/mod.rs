//! Datagrams between hosts: runs the protocol of [`crate::session`] on real links and sockets.
//!
//! The calling thread posts and polls. The background thread does the rest, and takes over the
//! polling when no thread of the program has done it lately.

mod coalescing;
mod discovery_socket;
mod driver;
mod host;
mod rows;
mod shared_port;
mod takeover;
mod tasks;
mod watch;

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use self::driver::Driver;
use self::shared_port::SharedPort;
use crate::envelope::Envelope;
use crate::log::Throttle;
use crate::socket::Socket;
use crate::sys::clock::Tick;
use crate::sys::fd::{self, Need};
use crate::sys::lock::Lock;
use crate::sys::process::{self, PerProcess};
use crate::sys::{fork_lock, reserve, sleep};
use crate::{background, settings};
use keelgram_proto::Fallback;
use keelgram_proto::FlowAddrs;
pub use keelgram_proto::SendError;

/// The longest that `close`, or a send that may not fall back, waits for a session to open.
const RESOLUTION_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest that an exiting process waits for its peers to hear that their sessions are closed.
const PARTING_TIMEOUT: Duration = Duration::from_millis(100);
/// How soon an engine that could not start is tried again.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Net {
    state: Lock<State>,
    /// Threads that wait for the lock, which one that spins would take again before they woke.
    queued: AtomicU32,
    is_running: AtomicBool,
    is_active: AtomicBool,
    /// The tick before which a kernel datagram prompts no check of the discovery port.
    next_port_check: AtomicU64,
}

#[derive(Default)]
struct State {
    driver: Option<Box<Driver>>,
    /// Open before the driver is, which the first query starts.
    standby: Option<SharedPort>,
    failed_at: Option<Instant>,
}

static NET: PerProcess<Net> = PerProcess::new();

impl Net {
    #[inline(always)]
    fn lock(&self) -> Option<MutexGuard<'_, State>> {
        self.state.try_lock().or_else(|| self.queue_for_lock())
    }

    /// The holder may be in foreign code, so a thread that a fork could be waiting for gives up.
    #[cold]
    fn queue_for_lock(&self) -> Option<MutexGuard<'_, State>> {
        self.queued.fetch_add(1, Relaxed);
        let state = match fork_lock::is_held() {
            true => fork_lock::lock_unless_forking(&self.state),
            false => Some(self.state.lock()),
        };
        self.queued.fetch_sub(1, Relaxed);
        state
    }

    fn run_if_free(&self, now: Instant, work: fn(&mut Driver)) {
        if let Some(mut state) = self.state.try_lock() {
            self.run(&mut state, now, work);
        }
    }

    fn run<R>(
        &self,
        state: &mut State,
        now: Instant,
        work: impl FnOnce(&mut Driver) -> R,
    ) -> Option<R> {
        let driver = state.driver.as_mut()?;
        driver.set_time(now);
        let result = work(driver);
        self.is_active
            .store(driver.endpoint.has_sessions() || !driver.endpoint.is_drained(), Relaxed);
        Some(result)
    }
}

/// `None` if this process has no engine, or if waiting for it could deadlock a fork.
fn with_driver<R>(work: impl FnOnce(&mut Driver) -> R) -> Option<R> {
    let net = NET.get()?;
    net.run(&mut *net.lock()?, Instant::now(), work)
}

#[cold]
fn start() {
    let net = NET.get_or_init(Net::default);
    let mut state = net.state.lock();
    if state.driver.is_some() || state.failed_at.is_some_and(|at| at.elapsed() < RESTART_PAUSE) {
        return;
    }
    let standby = state.standby.take();
    match reserve::set_aside().map_err(Into::into).and_then(|()| Driver::start(standby)) {
        Ok(driver) => {
            state.driver = Some(driver);
            net.is_running.store(true, Relaxed);
        }
        Err(error) => {
            static THROTTLE: Throttle = Throttle::new();
            state.failed_at = Some(Instant::now());
            if THROTTLE.allow() {
                tracing::warn!("no sessions with other hosts: {error}");
            }
        }
    }
}

pub fn is_running() -> bool {
    NET.get().is_some_and(|net| net.is_running.load(Relaxed))
}

/// Whether another thread has the engine just now.
fn is_busy() -> bool {
    NET.get().is_some_and(|net| net.state.try_lock().is_none())
}

/// Lets other hosts find this process's sockets.
pub fn serve() {
    unless_running(|| if fd::can_spare(Need::IdleLinks) { start() } else { stand_by() });
}

fn unless_running(work: fn()) {
    if !is_running() && driver::allowed_links().next().is_some() {
        fork_lock::when_free(work);
    }
}

/// Opens only the discovery port, for a program that has few descriptors.
fn stand_by() {
    let mut state = NET.get_or_init(Net::default).state.lock();
    if state.driver.is_none() && state.standby.is_none() {
        state.standby = driver::open_shared_port();
    }
}

/// This process serves an RDS socket, which other hosts can reach only through the discovery port.
pub fn watch_discovery_port() {
    unless_running(start);
    fork_lock::when_free(|| _ = with_driver(|driver| driver.takeover.check_regularly()));
}

/// A routed socket has read a datagram from the kernel, whose sender may have asked in vain.
pub fn note_kernel_datagram() {
    let now = Tick::now();
    if let Some(net) = NET.get().filter(|net| net.next_port_check.load(Relaxed) <= now.0)
        && let Some(state) = net.state.try_lock()
    {
        net.next_port_check.store(now.after(takeover::INTERVAL).0, Relaxed);
        state.driver.iter().for_each(|driver| driver.takeover.check_now());
    }
}

/// Queues a datagram and posts it. A UDP datagram that has waited out the stall timeout is dropped
/// and counted.
pub fn send(
    origin: &Arc<Socket>,
    envelope: &Envelope,
    payload: &[IoSlice<'_>],
) -> Result<(), SendError> {
    if !start_for_sending() {
        return Err(SendError::Kernel(Fallback::NoLink));
    }
    let sent = with_driver(|driver| driver.send(origin, envelope, payload));
    sent.unwrap_or(Err(SendError::Kernel(Fallback::Resources)))
}

/// False if no link between hosts is allowed.
#[inline]
fn start_for_sending() -> bool {
    is_running() || driver::allowed_links().next().map(|_| start()).is_some()
}

/// Finds out whether a link can carry a flow, so that the send that none can carry is the one that
/// fails. A caller that may not wait learns only of a refusal that comes at once.
pub fn resolve(origin: &Arc<Socket>, envelope: &Envelope, may_wait: bool) {
    let is_resolved =
        |driver: &mut Driver| !driver.endpoint.resolve(origin, FlowAddrs::of(envelope));
    if start_for_sending() {
        let limit = if may_wait { RESOLUTION_TIMEOUT } else { Duration::ZERO };
        wait_until(limit, |driver| {
            is_resolved(driver) || {
                driver.read_private_port();
                is_resolved(driver)
            }
        });
    }
}

/// What [`send`] would refuse with now.
pub fn refusal(origin: &Arc<Socket>, envelope: &Envelope) -> Option<SendError> {
    with_driver(|driver| {
        let ask = |driver: &Driver| driver.endpoint.send_error(origin, FlowAddrs::of(envelope));
        ask(driver)?;
        driver.pump();
        ask(driver)
    })?
}

/// The payload bytes that this process has sent from `origin` and that no peer has acknowledged.
pub fn unacknowledged_bytes(origin: &Socket) -> usize {
    let bytes = with_driver(|driver| {
        if driver.endpoint.unacknowledged_bytes(origin.cookie()) >= origin.send_limit() {
            driver.pump();
        }
        driver.endpoint.unacknowledged_bytes(origin.cookie())
    });
    bytes.unwrap_or(0)
}

/// Forgets the unacknowledged messages from `origin` to `destination`.
pub fn cancel(origin: &Socket, destination: SocketAddr) {
    with_driver(|driver| {
        driver.endpoint.cancel(origin.cookie(), destination);
        driver.settle();
    });
}

/// Some process has handed `socket` what it says is a query from another engine.
pub fn relayed(socket: &Arc<Socket>, query: &[u8]) {
    let (socket, query) = (Arc::clone(socket), query.to_vec());
    fork_lock::when_free(move || {
        unless_running(start);
        with_driver(|driver| driver.endpoint.handle_relayed(&socket, &query));
    });
}

/// The kernel socket is about to become unable to send. Waits, for a bounded time, until no queued
/// datagram needs it to prove its source or to fall back.
pub fn finish_discovery(socket: &Socket) {
    let cookie = socket.cookie();
    if with_driver(|driver| driver.endpoint.is_resolving(cookie)) == Some(true) {
        let limit =
            (settings::get().discovery_timeout + RESOLUTION_TIMEOUT).min(settings::get().linger);
        wait_until(limit, |driver| !driver.endpoint.is_resolving(cookie));
    }
}

/// This process is about to close its last descriptor for `socket`.
pub fn closing(socket: &Socket) {
    finish_discovery(socket);
    with_driver(|driver| {
        driver.endpoint.handle_socket_closed(socket.cookie());
        driver.settle();
    });
}

/// Whether this process has any session, or any datagram that waits for one.
#[inline]
pub fn is_active() -> bool {
    NET.get().is_some_and(|net| net.is_active.load(Relaxed))
}

/// Polls the links from one of the program's threads, unless another thread is at it.
pub fn progress() {
    NET.get().inspect(|net| net.run_if_free(Instant::now(), Driver::poll_for_program));
}

/// The same for a thread that is spinning, and has just read the clock.
pub fn spin(now: Instant) {
    let net = NET.get().filter(|net| net.queued.load(Relaxed) == 0);
    net.inspect(|net| net.run_if_free(now, Driver::spin_for_program));
}

/// A read has ended a socket's stall. Its senders are told before this returns.
#[cold]
pub fn announce_room() {
    with_driver(Driver::poll_for_program);
}

/// A thread's promise to call [`Attendance::take_packets`] when [`Attendance::fd`] turns readable.
pub struct Attendance {
    fd: RawFd,
    generation: u32,
    link_events: u64,
}

/// Arms the links for a thread that is about to sleep. It may deliver datagrams.
pub fn attend() -> Option<Attendance> {
    let attend = |driver: &mut Driver| (driver.attend(), driver.endpoint.link_events());
    let (fd, link_events) = is_active().then(|| with_driver(attend))??;
    Some(Attendance { fd, generation: process::generation(), link_events })
}

impl Attendance {
    pub fn fd(&self) -> RawFd {
        self.fd
    }

    /// Says whether anything but heartbeats has come since the attendance began.
    pub fn take_packets(&self) -> bool {
        let link_events = with_driver(|driver| {
            driver.pump();
            driver.endpoint.link_events()
        });
        link_events != Some(self.link_events)
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        // A signal handler may have forked meanwhile.
        if self.generation == process::generation() {
            with_driver(Driver::leave);
        }
    }
}

/// Waits for acknowledgements, counts what is lost, and closes every session. A slow reader is waited
/// for; the linger limits only the time without progress. Until [`resume`], nothing more is received.
pub fn drain() {
    let (linger, started) = (settings::get().linger, Instant::now());
    let Some(pending) = with_driver(|driver| driver.endpoint.flush_mark()) else { return };
    wait_until(Duration::MAX, |driver| {
        let has_lingered = |since: Instant| since.elapsed() >= linger;
        driver.endpoint.is_drained()
            || has_lingered(started)
                && driver.endpoint.last_progress(&pending).is_none_or(has_lingered)
    });
    with_driver(|driver| {
        driver.endpoint.host_mut().is_leaving = true;
        driver.endpoint.close_all();
    });
    wait_until(PARTING_TIMEOUT, |driver| driver.endpoint.is_closed());
    publish_rows();
}

/// Call once no thread will drive the engine again.
pub fn end() {
    NET.get().inspect(|net| net.is_active.store(false, Relaxed));
}

/// The process goes on after all.
pub fn resume() {
    with_driver(|driver| driver.endpoint.host_mut().is_leaving = false);
}

/// Brings up to date what other processes, and `RDS_INFO`, see of this engine.
pub fn publish_rows() {
    with_driver(Driver::publish_rows);
}

/// Drives the engine from this thread until `is_done` or for `limit`.
fn wait_until(limit: Duration, is_done: impl Fn(&mut Driver) -> bool) {
    const SHORTEST_NAP: Duration = Duration::from_micros(50);
    // Hundreds of processes may be waiting for one busy peer, and must leave it the processors.
    let longest_nap = Duration::from_millis(if background::is_running() { 50 } else { 2 });
    let started = Instant::now();
    let step = |driver: &mut Driver| {
        is_done(driver) || {
            driver.pump();
            is_done(driver)
        }
    };
    while with_driver(step) == Some(false) && started.elapsed() < limit {
        sleep::briefly((started.elapsed() / 8).clamp(SHORTEST_NAP, longest_nap));
    }
}
