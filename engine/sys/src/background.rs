//! The library's one thread, started on first need. It runs tasks when their descriptor turns
//! readable or their time comes.

mod census;
mod last_thread;
mod placement;
mod pthread;
mod thread;

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

pub use self::last_thread::expect_killed_threads;
use self::thread::Thread;
use crate::clock::Tick;
use crate::fd::{Fork, PrivateFd, borrow};
use crate::lock::Lock;
use crate::memory::budget;
use crate::process::{self, PerProcess};
use crate::section::Section;
use crate::{Result, fork_lock, raw, sandbox, sleep, throttled};

const ALARM: u64 = 0;
/// A task could be waiting for the loader's lock, which whoever waits for the thread may hold.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const PLACEMENT_CHECK: Duration = Duration::from_millis(20);

pub trait Task: Send + Sync {
    fn run(&self, now: Instant) -> Next;
}

/// When a task runs again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Next {
    /// As soon as its descriptor is readable.
    pub watch: bool,
    pub at: Option<Instant>,
}

/// Ends its task when dropped, which must happen before the descriptor closes.
pub struct Handle {
    reactor: &'static Reactor,
    id: u64,
    generation: u32,
}

struct Reactor {
    epoll: PrivateFd,
    alarm: PrivateFd,
    schedule: Lock<Schedule>,
    /// Held while a task runs.
    working: Lock<()>,
    thread: Thread,
    placement_due: AtomicU64,
}

#[derive(Default)]
struct Schedule {
    tasks: HashMap<u64, Entry>,
    timers: BTreeSet<(Instant, u64)>,
    last_id: u64,
    /// The thread is asleep, until this time if any.
    asleep: Option<Option<Instant>>,
}

struct Entry {
    task: Arc<dyn Task>,
    fd: Option<RawFd>,
    watching: bool,
    at: Option<Instant>,
}

static REACTOR: PerProcess<Reactor> = PerProcess::new();

