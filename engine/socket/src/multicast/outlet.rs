//! What a feed has on its own host: its socket, the members whose inboxes it writes to, and the count
//! of other sockets that decides whether the kernel must send it too.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use keelgram_ops::settings::{self, LinkChoice};
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::Loss;
use keelgram_proto::group::{Channel, Reach};
use keelgram_shm::{Inbox, Record, RecordFlags};
use keelgram_sys::clock::Tick;
use keelgram_sys::diag::{self, Found};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Errno, process, route, sockaddr};
use rustix::net::RecvFlags;

use super::course::Course;
use super::member;
use crate::backpressure::Admission;
use crate::door::message::receive_grant;
use crate::door::{DoorName, trust};
use crate::send::routes::Target;
use crate::udp::kernel::send_as;
use crate::udp::send::Plan;
use crate::{Runtime, Socket};

pub(super) struct Local {
    pub inbox: Arc<Inbox>,
    cookie: u64,
    token: u64,
    epoch: u32,
    /// It may have unread kernel copies, which come first.
    has_copies: bool,
}

pub(super) struct Outlet {
    socket: Weak<Socket>,
    course: Course,
    locals: Vec<Local>,
    /// By cookie: calls at doors, and the inboxes that they have won for sockets that are joining.
    calls: BTreeMap<u64, PrivateFd>,
    granted: BTreeMap<u64, Arc<Inbox>>,
    /// The sockets here that might hear the group, or `None` if the kernel will not say.
    census: Option<Vec<Found>>,
    /// The tick and the process's count of bindings at which it was taken.
    counted_at: (Tick, u32),
}

impl Outlet {
    pub fn new(socket: &Arc<Socket>, course: Course) -> Self {
        Self {
            socket: Arc::downgrade(socket),
            course,
            locals: Vec::new(),
            calls: BTreeMap::new(),
            granted: BTreeMap::new(),
            census: None,
            counted_at: Default::default(),
        }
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
        let (Course { channel, ttl, .. }, mut target) = (self.course, self.target());
        target.destination.set_port(settings::get().group_port());
        // The socket's options may have changed for another of its feeds.
        let send = |socket: &Arc<Socket>, fd| {
            let group = Target { destination: channel.group, ..target };
            let now =
                Course::find(fd, socket.inbox().state(), &group, Some(ttl).filter(|it| *it != 0));
            (now == Some(self.course))
                .then(|| send_as(fd, &Plan::plain(target, 0, ttl), &[IoSlice::new(bytes)]))
        };
        self.socket.upgrade().map(|socket| socket.kernel().with_fd(|fd| send(&socket, fd)));
    }

    // Members.

    pub fn reach(&mut self, runtime: &Runtime, address: IpAddr, cookie: u64) -> Reach {
        let scope = sockaddr::scope(sockaddr::scoped(address, 0, self.course.channel.interface));
        let is_here = || route::local_interface(address, scope).is_some();
        if !settings::get().allows(LinkChoice::Shm) || !address.is_loopback() && !is_here() {
            return Reach::Session;
        }
        self.review(runtime, Tick::now(), true);
        let found = self.census.iter().flatten().find(|found| found.cookie == cookie);
        let Some(owner) = found.map(|found| found.user) else { return Reach::Session };
        match self.find_inbox(runtime, cookie, owner) {
            Ok(inbox) => {
                self.granted.insert(cookie, inbox);
                Reach::SharedMemory
            }
            Err(Errno::AGAIN) => Reach::Unknown,
            Err(_) => Reach::Session,
        }
    }

    /// A call that brings nothing is answered with the inbox, if the caller may have it.
    fn find_inbox(
        &mut self,
        runtime: &Runtime,
        cookie: u64,
        owner: u32,
    ) -> Result<Arc<Inbox>, Errno> {
        let (door, mapped, now) = (DoorName::Udp(cookie), runtime.mapped_inboxes(), Tick::now());
        if let Some(call) = self.calls.remove(&cookie) {
            match receive_grant(call.as_fd(), RecvFlags::empty()).as_deref() {
                Ok([file, doorbell]) => {
                    mapped.insert(door, Inbox::open_for_writing(file.as_fd(), doorbell.as_fd())?);
                }
                Err(&Errno::AGAIN) => {
                    self.calls.insert(cookie, call);
                    return Err(Errno::AGAIN);
                }
                _ => return Err(Errno::PERM),
            }
        }
        if let Some((inbox, _)) = mapped.find(runtime, door, now) {
            return Ok(inbox);
        }
        let is_entitled = trust::may_keep_door(process::user(), owner);
        (is_entitled && mapped.has_room(runtime, now)).then_some(()).ok_or(Errno::PERM)?;
        let (call, keeper) = door.connect()?;
        trust::may_keep_door(keeper, owner).then_some(()).ok_or(Errno::PERM)?;
        self.calls.insert(cookie, PrivateFd::duplicate(call.as_fd(), Fork::Close)?);
        Err(Errno::AGAIN)
    }

    /// Only a socket's own holders can have opened the token, so nobody can sign up another's.
    pub fn add(&mut self, runtime: &Runtime, cookie: u64, token: u64) {
        let Some(inbox) = self.granted.get(&cookie).cloned() else { return };
        // A needless flag would let later kernel copies go first, should the member leave.
        self.review(runtime, Tick::now(), true);
        let is_empty = |it: &Found| it.cookie == cookie && it.unread_bytes == 0;
        let (epoch, has_copies) = (inbox.epoch(), !self.census.iter().flatten().any(is_empty));
        if member::is_live(&inbox, token, true) {
            self.granted.remove(&cookie);
            self.locals.retain(|local| local.cookie != cookie);
            self.locals.push(Local { inbox, cookie, token, epoch, has_copies });
        }
    }

    pub fn renew(&mut self, runtime: &Runtime, token: u64) -> bool {
        self.review(runtime, Tick::now(), false);
        self.locals.iter().any(|local| local.token == token)
    }

    /// Forgets the members that have left or closed. The kernel is asked once a tick.
    pub fn review(&mut self, runtime: &Runtime, now: Tick, must_count: bool) {
        let is_stale = |local: &Local| local.epoch != local.inbox.epoch();
        let stamp = (now, runtime.bindings());
        if self.counted_at == stamp && !must_count && !self.locals.iter().any(is_stale) {
            return;
        }
        self.locals.iter_mut().for_each(|local| local.epoch = local.inbox.epoch());
        let Channel { group, interface, .. } = self.course.channel;
        (self.census, self.counted_at) = (diag::udp_listeners(group, interface).ok(), stamp);
        let census = self.census.as_deref();
        let exists =
            |cookie: &u64| census.is_none_or(|all| all.iter().any(|it| it.cookie == *cookie));
        self.locals.retain(|it| exists(&it.cookie) && member::is_live(&it.inbox, it.token, true));
        self.calls.retain(|cookie, _| exists(cookie));
        self.granted.retain(|cookie, _| exists(cookie));
    }

    /// Whether some socket might hear the kernel's copy, and not the routed one.
    pub fn needs_kernel(&self, has_subscribers: bool) -> bool {
        let is_local = |found: &Found| self.locals.iter().any(|it| it.cookie == found.cookie);
        self.locals.is_empty() && !has_subscribers
            || self.course.leaves_host() && settings::get().plain_members
            || self.census.as_ref().is_none_or(|all| !all.iter().all(is_local))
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
            record.flags.set(RecordFlags::AFTER_KERNEL, std::mem::take(has_copies));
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
