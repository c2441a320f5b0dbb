//! What the background thread does for a socket while the program is busy elsewhere.

use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use keelgram_ops::settings::{self, LinkChoice};
use keelgram_proto::Kind;
use keelgram_sys::background::{self, Next, Task};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::lock::Lock;
use keelgram_sys::process::PerProcess;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{fork_lock, process, raw};

use crate::runtime::net;
use crate::udp::absorber::Absorber;
use crate::udp::unseen::{FIRST_LOOK, Lookout};
use crate::{Opt, Socket};

/// The program's own threads get this long to answer the door, which spares a hand-off.
const HEAD_START: Duration = Duration::from_millis(1);
const SIGNAL_CHECK: Duration = Duration::from_millis(1);
const ROOM_CHECK: Duration = Duration::from_millis(2);
/// A reader may silence the bell before the waiter for room has heard it.
const ROOM_REMINDER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Duties {
    /// One more than the process generation in which the tasks were last started.
    started_in: AtomicU32,
    /// New holders that may yet come to claim the inbox, and the tick at which to stop waiting.
    loans: AtomicU32,
    lent_until: AtomicU64,
    verified_at: AtomicU64,
}

impl Duties {
    pub fn review(&self) {
        self.started_in.store(0, Relaxed);
    }

    pub fn is_lent(&self) -> bool {
        self.loans.load(Relaxed) != 0 && Tick::now().0 < self.lent_until.load(Relaxed)
    }

    pub fn lend(&self) {
        if !self.is_lent() {
            self.forget_loans();
        }
        self.loans.fetch_add(1, Relaxed);
        self.lent_until.store(Tick::now().after(settings::get().linger).0, Relaxed);
    }

    pub fn repay(&self) {
        let _ = self.loans.fetch_update(Relaxed, Relaxed, |loans| loans.checked_sub(1));
    }

    pub fn forget_loans(&self) {
        self.loans.store(0, Relaxed);
    }
}

impl Socket {
    #[inline(always)]
    pub fn was_verified_at(&self, now: Tick) -> bool {
        self.duties.verified_at.load(Relaxed) == now.0
    }

    /// Whether `fd` still names this socket. Call once a tick while it is in use.
    pub fn verify(self: &Arc<Self>, fd: RawFd, now: Tick) -> bool {
        let is_ours = raw::cookie(fd) == Ok(self.cookie);
        if is_ours {
            self.duties.verified_at.store(now.0, Relaxed);
            self.take_up_duties();
        }
        is_ours
    }

    pub(crate) fn begin_in_child(&self) {
        self.duties.verified_at.store(0, Relaxed);
        self.duties.forget_loans();
    }

    /// From now on every holder answers the door, and other hosts, without waiting for the program.
    pub fn serve(self: &Arc<Self>) {
        self.inbox.set_option(Opt::Served, true);
        self.duties.review();
        self.take_up_duties();
    }

    /// Replies from another host find the socket through its door.
    #[inline]
    pub(crate) fn serve_other_hosts(self: &Arc<Self>) {
        if !self.inbox.is(Opt::Served) {
            self.serve();
        }
    }

    /// `O_ASYNC` was set or cleared.
    pub fn set_async(self: &Arc<Self>, on: bool) {
        if on && self.kind() == Kind::Udp {
            self.inbox.set_option(Opt::Async, true);
            self.serve();
        } else if self.inbox.is(Opt::Async) {
            self.inbox.set_option(Opt::Async, false);
            self.holding.lock().signaller = None;
        }
    }

    /// Starts whatever tasks this process lacks. A forked child gets here at its first routed call.
    pub fn take_up_duties(self: &Arc<Self>) {
        let generation = process::generation() + 1;
        if !self.inbox.is(Opt::Served)
            || !self.is_open()
            || self.duties.started_in.swap(generation, Relaxed) == generation
        {
            return;
        }
        uncancellable(|| {
            if let Err(error) = self.start_tasks() {
                fork_lock::when_free(move || background::warn_of_absence(&error));
            }
            let settings = settings::get();
            let is_private = self.names().local.is_some_and(|name| name.ip().is_loopback());
            let has_far_link =
                settings.allows(LinkChoice::Verbs) || settings.allows(LinkChoice::Tcp);
            if has_far_link && !(is_private && settings.allows(LinkChoice::Shm)) {
                net().serve();
                if self.kind() == Kind::Rds {
                    net().watch_discovery_port();
                }
            }
        });
    }

