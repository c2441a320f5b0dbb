//! A snapshot in the Prometheus text format.

use std::collections::BTreeMap;

use keelgram_engine::stats::Counter;

use super::snapshot::{Process, Session, Snapshot, Socket};
use crate::text::printable;

/// A gauge's name, its help and how to read it.
type Gauge<T> = (&'static str, &'static str, fn(&T) -> u64);

const SOCKET_GAUGES: [Gauge<Socket>; 4] = [
    ("socket_queued_datagrams", "Datagrams waiting to be read.", |socket| socket.queued_datagrams),
    ("socket_queued_bytes", "Bytes waiting to be read.", |socket| socket.queued_bytes),
    ("socket_limit_bytes", "Bytes queued before senders stall.", |socket| socket.limit_bytes),
    ("socket_stalled", "Sockets that are stalling their senders.", |socket| socket.stalled.into()),
];

const SESSION_GAUGES: [Gauge<Session>; 3] = [
    ("peer_sessions", "Sessions with this peer on this rail and link.", |_| 1),
    ("peer_unacknowledged", "Datagrams not yet acknowledged.", |session| session.unacknowledged),
    ("peer_stalled_ports", "Ports that the peer has stalled.", |session| session.stalled_ports),
];

pub fn render(snapshot: &Snapshot) -> String {
    let processes = || snapshot.processes.iter();
    let mut text = String::new();
    for &counter in Counter::ALL {
        let (suffix, kind) = if counter.is_gauge() { ("", "gauge") } else { ("_total", "counter") };
        let samples = processes().map(|process| (labels(process), process.count(counter)));
        text += &family(&format!("{}{suffix}", counter.name()), kind, counter.help(), samples);
    }
    for (name, help, read) in SOCKET_GAUGES {
        let samples = processes().flat_map(|process| {
            process.sockets.iter().map(move |socket| {
                let own = format!(",kind=\"{}\",address=\"{}\"", socket.kind, socket.name());
                (labels(process) + &own, read(socket))
            })
        });
        text += &family(name, "gauge", help, samples);
    }
    for (name, help, read) in SESSION_GAUGES {
        let samples = processes().flat_map(|process| {
            process.sessions.iter().map(move |session @ Session { peer, rail, link, .. }| {
                let link = link.unwrap_or("down");
                let own = format!(",peer=\"{peer}\",rail=\"{rail}\",link=\"{link}\"");
                (labels(process) + &own, read(session))
            })
        });
        text += &family(name, "gauge", help, samples);
    }
    text
}

fn labels(process: &Process) -> String {
    let name = printable(&process.name).replace('\\', "\\\\").replace('"', "\\\"");
    format!("pid=\"{}\",name=\"{name}\"", process.pid)
}

/// Samples with the same labels, such as sockets that share a port, are added together.
fn family(
    name: &str,
    kind: &str,
    help: &str,
    samples: impl Iterator<Item = (String, u64)>,
) -> String {
    let mut sums = BTreeMap::<String, u64>::new();
    for (labels, value) in samples {
        let sum = sums.entry(labels).or_default();
        *sum = sum.saturating_add(value);
    }
    let heading = format!("# HELP keelgram_{name} {help}\n# TYPE keelgram_{name} {kind}\n");
    let lines = sums.iter().map(|(labels, sum)| format!("keelgram_{name}{{{labels}}} {sum}\n"));
    [heading].into_iter().chain(lines).collect()
}
