//! Deeper kernel queues while a crowd of new senders arrives, or a recalled flow catches up.
//!
//! Opening hundreds of sessions can starve a process for longer than their senders wait. Those then
//! use the kernel, whose queue would overflow because of work that the library caused.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use keelgram_proto::Kind;
use keelgram_shm::{Flags, SocketState};
use keelgram_sys::background::{Handle, Next, Task};
use keelgram_sys::{background, raw, sandbox};

use crate::udp::is_listed;
use crate::{Runtime, Socket};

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
pub(crate) struct Headroom {
    /// When the window began, and the sessions opened since.
    window: Option<(Instant, usize)>,
    until: Option<Instant>,
    queues: Vec<DeepQueue>,
    task: Option<Handle>,
}

/// Call when a session has connected.
pub fn note_session(runtime: &'static Runtime) {
    let (mut headroom, now) = (runtime.headroom(), Instant::now());
    let window = headroom.window.filter(|(began_at, _)| now - *began_at < WINDOW);
    let (began_at, sessions) = window.unwrap_or((now, 0));
    headroom.window = Some((began_at, sessions + 1));
    if headroom.task.is_some() || sessions + 1 >= CROWD {
        headroom.extend(runtime, now);
    }
}

/// Call when a sender is about to replay its queue through the kernel.
pub fn note_recall(runtime: &'static Runtime) {
    runtime.headroom().extend(runtime, Instant::now());
}

impl Headroom {
    fn extend(&mut self, runtime: &'static Runtime, now: Instant) {
        if self.task.is_none() {
            let Ok(task) = background::start(Arc::new(Review(runtime)), None) else { return };
            task.wake_at(now + LIFE);
            self.task = Some(task);
            self.queues = runtime.registry().all().iter().filter_map(DeepQueue::new).collect();
        }
        self.until = Some(now + LIFE);
    }
}

/// The size that the program gave the socket's queue, or that it began with.
pub(super) fn own_size(socket: &Arc<Socket>) -> Option<i32> {
    let noted = || Some(socket.inbox().state().deepened_from() as i32).filter(|&bytes| bytes != 0);
    // The queue may be deepened while the kernel is asked.
    noted().or_else(|| {
        let kernels = socket.kernel().with_fd(size).flatten();
        noted().or(kernels)
    })
}

/// Any holder has set a size, which stands even if it is the one that the library had chosen.
pub(crate) fn note_own_size(state: &SocketState, bytes: u32) {
    state.set_deepened_from(0);
    state.set_receive_buffer_bytes(bytes as usize);
}

/// Gives every socket its own size back, before the library stops hiding the other.
pub fn end(runtime: &'static Runtime) {
    *runtime.headroom() = Headroom::default();
}

struct Review(&'static Runtime);

impl Task for Review {
    fn run(&self, now: Instant) -> Next {
        let mut headroom = self.0.headroom();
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
            && !socket.inbox().has(Flags::SHARED)
            && !socket.inbox().has(Flags::NO_WAIT);
        let deepen = |fd| {
            let own_bytes = size(fd).filter(|&bytes| bytes < AMPLE_BYTES)?;
            socket.inbox().state().set_deepened_from(own_bytes as u32);
            resize(fd, DEEP_BYTES);
            Some(Self { socket: Arc::downgrade(socket), own_bytes, deep_bytes: size(fd)? })
        };
        is_eligible.then(|| socket.kernel().with_fd(deepen))??
    }

    fn is_in_use(&self) -> bool {
        let has_datagram = |fd| raw::events_now(fd, libc::POLLIN) & libc::POLLIN != 0;
        self.socket.upgrade().and_then(|socket| socket.kernel().with_fd(has_datagram)) == Some(true)
    }
}

impl Drop for DeepQueue {
    fn drop(&mut self) {
        let Some(socket) = self.socket.upgrade() else { return };
        let state = socket.inbox().state();
        socket.kernel().with_fd(|fd| {
            if state.deepened_from() != 0 && size(fd) == Some(self.deep_bytes) {
                resize(fd, self.own_bytes / 2);
            }
        });
        state.set_deepened_from(0);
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
