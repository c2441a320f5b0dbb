//! One socket in one epoll: what the program asked for, and the kernel entries that stand for it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use keelgram_socket::wait::Trigger;
use keelgram_socket::{Kind, Socket, WritableNotifier};
use keelgram_sys::{Errno, Result, raw};
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use smallvec::SmallVec;

use super::seen::Seen;

const INPUT: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
const OUTPUT: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM | libc::EPOLLWRBAND) as u32;
const EDGE: u32 = libc::EPOLLET as u32;
const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;
const IN: u32 = libc::EPOLLIN as u32;

/// No pointer or small number has these top bits. A random token may, but hardly with an index in use.
const TAG_MARK: u64 = 0x00d6_e74b << 40;
pub const DOORBELL: u8 = 0xff;
pub const DOOR: u8 = 0xfe;

/// `| mark: 24 | member's serial: 8 | part: 8 | member's index: 24 |`, where a part is the doorbell, the
/// door, or the number of a registration.
#[derive(Clone, Copy)]
pub struct Tag(u64);

impl Tag {
    #[inline(always)]
    pub fn parse(data: u64) -> Option<Self> {
        (data >> 40 == TAG_MARK >> 40).then_some(Self(data))
    }

    pub fn index(self) -> usize {
        self.0 as usize & 0xff_ffff
    }

    pub fn part(self) -> u8 {
        (self.0 >> 24) as u8
    }

    fn with_part(self, part: u8) -> u64 {
        self.0 & !(0xff << 24) | u64::from(part) << 24
    }
}

#[derive(Clone, Copy)]
pub struct Site {
    pub epoll_fd: RawFd,
    pub is_nested: bool,
}

#[derive(Clone, Copy)]
pub struct Interest {
    pub events: u32,
    pub data: u64,
}

/// One `EPOLL_CTL_ADD`. Duplicates of a descriptor each have their own.
pub struct Registration {
    pub fd: RawFd,
    pub part: u8,
    pub interest: Interest,
    /// `None` while its entry is taken out.
    in_kernel: Option<u32>,
    seen: Seen,
    refusals: u32,
    /// The round and place of its latest event, so that one wait reports it once.
    pub reported: (u64, usize),
}

/// A doorbell's or a door's entry.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Entry {
    fd: RawFd,
    events: u32,
}

pub struct Member {
    tag: Tag,
    /// `None` until it is routed. Its entries are then the program's own.
    socket: Option<Arc<Socket>>,
    pub registrations: SmallVec<[Registration; 1]>,
    doorbell: Option<Entry>,
    door: Option<Entry>,
    /// Wakes an outer wait at the end of a stall.
    room_watcher: Option<WritableNotifier>,
    /// While hot: the waits that it has sat through with no event.
    pub idle_waits: Option<u32>,
    /// Callers were left at the door, and will make no new edge.
    pub has_callers: bool,
}

pub fn control(epoll: RawFd, operation: c_int, fd: RawFd, events: u32, data: u64) -> Result<()> {
    let event = epoll_event { events, u64: data };
    let arguments =
        [epoll as usize, operation as usize, fd as usize, &raw const event as usize, 0, 0];
    // SAFETY: the kernel only reads the event.
    unsafe { raw::syscall(libc::SYS_epoll_ctl, arguments) }.map(drop)
}

/// An exclusive entry cannot be modified, only replaced.
fn change(epoll: RawFd, fd: RawFd, events: u32, data: u64) {
    if control(epoll, EPOLL_CTL_MOD, fd, events, data) == Err(Errno::INVAL) {
        let _ = control(epoll, EPOLL_CTL_DEL, fd, 0, 0)
            .and_then(|()| control(epoll, EPOLL_CTL_ADD, fd, events, data));
    }
}

impl Registration {
    pub fn new(fd: RawFd, part: u8, interest: Interest) -> Self {
        Self {
            fd,
            part,
            interest,
            in_kernel: Some(interest.events),
            seen: Seen::default(),
            refusals: 0,
            reported: (0, 0),
        }
    }

    #[inline(always)]
    fn wanted_in_kernel(&self, socket: &Arc<Socket>) -> u32 {
        let events = self.interest.events;
        match socket.kind() {
            // The descriptor is the door.
            Kind::Rds => IN | EDGE | events & EXCLUSIVE,
            Kind::Udp if self.seen.is_spent() => ONE_SHOT,
            Kind::Udp if socket.waiter().withholds_output() => events & !(ONE_SHOT | OUTPUT),
            Kind::Udp => events & !ONE_SHOT,
        }
    }

