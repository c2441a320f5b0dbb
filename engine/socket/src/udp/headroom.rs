//! Deeper kernel queues while a crowd of new senders arrives.
//!
//! Opening hundreds of sessions can starve a process for longer than their senders wait. Those then
//! use the kernel, whose queue would overflow because of work that the library caused.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use keelgram_proto::Kind;
use keelgram_shm::Flag;
use keelgram_sys::background::{self, Handle, Next, Task};
use keelgram_sys::lock::Lock;
use keelgram_sys::process::PerProcess;
use keelgram_sys::{raw, sandbox};

use super::is_listed;
use crate::{Socket, registry};

/// This many new sessions within `WINDOW` are a crowd.
const CROWD: usize = 8;
const WINDOW: Duration = Duration::from_secs(1);
/// About what an inbox can hold. Linux doubles it for its own overhead.
const DEEP_BYTES: i32 = 32 << 20;
/// A socket that has this much is left alone, since its size may be beyond what could be restored.
const AMPLE_BYTES: i32 = 8 << 20;
/// How long the queues stay deep after the last new session.
const LIFE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Headroom {
    /// When the window began, and the sessions opened since.
    window: Option<(Instant, usize)>,
    until: Option<Instant>,
    queues: Vec<DeepQueue>,
    task: Option<Handle>,
}

static HEADROOM: PerProcess<Lock<Headroom>> = PerProcess::new();

/// Call when a session has connected.
pub fn note_session() {
    let (mut headroom, now) = (HEADROOM.get_or_init(Lock::default).lock(), Instant::now());
    let window = headroom.window.filter(|(began_at, _)| now - *began_at < WINDOW);
    let (began_at, sessions) = window.unwrap_or((now, 0));
    headroom.window = Some((began_at, sessions + 1));
    if headroom.task.is_none() && sessions + 1 >= CROWD {
        let Ok(task) = background::start(Arc::new(Review), None) else { return };
        task.wake_at(now + LIFE);
        headroom.task = Some(task);
        headroom.queues = registry::all().iter().filter_map(DeepQueue::new).collect();
    }
    headroom.until = Some(now + LIFE);
}

/// Gives every socket its own size back, before the program or its successor can see another.
pub fn end() {
    HEADROOM.get().inspect(|headroom| drop(std::mem::take(&mut *headroom.lock())));
}

struct Review;

impl Task for Review {
    fn run(&self, now: Instant) -> Next {
        let mut headroom = HEADROOM.get_or_init(Lock::default).lock();
        if headroom.until.is_none_or(|until| until <= now) {
            // Shrinking a queue that is in use would drop what comes until it has drained.
            headroom.queues.retain(DeepQueue::is_in_use);
        }
        if headroom.queues.is_empty() {
            headroom.task = None;
        }
        Next { watch: false, at: Some(now + WINDOW) }
    }
}

/// Restores the size when dropped, unless the program has set another.
struct DeepQueue {
    socket: Weak<Socket>,
    own_bytes: i32,
    deep_bytes: i32,
}

impl DeepQueue {
    /// Another process would see the change of a shared socket.
    fn new(socket: &Arc<Socket>) -> Option<Self> {
        let is_eligible = socket.kind() == Kind::Udp
            && socket.names().local.is_some_and(is_listed)
            && !socket.inbox.has(Flag::Shared)
            && !socket.inbox.has(Flag::NoWait);
        let deepen = |fd| {
            let own_bytes = size(fd).filter(|&bytes| bytes < AMPLE_BYTES)?;
            resize(fd, DEEP_BYTES);
            Some(Self { socket: Arc::downgrade(socket), own_bytes, deep_bytes: size(fd)? })
        };
        is_eligible.then(|| socket.with_kernel_socket(deepen))??
    }

    fn is_in_use(&self) -> bool {
        let has_datagram = |fd| raw::events_now(fd, libc::POLLIN) & libc::POLLIN != 0;
        self.socket.upgrade().and_then(|it| it.with_kernel_socket(has_datagram)) == Some(true)
    }
}

impl Drop for DeepQueue {
    fn drop(&mut self) {
        let restore = |fd| {
            if size(fd) == Some(self.deep_bytes) {
                resize(fd, self.own_bytes / 2);
            }
        };
        self.socket.upgrade().and_then(|socket| socket.with_kernel_socket(restore));
    }
}

fn size(fd: RawFd) -> Option<i32> {
    raw::get_option(fd, libc::SOL_SOCKET, libc::SO_RCVBUF).ok()
}

/// Without `CAP_NET_ADMIN`, `net.core.rmem_max` is the most.
fn resize(fd: RawFd, bytes: i32) {
    let set = |name| raw::set_option(fd, libc::SOL_SOCKET, name, &bytes).is_ok();
    let _ = sandbox::allows_optional_calls() && set(libc::SO_RCVBUFFORCE) || set(libc::SO_RCVBUF);
}
