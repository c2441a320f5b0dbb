//! One row for each RDS message that no peer has acknowledged, for `RDS_INFO`.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub use keelgram_proto::QueuedMessage as MessageRow;
use keelgram_sys::sockaddr;

use super::Page;

/// The most messages that one process shows.
pub const ROWS: usize = 4000;
/// So many are given memory together.
const ROWS_AT_ONCE: u64 = 128;
pub(super) type Row = [AtomicU64; 7];

/// Shows these messages instead of the earlier ones.
pub fn publish(messages: impl Iterator<Item = MessageRow>) {
    let Some(page) = super::page() else { return };
    let mut count = 0;
    for (row, message) in page.message_rows().iter().zip(messages) {
        let at = super::MESSAGES_AT + count as usize * size_of::<Row>();
        if count % ROWS_AT_ONCE == 0
            && page.memory.populate(at, ROWS_AT_ONCE as usize * size_of::<Row>()).is_err()
        {
            break;
        }
        let ends = [message.source, message.destination];
        let addresses = ends.into_iter().flat_map(|end| sockaddr::ip_words(end.ip()));
        let ports: u32 = zerocopy::transmute!(ends.map(|end| end.port()));
        let sizes = zerocopy::transmute!([message.bytes, ports]);
        let figures = [sizes, message.sequence, message.was_sent.into()];
        for (word, value) in row.iter().zip(addresses.chain(figures)) {
            word.store(value, Relaxed);
        }
        count += 1;
    }
    page.messages_in_use().store(count, Release);
}

pub(super) fn read(page: &Page) -> Vec<MessageRow> {
    let rows = page.message_rows().iter().take(page.messages_in_use().load(Acquire) as usize);
    rows.map(|row| decode(row.each_ref().map(|word| word.load(Relaxed)))).collect()
}

fn decode([a, b, c, d, sizes, sequence, was_sent]: [u64; 7]) -> MessageRow {
    let [bytes, ports]: [u32; 2] = zerocopy::transmute!(sizes);
    let [source_port, destination_port]: [u16; 2] = zerocopy::transmute!(ports);
    MessageRow {
        source: SocketAddr::new(sockaddr::ip_from_words([a, b]), source_port),
        destination: SocketAddr::new(sockaddr::ip_from_words([c, d]), destination_port),
        sequence,
        bytes,
        was_sent: was_sent != 0,
    }
}
