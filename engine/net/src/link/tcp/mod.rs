//! The TCP link, for hosts with no adapter and as the last rail.
//!
//! A stream sits in the service poller until it is open, and in the data poller from then on.

mod dialer;
mod health;
mod listeners;
mod sample;
mod segment_limits;
mod stream;
mod wire;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use keelgram_ops::stats::{self, Counter};
use keelgram_sys::throttled;
use rustix::event::epoll::EventFlags;

use self::dialer::Redials;
use self::health::{Echo, Verdict, best_witness};
use self::listeners::Listeners;
use self::sample::Sample;
use self::segment_limits::SegmentLimits;
use self::stream::{Stage, Stream};
use self::wire::{HEADER_BYTES, Hello, MAX_PACKET_BYTES};
use super::poller::{Agenda, Poller, Readiness};
use super::{Busy, ChannelId, Ending, Event, Link, Sink, Transport, ports};

/// Connections that have not yet sent a request. Past this, the oldest is dropped.
const MAX_STRANGERS: usize = 256;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPTS_PER_SERVICE: usize = 32;
/// A channel that always has data may keep others waiting for this many polls.
const POLLS_PER_SWEEP: u32 = 8;
/// How far to look, each way, for a stream to probe with. A connection's two are opened together.
const NEIGHBOURS: usize = 64;
/// How many of those the kernel is asked about.
const WITNESSES: usize = 4;

pub struct TcpLink {
    agenda: Agenda,
    data: Poller,
    listeners: Listeners,
    streams: BTreeMap<ChannelId, Stream>,
    /// Streams that await a request, oldest first, with their deadlines.
    strangers: VecDeque<(ChannelId, Instant)>,
    redials: Redials,
    segment_limits: SegmentLimits,
    accepted: Vec<ChannelId>,
    dirty: Vec<ChannelId>,
    watched: Vec<ChannelId>,
    /// The channel that last had a packet. Reading it before asking epoll saves a system call.
    recent: Option<ChannelId>,
    polls_since_sweep: u32,
    scratch: Vec<u8>,
}