    /// Whether `take_events` would find any, short of the kernel's.
    #[inline(always)]
    pub fn is_ready(&self, socket: &Arc<Socket>) -> bool {
        let events = self.interest.events;
        let is_level = events & EDGE == 0 || self.seen.is_fresh();
        let has_input = || {
            socket.waiter().has_news()
                || socket.waiter().is_readable() && (is_level || self.seen.has_edge(socket))
        };
        let has_room = || {
            (is_level && socket.kind() == Kind::Rds || socket.waiter().refusals() != self.refusals)
                && !socket.waiter().withholds_output()
        };
        !self.seen.is_spent()
            && (events & INPUT != 0 && has_input() || events & OUTPUT != 0 && has_room())
    }

    /// The events to report, together with those that the kernel has for the descriptor.
    #[inline(always)]
    pub fn take_events(&mut self, socket: &Arc<Socket>, from_kernel: u32) -> u32 {
        if self.seen.is_spent() {
            return 0;
        }
        if self.interest.events & EDGE != 0 {
            self.seen.catch_up(socket);
        }
        let (refusals, routed) = (socket.waiter().refusals(), socket.waiter().take_events() as u32);
        if routed & libc::EPOLLOUT as u32 != 0 {
            self.refusals = refusals;
        }
        let mut events = routed & self.interest.events | from_kernel & !OUTPUT;
        if events != 0 && from_kernel == 0 {
            events |= socket.waiter().kernel_conditions() as u32;
        }
        let is_one_shot = events != 0 && self.interest.events & ONE_SHOT != 0;
        if is_one_shot && !self.seen.spend() { 0 } else { events }
    }
}

impl Member {
    pub fn new(index: usize, serial: u8, socket: Option<Arc<Socket>>) -> Self {
        let tag = Tag(TAG_MARK | u64::from(serial) << 32 | index as u64);
        Self {
            tag,
            socket,
            registrations: SmallVec::new(),
            doorbell: None,
            door: None,
            room_watcher: None,
            idle_waits: None,
            has_callers: false,
        }
    }

    #[inline(always)]
    pub fn socket(&self) -> Option<&Arc<Socket>> {
        self.socket.as_ref()
    }

    #[inline(always)]
    pub fn parts(&mut self) -> Option<(&Arc<Socket>, &mut [Registration])> {
        Some((self.socket.as_ref()?, &mut self.registrations))
    }

    pub fn serial(&self) -> u8 {
        (self.tag.0 >> 32) as u8
    }

    pub fn has_tag(&self, tag: Tag) -> bool {
        tag.with_part(0) == self.tag.0
    }

    pub fn is_empty(&self) -> bool {
        self.registrations.is_empty()
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.socket().is_some_and(|socket| self.registrations.iter().any(|it| it.is_ready(socket)))
    }

    /// Whether the thread that is woken for it may be the only one.
    pub fn is_exclusive(&self) -> bool {
        self.doorbell.is_some_and(|doorbell| doorbell.events & EXCLUSIVE != 0)
    }

    /// Returns whether it was cold.
    pub fn heat(&mut self) -> bool {
        self.socket.is_some() && self.idle_waits.replace(0).is_none()
    }

