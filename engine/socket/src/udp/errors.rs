//! Errors stay with the kernel socket. The inbox remembers when one is likely, so that routed calls
//! ask only then.

use keelgram_sys::clock::Tick;
use keelgram_sys::{diag, raw};

use crate::routes::Target;
use crate::{Opt, Socket, registry};

impl Socket {
    /// `POLLERR` and `POLLHUP`, which Linux reports along with any event.
    #[inline(always)]
    pub fn kernel_conditions(&self) -> i16 {
        if !self.inbox.is(Opt::MayHaveError) && !self.inbox.is(Opt::ReadShut) {
            return 0;
        }
        self.with_descriptor(|fd| raw::events_now(fd, 0)).unwrap_or(0)
    }

    /// A number that changes with each refusal. That is an edge for `epoll`, even once the program has
    /// taken the error.
    #[inline(always)]
    pub fn errors(&self) -> u64 {
        self.inbox.option(Opt::Errors)
    }

    pub(super) fn hears_errors(&self) -> bool {
        let wants_errors = self.inbox.is(Opt::RecvErr) || self.inbox.is(Opt::RecvErr6);
        wants_errors || self.inbox.names().peer.is_some()
    }

    /// The kernel is about to refuse a datagram to `target`. It tells the socket that would get a
    /// reply, which may be another one if this one shares its port.
    #[cold]
    pub(super) fn expect_refusal(&self, target: &Target) {
        let route = self.route(target, Tick::now());
        if let Ok(Some(found)) =
            diag::udp_receiver(target.destination, route.source, route.interface)
            && let Some(told) = registry::by_cookie(found.cookie)
            && told.hears_errors()
        {
            told.inbox.set_option(Opt::MayHaveError, true);
            told.inbox.set_option(Opt::Errors, told.errors().wrapping_add(1));
            if told.has_input() {
                told.wake();
            }
        }
    }
}
