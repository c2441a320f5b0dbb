//! The data path of one device's connected channels. They borrow buffers and queues from its pool.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::budget::FEWEST_BUFFERS;
use super::endpoint::Endpoint;
use super::pool::Pool;
use super::raw::{MAX_DEPTH, Work};
use crate::link::{Busy, ChannelId, Event, Sink};

/// Buffers that go unused for this long are given up.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// What the data path leaves for the link to act on, and to clear.
#[derive(Default)]
pub struct Notices {
    /// Channels that have broken.
    pub failed: Vec<ChannelId>,
    /// Peers to which a packet of this size did not get through, for the manager.
    pub narrow: Vec<(IpAddr, usize)>,
    /// Something was posted, or began to wait.
    pub wants_watch: bool,
    /// Packets were left waiting for credit.
    pub has_lacked_credit: bool,
}

/// Each is named by the key of its queue pair.
#[derive(Default)]
pub struct Endpoints {
    endpoints: BTreeMap<u32, Endpoint>,
    works: Vec<(Work, bool)>,
    dirty: Vec<u32>,
    waiting: Vec<u32>,
    /// Those whose mailboxes are looked at.
    polled_for_acks: Vec<u32>,
    /// Something that one may be waiting for has happened.
    should_retry: bool,
    next_review: Option<Instant>,
    notices: Notices,
}

impl Endpoints {
    pub fn notices(&mut self) -> &mut Notices {
        &mut self.notices
    }

    /// The pool may have more buffers to give.
    pub fn retry_soon(&mut self) {
        self.should_retry = true;
    }

    /// The pool has new buffers, which any receiver may have been waiting to post.
    pub fn refill(&mut self, pool: &mut Pool, sink: Sink<'_>) {
        self.endpoints.values_mut().for_each(|endpoint| endpoint.mark_dirty(&mut self.dirty));
        self.should_retry = true;
        self.flush(pool);
        self.resume(pool, sink);
    }

    /// Takes in an endpoint that has been started.
    pub fn insert(&mut self, pool: &mut Pool, endpoint: Endpoint) -> io::Result<()> {
        self.works.reserve(MAX_DEPTH);
        self.endpoints.entry(endpoint.queue_pair().key()).or_insert(endpoint).refill(pool.large())
    }

    pub fn get(&self, key: u32) -> Option<&Endpoint> {
        self.endpoints.get(&key)
    }

    /// The connection manager has finished. The channel is reported once its path is proved.
    pub fn introduce(&mut self, pool: &mut Pool, key: u32, sink: Sink<'_>) {
        if let Some(endpoint) = self.endpoints.get_mut(&key) {
            endpoint.introduce(sink);
            self.post(pool, key);
        }
    }

    /// The endpoint sends what it still holds, and reports nothing more.
    pub fn close(&mut self, pool: &mut Pool, key: u32) {
        match self.endpoints.get_mut(&key).is_some_and(Endpoint::close) {
            true => self.post(pool, key),
            false => self.halt(pool, key),
        }
    }

    pub fn halt(&mut self, pool: &mut Pool, key: u32) {
        if let Some(endpoint) = self.endpoints.get_mut(&key) {
            self.notices
                .narrow
                .extend(endpoint.seems_narrow().then(|| (endpoint.peer(), endpoint.mtu())));
            endpoint.halt(pool.large());
            self.should_retry = true;
        }
    }

    /// Gives up an endpoint, halted. Its remaining completions are ignored.
    pub fn remove(&mut self, pool: &mut Pool, key: u32) -> Option<Endpoint> {
        self.halt(pool, key);
        self.poll_acks(key, false);
        self.endpoints.remove(&key)
    }

    pub fn poll_acks(&mut self, key: u32, is_on: bool) {
        self.polled_for_acks.retain(|polled| *polled != key);
        self.polled_for_acks.extend(is_on.then_some(key));
    }

    /// The device says that the queue pair with this number has failed.
    pub fn fail_number(&mut self, pool: &mut Pool, number: u32) {
        let found = self.endpoints.iter().find(|(_, it)| it.queue_pair().number() == number);
        found.map(|(key, _)| *key).into_iter().for_each(|key| self.fail(pool, key));
    }