impl TcpLink {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            agenda: Agenda::new()?,
            data: Poller::new()?,
            listeners: Listeners::default(),
            streams: BTreeMap::new(),
            strangers: VecDeque::new(),
            redials: Redials::default(),
            segment_limits: SegmentLimits::default(),
            accepted: Vec::new(),
            dirty: Vec::new(),
            watched: Vec::new(),
            recent: None,
            polls_since_sweep: 0,
            scratch: vec![0; 2 * (HEADER_BYTES + MAX_PACKET_BYTES)],
        })
    }

    fn insert(&mut self, stream: Stream, interest: EventFlags) -> io::Result<ChannelId> {
        let channel = ChannelId(self.agenda.new_token());
        self.agenda.poller.add(&stream.socket, channel.0, interest)?;
        self.streams.insert(channel, stream);
        Ok(channel)
    }

    fn remove(&mut self, channel: ChannelId) -> Option<Stream> {
        let stream = self.streams.remove(&channel)?;
        match stream.stage {
            Stage::Open => self.data.remove(&stream.socket),
            _ => self.agenda.poller.remove(&stream.socket),
        }
        if stream.stage == Stage::AwaitingRequest {
            self.strangers.retain(|(stranger, _)| *stranger != channel);
        }
        Some(stream)
    }

    fn end(&mut self, channel: ChannelId, why: Ending) {
        let Some(stream) = self.remove(channel) else { return };
        stream.abort();
        match stream.stage {
            Stage::AwaitingRequest => stats::add(Counter::HalfOpenDropped, 1),
            _ => self.agenda.note_ending(channel, why),
        }
    }

    /// The stream, if it is open, noted for the next flush.
    fn touch(&mut self, channel: ChannelId) -> Option<&mut Stream> {
        let stream = self.streams.get_mut(&channel).filter(|stream| stream.stage == Stage::Open)?;
        if !mem::replace(&mut stream.is_dirty, true) {
            self.dirty.push(channel);
        }
        Some(stream)
    }

    fn write(&mut self, channel: ChannelId) {
        self.write_if(channel, |_| true);
    }

    #[inline(always)]
    fn write_if(&mut self, channel: ChannelId, is_due: impl FnOnce(&mut Stream) -> bool) {
        let Some(stream) = self.streams.get_mut(&channel) else { return };
        if !is_due(stream) {
            return;
        }
        let is_blocked = !stream.write();
        if mem::replace(&mut stream.is_blocked, is_blocked) != is_blocked {
            let room = if is_blocked { EventFlags::OUT } else { EventFlags::empty() };
            if self.data.modify(&stream.socket, channel.0, EventFlags::IN | room).is_err() {
                return self.end(channel, Ending::PathFailed);
            }
        }
        if !mem::replace(&mut stream.is_watched, true) {
            self.watched.push(channel);
            self.agenda.watch();
        }
    }

    /// Says whether anything came.
    fn read(&mut self, channel: ChannelId, sink: Sink<'_>) -> bool {
        let Some(stream) = self.streams.get_mut(&channel) else { return false };
        let result = stream.read_frames(channel, &mut self.scratch, &mut |event| {
            if matches!(event, Event::Packet { .. }) {
                self.recent = Some(channel);
            }
            sink(event);
        });
        result.unwrap_or_else(|why| {
            self.end(channel, why);
            false
        })
    }

    fn write_after_room(&mut self, channel: ChannelId, sink: Sink<'_>) {
        self.write(channel);
        if let Some(stream) = self.streams.get_mut(&channel)
            && !stream.is_full()
            && mem::take(&mut stream.owes_writable)
        {
            sink(Event::Writable { channel });
        }
    }

    fn admit_strangers(&mut self, listener: u64, now: Instant, sink: Sink<'_>) {
        for _ in 0..ACCEPTS_PER_SERVICE {
            let Some((socket, local)) = self.listeners.accept(listener, &mut self.agenda) else {
                return;
            };
            let stream = Stream::new(socket, local, Stage::AwaitingRequest);
            if let Ok(channel) = self.insert(stream, EventFlags::IN) {
                self.strangers.push_back((channel, now + STRANGER_TIMEOUT));
                self.advance(channel, sink);
                self.drop_strangers(now);
            }
        }
    }

    fn drop_strangers(&mut self, now: Instant) {
        if self.strangers.len() > MAX_STRANGERS {
            throttled!(warn, "half_open_dropped: over {MAX_STRANGERS} TCP connections say nothing");
        }
        while let Some(&(oldest, deadline)) = self.strangers.front()
            && (deadline <= now || self.strangers.len() > MAX_STRANGERS)
        {
            self.end(oldest, Ending::PathFailed);
        }
    }

    fn advance(&mut self, channel: ChannelId, sink: Sink<'_>) {
        if let Err(why) = self.shake_hands(channel, sink) {
            self.end(channel, why);
        }
    }

    fn shake_hands(&mut self, channel: ChannelId, sink: Sink<'_>) -> Result<(), Ending> {
        let Some(stream) = self.streams.get_mut(&channel) else { return Ok(()) };
        if stream.stage == Stage::Connecting && stream.write() {
            stream.stage = Stage::AwaitingAnswer;
            let waiting = self.agenda.poller.modify(&stream.socket, channel.0, EventFlags::IN);
            return waiting.map_err(|_| Ending::PathFailed);
        }
        if stream.stage == Stage::Accepted {
            return Ok(());
        }
        let Some((hello, greeting)) = stream.read_hello()? else { return Ok(()) };
        match (stream.stage, hello) {
            (Stage::AwaitingRequest, Hello::Request) => {
                let (local, peer) = (stream.local, stream.peer().ok_or(Ending::Closed)?.ip());
                stream.stage = Stage::Offered;
                self.strangers.retain(|(stranger, _)| *stranger != channel);
                sink(Event::Requested { channel, local, peer, greeting: &greeting });
            }
            (Stage::AwaitingAnswer, Hello::Accept) => self.establish(channel, &greeting, sink),
            (Stage::AwaitingAnswer, Hello::Reject) => {
                self.remove(channel);
                sink(Event::Rejected { channel, greeting: &greeting });
            }
            _ => return Err(Ending::PathFailed),
        }
        Ok(())
    }

    fn establish(&mut self, channel: ChannelId, greeting: &[u8], sink: Sink<'_>) {
        let Some(stream) = self.streams.get_mut(&channel) else { return };
        self.agenda.poller.remove(&stream.socket);
        stream.stage = Stage::Open;
        let ends = ports::local_address(&stream.socket).ok().zip(stream.peer());
        stream.ends = ends.map(Into::into);
        if let Some(bytes) = ends.and_then(|(_, peer)| self.segment_limits.get(peer.ip())) {
            stream.limit_segments(bytes);
        }
        match self.data.add(&stream.socket, channel.0, EventFlags::IN) {
            Ok(()) => sink(Event::Established { channel, greeting }),
            Err(_) => self.end(channel, Ending::PathFailed),
        }
    }

    /// Says whether the channel was waiting for an answer, and the kernel took it.
    fn answer(&mut self, channel: ChannelId, hello: Hello, greeting: &[u8]) -> bool {
        let stream = self.streams.get_mut(&channel).filter(|stream| stream.stage == Stage::Offered);
        let Some(stream) = stream else { return false };
        stream.stage = Stage::Accepted;
        stream.queue_hello(hello, greeting);
        let is_written = stream.write();
        if !is_written {
            self.end(channel, Ending::PathFailed);
        }
        is_written
    }

    /// Gives a channel a new socket if its first has had no answer.
    fn redial(&mut self, channel: ChannelId, to: SocketAddr) {
        let is_unanswered =
            |stream: &&mut Stream| stream.stage == Stage::Connecting && stream.peer().is_none();
        let Some(stream) = self.streams.get_mut(&channel).filter(is_unanswered) else { return };
        if let Ok(socket) = dialer::dial(stream.local, to, self.segment_limits.get(to.ip()))
            && self.agenda.poller.add(&socket, channel.0, EventFlags::OUT).is_ok()
        {
            self.agenda.poller.remove(mem::replace(&mut stream.socket, socket));
        }
    }

    /// Tests the path of a silent stream through a nearby one that can still send there.
    fn probe_path(&mut self, silent: ChannelId) -> Option<()> {
        let stream = self.streams.get(&silent)?;
        let (path, bytes) = (stream.path(), stream.missing_segment_bytes());
        let before = self.streams.range(..silent).rev().take(NEIGHBOURS);
        let neighbours = before.chain(self.streams.range(silent..).take(NEIGHBOURS));
        let able = neighbours.filter(|(_, other)| {
            other.path() == path && !other.is_blocked && !other.health.is_in_doubt()
        });
        let mut able: Vec<_> = able.collect();
        able.sort_by_key(|(other, _)| other.0.abs_diff(silent.0));
        let nearest = able.into_iter().take(WITNESSES);
        let other = best_witness(nearest.map(|(other, it)| (*other, Sample::take(&it.socket))))?;
        let probe = self.streams.get_mut(&other)?.probe(other, bytes);
        self.write(other);
        self.streams.get_mut(&silent)?.health.await_echo(probe);
        Some(())
    }

    fn echo(&self, silent: ChannelId) -> Option<Echo> {
        let probes = self.streams.get(&silent)?.health.probes().iter();
        probes
            .filter_map(|it| Some(it.echo(Sample::take(&self.streams.get(&it.channel)?.socket))))
            .max()
    }

    /// Says whether the channel needs another look.
    fn judge(&mut self, channel: ChannelId, now: Instant) -> bool {
        let echo = self.echo(channel).unwrap_or(Echo::Nothing);
        let Some(stream) = self.streams.get_mut(&channel) else { return false };
        match stream.judge(echo, now) {
            Verdict::Settled => {
                stream.is_watched = false;
                return false;
            }
            // If only the last segment was lost, one more makes the peer say so.
            Verdict::Silent if !stream.is_blocked => {
                stream.queue_heartbeat();
                self.write(channel);
            }
            Verdict::Waiting | Verdict::Silent | Verdict::Doubtful => {}
            // What is queued cannot be cut smaller, so the session needs a new connection.
            Verdict::TooLarge(bytes) => {
                if let Some([_, peer]) = stream.path() {
                    self.segment_limits.lower(peer, bytes, now);
                }
                self.end(channel, Ending::PathFailed);
            }
            Verdict::Failed => self.end(channel, Ending::PathFailed),
        }
        if self.streams.get(&channel).is_some_and(|stream| stream.health.wants_probe(echo)) {
            self.probe_path(channel);
        }
        true
    }
}

