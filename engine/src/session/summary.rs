//! What an engine shows of itself.

use std::net::IpAddr;

use super::engine::Engine;
use super::host::Host;
use super::paths::Path;
use super::state::Totals;
use crate::envelope::Kind;
use crate::link::ChannelId;
use crate::stats::messages::MessageRow;

/// A session, for an operator.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub address: IpAddr,
    pub peer: IpAddr,
    /// `None` while there is no connection.
    pub path: Option<Path>,
    pub data: Option<ChannelId>,
    pub totals: Totals,
    pub unacknowledged: u64,
    pub remote_stalls: usize,
}

impl<H: Host> Engine<H> {
    pub fn summaries(&self) -> impl Iterator<Item = Summary> {
        self.sessions.values().map(|session| {
            let flows = session.flows.iter().filter_map(|id| self.flows.get(*id));
            Summary {
                address: session.address,
                peer: session.peer.address,
                path: session.connection.as_ref().map(|connection| connection.path),
                data: session.connection.as_ref().map(|connection| connection.data),
                totals: session.totals,
                unacknowledged: flows.map(|flow| flow.queue.last() + 1 - flow.queue.first()).sum(),
                remote_stalls: session.remote_stalls.len(),
            }
        })
    }

    /// Datagrams that have arrived in part.
    pub fn partial_datagrams(&self) -> usize {
        self.reassembly.datagrams
    }

    pub fn unacknowledged_rds_messages(&self) -> impl Iterator<Item = MessageRow> {
        self.flows.values().filter(|flow| flow.ends.kind == Kind::Rds).flat_map(|flow| {
            (flow.queue.first()..).map_while(|sequence| {
                Some(MessageRow {
                    source: flow.ends.source,
                    destination: flow.ends.destination,
                    sequence,
                    bytes: flow.queue.get(sequence)?.length,
                    was_sent: sequence <= flow.cursor.sent.max(flow.doubtful),
                })
            })
        })
    }
}
