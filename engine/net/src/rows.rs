//! Shows the sessions and their queues to `keelgram stat` and `RDS_INFO`.

use std::time::{Duration, Instant};

use keelgram_ops::stats::messages::{self, MessageRow};
use keelgram_ops::stats::sessions::{self, SessionRow};
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::Endpoint;
use keelgram_sys::lock::Lock;

use crate::Sockets;
use crate::host::Process;
use crate::link_set::LinkSet;
use crate::shards::MAX_SHARDS;

/// How far the rows may lag while traffic flows.
const LAG: Duration = Duration::from_millis(100);
/// Or this for each row, so that publishing takes a fixed share of the time however many there are.
const LAG_PER_ROW: Duration = Duration::from_micros(400);

#[derive(Default)]
pub struct Rows {
    shown: usize,
    due: Option<Instant>,
}

impl Rows {
    /// When the rows should next be published.
    pub fn deadline(
        &mut self,
        endpoint: &mut Endpoint<Process<impl Sockets>>,
        now: Instant,
    ) -> Option<Instant> {
        if std::mem::take(&mut endpoint.host_mut().has_news) {
            self.due.get_or_insert_with(|| now + LAG.max(LAG_PER_ROW * self.shown as u32));
        }
        self.due
    }

    pub fn publish(&mut self, endpoint: &Endpoint<Process<impl Sockets>>, links: &LinkSet) {
        let sessions = endpoint.summaries().map(|session| {
            let channel = session.path.zip(session.data);
            let ports = channel.and_then(|(path, data)| links.ports(path.link, data));
            SessionRow {
                local: session.path.map_or(session.address, |path| path.local),
                peer: session.path.map_or(session.peer, |path| path.remote),
                hosts: [session.address, session.peer],
                ports: ports.unwrap_or_default(),
                link: session.path.map(|path| path.link),
                sent: session.sent,
                received: session.received,
                unacknowledged: session.unacknowledged,
                stalled_ports: session.stalled_ports as u64,
                failovers: session.failovers,
            }
        });
        let part = Part {
            sessions: sessions.collect(),
            partial: endpoint.partial_datagrams(),
            messages: endpoint.queued_rds_messages().take(messages::ROWS).collect(),
        };
        let net = endpoint.host().net;
        *self = Self { shown: net.board().publish(net.shard(), part), due: None };
    }
}

/// The rows of all shards, which are shown as one table.
#[derive(Default)]
pub struct Board(Lock<[Part; MAX_SHARDS]>);

#[derive(Default)]
struct Part {
    sessions: Vec<SessionRow>,
    /// Datagrams that have arrived in part.
    partial: usize,
    messages: Vec<MessageRow>,
}

impl Board {
    /// As last published.
    pub fn sessions_beside(&self, shard: usize) -> usize {
        let parts = self.0.lock();
        count_sessions(&*parts) - parts[shard].sessions.len()
    }

    /// Returns how many rows there are in all.
    fn publish(&self, shard: usize, part: Part) -> usize {
        let mut parts = self.0.lock();
        let before = count_sessions(&*parts);
        parts[shard] = part;
        let count = count_sessions(&*parts);
        let rows = parts.iter().flat_map(|part| &part.sessions);
        rows.enumerate().for_each(|(index, row)| sessions::publish(index, row));
        (count..before).for_each(sessions::withdraw);
        stats::set(Counter::Nsessions, count as u64);
        stats::set(Counter::RxPktsPending, parts.iter().map(|part| part.partial as u64).sum());
        messages::publish(parts.iter().flat_map(|part| &part.messages).copied());
        count
    }
}

fn count_sessions(parts: &[Part]) -> usize {
    parts.iter().map(|part| part.sessions.len()).sum()
}
