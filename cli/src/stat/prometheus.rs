//! A snapshot in the Prometheus text format.

use std::collections::BTreeMap;

use keelgram_ops::stats::Counter;

use super::snapshot::{Group, Process, Session, Snapshot, Socket, Wait};
use crate::text::printable;

/// A gauge's name, its help and how to read it.
type Gauge<T> = (&'static str, &'static str, fn(&T) -> u64);

const SOCKET_GAUGES: [Gauge<Socket>; 5] = [
    ("socket_queued_datagrams", "Datagrams waiting to be read.", |socket| socket.queued_datagrams),
    ("socket_queued_bytes", "Bytes waiting to be read.", |socket| socket.queued_bytes),
    ("socket_limit_bytes", "Bytes queued before senders stall.", |socket| socket.limit_bytes),
    ("socket_stalled", "Sockets that are stalling their senders.", |socket| socket.stalled.into()),
    ("socket_high_water_bytes", "The most bytes seen waiting.", |socket| socket.high_water_bytes),
];

const SESSION_GAUGES: [Gauge<Session>; 3] = [
    ("peer_sessions", "Sessions with this peer on this rail and link.", |_| 1),
    ("peer_unacknowledged", "Datagrams not yet acknowledged.", |session| session.unacknowledged),
    ("peer_stalled_ports", "Ports that the peer has stalled.", |session| session.stalled_ports),
];

const GROUP_GAUGES: [Gauge<Group>; 3] = [
    ("group_members", "Routed members of this feed at this host.", |it| (it.by != "kernel").into()),
    ("group_lag", "Datagrams that those members have yet to get.", |it| it.lag),
    ("group_member_repairs", "Datagrams repaired for them since they joined.", |it| it.repairs),
];

/// A counter's name, its help and how to read it.
type WaitCounter = (&'static str, &'static str, fn(&Wait) -> f64);

const WAIT_COUNTERS: [WaitCounter; 2] = [
    ("send_wait_seconds_total", "Time that sends waited for this receiver.", |wait| wait.seconds),
    ("send_refused_total", "Non-blocking sends that found no room.", |it| it.refused_sends as f64),
];

pub fn render(snapshot: &Snapshot) -> String {
    let processes = || snapshot.processes.iter();
    let mut text = String::new();
    for &counter in Counter::ALL {
        let (suffix, kind) = if counter.is_gauge() { ("", "gauge") } else { ("_total", "counter") };
        let samples = processes().map(|process| (labels(process), process.count(counter) as f64));
        text += &family(&format!("{}{suffix}", counter.name()), kind, counter.help(), samples);
    }
    let sockets = || {
        processes().flat_map(|process| {
            process.sockets.iter().map(move |socket| {
                let own = format!(",kind=\"{}\",address=\"{}\"", socket.kind, socket.name());
                (labels(process) + &own, socket)
            })
        })
    };
    for (name, help, read) in SOCKET_GAUGES {
        let samples = sockets().map(|(labels, socket)| (labels, read(socket) as f64));
        text += &family(name, "gauge", help, samples);
    }
    let drops = sockets().filter_map(|(labels, it)| Some((labels, it.kernel_drops? as f64)));
    let help = "Datagrams from plain senders that the kernel dropped.";
    text += &family("socket_kernel_drops_total", "counter", help, drops);
    for (name, help, read) in WAIT_COUNTERS {
        let samples = processes().flat_map(|process| {
            process.waits.iter().map(move |wait| {
                let kind = wait.kind.unwrap_or("any");
                let own = format!(",kind=\"{kind}\",receiver=\"{}\"", wait.name());
                (labels(process) + &own, read(wait))
            })
        });
        text += &family(name, "counter", help, samples);
    }
    for (name, help, read) in GROUP_GAUGES {
        let samples = processes().flat_map(|process| {
            process.groups.iter().map(move |row @ Group { group, source, by, .. }| {
                let member = row.member_name();
                let own = format!(
                    ",group=\"{group}\",source=\"{source}\",member=\"{member}\",by=\"{by}\""
                );
                (labels(process) + &own, read(row) as f64)
            })
        });
        text += &family(name, "gauge", help, samples);
    }
    for (name, help, read) in SESSION_GAUGES {
        let samples = processes().flat_map(|process| {
            process.sessions.iter().map(move |session @ Session { peer, rail, link, .. }| {
                let link = link.unwrap_or("down");
                let own = format!(",peer=\"{peer}\",rail=\"{rail}\",link=\"{link}\"");
                (labels(process) + &own, read(session) as f64)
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
    samples: impl Iterator<Item = (String, f64)>,
) -> String {
    let mut sums = BTreeMap::<String, f64>::new();
    for (labels, value) in samples {
        *sums.entry(labels).or_default() += value;
    }
    let heading = format!("# HELP keelgram_{name} {help}\n# TYPE keelgram_{name} {kind}\n");
    let lines = sums.iter().map(|(labels, sum)| format!("keelgram_{name}{{{labels}}} {sum}\n"));
    [heading].into_iter().chain(lines).collect()
}
