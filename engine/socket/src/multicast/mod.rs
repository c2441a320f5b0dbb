//! Reliable multicast: runs the group protocol on this process's sockets.
//!
//! | Module | Job |
//! |---|---|
//! | `filter` | Encodes the socket filter that discards a routed sender's kernel copies. |
//! | `member` | Applies Linux's rules to one socket, and keeps its tokens. |
//! | `course` | Works out from where, and by which interface, Linux would send to a group. |
//! | `census` | The sockets on this host that might hear a feed. |
//! | `joiner` | Gets the inbox of a member on this host. |
//! | `outlet` | A feed's members on this host, and whether the kernel must send it too. |
//! | `carrier` | The engine's own sockets. |
//! | `fabrics` | The RDMA groups that are joined. |
//! | `host` | Presents all of those to the protocol. |
//! | `engine` | The protocol and its host, for some of the groups. |
//! | `stripe` | One engine and its locks. |
//! | `input` | Hands each message to its engine. |
//! | `rows` | What `keelgram stat` shows. |
//! | `send` | One send to a group. |
//! | `backlog` | Sends that could not wait for a feed's pause to end. |

mod backlog;
mod carrier;
mod census;
mod course;
mod engine;
mod fabrics;
mod filter;
mod host;
mod input;
mod joiner;
mod member;
mod outlet;
mod rows;
pub(crate) mod send;
mod stripe;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_net::ShardSet;
use keelgram_ops::settings;
use keelgram_proto::{Envelope, LinkKind};
use keelgram_shm::Flags;
use keelgram_sys::background::{self, Handle, Next, Task};
use keelgram_sys::lock::Lock;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{fork_lock, sleep, throttled};
use once_cell::race::OnceBox;

use self::carrier::Carrier;
use self::engine::Engine;
pub(crate) use self::member::Member;
use self::rows::Board;
use self::stripe::{Stripe, StripeState};
use crate::runtime::order::{Rank, Ranked};
use crate::{Runtime, Socket};

/// How long a join waits for senders to announce themselves. It also outlasts the tick for which a
/// sender on this host trusts its count of sockets.
const JOIN_WAIT: Duration = Duration::from_millis(20);
const SOLICIT_AGAIN: Duration = Duration::from_millis(4);
/// How long a close waits for another thread to finish changing the socket's filter.
const LONGEST_SUBSCRIBE: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(500);
/// How soon an engine that could not start is tried again.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// What one process has of multicast. It opens nothing until a listed group is used.
pub(crate) struct MulticastState {
    running: OnceBox<Running>,
    /// Held while it starts, and has when that last failed.
    gate: Ranked<Option<Instant>>,
}

struct Running {
    timer_task: Handle,
    _port_task: Handle,
    carrier: Arc<Carrier>,
    stripes: Vec<StripeState>,
    board: Board,
    /// For reading the carrier.
    room: Lock<Vec<u8>>,
}

impl MulticastState {
    pub fn new() -> Self {
        Self { running: OnceBox::new(), gate: Ranked::new(Rank::GroupOutput, None) }
    }
}

impl Running {
    /// Its tasks wait for the gate that the caller holds until it is in place.
    fn start(multicast: Multicast) -> io::Result<Self> {
        let carrier = Arc::new(Carrier::open(multicast.runtime)?);
        let tasks = multicast.start_task(Duty::Carrier, carrier.kernel().as_fd()).and_then(|it| {
            Ok((it, multicast.start_task(Duty::GroupPort, carrier.group_port().as_fd())?))
        });
        let (timer_task, _port_task) =
            tasks.inspect_err(|_| carrier.socket().descriptors().abandon())?;
        let engines = Stripe::all(multicast).map(|it| Engine::new(it, Arc::clone(&carrier)));
        let (stripes, board, room) =
            (engines.map(StripeState::new).collect(), Board::default(), Lock::default());
        Ok(Self { timer_task, _port_task, carrier, stripes, board, room })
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

    fn running(self) -> Option<&'static Running> {
        self.state.running.get()
    }

    fn is_running(self) -> bool {
        self.running().is_some()
    }

    /// Says whether it is running.
    fn start(self) -> bool {
        if self.is_running() {
            return true;
        }
        let mut failed_at = self.state.gate.lock();
        if !self.is_running() && failed_at.is_none_or(|at| at.elapsed() >= RESTART_PAUSE) {
            let start = || uncancellable(|| Running::start(self)).map(Box::new);
            match self.state.running.get_or_try_init(start) {
                Ok(running) => {
                    drop(failed_at);
                    running.carrier.socket().service().serve();
                }
                Err(error) => {
                    *failed_at = Some(Instant::now());
                    throttled!(warn, "multicast stays with the kernel: {error}");
                }
            }
        }
        self.is_running()
    }

