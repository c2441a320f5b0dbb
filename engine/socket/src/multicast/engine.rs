//! Feeds the group protocol input and time, and knows which feed a send belongs to.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_net::link::Fabric;
use keelgram_ops::settings;
use keelgram_ops::stats::groups::{Carriage, GroupRow, GroupRows};
use keelgram_proto::group::{Channel, GroupConfig, GroupHost, Groups, Peer, Way};
use keelgram_proto::{LinkKind, MAX_UDP_BYTES};
use keelgram_sys::background::Handle;
use keelgram_sys::clock::Tick;
use keelgram_sys::{route, sockaddr};

use super::backlog::Backlog;
use super::carrier::Carrier;
use super::course::Course;
use super::fabrics::{self, Fabrics};
use super::host::Host;
use super::member::Member;
use super::send::{Urgency, release};
use super::{Duty, Multicast, NAP};
use crate::Socket;
use crate::send::routes::Target;

/// Datagrams read from a kernel socket before the lock is let go.
const BATCH: usize = 64;
/// A feed that has been unused for this long ends.
const FEED_LIFE: Duration = Duration::from_secs(60);
const MAX_FEEDS: usize = 1024;
/// How far `keelgram stat` may lag.
const ROW_LAG: Duration = Duration::from_millis(100);

/// A socket's cookie, what a send asks for, and its own TTL if it has one.
type SendKey = (u64, Target, Option<u8>);

/// What the kernel last said of a kind of send.
struct Resolution {
    course: Option<Course>,
    revision: u64,
    made_at: Tick,
}

pub(super) struct Engine {
    timer_task: Handle,
    _port_task: Handle,
    wakes_at: Option<Instant>,
    groups: Groups<Host>,
    resolutions: BTreeMap<SendKey, Resolution>,
    /// Each open feed's name, and when it was last used, by its socket's cookie and its course.
    feeds: BTreeMap<(u64, Course), (u64, Tick)>,
    /// By feed. None is empty.
    backlogs: BTreeMap<u64, Backlog>,
    sweep_at: Option<Instant>,
    rows: Option<GroupRows>,
    published_at: Instant,
    room: Vec<u8>,
}

impl Engine {
    /// Its tasks wait for the lock that the caller holds until the engine is in place.
    pub fn start(multicast: Multicast) -> io::Result<Box<Self>> {
        let (runtime, settings, now) = (multicast.runtime, settings::get(), Instant::now());
        let carrier = Arc::new(Carrier::open(runtime)?);
        let tasks = multicast.start_task(Duty::Carrier, carrier.kernel().as_fd()).and_then(|it| {
            Ok((it, multicast.start_task(Duty::GroupPort, carrier.group_port().as_fd())?))
        });
        let (timer_task, _port_task) =
            tasks.inspect_err(|_| carrier.socket().descriptors().abandon())?;
        let config = GroupConfig {
            carrier_port: carrier.port(),
            discovery_timeout: settings.discovery_timeout,
            stall_timeout: settings.stall_timeout,
        };
        let (outlets, fabrics, output) = Default::default();
        let host = Host { runtime, carrier, outlets, fabrics, output, link: None };
        Ok(Box::new(Self {
            timer_task,
            _port_task,
            wakes_at: None,
            groups: Groups::new(config, host, now),
            resolutions: BTreeMap::new(),
            feeds: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            sweep_at: None,
            rows: None,
            published_at: now,
            room: Vec::new(),
        }))
    }

