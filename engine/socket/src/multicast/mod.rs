//! Reliable multicast: runs the group protocol on this process's sockets.
//!
//! | Module | Job |
//! |---|---|
//! | `filter` | Encodes the socket filter that discards a routed sender's kernel copies. |
//! | `member` | Applies Linux's rules to one socket, and keeps its tokens. |
//! | `course` | Works out from where, and by which interface, Linux would send to a group. |
//! | `outlet` | A feed's members on this host, and whether the kernel must send it too. |
//! | `carrier` | The engine's own sockets. |
//! | `fabrics` | The RDMA groups that are joined. |
//! | `host` | Presents all of those to the protocol. |
//! | `engine` | The protocol and its host, under one lock. |
//! | `send` | One send to a group. |
//! | `backlog` | Sends that could not wait for a feed's pause to end. |

mod backlog;
mod carrier;
mod course;
mod engine;
mod fabrics;
mod filter;
mod host;
mod member;
mod outlet;
pub(crate) mod send;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use keelgram_net::ShardSet;
use keelgram_ops::settings;
use keelgram_proto::group::{Peer, Way};
use keelgram_proto::{Envelope, LinkKind};
use keelgram_shm::Flags;
use keelgram_sys::background::{self, Handle, Next, Task};
use keelgram_sys::section::uncancellable;
use keelgram_sys::{fork_lock, sleep, throttled};

use self::engine::Engine;
pub(crate) use self::member::Member;
use crate::runtime::order::{Rank, Ranked};
use crate::{Runtime, Socket};

/// How long a join waits for senders to announce themselves. It also outlasts the tick for which a
/// sender on this host trusts its count of sockets.
const JOIN_WAIT: Duration = Duration::from_millis(20);
const SOLICIT_AGAIN: Duration = Duration::from_millis(4);
const NAP: Duration = Duration::from_micros(500);
/// How soon an engine that could not start is tried again.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// What one process has of multicast. It opens nothing until a listed group is used.
pub(crate) struct MulticastState {
    /// Keeps messages in order on their way from the engine to the sessions.
    flushing: Ranked<Option<Instant>>,
    engine: Ranked<Option<Box<Engine>>>,
    is_running: AtomicBool,
}

