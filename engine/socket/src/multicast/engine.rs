//! Feeds the group protocol input and time, and knows which feed a send belongs to.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_net::link::Fabric;
use keelgram_ops::settings;
use keelgram_proto::LinkKind;
use keelgram_proto::group::{AnnouncedFeed, GroupConfig, Groups, MemberId, Peer, Way};
use keelgram_sys::clock::Tick;
use keelgram_sys::{route, slow};

use super::backlog::Backlog;
use super::carrier::Carrier;
use super::course::Course;
use super::fabrics::{self, Fabrics};
use super::host::{self, Host};
use super::member::Member;
use super::outlet::Outlet;
use super::send::{Urgency, release};
use super::stripe::Stripe;
use super::{NAP, rows};
use crate::Socket;
use crate::send::routes::Target;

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
    stripe: Stripe,
    wakes_at: Option<Instant>,
    groups: Groups<Host>,
    resolutions: BTreeMap<SendKey, Resolution>,
    /// Each open feed's name, and when it was last used, by its socket's cookie and its course.
    feeds: BTreeMap<(u64, Course), (u64, Tick)>,
    /// By feed. None is empty.
    backlogs: BTreeMap<u64, Backlog>,
    sweep_at: Option<Instant>,
    published_at: Instant,
}

impl Engine {
    pub fn new(stripe: Stripe, carrier: Arc<Carrier>) -> Self {
        let (settings, now) = (settings::get(), Instant::now());
        let config = GroupConfig {
            carrier_port: carrier.port(),
            discovery_timeout: settings.discovery_timeout,
            stall_timeout: settings.stall_timeout,
        };
        let (outlets, members, subscribing, fabrics, output) = Default::default();
        let host =
            Host { stripe, carrier, outlets, members, subscribing, fabrics, output, link: None };
        Self {
            stripe,
            wakes_at: None,
            groups: Groups::new(config, host, now),
            resolutions: BTreeMap::new(),
            feeds: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            sweep_at: None,
            published_at: now,
        }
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
            self.stripe.multicast.running().inspect(|it| it.timer_task.wake_at(at));
        }
    }

    pub fn groups(&mut self) -> &mut Groups<Host> {
        &mut self.groups
    }

    pub fn outlet(&mut self, feed: u64) -> Option<&mut Outlet> {
        self.groups.host().outlets.get_mut(&feed)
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

    /// What [`Course::find`] says of a send on `fd`. `None` if that has had to be asked.
    pub fn course(
        &mut self,
        socket: &Arc<Socket>,
        fd: RawFd,
        (target, ttl): (&Target, Option<u8>),
    ) -> Option<Option<Course>> {
        let (key, revision) = ((socket.cookie(), *target, ttl), socket.inbox().state().revision());
        let is_fresh = |it: &&Resolution| {
            it.revision == revision && Tick::now().since(it.made_at) < route::TABLE_LIFE
        };
        if let Some(resolution) = self.resolutions.get(&key).filter(is_fresh) {
            return Some(resolution.course);
        }
        let socket = Arc::clone(socket);
        self.stripe.ask(
            move || Course::find(fd, socket.inbox().state(), &key.1, ttl),
            move |engine, course| {
                engine
                    .resolutions
                    .insert(key, Resolution { course, revision, made_at: Tick::now() });
                engine.sweep_soon();
            },
        );
        None
    }

    /// Finds the feed that a send belongs to, or opens it.
    pub fn feed_for(&mut self, socket: &Arc<Socket>, course: Course) -> Option<u64> {
        let now = Tick::now();
        if let Some((name, used_at)) = self.feeds.get_mut(&(socket.cookie(), course)) {
            *used_at = now;
            return Some(*name);
        }
        (self.feeds.len() < MAX_FEEDS).then(|| self.open_feed(socket, course, now))
    }

    fn open_feed(&mut self, socket: &Arc<Socket>, course: Course, now: Tick) -> u64 {
        let (name, channel) = (self.stripe.name_feed(host::random()), course.channel);
        // A filter cannot tell two feeds on one channel apart, and would deafen a member of just one.
        self.close_feeds_where(|(cookie, old), _| {
            (*cookie, old.channel) == (socket.cookie(), channel)
        });
        let terms = socket.gate().terms_between(channel.source.port(), channel.group.port());
        self.groups.host().outlets.insert(name, Outlet::new(self.stripe, name, socket, course));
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
        self.groups.host().members.remove(&cookie);
    }

    pub fn is_subscribing(&mut self, cookie: u64) -> bool {
        self.groups.host().subscribing.contains(&cookie)
    }

    pub fn is_joining(&mut self, cookie: u64) -> bool {
        self.groups.is_joining(cookie)
    }

    // Input.

    pub fn handle_message(&mut self, from: Peer, way: Way, link: Option<LinkKind>, bytes: &[u8]) {
        self.groups.host().link = link;
        self.groups.handle_message(from, way, bytes);
    }

    /// A socket may have been closed since it was found to be a member.
    pub fn handle_announcement(&mut self, feed: AnnouncedFeed, mut members: Vec<MemberId>) {
        let registry = self.stripe.multicast.runtime.registry();
        members.retain(|member| registry.by_cookie(member.cookie).is_some());
        self.groups.handle_announcement(feed, &members);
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
        self.groups.host().carrier.follow_descriptor();
        self.groups.host().members.retain(|_, socket| socket.strong_count() > 0);
        self.resolutions.retain(|_, it| now.since(it.made_at) < route::TABLE_LIFE);
        self.close_feeds_where(|_, used_at| now.since(used_at) >= FEED_LIFE);
        if self.publish_rows() > 0 || !self.fabrics().is_empty() {
            self.sweep_soon();
        }
        if self.stripe.is_for_receiving() {
            let registry = self.stripe.multicast.runtime.registry();
            self.stripe.ask(
                || registry.all().iter().filter(|socket| Member::new(socket).review()).count(),
                |engine, subscribers| _ = (subscribers > 0).then(|| engine.sweep_soon()),
            );
        }
    }

    /// Returns how many there are.
    fn publish_rows(&mut self) -> usize {
        let (rows, Stripe { multicast, index }) = (rows::rows(&mut self.groups), self.stripe);
        let count = rows.len();
        slow::when_allowed(move || _ = multicast.running().map(|it| it.board.publish(index, rows)));
        self.published_at = Instant::now();
        count
    }
}
