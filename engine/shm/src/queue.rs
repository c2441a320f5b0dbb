//! The order of an inbox: a ring of one-word entries for any number of writers and readers.
//!
//! Nobody reserves a place. A writer fills its record first and publishes it with one
//! compare-and-swap of the next entry. A reader copies the record first and takes it with one
//! compare-and-swap of the head. Whoever is stopped or killed in between holds up no one.
//!
//! ```text
//! entry:  | lap: 16 | record's place: 20 | running total of payload bytes: 28 |
//! ```
//!
//! The running total gives each datagram's length and the bytes queued, by subtraction, with no
//! second counter that a death could leave wrong.

use crate::word::Word;

const TOTAL_BITS: u32 = 28;
const PLACE_BITS: u32 = 20;
const LAP_SHIFT: u32 = TOTAL_BITS + PLACE_BITS;
const TOTAL_MASK: u64 = (1 << TOTAL_BITS) - 1;
pub const PLACES: usize = 1 << PLACE_BITS;

/// Why a record was not published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejected {
    Full,
    Corrupt,
    /// The machine or the program has no memory or address space to spare for it.
    NoMemory,
    /// The writer itself withdrew it.
    Unwanted,
}

/// A published entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    pub position: u64,
    pub place: usize,
    pub bytes: usize,
}

/// Unread datagrams and their payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depth {
    pub datagrams: usize,
    pub bytes: usize,
}

/// How far the queue may grow with no look at its head.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    /// The first position that is too far.
    until: u64,
    /// The running total of what was known to have been read.
    read_total: u64,
}

impl Allowance {
    pub fn ending_by(self, position: u64) -> Self {
        Self { until: self.until.min(position), ..self }
    }
}

/// Positions count datagrams and never repeat. They wrap only if a peer scribbles on them.
pub struct Queue<'a, W> {
    /// A power of two in length.
    pub entries: &'a [W],
    /// The next position to read.
    pub head: &'a W,
    /// At or before the next position to write.
    pub tail_hint: &'a W,
    /// At or before `head`. Private to a process, to keep writers off the readers' cache line.
    pub head_seen: &'a W,
}