thread_local! {
    static IS_CALLER: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread is the library's own.
pub fn is_caller() -> bool {
    IS_CALLER.get()
}

/// Does at load what would take the loader's lock when the thread starts.
pub fn prepare() {
    census::Census::find();
    pthread::Pthread::prepare();
}

/// Adds a task. It first runs when `fd` is readable or after `Handle::wake_at`.
pub fn start(task: Arc<dyn Task>, fd: Option<BorrowedFd<'_>>) -> io::Result<Handle> {
    let reactor = REACTOR.get_or_try_init(Reactor::new)?;
    budget::note_thread();
    let spawn = || reactor.thread.ensure();
    if fork_lock::is_held() {
        fork_lock::when_free(move || drop(spawn().inspect_err(warn_of_absence)));
    } else {
        spawn()?;
    }
    let mut schedule = reactor.schedule.lock();
    schedule.last_id += 1;
    let id = schedule.last_id;
    if let Some(fd) = fd {
        epoll::add(
            &reactor.epoll,
            fd,
            EventData::new_u64(id),
            EventFlags::IN | EventFlags::ONESHOT,
        )?;
    }
    let fd = fd.map(|fd| fd.as_raw_fd());
    schedule.tasks.insert(id, Entry { task, fd, watching: true, at: None });
    Ok(Handle { reactor, id, generation: process::generation() })
}

pub fn warn_of_absence(error: &io::Error) {
    throttled!(warn, "no background thread ({error}): sockets progress only during calls");
}

impl Handle {
    /// Runs the task at `at`, or earlier if it was due earlier.
    pub fn wake_at(&self, at: Instant) {
        if self.is_inherited() {
            return;
        }
        let mut schedule = self.reactor.schedule.lock();
        schedule.set_timer(self.id, at);
        if schedule.asleep.take_if(|until| until.is_none_or(|until| at < until)).is_some() {
            drop(schedule);
            self.reactor.wake();
        }
    }

    /// The task belongs to the thread of a parent process.
    pub fn is_inherited(&self) -> bool {
        self.generation != process::generation()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let mut schedule = self.reactor.schedule.lock();
        let Some(entry) = schedule.tasks.remove(&self.id) else { return };
        if let Some(at) = entry.at {
            schedule.timers.remove(&(at, self.id));
        }
        if let Some(fd) = entry.fd {
            let _ = epoll::delete(&self.reactor.epoll, borrow(fd));
        }
        // The task may own other handles.
        drop(schedule);
    }
}

#[inline]
pub fn is_running() -> bool {
    REACTOR.get().is_some() && !sandbox::is_shut_out()
}

fn wake() {
    REACTOR.get().filter(|_| is_running()).inspect(|reactor| reactor.wake());
}

/// Whether the program has no thread but the caller, and the library has one.
pub fn is_alone_with_caller() -> bool {
    REACTOR.get().is_some_and(|reactor| reactor.thread.is_alone_with_caller())
}

/// Whether the thread should take on what the caller does to its own privileges.
pub fn follows_caller() -> bool {
    REACTOR.get().is_some_and(|reactor| reactor.thread.follows_caller())
}

/// Runs `work` while the thread does not exist. It then starts again, as a copy of the caller.
pub fn pause<R>(work: impl FnOnce() -> R) -> R {
    match REACTOR.get() {
        Some(reactor) => reactor.thread.pause(|| reactor.wake(), work),
        None => work(),
    }
}

/// No task runs after this.
pub fn end() {
    REACTOR.get().inspect(|reactor| reactor.thread.end(|| reactor.wake()));
}

/// Call now and then from a busy thread, which may have become a real-time one.
#[inline]
pub fn make_way(now: Tick) {
    if let Some(reactor) = REACTOR.get().filter(|it| it.placement_due.load(Relaxed) <= now.0) {
        reactor.placement_due.store(now.after(PLACEMENT_CHECK).0, Relaxed);
        reactor.thread.avoid_caller();
    }
}

/// Runs `job` on the thread, if there is one.
pub fn run_and_wait(job: impl FnOnce() + Send + 'static) {
    struct Job<F: 'static>(Lock<Option<F>>);
    impl<F: FnOnce() + Send> Task for Job<F> {
        fn run(&self, _: Instant) -> Next {
            self.0.lock().take().into_iter().for_each(|job| job());
            Next::default()
        }
    }
    let (finish, finished) = mpsc::sync_channel(1);
    let job = Job(Lock::new(Some(move || {
        job();
        let _ = finish.try_send(());
    })));
    let has_thread = REACTOR.get().is_some_and(|reactor| reactor.thread.is_running());
    let Some(Ok(task)) = has_thread.then(|| start(Arc::new(job), None)) else { return };
    let asked_at = Instant::now();
    task.wake_at(asked_at);
    // A blocking receive would register a destructor with libc, which allocates.
    while finished.try_recv().is_err() && asked_at.elapsed() < LONGEST_WAIT {
        sleep::briefly(Duration::from_micros(20));
    }
}

/// Keeps watching the descriptor `old` once `change` has given it the number that it returns.
pub(crate) fn renumber(
    old: RawFd,
    change: impl FnOnce() -> Result<Option<RawFd>>,
) -> Result<Option<RawFd>> {
    let Some(reactor) = REACTOR.get() else { return change() };
    let mut schedule = reactor.schedule.lock();
    let Some(new) = change()? else { return Ok(None) };
    for (&id, entry) in schedule.tasks.iter_mut().filter(|(_, entry)| entry.fd == Some(old)) {
        entry.fd = Some(new);
        let _ = epoll::delete(&reactor.epoll, borrow(old));
        epoll::add(&reactor.epoll, borrow(new), EventData::new_u64(id), entry.interest())?;
    }
    Ok(Some(new))
}

impl Entry {
    fn interest(&self) -> EventFlags {
        EventFlags::ONESHOT | if self.watching { EventFlags::IN } else { EventFlags::empty() }
    }
}

/// A descriptor that a task opens has a low number for a moment. `work` may overwrite or close any
/// such number without meeting one.
pub fn between_tasks<R>(work: impl FnOnce() -> R) -> R {
    // A task could be waiting for the loader's lock, which the caller may hold.
    const TRIES: usize = 2000;
    let _working = REACTOR.get().and_then(|reactor| {
        (0..TRIES).find_map(|_| {
            reactor.working.try_lock().or_else(|| {
                sleep::briefly(Duration::from_micros(10));
                None
            })
        })
    });
    work()
}

impl Schedule {
    fn set_timer(&mut self, id: u64, at: Instant) {
        let Some(entry) = self.tasks.get_mut(&id) else { return };
        if entry.at.is_none_or(|due| at < due) {
            if let Some(due) = entry.at.replace(at) {
                self.timers.remove(&(due, id));
            }
            self.timers.insert((at, id));
        }
    }
}

impl Reactor {
    fn new() -> io::Result<Self> {
        let epoll = PrivateFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?, Fork::Close)?;
        let alarm = PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC)?, Fork::Close)?;
        epoll::add(&epoll, &alarm, EventData::new_u64(ALARM), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            epoll,
            alarm,
            schedule: Lock::default(),
            working: Lock::default(),
            thread: Thread::new(|| REACTOR.get().into_iter().for_each(Self::run)),
            placement_due: AtomicU64::new(0),
        })
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    fn run(&self) {
        let _section = Section::enter();
        IS_CALLER.set(true);
        let mut events = Vec::with_capacity(64);
        let mut due = Vec::new();
        let mut checks = last_thread::Checks::default();
        while !self.thread.must_stop() {
            self.sleep(checks.run());
            let _ =
                epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Default::default()));
            let now = Instant::now();
            let mut schedule = self.schedule.lock();
            schedule.asleep = None;
            for id in events.drain(..).map(|event| event.data.u64()) {
                if let Some(entry) = schedule.tasks.get_mut(&id) {
                    entry.watching = false;
                    schedule.set_timer(id, now);
                }
            }
            while let Some(&(_, id)) = schedule.timers.first().filter(|(at, _)| *at <= now) {
                schedule.timers.pop_first();
                if let Some(entry) = schedule.tasks.get_mut(&id) {
                    entry.at = None;
                    due.push((id, Arc::clone(&entry.task)));
                }
            }
            drop(schedule);
            for (id, task) in due.drain(..) {
                let _working = self.working.lock();
                self.reschedule(id, task.run(Instant::now()));
            }
        }
    }

    fn sleep(&self, latest: Option<Instant>) {
        let mut schedule = self.schedule.lock();
        let until = schedule.timers.first().map(|&(at, _)| at).into_iter().chain(latest).min();
        schedule.asleep = Some(until);
        drop(schedule);
        let timeout = until.map(|at| at.saturating_duration_since(Instant::now()));
        let mut epoll = [raw::poll_entry(self.epoll.as_raw_fd(), libc::POLLIN)];
        let _ = sleep::poll(&mut epoll, timeout, None);
    }

    fn reschedule(&self, id: u64, next: Next) {
        let mut schedule = self.schedule.lock();
        let Some(entry) = schedule.tasks.get_mut(&id) else { return };
        if let Some(fd) = entry.fd.filter(|_| entry.watching != next.watch) {
            entry.watching = next.watch;
            let _ =
                epoll::modify(&self.epoll, borrow(fd), EventData::new_u64(id), entry.interest());
        }
        if let Some(at) = next.at {
            schedule.set_timer(id, at);
        }
    }
}