impl Link for TcpLink {
    fn max_packet_bytes(&self) -> usize {
        MAX_PACKET_BYTES
    }

    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId> {
        let socket = dialer::dial(from, to, self.segment_limits.get(to.ip()))?;
        let mut stream = Stream::new(socket, from, Stage::Connecting);
        stream.queue_hello(Hello::Request, greeting);
        let channel = self.insert(stream, EventFlags::OUT)?;
        self.redials.expect_answer(channel, to);
        self.agenda.watch();
        Ok(channel)
    }

    fn accept(&mut self, channel: ChannelId, greeting: &[u8]) {
        if self.answer(channel, Hello::Accept, greeting) {
            self.accepted.push(channel);
            self.agenda.ring();
        }
    }

    fn reject(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.answer(channel, Hello::Reject, greeting);
        self.close(channel);
    }

    fn close(&mut self, channel: ChannelId) {
        self.agenda.forget(channel);
        if let Some(mut stream) = self.remove(channel)
            && stream.stage == Stage::Open
        {
            stream.write();
        }
    }

    fn send(&mut self, channel: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        let stream = self.touch(channel).ok_or(Busy)?;
        if stream.is_full() {
            stream.owes_writable = true;
            return Err(Busy);
        }
        stream.queue_packet(parts);
        if stream.is_full() && !stream.is_blocked {
            self.write(channel);
        }
        Ok(())
    }

