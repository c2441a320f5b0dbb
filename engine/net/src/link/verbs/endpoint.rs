//! One channel's queue pair: what it posts, what it receives, and whether its path still works.
//!
//! The first message each way, the introduction, is tagged with the link format and says where the
//! mailbox is. In format 2 each end then writes one packet of the full MTU there, and the channel
//! opens only once that has crossed.

use std::io::{self, IoSlice};
use std::mem;
use std::net::IpAddr;

use keelgram_ops::stats::{self, Counter};

use super::credit::{FIRST_CREDITS, LARGE_BYTES, Ledger, SMALL_BYTES, Size};
use super::flow::Flow;
use super::framing::Deframer;
use super::outbox::{Outbox, Room};
use super::raw::{Buffer, Completion, Id, Mailbox, Path, QueuePair, RemoteMailbox, Stock, Work};
use crate::link::{ChannelId, Event, Greeting, Sink};

/// The small buffers of a channel: its first credits, and one for what it writes.
pub const SMALL_BUFFERS: usize = FIRST_CREDITS + 1;
/// Requests that messages leave for the introduction, credits, an acknowledgement and a heartbeat.
const RESERVED_REQUESTS: usize = 4;
/// A message of this length reports its completion, so that a slow path is seen to make progress.
const ALWAYS_SIGNALLED_BYTES: usize = LARGE_BYTES / 4;
/// A path has failed once a request has stayed unanswered through this many calls of
/// [`Endpoint::watch`], which come every half heartbeat. Counting calls, and not time, keeps a
/// process that was stopped from failing all of its paths when it resumes.
const WATCHES_PER_TIMEOUT: u32 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The peer may not be ready for a message yet.
    Connecting,
    /// It has yet to write its full-size packet.
    Introducing,
    /// That packet is the request with this number.
    Probing(u64),
    Open,
    /// The owner has let go. It finishes sending, and reports nothing more.
    Closed,
    /// It posts and reports nothing more.
    Halted,
}

/// What the handshake has settled.
pub struct Terms {
    pub path: Path,
    pub is_credited: bool,
    /// What the peer said in accepting. Another thread may open the channel as soon as it is polled.
    pub greeting: Option<Greeting>,
}

pub struct Endpoint {
    channel: ChannelId,
    peer: IpAddr,
    /// It is on its device's list to flush, and on the list of those that wait.
    is_dirty: bool,
    is_listed: bool,
    /// The owner was told `Busy`.
    is_blocked: bool,
    wants_heartbeat: bool,
    acknowledgement: Option<u64>,
    phase: Phase,
    queue_pair: QueuePair,
    flow: Flow,
    outbox: Outbox,
    deframer: Deframer,
    /// Those that are not posted.
    small_buffers: Vec<Buffer>,
    mailbox: Mailbox,
    remote: Option<RemoteMailbox>,
    reported: Option<u64>,
    mtu: usize,
    /// What the peer said in accepting, for the owner.
    greeting: Option<Greeting>,
    /// The last requests that asked for a completion, used a small buffer, and were a message.
    signalled: u64,
    written: u64,
    sent: u64,
    /// Watches that have found a completion outstanding since the last one came.
    silent_for: u32,
}

impl Endpoint {
    pub fn new(
        channel: ChannelId,
        peer: IpAddr,
        queue_pair: QueuePair,
        mailbox: Mailbox,
        small_buffers: Vec<Buffer>,
    ) -> Self {
        Self {
            channel,
            peer,
            is_dirty: false,
            is_listed: false,
            is_blocked: false,
            wants_heartbeat: false,
            acknowledgement: None,
            phase: Phase::Connecting,
            outbox: Outbox::new(queue_pair.shape().depth),
            queue_pair,
            flow: Flow::new(true),
            deframer: Deframer::default(),
            small_buffers,
            mailbox,
            remote: None,
            reported: None,
            mtu: 0,
            greeting: None,
            signalled: 0,
            written: 0,
            sent: 0,
            silent_for: 0,
        }
    }

    pub fn channel(&self) -> ChannelId {
        self.channel
    }

    pub fn peer(&self) -> IpAddr {
        self.peer
    }

    pub fn queue_pair(&self) -> &QueuePair {
        &self.queue_pair
    }