    /// The kernel judges the request, by way of the descriptor's own entry.
    pub fn register(
        &mut self,
        site: Site,
        operation: c_int,
        fd: RawFd,
        interest: Interest,
    ) -> Result<()> {
        self.follow_other_processes(site);
        let place = self.registrations.iter().position(|it| it.fd == fd);
        let free_part =
            || (0..DOOR).find(|&part| self.registrations.iter().all(|it| it.part != part));
        let part = place
            .map(|place| self.registrations[place].part)
            .or_else(free_part)
            .ok_or(Errno::NOSPC)?;
        let mut new = Registration::new(fd, part, interest);
        let (mut events, mut data) = (interest.events, interest.data);
        if let Some(socket) = &self.socket {
            let is_refused = interest.events & (EXCLUSIVE | ONE_SHOT) == EXCLUSIVE | ONE_SHOT;
            events = if is_refused { events } else { new.wanted_in_kernel(socket) };
            (new.refusals, data) = (
                socket.waiter().refusals().wrapping_sub(socket.waiter().withholds_output().into()),
                self.tag.with_part(part),
            );
        }
        let operation = match operation {
            _ if !self.is_taken_out(fd) => operation,
            EPOLL_CTL_MOD if events & EXCLUSIVE == 0 => EPOLL_CTL_ADD,
            EPOLL_CTL_MOD => return Err(Errno::INVAL),
            _ => return Err(Errno::EXIST),
        };
        control(site.epoll_fd, operation, fd, events, data)?;
        new.in_kernel = Some(events);
        match place {
            Some(place) => {
                new.seen = std::mem::take(&mut self.registrations[place].seen);
                new.seen.renew();
                self.registrations[place] = new;
            }
            None => self.registrations.push(new),
        }
        self.synchronise(site);
        self.alert_sleepers(site);
        Ok(())
    }

    pub fn unregister(&mut self, site: Site, fd: RawFd) -> Result<()> {
        self.follow_other_processes(site);
        if !self.is_taken_out(fd) {
            control(site.epoll_fd, EPOLL_CTL_DEL, fd, 0, 0)?;
        }
        self.registrations.retain(|it| it.fd != fd);
        self.synchronise(site);
        Ok(())
    }

    /// The part of its state that every process with this epoll must agree on.
    pub fn shared_state(&mut self) -> impl Iterator<Item = &mut Seen> {
        let is_routed = self.socket.is_some();
        let registrations = self.registrations.iter_mut();
        registrations
            .filter(move |it| is_routed && it.interest.events & (EDGE | ONE_SHOT) != 0)
            .map(|it| &mut it.seen)
    }

    fn follow_other_processes(&mut self, site: Site) {
        if self.registrations.iter().any(|it| it.seen.is_shared()) {
            self.synchronise(site);
        }
    }

    fn is_taken_out(&self, fd: RawFd) -> bool {
        self.registrations.iter().any(|it| it.fd == fd && it.in_kernel.is_none())
    }

    pub fn take_over(&mut self, site: Site, socket: &Arc<Socket>) {
        for it in &mut self.registrations {
            let wanted = *it.in_kernel.insert(it.wanted_in_kernel(socket));
            change(site.epoll_fd, it.fd, wanted, self.tag.with_part(it.part));
        }
        self.socket = Some(Arc::clone(socket));
        self.synchronise(site);
        self.alert_sleepers(site);
    }

    /// A thread that is already asleep must learn of a new registration's events.
    fn alert_sleepers(&self, site: Site) {
        let Some(socket) = &self.socket else { return };
        socket.waiter().arm(Trigger::Edge);
        if self.is_ready() || socket.waiter().needs_review() {
            match self.doorbell.filter(|_| socket.waiter().is_notified()) {
                // Unlike a notification, this makes no edge in the socket's other epolls.
                Some(doorbell) => change(
                    site.epoll_fd,
                    doorbell.fd,
                    doorbell.events,
                    self.tag.with_part(DOORBELL),
                ),
                None => socket.waiter().wake(),
            }
        }
    }

    /// Most reports change nothing that the kernel holds.
    #[inline(always)]
    pub fn synchronise_after_report(&mut self, site: Site) {
        let is_current = |socket: &Arc<Socket>| {
            self.registrations.iter().all(|it| it.in_kernel == Some(it.wanted_in_kernel(socket)))
        };
        if site.is_nested || !self.socket.as_ref().is_some_and(is_current) {
            self.synchronise(site);
        }
    }

