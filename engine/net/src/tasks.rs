//! The driver's work on the background thread.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_sys::background::{self, Handle, Next, Task};
use keelgram_sys::lock::Lock;
use keelgram_sys::throttled;

use crate::driver::Driver;
use crate::link::rails::Interfaces;
use crate::link::{LinkKind, Manager};
use crate::{Net, Sockets};

/// How soon addresses that could not be read are tried again: the kernel announces a change once.
const REREAD_PAUSE: Duration = Duration::from_millis(250);
/// Nobody waits for an early flow's grant, and its proof is read along with its first datagram. So
/// while such flows keep coming, they need not each wake this thread.
const EARLY_FLOW_PAUSE: Duration = Duration::from_millis(1);

/// What a task waits on.
pub enum Job {
    /// Packets, and all of the endpoint's timers.
    Data,
    Service(LinkKind, Option<Lock<Box<dyn Manager>>>),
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

impl<S: Sockets> DriverTask<S> {
    /// The kernel is asked with no lock held.
    fn changed_interfaces(&self) -> Option<io::Result<Interfaces>> {
        let is_stale = matches!(self.job, Job::Interfaces)
            && self.net.with_driver(Driver::is_network_stale)?;
        let complain = |error: &_| throttled!(warn, "cannot read the host's addresses: {error}");
        is_stale.then(|| Interfaces::read().inspect_err(complain))
    }

    /// Returns when the link's manager next needs to run.
    fn run_manager(&self, now: Instant) -> Option<Instant> {
        let Job::Service(kind, Some(manager)) = &self.job else { return None };
        manager.lock().run(now, &|work| {
            self.net.with_driver(|driver| {
                driver.with_link(*kind, &mut *work);
                driver.flush();
            });
        })
    }
}

impl<S: Sockets> Task for DriverTask<S> {
    fn run(&self, now: Instant) -> Next {
        self.net.await_start();
        let (interfaces, managed) = (self.changed_interfaces(), self.run_manager(now));
        let next = self.net.with_driver(|driver| {
            let (mut watch, mut at) = (true, None);
            match self.job {
                Job::Data => return driver.run_in_background(),
                Job::Service(kind, _) => at = driver.service(kind).into_iter().chain(managed).min(),
                Job::PrivatePort => {
                    driver.read_private_port();
                    if driver.take_early_flows() {
                        (watch, at) = (false, Some(now + EARLY_FLOW_PAUSE));
                    }
                }
                Job::Interfaces => match &interfaces {
                    Some(Ok(interfaces)) => driver.set_interfaces(interfaces),
                    Some(Err(_)) => at = Some(now + REREAD_PAUSE),
                    None => {}
                },
            }
            driver.endpoint.handle_timers();
            driver.flush();
            Next { watch, at }
        });
        next.unwrap_or_default()
    }
}