impl MulticastState {
    pub fn new() -> Self {
        Self {
            flushing: Ranked::new(Rank::GroupOutput, None),
            engine: Ranked::new(Rank::Groups, None),
            is_running: AtomicBool::new(false),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Multicast {
    runtime: &'static Runtime,
    state: &'static MulticastState,
}

impl Multicast {
    pub(crate) fn new(runtime: &'static Runtime, state: &'static MulticastState) -> Self {
        Self { runtime, state }
    }

    fn is_running(self) -> bool {
        self.state.is_running.load(Relaxed)
    }

    /// Says whether the engine is running.
    fn start(self) -> bool {
        if self.is_running() {
            return true;
        }
        let mut failed_at = self.state.flushing.lock();
        if !self.is_running() && failed_at.is_none_or(|at| at.elapsed() >= RESTART_PAUSE) {
            let mut engine = self.state.engine.lock();
            match uncancellable(|| Engine::start(self)) {
                Ok(started) => *engine = Some(started),
                Err(error) => {
                    *failed_at = Some(Instant::now());
                    throttled!(warn, "multicast stays with the kernel: {error}");
                }
            }
            self.state.is_running.store(engine.is_some(), Relaxed);
            let carrier = engine.as_mut().map(|engine| engine.carrier());
            drop((engine, failed_at));
            carrier.inspect(|carrier| carrier.socket().service().serve());
        }
        self.is_running()
    }

    /// What `work` sends waits for the background thread, or for [`Self::flush`].
    fn with_engine<R>(self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let mut engine = self.is_running().then(|| self.state.engine.lock())?;
        let engine = engine.as_mut()?;
        Some(uncancellable(|| engine.run(work)))
    }

    /// Runs `work`, and then sends what follows from it.
    fn drive<R>(self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let (result, has_output) = self.with_engine(|it| (work(it), it.has_output()))?;
        if has_output {
            self.flush();
        }
        Some(result)
    }

    fn flush(self) {
        let _turn = self.state.flushing.lock();
        if let Some((carrier, output)) = self.with_engine(|it| (it.carrier(), it.take_output())) {
            uncancellable(|| output.iter().for_each(|(to, bytes)| carrier.send_routed(*to, bytes)));
        }
    }

    /// A session has brought a message for the carrier. Call under the driver's lock.
    pub(crate) fn deliver(self, envelope: &Envelope, link: LinkKind, bytes: &[u8]) {
        let from = Peer { local: envelope.destination.ip(), remote: envelope.source };
        self.with_engine(|engine| {
            engine.handle_message(from, Way::Session, Some(link), bytes);
            engine.hand_output_to_background();
        });
    }

    /// From now on the socket joins the feeds that it hears of.
    pub(crate) fn serve(self, socket: &Arc<Socket>) {
        if Member::new(socket).has_listed_port() {
            fork_lock::when_free(move || {
                self.start();
                self.with_engine(Engine::sweep_soon);
            });
        }
    }

    /// The socket has joined a group, or has been bound after that. Returns once the senders who
    /// answer promptly have taken it on.
    pub(crate) fn find_senders(self, socket: &Arc<Socket>) {
        let (member, cookie) = (Member::new(socket), socket.cookie());
        let Some(name) = socket.names().local.filter(|_| member.has_listed_port()) else { return };
        fork_lock::when_free(move || {
            let Some(carrier) = self.start().then(|| self.with_engine(Engine::carrier)).flatten()
            else {
                return;
            };
            uncancellable(|| {
                let began = Instant::now();
                for pause in [SOLICIT_AGAIN, JOIN_WAIT - SOLICIT_AGAIN] {
                    carrier.solicit(name.port());
                    sleep::briefly(pause);
                }
                while began.elapsed() < settings::get().discovery_timeout
                    && self.with_engine(|engine| engine.is_joining(cookie)) == Some(true)
                {
                    sleep::briefly(NAP);
                }
            });
        });
    }

    /// This process is about to close its last descriptor for the socket.
    pub(crate) fn closing(self, socket: &Arc<Socket>) {
        let inbox = socket.inbox();
        let is_shared = inbox.has(Flags::SHARED) || socket.handover().is_pending();
        if self.is_running() && is_shared && !inbox.has(Flags::READER_SEEN) {
            // The next holder may not have the library, and could then never remove the filter.
            Member::new(socket).unsubscribe_all();
        }
        let began = Instant::now();
        while self.drive(|engine| engine.release_backlogs_of(socket.cookie())) == Some(false)
            && began.elapsed() < settings::get().linger
        {
            sleep::briefly(NAP);
        }
        self.drive(|engine| engine.forget_socket(socket.cookie(), is_shared));
    }

    /// Ends this process's feeds once their members have what was sent.
    pub(crate) fn close_feeds(self) {
        self.drive(Engine::close_feeds);
    }

    /// Call before the process exits or executes another program. A slow member is waited for; the
    /// linger limits only the time without progress.
    pub(crate) fn finish(self) {
        if !self.is_running() {
            return;
        }
        self.runtime.registry().all().iter().for_each(|socket| self.closing(socket));
        let began = Instant::now();
        while self.drive(|engine| engine.is_draining(began)) == Some(true) {
            self.runtime.progress(ShardSet::of(0));
            sleep::briefly(NAP);
        }
        self.drive(Engine::abandon_feeds);
    }

    fn start_task(self, duty: Duty, fd: BorrowedFd<'_>) -> io::Result<Handle> {
        background::start(Arc::new(Assignment { multicast: self, duty }), Some(fd))
    }
}

/// What a background task waits on.
#[derive(Clone, Copy)]
enum Duty {
    /// The carrier's kernel socket, and all of the engine's timers.
    Carrier,
    GroupPort,
    Fabric(fabrics::Key),
}

struct Assignment {
    multicast: Multicast,
    duty: Duty,
}

impl Task for Assignment {
    fn run(&self, _: Instant) -> Next {
        let multicast = self.multicast;
        // `start` may still hold the lock.
        drop(multicast.state.engine.lock());
        let mut at = None;
        match self.duty {
            Duty::GroupPort => _ = multicast.drive(Engine::read_group_port),
            Duty::Fabric(key) => fabrics::serve(multicast, key),
            Duty::Carrier => {
                at = multicast.drive(Engine::run_in_background).flatten();
                fabrics::join_and_leave(multicast);
            }
        }
        Next { watch: true, at }
    }
}
