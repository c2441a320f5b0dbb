//! What the queue pairs of one device share: its large buffers and its completion queues.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::budget::FEWEST_BUFFERS;
use super::completions::Completions;
use super::credit::LARGE_BYTES;
use super::raw::{Completion, CompletionChannel, Device, Stock};

pub struct Pool {
    completions: Completions,
    large: Stock,
    /// This device's part of the large buffers. Their stock's limit differs only in a shortage.
    share: usize,
}

impl Pool {
    /// This is slow.
    pub fn new(device: &Arc<Device>, events: Arc<CompletionChannel>) -> io::Result<Self> {
        let mut large = Stock::new(device, LARGE_BYTES, FEWEST_BUFFERS..32);
        // Without its first region, nothing could be sent.
        large.extend(large.next_extension().register())?;
        Ok(Self { completions: Completions::new(events), large, share: FEWEST_BUFFERS })
    }

    pub fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }

    pub fn large(&mut self) -> &mut Stock {
        &mut self.large
    }

    /// Visits each completed receive, with the stock that a large buffer returns to.
    pub fn drain_arrivals(&mut self, mut visit: impl FnMut(&Completion, &mut Stock)) {
        self.completions.drain_arrivals(|done| visit(done, &mut self.large));
    }

    #[inline(always)]
    pub fn drain_sends(&mut self, mut visit: impl FnMut(&Completion, &mut Stock)) {
        self.completions.drain_sends(|done| visit(done, &mut self.large));
    }

    pub fn set_share(&mut self, buffers: usize) {
        self.share = buffers;
        self.large.set_limit(buffers);
    }

    /// Unlocks the buffers that were not needed since the last call.
    pub fn trim(&mut self) {
        self.large.trim();
        self.large.set_limit(self.share);
    }
}

impl AsFd for Pool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}