impl<W: Word> Queue<'_, W> {
    /// Returns the record's position. It asks `is_wanted` before each attempt on a free entry.
    #[inline(always)]
    pub fn publish(
        &self,
        place: usize,
        bytes: usize,
        mut is_wanted: impl FnMut(Slot) -> bool,
    ) -> Result<u64, Rejected> {
        let (mut position, mut restarted_at) = (self.tail_hint.get(), None);
        // Each turn follows another writer's progress, so only damage can use them all.
        for _ in 0..self.entries.len() * 64 {
            let entry = self.entry(position).get();
            if entry >> LAP_SHIFT == self.lap(position) {
                position = position.wrapping_add(1);
            } else if entry >> LAP_SHIFT != self.lap(position).wrapping_sub(1) & 0xffff {
                // Readers have lapped the position. If they have not moved since, it is damage.
                position = self.refresh_head();
                if restarted_at.replace(position) == Some(position) {
                    break;
                }
            } else if self.is_full(position) {
                return Err(Rejected::Full);
            } else if !is_wanted(Slot { position, place, bytes }) {
                return Err(Rejected::Unwanted);
            } else {
                let total = self.total_before(position).wrapping_add(bytes as u64) & TOTAL_MASK;
                let new = self.lap(position) << LAP_SHIFT | (place as u64) << TOTAL_BITS | total;
                if self.entry(position).replace(entry, new) {
                    self.tail_hint.set(position.wrapping_add(1));
                    return Ok(position);
                }
            }
        }
        Err(Rejected::Corrupt)
    }

    /// For a queue of at most `datagrams`. The head only advances, so this never becomes too generous.
    pub fn allowance(&self, datagrams: usize) -> Allowance {
        let (head, room) = (self.head_seen.get(), datagrams.min(self.entries.len() - 1));
        Allowance { until: head.saturating_add(room as u64), read_total: self.total_before(head) }
    }

    /// One attempt of `publish`, unless it could take the queue past `allowance` or `max_bytes`.
    /// Returns the next position to write.
    #[inline(always)]
    pub fn publish_within(
        &self,
        allowance: &Allowance,
        max_bytes: u64,
        place: usize,
        bytes: usize,
        is_wanted: impl FnOnce(Slot) -> bool,
    ) -> Option<u64> {
        let position = self.tail_hint.get();
        let entry = self.entry(position).get();
        let total = self.total_before(position).wrapping_add(bytes as u64) & TOTAL_MASK;
        let is_allowed = position < allowance.until
            && entry >> LAP_SHIFT == self.lap(position).wrapping_sub(1) & 0xffff
            && total.wrapping_sub(allowance.read_total) & TOTAL_MASK <= max_bytes
            && is_wanted(Slot { position, place, bytes });
        let next_lap = (entry >> LAP_SHIFT).wrapping_add(1) << LAP_SHIFT;
        let new = next_lap | (place as u64) << TOTAL_BITS | total;
        (is_allowed && self.entry(position).replace(entry, new)).then(|| {
            self.tail_hint.set(position + 1);
            position + 1
        })
    }

    /// The oldest unread entry. It may be taken by another reader at any moment, and is known to
    /// have been whole only once `take` or `is_front` says so.
    #[inline(always)]
    pub fn front(&self) -> Option<Slot> {
        loop {
            let position = self.head.get();
            let slot = self.slot(position);
            if slot.is_some() || self.head.get() == position {
                return slot;
            }
        }
    }

    #[inline(always)]
    pub fn take(&self, slot: Slot) -> bool {
        self.head.replace(slot.position, slot.position.wrapping_add(1))
    }

    pub fn is_front(&self, slot: Slot) -> bool {
        self.head.replace(slot.position, slot.position)
    }

    #[inline(always)]
    pub fn slot(&self, position: u64) -> Option<Slot> {
        let entry = self.entry(position).get();
        if entry >> LAP_SHIFT != self.lap(position) {
            return None;
        }
        Some(Slot {
            position,
            place: (entry >> TOTAL_BITS) as usize % PLACES,
            bytes: (entry.wrapping_sub(self.total_before(position)) & TOTAL_MASK) as usize,
        })
    }

    /// The next position to write, searching from `known`, which is not past it.
    #[inline]
    pub fn end_from(&self, known: u64) -> u64 {
        let start = known.max(self.head.get());
        let published = |&offset: &u64| self.slot(start.wrapping_add(offset)).is_some();
        start.wrapping_add((0..self.entries.len() as u64).take_while(published).count() as u64)
    }

    /// The next position to read.
    #[inline]
    pub fn position(&self) -> u64 {
        self.head.get()
    }

    /// The next position to write.
    pub fn end(&self) -> u64 {
        self.end_from(self.tail_hint.get())
    }

    /// At or before `end`, whose search can follow a busy writer for long.
    pub fn end_hint(&self) -> u64 {
        self.tail_hint.get()
    }

    pub fn depth(&self) -> Depth {
        let head = self.refresh_head();
        self.between(head, self.end())
    }

    /// Not less than the depth just after `position` was published. Reads nothing that readers write.
    #[inline(always)]
    pub fn depth_at_most(&self, position: u64) -> Depth {
        self.between(self.head_seen.get(), position.wrapping_add(1))
    }

    /// Whether everything before `position` has been read.
    #[inline]
    pub fn has_passed(&self, position: u64) -> bool {
        self.head_seen.get() >= position || self.refresh_head() >= position
    }

    #[inline(always)]
    fn between(&self, start: u64, end: u64) -> Depth {
        let bytes = self.total_before(end).wrapping_sub(self.total_before(start)) & TOTAL_MASK;
        let datagrams = end.saturating_sub(start) as usize;
        Depth { datagrams, bytes: if datagrams == 0 { 0 } else { bytes as usize } }
    }

    /// One entry stays spare: the one before the head holds the total that has been read.
    #[inline(always)]
    fn is_full(&self, position: u64) -> bool {
        let room = self.entries.len() as u64 - 1;
        position.saturating_sub(self.head_seen.get()) >= room
            && position.saturating_sub(self.refresh_head()) >= room
    }

    fn refresh_head(&self) -> u64 {
        let head = self.head.get();
        self.head_seen.set(head);
        head
    }

    /// Only the low bits mean anything.
    #[inline(always)]
    fn total_before(&self, position: u64) -> u64 {
        self.entry(position.wrapping_sub(1)).get()
    }

    #[inline(always)]
    fn entry(&self, position: u64) -> &W {
        &self.entries[position as usize & (self.entries.len() - 1)]
    }

    /// Starts at 1, so that a ring of zeros is empty.
    #[inline(always)]
    fn lap(&self, position: u64) -> u64 {
        (position >> self.entries.len().trailing_zeros()).wrapping_add(1) & 0xffff
    }
}