    fn acknowledge(&mut self, channel: ChannelId, value: u64) {
        if let Some(stream) = self.touch(channel) {
            stream.acknowledgement = Some(value);
        }
    }

    fn heartbeat(&mut self, channel: ChannelId) {
        if let Some(stream) = self.touch(channel) {
            stream.queue_heartbeat();
        }
    }
}

impl Transport for TcpLink {
    fn set_rails(&mut self, rails: &[IpAddr]) {
        self.listeners.set_rails(rails, &mut self.agenda);
        let stranded = self.streams.iter().filter(|(_, stream)| !rails.contains(&stream.local));
        for channel in stranded.map(|(channel, _)| *channel).collect::<Vec<_>>() {
            self.end(channel, Ending::PathFailed);
        }
    }

    fn listeners(&self) -> Vec<SocketAddr> {
        self.listeners.addresses()
    }

    fn ports(&self, channel: ChannelId) -> Option<[u16; 2]> {
        Some(self.streams.get(&channel)?.ends?.map(|end| end.port()))
    }

    fn flush(&mut self) {
        while let Some(channel) = self.dirty.pop() {
            self.write_if(channel, |stream| {
                stream.is_dirty = false;
                !stream.is_blocked
            });
        }
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        if self.streams.is_empty() {
            return;
        }
        self.polls_since_sweep += 1;
        if self.polls_since_sweep < POLLS_PER_SWEEP
            && self.recent.is_some_and(|channel| self.read(channel, sink))
        {
            return;
        }
        self.polls_since_sweep = 0;
        for (token, flags) in self.data.ready(&mut Readiness::new()) {
            if flags.contains(EventFlags::OUT) {
                self.write_after_room(ChannelId(token), sink);
            }
            if flags != EventFlags::OUT {
                self.read(ChannelId(token), sink);
            }
        }
    }

    /// The data poller needs no arming. One sweep is enough for the poll that follows.
    fn arm(&mut self) {
        self.polls_since_sweep = POLLS_PER_SWEEP;
    }

    fn data_fd(&self) -> BorrowedFd<'_> {
        self.data.as_fd()
    }

    fn service(&mut self, now: Instant, sink: &mut dyn FnMut(Event<'_>)) -> Option<Instant> {
        for channel in mem::take(&mut self.accepted) {
            self.establish(channel, &[], sink);
        }
        for (token, _) in self.agenda.poller.ready(&mut Readiness::new()) {
            self.advance(ChannelId(token), sink);
            self.admit_strangers(token, now, sink);
        }
        self.drop_strangers(now);
        if self.agenda.take_watch(now) {
            self.listeners.resume(&self.agenda);
            while let Some((channel, to)) = self.redials.take_due(now) {
                self.redial(channel, to);
            }
            let mut watched = mem::take(&mut self.watched);
            watched.retain(|channel| self.judge(*channel, now));
            // A probe may have added one.
            self.watched.append(&mut watched);
        }
        let is_watching = !self.watched.is_empty() || !self.redials.is_empty();
        let next_watch = self.agenda.finish(is_watching, now, sink);
        let next_timeout = self.strangers.front().map(|(_, deadline)| *deadline);
        next_watch.into_iter().chain(next_timeout).min()
    }

    fn service_fd(&self) -> BorrowedFd<'_> {
        self.agenda.poller.as_fd()
    }
}
