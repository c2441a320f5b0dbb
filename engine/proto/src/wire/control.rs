//! The packets of a control channel.

use std::net::{IpAddr, SocketAddr};

use super::discovery::Body;
use super::greeting::Cause;
use super::{Encoded, Field, Listener, record, tagged};
use crate::datagram::Kind;

/// A keyed digest of a handshake.
pub type Signature = [u8; 32];

record! {
    /// A port in one of the two port spaces.
    #[derive(Copy, PartialOrd, Ord)]
    Port {
        kind: Kind,
        number: u16,
    }
}

record! {
    Hello {
        /// The address and private port for which the callee issued its ticket.
        caller: SocketAddr,
        callee: IpAddr,
        /// One more than that of the connection which this one replaces.
        epoch: u32,
        /// Whether the caller is the side that returns the session to its best path.
        leads: bool,
        /// Whether this is such a return, and not a reconnect.
        is_return: bool,
    }
}

/// What an endpoint understands beyond the first release. It is one byte after `Resume`, where that
/// release ignores it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features(u8);

impl Features {
    const EARLY_FLOWS: u8 = 1;
    const OWN: Self = Self(Self::EARLY_FLOWS);

    /// `rest` is what follows a `Resume`.
    pub fn after_resume(rest: &[u8]) -> Self {
        Self(rest.first().copied().unwrap_or(0))
    }

    /// Whether it knows `EarlyProof` and `EarlyOpen`.
    pub fn has_early_flows(self) -> bool {
        self.0 & Self::EARLY_FLOWS != 0
    }
}

impl Control {
    pub fn to_packet(&self) -> Encoded {
        let mut packet = self.encode();
        if matches!(self, Self::Resume { .. }) {
            Features::OWN.0.put(&mut packet);
        }
        packet
    }
}

tagged! {
    Control {
        1 => Hello { hello: Hello, signature: Signature },
        2 => Welcome { signature: Signature },
        3 => Refuse { cause: Cause },
        /// Ends the replay of stalls that starts a connection, and lets data flow. It acknowledges
        /// `packets` of the earlier `connection`.
        4 => Resume { connection: u64, packets: u64, segment_bytes: u32 },
        5 => Listeners { listeners: Vec<Listener> },
        6 => Stall { port: Port },
        7 => Unstall { port: Port },
        8 => StallPorts,
        9 => UnstallPorts,
        /// Nothing of `flow` was or will be delivered from this data packet to its next `Open`.
        10 => Bounce { flow: u64, packet: u64, cause: Bounce },
        /// Answers the oldest `Bounce`, so that acknowledgements may pass it.
        11 => Noted,
        /// The sender wants heartbeats on an idle session no closer than this.
        12 => Pace { milliseconds: u32 },
        /// The session is over, and no data packet after these was delivered.
        13 => Close { packets: u64 },
        /// A message of discovery, for when the session's own addresses do not reach each other.
        14 => Detour { nonce: u64, body: Body },
    }
}

tagged! {
    #[derive(Copy)]
    Bounce {
        /// There is no room. Resend when the port is not stalled.
        1 => Full,
        /// This endpoint does not serve the socket. Ask again who does.
        2 => Moved,
        /// The session has too many flows.
        3 => FlowLimit,
        /// The proof of an `EarlyOpen` has not come. Open the flow again once it is granted.
        4 => Unproved,
    }
}
