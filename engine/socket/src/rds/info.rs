//! The `RDS_INFO` tables, over every process that the caller may see in its network namespace.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::net::SocketAddr;

use keelgram_net::Net;
use keelgram_net::link::LinkKind;
use keelgram_ops::stats::Counter;
use keelgram_proto::Kind;
use keelgram_shm::Store;
use zerocopy::{Immutable, IntoBytes};

use crate::Runtime;
use crate::rds::records::{
    ConnectionRecord, CounterRecord, Family, MessageRecord, SocketRecord, TcpRecord, V4, V6,
};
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

/// Packed records.
pub struct Table {
    pub record_bytes: usize,
    pub bytes: Vec<u8>,
}

impl Table {
    /// `None` if there is no such table.
    pub fn read(runtime: &'static Runtime, name: c_int) -> Option<Self> {
        let make: fn(&[Engine]) -> Self = match name {
            10000 => Self::counters,
            10001 => Self::connections::<V4>,
            10011 => Self::connections::<V6>,
            10003 => |engines| Self::outgoing::<V4>(engines, false),
            10012 => |engines| Self::outgoing::<V6>(engines, false),
            10004 => |engines| Self::outgoing::<V4>(engines, true),
            10013 => |engines| Self::outgoing::<V6>(engines, true),
            10005 => Self::unread::<V4>,
            10014 => Self::unread::<V6>,
            10006 => Self::sockets::<V4>,
            10015 => Self::sockets::<V6>,
            10007 => Self::tcp_connections::<V4>,
            10016 => Self::tcp_connections::<V6>,
            _ => return None,
        };
        runtime.shards().in_use().for_each(Net::publish_rows);
        let mut engines = crate::survey::survey();
        engines.retain(|engine| engine.shares_network);
        Some(make(&engines))
    }

    fn of<R: IntoBytes + Immutable>(records: impl Iterator<Item = R>) -> Self {
        Self {
            record_bytes: size_of::<R>(),
            bytes: records.collect::<Vec<_>>().as_bytes().to_vec(),
        }
    }

    fn counters(engines: &[Engine]) -> Self {
        let total =
            |counter| engines.iter().fold(0u64, |sum, it| sum.wrapping_add(it.counter(counter)));
        let record =
            |name| CounterRecord { name: padded(name), value: counterpart(name).map_or(0, total) };
        Self::of(COUNTERS.split_whitespace().map(record))
    }

    /// One record for each pair of addresses, as on Linux, however many engines have a session there.
    fn connections<F: Family>(engines: &[Engine]) -> Self {
        let mut rows = BTreeMap::new();
        for (inbox, local) in bound_sockets(engines) {
            if let Some(peer) = inbox.state().last_peer() {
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
                Some(LinkKind::Tcp | LinkKind::Shm) => (*transport, *flags) = ("tcp", CONNECTED),
                None => {}
            }
        }
        rows.retain(|[local, _], _| F::shows(*local));
        Self::of(rows.into_iter().map(|(hosts, (next, transport, flags))| ConnectionRecord::<F> {
            next_sent: next[0],
            next_received: next[1],
            addresses: hosts.map(Some).map(F::address),
            transport: padded(if hosts[0].is_loopback() { "loopback" } else { transport }),
            flags,
            tos: F::Tos::default(),
        }))
    }

    /// Positions count datagrams, where Linux counts bytes.
    fn tcp_connections<F: Family>(engines: &[Engine]) -> Self {
        let sessions = engines.iter().flat_map(|engine| &engine.sessions);
        let shown = sessions.filter(|it| it.link == Some(LinkKind::Tcp) && F::shows(it.local));
        Self::of(shown.map(|session| {
            let next = session.sent.wrapping_add(session.unacknowledged) as u32;
            TcpRecord::<F> {
                local: F::address(Some(session.local)),
                local_port: session.ports[0].to_be_bytes(),
                peer: F::address(Some(session.peer)),
                peer_port: session.ports[1].to_be_bytes(),
                header_bytes_due: 0,
                payload_bytes_due: 0,
                last_sent: next,
                last_expected_ack: next,
                last_seen_ack: session.sent as u32,
                tos: F::Tos::default(),
            }
        }))
    }

    fn outgoing<F: Family>(engines: &[Engine], was_sent: bool) -> Self {
        let messages = engines.iter().flat_map(|engine| &engine.messages);
        let shown = messages.filter(|it| it.was_sent == was_sent);
        Self::of(
            shown.filter_map(|it| message::<F>(it.sequence, it.bytes, [it.source, it.destination])),
        )
    }

    fn unread<F: Family>(engines: &[Engine]) -> Self {
        let unread = bound_sockets(engines).flat_map(|(inbox, _)| inbox.unread());
        Self::of(unread.filter_map(|(slot, record)| {
            let ends = [record.destination(), record.source()];
            message::<F>(slot.position.wrapping_add(1), slot.bytes as u32, ends)
        }))
    }

    fn sockets<F: Family>(engines: &[Engine]) -> Self {
        Self::of(rds_inboxes(engines).filter_map(|inbox| {
            let (names, state) = (inbox.names(), inbox.state());
            let local = names.local.unwrap_or(SocketAddr::from(([0; 4], 0)));
            let ends = [Some(local), names.peer];
            F::shows(local.ip()).then(|| SocketRecord::<F> {
                send_bytes: (state.send_buffer_bytes() / 2) as u32,
                addresses: ends.map(|end| F::address(end.map(|it| it.ip()))),
                ports: ends.map(|end| end.map_or(0, |it| it.port()).to_be_bytes()),
                receive_bytes: (state.receive_buffer_bytes() / 2) as u32,
                inode: inbox.identity().1,
            })
        }))
    }
}

/// `ends` are the local one and the remote one.
fn message<F: Family>(
    sequence: u64,
    bytes: u32,
    ends: [SocketAddr; 2],
) -> Option<MessageRecord<F>> {
    F::shows(ends[0].ip()).then(|| MessageRecord {
        sequence,
        bytes,
        addresses: ends.map(|end| F::address(Some(end.ip()))),
        ports: ends.map(|end| end.port().to_be_bytes()),
        flags: 0,
        tos: 0,
    })
}

fn padded<const BYTES: usize>(text: &str) -> [u8; BYTES] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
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
