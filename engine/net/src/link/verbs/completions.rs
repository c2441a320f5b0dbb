//! A device's completion queues. Not every driver can enlarge one, so more channels get more queues.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::raw::{Completion, CompletionChannel, CompletionQueue};

pub struct Completions {
    /// In pairs: one for receives, which wakes the owner, and one for sends, which seldom need to.
    queues: Vec<CompletionQueue>,
    events: Arc<CompletionChannel>,
}

impl Completions {
    pub fn new(events: Arc<CompletionChannel>) -> Self {
        Self { queues: Vec::new(), events }
    }

    pub fn add_pair(&mut self, mut receives: CompletionQueue, sends: CompletionQueue) {
        // The owner may already be asleep, having armed the link before this queue was in it.
        receives.arm();
        self.queues.extend([receives, sends]);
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
