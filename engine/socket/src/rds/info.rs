//! The `RDS_INFO` tables, over every process that the caller may see in its network namespace.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use keelgram_net::link::LinkKind;
use keelgram_ops::stats::Counter;
use keelgram_proto::Kind;
use keelgram_shm::Store;
use keelgram_sys::sockaddr;

use crate::Opt;
use crate::runtime::net;
use crate::survey::Engine;

const CONNECTING: u8 = 2;
const CONNECTED: u8 = 4;

/// Linux's counters, in its order. Those with no counterpart here stay 0.
const COUNTERS: &str = "conn_reset recv_drop_bad_checksum recv_drop_old_seq recv_drop_no_sock \
    recv_drop_dead_sock recv_deliver_raced recv_delivered recv_queued recv_immediate_retry \
    recv_delayed_retry recv_ack_required recv_rdma_bytes recv_ping send_queue_empty send_queue_full \
    send_lock_contention send_lock_queue_raced send_immediate_retry send_delayed_retry send_drop_acked \
    send_ack_required send_queued send_rdma send_rdma_bytes send_pong page_remainder_hit \
    page_remainder_miss copy_to_user copy_from_user cong_update_queued cong_update_received \
    cong_send_error cong_send_blocked recv_bytes_added_to_sock recv_bytes_freed_fromsock send_stuck_rm";

fn counterpart(name: &str) -> Option<Counter> {
    Some(match name {
        "conn_reset" => Counter::Failovers,
        "recv_drop_no_sock" => Counter::LostNoSocket,
        "recv_delivered" => Counter::RdsRecvDelivered,
        "recv_queued" => Counter::RdsRecvQueued,
        "recv_ping" | "send_pong" => Counter::RdsPings,
        "send_queue_full" => Counter::Ewouldblocks,
        "send_queued" => Counter::RdsSendQueued,
        "copy_to_user" => Counter::RxBytes,
        "copy_from_user" => Counter::TxBytes,
        "cong_update_queued" => Counter::StallsTriggered,
        "cong_update_received" => Counter::StallsRecvd,
        "cong_send_error" => Counter::Enobufs,
        _ => return None,
    })
}

/// Packed records, with addresses and ports in network order.
pub struct Table {
    pub record_bytes: usize,
    pub bytes: Vec<u8>,
    is_v6: bool,
}

type Fill = fn(&mut Table, &[Engine]);

impl Table {
    /// `None` if there is no such table.
    pub fn read(name: c_int) -> Option<Self> {
        let unsent: Fill = |table, engines| table.outgoing(engines, false);
        let unacknowledged: Fill = |table, engines| table.outgoing(engines, true);
        let (record_bytes, fill): (usize, Fill) = match name {
            10000 => (40, Self::counters),
            10001 => (42, Self::connections),
            10011 => (65, Self::connections),
            10003 => (26, unsent),
            10012 => (50, unsent),
            10004 => (26, unacknowledged),
            10013 => (50, unacknowledged),
            10005 => (26, Self::unread),
            10014 => (50, Self::unread),
            10006 => (28, Self::sockets),
            10015 => (52, Self::sockets),
            10007 => (41, Self::tcp_connections),
            10016 => (64, Self::tcp_connections),
            _ => return None,
        };
        let mut table = Self { record_bytes, bytes: Vec::new(), is_v6: name > 10010 };
        net().publish_rows();
        let mut engines = crate::survey::survey();
        engines.retain(|engine| engine.shares_network);
        fill(&mut table, &engines);
        Some(table)
    }

    fn counters(&mut self, engines: &[Engine]) {
        for name in COUNTERS.split_whitespace() {
            let total = |counter| {
                engines.iter().fold(0u64, |sum, it| sum.wrapping_add(it.counter(counter)))
            };
            self.text(name, 32);
            self.bytes.extend(counterpart(name).map_or(0, total).to_ne_bytes());
        }
    }

    /// One record for each pair of addresses, as on Linux, however many engines have a session there.
    fn connections(&mut self, engines: &[Engine]) {
        let mut rows = BTreeMap::new();
        for (inbox, local) in bound_sockets(engines) {
            let peer = [Opt::LastPeerHigh, Opt::LastPeerLow].map(|word| inbox.option(word));
            if peer != [0; 2] {
                let peer = sockaddr::ip_from_words(peer);
                rows.insert([local.ip(), peer], ([1u64; 2], "shm", CONNECTED));
            }
        }
        let waiting = ([1; 2], "tcp", CONNECTING);
        for message in engines.iter().flat_map(|engine| &engine.messages) {
            rows.entry([message.source.ip(), message.destination.ip()]).or_insert(waiting);
        }
        for session in engines.iter().flat_map(|engine| &engine.sessions) {
            let (next, transport, flags) = rows.entry(session.hosts).or_insert(waiting);
            *next = [next[0].wrapping_add(session.sent), next[1].wrapping_add(session.received)];
            match session.link {
                Some(LinkKind::Verbs) => (*transport, *flags) = ("infiniband", CONNECTED),
                Some(LinkKind::Tcp) => (*transport, *flags) = ("tcp", CONNECTED),
                None => {}
            }
        }
        for ([local, peer], (next, transport, flags)) in rows {
            if self.shows(local) {
                self.bytes.extend(next.map(u64::to_ne_bytes).as_flattened());
                self.addresses(local, Some(peer));
                self.text(if local.is_loopback() { "loopback" } else { transport }, 16);
                self.bytes.push(flags);
                self.bytes.extend((!self.is_v6).then_some(0));
            }
        }
    }

