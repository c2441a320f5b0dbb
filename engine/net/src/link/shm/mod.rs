//! The link through shared memory, for engines on one machine that share `KEELGRAM_SHARED_DIR`.
//!
//! A channel begins as a Unix connection, over which the callee hands the caller a file of two rings.
//! It has no rails, and nothing of it is ever announced to a peer.

mod channel;
mod directory;
mod hello;

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::mem;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Errno, throttled};
use rustix::event::epoll::EventFlags;

use self::channel::{Channel, Side};
use self::directory::{Directory, Listener};
use self::hello::Hello;
use super::poller::{Agenda, Poller, Readiness};
use super::{Busy, ChannelId, Ending, Event, Link, Sink, Transport};
use crate::ring::{Corrupt, MAX_RECORD_BYTES, PushError, Rings};

const LISTENER_TOKEN: u64 = u64::MAX;
/// Connections that have not yet sent a request. Past this, the oldest is dropped.
const MAX_STRANGERS: usize = 256;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPTS_PER_SERVICE: usize = 32;
/// How many channels a busy poll looks at, in all.
const BUSY_POLLS: usize = 128;

pub struct ShmLink {
    directory: Directory,
    listener: Option<Listener>,
    agenda: Agenda,
    doorbells: Poller,
    /// Whether a doorbell may have been rung since they were last cleared.
    is_armed: bool,

    /// Connections that wait for a request, with their deadlines. The first is the oldest.
    strangers: BTreeMap<ChannelId, (PrivateFd, Instant)>,
    /// Those whose request waits for this end's answer, and those that wait for the peer's.
    offered: BTreeMap<ChannelId, PrivateFd>,
    calling: BTreeMap<ChannelId, PrivateFd>,
    /// Answered, and not yet reported as established.
    accepted: Vec<Channel>,
    /// In the order of their ids.
    open: Vec<Channel>,
    dirty: Vec<ChannelId>,
    scratch: Vec<u8>,
}

/// The directory that the settings name, if this link is allowed.
fn directory() -> Option<Directory> {
    let settings = settings::get();
    let path = settings.shared_dir.as_deref();
    let path = path.filter(|_| settings.allows(settings::LinkChoice::Shm));
    path.filter(|_| keelgram_sys::sandbox::admit_shared_directory()).map(Directory::new)
}

/// Whether the engine with this id is in the shared directory.
pub fn reaches(engine: u64) -> bool {
    directory().is_some_and(|directory| directory.has(engine))
}

impl ShmLink {
    pub fn new() -> io::Result<Self> {
        // Rings are mapped under the owner's lock.
        keelgram_sys::memory::budget::look_ahead();
        Ok(Self {
            directory: directory().ok_or(io::ErrorKind::NotFound)?,
            listener: None,
            agenda: Agenda::new()?,
            doorbells: Poller::new()?,
            is_armed: false,
            strangers: BTreeMap::new(),
            offered: BTreeMap::new(),
            calling: BTreeMap::new(),
            accepted: Vec::new(),
            open: Vec::new(),
            dirty: Vec::new(),
            scratch: vec![0; MAX_RECORD_BYTES],
        })
    }

    fn listen(&mut self, engine: u64) -> io::Result<()> {
        let listener = self.directory.listen(engine)?;
        self.agenda.poller.add(&listener, LISTENER_TOKEN, EventFlags::IN)?;
        self.listener = Some(listener);
        Ok(())
    }

    /// Waits for a connection's request or answer.
    fn await_hello(&mut self, socket: OwnedFd) -> io::Result<(ChannelId, PrivateFd)> {
        let (id, socket) = (self.agenda.new_token(), PrivateFd::new(socket, Fork::Close)?);
        self.agenda.poller.add(&socket, id, EventFlags::IN)?;
        Ok((ChannelId(id), socket))
    }

    #[inline]
    fn find(&self, id: ChannelId) -> Result<usize, usize> {
        self.open.binary_search_by_key(&id, Channel::id)
    }

    /// The channel, if it is open, noted for the next flush.
    #[inline]
    fn touch(&mut self, id: ChannelId) -> Option<&mut Channel> {
        let index = self.find(id).ok()?;
        let channel = &mut self.open[index];
        if channel.mark_dirty() {
            self.dirty.push(id);
        }
        Some(channel)
    }

    fn remove(&mut self, index: usize) -> Channel {
        let channel = self.open.remove(index);
        self.doorbells.remove(&channel);
        self.agenda.poller.remove(&channel);
        channel
    }

    fn end(&mut self, index: usize, why: Ending) {
        let id = self.remove(index).id();
        self.agenda.note_ending(id, why);
    }

