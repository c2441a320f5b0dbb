//! The driver's work on the background thread.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use keelgram_sys::background::{self, Handle, Next, Task};

use crate::link::LinkKind;
use crate::{Net, Sockets};

/// What a task waits on.
#[derive(Clone, Copy)]
pub enum Duty {
    /// Packets, and all of the engine's timers.
    Data,
    Service(LinkKind),
    PrivatePort,
    Interfaces,
}

impl Duty {
    pub fn start<S: Sockets>(self, net: &'static Net<S>, fd: BorrowedFd<'_>) -> io::Result<Handle> {
        let handle = background::start(Arc::new(Assignment { net, duty: self }), Some(fd))?;
        handle.wake_at(Instant::now());
        Ok(handle)
    }
}

struct Assignment<S: Sockets> {
    net: &'static Net<S>,
    duty: Duty,
}

impl<S: Sockets> Task for Assignment<S> {
    fn run(&self, _: Instant) -> Next {
        let next = self.net.with_driver(|driver| {
            let mut at = None;
            match self.duty {
                Duty::Data => return driver.run_in_background(),
                Duty::Service(kind) => at = driver.service(kind),
                Duty::PrivatePort => driver.read_private_port(),
                Duty::Interfaces => at = driver.follow_interfaces(),
            }
            driver.endpoint.handle_timers();
            driver.settle();
            Next { watch: true, at }
        });
        next.unwrap_or_default()
    }
}
