//! The descriptors that a link's owner sleeps on.

use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use keelgram_sys::epoll::PrivateEpoll;
use keelgram_sys::fd::{Fork, PrivateFd};
use rustix::event::epoll::{self, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use super::{ChannelId, Ending, Event, Sink, watch_interval};

const EVENTS_PER_CALL: usize = 32;

/// Room for the result of [`Poller::ready`].
pub struct Readiness([MaybeUninit<epoll::Event>; EVENTS_PER_CALL]);

impl Readiness {
    pub fn new() -> Self {
        Self([MaybeUninit::uninit(); EVENTS_PER_CALL])
    }
}

/// A level-triggered epoll that is never waited on from inside the link.
pub struct Poller(PrivateEpoll);

impl Poller {
    pub fn new() -> io::Result<Self> {
        PrivateEpoll::new().map(Self)
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: EventFlags) -> io::Result<()> {
        Ok(self.0.add(fd, token, interest)?)
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: EventFlags) -> io::Result<()> {
        Ok(self.0.modify(fd, token, interest)?)
    }

    /// Closing is not enough: a child between `vfork` and `exec` keeps the entry alive.
    pub fn remove(&self, fd: impl AsFd) {
        self.0.remove(fd);
    }

    pub fn ready<'a>(
        &self,
        room: &'a mut Readiness,
    ) -> impl Iterator<Item = (u64, EventFlags)> + use<'a> {
        let found = epoll::wait(&self.0, &mut room.0, Some(&Timespec::default()));
        let events = found.map(|(events, _)| &*events).unwrap_or_default();
        events.iter().map(|&event| (event.data.u64(), event.flags))
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What the next `service` call owes, and the descriptor that asks for that call.
pub struct Agenda {
    pub poller: Arc<Poller>,
    bell: PrivateFd,
    is_rung: bool,
    endings: Vec<(ChannelId, Ending)>,
    listeners_changed: bool,
    next_watch: Option<Instant>,
    last_token: u64,
}

impl Agenda {
    const BELL_TOKEN: u64 = 0;

    pub fn new() -> io::Result<Self> {
        let poller = Arc::new(Poller::new()?);
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = PrivateFd::new(bell, Fork::Close)?;
        poller.add(&bell, Self::BELL_TOKEN, EventFlags::IN)?;
        Ok(Self {
            poller,
            bell,
            is_rung: false,
            endings: Vec::new(),
            listeners_changed: false,
            next_watch: None,
            last_token: Self::BELL_TOKEN,
        })
    }

    /// A number that names no other channel or descriptor of this link.
    pub fn new_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    /// Asks for a call to `service`.
    pub fn ring(&mut self) {
        if !mem::replace(&mut self.is_rung, true) {
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    pub fn note_ending(&mut self, channel: ChannelId, why: Ending) {
        self.endings.push((channel, why));
        self.ring();
    }

    /// The owner closed the channel, so it must not hear that it ended.
    pub fn forget(&mut self, channel: ChannelId) {
        self.endings.retain(|(ended, _)| *ended != channel);
    }

    pub fn note_listeners_changed(&mut self) {
        self.listeners_changed = true;
        self.ring();
    }

    /// Makes [`Self::take_watch`] true once, within one watch interval.
    pub fn watch(&mut self) {
        if self.next_watch.is_none() {
            self.next_watch = Some(Instant::now() + watch_interval());
            self.ring();
        }
    }

    pub fn take_watch(&mut self, now: Instant) -> bool {
        self.next_watch.take_if(|due| *due <= now).is_some()
    }

    /// Ends a `service` call: reports what was noted, and returns when the next watch is due.
    pub fn finish(&mut self, is_watching: bool, now: Instant, sink: Sink<'_>) -> Option<Instant> {
        if mem::take(&mut self.is_rung) {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        if mem::take(&mut self.listeners_changed) {
            sink(Event::ListenersChanged);
        }
        for (channel, why) in self.endings.drain(..) {
            sink(Event::Ended { channel, why });
        }
        if is_watching {
            self.next_watch.get_or_insert(now + watch_interval());
        }
        self.next_watch
    }
}