    /// Says whether the channel is still open.
    #[inline]
    fn poll_channel(&mut self, index: usize, sink: Sink<'_>) -> bool {
        let Err(Corrupt) = self.open[index].poll(&mut self.scratch, sink) else { return true };
        stats::add(Counter::RxErrors, 1);
        throttled!(warn, "ended a channel through shared memory, which its peer had damaged");
        self.end(index, Ending::PathFailed);
        false
    }

    /// Says whether any channel had something.
    #[inline]
    fn poll_channels(&mut self, sink: Sink<'_>) -> bool {
        let mut has_news = false;
        for index in (0..self.open.len()).rev() {
            if self.open[index].has_news() {
                has_news = true;
                self.poll_channel(index, sink);
            }
        }
        has_news
    }

    /// What the peer wrote before it closed the channel, or died, still counts.
    fn on_hangup(&mut self, id: ChannelId, sink: Sink<'_>) {
        if let Ok(index) = self.find(id)
            && self.poll_channel(index, sink)
        {
            self.end(index, Ending::Closed);
        }
    }

    fn admit_strangers(&mut self, now: Instant) {
        for _ in 0..ACCEPTS_PER_SERVICE {
            match self.listener.as_ref().map(Listener::accept) {
                Some(Ok(socket)) => {
                    if let Ok((id, socket)) = self.await_hello(socket) {
                        self.strangers.insert(id, (socket, now + STRANGER_TIMEOUT));
                    }
                }
                Some(Err(Errno::AGAIN)) | None => return,
                // Out of descriptors. The listener would stay readable, so it rests until a watch.
                Some(Err(_)) => {
                    self.watch_listener(EventFlags::empty());
                    return self.agenda.watch();
                }
            }
        }
    }

    fn watch_listener(&self, interest: EventFlags) {
        if let Some(listener) = &self.listener {
            let _ = self.agenda.poller.modify(listener, LISTENER_TOKEN, interest);
        }
    }

    fn drop_strangers(&mut self, now: Instant) {
        while let is_crowded = self.strangers.len() > MAX_STRANGERS
            && let Some(oldest) = self.strangers.first_entry()
            && (is_crowded || oldest.get().1 <= now)
        {
            self.agenda.poller.remove(oldest.remove().0);
            stats::add(Counter::HalfOpenDropped, 1);
        }
    }

    fn read_request(&mut self, channel: ChannelId, sink: Sink<'_>) {
        let request = self.strangers.get(&channel).map(|(socket, _)| hello::receive(socket));
        let Some(request) = request.filter(|it| !matches!(it, Err(Errno::AGAIN))) else { return };
        let Some((socket, _)) = self.strangers.remove(&channel) else { return };
        self.agenda.poller.remove(&socket);
        if let Ok(Hello { greeting, .. }) = request {
            self.offered.insert(channel, socket);
            let here = Ipv4Addr::LOCALHOST.into();
            sink(Event::Requested { channel, local: here, peer: here, greeting: &greeting });
        }
    }

    fn read_answer(&mut self, channel: ChannelId, sink: Sink<'_>) {
        let answer = self.calling.get(&channel).map(hello::receive);
        let Some(answer) = answer.filter(|it| !matches!(it, Err(Errno::AGAIN))) else { return };
        let Some(socket) = self.calling.remove(&channel) else { return };
        self.agenda.poller.remove(&socket);
        match answer {
            Ok(Hello { greeting, file: None }) => {
                sink(Event::Rejected { channel, greeting: &greeting })
            }
            Ok(Hello { greeting, file: Some(file) }) => match Rings::open(file.as_fd()) {
                Ok(rings) => {
                    let channel = Channel::new(channel, socket, &rings, Side::Caller);
                    self.establish(channel, &greeting, sink);
                }
                Err(_) => self.agenda.note_ending(channel, Ending::PathFailed),
            },
            Err(_) => self.agenda.note_ending(channel, Ending::PathFailed),
        }
    }

    fn establish(&mut self, channel: Channel, greeting: &[u8], sink: Sink<'_>) {
        let id = channel.id();
        // A program that only spins never looks at the doorbells, so a hangup is for `service`.
        let watched = (self.doorbells.add(&channel, id.0, EventFlags::IN))
            .and_then(|()| self.agenda.poller.add(&channel, id.0, EventFlags::RDHUP));
        let (Ok(index) | Err(index)) = self.find(id);
        self.open.insert(index, channel);
        match watched {
            Ok(()) => sink(Event::Established { channel: id, greeting }),
            Err(_) => self.end(index, Ending::PathFailed),
        }
    }
}

impl Link for ShmLink {
    fn max_packet_bytes(&self) -> usize {
        MAX_RECORD_BYTES
    }