    /// Positions count datagrams, where Linux counts bytes.
    fn tcp_connections(&mut self, engines: &[Engine]) {
        for session in engines.iter().flat_map(|engine| &engine.sessions) {
            if session.link == Some(LinkKind::Tcp) && self.shows(session.local) {
                for (address, port) in [session.local, session.peer].into_iter().zip(session.ports)
                {
                    self.address(Some(address));
                    self.bytes.extend(port.to_be_bytes());
                }
                // The bytes still due of a header and of a payload.
                self.bytes.extend([0; 16]);
                let next = session.sent.wrapping_add(session.unacknowledged);
                let positions = [next, next, session.sent].map(|it| (it as u32).to_ne_bytes());
                self.bytes.extend(positions.as_flattened());
                self.bytes.extend((!self.is_v6).then_some(0));
            }
        }
    }

    fn outgoing(&mut self, engines: &[Engine], was_sent: bool) {
        let messages = engines.iter().flat_map(|engine| &engine.messages);
        for message in messages.filter(|message| message.was_sent == was_sent) {
            self.message(message.sequence, message.bytes, message.source, message.destination);
        }
    }

    fn unread(&mut self, engines: &[Engine]) {
        for (slot, record) in bound_sockets(engines).flat_map(|(inbox, _)| inbox.unread()) {
            let sequence = slot.position.wrapping_add(1);
            self.message(sequence, slot.bytes as u32, record.destination(), record.source());
        }
    }

    fn message(&mut self, sequence: u64, bytes: u32, local: SocketAddr, remote: SocketAddr) {
        if self.shows(local.ip()) {
            self.bytes.extend(sequence.to_ne_bytes());
            self.bytes.extend(bytes.to_ne_bytes());
            self.ends(local, Some(remote));
            // Flags and TOS.
            self.bytes.extend([0; 2]);
        }
    }

    fn sockets(&mut self, engines: &[Engine]) {
        for inbox in rds_inboxes(engines) {
            let names = inbox.names();
            let local = names.local.unwrap_or(SocketAddr::from(([0; 4], 0)));
            if self.shows(local.ip()) {
                let limit = |buffer| ((inbox.option(buffer) / 2) as u32).to_ne_bytes();
                self.bytes.extend(limit(Opt::SendBuffer));
                self.ends(local, names.peer);
                self.bytes.extend(limit(Opt::ReceiveBuffer));
                self.bytes.extend(inbox.identity().1.to_ne_bytes());
            }
        }
    }

    fn shows(&self, address: IpAddr) -> bool {
        self.is_v6 || address.is_ipv4()
    }

    fn ends(&mut self, local: SocketAddr, remote: Option<SocketAddr>) {
        self.addresses(local.ip(), remote.map(|it| it.ip()));
        let ports = [local.port(), remote.map_or(0, |it| it.port())];
        self.bytes.extend(ports.map(u16::to_be_bytes).as_flattened());
    }

    fn addresses(&mut self, local: IpAddr, remote: Option<IpAddr>) {
        self.address(Some(local));
        self.address(remote);
    }

    fn address(&mut self, address: Option<IpAddr>) {
        let octets = address.map_or([0; 16], sockaddr::octets);
        self.bytes.extend(&octets[if self.is_v6 { 0 } else { 12 }..]);
    }

    fn text(&mut self, text: &str, width: usize) {
        self.bytes.extend(text.bytes().chain(std::iter::repeat(0)).take(width));
    }
}

/// Each socket once, however many processes hold it.
fn rds_inboxes(engines: &[Engine]) -> impl Iterator<Item = &Store> {
    let inboxes =
        engines.iter().flat_map(|engine| &engine.inboxes).filter(|it| it.kind() == Kind::Rds);
    inboxes.map(|inbox| (inbox.identity().0, inbox)).collect::<BTreeMap<_, _>>().into_values()
}

fn bound_sockets(engines: &[Engine]) -> impl Iterator<Item = (&Store, SocketAddr)> {
    rds_inboxes(engines).filter_map(|inbox| Some((inbox, inbox.names().local?)))
}
