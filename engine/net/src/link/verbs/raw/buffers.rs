//! Registered buffers, each with one owner at a time.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;
use std::{io, mem, ptr, slice};

use keelgram_sys::slow;

use super::Device;
use super::abi::*;
use super::memory::Region;

/// The sole right to a part of a region. A queue pair owns it for as long as the device may use it.
pub struct Buffer {
    region: Arc<Region>,
    offset: u32,
    capacity: u32,
    length: u32,
    /// Its place among its stock's.
    index: u32,
}

impl Buffer {
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is inside the region, and only this buffer's owner touches it.
        unsafe { slice::from_raw_parts(self.region.at(self.offset as usize), self.length as usize) }
    }

    /// Appends as much of `bytes` as fits.
    pub fn append(&mut self, bytes: &[u8]) {
        let count = bytes.len().min((self.capacity - self.length) as usize);
        let end = self.region.at((self.offset + self.length) as usize);
        // SAFETY: as in `bytes`. Nothing else can borrow the buffer meanwhile.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), end, count) };
        self.length += count as u32;
    }

    pub fn clear(&mut self) {
        self.length = 0;
    }

    pub(super) fn set_length(&mut self, length: u32) {
        self.length = length.min(self.capacity);
    }

    pub(super) fn filled_span(&self) -> ibv_sge {
        self.region.span(self.offset as usize, self.length as usize)
    }

    pub(super) fn whole_span(&self) -> ibv_sge {
        self.region.span(self.offset as usize, self.capacity as usize)
    }
}

/// Puts the lowest index on top of a heap.
struct Free(Buffer);

impl Ord for Free {
    fn cmp(&self, other: &Self) -> Ordering {
        other.0.index.cmp(&self.0.index)
    }
}

impl PartialOrd for Free {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Free {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Free {}

/// Buffers of one size, registered as they are needed and released when they no longer are.
/// Registering is slow, so the methods for the data path only note the need.
///
/// The lowest free one is always taken. That keeps caches warm, and empties the last region.
pub struct Stock {
    device: Arc<Device>,
    buffer_bytes: usize,
    /// How many buffers a region may hold.
    region_size: Range<usize>,
    /// The index of each region's first buffer.
    regions: Vec<usize>,
    free: BinaryHeap<Free>,
    registered: usize,
    limit: usize,
    /// How many, from the lowest index, have been wanted since the last trim.
    needed: usize,
    has_lent: bool,
    /// A buffer was wanted that only a new region could have given.
    is_short: bool,
}

/// A region that a stock needs.
pub struct Extension {
    device: Arc<Device>,
    count: usize,
    bytes: usize,
}

pub struct Registered {
    region: Arc<Region>,
    count: usize,
}

impl Extension {
    pub fn register(self) -> io::Result<Registered> {
        let region = Region::new(&self.device, self.bytes, IBV_ACCESS_LOCAL_WRITE)?;
        Ok(Registered { region: Arc::new(region), count: self.count })
    }
}

impl Stock {
    pub fn new(device: &Arc<Device>, buffer_bytes: usize, region_size: Range<usize>) -> Self {
        Self {
            device: device.clone(),
            buffer_bytes,
            region_size,
            regions: Vec::new(),
            free: BinaryHeap::new(),
            registered: 0,
            limit: usize::MAX,
            needed: 0,
            has_lent: false,
            is_short: false,
        }
    }

    /// The most that may be out at once.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        self.release_from(limit);
    }

    /// Allows `count` more than are out now.
    pub fn stretch(&mut self, count: usize) {
        self.limit = self.registered - self.free.len() + count;
    }

    /// Whether any buffer was taken since the last call.
    pub fn take_activity(&mut self) -> bool {
        mem::take(&mut self.has_lent)
    }

    pub fn available(&self) -> usize {
        self.limit.saturating_sub(self.registered - self.free.len())
    }

    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        (self.available() > 0 && self.has_free(1)).then(|| self.pop())?
    }

