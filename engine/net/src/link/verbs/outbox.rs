//! A channel's packets between `send` and the next post, packed into as few messages as they fit.

use std::collections::VecDeque;
use std::io::IoSlice;

use super::credit::{LARGE_BYTES, SMALL_BYTES};
use super::flow::Flow;
use super::framing::{PREFIX_BYTES, prefix};
use super::raw::{Buffer, Stock};

/// What the send queue has room for, and the buffers that it holds already.
#[derive(Clone, Copy)]
pub struct Room {
    pub messages: usize,
    pub buffers_held: usize,
}

pub struct Outbox {
    /// Each has spent its credit.
    staged: VecDeque<Buffer>,
    /// What the last of them may still take.
    space: usize,
    /// Follows the staged messages: small packets that could not be staged, or one that has to be
    /// cut. It is not locked memory, so a peer that has stopped holds none of that.
    backlog: Vec<u8>,
}

impl Outbox {
    pub fn new(depth: usize) -> Self {
        Self { staged: VecDeque::with_capacity(depth), space: 0, backlog: Vec::new() }
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether any packet would be taken now.
    pub fn is_writable(&self, flow: &Flow, stock: &mut Stock, room: Room) -> bool {
        !self.has_backlog()
            && flow.next_size().is_some()
            && self.may_stage(stock, room)
            && stock.has_free(1)
    }

    /// A channel gets a buffer only while more are free than it holds, which shares them fairly.
    fn may_stage(&self, stock: &Stock, room: Room) -> bool {
        self.staged.len() < room.messages
            && room.buffers_held + self.staged.len() < stock.available()
    }

    /// Begins a message of at least `least` bytes.
    fn begin(
        &mut self,
        least: usize,
        flow: &mut Flow,
        stock: &mut Stock,
        room: Room,
    ) -> Option<()> {
        let Some(size) = flow.next_size().filter(|size| size.bytes() >= least) else {
            flow.note_shortage();
            return None;
        };
        self.staged.push_back(self.may_stage(stock, room).then(|| stock.take())??);
        self.space = size.bytes();
        flow.spend();
        Some(())
    }

    /// Says whether there was room for the packet.
    #[inline]
    pub fn push(
        &mut self,
        parts: &[IoSlice<'_>],
        flow: &mut Flow,
        stock: &mut Stock,
        room: Room,
    ) -> bool {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let framed = PREFIX_BYTES + length;
        if !self.has_backlog()
            && (framed <= self.space || self.begin(framed, flow, stock, room).is_some())
            && let Some(buffer) = self.staged.back_mut()
        {
            buffer.append(&prefix(length));
            parts.iter().for_each(|part| buffer.append(part));
            self.space -= framed;
            return true;
        }
        // A large packet that only has to wait does so with its owner, and is copied once.
        let must_be_cut = flow.next_size().is_some_and(|size| size.bytes() < framed);
        let is_taken =
            (framed <= SMALL_BYTES || must_be_cut) && self.backlog.len() + framed <= LARGE_BYTES;
        if is_taken {
            self.backlog.extend(prefix(length));
            parts.iter().for_each(|part| self.backlog.extend_from_slice(part));
        }
        is_taken
    }

    /// Stages as much of the backlog as may be sent now.
    pub fn stage_backlog(&mut self, flow: &mut Flow, stock: &mut Stock, room: Room) {
        let mut taken = 0;
        while taken < self.backlog.len()
            && self.begin(1, flow, stock, room).is_some()
            && let Some(buffer) = self.staged.back_mut()
        {
            let count = self.space.min(self.backlog.len() - taken);
            buffer.append(&self.backlog[taken..][..count]);
            (taken, self.space) = (taken + count, self.space - count);
        }
        self.backlog.drain(..taken);
    }

    /// The first staged message, and whether it is the last.
    pub fn pop(&mut self) -> Option<(Buffer, bool)> {
        self.space = 0;
        Some((self.staged.pop_front()?, self.staged.is_empty()))
    }

    pub fn shrink(&mut self) {
        self.backlog.shrink_to_fit();
    }
}
