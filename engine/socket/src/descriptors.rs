//! The program's descriptors for a socket, and letting go of the last one.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use keelgram_proto::Kind;
use keelgram_sys::background::Handle;
use keelgram_sys::fd::{Fork, PrivateFd, borrow};

use crate::runtime::net;
use crate::{Socket, registry};

/// Its lock keeps the program from closing a descriptor that another thread is borrowing.
#[derive(Default)]
pub(crate) struct Holding {
    descriptors: Vec<RawFd>,
    /// Keeps an `AF_RDS` door open for a new holder that has yet to claim the inbox.
    escrow: Option<PrivateFd>,
    pub(crate) doorman: Option<Handle>,
    pub(crate) signaller: Option<Handle>,
    pub(crate) absorber: Option<Handle>,
}

impl Holding {
    pub(crate) fn any(&self) -> Option<RawFd> {
        self.descriptors.first().copied().or(self.escrow.as_ref().map(PrivateFd::as_raw_fd))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.descriptors.is_empty()
    }
}

impl Socket {
    pub fn add_descriptor(&self, fd: RawFd) {
        self.holding.lock().descriptors.push(fd);
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        self.holding.lock().descriptors.clone()
    }

    /// False once another thread has closed `fd`, whose number may by now name something else.
    pub fn has_descriptor(&self, fd: RawFd) -> bool {
        self.holding.lock().descriptors.contains(&fd)
    }

    /// Borrows one of the program's descriptors, outside any call of the program's.
    pub(crate) fn with_descriptor<R>(&self, work: impl FnOnce(RawFd) -> R) -> Option<R> {
        self.holding.lock().any().map(work)
    }

    /// Runs `close`, which ends the descriptor `fd`.
    pub fn release<R>(self: &Arc<Self>, fd: RawFd, close: impl FnOnce() -> R) -> R {
        if self.holding.lock().descriptors == [fd] {
            net().closing(self.cookie);
        }
        let mut holding = self.holding.lock();
        holding.descriptors.retain(|&held| held != fd);
        let is_last = holding.descriptors.is_empty();
        let is_lent = self.duties.is_lent();
        // It may be watching this very descriptor.
        if holding.absorber.take().is_some() {
            self.duties.review();
        }
        if self.kind() == Kind::Rds {
            // The doorman may be watching this very descriptor.
            holding.doorman = None;
            self.duties.review();
            if is_last && is_lent {
                holding.escrow = PrivateFd::duplicate(borrow(fd), Fork::Close).ok();
            }
        }
        // Nobody can borrow `fd` now, and `close` may be `fclose`, which frees.
        drop(holding);
        let result = close();
        if is_last && !is_lent {
            self.retire();
        } else {
            self.take_up_duties();
            self.watch_loan();
        }
        result
    }

    /// Lets go of a socket that has no descriptor here. Other processes may still hold it.
    pub(crate) fn retire(&self) {
        let mut holding = self.holding.lock();
        if holding.is_empty() {
            holding.doorman = None;
            holding.signaller = None;
            holding.escrow = None;
            drop(holding);
            registry::remove(self);
            self.inbox.unsettle_routes();
            *self.sending.lock() = Default::default();
        }
    }
}
