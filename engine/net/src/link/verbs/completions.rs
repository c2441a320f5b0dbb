//! A device's completion queues. Not every driver can enlarge one, so more channels get more queues.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::raw::{Completion, CompletionChannel, CompletionQueue, Device, QueuePair, Shape};

/// Each pair of queues is twice as large as the one before, so that a poll has few to look at.
/// Drivers keep one entry spare, and round up to a power of two.
const FIRST_ENTRIES: usize = 511;

/// The entries that one queue pair may fill, and in which pair of queues.
pub struct Reservation {
    pair: usize,
    entries: usize,
}

pub struct Completions {
    /// In pairs: one for receives, which wakes the owner, and one for sends, which seldom need to.
    queues: Vec<CompletionQueue>,
    /// For each pair, the entries that no queue pair has reserved. An overrun would break them all.
    vacant: Vec<usize>,
    events: Arc<CompletionChannel>,
    max_entries: usize,
}

impl Completions {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let (events, max_entries) = (CompletionChannel::new(device)?, device.max_completions());
        Ok(Self { queues: Vec::new(), vacant: Vec::new(), events, max_entries })
    }

    pub fn new_queue_pair(&mut self, shape: Shape) -> io::Result<(QueuePair, Reservation)> {
        let pair = match self.vacant.iter().position(|vacant| *vacant >= shape.depth) {
            Some(pair) => pair,
            None => self.add_pair(shape.depth)?,
        };
        let queue_pair = QueuePair::new(&self.queues[2 * pair + 1], &self.queues[2 * pair], shape)?;
        self.vacant[pair] -= shape.depth;
        Ok((queue_pair, Reservation { pair, entries: shape.depth }))
    }

    fn add_pair(&mut self, least: usize) -> io::Result<usize> {
        let doubled = ((FIRST_ENTRIES + 1) << self.vacant.len().min(8)) - 1;
        let entries = doubled.min(self.max_entries).max(least);
        let mut receives = CompletionQueue::new(&self.events, entries)?;
        let sends = CompletionQueue::new(&self.events, entries)?;
        // The owner may already be asleep, having armed the link before this queue was in it.
        receives.arm();
        self.queues.extend([receives, sends]);
        self.vacant.push(entries);
        Ok(self.vacant.len() - 1)
    }

    /// Call once the queue pair is halted and its last completions are drained.
    pub fn release(&mut self, reservation: Reservation) {
        self.vacant[reservation.pair] += reservation.entries;
    }

    fn receives(&mut self) -> impl Iterator<Item = &mut CompletionQueue> {
        self.queues.iter_mut().step_by(2)
    }

    fn sends(&mut self) -> impl Iterator<Item = &mut CompletionQueue> {
        self.queues.iter_mut().skip(1).step_by(2)
    }

    /// If so, call `drain_arrivals`.
    #[inline(always)]
    pub fn has_arrivals(&mut self) -> bool {
        self.receives().any(CompletionQueue::fetch)
    }

    pub fn drain_arrivals(&mut self, mut visit: impl FnMut(&Completion)) {
        self.receives().for_each(|queue| queue.drain(&mut visit));
    }

    #[inline(always)]
    pub fn drain_sends(&mut self, mut visit: impl FnMut(&Completion)) {
        self.sends().for_each(|queue| queue.drain(&mut visit));
    }

    /// Makes the descriptor quiet until the next arrival.
    pub fn arm_receives(&mut self) {
        self.events.take_events(&mut self.queues);
        self.receives().for_each(|queue| _ = queue.arm());
    }

    /// Says whether it had to, in which case a completion may just have been missed.
    pub fn arm_sends(&mut self) -> bool {
        self.sends().fold(false, |is_new, queue| queue.arm() | is_new)
    }
}

impl AsFd for Completions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