    /// Runs `work` at the present time, and sees that the engine is woken for what comes next.
    pub fn run<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let now = Instant::now();
        self.groups.set_time(now);
        let result = work(self);
        let fabric_request = self.fabrics().has_request().then_some(now);
        self.deadline().into_iter().chain(fabric_request).for_each(|at| self.wake_by(at));
        result
    }

    fn deadline(&self) -> Option<Instant> {
        let release_at = (!self.backlogs.is_empty()).then(|| Instant::now() + NAP);
        self.groups.deadline().into_iter().chain(self.sweep_at).chain(release_at).min()
    }

    fn wake_by(&mut self, at: Instant) {
        if self.wakes_at.is_none_or(|due| at < due) {
            self.wakes_at = Some(at);
            self.timer_task.wake_at(at);
        }
    }

    pub fn groups(&mut self) -> &mut Groups<Host> {
        &mut self.groups
    }

    pub fn carrier(&mut self) -> Arc<Carrier> {
        Arc::clone(&self.groups.host().carrier)
    }

    pub fn fabrics(&mut self) -> &mut Fabrics {
        &mut self.groups.host().fabrics
    }

    // Output.

    pub fn has_output(&mut self) -> bool {
        !self.groups.host().output.is_empty()
    }

    pub fn take_output(&mut self) -> Vec<(Peer, Vec<u8>)> {
        std::mem::take(&mut self.groups.host().output)
    }

    pub fn hand_output_to_background(&mut self) {
        if self.has_output() {
            self.wake_by(Instant::now());
        }
    }

    // Feeds.

    /// Finds the feed that a send belongs to, or opens it.
    pub fn feed_for(
        &mut self,
        socket: &Arc<Socket>,
        fd: RawFd,
        (target, ttl): (&Target, Option<u8>),
        now: Tick,
    ) -> Option<u64> {
        let (state, key) = (socket.inbox().state(), (socket.cookie(), *target, ttl));
        let is_fresh = |it: &&Resolution| {
            it.revision == state.revision() && now.since(it.made_at) < route::TABLE_LIFE
        };
        let course = match self.resolutions.get(&key).filter(is_fresh) {
            Some(resolution) => resolution.course,
            None => {
                let (revision, course) = (state.revision(), Course::find(fd, state, target, ttl));
                self.resolutions.insert(key, Resolution { course, revision, made_at: now });
                self.sweep_soon();
                course
            }
        }?;
        if let Some((name, used_at)) = self.feeds.get_mut(&(socket.cookie(), course)) {
            *used_at = now;
            return Some(*name);
        }
        (self.feeds.len() < MAX_FEEDS).then(|| self.open_feed(socket, course, now))
    }

    fn open_feed(&mut self, socket: &Arc<Socket>, course: Course, now: Tick) -> u64 {
        let (name, channel) = (self.groups.host().random(), course.channel);
        // A filter cannot tell two feeds on one channel apart, and would deafen a member of just one.
        self.close_feeds_where(|(cookie, old), _| {
            (*cookie, old.channel) == (socket.cookie(), channel)
        });
        let terms = socket.gate().terms_between(channel.source.port(), channel.group.port());
        self.groups.host().outlets.insert(name, super::outlet::Outlet::new(socket, course));
        self.groups.open(name, channel, terms.never_waits);
        self.feeds.insert((socket.cookie(), course), (name, now));
        name
    }

    fn close_feeds_where(&mut self, is_closed: impl Fn(&(u64, Course), Tick) -> bool) {
        let closed = self.feeds.iter().filter(|(key, (_, used_at))| is_closed(key, *used_at));
        for (key, name) in closed.map(|(key, (name, _))| (*key, *name)).collect::<Vec<_>>() {
            release(self, name, Urgency::LastChance);
            self.feeds.remove(&key);
            self.groups.close(name);
        }
        // A feed that lacks nothing ends at once, before the port can pass to another socket.
        self.groups.handle_timers();
    }

    pub fn backlogs(&mut self) -> &mut BTreeMap<u64, Backlog> {
        &mut self.backlogs
    }

    /// Sends what is due of a socket's backlogs, and says whether that was all.
    pub fn release_backlogs_of(&mut self, cookie: u64) -> bool {
        let own = self.feeds.iter().filter(|((sender, _), _)| *sender == cookie);
        let names: Vec<u64> = own.map(|(_, (name, _))| *name).collect();
        names.into_iter().filter(|name| !release(self, *name, Urgency::WhenDue)).count() == 0
    }

    pub fn close_feeds(&mut self) {
        self.close_feeds_where(|_, _| true);
    }

    /// Whether some member is still getting what a closed feed sent, or may yet.
    pub fn is_draining(&mut self, began: Instant) -> bool {
        self.groups.handle_timers();
        let since = self.groups.last_progress().map(|at| at.max(began));
        self.groups.has_feeds() && since.is_some_and(|it| it.elapsed() < settings::get().linger)
    }

    pub fn abandon_feeds(&mut self) {
        self.feeds.clear();
        self.groups.abandon_feeds();
    }

    pub fn forget_socket(&mut self, cookie: u64, may_have_successor: bool) {
        self.close_feeds_where(|(sender, _), _| *sender == cookie);
        self.groups.release(cookie, may_have_successor);
    }

    pub fn is_joining(&mut self, cookie: u64) -> bool {
        self.groups.is_joining(cookie)
    }

    // Input.

    pub fn handle_message(&mut self, from: Peer, way: Way, link: Option<LinkKind>, bytes: &[u8]) {
        self.groups.host().link = link;
        self.groups.handle_message(from, way, bytes);
    }

    pub fn read_group_port(&mut self) {
        let (carrier, mut room) = (self.carrier(), [0; 64]);
        let arrivals = (0..BATCH).map_while(|_| {
            let (interface, source, group, length) = carrier.group_port().receive_on(&mut room)?;
            let channel =
                Channel { source, group: sockaddr::scoped(group, 0, interface), interface };
            Some((channel, room[..length].to_vec()))
        });
        // One that was sent to this host alone may stand for no broadcast.
        let is_for_group = |channel: &Channel| {
            let group = channel.group.ip();
            group.is_multicast() || route::local_interface(group, 0).is_none()
        };
        for (channel, bytes) in arrivals.filter(|(channel, _)| is_for_group(channel)) {
            self.groups.handle_announcement(channel, &bytes);
        }
        self.sweep_soon();
    }

    fn read_carrier(&mut self) {
        let (carrier, mut room) = (self.carrier(), std::mem::take(&mut self.room));
        room.resize(MAX_UDP_BYTES, 0);
        (0..BATCH).map_while(|_| carrier.kernel().receive_error()).for_each(drop);
        for _ in 0..BATCH {
            let Some((remote, local, length)) = carrier.kernel().receive(&mut room) else { break };
            let is_here = route::local_interface(remote.ip(), sockaddr::scope(remote)).is_some();
            let way = if is_here { Way::Loopback } else { Way::Kernel };
            self.handle_message(Peer { local, remote }, way, None, &room[..length]);
        }
        self.room = room;
    }

    pub fn read_fabric(&mut self, fabric: &mut Fabric) -> io::Result<()> {
        self.groups.host().link = Some(LinkKind::Verbs);
        fabric
            .receive(&mut |source, origin, bytes| self.groups.handle_fabric(source, origin, bytes))
    }

    // Time.

    /// Returns when to run again.
    pub fn run_in_background(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.read_carrier();
        self.groups.handle_timers();
        for feed in self.backlogs.keys().copied().collect::<Vec<_>>() {
            release(self, feed, Urgency::WhenDue);
        }
        if self.sweep_at.take_if(|at| *at <= now).is_some() {
            self.sweep();
        } else if now - self.published_at >= ROW_LAG {
            self.publish_rows();
        }
        self.wakes_at = self.deadline();
        self.wakes_at
    }

    pub fn sweep_soon(&mut self) {
        self.sweep_at.get_or_insert_with(|| Instant::now() + fabrics::REVIEW);
    }

    /// Lets go of what has lapsed, and goes on doing so while anything could.
    fn sweep(&mut self) {
        let now = Tick::now();
        self.carrier().follow_descriptor();
        self.resolutions.retain(|_, it| now.since(it.made_at) < route::TABLE_LIFE);
        self.close_feeds_where(|_, used_at| now.since(used_at) >= FEED_LIFE);
        let sockets = self.groups.host().runtime.registry().all();
        let subscribers = sockets.iter().filter(|socket| Member::new(socket).review()).count();
        if self.publish_rows() + subscribers > 0 || !self.fabrics().is_empty() {
            self.sweep_soon();
        }
    }

    /// Returns how many there are.
    fn publish_rows(&mut self) -> usize {
        let rows = rows(&mut self.groups);
        if self.rows.is_none() && !rows.is_empty() {
            self.rows = GroupRows::create().ok();
        }
        self.rows.iter().for_each(|shown| shown.publish(&rows));
        self.published_at = Instant::now();
        rows.len()
    }
}

