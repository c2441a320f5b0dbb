//! The slow half of one device's data path: it makes, starts, resets and destroys the endpoints, and
//! registers their memory. The link has an endpoint only from its start until it is halted.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use super::access::Access;
use super::credit::SMALL_BYTES;
use super::endpoint::{Endpoint, SMALL_BUFFERS, Terms};
use super::pool::Pool;
use super::raw::{
    CompletionChannel, CompletionQueue, Device, Id, Mailbox, QueuePair, Shape, SharedCompletions,
    Stock,
};
use crate::link::ChannelId;

/// Each pair of completion queues is twice as large as the one before, so that a poll has few to look
/// at. Drivers keep one entry spare, and round up to a power of two.
const FIRST_ENTRIES: usize = 511;

pub struct Workshop {
    adapter: u64,
    /// By the key of the queue pair.
    berths: BTreeMap<u32, Berth>,
    small: Stock,
    queues: Vec<Queues>,
    events: Arc<CompletionChannel>,
    device: Arc<Device>,
}

struct Queues {
    receives: Arc<SharedCompletions>,
    sends: Arc<SharedCompletions>,
    /// The entries that no queue pair has reserved. An overrun would break them all.
    vacant: usize,
}

struct Berth {
    /// `None` while the link has it.
    endpoint: Option<Endpoint>,
    number: u32,
    /// Which completion queues it uses, and how many of their entries.
    queues: usize,
    entries: usize,
}

impl Workshop {
    /// Also gives the link its half.
    pub fn new(adapter: u64, device: &Arc<Device>, link: Access<'_>) -> io::Result<Self> {
        let events = CompletionChannel::new(device)?;
        let pool = Pool::new(device, events.clone())?;
        link.try_with(|link| link.data_paths.insert(adapter, pool))?;
        Ok(Self {
            adapter,
            berths: BTreeMap::new(),
            small: Stock::new(device, SMALL_BYTES, 64..128),
            queues: Vec::new(),
            events,
            device: device.clone(),
        })
    }

    /// Destroys the link's half too.
    pub fn close(self, link: Access<'_>) {
        drop(link.with(|link, _| link.data_paths.remove(self.adapter)));
    }

    pub fn is_empty(&self) -> bool {
        self.berths.is_empty()
    }

    /// Makes an endpoint, and returns its key.
    pub fn add(
        &mut self,
        channel: ChannelId,
        peer: IpAddr,
        shape: Shape,
        link: Access<'_>,
    ) -> io::Result<u32> {
        let mailbox = Mailbox::new(&self.device)?;
        let queues = match self.queues.iter().position(|it| it.vacant >= shape.depth) {
            Some(queues) => queues,
            None => self.add_queues(shape.depth, link)?,
        };
        let Queues { receives, sends, vacant } = &mut self.queues[queues];
        let queue_pair = QueuePair::new(sends, receives, shape)?;
        let (key, number) = (queue_pair.key(), queue_pair.number());
        let small_buffers = self.small.take_all(SMALL_BUFFERS)?;
        let endpoint = Some(Endpoint::new(channel, peer, queue_pair, mailbox, small_buffers));
        *vacant -= shape.depth;
        self.berths.insert(key, Berth { endpoint, number, queues, entries: shape.depth });
        Ok(key)
    }

    fn add_queues(&mut self, least: usize, link: Access<'_>) -> io::Result<usize> {
        let doubled = ((FIRST_ENTRIES + 1) << self.queues.len().min(8)) - 1;
        let vacant = doubled.min(self.device.max_completions()).max(least);
        let receives = CompletionQueue::new(&self.events, vacant)?;
        let sends = CompletionQueue::new(&self.events, vacant)?;
        self.queues.push(Queues { receives: receives.shared(), sends: sends.shared(), vacant });
        link.with_data_path(self.adapter, |_, pool, _| {
            pool.completions().add_pair(receives, sends)
        });
        Ok(self.queues.len() - 1)
    }

    /// The number of an endpoint's queue pair.
    pub fn number(&self, key: u32) -> io::Result<u32> {
        Ok(self.berths.get(&key).ok_or(io::ErrorKind::NotFound)?.number)
    }

    /// Joins an endpoint to the peer that `id` has heard from, and hands it to the link.
    pub fn start(&mut self, key: u32, id: &Id, terms: Terms, link: Access<'_>) -> io::Result<()> {
        let slot = &mut self.berths.get_mut(&key).ok_or(io::ErrorKind::NotFound)?.endpoint;
        slot.as_mut().ok_or(io::ErrorKind::NotConnected)?.start(id, terms)?;
        link.try_with(|link| link.install(self.adapter, slot))
    }

    /// Takes an endpoint back, stops its traffic for good, and frees its buffers.
    pub fn halt(&mut self, key: u32, link: Access<'_>) {
        let Some(Berth { endpoint, .. }) = self.berths.get_mut(&key) else { return };
        if endpoint.is_none() {
            *endpoint =
                link.with_data_path(self.adapter, |it, pool, _| it.remove(pool, key)).flatten();
        }
        let large = endpoint.as_mut().map(|it| it.reset(&mut self.small)).unwrap_or_default();
        link.with_data_path(self.adapter, |endpoints, pool, _| {
            large.into_iter().for_each(|buffer| pool.large().give_back(buffer));
            endpoints.retry_soon();
        });
    }

    /// Destroys an endpoint that has been halted.
    pub fn remove(&mut self, key: u32, link: Access<'_>) {
        // None of its completions may be left in the room that another is given.
        link.with_data_path(self.adapter, |endpoints, pool, sink| endpoints.poll(pool, sink));
        if let Some(Berth { queues, entries, .. }) = self.berths.remove(&key) {
            self.queues[queues].vacant += entries;
            self.small.release_from(0);
        }
    }
}
