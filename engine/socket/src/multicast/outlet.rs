//! What a feed has on its own host: its socket, the members whose inboxes it writes to, and the count
//! of other sockets that decides whether the kernel must send it too.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::sync::{Arc, Weak};

use keelgram_ops::settings::{self, LinkChoice};
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::Loss;
use keelgram_proto::group::{Channel, Reach};
use keelgram_shm::{Inbox, Record, RecordFlags};
use keelgram_sys::memory::budget;
use keelgram_sys::{Errno, slow};

use super::census::{Census, Stamp};
use super::course::Course;
use super::joiner::Joiner;
use super::member;
use super::stripe::Stripe;
use crate::backpressure::Admission;
use crate::send::routes::Target;
use crate::udp::kernel::send_as;
use crate::udp::send::Plan;
use crate::{Runtime, Socket};

pub(super) struct Local {
    pub inbox: Arc<Inbox>,
    cookie: u64,
    token: u64,
    epoch: u32,
    /// It may have unread kernel copies, which come first. `None` until the next census.
    has_copies: Option<bool>,
}

pub(super) struct Outlet {
    stripe: Stripe,
    feed: u64,
    socket: Weak<Socket>,
    course: Course,
    locals: Vec<Local>,
    /// By cookie.
    joiners: BTreeMap<u64, Joiner>,
    census: Option<Census>,
    /// Censuses are numbered as they are asked for, and may come in any order.
    censuses_asked: u64,
    /// Those up to this number may predate what is known here.
    censuses_outdated: u64,
    /// The tick in which the members' leases were last renewed.
    renewed_in: u64,
}

impl Outlet {
    pub fn new(stripe: Stripe, feed: u64, socket: &Arc<Socket>, course: Course) -> Self {
        Self {
            stripe,
            feed,
            socket: Arc::downgrade(socket),
            course,
            locals: Vec::new(),
            joiners: BTreeMap::new(),
            census: None,
            censuses_asked: 0,
            censuses_outdated: 0,
            renewed_in: 0,
        }
    }

    /// Makes a slow call once no lock is held, and gives the outlet its result if the feed still lives.
    fn ask<T>(
        &self,
        question: impl FnOnce(&Runtime, Channel) -> T + 'static,
        take: impl FnOnce(&mut Self, T) + 'static,
    ) {
        let (runtime, channel, feed) =
            (self.stripe.multicast.runtime, self.course.channel, self.feed);
        self.stripe.ask(
            move || question(runtime, channel),
            move |engine, answer| _ = engine.outlet(feed).map(|outlet| take(outlet, answer)),
        );
    }

    pub fn course(&self) -> &Course {
        &self.course
    }

    pub fn locals(&self) -> &[Local] {
        &self.locals
    }

    pub fn socket(&self) -> Option<Arc<Socket>> {
        self.socket.upgrade()
    }

    /// Leads where the feed goes, whatever the socket's options have become.
    pub fn target(&self) -> Target {
        let Channel { source, group, interface } = self.course.channel;
        let (source_port, source) = (source.port(), Some(source.ip()));
        Target { destination: group, source, source_port, device: interface, dscp: 0 }
    }

    /// Sends to the group from the feed's own socket, so that it goes wherever the feed does.
    pub fn announce(&self, bytes: &[u8]) {
        let (course @ Course { channel, ttl, .. }, mut target) = (self.course, self.target());
        let (Some(socket), bytes) = (self.socket(), bytes.to_vec()) else { return };
        target.destination.set_port(settings::get().group_port());
        // The socket's options may have changed for another of its feeds.
        let send = move |socket: &Arc<Socket>, fd| {
            let group = Target { destination: channel.group, ..target };
            let now =
                Course::find(fd, socket.inbox().state(), &group, Some(ttl).filter(|it| *it != 0));
            (now == Some(course))
                .then(|| send_as(fd, &Plan::plain(target, 0, ttl), &[IoSlice::new(&bytes)]))
        };
        slow::when_allowed(move || _ = socket.kernel().with_fd(|fd| send(&socket, fd)));
    }

    // Members.

    pub fn reach(&mut self, cookie: u64) -> Reach {
        if !settings::get().allows(LinkChoice::Shm) {
            return Reach::Session;
        }
        let call = match self.joiners.get(&cookie) {
            Some(Joiner::Busy) => return Reach::Unknown,
            Some(Joiner::Granted(_)) => return Reach::SharedMemory,
            _ => match self.joiners.remove(&cookie) {
                Some(Joiner::Refused) => return Reach::Session,
                Some(Joiner::Calling(call)) => Some(call),
                _ => None,
            },
        };
        self.joiners.insert(cookie, Joiner::Busy);
        self.ask(
            move |runtime, channel| Joiner::advance(runtime, channel, cookie, call),
            move |outlet, joiner| {
                outlet.censuses_outdated = outlet.censuses_asked;
                match joiner {
                    Err(Errno::AGAIN) => outlet.joiners.remove(&cookie),
                    other => outlet.joiners.insert(cookie, other.unwrap_or(Joiner::Refused)),
                };
            },
        );
        Reach::Unknown
    }

