//! Datagrams that are kept whole: by a sender until all have them, by a receiver until their turn.

use std::collections::VecDeque;

use super::wire::{Message, Piece};

/// What a datagram is charged beyond its payload, so that empty ones are bounded too.
pub(super) const OVERHEAD_BYTES: usize = 128;

pub(super) struct Datagram {
    pub tos_and_ttl: [u8; 2],
    pub payload: Vec<u8>,
}

impl Datagram {
    /// Gives `send` the header and the payload of each piece.
    pub fn cut(
        &self,
        (feed, sequence): (u64, u64),
        piece_bytes: usize,
        mut send: impl FnMut(&[u8], &[u8]),
    ) {
        let Self { tos_and_ttl, ref payload } = *self;
        for offset in (0..payload.len().max(1)).step_by(piece_bytes) {
            let (length, end) = (payload.len() as u16, payload.len().min(offset + piece_bytes));
            let piece = Piece { feed, sequence, tos_and_ttl, length, offset: offset as u16 };
            send(&Message::Data { piece }.to_bytes(), &payload[offset..end]);
        }
    }
}

/// The one queue that all of a feed's cursors share.
pub(super) struct Queue {
    first: u64,
    /// Each with the total of the charges before it.
    entries: VecDeque<(usize, Datagram)>,
    charged: usize,
}

impl Queue {
    /// A token starts at 1, so that a socket can tell it from one that it never had.
    const FIRST: u64 = 2;

    pub fn new() -> Self {
        Self { first: Self::FIRST, entries: VecDeque::new(), charged: 0 }
    }

    pub fn first(&self) -> u64 {
        self.first
    }

    pub fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub fn push(&mut self, datagram: Datagram, charge: usize) {
        self.entries.push_back((self.charged, datagram));
        self.charged += charge;
    }

    pub fn get(&self, sequence: u64) -> Option<&Datagram> {
        self.entries.get(sequence.checked_sub(self.first)? as usize).map(|(_, it)| it)
    }

    /// The charges of the datagrams from `sequence` on.
    pub fn charge_from(&self, sequence: u64) -> usize {
        let entry = self.entries.get(sequence.saturating_sub(self.first) as usize);
        entry.map_or(0, |(before, _)| self.charged - before)
    }

    /// Frees the oldest while `is_unwanted`, given a number and the charges from it on.
    pub fn trim(&mut self, is_unwanted: impl Fn(u64, usize) -> bool) {
        while !self.entries.is_empty() && is_unwanted(self.first, self.charge_from(self.first)) {
            self.entries.pop_front();
            self.first += 1;
        }
    }
}

/// Joins the pieces that come by one way. One that is out of turn spoils its datagram.
#[derive(Default)]
pub(super) struct Assembler {
    partial: Option<(Piece, Vec<u8>)>,
}

impl Assembler {
    /// Returns the datagram that `piece` completes.
    pub fn add(&mut self, piece: Piece, payload: &[u8]) -> Option<Vec<u8>> {
        let start = Piece { offset: 0, ..piece };
        if piece.offset == 0 {
            self.partial = Some((start, Vec::with_capacity(piece.length.into())));
        }
        let (_, bytes) = self.partial.as_mut().filter(|(known, bytes)| {
            *known == start
                && bytes.len() == piece.offset.into()
                && bytes.len() + payload.len() <= piece.length.into()
        })?;
        bytes.extend_from_slice(payload);
        self.partial.take_if(|(_, bytes)| bytes.len() == piece.length.into()).map(|(_, it)| it)
    }
}