    /// Runs `work` on every engine, and says whether it was true of any.
    fn drive_all(self, work: impl Fn(&mut Engine) -> bool) -> bool {
        Stripe::all(self).fold(false, |any, stripe| any | (stripe.drive(&work) == Some(true)))
    }

    fn drive_each(self, work: impl Fn(&mut Engine)) {
        Stripe::all(self).for_each(|stripe| _ = stripe.drive(&work));
    }

    /// A session has brought a message for the carrier. Call under the shard's lock.
    pub(crate) fn deliver(self, envelope: &Envelope, link: LinkKind, bytes: &[u8]) {
        input::take_from_session(self, envelope, link, bytes);
    }

    /// From now on the socket joins the feeds that it hears of.
    pub(crate) fn serve(self, socket: &Arc<Socket>) {
        if Member::new(socket).has_listed_port() {
            fork_lock::when_free(move || {
                self.start();
                Stripe::for_receiving(self).with_engine(Engine::sweep_soon);
            });
        }
    }

    /// The socket has joined a group, or has been bound after that. Returns once the senders who
    /// answer promptly have taken it on.
    pub(crate) fn find_senders(self, socket: &Arc<Socket>) {
        let (member, cookie) = (Member::new(socket), socket.cookie());
        let Some(name) = socket.names().local.filter(|_| member.has_listed_port()) else { return };
        fork_lock::when_free(move || {
            let Some(Running { carrier, .. }) = self.start().then(|| self.running()).flatten()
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
                    && Stripe::for_receiving(self).with_engine(|engine| engine.is_joining(cookie))
                        == Some(true)
                {
                    sleep::briefly(NAP);
                }
            });
        });
    }

    /// This process is about to close its last descriptor for the socket.
    pub(crate) fn closing(self, socket: &Arc<Socket>) {
        if !self.is_running() {
            return;
        }
        let inbox = socket.inbox();
        let is_shared = inbox.has(Flags::SHARED) || socket.handover().is_pending();
        let cookie = socket.cookie();
        let wait_while = |is_busy: &dyn Fn(&mut Engine) -> bool, limit| {
            let began = Instant::now();
            while self.drive_all(is_busy) && began.elapsed() < limit {
                sleep::briefly(NAP);
            }
        };
        wait_while(&|engine| !engine.release_backlogs_of(cookie), settings::get().linger);
        self.drive_each(|engine| engine.forget_socket(cookie, is_shared));
        if is_shared && !inbox.has(Flags::READER_SEEN) {
            // The next holder may not have the library, and could then never remove the filter.
            wait_while(&|engine| engine.is_subscribing(cookie), LONGEST_SUBSCRIBE);
            Member::new(socket).unsubscribe_all();
        }
    }

    /// Ends this process's feeds once their members have what was sent.
    pub(crate) fn close_feeds(self) {
        self.drive_each(Engine::close_feeds);
    }

    /// Call before the process exits or executes another program. A slow member is waited for; the
    /// linger limits only the time without progress.
    pub(crate) fn finish(self) {
        if !self.is_running() {
            return;
        }
        self.runtime.registry().all().iter().for_each(|socket| self.closing(socket));
        let began = Instant::now();
        while self.drive_all(|engine| engine.is_draining(began)) {
            self.runtime.progress(ShardSet::of(0));
            sleep::briefly(NAP);
        }
        self.drive_each(Engine::abandon_feeds);
    }

    fn start_task(self, duty: Duty, fd: BorrowedFd<'_>) -> io::Result<Handle> {
        background::start(Arc::new(Assignment { multicast: self, duty }), Some(fd))
    }
}

/// What a background task waits on.
#[derive(Clone, Copy)]
enum Duty {
    /// The carrier's kernel socket, and all of the engines' timers.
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
        // `start` may still hold the gate.
        drop(multicast.state.gate.lock());
        let Some(Running { carrier, room, .. }) = multicast.running() else {
            return Next::default();
        };
        let mut at = None;
        match self.duty {
            Duty::GroupPort => input::read_group_port(multicast, carrier),
            Duty::Fabric(key) => fabrics::serve(multicast, key),
            Duty::Carrier => {
                input::read_carrier(multicast, carrier, &mut room.lock());
                at = Stripe::all(multicast)
                    .filter_map(|it| it.drive(Engine::run_in_background)?)
                    .min();
                fabrics::join_and_leave(multicast);
            }
        }
        Next { watch: true, at }
    }
}
