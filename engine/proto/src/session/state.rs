//! Whether a session has a connection. `docs/protocol.md` has the transitions.

use std::collections::BTreeSet;

use super::connection::Connection;
use super::reconnect::Reconnect;
use crate::wire::control::Port;

pub(super) enum State {
    /// There is no connection, and no flow needs one.
    Down,
    Reconnecting(Reconnect),
    /// The peer is naming its stalled ports, which are gathered here until its `Resume`.
    Resuming(Connection, BTreeSet<Port>),
    Up(Connection),
}

impl State {
    #[inline]
    pub(super) fn connection(&self) -> Option<&Connection> {
        match self {
            Self::Resuming(connection, _) | Self::Up(connection) => Some(connection),
            Self::Down | Self::Reconnecting(_) => None,
        }
    }

    #[inline]
    pub(super) fn connection_mut(&mut self) -> Option<&mut Connection> {
        match self {
            Self::Resuming(connection, _) | Self::Up(connection) => Some(connection),
            Self::Down | Self::Reconnecting(_) => None,
        }
    }
}