    pub fn mtu(&self) -> usize {
        self.mtu
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn is_halted(&self) -> bool {
        self.phase == Phase::Halted
    }

    /// Adds its key to `dirty`, unless it has done so since its last post.
    pub fn mark_dirty(&mut self, dirty: &mut Vec<u32>) {
        if !mem::replace(&mut self.is_dirty, true) {
            dirty.push(self.queue_pair.key());
        }
    }

    /// Adds its key to `waiting`, and says whether it was not there yet.
    pub fn list_in(&mut self, waiting: &mut Vec<u32>) -> bool {
        let is_new = !mem::replace(&mut self.is_listed, true);
        waiting.extend(is_new.then(|| self.queue_pair.key()));
        is_new
    }

    /// Says whether it still waits. If not, the caller takes it off that list.
    pub fn stays_listed(&mut self) -> bool {
        self.is_listed = self.is_waiting();
        self.is_listed
    }

    pub fn note_blocked(&mut self) {
        self.is_blocked = true;
    }

    pub fn acknowledge(&mut self, value: u64) {
        self.acknowledgement = Some(value);
    }

    pub fn request_heartbeat(&mut self) {
        self.wants_heartbeat = true;
    }

    pub fn wants_heartbeat(&self) -> bool {
        self.wants_heartbeat
    }

    /// Joins the peer that `id` has heard from, and posts the small buffers. This is slow.
    pub fn start(
        &mut self,
        id: &Id,
        Terms { path, is_credited, greeting }: Terms,
    ) -> io::Result<()> {
        (self.flow, self.mtu, self.greeting) = (Flow::new(is_credited), path.mtu, greeting);
        self.queue_pair.start(id, path)?;
        let count = if is_credited { FIRST_CREDITS.min(self.small_buffers.len()) } else { 0 };
        self.small_buffers.drain(..count).try_for_each(|it| self.queue_pair.post_receive(it))
    }

    /// The peer is ready for messages.
    pub fn introduce(&mut self, sink: Sink<'_>) {
        if self.phase == Phase::Connecting {
            self.phase = Phase::Introducing;
            if !self.flow.is_credited() {
                self.open(sink);
            }
        }
    }

    fn open(&mut self, sink: Sink<'_>) {
        self.phase = Phase::Open;
        let greeting = self.greeting.as_ref().map_or(&[][..], |greeting| greeting);
        sink(Event::Established { channel: self.channel, greeting });
    }

    /// Says whether it has anything left to finish.
    pub fn close(&mut self) -> bool {
        let was_open = self.is_open();
        if was_open {
            (self.phase, self.is_blocked) = (Phase::Closed, false);
        }
        was_open
    }

    fn queued(&self) -> usize {
        (self.queue_pair.posted() - self.queue_pair.completed()) as usize
    }

    fn room(&self) -> Room {
        let messages =
            (self.queue_pair.shape().depth - RESERVED_REQUESTS).saturating_sub(self.queued());
        Room { messages, buffers_held: self.queue_pair.buffers_sending() }
    }

    /// Says whether there was room for the packet.
    #[inline]
    pub fn stage(&mut self, parts: &[IoSlice<'_>], stock: &mut Stock) -> bool {
        let room = self.room();
        self.outbox.push(parts, &mut self.flow, stock, room)
    }

    /// Whether, after a post, it is left with work that needs a completion, a buffer or credit.
    pub fn is_waiting(&self) -> bool {
        match self.phase {
            Phase::Connecting | Phase::Halted => false,
            _ if self.flow.is_starved() => true,
            Phase::Introducing => self.remote.is_some(),
            Phase::Probing(_) => true,
            Phase::Open | Phase::Closed => {
                self.is_blocked
                    || self.outbox.has_backlog()
                    || self.flow.wants_empty_message()
                    || (self.acknowledgement.is_some() && self.remote.is_some())
            }
        }
    }

    /// Whether packets wait for a message from the peer.
    pub fn lacks_credit(&self) -> bool {
        (self.is_blocked || self.outbox.has_backlog()) && self.flow.next_size().is_none()
    }

    /// Tells the owner what it was waiting to hear, if that has come about.
    pub fn report(&mut self, stock: &mut Stock, sink: Sink<'_>) {
        if matches!(self.phase, Phase::Probing(probe) if probe <= self.queue_pair.completed()) {
            self.open(sink);
        }
        if self.is_blocked
            && self.is_open()
            && self.outbox.is_writable(&self.flow, stock, self.room())
        {
            self.is_blocked = false;
            sink(Event::Writable { channel: self.channel });
        }
    }

    /// Posts what is due, with one doorbell, and says whether anything was. `works` is only scratch
    /// space.
    pub fn post(&mut self, stock: &mut Stock, works: &mut Vec<(Work, bool)>) -> io::Result<bool> {
        self.is_dirty = false;
        if matches!(self.phase, Phase::Connecting | Phase::Halted) {
            return Ok(false);
        }
        if self.flow.is_refill_urgent() {
            self.refill(stock)?;
        }
        if self.queue_pair.posted() == 0 || self.phase == Phase::Introducing {
            self.push_opening(stock, works);
        }
        self.push_messages(stock, works);
        self.push_writes(works);
        let count = works.len();
        if count > 0 {
            stats::add(Counter::PostedSends, count as u64);
            self.queue_pair.post(works, |it| release(it, &mut self.small_buffers, stock))?;
        }
        // Last, so that a reply does not wait for it.
        self.refill(stock)?;
        Ok(count > 0)
    }

    /// Returns the request's number. A few in each queue report, so that it is seen to empty.
    fn push(&mut self, work: Work, must_report: bool, works: &mut Vec<(Work, bool)>) -> u64 {
        let number = self.queue_pair.posted() + works.len() as u64 + 1;
        let reports =
            must_report || number - self.signalled >= self.queue_pair.shape().depth as u64 / 3;
        if reports {
            self.signalled = number;
        }
        if matches!(work, Work::Send(..)) {
            self.sent = number;
        }
        works.push((work, reports));
        number
    }

    #[cold]
    fn push_opening(&mut self, stock: &mut Stock, works: &mut Vec<(Work, bool)>) {
        if self.queue_pair.posted() == 0
            && let Some(mut buffer) = self.small_buffers.pop()
        {
            buffer.append(&self.mailbox.encode());
            self.flow.spend();
            self.written =
                self.push(Work::Send(Some(buffer), Some(self.flow.format())), true, works);
        }
        if self.phase == Phase::Introducing
            && let Some(remote) = self.remote
            && let Some(mut buffer) = stock.take()
        {
            // Zeros are no acknowledgement.
            buffer.append(&[0; Mailbox::BYTES][..self.mtu.min(Mailbox::BYTES)]);
            self.phase = Phase::Probing(self.push(Work::Write(buffer, remote), true, works));
        }
    }

    fn push_messages(&mut self, stock: &mut Stock, works: &mut Vec<(Work, bool)>) {
        if self.outbox.has_backlog() {
            let room = self.room();
            self.outbox.stage_backlog(&mut self.flow, stock, room);
        }
        let mut holds_buffers = false;
        while let Some((buffer, is_last)) = self.outbox.pop() {
            let length = buffer.bytes().len();
            holds_buffers |= !self.queue_pair.is_inline(length);
            let must_report = length >= ALWAYS_SIGNALLED_BYTES || (is_last && holds_buffers);
            let header = self.flow.header(length);
            self.push(Work::Send(Some(buffer), header), must_report, works);
        }
        // Two requests stay free for the writes.
        let free = (self.queue_pair.shape().depth - 2).saturating_sub(self.queued());
        while works.len() < free && self.flow.wants_empty_message() {
            self.flow.spend();
            let header = self.flow.header(0);
            self.push(Work::Send(None, header), false, works);
        }
    }

    fn push_writes(&mut self, works: &mut Vec<(Work, bool)>) {
        let completed = self.queue_pair.completed();
        // An acknowledgement waits for the one before it, and later ones replace it meanwhile.
        if let (Some(value), Some(remote)) = (self.acknowledgement, self.remote)
            && self.written <= completed
            && let Some(mut buffer) = self.small_buffers.pop()
        {
            buffer.append(&Mailbox::format(value));
            self.acknowledgement = None;
            self.written = self.push(Work::Write(buffer, remote), true, works);
        }
        // Any request in flight that will report its fate tests the path as well.
        if mem::take(&mut self.wants_heartbeat) && self.signalled <= completed {
            self.push(Work::EmptyWrite, true, works);
        }
    }

    pub fn refill(&mut self, stock: &mut Stock) -> io::Result<()> {
        let (is_credited, mut outcome, mut has_posted) = (self.flow.is_credited(), Ok(()), false);
        self.flow.refill(self.queue_pair.shape().depth, |size, held| {
            let buffer = match size {
                Size::Small => self.small_buffers.pop(),
                Size::Large if held == 0 && !is_credited => stock.take_past_limit(),
                Size::Large => stock.take_to_keep(held),
            };
            let Some(buffer) = buffer else { return false };
            outcome = self.queue_pair.post_receive(buffer);
            has_posted = true;
            outcome.is_ok()
        });
        if has_posted {
            stats::add(Counter::PostRecvBufCalled, 1);
        }
        outcome
    }

    /// Says whether the request succeeded.
    pub fn complete(&mut self, done: &Completion, stock: &mut Stock) -> bool {
        let is_done =
            self.queue_pair.complete(done, |it| release(it, &mut self.small_buffers, stock));
        if is_done {
            self.silent_for = 0;
        }
        is_done
    }

    /// Says whether it now has to post. `None` if the peer broke the format, or the adapter gave up.
    #[inline]
    pub fn receive(
        &mut self,
        done: &Completion,
        stock: &mut Stock,
        sink: Sink<'_>,
    ) -> Option<bool> {
        let buffer = self.queue_pair.take_received(done)?;
        let is_first = self.remote.is_none();
        let outcome = match is_first {
            true => self.read_introduction(done.tag(), buffer.bytes(), sink),
            false => self.read_message(done.tag(), buffer.bytes(), sink),
        };
        release(buffer, &mut self.small_buffers, stock);
        outcome
            .map(|()| is_first || self.flow.is_refill_urgent() || self.flow.wants_empty_message())
    }

    #[cold]
    fn read_introduction(&mut self, tag: Option<u32>, bytes: &[u8], sink: Sink<'_>) -> Option<()> {
        self.flow.receive(None)?;
        self.remote =
            Some(RemoteMailbox::decode(bytes).filter(|_| tag == Some(self.flow.format()))?);
        // It can overtake the end of the handshake, and proves as much.
        self.introduce(sink);
        Some(())
    }

    #[inline]
    fn read_message(&mut self, tag: Option<u32>, bytes: &[u8], sink: Sink<'_>) -> Option<()> {
        self.flow.receive(tag)?;
        match self.phase {
            Phase::Open => {}
            // The peer's full-size packet has crossed, or it would not be sending.
            Phase::Introducing | Phase::Probing(_) if self.queue_pair.posted() > 0 => {
                self.open(sink)
            }
            Phase::Closed => return Some(()),
            _ => return None,
        }
        self.deframer.feed(bytes, |bytes| sink(Event::Packet { channel: self.channel, bytes }))
    }

    /// The peer's acknowledgement, if it has grown since the last call.
    pub fn take_acknowledged(&mut self) -> Option<u64> {
        let value = self.mailbox.read().filter(|value| Some(*value) > self.reported)?;
        self.reported = Some(value);
        Some(value)
    }

    /// Says whether the fate of some request is unknown. If no completion is to come, it now wants
    /// a heartbeat, to get one.
    pub fn watch(&mut self) -> bool {
        if self.is_halted() {
            return false;
        }
        let is_unsettled = self.queued() > 0;
        if self.signalled > self.queue_pair.completed() {
            self.silent_for = self.silent_for.saturating_add(1);
        } else {
            self.wants_heartbeat |= is_unsettled;
        }
        is_unsettled
    }

    /// A message to a peer of format 1 also goes unanswered while that peer does not read.
    fn may_wait_for_reader(&self) -> bool {
        !self.flow.is_credited() && self.sent > self.queue_pair.completed()
    }

    /// Whether the path has been silent for its whole timeout. Some adapters take seconds to say so.
    pub fn is_dead(&self) -> bool {
        self.silent_for > WATCHES_PER_TIMEOUT && !self.may_wait_for_reader()
    }

    /// Whether it is silent, and only another channel to its peer can tell why.
    pub fn is_in_doubt(&self) -> bool {
        self.silent_for > 1 && self.may_wait_for_reader()
    }

    /// Whether small packets have crossed and a full-size one seems not to. The peer may give up
    /// first, so half of the timeout is enough.
    pub fn seems_narrow(&self) -> bool {
        matches!(self.phase, Phase::Probing(_)) && self.silent_for >= WATCHES_PER_TIMEOUT / 2
    }

    /// Lets go of what has not been needed since the last call.
    pub fn review(&mut self) {
        self.flow.ledger_mut().map(Ledger::review);
        if !self.has_demand() {
            self.outbox.shrink();
            self.deframer.shrink();
        }
    }

    pub fn has_demand(&self) -> bool {
        !self.is_halted() && self.flow.ledger().is_some_and(Ledger::has_demand)
    }

    /// Gives back the buffers that it had yet to post. The device keeps the rest until [`Self::reset`].
    pub fn halt(&mut self, stock: &mut Stock) {
        (self.phase, self.silent_for) = (Phase::Halted, 0);
        while let Some((buffer, _)) = self.outbox.pop() {
            stock.give_back(buffer);
        }
    }

    /// Stops the queue pair, which is slow. Gives back its small buffers, and returns the large ones.
    pub fn reset(&mut self, small: &mut Stock) -> Vec<Buffer> {
        let mut large = Vec::new();
        self.queue_pair.halt(|buffer| match buffer.capacity() {
            SMALL_BYTES => small.give_back(buffer),
            _ => large.push(buffer),
        });
        self.small_buffers.drain(..).for_each(|buffer| small.give_back(buffer));
        large
    }
}

#[inline]
fn release(mut buffer: Buffer, small_buffers: &mut Vec<Buffer>, stock: &mut Stock) {
    if buffer.capacity() == SMALL_BYTES {
        buffer.clear();
        small_buffers.push(buffer);
    } else {
        stock.give_back(buffer);
    }
}