    #[cold]
    fn fail(&mut self, pool: &mut Pool, key: u32) {
        self.notices
            .failed
            .extend(self.endpoints.get(&key).filter(|it| !it.is_halted()).map(|it| it.channel()));
        self.halt(pool, key);
    }

    /// The endpoint, if it is open, noted for the next flush.
    pub fn touch(&mut self, key: u32) -> Option<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(&key).filter(|it| it.is_open())?;
        endpoint.mark_dirty(&mut self.dirty);
        Some(endpoint)
    }

    pub fn send(&mut self, pool: &mut Pool, key: u32, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        if self.stage(pool, key, parts) {
            Ok(())
        } else {
            self.make_room_and_send(pool, key, parts)
        }
    }

    #[inline(never)]
    fn make_room_and_send(
        &mut self,
        pool: &mut Pool,
        key: u32,
        parts: &[IoSlice<'_>],
    ) -> Result<(), Busy> {
        self.flush(pool);
        self.reap(pool);
        if self.stage(pool, key, parts) || (self.await_sends(pool) && self.stage(pool, key, parts))
        {
            return Ok(());
        }
        if let Some(endpoint) = self.endpoints.get_mut(&key).filter(|it| it.is_open()) {
            endpoint.note_blocked();
            self.notices.has_lacked_credit |= endpoint.lacks_credit();
            self.notices.wants_watch |= endpoint.list_in(&mut self.waiting);
        }
        Err(Busy)
    }

    fn stage(&mut self, pool: &mut Pool, key: u32, parts: &[IoSlice<'_>]) -> bool {
        self.endpoints.get_mut(&key).filter(|it| it.is_open()).is_some_and(|endpoint| {
            endpoint.mark_dirty(&mut self.dirty);
            endpoint.stage(parts, pool.large())
        })
    }

    /// Asks to be woken by a send completion. Says whether it had to, and so has looked again.
    fn await_sends(&mut self, pool: &mut Pool) -> bool {
        let is_new = pool.completions().arm_sends();
        if is_new {
            self.reap(pool);
        }
        is_new
    }

    #[inline(always)]
    pub fn flush(&mut self, pool: &mut Pool) {
        while let Some(key) = self.dirty.pop() {
            self.post(pool, key);
        }
    }

    #[inline(never)]
    fn post(&mut self, pool: &mut Pool, key: u32) {
        if self.post_once(pool, key) {
            self.reap(pool);
            if self.post_once(pool, key) && self.await_sends(pool) {
                self.post_once(pool, key);
            }
        }
    }

    /// Says whether the endpoint is left waiting.
    fn post_once(&mut self, pool: &mut Pool, key: u32) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(&key) else { return false };
        let Ok(has_posted) = endpoint.post(pool.large(), &mut self.works) else {
            self.fail(pool, key);
            return false;
        };
        self.notices.wants_watch |= has_posted;
        self.should_retry |= has_posted;
        let is_waiting = endpoint.is_waiting();
        if is_waiting {
            let is_new = endpoint.list_in(&mut self.waiting);
            self.notices.has_lacked_credit |= (has_posted || is_new) && endpoint.lacks_credit();
            self.notices.wants_watch |= is_new;
        }
        is_waiting
    }

    #[inline(always)]
    fn reap(&mut self, pool: &mut Pool) {
        let mut broken = Vec::new();
        pool.drain_sends(|done, stock| {
            if let Some(endpoint) = self.endpoints.get_mut(&done.key()).filter(|it| !it.is_halted())
            {
                self.should_retry = true;
                broken.extend((!endpoint.complete(done, stock)).then(|| done.key()));
            }
        });
        broken.into_iter().for_each(|key| self.fail(pool, key));
    }

    /// Says whether any message had come.
    #[inline(always)]
    pub fn receive(&mut self, pool: &mut Pool, sink: Sink<'_>) -> bool {
        let has_come = pool.completions().has_arrivals();
        if has_come {
            self.take_arrivals(pool, sink);
        }
        has_come
    }

    #[inline(never)]
    fn take_arrivals(&mut self, pool: &mut Pool, sink: Sink<'_>) {
        let mut broken = Vec::new();
        pool.drain_arrivals(|done, stock| {
            let endpoint = self.endpoints.get_mut(&done.key());
            if let Some(endpoint) =
                endpoint.filter(|it| !it.is_halted() && !broken.contains(&done.key()))
            {
                match endpoint.receive(done, stock, sink) {
                    Some(true) => endpoint.mark_dirty(&mut self.dirty),
                    Some(false) => {}
                    None => broken.push(done.key()),
                }
            }
        });
        broken.into_iter().for_each(|key| self.fail(pool, key));
        self.should_retry = true;
        self.flush(pool);
        self.resume(pool, sink);
    }

    pub fn poll(&mut self, pool: &mut Pool, sink: Sink<'_>) {
        self.receive(pool, sink);
        for key in &self.polled_for_acks {
            if let Some(endpoint) = self.endpoints.get_mut(key).filter(|it| it.is_open())
                && let Some(value) = endpoint.take_acknowledged()
            {
                sink(Event::Acknowledged { channel: endpoint.channel(), value });
            }
        }
        self.reap(pool);
        self.flush(pool);
        self.resume(pool, sink);
    }

    /// Lets the endpoints that wait try again, if anything has changed.
    #[inline(always)]
    fn resume(&mut self, pool: &mut Pool, sink: Sink<'_>) {
        while mem::take(&mut self.should_retry) && !self.waiting.is_empty() {
            self.resume_each(pool, sink);
        }
    }

    #[inline(never)]
    fn resume_each(&mut self, pool: &mut Pool, sink: Sink<'_>) {
        for index in 0..self.waiting.len() {
            self.post_once(pool, self.waiting[index]);
        }
        self.waiting.retain(|key| {
            self.endpoints.get_mut(key).is_some_and(|endpoint| {
                endpoint.report(pool.large(), sink);
                endpoint.stays_listed()
            })
        });
        if !self.waiting.is_empty() {
            // So that the same one is not always first at scarce buffers.
            self.waiting.rotate_left(1);
            self.await_sends(pool);
        }
    }

    /// Send completions wake the owner only while something waits.
    pub fn arm(&mut self, pool: &mut Pool) {
        pool.completions().arm_receives();
        if !self.waiting.is_empty() {
            pool.completions().arm_sends();
        }
    }

    /// Fails the paths that have been silent for too long, after a poll. Says whether they need
    /// another look.
    pub fn watch(&mut self, pool: &mut Pool, sink: Sink<'_>) -> bool {
        let (mut is_unsettled, mut dead, mut doubted) = (false, Vec::new(), Vec::new());
        for (key, endpoint) in &mut self.endpoints {
            is_unsettled |= endpoint.watch();
            dead.extend(endpoint.is_dead().then_some(*key));
            doubted.extend(endpoint.is_in_doubt().then_some(endpoint.peer()));
        }
        dead.into_iter().for_each(|key| self.fail(pool, key));
        for endpoint in self.endpoints.values_mut().filter(|it| it.is_open()) {
            if doubted.contains(&endpoint.peer()) {
                endpoint.request_heartbeat();
            }
            if endpoint.wants_heartbeat() {
                endpoint.mark_dirty(&mut self.dirty);
            }
        }
        // Stopped peers can come to hold every buffer, and must not hold up the rest.
        let is_starved = !self.waiting.is_empty() && pool.large().available() == 0;
        if !pool.large().take_activity() && is_starved {
            pool.large().stretch(FEWEST_BUFFERS);
            self.should_retry = true;
        }
        self.flush(pool);
        self.resume(pool, sink);
        is_unsettled || is_starved
    }

    /// Gives up buffers that are no longer needed, and says when to do so next.
    pub fn review(&mut self, pool: &mut Pool, now: Instant) -> Option<Instant> {
        if self.next_review.take_if(|due| *due <= now).is_some() {
            for endpoint in self.endpoints.values_mut().filter(|it| it.is_open()) {
                endpoint.review();
                endpoint.mark_dirty(&mut self.dirty);
            }
            self.flush(pool);
            pool.trim();
        }
        let has_grown = pool.large().has_grown();
        let may_shrink = || has_grown || self.endpoints.values().any(Endpoint::has_demand);
        self.next_review = self.next_review.or_else(|| may_shrink().then(|| now + REVIEW_INTERVAL));
        self.next_review
    }
}
