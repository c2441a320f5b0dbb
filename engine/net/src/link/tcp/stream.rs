//! One TCP connection and its buffers.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use keelgram_sys::fd::PrivateFd;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};

use super::health::{Echo, Health, Probe, Verdict};
use super::sample::Sample;
use super::wire::{self, Frame, HEADER_BYTES, HELLO_BYTES, Hello};
use crate::link::{ChannelId, Ending, Event, Greeting, Sink, path_timeout};

/// Past this, queued packets go to the kernel without waiting for a flush.
const BATCH_BYTES: usize = 128 << 10;
/// What an idle channel's buffers shrink to.
const IDLE_BUFFER_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Our request is not yet written.
    Connecting,
    AwaitingAnswer,
    AwaitingRequest,
    /// The owner has the request.
    Offered,
    /// The owner has accepted, and has not yet heard that the channel is open.
    Accepted,
    Open,
}

pub struct Stream {
    pub socket: PrivateFd,
    pub local: IpAddr,
    /// Local and remote, once it is open.
    pub ends: Option<[SocketAddr; 2]>,
    pub stage: Stage,
    /// The kernel's buffer is full, and the link is watching for room.
    pub is_blocked: bool,
    /// The owner was told `Busy`.
    pub owes_writable: bool,
    /// The link has this stream on its list to flush.
    pub is_dirty: bool,
    /// The link has this stream on its list to judge.
    pub is_watched: bool,
    pub acknowledgement: Option<u64>,
    pub health: Health,
    outgoing: Vec<u8>,
    written_bytes: u64,
    /// The most to put in a segment, where that is less than the kernel would.
    piece_bytes: Option<usize>,
    /// The start of a hello or frame.
    incoming: Vec<u8>,
    /// A write took the socket's error, which the next read would have reported.
    write_error: Option<Errno>,
    was_used: bool,
}

impl Stream {
    pub fn new(socket: PrivateFd, local: IpAddr, stage: Stage) -> Self {
        Self {
            socket,
            local,
            ends: None,
            stage,
            is_blocked: false,
            owes_writable: false,
            is_dirty: false,
            is_watched: false,
            acknowledgement: None,
            outgoing: Vec::new(),
            written_bytes: 0,
            piece_bytes: None,
            incoming: Vec::new(),
            write_error: None,
            health: Health::default(),
            was_used: false,
        }
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        net::getpeername(&self.socket).ok()??.try_into().ok()
    }

    /// The addresses of an open stream.
    pub fn path(&self) -> Option<[IpAddr; 2]> {
        self.ends.map(|ends| ends.map(|end| end.ip()))
    }

    /// For a connection that the peer began, whose segment size is no longer open to change.
    pub fn limit_segments(&mut self, bytes: usize) {
        let is_too_large = Sample::take(&self.socket).segment_bytes as usize > bytes;
        self.piece_bytes = is_too_large.then_some(bytes);
    }

    /// The size of the first segment that the peer lacks, at most.
    pub fn missing_segment_bytes(&self) -> usize {
        let sample = Sample::take(&self.socket);
        let missing = self.written_bytes.saturating_sub(sample.acknowledged_bytes) as usize;
        missing.min(self.piece_bytes.unwrap_or(sample.segment_bytes as usize))
    }

    /// Writes `bytes` of heartbeats, and queues one more to follow in a segment of its own.
    pub fn probe(&mut self, channel: ChannelId, bytes: usize) -> Probe {
        (0..bytes.div_ceil(HEADER_BYTES)).for_each(|_| wire::encode_heartbeat(&mut self.outgoing));
        let end = self.written_bytes + self.outgoing.len() as u64;
        self.write_in_pieces(self.piece_bytes.unwrap_or(usize::MAX));
        self.queue_heartbeat();
        Probe { channel, bytes, end }
    }

    pub fn queue_hello(&mut self, hello: Hello, greeting: &[u8]) {
        hello.encode(greeting, &mut self.outgoing);
    }

