//! The data path of one device: its buffers and queues, and the endpoints that share them.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::mem;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::FEWEST_BUFFERS;
use super::completions::{Completions, Seat};
use super::credit::{LARGE_BYTES, SMALL_BYTES};
use super::endpoint::{Endpoint, SMALL_BUFFERS};
use super::raw::{Device, Id, MAX_DEPTH, Mailbox, Path, Shape, Stock, Work};
use crate::link::{Busy, ChannelId, Event, Greeting, Sink};

/// Buffers that go unused for this long are given up.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// Endpoints are named by the keys of their queue pairs.
pub struct Pool {
    endpoints: BTreeMap<u32, Endpoint>,
    seats: BTreeMap<u32, Seat>,
    device: Arc<Device>,
    completions: Completions,
    stock: Stock,
    small_stock: Stock,
    /// This device's part of the large buffers. Their stock's limit differs only in a shortage.
    share: usize,
    works: Vec<(Work, bool)>,
    dirty: Vec<u32>,
    waiting: Vec<u32>,
    /// Endpoints whose mailboxes are looked at.
    heeded: Vec<u32>,
    /// Something that an endpoint may be waiting for has happened.
    is_stirred: bool,
    next_review: Option<Instant>,
    /// Channels that have broken, for the link to end.
    pub failed: Vec<ChannelId>,
    /// Peers to which a packet of this size did not get through, for the link to remember.
    pub narrow: Vec<(IpAddr, usize)>,
    /// Something was posted, or began to wait, since the link last looked.
    pub wants_watch: bool,
    /// Packets were left waiting for credit.
    pub has_lacked_credit: bool,
}