    fn connect(&mut self, _: IpAddr, _: SocketAddr, _: &[u8]) -> io::Result<ChannelId> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn connect_by_id(&mut self, engine: u64, greeting: &[u8]) -> io::Result<ChannelId> {
        let socket = self.directory.connect(engine).map_err(|error| match error {
            Errno::NOENT => Errno::CONNREFUSED,
            _ => error,
        })?;
        hello::send(&socket, greeting, None)?;
        let (id, socket) = self.await_hello(socket)?;
        self.calling.insert(id, socket);
        Ok(id)
    }

    fn accept(&mut self, id: ChannelId, greeting: &[u8]) {
        let Some(socket) = self.offered.remove(&id) else { return };
        let rings = Rings::create().and_then(|(rings, file)| {
            hello::send(&socket, greeting, Some(file.as_fd())).map(|()| rings)
        });
        match rings {
            Ok(rings) => {
                self.accepted.push(Channel::new(id, socket, &rings, Side::Callee));
                self.agenda.ring();
            }
            Err(_) => self.agenda.note_ending(id, Ending::PathFailed),
        }
    }

    fn reject(&mut self, id: ChannelId, greeting: &[u8]) {
        if let Some(socket) = self.offered.remove(&id) {
            let _ = hello::send(socket, greeting, None);
        }
    }

    fn close(&mut self, id: ChannelId) {
        self.agenda.forget(id);
        self.offered.remove(&id);
        self.accepted.retain(|channel| channel.id() != id);
        if let Some(socket) = self.calling.remove(&id) {
            self.agenda.poller.remove(socket);
        }
        if let Ok(index) = self.find(id) {
            self.remove(index).flush();
        }
    }

    fn send(&mut self, id: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        let sent = self.touch(id).ok_or(Busy)?.send(parts);
        if let Err(PushError::NoMemory) = sent
            && let Ok(index) = self.find(id)
        {
            self.end(index, Ending::PathFailed);
        }
        sent.or(Err(Busy))
    }

    fn acknowledge(&mut self, id: ChannelId, value: u64) {
        self.touch(id).into_iter().for_each(|channel| channel.acknowledge(value));
    }

    /// This path cannot fail silently.
    fn heartbeat(&mut self, _: ChannelId) {}
}

impl Transport for ShmLink {
    fn set_rails(&mut self, _: &[IpAddr]) {}

    fn set_id(&mut self, engine: Option<u64>) {
        if let Some(listener) = self.listener.take() {
            self.agenda.poller.remove(&listener);
        }
        if let Some(Err(error)) = engine.map(|engine| self.listen(engine)) {
            tracing::warn!("KEELGRAM_SHARED_DIR is not used: {error}");
        }
    }

    fn listeners(&self) -> Vec<SocketAddr> {
        Vec::new()
    }

    fn flush(&mut self) {
        while let Some(id) = self.dirty.pop() {
            if let Ok(index) = self.find(id) {
                self.open[index].flush();
            }
        }
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        if mem::take(&mut self.is_armed) {
            for (token, _) in self.doorbells.ready(&mut Readiness::new()) {
                let Ok(index) = self.find(ChannelId(token)) else { continue };
                match self.open[index].clear_doorbell() {
                    // The wake-up just taken may have used up the arming.
                    true => self.open[index].arm(),
                    false => self.on_hangup(ChannelId(token), sink),
                }
            }
        }
        self.poll_channels(sink);
    }

    fn busy_poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        let rounds = BUSY_POLLS.checked_div(self.open.len()).unwrap_or(0);
        let _ = (0..rounds).any(|_| self.poll_channels(sink));
    }

    fn arm(&mut self) {
        self.is_armed = !self.open.is_empty();
        self.open.iter().for_each(Channel::arm);
    }

    fn data_fd(&self) -> BorrowedFd<'_> {
        self.doorbells.as_fd()
    }

    fn service(&mut self, now: Instant, sink: &mut dyn FnMut(Event<'_>)) -> Option<Instant> {
        for channel in mem::take(&mut self.accepted) {
            self.establish(channel, &[], sink);
        }
        for (token, _) in self.agenda.poller.ready(&mut Readiness::new()) {
            if token == LISTENER_TOKEN {
                self.admit_strangers(now);
            }
            self.on_hangup(ChannelId(token), sink);
            self.read_request(ChannelId(token), sink);
            self.read_answer(ChannelId(token), sink);
        }
        self.drop_strangers(now);
        if self.agenda.take_watch(now) {
            self.watch_listener(EventFlags::IN);
        }
        let next_timeout = self.strangers.values().next().map(|(_, deadline)| *deadline);
        self.agenda.finish(false, now, sink).into_iter().chain(next_timeout).min()
    }

    fn service_fd(&self) -> BorrowedFd<'_> {
        self.agenda.poller.as_fd()
    }
}