    pub fn queue_packet(&mut self, parts: &[IoSlice<'_>]) {
        wire::encode_packet(parts, &mut self.outgoing);
        self.was_used = true;
    }

    pub fn queue_heartbeat(&mut self) {
        if self.outgoing.is_empty() {
            wire::encode_heartbeat(&mut self.outgoing);
        }
    }

    pub fn is_full(&self) -> bool {
        self.outgoing.len() >= BATCH_BYTES
    }

    /// Gives the kernel what it will take, and says whether that was everything.
    #[inline(always)]
    pub fn write(&mut self) -> bool {
        if let Some(value) = self.acknowledgement.take() {
            wire::encode_acknowledgement(value, &mut self.outgoing);
        }
        match self.piece_bytes {
            _ if self.outgoing.is_empty() => {}
            None => _ = self.write_some(usize::MAX, SendFlags::empty()),
            Some(bytes) => self.write_in_pieces(bytes),
        }
        self.outgoing.is_empty()
    }

    /// The kernel joins nothing to a piece that is marked as the end of a record.
    #[cold]
    fn write_in_pieces(&mut self, bytes: usize) {
        while !self.outgoing.is_empty() && self.write_some(bytes, SendFlags::EOR) {}
    }

    /// Says whether the kernel took anything.
    #[inline(always)]
    fn write_some(&mut self, most_bytes: usize, flags: SendFlags) -> bool {
        let bytes = &self.outgoing[..most_bytes.min(self.outgoing.len())];
        match net::send(&self.socket, bytes, flags | SendFlags::NOSIGNAL) {
            Ok(written) => {
                self.outgoing.drain(..written);
                self.written_bytes += written as u64;
                return true;
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => {}
            // Reading ends the channel, after the packets that did arrive.
            Err(error) => {
                self.write_error.get_or_insert(error);
                self.outgoing.clear();
                let _ = net::shutdown(&self.socket, net::Shutdown::Both);
            }
        }
        false
    }

    /// Reads no further than the end of the hello.
    pub fn read_hello(&mut self) -> Result<Option<(Hello, Greeting)>, Ending> {
        let mut bytes = [0; HELLO_BYTES];
        let length = self.read(&mut bytes[self.incoming.len()..])?;
        let start = self.incoming.len();
        self.incoming.extend(&bytes[start..start + length]);
        let hello = Hello::decode(&self.incoming).map_err(|_| Ending::PathFailed)?;
        if hello.is_some() {
            self.incoming.clear();
        }
        Ok(hello)
    }

    /// Reads once into `scratch`, which holds more than a frame. Says whether anything came.
    pub fn read_frames(
        &mut self,
        channel: ChannelId,
        scratch: &mut [u8],
        sink: Sink<'_>,
    ) -> Result<bool, Ending> {
        let carried = self.incoming.len();
        let length = self.read(&mut scratch[carried..])?;
        if length == 0 {
            return Ok(false);
        }
        if carried > 0 {
            scratch[..carried].copy_from_slice(&self.incoming);
        }
        let mut bytes = &scratch[..carried + length];
        while let Some((frame, rest)) = Frame::decode(bytes).map_err(|_| Ending::PathFailed)? {
            match frame {
                Frame::Packet(bytes) => {
                    self.was_used = true;
                    sink(Event::Packet { channel, bytes });
                }
                Frame::Acknowledgement(value) => sink(Event::Acknowledged { channel, value }),
                Frame::Heartbeat => {}
            }
            bytes = rest;
        }
        self.incoming.clear();
        self.incoming.extend_from_slice(bytes);
        Ok(true)
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, Ending> {
        match net::recv(&self.socket, into, RecvFlags::empty()) {
            Ok((0, _)) => Err(self.write_error.map_or(Ending::Closed, ending_for)),
            Ok((length, _)) => Ok(length),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(error) => Err(ending_for(self.write_error.unwrap_or(error))),
        }
    }

    /// A stream is settled only after a whole interval without packets, and then frees its buffers.
    pub fn judge(&mut self, echo: Echo, now: Instant) -> Verdict {
        let verdict = self.health.judge(Sample::take(&self.socket), echo, now, path_timeout());
        match (verdict, std::mem::take(&mut self.was_used)) {
            (Verdict::Settled, true) => return Verdict::Waiting,
            (Verdict::Settled, false) => {
                self.outgoing.shrink_to(IDLE_BUFFER_BYTES);
                self.incoming.shrink_to(IDLE_BUFFER_BYTES);
            }
            _ => {}
        }
        verdict
    }

    /// Makes closing discard unsent bytes, so that the kernel does not go on retrying a dead path.
    pub fn abort(&self) {
        let _ = sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
    }
}

fn ending_for(error: Errno) -> Ending {
    match error {
        Errno::CONNREFUSED => Ending::NoListener,
        Errno::CONNRESET | Errno::PIPE => Ending::Closed,
        _ => Ending::PathFailed,
    }
}
