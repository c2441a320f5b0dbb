//! The driver's work on the background thread.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use crate::background::{self, Handle, Next, Task};
use crate::link::LinkKind;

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
    pub fn start(self, fd: BorrowedFd<'_>) -> io::Result<Handle> {
        let handle = background::start(Arc::new(self), Some(fd))?;
        handle.wake_at(Instant::now());
        Ok(handle)
    }
}

impl Task for Duty {
    fn run(&self, _: Instant) -> Next {
        let next = super::with_driver(|driver| {
            let mut at = None;
            match *self {
                Self::Data => return driver.run_in_background(),
                Self::Service(kind) => at = driver.service(kind),
                Self::PrivatePort => driver.read_private_port(),
                Self::Interfaces => at = driver.follow_interfaces(),
            }
            driver.endpoint.handle_timers();
            driver.settle();
            Next { watch: true, at }
        });
        next.unwrap_or_default()
    }
}
