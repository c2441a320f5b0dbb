//! The library's one thread, started on first need. It runs tasks when their descriptor turns
//! readable or their time comes.

mod thread;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use self::thread::Thread;
use crate::log::Throttle;
use crate::sys::fd::{Fork, PrivateFd, borrow};
use crate::sys::lock::Lock;
use crate::sys::process::{self, PerProcess};
use crate::sys::section::Section;
use crate::sys::{fork_lock, raw, sleep};

const ALARM: u64 = 0;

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

/// Adds a task. It first runs when `fd` is readable or after `Handle::wake_at`.
pub fn start(task: Arc<dyn Task>, fd: Option<BorrowedFd<'_>>) -> io::Result<Handle> {
    let reactor = REACTOR.get_or_try_init(Reactor::new)?;
    let spawn = || reactor.thread.ensure(|| reactor.run());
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
    static WARNINGS: Throttle = Throttle::new();
    if WARNINGS.allow() {
        tracing::warn!("no background thread ({error}): sockets progress only during calls");
    }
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
            let _ = rustix::io::write(&self.reactor.alarm, &1u64.to_ne_bytes());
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
    REACTOR.get().is_some()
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
            thread: Thread::default(),
        })
    }

    fn run(&self) {
        let _section = Section::enter();
        let mut events = Vec::with_capacity(64);
        let mut due = Vec::new();
        loop {
            self.sleep();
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
                let next = catch_unwind(AssertUnwindSafe(|| task.run(Instant::now())));
                self.reschedule(id, next.unwrap_or_default());
            }
        }
    }

    fn sleep(&self) {
        let mut schedule = self.schedule.lock();
        let until = schedule.timers.first().map(|&(at, _)| at);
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
            let wanted = if next.watch { EventFlags::IN } else { EventFlags::empty() };
            let data = EventData::new_u64(id);
            let _ = epoll::modify(&self.epoll, borrow(fd), data, wanted | EventFlags::ONESHOT);
        }
        if let Some(at) = next.at {
            schedule.set_timer(id, at);
        }
    }
}
