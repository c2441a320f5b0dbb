//! One channel's queue pair: what it may post, and what it has in flight.
//!
//! A message holds one or more packets, each after its 16-bit little-endian length. The first
//! message each way is tagged with the version of this framing, and says where acknowledgements go.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use super::raw::{
    Mailbox, QueuePair, Received, RemoteMailbox, SEND_QUEUE_DEPTH, SLOT_BYTES, SendSlots, Slot,
    Work,
};
use crate::link::{ChannelId, Event, Sink};
use crate::stats::{self, Counter};

const VERSION: u32 = 1;
const PREFIX_BYTES: usize = 2;
pub const MAX_PACKET_BYTES: usize = SLOT_BYTES - PREFIX_BYTES;

/// Leaves room for the introduction, an acknowledgement, a heartbeat and a last acknowledgement.
const MAX_MESSAGES: usize = SEND_QUEUE_DEPTH - 4;
/// Inline messages need no completion of their own, only one now and then to free the queue.
const SIGNAL_INTERVAL: u64 = MAX_MESSAGES as u64 / 2;
/// Watches in a path's timeout.
const STUCK_WATCHES: u32 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Open,
    /// The owner has let go. It reports nothing more.
    Closed,
    /// It carries nothing more, and waits for the adapter to return its buffers.
    Halted,
}

/// The peer broke the framing, or the adapter gave up.
pub struct Broken;

pub struct Endpoint {
    pub channel: ChannelId,
    pub phase: Phase,
    pub queue_pair: QueuePair,
    /// The pool has this endpoint on its list to flush.
    pub is_dirty: bool,
    /// The pool has this endpoint on its list of those that were told `Busy`.
    pub is_blocked: bool,
    pub wants_heartbeat: bool,
    pub acknowledgement: Option<u64>,
    mailbox: Mailbox,
    remote: Option<RemoteMailbox>,
    reported: Option<u64>,
    /// Filled, and not yet posted.
    staged: Vec<Slot>,
    /// Posted, each with the number of its request.
    in_flight: VecDeque<(u64, Slot)>,
    /// Requests are numbered from 1. These are the last that was posted, that asked for a
    /// completion, that wrote an acknowledgement, and that is known to be done.
    posted: u64,
    signalled: u64,
    written: u64,
    completed: u64,
    /// `posted` at the last watch.
    watched: u64,
    /// Watches that have found buffers in flight since a request was last done.
    stuck_for: u32,
}

impl Endpoint {
    pub fn new(channel: ChannelId, queue_pair: QueuePair, mailbox: Mailbox) -> Self {
        Self {
            channel,
            phase: Phase::Connecting,
            queue_pair,
            is_dirty: false,
            is_blocked: false,
            wants_heartbeat: false,
            acknowledgement: None,
            mailbox,
            remote: None,
            reported: None,
            staged: Vec::with_capacity(MAX_MESSAGES),
            in_flight: VecDeque::with_capacity(MAX_MESSAGES),
            posted: 0,
            signalled: 0,
            written: 0,
            completed: 0,
            watched: 0,
            stuck_for: 0,
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Connecting | Phase::Open)
    }

    /// A channel gets a buffer only while more are free than it holds. So each stopped peer pins
    /// at most half of what the ones before it left.
    pub fn has_room(&self, slots: &SendSlots) -> bool {
        let queued = (self.posted - self.completed) as usize + self.staged.len();
        queued < MAX_MESSAGES && self.buffers() < slots.available()
    }

    pub fn buffers(&self) -> usize {
        self.in_flight.len() + self.staged.len()
    }

    /// Whether it holds buffers for a peer that has stopped taking them.
    pub fn is_stuck(&self) -> bool {
        self.stuck_for >= STUCK_WATCHES
    }