    /// Brings the kernel's entries up to date.
    pub fn synchronise(&mut self, site: Site) {
        let Some(socket) = &self.socket else { return };
        let (mut asked, mut has_level_input, mut awaits_room) = (0, false, false);
        for it in &mut self.registrations {
            // No entry can be deaf to errors, and an outer wait would see them.
            let is_needed = !(it.seen.is_spent() && site.is_nested);
            let wanted = is_needed.then(|| it.wanted_in_kernel(socket));
            // The entry outlives its number, which may by now name another file in this epoll.
            if it.in_kernel != wanted && socket.descriptors().contains(it.fd) {
                it.in_kernel = wanted;
                match wanted {
                    Some(events) => {
                        change(site.epoll_fd, it.fd, events, self.tag.with_part(it.part))
                    }
                    None => drop(control(site.epoll_fd, EPOLL_CTL_DEL, it.fd, 0, 0)),
                }
            }
            if is_needed {
                asked |= it.interest.events;
                awaits_room |= site.is_nested
                    && it.interest.events & OUTPUT != 0
                    && (socket.waiter().withholds_output()
                        || socket.waiter().refusals() != it.refusals);
                has_level_input |=
                    it.interest.events & INPUT != 0 && it.interest.events & EDGE == 0;
            }
        }
        let watcher = self.room_watcher.take().filter(|task| awaits_room && !task.is_inherited());
        self.room_watcher =
            watcher.or_else(|| awaits_room.then(|| socket.service().notify_when_writable())?);
        let is_wanted = if site.is_nested {
            asked & (INPUT | OUTPUT) != 0
        } else {
            !self.registrations.is_empty()
        };
        let events = IN | EDGE | asked & EXCLUSIVE;
        // An outer wait sees only the doorbell, so that must be readable as long as the socket is.
        let doorbell_events =
            if site.is_nested && has_level_input { events & !EDGE } else { events };
        let doorbell =
            is_wanted.then(|| Entry { fd: socket.waiter().doorbell_fd(), events: doorbell_events });
        let door = socket.waiter().door_fd().filter(|_| is_wanted).map(|fd| Entry { fd, events });
        if site.is_nested && has_level_input && doorbell != self.doorbell {
            socket.waiter().mirror_input();
        } else if site.is_nested && !socket.waiter().notifies_always() {
            // A notification now would be an edge, so it is only for one that the program has yet to see.
            socket.waiter().notify_always();
            if !socket.waiter().has_input() {
                socket.waiter().arm(Trigger::Level { was_notified: true });
            } else if self.registrations.iter().any(|it| it.is_ready(socket)) {
                socket.waiter().wake();
            }
        }
        for (entry, wanted, part) in
            [(&mut self.doorbell, doorbell, DOORBELL), (&mut self.door, door, DOOR)]
        {
            let data = self.tag.with_part(part);
            match (std::mem::replace(entry, wanted), wanted) {
                (old, new) if old == new => {}
                (Some(old), None) => drop(control(site.epoll_fd, EPOLL_CTL_DEL, old.fd, 0, 0)),
                (_, Some(new)) => {
                    if control(site.epoll_fd, EPOLL_CTL_ADD, new.fd, new.events, data)
                        == Err(Errno::EXIST)
                    {
                        change(site.epoll_fd, new.fd, new.events, data);
                    }
                }
                (None, None) => {}
            }
        }
    }

    pub fn renumber(&mut self, epoll_fd: RawFd, old: RawFd, new: RawFd) {
        for (entry, part) in [(&mut self.doorbell, DOORBELL), (&mut self.door, DOOR)] {
            if let Some(entry) = entry.as_mut().filter(|entry| entry.fd == old) {
                entry.fd = new;
                let data = self.tag.with_part(part);
                let _ = control(epoll_fd, EPOLL_CTL_DEL, old, 0, 0)
                    .and_then(|()| control(epoll_fd, EPOLL_CTL_ADD, new, entry.events, data));
            }
        }
    }

    /// Undoes `take_over`, and returns the registrations that are still armed.
    pub fn hand_back(self, epoll_fd: RawFd) -> Vec<(RawFd, epoll_event)> {
        let mut armed = Vec::new();
        let is_open = |fd| self.socket().is_some_and(|socket| socket.descriptors().contains(fd));
        for it in self.registrations.iter().filter(|it| is_open(it.fd)) {
            let events = if it.seen.is_spent() { ONE_SHOT } else { it.interest.events };
            match it.in_kernel {
                Some(_) => change(epoll_fd, it.fd, events, it.interest.data),
                None => drop(control(epoll_fd, EPOLL_CTL_ADD, it.fd, events, it.interest.data)),
            }
            armed.push((it.fd, epoll_event { events, u64: it.interest.data }));
        }
        self.withdraw(epoll_fd);
        armed
    }

    pub fn withdraw(self, epoll_fd: RawFd) {
        for entry in [self.doorbell, self.door].into_iter().flatten() {
            let _ = control(epoll_fd, EPOLL_CTL_DEL, entry.fd, 0, 0);
        }
    }
}
