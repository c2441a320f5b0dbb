//! What became of every datagram, judged as it happens.

use std::collections::BTreeMap;

/// A stream's number and a datagram's place in it.
const LABEL_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Pending,
    Linked,
    Kernel,
}

#[derive(Default)]
pub struct Ledger {
    /// By stream, each datagram's length and outcome.
    pub streams: Vec<Vec<(usize, Outcome)>>,
    /// The last datagram of each stream in each socket.
    latest: BTreeMap<(usize, u64), usize>,
    /// Whether each stream has one socket throughout, so that the kernel too must keep its order.
    pub has_one_order: bool,
}

fn filler(index: usize, length: usize) -> impl Iterator<Item = u8> {
    (index..).take(length - LABEL_BYTES).map(|place| (place % 251) as u8)
}

impl Ledger {
    /// The payload of a stream's next datagram. It is at least a label long.
    pub fn draft(&mut self, stream: usize, length: usize) -> Vec<u8> {
        let (index, length) = (self.streams[stream].len(), length.max(LABEL_BYTES));
        self.streams[stream].push((length, Outcome::Pending));
        let label = [stream as u32, index as u32].into_iter().flat_map(u32::to_le_bytes);
        label.chain(filler(index, length)).collect()
    }

    /// `socket` is the cookie of the socket that a link delivered to.
    pub fn record(&mut self, payload: &[u8], socket: Option<u64>) {
        let word = |at| u32::from_le_bytes(*payload[at..].first_chunk().unwrap()) as usize;
        let (stream, index) = (word(0), word(4));
        let (length, outcome) = &mut self.streams[stream][index];
        let is_whole = payload[LABEL_BYTES..].iter().copied().eq(filler(index, *length));
        assert!(is_whole, "datagram {index} of stream {stream} is damaged");
        assert!(*outcome == Outcome::Pending, "datagram {index} of stream {stream} arrived twice");
        *outcome = socket.map_or(Outcome::Kernel, |_| Outcome::Linked);
        let socket = if self.has_one_order { Some(0) } else { socket };
        let before = socket.and_then(|cookie| self.latest.insert((stream, cookie), index));
        assert!(before < Some(index), "datagram {index} of stream {stream} came after {before:?}");
    }

    pub fn count(&self, stream: usize, wanted: Outcome) -> u64 {
        self.streams[stream].iter().filter(|(_, outcome)| *outcome == wanted).count() as u64
    }
}
