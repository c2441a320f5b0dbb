//! Where on this host a datagram from another would land. Finding out takes slow calls.

use std::cell::Cell;
use std::net::IpAddr;
use std::time::Duration;

use keelgram_proto::{Envelope, FlowAddrs, Kind};
use keelgram_sys::clock::Tick;
use keelgram_sys::{diag, route, sockaddr};

use crate::Runtime;
use crate::door::DoorName;
use crate::door::client::DoorAddress;

/// The kernel's last few answers to one kind of question, newest first.
struct LastAnswers<Q, A, const N: usize>(Cell<[Option<(Q, A, Tick)>; N]>);

impl<Q: Copy + PartialEq, A: Copy, const N: usize> LastAnswers<Q, A, N> {
    /// Also says when it was asked for. One that is older than `life` is asked for again.
    fn get(
        &self,
        question: Q,
        life: Duration,
        ask: impl FnOnce() -> Option<A>,
    ) -> Option<(A, Tick)> {
        let (mut kept, now) = (self.0.get(), Tick::now());
        let mut fresh = kept.into_iter().flatten().filter(|it| now.since(it.2) <= life);
        if let Some((_, answer, at)) = fresh.find(|it| it.0 == question) {
            return Some((answer, at));
        }
        let answer = ask()?;
        kept.rotate_right(1);
        kept[0] = Some((question, answer, now));
        self.0.set(kept);
        Some((answer, now))
    }
}

thread_local! {
    static INTERFACES: LastAnswers<(IpAddr, u32), u32, 4> =
        const { LastAnswers(Cell::new([None; 4])) };
    /// With the process's count of bindings. A new flow is looked up for its proof, and again for
    /// its first datagram.
    static DOORS: LastAnswers<(FlowAddrs, u32), DoorAddress, 1> =
        const { LastAnswers(Cell::new([None])) };
}

pub(crate) struct Place {
    pub envelope: Envelope,
    /// The one that has the destination address.
    pub interface: u32,
    pub found_interface_at: Tick,
    pub door: DoorAddress,
    pub found_door_at: Tick,
    /// The process's count of them, from before the kernel was asked.
    pub bindings: u32,
}

impl Place {
    pub fn find(runtime: &Runtime, envelope: &Envelope) -> Option<Self> {
        let (address, scope) = (envelope.destination.ip(), sockaddr::scope(envelope.destination));
        let (interface, found_interface_at) = INTERFACES.with(|last| {
            last.get((address, scope), route::TABLE_LIFE / 2, || {
                route::local_interface(address, scope)
            })
        })?;
        let bindings = runtime.bindings();
        let (door, found_door_at) = DOORS.with(|last| {
            last.get((FlowAddrs::of(envelope), bindings), Duration::ZERO, || {
                door_on(interface, envelope)
            })
        })?;
        Some(Self {
            envelope: *envelope,
            interface,
            found_interface_at,
            door,
            found_door_at,
            bindings,
        })
    }

    /// Whether any process has a socket there. Every RDS address has a door's name.
    pub fn is_held(&self) -> bool {
        self.envelope.kind == Kind::Udp || self.door.name.connect().is_ok()
    }
}

/// The kernel's own demultiplexing.
fn door_on(interface: u32, envelope: &Envelope) -> Option<DoorAddress> {
    let Envelope { source, destination, .. } = *envelope;
    Some(match envelope.kind {
        Kind::Rds => DoorAddress { name: DoorName::Rds(destination), owner: None },
        Kind::Udp => {
            let found = diag::udp_receiver(source, destination, interface).ok()??;
            DoorAddress { name: DoorName::Udp(found.cookie), owner: Some(found.user) }
        }
    })
}