    /// Says whether there was room for the packet.
    pub fn stage(&mut self, parts: &[IoSlice<'_>], slots: &mut SendSlots) -> bool {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let fits = |slot: &Slot| slot.filled() + PREFIX_BYTES + length <= SLOT_BYTES;
        if !self.staged.last().is_some_and(fits) {
            if !self.has_room(slots) {
                return false;
            }
            self.staged.extend(slots.take());
        }
        let Some(slot) = self.staged.last_mut() else { return false };
        slots.append(slot, &(length as u16).to_le_bytes());
        parts.iter().for_each(|part| slots.append(slot, part));
        true
    }

    /// An acknowledgement waits for the one before it to complete.
    pub fn holds_acknowledgement(&self) -> bool {
        self.acknowledgement.is_some() && self.written > self.completed
    }

    /// Posts what is due, with one doorbell. `works` is only scratch space.
    pub fn post(
        &mut self,
        slots: &mut SendSlots,
        works: &mut Vec<(Work, Option<u64>)>,
    ) -> io::Result<()> {
        works.clear();
        let first = self.posted;
        if first == 0 {
            self.push(Work::SendTagged(VERSION, self.mailbox.introduction()), false, works);
        }
        let mut staged = std::mem::take(&mut self.staged);
        let mut holds_buffers = false;
        for (left, slot) in (0..staged.len()).rev().zip(staged.drain(..)) {
            let is_inline = self.queue_pair.is_inline(slot.filled());
            holds_buffers |= !is_inline;
            let is_due = self.posted + 1 - self.signalled >= SIGNAL_INTERVAL;
            self.push(Work::Send(slots.span(&slot)), is_due || (left == 0 && holds_buffers), works);
            match is_inline {
                // Nothing else can take it before the post below has copied it.
                true => slots.give_back(slot),
                false => self.in_flight.push_back((self.posted, slot)),
            }
        }
        self.staged = staged;
        if let Some(remote) = self.remote
            && (!self.holds_acknowledgement() || self.phase == Phase::Closed)
            && let Some(value) = self.acknowledgement.take()
        {
            self.push(Work::Write(self.mailbox.outgoing(value), remote), true, works);
            self.written = self.posted;
        }
        // Any request in flight that will report its fate tests the path as well.
        if std::mem::take(&mut self.wants_heartbeat) && self.signalled <= self.completed {
            self.push(Work::EmptyWrite, true, works);
        }
        if works.is_empty() {
            return Ok(());
        }
        stats::add(Counter::PostedSends, self.posted - first);
        self.queue_pair.post(works)
    }

    fn push(&mut self, work: Work, is_signalled: bool, works: &mut Vec<(Work, Option<u64>)>) {
        self.posted += 1;
        if is_signalled {
            self.signalled = self.posted;
        }
        works.push((work, is_signalled.then_some(self.posted)));
    }

    /// Request `number` is done, and so are all before it.
    pub fn complete(&mut self, number: u64, slots: &mut SendSlots) {
        self.stuck_for = 0;
        self.completed = number.clamp(self.completed, self.posted);
        let done = self.in_flight.partition_point(|(posted_as, _)| *posted_as <= self.completed);
        self.in_flight.drain(..done).for_each(|(_, slot)| slots.give_back(slot));
    }

    /// Says whether the fate of some request is unknown. If the channel has gone quiet with no
    /// completion to come, it now wants a heartbeat, to get one.
    pub fn watch(&mut self) -> bool {
        let is_quiet = std::mem::replace(&mut self.watched, self.posted) == self.posted;
        let is_unsettled = self.completed < self.posted;
        self.stuck_for = self.stuck_for.saturating_add(u32::from(!self.in_flight.is_empty()));
        self.wants_heartbeat |= is_quiet && is_unsettled;
        is_unsettled || !is_quiet
    }

    /// Stops the queue pair, after which the adapter reads none of its buffers.
    pub fn halt(&mut self, slots: &mut SendSlots) {
        self.queue_pair.halt();
        self.phase = Phase::Halted;
        self.complete(self.posted, slots);
        self.staged.drain(..).for_each(|slot| slots.give_back(slot));
    }

    pub fn receive(&mut self, received: Received<'_>, sink: Sink<'_>) -> Result<(), Broken> {
        match (received, self.remote) {
            (Received::Tagged(VERSION, bytes), None) => {
                self.remote = Some(RemoteMailbox::decode(bytes).ok_or(Broken)?);
            }
            (Received::Message(mut message), Some(_)) => {
                while !message.is_empty() {
                    let (length, rest) = message.split_first_chunk().ok_or(Broken)?;
                    let length = u16::from_le_bytes(*length).into();
                    let (bytes, rest) = rest.split_at_checked(length).ok_or(Broken)?;
                    sink(Event::Packet { channel: self.channel, bytes });
                    message = rest;
                }
            }
            _ => return Err(Broken),
        }
        Ok(())
    }

    /// The peer's acknowledgement, if it has grown since the last call.
    pub fn take_acknowledged(&mut self) -> Option<u64> {
        let value = self.mailbox.incoming().filter(|value| Some(*value) > self.reported)?;
        self.reported = Some(value);
        Some(value)
    }
}
