//! Takes the discovery port back from an engine that does not read it.
//!
//! The port's newest binder gets every query. If that process is stopped, other hosts can find no
//! socket on this one until another engine binds the port again.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use keelgram_ops::settings;
use keelgram_sys::background::{self, Handle, Next, Task};
use keelgram_sys::diag::{self, Found};
use keelgram_sys::lock::Lock;

use crate::shared_port::SharedPort;
use crate::{Net, Sockets};

/// The least time between two checks.
pub const INTERVAL: Duration = Duration::from_secs(1);
/// How long queries must lie unread.
const GRACE: Duration = Duration::from_millis(50);
const LOOPBACK_INTERFACE: u32 = 1;

pub struct Takeover<S: Sockets> {
    task: Handle,
    check: Arc<Check<S>>,
}

struct Check<S: Sockets> {
    net: &'static Net<S>,
    repeats: AtomicBool,
    /// The holder that had unread queries a moment ago.
    suspect: Lock<Option<Found>>,
}

impl<S: Sockets> Takeover<S> {
    pub fn new(net: &'static Net<S>) -> io::Result<Self> {
        let check =
            Arc::new(Check { net, repeats: AtomicBool::new(false), suspect: Lock::default() });
        Ok(Self { task: background::start(check.clone(), None)?, check })
    }

    /// A datagram has come through the kernel, perhaps because its sender got no answer.
    pub fn check_now(&self) {
        self.task.wake_at(Instant::now());
    }

    /// An RDS sender that gets no answer leaves no such sign.
    pub fn check_regularly(&self) {
        if !self.check.repeats.swap(true, Relaxed) {
            self.task.wake_at(Instant::now() + INTERVAL);
        }
    }
}

impl<S: Sockets> Task for Check<S> {
    fn run(&self, now: Instant) -> Next {
        let holder = port_holder().filter(|holder| holder.unread_bytes > 0);
        let mut suspect = self.suspect.lock();
        match (suspect.take(), holder) {
            (None, Some(_)) => {
                *suspect = holder;
                return Next { watch: false, at: Some(now + GRACE) };
            }
            (Some(then), Some(now))
                if now.cookie == then.cookie && now.unread_bytes >= then.unread_bytes =>
            {
                take_over_from(self.net, now);
            }
            _ => {}
        }
        Next { watch: false, at: self.repeats.load(Relaxed).then(|| now + INTERVAL) }
    }
}

fn port_holder() -> Option<Found> {
    let port = SocketAddr::from((Ipv4Addr::LOCALHOST, settings::get().discovery_port));
    diag::udp_receiver(port, port, LOOPBACK_INTERFACE).ok()?
}

fn take_over_from<S: Sockets>(net: &'static Net<S>, holder: Found) {
    let own = net.with_driver(|driver| driver.shared_port.as_ref().map(SharedPort::cookie));
    if own.flatten().is_some_and(|own| own != holder.cookie)
        && let Ok(port) = SharedPort::open(net)
    {
        tracing::info!("took the discovery port from a process that does not read it");
        net.with_driver(|driver| driver.shared_port.replace(port));
    }
}