    /// For a channel that keeps `held` already, and may keep this one for as long as its peer likes.
    /// It gets one only while more are free than it holds, and an eighth are never given out so.
    pub fn take_to_keep(&mut self, held: usize) -> Option<Buffer> {
        /// While a region is on its way, this many are left for the channels that hold fewer.
        const MOST_LEFT: usize = 8;
        (held + self.limit.div_ceil(8) < self.available()).then_some(())?;
        let wanted = 2 + held.min(MOST_LEFT);
        self.needed = self.needed.max(self.registered - self.free.len() + wanted);
        self.has_free(wanted).then(|| self.pop())?
    }

    /// For a buffer that a channel cannot work without.
    pub fn take_past_limit(&mut self) -> Option<Buffer> {
        self.has_free(1).then(|| self.pop())?
    }

    /// Says whether `count` are registered and free, and otherwise notes the need.
    #[inline]
    pub fn has_free(&mut self, count: usize) -> bool {
        let is_short = self.free.len() < count;
        if is_short {
            self.is_short = true;
        }
        !is_short
    }

    /// Takes `count`, which a new region must be able to hold, or none. It may register that region.
    pub fn take_all(&mut self, count: usize) -> io::Result<Vec<Buffer>> {
        if self.free.len() < count {
            self.extend(self.next_extension().register())?;
        }
        Ok((0..count).filter_map(|_| self.pop()).collect())
    }

    #[inline]
    fn pop(&mut self) -> Option<Buffer> {
        let Free(buffer) = self.free.pop()?;
        (self.needed, self.has_lent) = (self.needed.max(buffer.index as usize + 1), true);
        Some(buffer)
    }

    #[inline]
    pub fn give_back(&mut self, mut buffer: Buffer) {
        buffer.clear();
        self.free.push(Free(buffer));
    }

    #[inline]
    pub fn is_short(&self) -> bool {
        self.is_short
    }

    pub fn next_extension(&self) -> Extension {
        let Range { start: least, end: most } = self.region_size;
        let room = self.limit.saturating_sub(self.registered);
        let count = self.registered.min(room).clamp(least, most);
        Extension { device: self.device.clone(), count, bytes: count * self.buffer_bytes }
    }

    /// Takes in what came of [`Extension::register`].
    pub fn extend(&mut self, outcome: io::Result<Registered>) -> io::Result<()> {
        self.is_short = false;
        // Queues, or the program, have locked the rest.
        let Registered { region, count } = outcome.inspect_err(|_| self.limit = self.registered)?;
        self.free.reserve(self.registered + count);
        self.free.extend((0..count).map(|place| {
            Free(Buffer {
                region: region.clone(),
                offset: (place * self.buffer_bytes) as u32,
                capacity: self.buffer_bytes as u32,
                length: 0,
                index: (self.registered + place) as u32,
            })
        }));
        self.regions.push(self.registered);
        self.registered += count;
        Ok(())
    }

    /// Releases the regions that were not needed since the last call.
    pub fn trim(&mut self) {
        let needed = mem::take(&mut self.needed);
        self.release_from(needed);
    }

    /// Whether a later [`Self::trim`] may release something, even if no channel closes.
    pub fn has_grown(&self) -> bool {
        self.regions.len() > 1
    }

    /// Releases the last regions that are wholly free and start at `index` or later, but never the
    /// first.
    pub fn release_from(&mut self, index: usize) {
        while let Some(&start) = self.regions.last().filter(|start| **start >= index.max(1)) {
            let is_inside = |free: &Free| free.0.index as usize >= start;
            if self.free.iter().filter(|free| is_inside(free)).count() < self.registered - start {
                return;
            }
            let (released, kept): (Vec<_>, _) = self.free.drain().partition(is_inside);
            self.free.extend(kept);
            slow::when_allowed(move || drop(released));
            self.regions.pop();
            self.registered = start;
        }
    }
}
