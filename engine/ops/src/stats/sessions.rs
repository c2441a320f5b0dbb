//! One row for each session, for `keelgram stat` and `RDS_INFO`.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use keelgram_proto::LinkKind;
use keelgram_sys::sockaddr;

pub(super) const ROWS: usize = 4096;
pub(super) type Row = [AtomicU64; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionRow {
    /// The ends of the rail in use, or of the one being tried.
    pub local: IpAddr,
    pub peer: IpAddr,
    /// The addresses of the sockets, local and remote, which need not be on a rail.
    pub hosts: [IpAddr; 2],
    /// The data channel's TCP ports, local and remote, or zeros.
    pub ports: [u16; 2],
    /// `None` while no path is up.
    pub link: Option<LinkKind>,
    pub sent: u64,
    pub received: u64,
    pub unacknowledged: u64,
    pub stalled_ports: u64,
    pub failovers: u64,
}

/// Shows `row` in place `index`.
pub fn publish(index: usize, row: &SessionRow) {
    let Some(page) = super::page().filter(|_| index < ROWS) else { return };
    let is_new = index as u64 >= page.rows_in_use().load(Relaxed);
    if is_new && page.memory.populate(super::ROWS_AT, (index + 1) * size_of::<Row>()).is_err() {
        return;
    }
    let words = &page.rows()[index];
    let addresses = [row.local, row.peer, row.hosts[0], row.hosts[1]];
    let addresses = addresses.into_iter().flat_map(sockaddr::ip_words);
    let ports = u64::from(row.ports[0]) << 16 | u64::from(row.ports[1]);
    let figures =
        [row.sent, row.received, row.unacknowledged, row.stalled_ports, row.failovers, ports];
    for (word, value) in words[1..].iter().zip(addresses.chain(figures)) {
        word.store(value, Relaxed);
    }
    words[0].store(row.link.map_or(1, |link| 2 + link as u64), Release);
    super::rows_in_use(index + 1);
}

pub fn withdraw(index: usize) {
    let page = super::page().filter(|page| (index as u64) < page.rows_in_use().load(Relaxed));
    if let Some(words) = page.and_then(|page| page.rows().get(index)) {
        words[0].store(0, Release);
    }
}

pub(super) fn read(words: &Row) -> Option<SessionRow> {
    let link = match words[0].load(Acquire) {
        1 => None,
        2 => Some(LinkKind::Verbs),
        3 => Some(LinkKind::Tcp),
        4 => Some(LinkKind::Shm),
        _ => return None,
    };
    let word = |index: usize| words[index].load(Relaxed);
    let address = |at| sockaddr::ip_from_words([word(at), word(at + 1)]);
    Some(SessionRow {
        local: address(1),
        peer: address(3),
        hosts: [address(5), address(7)],
        link,
        sent: word(9),
        received: word(10),
        unacknowledged: word(11),
        stalled_ports: word(12),
        failovers: word(13),
        ports: [(word(14) >> 16) as u16, word(14) as u16],
    })
}
