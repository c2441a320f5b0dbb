//! Options, kept in the inbox so that a change by one holder reaches the others.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use crate::Store;

/// One word of shared state. The order is part of the inbox's format: add at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opt {
    Nonblocking,
    /// Nanoseconds, or 0 for none.
    ReceiveTimeout,
    SendTimeout,
    IsV6,
    V6Only,
    Tos,
    Ttl,
    TrafficClass,
    Hops,
    Device,
    Cork,
    Segment,
    /// A set of `Report` bits.
    Reports,
    RecvErr,
    RecvErr6,
    ReceiveBuffer,
    SendBuffer,
    /// Only the kernel can send as this socket asks.
    KernelSends,
    /// The user who created the socket.
    Owner,
    /// Every holder answers the door from its background thread.
    Served,
    /// The door listens.
    Open,
    Async,
    /// The `AF_RDS` transport plus one, or 0.
    Transport,
    CongestionMonitor,
    HasSent,
    /// The `AF_RDS` socket's latest destination on this host.
    LastPeerHigh,
    LastPeerLow,
    MtuDiscovery,
    MtuDiscovery6,
    DontFragment,
    /// The program has used `SIOCGSTAMP`.
    AsksForStamps,
    /// Counts changes to the names and to the other options.
    Revision,
    /// The kernel socket may hold an error from an earlier send.
    MayHaveError,
    ReadShut,
    /// Counts the refusals that the kernel socket has been told of.
    Errors,
    /// Random once a session has needed them, and 0 until then.
    SecretHigh,
    SecretLow,
    /// io_uring may read the socket.
    UnseenReader,
    ReusesPort,
    /// A program chooses among the sockets that share its port.
    Steered,
    /// `IPV6_MTU` is set, to a value that Linux does not give back.
    HasOwnMtu = 47,
}

impl Store {
    #[inline(always)]
    pub fn option(&self, option: Opt) -> u64 {
        self.header().socket.options[option as usize].load(Relaxed)
    }

    #[inline(always)]
    pub fn is(&self, option: Opt) -> bool {
        self.option(option) != 0
    }

    pub fn set_option(&self, option: Opt, value: impl Into<u64>) {
        self.header().socket.options[option as usize].store(value.into(), Relaxed);
        self.revise();
    }

    pub(crate) fn revise(&self) {
        self.header().socket.options[Opt::Revision as usize].fetch_add(1, Release);
    }

    pub fn timeout(&self, option: Opt) -> Option<Duration> {
        Some(Duration::from_nanos(self.option(option))).filter(|timeout| !timeout.is_zero())
    }

    pub fn transport(&self) -> Option<u64> {
        self.option(Opt::Transport).checked_sub(1)
    }
}
