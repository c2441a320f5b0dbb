//! A snapshot as text for a person.

use keelgram_ops::stats::Counter;

use super::snapshot::{Group, Process, Session, Snapshot, Socket, Wait};
use crate::text::{bytes, printable, table};
use crate::unrouted;

const INDENT: &str = "  ";
const MOST_WAITS: usize = 10;

/// `asked` are the processes that the user named.
pub fn render(snapshot: &Snapshot, asked: &[u32]) -> String {
    if snapshot.processes.is_empty() && asked.is_empty() {
        return "No process that you may see has a routed socket.\n`keelgram stat PID` says why one has none.\n".into();
    }
    let unseen = asked.iter().filter(|&&pid| snapshot.processes.iter().all(|it| it.pid != pid));
    let unseen = unseen.map(|pid| {
        format!(
            "Process {pid} has no routed socket in sight: {}.\n",
            printable(&unrouted::cause(*pid))
        )
    });
    snapshot.processes.iter().map(process).chain(unseen).collect::<Vec<_>>().join("\n")
}

fn process(process: &Process) -> String {
    use Counter::*;
    let rates = process.rates.unwrap_or_default();
    let links = |counters: &[Counter]| {
        let used = counters.iter().filter(|&&counter| process.count(counter) > 0);
        let parts: Vec<_> = used
            .map(|&counter| format!("{} {}", &counter.name()[3..], process.count(counter)))
            .collect();
        if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
    };
    let mut lines = vec![
        format!("{} (pid {}, user {})", printable(&process.name), process.pid, process.user),
        format!(
            "sent      {}; now {}/s, {}/s",
            links(&[TxShm, TxVerbs, TxTcp]),
            rates.tx_pkts,
            bytes(rates.tx_bytes)
        ),
        format!(
            "received  {}; now {}/s, {}/s",
            links(&[RxShm, RxVerbs, RxTcp, RxKernel]),
            rates.rx_pkts,
            bytes(rates.rx_bytes)
        ),
    ];
    for &counter in Counter::ALL {
        let is_notable =
            ["fallback_", "lost_", "refused_"].iter().any(|kind| counter.name().starts_with(kind))
                || [StallsTriggered, StallsRecvd, Failovers, TxErrors, RxErrors].contains(&counter);
        if is_notable && process.count(counter) > 0 {
            lines.push(format!(
                "{} {}  ({})",
                counter.name(),
                process.count(counter),
                counter.help()
            ));
        }
    }
    for socket in &process.sockets {
        if let Some(drops @ 1..) = socket.kernel_drops {
            let why = "senders that are not routed do not wait";
            lines.push(format!("kernel_drops {drops}  (Dropped at {}: {why}.)", socket.name()));
        }
    }
    let mut text = lines.join(&format!("\n{INDENT}")) + "\n";
    if !process.sockets.is_empty() {
        let rows: Vec<_> = process.sockets.iter().map(socket).collect();
        text += &table(
            INDENT,
            ["SOCKET", "ADDRESS", "PEER", "QUEUED", "BYTES", "LIMIT", "STATE", "PEAK"],
            &rows,
        );
    }
    if !process.sessions.is_empty() {
        let rows: Vec<_> = process.sessions.iter().map(session).collect();
        let heading =
            ["PEER", "RAIL", "LINK", "SENT", "RECEIVED", "UNACKED", "STALLED", "FAILOVERS"];
        text += &table(INDENT, heading, &rows);
    }
    if !process.groups.is_empty() {
        let rows: Vec<_> = process.groups.iter().map(group).collect();
        text +=
            &table(INDENT, ["GROUP", "SOURCE", "MEMBER", "BY", "LAG", "REPAIRS", "STATE"], &rows);
    }
    if !process.waits.is_empty() {
        let rows: Vec<_> = process.waits.iter().take(MOST_WAITS).map(wait).collect();
        text += &table(INDENT, ["WAITED FOR", "KIND", "TIME", "REFUSED SENDS"], &rows);
    }
    text
}

fn group(group: &Group) -> [String; 7] {
    [
        group.group.to_string(),
        group.source.to_string(),
        group.member_name(),
        group.by.into(),
        group.lag.to_string(),
        group.repairs.to_string(),
        if group.left_behind { "left behind" } else { "flowing" }.into(),
    ]
}

fn wait(wait: &Wait) -> [String; 4] {
    let (kind, time) = (wait.kind.unwrap_or("-"), format!("{:.3} s", wait.seconds));
    [wait.name(), kind.into(), time, wait.refused_sends.to_string()]
}

fn socket(socket: &Socket) -> [String; 8] {
    [
        socket.kind.into(),
        socket.name(),
        socket.peer.map_or("-".into(), |peer| peer.to_string()),
        socket.queued_datagrams.to_string(),
        bytes(socket.queued_bytes),
        bytes(socket.limit_bytes),
        if socket.stalled { "stalled" } else { "flowing" }.into(),
        bytes(socket.high_water_bytes),
    ]
}

fn session(session: &Session) -> [String; 8] {
    [
        session.peer.to_string(),
        session.rail.to_string(),
        session.link.unwrap_or("down").into(),
        session.sent.to_string(),
        session.received.to_string(),
        session.unacknowledged.to_string(),
        session.stalled_ports.to_string(),
        session.failovers.to_string(),
    ]
}
