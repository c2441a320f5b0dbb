//! What the protocol counts. The host decides where each count is shown.

use crate::link::LinkKind;
use crate::reason::{Fallback, Loss, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Metric {
    /// Datagrams that a peer has acknowledged.
    Sent(LinkKind),
    SentBytes,
    /// Queued datagrams that went through the kernel after all.
    FellBack(Fallback),
    Lost(Loss),
    Refused(Refusal),
    RefusedByPeer,
    Malformed,

    Segments,
    Acks,
    Resent,
    Duplicates,
    Bounces,
    Heartbeats,
    DiscoveryMessages,
    Pings,

    StallsSent,
    UnstallsSent,
    StallsReceived,
    UnstallsReceived,
    StallsRepeated,
    MemoryShortages,

    SessionsOpened,
    SessionsClosed,
    FailedConnections,
    Failovers,
    Failbacks,
}