    fn start_tasks(self: &Arc<Self>) -> std::io::Result<()> {
        let is_missing =
            |task: &Option<background::Handle>| task.as_ref().is_none_or(|it| it.is_inherited());
        let _hold = fork_lock::Hold::begin();
        let mut holding = self.holding.lock();
        let Some(fd) = holding.any().or(self.door.as_ref().map(|_| -1)) else { return Ok(()) };
        if is_missing(&holding.doorman) {
            let doorman = Doorman {
                socket: Arc::downgrade(self),
                has_waited: AtomicBool::new(false),
                lookout: Lock::new(Lookout::new()),
            };
            let door = self.door.as_ref().map_or(borrow(fd), AsFd::as_fd);
            holding.doorman = Some(background::start(Arc::new(doorman), Some(door))?);
            keelgram_ops::stats::publish();
        }
        let absorbs = settings::get().absorb && self.kind() == Kind::Udp && self.door.is_some();
        if absorbs && !holding.is_empty() && is_missing(&holding.absorber) {
            holding.absorber = Some(Absorber::start(self, fd)?);
        }
        if self.inbox.is(Opt::Async) && is_missing(&holding.signaller) {
            let signaller =
                Signaller { socket: Arc::downgrade(self), seen: self.arrivals(0).into() };
            let task = background::start(Arc::new(signaller), Some(self.inbox.bell_fd()))?;
            task.wake_at(Instant::now());
            holding.signaller = Some(task);
        }
        Ok(())
    }

    /// Rings the bell when the socket is writable, until the result is dropped. This is for a waiter
    /// that sleeps where no hook can look on its behalf.
    pub fn ring_for_room(self: &Arc<Self>) -> Option<background::Handle> {
        let watcher = Arc::new(RoomWatcher(Arc::downgrade(self)));
        let task = uncancellable(|| background::start(watcher, None)).ok()?;
        task.wake_at(Instant::now() + ROOM_CHECK);
        Some(task)
    }

    /// Has the doorman's lookout see to the socket soon.
    pub(crate) fn look_later(&self) {
        let _hold = fork_lock::Hold::begin();
        self.holding.lock().doorman.iter().for_each(|it| it.wake_at(Instant::now() + FIRST_LOOK));
    }

    /// Has the doorman let go of a closed socket when its loan ends.
    pub(crate) fn watch_loan(&self) {
        let holding = self.holding.lock();
        match &holding.doorman {
            Some(doorman) if holding.is_empty() => doorman.wake_at(Instant::now()),
            None if holding.is_empty() => {
                drop(holding);
                self.retire();
            }
            _ => {}
        }
    }
}

pub(crate) fn is_leaving() -> &'static Lock<bool> {
    static IS_LEAVING: PerProcess<Lock<bool>> = PerProcess::new();
    IS_LEAVING.get_or_init(Lock::default)
}

/// What the background thread had taken from a door when its process ended would be lost to the
/// socket's other holders. This waits for it to finish, and keeps it from starting again.
pub fn set_leaving(on: bool) {
    *is_leaving().lock() = on;
    if !on {
        net().resume();
    }
}

struct Doorman {
    socket: Weak<Socket>,
    has_waited: AtomicBool,
    lookout: Lock<Lookout>,
}

impl Task for Doorman {
    fn run(&self, now: Instant) -> Next {
        let Some(socket) = self.socket.upgrade() else { return Next::default() };
        if !self.has_waited.fetch_not(Relaxed) {
            return Next { watch: false, at: Some(now + HEAD_START) };
        }
        let is_leaving = is_leaving().lock();
        let is_finished = !*is_leaving && socket.is_open() && socket.answer_door();
        drop(is_leaving);
        let is_closed = socket.holding.lock().is_empty();
        if is_closed && !socket.duties.is_lent() {
            socket.retire();
            return Next::default();
        }
        let is_left_waiting = socket.is_open() && !is_finished;
        let again = if is_left_waiting { HEAD_START * 10 } else { HEAD_START * 100 };
        let again = (is_left_waiting || is_closed).then_some(again);
        let again = again.into_iter().chain(self.lookout.lock().look(&socket)).min();
        Next { watch: is_finished, at: again.map(|time| now + time) }
    }
}

struct RoomWatcher(Weak<Socket>);

impl Task for RoomWatcher {
    fn run(&self, now: Instant) -> Next {
        let Some(socket) = self.0.upgrade() else { return Next::default() };
        socket.review();
        let has_room = !socket.withholds_output();
        if has_room {
            socket.wake();
        }
        Next { watch: false, at: Some(now + if has_room { ROOM_REMINDER } else { ROOM_CHECK }) }
    }
}

/// Raises `SIGIO` for routed datagrams.
struct Signaller {
    socket: Weak<Socket>,
    seen: AtomicU64,
}

impl Task for Signaller {
    fn run(&self, now: Instant) -> Next {
        let Some(socket) = self.socket.upgrade() else { return Next::default() };
        let is_empty = socket.prepare_to_sleep(true);
        let arrivals = socket.arrivals(self.seen.load(Relaxed));
        if self.seen.swap(arrivals, Relaxed) != arrivals && socket.inbox.is(Opt::Async) {
            socket.with_descriptor(raw::signal_owner);
        }
        // The bell stays readable while datagrams are queued, and then tells of no new ones.
        Next { watch: is_empty, at: (!is_empty).then(|| now + SIGNAL_CHECK) }
    }
}
