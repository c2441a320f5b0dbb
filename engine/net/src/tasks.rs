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
pub enum Job {
    /// Packets, and all of the endpoint's timers.
    Data,
    Service(LinkKind),
    PrivatePort,
    Interfaces,
}

impl Job {
    pub fn start<S: Sockets>(self, net: &'static Net<S>, fd: BorrowedFd<'_>) -> io::Result<Handle> {
        let handle = background::start(Arc::new(DriverTask { net, job: self }), Some(fd))?;
        handle.wake_at(Instant::now());
        Ok(handle)
    }
}

struct DriverTask<S: Sockets> {
    net: &'static Net<S>,
    job: Job,
}

impl<S: Sockets> Task for DriverTask<S> {
    fn run(&self, _: Instant) -> Next {
        let next = self.net.with_driver(|driver| {
            let mut at = None;
            match self.job {
                Job::Data => return driver.run_in_background(),
                Job::Service(kind) => at = driver.service(kind),
                Job::PrivatePort => driver.read_private_port(),
                Job::Interfaces => at = driver.follow_interfaces(),
            }
            driver.endpoint.handle_timers();
            driver.flush();
            Next { watch: true, at }
        });
        next.unwrap_or_default()
    }
}
