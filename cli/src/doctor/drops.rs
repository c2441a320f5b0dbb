//! Finds the UDP sockets at which the kernel drops datagrams.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;
use std::thread;
use std::time::Duration;

use keelgram_socket::survey::Engine;

use super::{Report, Status};
use crate::procfs::{self, UdpSocket};
use crate::unrouted;

const TOPIC: &str = "drops";
/// Between the two readings that tell present drops from past ones.
const GLANCE: Duration = Duration::from_millis(200);
const MOST_SHOWN: usize = 10;
const ABSORB: &str = "Where senders cannot be routed, give the receiver --absorb on";
const LARGER_BUFFERS: &str = "sysctl -w net.core.rmem_max=8388608 net.core.rmem_default=8388608";

pub fn check(report: &mut Report, engines: &[Engine]) {
    let members = engines.iter().flat_map(Engine::sockets).filter(|it| it.discards_copies);
    let members: Vec<_> = members.map(|it| it.inode).collect();
    let read = || {
        let mut sockets = procfs::udp_sockets(Path::new("/proc/self"));
        sockets.retain(|inode, _| !members.contains(inode));
        sockets
    };
    let before = read();
    if before.values().all(|socket| socket.drops == 0) {
        return report.ok(TOPIC, "no open UDP socket has dropped a datagram");
    }
    thread::sleep(GLANCE);
    let with_rate = |(inode, socket): (u64, UdpSocket)| {
        let recent = socket.drops.saturating_sub(before.get(&inode).map_or(0, |it| it.drops));
        (inode, socket, (recent as f64 / GLANCE.as_secs_f64()) as u64)
    };
    let mut dropping: Vec<_> =
        read().into_iter().filter(|(_, socket)| socket.drops != 0).map(with_rate).collect();
    dropping.sort_by_key(|&(inode, socket, rate)| Reverse((rate, socket.drops, inode)));

    // Of several holders, the first is likely to be the one that started the others.
    let holdings = |pid| procfs::sockets_of(pid).map(move |inode| (inode, pid));
    let holders: HashMap<_, _> =
        procfs::process_ids().into_iter().rev().flat_map(holdings).collect();
    let routed: Vec<_> = engines.iter().flat_map(Engine::sockets).map(|it| it.inode).collect();
    for &(inode, socket, rate) in dropping.iter().take(MOST_SHOWN) {
        let holder = holders.get(&inode).map(|&pid| (pid, procfs::command_line(pid)));
        let whose =
            holder.as_ref().map_or("a process that only root can name".into(), |(pid, line)| {
                format!("{}, pid {pid}", line[0])
            });
        let now = if rate == 0 { "none just now".into() } else { format!("now {rate}/s") };
        let UdpSocket { local, drops, .. } = socket;
        let detail = format!("{local} ({whose}) has dropped {drops} datagrams, {now}");
        report.fault(
            Status::Warning,
            TOPIC,
            detail,
            &remedy(&socket, routed.contains(&inode), holder),
        );
    }
    if dropping.len() > MOST_SHOWN {
        let detail = format!("{} more sockets have dropped datagrams", dropping.len() - MOST_SHOWN);
        report.fault(Status::Warning, TOPIC, detail, "list them with `ss -uampn`");
    }
}

fn remedy(socket: &UdpSocket, is_routed: bool, holder: Option<(u32, Vec<String>)>) -> String {
    let run = format!("keelgram run --udp-ports {} --", socket.service_port());
    if is_routed {
        return format!(
            "it is routed, but these senders are not; start them with `{run} SENDER`. {ABSORB}"
        );
    }
    if let Some(obstacle) = holder.as_ref().and_then(|it| unrouted::obstacle(it.0)) {
        return format!("{obstacle}. Run `{LARGER_BUFFERS}`, and restart it");
    }
    let quoted = holder.and_then(|(_, it)| shlex::try_join(it.iter().map(String::as_str)).ok());
    let program = quoted.unwrap_or("PROGRAM".into());
    format!("start it with `{run} {program}`, and its senders in the same way. {ABSORB}")
}
