//! One process's place in one multicast group of an RDMA fabric.
//!
//! It promises nothing: whatever is lost here is repaired over a session.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use keelgram_ops::settings;
use keelgram_proto::group::FABRIC_WINDOW;
use keelgram_sys::sockaddr;
use rustix::event::epoll::EventFlags;

use super::raw::{
    Arrival, CmEvent, CompletionChannel, CompletionQueue, Device, EventChannel, GroupAddress,
    GroupQueuePair, Id, ROUTE_HEADER_BYTES, Stock,
};
use super::survey;
use crate::link::poller::Poller;

/// A feed's window, and room for the pieces of the datagram that fills it.
const DEPTH: usize = FABRIC_WINDOW + 64;

/// Gets a packet's source address if the fabric has such, its queue pair, and its bytes.
type Sink<'a> = &'a mut dyn FnMut(Option<IpAddr>, u32, &[u8]);

/// After any error, drop it.
pub struct Fabric {
    /// `None` until the group is joined.
    queues: Option<Queues>,
    id: Id,
    events: Arc<EventChannel>,
    poller: Poller,
    is_sender: bool,
}

struct Queues {
    pair: GroupQueuePair,
    completions: [CompletionQueue; 1],
    channel: Arc<CompletionChannel>,
    stock: Stock,
    mtu: usize,
    is_ethernet: bool,
}

impl Fabric {
    /// Starts to join. The verbs link must be listening at `local`.
    pub fn join(local: IpAddr, group: IpAddr, is_sender: bool) -> io::Result<Self> {
        let events = EventChannel::new(survey::usable_library().map_err(io::Error::other)?)?;
        let poller = Poller::new()?;
        poller.add(&events, 0, EventFlags::IN)?;
        Ok(Self { queues: None, id: Id::join(&events, local, group)?, events, poller, is_sender })
    }

    /// Its queue pair's number and its longest packet, once the group is joined.
    pub fn place(&self) -> Option<(u32, usize)> {
        self.queues.as_ref().map(|queues| (queues.pair.number(), queues.mtu))
    }

    /// A packet for which there is no room is dropped.
    pub fn send(&mut self, header: &[u8], payload: &[u8]) -> io::Result<()> {
        let Some(queues) = &mut self.queues else { return Ok(()) };
        queues.collect(&mut |_, _, _| {}, true)?;
        let Some(mut buffer) = queues.stock.take() else { return Ok(()) };
        buffer.append(header);
        buffer.append(payload);
        queues.pair.post(buffer)
    }

    /// Call when the descriptor is readable. It may open the device.
    pub fn follow_events(&mut self) -> io::Result<()> {
        while let Some((_, event)) = self.events.next() {
            match event {
                CmEvent::Joined(address) if self.queues.is_none() => {
                    let queues = Queues::new(&self.id, address, self.is_sender)?;
                    self.poller.add(&queues.channel, 0, EventFlags::IN)?;
                    self.queues = Some(queues);
                }
                CmEvent::DeviceRemoved => return Err(io::Error::other("the device was removed")),
                _ => return Err(io::Error::other("the fabric refused the group")),
            }
        }
        Ok(())
    }

    /// Call when the descriptor is readable.
    pub fn receive(&mut self, sink: Sink<'_>) -> io::Result<()> {
        let Some(queues) = self.queues.as_mut().filter(|_| !self.is_sender) else { return Ok(()) };
        queues.channel.take_events(&mut queues.completions);
        queues.completions[0].arm();
        queues.collect(sink, false)
    }
}

impl AsFd for Fabric {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Queues {
    fn new(id: &Id, address: GroupAddress, is_sender: bool) -> io::Result<Self> {
        let device = Device::open(id)?;
        let port = device.port(id.device_port());
        port.is_active.then_some(()).ok_or(io::ErrorKind::NetworkDown)?;
        let channel = CompletionChannel::new(&device)?;
        let completions = CompletionQueue::new(&channel, DEPTH + 1)?;
        let class = settings::get().traffic_class;
        let mut pair = GroupQueuePair::new(id, address, &completions, DEPTH, is_sender, class)?;
        let mut stock = Stock::new(&device, ROUTE_HEADER_BYTES + port.mtu, DEPTH..DEPTH);
        stock.extend(stock.next_extension().register())?;
        if !is_sender {
            stock.take_all(DEPTH)?.into_iter().try_for_each(|buffer| pair.post(buffer))?;
        }
        let (mtu, is_ethernet) = (port.mtu, port.is_ethernet);
        Ok(Self { pair, completions: [completions], channel, stock, mtu, is_ethernet })
    }

    fn collect(&mut self, sink: Sink<'_>, is_sender: bool) -> io::Result<()> {
        let mut outcome = Ok(());
        self.completions[0].drain(|done| match self.pair.complete(done) {
            Some(Arrival { buffer, origin: Some(_) }) if is_sender => self.stock.give_back(buffer),
            Some(Arrival { buffer, origin: Some(origin) }) => {
                if let Some((header, packet)) = buffer.bytes().split_first_chunk() {
                    sink(self.is_ethernet.then(|| source_in(header)), origin, packet);
                }
                if let Err(error) = self.pair.post(buffer) {
                    outcome = Err(error);
                }
            }
            _ => outcome = Err(io::Error::other("the queue pair failed")),
        });
        outcome
    }
}

/// RoCE puts an IPv6 header there, or an IPv4 header in the second half.
fn source_in(header: &[u8; ROUTE_HEADER_BYTES]) -> IpAddr {
    const PLAIN_V4: u8 = 0x45;
    const MULTICAST_V6: u8 = 0xff;
    let (v6_source, v4_source) = (
        std::array::from_fn(|at| header[8 + at]),
        std::array::from_fn::<_, 4, _>(|at| header[32 + at]),
    );
    let is_v4 = header[20] == PLAIN_V4 && (header[0] >> 4 != 6 || header[24] != MULTICAST_V6);
    if is_v4 { v4_source.into() } else { sockaddr::from_octets(v6_source) }
}
