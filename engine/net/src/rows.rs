//! Shows the sessions and their queues to `keelgram stat` and `RDS_INFO`.

use std::time::{Duration, Instant};

use keelgram_ops::stats::sessions::{self, SessionRow};
use keelgram_ops::stats::{self, Counter, messages};
use keelgram_proto::Endpoint;

use crate::Sockets;
use crate::driver::LinkSet;
use crate::host::Process;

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
        let mut count = 0;
        for session in endpoint.summaries() {
            let channel = session.path.zip(session.data);
            let ports = channel.and_then(|(path, data)| links.ports(path.link, data));
            let row = SessionRow {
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
            };
            sessions::publish(count, &row);
            count += 1;
        }
        (count..self.shown).for_each(sessions::withdraw);
        messages::publish(endpoint.queued_rds_messages());
        stats::set(Counter::Nsessions, count as u64);
        stats::set(Counter::RxPktsPending, endpoint.partial_datagrams() as u64);
        *self = Self { shown: count, due: None };
    }
}
