//! Why a datagram or a peer did not get what it asked for.

/// Why a UDP datagram goes through the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Fallback {
    /// Nobody holds the destination port.
    NoSocket,
    /// The receiver does not have the library.
    NoEngine,
    /// The receiver reads its socket where the library cannot see.
    ReaderUnseen,
    /// One end could not prove that it holds its port.
    Untrusted,
    NotAPeer,
    NoLink,
    /// The peer refused the session.
    Refused,
    /// Descriptors, memory or threads are short.
    Resources,
    /// A filter or an option needs the kernel.
    Unsupported,
}

/// Why a datagram that a send accepted never arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Loss {
    NoSocket,
    /// The receiver died. The datagram may have arrived first.
    PeerDied,
    /// The reader took nothing for the stall timeout.
    StallTimeout,
    /// The sender left, and could wait no longer for the acknowledgement.
    Linger,
    Untrusted,
    Cancelled,
    /// No link could carry it, and neither could the kernel.
    NoLink,
    /// The socket was full, and sends to its port never wait.
    NoWait,
    /// The socket was full, and its only reader was the one sending.
    OwnSocket,
    /// A sender left more at the door than the inbox holds.
    NoRoom,
    /// It was routed to a socket that io_uring then read, and could not be handed to the kernel.
    ReaderUnseen,
    /// The socket's only holder was exiting.
    Exiting,
}

/// Why this endpoint turned a peer away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Refusal {
    Version,
    Key,
    NotAPeer,
    SessionLimit,
    HandshakeLimit,
    DiscoveryRate,
    FlowLimit,
    /// There is no memory to reassemble a datagram.
    Reassembly,
}

/// Why a send does not take a datagram. An endpoint gives only the first three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendError {
    /// The destination port is stalled.
    Stalled,
    /// Too much is unacknowledged.
    QueueFull,
    /// No link can carry it. RDS, which has no kernel socket, fails or drops it instead.
    Kernel(Fallback),
    /// The sender's own socket is full of this destination's replies.
    HeldBack,
    /// It is the kernel's to send or to refuse, as a broadcast is.
    Unrouted,
    /// The path takes the segments of a joined send only one by one.
    Segmented,
}