impl Pool {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let mut stock = Stock::new(device, LARGE_BYTES, FEWEST_BUFFERS..32);
        // Without its first region, no channel could send.
        stock.take_past_limit().map(|buffer| stock.give_back(buffer))?;
        Ok(Self {
            endpoints: BTreeMap::new(),
            seats: BTreeMap::new(),
            device: device.clone(),
            completions: Completions::new(device)?,
            stock,
            small_stock: Stock::new(device, SMALL_BYTES, 64..128),
            share: FEWEST_BUFFERS,
            works: Vec::with_capacity(MAX_DEPTH),
            dirty: Vec::new(),
            waiting: Vec::new(),
            heeded: Vec::new(),
            is_stirred: false,
            next_review: None,
            failed: Vec::new(),
            narrow: Vec::new(),
            wants_watch: false,
            has_lacked_credit: false,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    pub fn set_share(&mut self, buffers: usize) {
        (self.share, self.is_stirred) = (buffers, true);
        self.stock.set_limit(buffers);
    }

    pub fn add(&mut self, channel: ChannelId, peer: IpAddr, shape: Shape) -> io::Result<u32> {
        let mailbox = Mailbox::new(&self.device)?;
        let small_buffers = self.small_stock.take_all(SMALL_BUFFERS)?;
        match self.completions.new_queue_pair(shape) {
            Ok((queue_pair, seat)) => {
                let key = queue_pair.key();
                self.seats.insert(key, seat);
                self.endpoints
                    .insert(key, Endpoint::new(channel, peer, queue_pair, mailbox, small_buffers));
                Ok(key)
            }
            Err(error) => {
                small_buffers.into_iter().for_each(|buffer| self.small_stock.give_back(buffer));
                Err(error)
            }
        }
    }

    pub fn get(&self, key: u32) -> io::Result<&Endpoint> {
        Ok(self.endpoints.get(&key).ok_or(io::ErrorKind::NotFound)?)
    }

    pub fn start(&mut self, key: u32, id: &Id, path: Path, is_credited: bool) -> io::Result<()> {
        let endpoint = self.endpoints.get_mut(&key).filter(|it| !it.is_halted());
        endpoint.ok_or(io::ErrorKind::NotConnected)?.start(id, path, is_credited, &mut self.stock)
    }

    /// The connection manager has finished. The channel is reported once its path is proved.
    pub fn introduce(&mut self, key: u32, greeting: Option<Greeting>, sink: Sink<'_>) {
        if let Some(endpoint) = self.endpoints.get_mut(&key) {
            endpoint.introduce(greeting, sink);
            self.post(key);
        }
    }

    /// The endpoint sends what it still holds, and reports nothing more.
    pub fn close(&mut self, key: u32) {
        match self.endpoints.get_mut(&key).is_some_and(Endpoint::close) {
            true => self.post(key),
            false => self.halt(key),
        }
    }

    pub fn halt(&mut self, key: u32) {
        if let Some(endpoint) = self.endpoints.get_mut(&key) {
            self.narrow.extend(endpoint.seems_narrow().then(|| (endpoint.peer, endpoint.mtu())));
            endpoint.halt(&mut self.stock, &mut self.small_stock);
            self.is_stirred = true;
        }
    }

    /// Destroys an endpoint. Poll first, so that none of its completions is left in the queues.
    pub fn remove(&mut self, key: u32) {
        self.halt(key);
        self.endpoints.remove(&key);
        self.seats.remove(&key).into_iter().for_each(|seat| self.completions.vacate(seat));
        self.heed(key, false);
    }

    pub fn heed(&mut self, key: u32, is_heeding: bool) {
        self.heeded.retain(|heeded| *heeded != key);
        self.heeded.extend(is_heeding.then_some(key));
    }

    /// The device says that the queue pair with this number has failed.
    pub fn fail_number(&mut self, number: u32) {
        let found = self.endpoints.iter().find(|(_, it)| it.queue_pair().number() == number);
        found.map(|(key, _)| *key).into_iter().for_each(|key| self.fail(key));
    }

    #[cold]
    fn fail(&mut self, key: u32) {
        self.failed
            .extend(self.endpoints.get(&key).filter(|it| !it.is_halted()).map(|it| it.channel));
        self.halt(key);
    }

    /// The endpoint, if it is open, noted for the next flush.
    pub fn touch(&mut self, key: u32) -> Option<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(&key).filter(|it| it.is_open())?;
        mark_dirty(endpoint, &mut self.dirty);
        Some(endpoint)
    }

    pub fn send(&mut self, key: u32, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        if self.stage(key, parts) { Ok(()) } else { self.make_room_and_send(key, parts) }
    }

    #[inline(never)]
    fn make_room_and_send(&mut self, key: u32, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        self.flush();
        self.reap();
        if self.stage(key, parts) || (self.await_sends() && self.stage(key, parts)) {
            return Ok(());
        }
        if let Some(endpoint) = self.endpoints.get_mut(&key).filter(|it| it.is_open()) {
            endpoint.is_blocked = true;
            self.has_lacked_credit |= endpoint.lacks_credit();
            self.wants_watch |= list_as_waiting(endpoint, &mut self.waiting);
        }
        Err(Busy)
    }

    fn stage(&mut self, key: u32, parts: &[IoSlice<'_>]) -> bool {
        self.endpoints.get_mut(&key).filter(|it| it.is_open()).is_some_and(|endpoint| {
            mark_dirty(endpoint, &mut self.dirty);
            endpoint.stage(parts, &mut self.stock)
        })
    }

    /// Asks to be woken by a send completion. Says whether it had to, and so has looked again.
    fn await_sends(&mut self) -> bool {
        let is_new = self.completions.arm_sends();
        if is_new {
            self.reap();
        }
        is_new
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        while let Some(key) = self.dirty.pop() {
            self.post(key);
        }
    }

    #[inline(never)]
    fn post(&mut self, key: u32) {
        if self.post_once(key) {
            self.reap();
            if self.post_once(key) && self.await_sends() {
                self.post_once(key);
            }
        }
    }

    /// Says whether the endpoint is left waiting.
    fn post_once(&mut self, key: u32) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(&key) else { return false };
        endpoint.is_dirty = false;
        let Ok(has_posted) = endpoint.post(&mut self.stock, &mut self.works) else {
            self.fail(key);
            return false;
        };
        self.wants_watch |= has_posted;
        self.is_stirred |= has_posted;
        let is_waiting = endpoint.is_waiting();
        if is_waiting {
            self.has_lacked_credit |=
                (has_posted || !endpoint.is_listed) && endpoint.lacks_credit();
            self.wants_watch |= list_as_waiting(endpoint, &mut self.waiting);
        }
        is_waiting
    }

    #[inline(always)]
    fn reap(&mut self) {
        let mut broken = Vec::new();
        self.completions.drain_sends(|done| {
            if let Some(endpoint) = self.endpoints.get_mut(&done.key()).filter(|it| !it.is_halted())
            {
                self.is_stirred = true;
                broken.extend((!endpoint.complete(done, &mut self.stock)).then(|| done.key()));
            }
        });
        broken.into_iter().for_each(|key| self.fail(key));
    }

    /// Says whether any message had come.
    #[inline(always)]
    pub fn receive(&mut self, sink: Sink<'_>) -> bool {
        let has_come = self.completions.has_arrivals();
        if has_come {
            self.take_arrivals(sink);
        }
        has_come
    }

    #[inline(never)]
    fn take_arrivals(&mut self, sink: Sink<'_>) {
        let mut broken = Vec::new();
        self.completions.drain_arrivals(|done| {
            let endpoint = self.endpoints.get_mut(&done.key());
            if let Some(endpoint) =
                endpoint.filter(|it| !it.is_halted() && !broken.contains(&done.key()))
            {
                match endpoint.receive(done, &mut self.stock, sink) {
                    Some(true) => mark_dirty(endpoint, &mut self.dirty),
                    Some(false) => {}
                    None => broken.push(done.key()),
                }
            }
        });
        broken.into_iter().for_each(|key| self.fail(key));
        self.is_stirred = true;
        self.flush();
        self.resume(sink);
    }

    pub fn poll(&mut self, sink: Sink<'_>) {
        self.receive(sink);
        for key in &self.heeded {
            if let Some(endpoint) = self.endpoints.get_mut(key).filter(|it| it.is_open())
                && let Some(value) = endpoint.take_acknowledged()
            {
                sink(Event::Acknowledged { channel: endpoint.channel, value });
            }
        }
        self.reap();
        self.flush();
        self.resume(sink);
    }

    /// Lets the endpoints that wait try again, if anything has changed.
    #[inline(always)]
    fn resume(&mut self, sink: Sink<'_>) {
        while mem::take(&mut self.is_stirred) && !self.waiting.is_empty() {
            self.resume_each(sink);
        }
    }

    #[inline(never)]
    fn resume_each(&mut self, sink: Sink<'_>) {
        for index in 0..self.waiting.len() {
            self.post_once(self.waiting[index]);
        }
        self.waiting.retain(|key| {
            self.endpoints.get_mut(key).is_some_and(|endpoint| {
                endpoint.report(&self.stock, sink);
                endpoint.is_listed = endpoint.is_waiting();
                endpoint.is_listed
            })
        });
        if !self.waiting.is_empty() {
            // So that the same one is not always first at scarce buffers.
            self.waiting.rotate_left(1);
            self.await_sends();
        }
    }

    /// Send completions wake the owner only while something waits.
    pub fn arm(&mut self) {
        self.completions.arm_receives();
        if !self.waiting.is_empty() {
            self.completions.arm_sends();
        }
    }

    /// Fails the paths that have been silent for too long, after a poll. Says whether the pool needs
    /// another look.
    pub fn watch(&mut self, sink: Sink<'_>) -> bool {
        let (mut is_unsettled, mut dead, mut doubted) = (false, Vec::new(), Vec::new());
        for (key, endpoint) in &mut self.endpoints {
            is_unsettled |= endpoint.watch();
            dead.extend(endpoint.is_dead().then_some(*key));
            doubted.extend(endpoint.is_in_doubt().then_some(endpoint.peer));
        }
        dead.into_iter().for_each(|key| self.fail(key));
        for endpoint in self.endpoints.values_mut().filter(|it| it.is_open()) {
            endpoint.wants_heartbeat |= doubted.contains(&endpoint.peer);
            if endpoint.wants_heartbeat {
                mark_dirty(endpoint, &mut self.dirty);
            }
        }
        // Stopped peers can come to hold every buffer, and must not hold up the rest.
        let is_starved = !self.waiting.is_empty() && self.stock.available() == 0;
        if !self.stock.take_activity() && is_starved {
            self.stock.stretch(FEWEST_BUFFERS);
            self.is_stirred = true;
        }
        self.flush();
        self.resume(sink);
        is_unsettled || is_starved
    }

    /// Gives up buffers that are no longer needed, and says when to do so next.
    pub fn review(&mut self, now: Instant) -> Option<Instant> {
        if self.next_review.take_if(|due| *due <= now).is_some() {
            for endpoint in self.endpoints.values_mut().filter(|it| it.is_open()) {
                endpoint.review();
                mark_dirty(endpoint, &mut self.dirty);
            }
            self.flush();
            self.stock.trim();
            self.small_stock.trim();
            self.stock.set_limit(self.share);
        }
        let may_shrink = || {
            self.stock.has_grown()
                || self.small_stock.has_grown()
                || self.endpoints.values().any(Endpoint::has_demand)
        };
        self.next_review = self.next_review.or_else(|| may_shrink().then(|| now + REVIEW_INTERVAL));
        self.next_review
    }

    pub fn release_free_buffers(&mut self) {
        self.stock.release_from(0);
        self.small_stock.release_from(0);
    }
}

impl AsFd for Pool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}

fn mark_dirty(endpoint: &mut Endpoint, dirty: &mut Vec<u32>) {
    if !mem::replace(&mut endpoint.is_dirty, true) {
        dirty.push(endpoint.queue_pair().key());
    }
}

/// Says whether it was not listed yet.
fn list_as_waiting(endpoint: &mut Endpoint, waiting: &mut Vec<u32>) -> bool {
    let is_new = !mem::replace(&mut endpoint.is_listed, true);
    waiting.extend(is_new.then(|| endpoint.queue_pair().key()));
    is_new
}
