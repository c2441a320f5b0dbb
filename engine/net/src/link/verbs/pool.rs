//! What the queue pairs of one device share: its locked buffers and its completion queues.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::budget::FEWEST_BUFFERS;
use super::completions::Completions;
use super::credit::{LARGE_BYTES, SMALL_BYTES};
use super::raw::{Completion, Device, Stock};

pub struct Pool {
    device: Arc<Device>,
    completions: Completions,
    large: Stock,
    small: Stock,
    /// This device's part of the large buffers. Their stock's limit differs only in a shortage.
    share: usize,
}

impl Pool {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let mut large = Stock::new(device, LARGE_BYTES, FEWEST_BUFFERS..32);
        // Without its first region, nothing could be sent.
        large.take_past_limit().map(|buffer| large.give_back(buffer))?;
        Ok(Self {
            device: device.clone(),
            completions: Completions::new(device)?,
            large,
            small: Stock::new(device, SMALL_BYTES, 64..128),
            share: FEWEST_BUFFERS,
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }

    pub fn large(&mut self) -> &mut Stock {
        &mut self.large
    }

    pub fn small(&mut self) -> &mut Stock {
        &mut self.small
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

    /// Whether a later [`Self::trim`] may release something.
    pub fn has_grown(&self) -> bool {
        self.large.has_grown() || self.small.has_grown()
    }

    /// Unlocks the buffers that were not needed since the last call.
    pub fn trim(&mut self) {
        self.large.trim();
        self.small.trim();
        self.large.set_limit(self.share);
    }

    pub fn release_free_buffers(&mut self) {
        self.large.release_from(0);
        self.small.release_from(0);
    }
}

impl AsFd for Pool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}
