//! The data path of one device: its buffers and queues, and the endpoints that share them.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::endpoint::{Endpoint, Phase};
use super::raw::{
    CompletionChannel, CompletionQueue, Device, Mailbox, QueuePair, Receiver, SEND_QUEUE_DEPTH,
    SendSlots, Work,
};
use crate::link::{Busy, ChannelId, Event, Sink};

/// The send completion queue starts with room for this many channels, and grows.
const INITIAL_CHANNELS: usize = 16;

/// Endpoints are named by the numbers of their queue pairs.
pub struct Pool {
    endpoints: BTreeMap<u32, Endpoint>,
    device: Arc<Device>,
    events: Arc<CompletionChannel>,
    receiver: Receiver,
    sends: CompletionQueue,
    slots: SendSlots,
    works: Vec<(Work, Option<u64>)>,
    dirty: Vec<u32>,
    blocked: Vec<u32>,
    /// Endpoints whose mailboxes are looked at.
    heeded: Vec<u32>,
    /// Channels that have broken, for the link to end.
    pub failed: Vec<ChannelId>,
    /// Something was posted since the link last looked.
    pub has_posted: bool,
}

impl Pool {
    /// A pool of `slots` buffers for receiving and as many for sending.
    pub fn new(device: &Arc<Device>, slots: usize) -> io::Result<Self> {
        let events = CompletionChannel::new(device)?;
        let mut receiver = Receiver::new(&events, slots)?;
        // The owner may already be asleep, having armed the link before this pool was in it.
        receiver.completions.arm();
        Ok(Self {
            endpoints: BTreeMap::new(),
            device: device.clone(),
            receiver,
            sends: CompletionQueue::new(&events, INITIAL_CHANNELS * SEND_QUEUE_DEPTH)?,
            slots: SendSlots::new(device, slots)?,
            events,
            works: Vec::with_capacity(SEND_QUEUE_DEPTH),
            dirty: Vec::new(),
            blocked: Vec::new(),
            heeded: Vec::new(),
            failed: Vec::new(),
            has_posted: false,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    pub fn add(&mut self, channel: ChannelId) -> io::Result<u32> {
        // A failing queue pair completes every request, signalled or not.
        self.sends.reserve((self.endpoints.len() + 1) * SEND_QUEUE_DEPTH)?;
        let queue_pair = QueuePair::new(&self.sends, &self.receiver)?;
        let number = queue_pair.number();
        let endpoint = Endpoint::new(channel, queue_pair, Mailbox::new(&self.device)?);
        self.endpoints.insert(number, endpoint);
        Ok(number)
    }

    pub fn queue_pair(&self, number: u32) -> Option<&QueuePair> {
        self.endpoints.get(&number).map(|endpoint| &endpoint.queue_pair)
    }

    /// Reports the channel established, unless its first message has already done so.
    pub fn open(&mut self, number: u32, greeting: &[u8], sink: Sink<'_>) {
        if let Some(endpoint) = self.endpoints.get_mut(&number) {
            open(endpoint, greeting, sink);
            mark_dirty(endpoint, &mut self.dirty);
            self.flush();
        }
    }

    /// Posts what the endpoint still holds. It reports nothing more.
    pub fn close(&mut self, number: u32) {
        if let Some(endpoint) = self.endpoints.get_mut(&number) {
            let was_open = mem::replace(&mut endpoint.phase, Phase::Closed) == Phase::Open;
            if !was_open || endpoint.post(&mut self.slots, &mut self.works).is_err() {
                endpoint.halt(&mut self.slots);
            }
        }
    }

    pub fn halt(&mut self, number: u32) {
        if let Some(endpoint) = self.endpoints.get_mut(&number)
            && endpoint.phase != Phase::Halted
        {
            endpoint.halt(&mut self.slots);
        }
    }

    /// Destroys a halted endpoint. Poll first: the completions that return its receive buffers
    /// would go with it.
    pub fn remove(&mut self, number: u32) {
        self.endpoints.remove(&number);
        self.heed(number, false);
    }

    pub fn heed(&mut self, number: u32, is_heeding: bool) {
        self.heeded.retain(|heeded| *heeded != number);
        self.heeded.extend(is_heeding.then_some(number));
    }

    pub fn fail(&mut self, number: u32) {
        if let Some(endpoint) = self.endpoints.get_mut(&number) {
            fail(endpoint, &mut self.slots, &mut self.failed);
        }
    }

    /// The endpoint, if it is open, noted for the next flush.
    pub fn touch(&mut self, number: u32) -> Option<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(&number).filter(|it| it.phase == Phase::Open)?;
        mark_dirty(endpoint, &mut self.dirty);
        Some(endpoint)
    }

    pub fn send(&mut self, number: u32, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        if self.stage(number, parts) { Ok(()) } else { self.make_room_and_send(number, parts) }
    }

    #[inline(never)]
    fn make_room_and_send(&mut self, number: u32, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        self.flush();
        self.reap();
        if self.stage(number, parts) || (self.await_sends() && self.stage(number, parts)) {
            return Ok(());
        }
        if let Some(endpoint) = self.endpoints.get_mut(&number)
            && !mem::replace(&mut endpoint.is_blocked, true)
        {
            self.blocked.push(number);
        }
        Err(Busy)
    }

    fn stage(&mut self, number: u32, parts: &[IoSlice<'_>]) -> bool {
        let endpoint = self.endpoints.get_mut(&number).filter(|it| it.phase == Phase::Open);
        endpoint.is_some_and(|endpoint| {
            mark_dirty(endpoint, &mut self.dirty);
            endpoint.stage(parts, &mut self.slots)
        })
    }

    /// Asks to be woken by a send completion. Says whether it had to, and so has looked again.
    fn await_sends(&mut self) -> bool {
        let is_new = self.sends.arm();
        if is_new {
            self.reap();
        }
        is_new
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        while let Some(number) = self.dirty.pop() {
            self.post(number);
        }
    }

    #[inline(never)]
    fn post(&mut self, number: u32) -> Option<()> {
        let mut endpoint = self.endpoints.get_mut(&number)?;
        if endpoint.holds_acknowledgement() {
            self.reap();
            if self.endpoints.get(&number)?.holds_acknowledgement() {
                self.await_sends();
            }
            endpoint = self.endpoints.get_mut(&number)?;
        }
        endpoint.is_dirty = false;
        if endpoint.phase == Phase::Open {
            self.has_posted = true;
            if endpoint.post(&mut self.slots, &mut self.works).is_err() {
                fail(endpoint, &mut self.slots, &mut self.failed);
            }
        }
        Some(())
    }

    fn reap(&mut self) {
        self.sends.drain_sends(|number, request| {
            let Some(endpoint) = self.endpoints.get_mut(&number) else { return };
            let Some(request) = request else {
                return fail(endpoint, &mut self.slots, &mut self.failed);
            };
            endpoint.complete(request, &mut self.slots);
            if endpoint.acknowledgement.is_some() {
                mark_dirty(endpoint, &mut self.dirty);
            }
        });
    }

    /// Says whether any message had come.
    #[inline(always)]
    pub fn receive(&mut self, sink: Sink<'_>) -> bool {
        let has_come = self.receiver.has_arrivals();
        if has_come {
            self.take_arrivals(sink);
        }
        has_come
    }

    #[inline(never)]
    fn take_arrivals(&mut self, sink: Sink<'_>) {
        self.receiver.drain(|number, received| {
            let Some(endpoint) = self.endpoints.get_mut(&number).filter(|it| it.is_live()) else {
                return;
            };
            // The peer's first message can overtake the end of the handshake, and proves as much.
            if open(endpoint, &[], sink) || endpoint.acknowledgement.is_some() {
                mark_dirty(endpoint, &mut self.dirty);
            }
            if endpoint.receive(received, sink).is_err() {
                fail(endpoint, &mut self.slots, &mut self.failed);
            }
        });
        if self.receiver.is_low() {
            self.refill();
        }
        self.flush();
    }

    #[inline(never)]
    fn refill(&mut self) {
        if self.receiver.refill().is_err() {
            let open = self.endpoints.values_mut().filter(|it| it.phase == Phase::Open);
            open.for_each(|endpoint| fail(endpoint, &mut self.slots, &mut self.failed));
        }
    }

    pub fn poll(&mut self, sink: Sink<'_>) {
        // A message that has just come should not wait for this.
        if !self.receive(sink) && self.receiver.has_batch() {
            self.refill();
        }
        for number in &self.heeded {
            if let Some(endpoint) =
                self.endpoints.get_mut(number).filter(|it| it.phase == Phase::Open)
                && let Some(value) = endpoint.take_acknowledged()
            {
                sink(Event::Acknowledged { channel: endpoint.channel, value });
            }
        }
        self.reap();
        self.flush();
        if !self.blocked.is_empty() {
            self.unblock(sink);
        }
    }

    fn unblock(&mut self, sink: Sink<'_>) {
        self.blocked.retain(|number| {
            let endpoint = self.endpoints.get_mut(number).filter(|it| it.phase == Phase::Open);
            let Some(endpoint) = endpoint else { return false };
            if endpoint.has_room(&self.slots) {
                endpoint.is_blocked = false;
                sink(Event::Writable { channel: endpoint.channel });
            }
            endpoint.is_blocked
        });
    }

    /// Send completions wake the owner only while something waits for one.
    pub fn arm(&mut self) {
        self.events.take_events([&mut self.receiver.completions, &mut self.sends]);
        self.receiver.completions.arm();
        if !self.blocked.is_empty() || self.endpoints.values().any(Endpoint::holds_acknowledgement)
        {
            self.sends.arm();
        }
    }

    /// Says whether the pool needs another look. Failed sends are found this way, since Soft-RoCE
    /// cannot be asked for an event on errors alone.
    pub fn watch(&mut self) -> bool {
        let mut is_unsettled = !self.blocked.is_empty();
        for endpoint in self.endpoints.values_mut().filter(|it| it.phase == Phase::Open) {
            is_unsettled |= endpoint.watch();
            if endpoint.wants_heartbeat {
                mark_dirty(endpoint, &mut self.dirty);
            }
        }
        self.relieve_starvation();
        self.flush();
        is_unsettled
    }

    /// Enough stopped peers would pin every buffer. A channel left with none ends the one that pins
    /// most, whose session resends once its peer runs again.
    fn relieve_starvation(&mut self) {
        let mut blocked = self.blocked.iter().filter_map(|number| self.endpoints.get(number));
        if self.slots.available() == 0 && blocked.any(|it| it.is_live() && it.buffers() == 0) {
            let stuck = self.endpoints.values_mut().filter(|it| it.is_live() && it.is_stuck());
            if let Some(endpoint) = stuck.max_by_key(|it| it.buffers()) {
                fail(endpoint, &mut self.slots, &mut self.failed);
            }
        }
    }
}

impl AsFd for Pool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

fn mark_dirty(endpoint: &mut Endpoint, dirty: &mut Vec<u32>) {
    if !mem::replace(&mut endpoint.is_dirty, true) {
        dirty.push(endpoint.queue_pair.number());
    }
}

/// Says whether the endpoint was still connecting.
fn open(endpoint: &mut Endpoint, greeting: &[u8], sink: Sink<'_>) -> bool {
    let was_connecting = endpoint.phase == Phase::Connecting;
    if was_connecting {
        endpoint.phase = Phase::Open;
        sink(Event::Established { channel: endpoint.channel, greeting });
    }
    was_connecting
}

fn fail(endpoint: &mut Endpoint, slots: &mut SendSlots, failed: &mut Vec<ChannelId>) {
    if endpoint.is_live() {
        failed.push(endpoint.channel);
        endpoint.halt(slots);
    }
}