fn rows(groups: &mut Groups<Host>) -> Vec<GroupRow> {
    let blank = |channel: Channel, is_sent| GroupRow {
        group: channel.group,
        source: channel.source,
        is_sent,
        member: None,
        carriage: Carriage::Kernel,
        lag: 0,
        repairs: 0,
        is_left_behind: false,
    };
    let far = |hears_fabric| if hears_fabric { Carriage::Fabric } else { Carriage::Session };
    let mut rows = Vec::new();
    for feed in groups.feeds().collect::<Vec<_>>() {
        let (blank, before) = (blank(feed.channel, true), rows.len());
        let locals = groups.host().outlets.get(&feed.name).map_or(&[][..], |it| it.locals());
        rows.extend(locals.iter().map(|local| GroupRow {
            member: Some(feed.channel.sender_at(feed.channel.group.port())),
            carriage: Carriage::SharedMemory,
            lag: local.inbox.queue().depth().datagrams as u64,
            ..blank
        }));
        rows.extend(feed.members.iter().map(|member| GroupRow {
            member: Some(member.address),
            carriage: far(member.hears_fabric),
            lag: member.lag,
            repairs: member.repairs,
            is_left_behind: member.is_left_behind,
            ..blank
        }));
        rows.extend((rows.len() == before).then_some(blank));
    }
    rows.extend(groups.receptions().map(|it| GroupRow {
        carriage: if it.is_local { Carriage::SharedMemory } else { far(it.hears_fabric) },
        lag: it.lag,
        repairs: it.repairs,
        ..blank(it.channel, false)
    }));
    rows
}