    /// Only a socket's own holders can have opened the token, so nobody can sign up another's.
    pub fn add(&mut self, cookie: u64, token: u64) {
        let Some(Joiner::Granted(inbox)) = self.joiners.get(&cookie) else { return };
        let (epoch, inbox) = (inbox.epoch(), Arc::clone(inbox));
        if member::is_live(&inbox, token, true) {
            self.joiners.remove(&cookie);
            self.locals.retain(|local| local.cookie != cookie);
            self.locals.push(Local { inbox, cookie, token, epoch, has_copies: None });
            (self.census, self.censuses_outdated) = (None, self.censuses_asked);
        }
    }

    /// A member that has closed its socket is found out by the next time.
    pub fn renew(&mut self, token: u64) -> bool {
        let now = Stamp::now(self.stripe.multicast.runtime);
        if std::mem::replace(&mut self.renewed_in, now.tick.0) != now.tick.0 {
            self.forget_leavers();
            self.review(now);
        }
        self.locals.iter().any(|local| local.token == token)
    }

    /// Says whether it knows who hears a datagram that was sent at `moment`. If not, it asks.
    pub fn review(&mut self, moment: Stamp) -> bool {
        let has_change = self.locals.iter().any(|local| local.epoch != local.inbox.epoch());
        if has_change {
            self.forget_leavers();
        }
        let is_known = self.census.as_ref().is_some_and(|census| census.covers(moment));
        if has_change || !is_known {
            self.censuses_asked += 1;
            let number = self.censuses_asked;
            // Several members' pages may be wanted in one turn, and a datagram cannot wait for them.
            slow::when_allowed(budget::look_ahead);
            self.ask(Census::take, move |outlet, census| outlet.take_census(number, census));
        }
        is_known
    }

    /// Renews the leases of the rest.
    fn forget_leavers(&mut self) {
        self.locals.retain_mut(|local| {
            local.epoch = local.inbox.epoch();
            member::is_live(&local.inbox, local.token, true)
        });
    }

    fn take_census(&mut self, number: u64, census: Census) {
        if number <= self.censuses_outdated {
            return;
        }
        self.forget_leavers();
        self.locals.retain(|local| census.may_have(local.cookie));
        self.joiners.retain(|cookie, it| matches!(it, Joiner::Busy) || census.may_have(*cookie));
        // A needless flag would let later kernel copies go first, should the member leave.
        for Local { cookie, has_copies, .. } in &mut self.locals {
            has_copies.get_or_insert(census.find(*cookie).is_none_or(|it| it.unread_bytes != 0));
        }
        (self.census, self.censuses_outdated) = (Some(census), number);
    }

    /// Whether some socket might hear the kernel's copy of what was sent at `moment`, and not the
    /// routed one.
    pub fn needs_kernel(&self, has_subscribers: bool, moment: Stamp) -> bool {
        let is_local = |cookie| self.locals.iter().any(|local| local.cookie == cookie);
        self.locals.is_empty() && !has_subscribers
            || self.course.leaves_host() && settings::get().plain_members
            || !self.census.as_ref().is_some_and(|it| it.covers(moment) && it.has_only(is_local))
    }

    // Sending.

    /// The inbox of a member that the next datagram must wait for.
    pub fn slow_member(&self, socket: &Arc<Socket>, target: &Target) -> Option<Arc<Inbox>> {
        let mut inboxes = self.locals.iter().map(|local| &local.inbox);
        inboxes.find(|it| socket.gate().admit_to_group(it, target) == Admission::Wait).cloned()
    }

    pub fn record(&self, tos: u8) -> Record {
        let Course { channel, ttl, .. } = self.course;
        let record = Record::new(&member::envelope(&channel, tos, ttl), channel.interface);
        Record { flags: RecordFlags::GROUP, ..record }
    }

    /// Call after the kernel has sent its copy: a member that accepted that has left by then.
    pub fn write(&mut self, socket: &Arc<Socket>, target: &Target, tos: u8, parts: &[IoSlice<'_>]) {
        let (usual, bytes) = (self.record(tos), keelgram_sys::raw::total_bytes(parts));
        for Local { inbox, token, epoch, has_copies, .. } in &mut self.locals {
            if *epoch != inbox.epoch() && !member::is_live(inbox, *token, false) {
                continue;
            }
            let mut record = usual;
            record.flags.set(RecordFlags::AFTER_KERNEL, has_copies.replace(false) != Some(false));
            let outcome = match socket.gate().admit_to_group(inbox, target) {
                Admission::Drop(reason) => Err(reason),
                _ => inbox.push(&record, parts, bytes).or(Err(Loss::NoRoom)),
            };
            match outcome {
                Ok(()) => stats::add_all([(Counter::TxShm, 1), (Counter::TxBytes, bytes as u64)]),
                Err(reason) => {
                    inbox.note_drops(1);
                    member::report_loss(reason, self.course.channel.group);
                }
            }
        }
    }

    /// Each member's inbox, and the epoch for which it is known to be one.
    pub fn inboxes(&self) -> Box<[(Arc<Inbox>, u32)]> {
        self.locals.iter().map(|local| (Arc::clone(&local.inbox), local.epoch)).collect()
    }

    pub fn end(self) {
        self.locals.iter().for_each(|local| member::end(&local.inbox, local.token));
    }
}
