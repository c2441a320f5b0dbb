//! io_uring, where a program drives it through libc's `syscall`, as libuv does.
//!
//! Requests are read just before the kernel takes them. One that changes an epoll is carried out here,
//! like `epoll_ctl`. One that reads or watches a UDP socket leaves that socket to the kernel. A ring
//! whose requests cannot be followed leaves them all.

mod submissions;

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::OnceLock;

use keelgram_socket::udp::{Changes, Udp};
use keelgram_socket::{Runtime, udp};
use libc::epoll_event;
pub use submissions::Setup;
use submissions::{Request, Submissions};

use crate::call;
use crate::fd::table::Use;
use crate::fd::{files, table};
use crate::hooks::{control, waiting};
use crate::wait::epoll::Epoll;

const ENTER_REGISTERED_RING: u32 = 1 << 4;
const REGISTER_RESIZE_RINGS: u32 = 33;
const REGISTER_USE_REGISTERED_RING: u32 = 1 << 31;
const FIXED_FILE: u8 = 1;

/// What a request means for the file that it names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Reads,
    Splices,
    /// It changes the socket's addresses or options.
    Alters,
    Closes,
    ControlsEpoll,
    WaitsOnEpoll,
    Harmless,
}

impl Operation {
    /// By the numbers of `enum io_uring_op`.
    fn of(request: &Request) -> Self {
        match request.opcode {
            // READV, READ_FIXED, POLL_ADD, RECVMSG, READ, RECV, READ_MULTISHOT, READV_FIXED
            1 | 4 | 6 | 10 | 22 | 27 | 49 | 60 => Self::Reads,
            30 => Self::Splices,
            // CONNECT, SHUTDOWN, URING_CMD, BIND
            16 | 34 | 46 | 56 => Self::Alters,
            19 => Self::Closes,
            29 => Self::ControlsEpoll,
            59 => Self::WaitsOnEpoll,
            _ => Self::Harmless,
        }
    }
}

pub struct Ring {
    setup: Setup,
    /// Empty while the ring is not followed.
    submissions: OnceLock<Submissions>,
}

impl Ring {
    /// A polled ring's requests are seen late or never. But one that sits in an epoll belongs to a loop
    /// that waits for its sockets there, and leaves only files to the ring.
    pub fn note_in_epoll(fd: RawFd) {
        let file = table::file(fd);
        file.as_ref().and_then(|file| file.ring.as_ref()).inspect(|ring| ring.follow(fd));
    }

    fn follow(&self, fd: RawFd) {
        if let Some(submissions) = Submissions::map(fd, self.setup) {
            let _ = self.submissions.set(submissions);
        }
    }
}

/// Call when `io_uring_setup` has returned `fd`.
pub fn after_setup(fd: RawFd, setup: Setup) {
    call::with_table(|| {
        if !setup.is_legible() {
            return udp::note_opaque_ring(Runtime::get());
        }
        let ring = Ring { setup, submissions: OnceLock::new() };
        if !setup.is_polled() {
            ring.follow(fd);
        }
        files::add_ring(fd, ring);
    });
}

pub fn before_register(operation: u32) {
    if operation & !REGISTER_USE_REGISTERED_RING == REGISTER_RESIZE_RINGS {
        call::with_table(|| udp::note_opaque_ring(Runtime::get()));
    }
}

/// # Safety
/// The queued requests must be valid for `io_uring_enter`.
pub unsafe fn before_enter(fd: RawFd, count: u32, flags: u32) {
    if !files::may_have_sockets() {
        return;
    }
    call::inside(|| {
        let file = table::file(fd).filter(|_| flags & ENTER_REGISTERED_RING == 0);
        let ring = file.as_ref().and_then(|file| file.ring.as_ref());
        let Some((ring, queue)) = ring.and_then(|ring| Some((ring, ring.submissions.get()?)))
        else {
            return udp::note_opaque_ring(Runtime::get());
        };
        let is_polled = ring.setup.is_polled();
        for (place, request) in queue.queued(queue.head(), if is_polled { u32::MAX } else { count })
        {
            // SAFETY: the caller's contract.
            if !is_polled && unsafe { control_epoll(&request) } {
                let (flags, user_data) = (request.flags, request.user_data);
                queue.replace(place, Request { flags, user_data, fd: -1, ..Request::default() });
            } else {
                heed(&request);
            }
        }
    });
}

/// Returns whether the request has been carried out, and so must become a no-op. One that fails is
/// left for the kernel to refuse again.
unsafe fn control_epoll(request: &Request) -> bool {
    let (fd, event) = (request.offset as RawFd, request.address as *mut epoll_event);
    Operation::of(request) == Operation::ControlsEpoll
        && table::usage(fd) != Use::Foreign
        // SAFETY: the caller's contract.
        && unsafe { waiting::control_epoll(request.fd, request.length as c_int, fd, event) } == Ok(Some(0))
}

fn heed(request: &Request) {
    const SPLICE_FROM_FIXED_FILE: u32 = 1 << 31;
    let operation = Operation::of(request);
    let (fd, is_fixed) = match operation {
        Operation::Harmless | Operation::ControlsEpoll => return,
        Operation::Splices => {
            (request.splice_source, request.operation_flags & SPLICE_FROM_FIXED_FILE != 0)
        }
        _ => (request.fd, request.flags & FIXED_FILE != 0),
    };
    match (operation, table::usage(fd)) {
        _ if is_fixed => udp::note_opaque_ring(Runtime::get()),
        (Operation::WaitsOnEpoll, _) => udp::note_opaque_ring(Runtime::get()),
        (Operation::Closes, _) => files::forget(fd),
        (_, Use::Epoll | Use::RoutedEpoll) => Epoll::note_nested(fd),
        (_, Use::Foreign | Use::Ring) => {}
        (Operation::Alters, _) => {
            control::apply_changes(fd, Changes::UNSEEN_READER.union(Changes::KERNEL_SENDS));
        }
        _ if files::socket(fd)
            .is_some_and(|socket| socket.udp().is_some_and(Udp::has_unseen_reader)) => {}
        _ => control::apply_changes(fd, Changes::UNSEEN_READER),
    }
}
