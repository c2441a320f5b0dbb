//! The sockets on this host that might hear a feed. The kernel walks its whole table to say.

use keelgram_proto::group::Channel;
use keelgram_sys::clock::Tick;
use keelgram_sys::diag::{self, Found};

use crate::Runtime;

/// A moment, as finely as it matters to who hears a group.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub tick: Tick,
    /// The process's count of them.
    pub bindings: u32,
}

impl Stamp {
    pub fn now(runtime: &Runtime) -> Self {
        Self { tick: Tick::now(), bindings: runtime.bindings() }
    }
}

pub(super) struct Census {
    pub stamp: Stamp,
    /// `None` if the kernel will not say.
    sockets: Option<Vec<Found>>,
}

impl Census {
    pub fn take(runtime: &Runtime, Channel { group, interface, .. }: Channel) -> Self {
        let stamp = Stamp::now(runtime);
        Self { stamp, sockets: diag::udp_listeners(group, interface).ok() }
    }

    /// Whether it has every socket that was there by `moment`.
    pub fn covers(&self, moment: Stamp) -> bool {
        self.stamp.tick.0 >= moment.tick.0
            && self.stamp.bindings.wrapping_sub(moment.bindings) as i32 >= 0
    }

    pub fn find(&self, cookie: u64) -> Option<&Found> {
        self.sockets.iter().flatten().find(|found| found.cookie == cookie)
    }

    pub fn may_have(&self, cookie: u64) -> bool {
        self.sockets.is_none() || self.find(cookie).is_some()
    }

    /// Whether it is known to have no socket but such.
    pub fn has_only(&self, is_such: impl Fn(u64) -> bool) -> bool {
        self.sockets.as_ref().is_some_and(|all| all.iter().all(|found| is_such(found.cookie)))
    }
}
