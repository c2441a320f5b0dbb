//! What the background thread does for a socket while the program is busy elsewhere.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use keelgram_ops::settings::LinkChoice;
use keelgram_ops::{settings, stats};
use keelgram_proto::Kind;
use keelgram_shm::Inbox;
use keelgram_sys::background::{Handle, Next, Task};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::lock::Lock;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{background, fork_lock, process, raw};

use crate::Socket;
use crate::udp::absorber::Absorber;
use crate::udp::unseen::{FIRST_LOOK, Lookout};
use crate::wait::waiter::Trigger;

/// The program's own threads get this long to answer the door, which spares a hand-off.
const DOOR_DELAY: Duration = Duration::from_millis(1);
const SIGNAL_CHECK: Duration = Duration::from_millis(1);
const ROOM_CHECK: Duration = Duration::from_millis(2);
/// A reader may clear the doorbell before the waiter for room has heard it.
const ROOM_REMINDER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct ServiceState {
    /// One more than the process generation in which the tasks were last started.
    started_in: AtomicU32,
    verified_at: AtomicU64,
}

/// The tasks that run for one socket. Each stops when its handle is dropped.
#[derive(Default)]
pub(crate) struct Tasks {
    door_task: Option<Handle>,
    signaller: Option<Handle>,
    absorber: Option<Handle>,
}

impl Tasks {
    pub fn stop_door_task(&mut self) {
        self.door_task = None;
    }

    /// Returns whether there was one.
    pub fn stop_absorber(&mut self) -> bool {
        self.absorber.take().is_some()
    }
}

/// Starts a socket's background tasks in each process that holds it.
#[derive(Clone, Copy)]
pub struct Service<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a ServiceState,
}

impl<'a> Service<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a ServiceState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    #[inline(always)]
    pub(crate) fn was_verified_at(self, now: Tick) -> bool {
        self.state.verified_at.load(Relaxed) == now.0
    }

    /// Whether `fd` still names this socket. Call once a tick while it is in use.
    pub(crate) fn verify(self, fd: RawFd, now: Tick) -> bool {
        let is_ours = raw::cookie(fd) == Ok(self.socket.cookie());
        if is_ours {
            self.state.verified_at.store(now.0, Relaxed);
            self.ensure_tasks();
        }
        is_ours
    }

    pub(crate) fn begin_in_child(self) {
        self.state.verified_at.store(0, Relaxed);
        self.socket.handover().forget();
    }

    /// From now on every holder answers the door, and other hosts, without waiting for the program.
    pub fn serve(self) {
        self.inbox.state().set_served(true);
        self.mark_stale();
        self.ensure_tasks();
    }

    /// Replies from another host find the socket through its door.
    #[inline]
    pub(crate) fn serve_other_hosts(self) {
        if !self.inbox.state().is_served() {
            self.serve();
        }
    }

    /// Starts whatever tasks this process lacks. A forked child gets here at its first routed call.
    pub fn ensure_tasks(self) {
        let generation = process::generation() + 1;
        if !self.inbox.state().is_served()
            || !self.socket.door().is_open()
            || self.state.started_in.swap(generation, Relaxed) == generation
        {
            return;
        }
        uncancellable(|| {
            if let Err(error) = self.start_tasks() {
                fork_lock::when_free(move || background::warn_of_absence(&error));
            }
            self.socket.runtime().multicast().serve(self.socket);
            let settings = settings::get();
            let is_private = self.socket.names().local.is_some_and(|name| name.ip().is_loopback());
            let has_far_link = settings.allows(LinkChoice::Verbs)
                || settings.allows(LinkChoice::Tcp)
                || settings.shared_dir.is_some();
            if has_far_link && !(is_private && settings.allows(LinkChoice::Shm)) {
                self.socket.runtime().shards().first().serve();
                if self.socket.kind() == Kind::Rds {
                    self.socket.runtime().shards().first().watch_discovery_port();
                }
            }
        });
    }

    fn start_tasks(self) -> std::io::Result<()> {
        let is_missing = |task: &Option<Handle>| task.as_ref().is_none_or(|it| it.is_inherited());
        let _hold = fork_lock::hold();
        let mut held = self.socket.descriptors().lock();
        let Some(fd) = held.any().or(self.socket.door().own().map(|_| -1)) else { return Ok(()) };
        if is_missing(&held.tasks().door_task) {
            let door_task = DoorTask {
                socket: Arc::downgrade(self.socket),
                has_waited: AtomicBool::new(false),
                lookout: Lock::new(Lookout::new()),
            };
            let door = self.socket.door().own().unwrap_or(borrow(fd));
            held.tasks().door_task = Some(background::start(Arc::new(door_task), Some(door))?);
            stats::publish();
        }
        let absorbs = settings::get().absorb
            && self.socket.kind() == Kind::Udp
            && !self.socket.is_carrier()
            && self.socket.door().own().is_some();
        if absorbs && !held.is_empty() && is_missing(&held.tasks().absorber) {
            held.tasks().absorber = Some(Absorber::start(self.socket, fd)?);
        }
        if self.inbox.state().is_async() && is_missing(&held.tasks().signaller) {
            let signaller = Signaller {
                socket: Arc::downgrade(self.socket),
                seen: self.socket.waiter().arrivals(0).into(),
            };
            let task = background::start(Arc::new(signaller), Some(self.inbox.doorbell_fd()))?;
            task.wake_at(Instant::now());
            held.tasks().signaller = Some(task);
        }
        Ok(())
    }

    /// Notifies the doorbell when the socket is writable, until the result is dropped. This is for a waiter
    /// that sleeps where no hook can look on its behalf.
    pub fn notify_when_writable(self) -> Option<WritableNotifier> {
        let watcher = Arc::new(RoomWatcher(Arc::downgrade(self.socket)));
        let task = uncancellable(|| background::start(watcher, None)).ok()?;
        task.wake_at(Instant::now() + ROOM_CHECK);
        Some(WritableNotifier(task))
    }

    /// Has the door task's lookout see to the socket soon.
    pub(crate) fn look_later(self) {
        let _hold = fork_lock::hold();
        self.socket
            .descriptors()
            .lock()
            .tasks()
            .door_task
            .iter()
            .for_each(|it| it.wake_at(Instant::now() + FIRST_LOOK));
    }

    /// Has the door task let go of a closed socket when its handover ends.
    pub(crate) fn watch_handover(self) {
        let mut held = self.socket.descriptors().lock();
        let is_closed = held.is_empty();
        match &held.tasks().door_task {
            Some(door_task) if is_closed => door_task.wake_at(Instant::now()),
            None if is_closed => {
                drop(held);
                self.socket.descriptors().retire();
            }
            _ => {}
        }
    }

    /// Has the next `ensure_tasks` look for tasks that are missing.
    pub(crate) fn mark_stale(self) {
        self.state.started_in.store(0, Relaxed);
    }

    pub(crate) fn stop_signaller(self) {
        self.socket.descriptors().lock().tasks().signaller = None;
    }
}

