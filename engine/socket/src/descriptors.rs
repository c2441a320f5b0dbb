//! The program's descriptors for a socket, and letting go of the last one.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use keelgram_proto::Kind;
use keelgram_shm::Inbox;
use keelgram_sys::fd::{Fork, PrivateFd, borrow};
use keelgram_sys::lock::Freeze;

use crate::Socket;
use crate::runtime::order::{Guard, Rank, Ranked};
use crate::service::Tasks;

/// The lock keeps the program from closing a descriptor that another thread is borrowing.
pub(crate) struct DescriptorsState(Ranked<Held>);

impl DescriptorsState {
    pub fn new(fd: RawFd) -> Self {
        Self(Ranked::new(Rank::Descriptors, Held { descriptors: vec![fd], ..Held::default() }))
    }

    pub fn fork_lock(&self) -> &dyn Freeze {
        self.0.fork_lock()
    }
}

#[derive(Default)]
pub(crate) struct Held {
    descriptors: Vec<RawFd>,
    /// Keeps an `AF_RDS` door open for a new holder that has yet to claim the inbox.
    escrow: Option<PrivateFd>,
    /// They may watch one of the descriptors, and so must stop before it is closed.
    tasks: Tasks,
}

impl Held {
    pub(crate) fn tasks(&mut self) -> &mut Tasks {
        &mut self.tasks
    }

    pub(crate) fn any(&self) -> Option<RawFd> {
        self.descriptors.first().copied().or(self.escrow.as_ref().map(PrivateFd::as_raw_fd))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.descriptors.is_empty()
    }
}

/// The program's descriptors for one socket.
#[derive(Clone, Copy)]
pub struct Descriptors<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a DescriptorsState,
}

impl<'a> Descriptors<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a DescriptorsState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    pub fn add(self, fd: RawFd) {
        self.state.0.lock().descriptors.push(fd);
    }

    pub fn list(self) -> Vec<RawFd> {
        self.state.0.lock().descriptors.clone()
    }

    /// False once another thread has closed `fd`, whose number may by now name something else.
    pub fn contains(self, fd: RawFd) -> bool {
        self.state.0.lock().descriptors.contains(&fd)
    }

    /// Borrows one of the program's descriptors, outside any call of the program's.
    pub(crate) fn with_any<R>(self, work: impl FnOnce(RawFd) -> R) -> Option<R> {
        self.state.0.lock().any().map(work)
    }

    /// Runs `close`, which ends the descriptor `fd`.
    pub fn release<R>(self, fd: RawFd, close: impl FnOnce() -> R) -> R {
        if self.state.0.lock().descriptors == [fd] {
            self.socket.runtime().multicast().closing(self.socket);
            self.socket.net().closing(self.socket.cookie());
        }
        let mut held = self.state.0.lock();
        held.descriptors.retain(|&it| it != fd);
        let is_last = held.descriptors.is_empty();
        let is_lent = self.socket.handover().is_pending();
        // It may be watching this very descriptor.
        if held.tasks.stop_absorber() {
            self.socket.service().mark_stale();
        }
        if self.socket.kind() == Kind::Rds {
            // The door task may be watching this very descriptor.
            held.tasks.stop_door_task();
            self.socket.service().mark_stale();
            if is_last && is_lent {
                held.escrow = PrivateFd::duplicate(borrow(fd), Fork::Close).ok();
            }
        }
        // Nobody can borrow `fd` now, and `close` may be `fclose`, which frees.
        drop(held);
        let result = close();
        if is_last && !is_lent {
            self.retire();
        } else {
            self.socket.service().ensure_tasks();
            self.socket.service().watch_handover();
        }
        result
    }

    /// For a socket of the library's own, whose one descriptor may move or close without a hook.
    pub(crate) fn replace_all(self, fd: Option<RawFd>) {
        self.state.0.lock().descriptors = fd.into_iter().collect();
    }

    pub(crate) fn abandon(self) {
        self.replace_all(None);
        self.retire();
    }

    /// Lets go of a socket that has no descriptor here. Other processes may still hold it.
    pub(crate) fn retire(self) {
        let mut held = self.state.0.lock();
        if held.is_empty() {
            held.tasks = Tasks::default();
            held.escrow = None;
            drop(held);
            self.socket.runtime().registry().remove(self.socket);
            self.inbox.invalidate_routes();
            self.socket.rings().close();
            self.socket.sender().reset();
            self.socket.blocked().clear();
        }
    }

    /// Whether this process has closed its last one.
    pub(crate) fn is_closed(self) -> bool {
        self.state.0.lock().is_empty()
    }

    pub(crate) fn lock(self) -> Guard<'a, Held> {
        self.state.0.lock()
    }
}
