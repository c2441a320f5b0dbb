//! What a lower layer has to tell a higher one.

use super::{FlowId, SessionId};
use crate::datagram::Envelope;
use crate::wire::discovery::Message;

#[derive(Debug)]
pub(crate) enum Event {
    Session(SessionId, SessionEvent),
    /// The session has adopted a connection.
    Connected(SessionId),
    /// The session is over, and must be removed.
    Closed(SessionId, Closure),
    /// A message of discovery has come on the session's control channel.
    Detour(SessionId, Message),
    /// The peer no longer serves the flow's socket.
    Moved(FlowId),
    /// The flow was opened early, and its proof has not reached the peer.
    Unproved(FlowId),
    /// The peer has too many flows to take this one.
    OverFlowLimit(FlowId),
    /// An RDS message has come to port 0.
    Ping(Envelope),
    /// Memory for reassembly has run short, or has recovered.
    ReassemblyMemoryChanged,
}

/// News that concerns all the flows that a session sends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SessionEvent {
    /// Data may flow.
    Up,
    /// Reconnecting takes so long that the links may be blocked.
    Slow,
    /// On one path, the peer's host says that nobody listens.
    ListenerLost,
    /// Every path has been tried once more, in vain.
    RoundFailed {
        is_first_connection: bool,
        was_slow: bool,
    },
    Unusable(Verdict),
}

/// Why the links to a peer are of no use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The peer answers over plain UDP, and no channel opens.
    Blocked,
    /// Connections open, and then carry no datagram.
    Fruitless { is_repeat: bool },
}

/// Why a session ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closure {
    /// This end has no more use for it.
    Local,
    /// The peer closed it, and said exactly what it had delivered.
    ByPeer,
    /// The peer will not have a session with this endpoint.
    Refused,
    /// On every path, the peer's host says that nobody listens.
    NoListener,
    Violation,
}