struct DoorTask {
    socket: Weak<Socket>,
    has_waited: AtomicBool,
    lookout: Lock<Lookout>,
}

impl Task for DoorTask {
    fn run(&self, now: Instant) -> Next {
        let Some(socket) = self.socket.upgrade() else { return Next::default() };
        if !self.has_waited.fetch_not(Relaxed) {
            return Next { watch: false, at: Some(now + DOOR_DELAY) };
        }
        let is_leaving = socket.runtime().is_leaving();
        let is_finished = !*is_leaving && socket.door().is_open() && socket.door_server().answer();
        drop(is_leaving);
        let is_closed = socket.descriptors().is_closed();
        if is_closed && !socket.handover().is_pending() {
            socket.descriptors().retire();
            return Next::default();
        }
        let is_left_waiting = socket.door().is_open() && !is_finished;
        let again = if is_left_waiting { DOOR_DELAY * 10 } else { DOOR_DELAY * 100 };
        let again = (is_left_waiting || is_closed).then_some(again);
        let again = again.into_iter().chain(self.lookout.lock().look(&socket)).min();
        Next { watch: is_finished, at: again.map(|time| now + time) }
    }
}

/// Stops when it is dropped.
pub struct WritableNotifier(Handle);

impl WritableNotifier {
    /// It belongs to the parent of this process, and does not run here.
    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }
}

struct RoomWatcher(Weak<Socket>);

impl Task for RoomWatcher {
    fn run(&self, now: Instant) -> Next {
        let Some(socket) = self.0.upgrade() else { return Next::default() };
        socket.waiter().review();
        let has_room = !socket.waiter().withholds_output();
        if has_room {
            socket.waiter().wake();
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
        let is_empty = socket.waiter().arm(Trigger::Level { was_notified: true });
        let arrivals = socket.waiter().arrivals(self.seen.load(Relaxed));
        if self.seen.swap(arrivals, Relaxed) != arrivals && socket.inbox().state().is_async() {
            socket.descriptors().with_any(raw::signal_owner);
        }
        // The doorbell stays readable while datagrams are queued, and then tells of no new ones.
        Next { watch: is_empty, at: (!is_empty).then(|| now + SIGNAL_CHECK) }
    }
}
