//! Feeds the endpoint events and time, and carries out what it asks.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Instant;

use ipnet::IpNet;
use keelgram_ops::settings;
use keelgram_proto::{
    Config, Endpoint, Envelope, Inquiry, Limits, Listener, LocalNetwork, MAX_MESSAGE_BYTES,
    QUERY_BYTES, SendError,
};
use keelgram_sys::background::{Handle, Next};
use keelgram_sys::lock::Lock;
use keelgram_sys::{raw, slow};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::coalescer::{Coalescer, Company};
use crate::discovery_socket::DiscoverySocket;
use crate::host::Process;
use crate::lease::PollerLease;
use crate::link::rails::Interfaces;
use crate::link::watcher::Watcher;
use crate::link::{Event, LinkKind, Transport};
use crate::link_set::{LinkSet, allowed_links};
use crate::queue_budget::QueueBudget;
use crate::rows::Rows;
use crate::shards::MAX_SHARDS;
use crate::shared_port::SharedPort;
use crate::takeover::Takeover;
use crate::tasks::Job;
use crate::{Net, Sockets};

/// Discovery datagrams read before the lock is let go, so that a flood starves no session.
const DISCOVERY_BATCH: usize = 32;

pub struct Driver<S: Sockets> {
    // Tasks end before the descriptors that they watch close.
    data_task: Handle,
    other_tasks: Vec<Handle>,
    /// When the data task will next run unprompted.
    wakes_at: Option<Instant>,

    pub endpoint: Endpoint<Process<S>>,
    links: LinkSet,
    pub shared_port: Option<SharedPort>,
    pub takeover: Takeover<S>,
    watcher: Watcher,
    network: LocalNetwork,
    is_network_stale: bool,
    have_listeners_changed: bool,

    now: Instant,
    lease: PollerLease,
    coalescer: Coalescer,
    queue_budget: QueueBudget,
    rows: Rows,
    /// Inquiries that a thread has left unanswered.
    overdue: Vec<Inquiry>,
    /// The endpoint's count when the private port was last read in the background.
    early_flows: u64,
}

pub fn open_shared_port<S: Sockets>(net: &'static Net<S>) -> Option<SharedPort> {
    let complain = |error: &io::Error| {
        let port = settings::get().discovery_port;
        tracing::warn!("other hosts may not find this process: UDP port {port}: {error}");
    };
    SharedPort::open(net).inspect_err(complain).ok()
}

fn configure(private_port: u16, shard: usize) -> io::Result<Config> {
    let settings = settings::get();
    let mut seed = [0; 32];
    rustix::io::retry_on_intr(|| getrandom(&mut seed, GetRandomFlags::empty()))?;
    let limits = Limits::default();
    // Together the later shards take no more than the first.
    let share = if shard == 0 { 1 } else { MAX_SHARDS };
    let reassembly_bytes = (settings.receive_memory_bytes / 4 / share)
        .clamp(2 * MAX_MESSAGE_BYTES, limits.reassembly_bytes);
    Ok(Config {
        seed,
        key: settings.key.as_ref().map(|key| key.as_bytes().to_vec()).unwrap_or_default(),
        links: allowed_links().collect(),
        rails_are_ranked: !settings.rails.is_empty(),
        peers: settings.peers.clone(),
        discovery_port: settings.discovery_port,
        private_port,
        fallback: settings.fallback,
        discovery_timeout: settings.discovery_timeout,
        stall_timeout: settings.stall_timeout,
        heartbeat: settings.heartbeat,
        idle_timeout: settings.idle_timeout,
        segment_bytes: settings.segment_bytes,
        limits: Limits {
            sessions: settings.max_sessions,
            send_bytes: limits.send_bytes / share,
            reassembly_bytes,
            unread_bytes: settings.receive_memory_bytes,
            ..limits
        },
    })
}

#[inline(never)]
fn read_discovery<S: Sockets>(endpoint: &mut Endpoint<Process<S>>) {
    // One byte more than any message, so that a longer datagram is not mistaken for one.
    let mut room = [0; QUERY_BYTES + 1];
    for _ in 0..DISCOVERY_BATCH {
        let Some((from, to, length)) = endpoint.host().private.receive(&mut room) else { return };
        endpoint.handle_discovery(from, to, &room[..length]);
    }
}

impl<S: Sockets> Driver<S> {
    /// Makes slow calls. Its tasks wait for the gate that the caller holds until it is in place.
    pub fn start(net: &'static Net<S>, shared_port: Option<SharedPort>) -> io::Result<Box<Self>> {
        let private = DiscoverySocket::private()?;
        let config = configure(private.port()?, net.shard())?;
        let watcher = Watcher::new()?;
        let links = LinkSet::open()?;
        let shared_port =
            shared_port.or_else(|| (net.shard() == 0).then(|| open_shared_port(net))?);
        let data_task = Job::Data.start(net, links.data_fd())?;
        let other_tasks = vec![
            Job::PrivatePort.start(net, private.as_fd())?,
            Job::Interfaces.start(net, watcher.as_fd())?,
        ];

        let now = Instant::now();
        let queue_budget = QueueBudget::new(config.limits.send_bytes, now);
        let mut driver = Box::new(Self {
            data_task,
            other_tasks,
            wakes_at: None,
            endpoint: Endpoint::new(
                config,
                Process { net, private, has_news: false, is_leaving: false },
                now,
            ),
            links,
            shared_port,
            takeover: Takeover::new(net)?,
            watcher,
            network: LocalNetwork::default(),
            is_network_stale: false,
            have_listeners_changed: false,
            now,
            lease: PollerLease::default(),
            coalescer: Coalescer::default(),
            queue_budget,
            rows: Rows::default(),
            overdue: Vec::new(),
            early_flows: 0,
        });
        driver.set_leaving(false);
        driver.set_interfaces(&Interfaces::read()?);
        for (kind, link) in driver.links.iter_mut() {
            let job = Job::Service(kind, link.take_manager().map(Lock::new));
            driver.other_tasks.push(job.start(net, link.service_fd())?);
        }
        Ok(driver)
    }

    /// A process that is leaving takes nothing more for its sockets, and leaves no file behind.
    pub fn set_leaving(&mut self, is_leaving: bool) {
        self.endpoint.host_mut().is_leaving = is_leaving;
        let id = (!is_leaving).then(|| self.endpoint.id());
        self.links.iter_mut().for_each(|(_, link)| link.set_id(id));
    }

    pub fn set_time(&mut self, now: Instant) {
        self.endpoint.set_time(now);
        self.now = self.endpoint.now();
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        origin: &S::Socket,
        envelope: &Envelope,
        payload: &[IoSlice<'_>],
        company: Company,
    ) -> Result<(), SendError> {
        if let Some(limit) = self.queue_budget.review(self.endpoint.queued_bytes(), self.now) {
            self.limit_queues(limit);
        }
        let mut result = self.endpoint.sending().send(origin, envelope, payload, &mut self.links);
        if matches!(result, Err(SendError::Stalled | SendError::QueueFull)) {
            result = self.poll_and_send(origin, envelope, payload);
        }
        self.endpoint.host_mut().has_news = true;
        let may_be_stream = self.coalescer.has_just_sent();
        self.transmit();
        if !self.coalescer.holds(company, self.now) {
            self.flush_links();
            if may_be_stream {
                self.coalescer.wrote(Instant::now());
            }
        }
        self.wake_in_time();
        result
    }

    #[cold]
    fn limit_queues(&self, limit: impl FnOnce() -> usize + 'static) {
        let net = self.endpoint.host().net;
        slow::when_allowed(move || {
            let bytes = limit();
            net.with_driver(|driver| driver.endpoint.limit_send_bytes(bytes));
        });
    }

    #[inline(never)]
    fn poll_and_send(
        &mut self,
        origin: &S::Socket,
        envelope: &Envelope,
        payload: &[IoSlice<'_>],
    ) -> Result<(), SendError> {
        self.poll_and_flush();
        self.endpoint.sending().send(origin, envelope, payload, &mut self.links)
    }

    /// Whether datagrams wait for the last of the threads that are queued for the lock.
    #[inline]
    pub fn awaits_threads(&self) -> bool {
        self.coalescer.awaits_threads()
    }

    /// Takes in what the links have, and sends what follows from it.
    pub fn poll_and_flush(&mut self) {
        self.poll_links();
        self.flush();
    }

    #[inline(always)]
    fn poll_links(&mut self) {
        if !self.overdue.is_empty() {
            self.endpoint.return_inquiries(std::mem::take(&mut self.overdue));
        }
        if self.endpoint.is_backlogged() {
            return self.work_off_backlog();
        }
        let must_arm = self.lease.has_sleeper();
        self.drain_links(|_, link, sink| {
            if must_arm {
                link.arm();
            }
            link.poll(sink);
        });
    }

    /// This thread answers inquiries instead of polling, and the background thread polls for it later.
    #[cold]
    fn work_off_backlog(&mut self) {
        self.endpoint.repeat_inquiries();
        self.wake_background();
    }

    pub fn ask_at_next_poll(&mut self, inquiries: Vec<Inquiry>) {
        self.overdue.extend(inquiries);
        self.wake_background();
    }

    fn wake_background(&mut self) {
        self.wakes_at = Some(self.now);
        self.data_task.wake_at(self.now);
    }

    /// Gives the endpoint the events that `listen` draws from each link.
    #[inline(always)]
    fn drain_links(
        &mut self,
        mut listen: impl FnMut(LinkKind, &mut dyn Transport, &mut dyn FnMut(Event<'_>)),
    ) {
        for (kind, link) in self.links.iter_mut() {
            listen(kind, link, &mut |event| {
                self.have_listeners_changed |= matches!(event, Event::ListenersChanged);
                if self.endpoint.follows_proof(kind, &event) {
                    read_discovery(&mut self.endpoint);
                }
                self.endpoint.handle_link_event(kind, event);
            });
        }
    }

    /// Carries out what the endpoint has decided, and sees that it is woken for what comes next.
    #[inline(always)]
    pub fn flush(&mut self) {
        self.write();
        self.wake_in_time();
    }

    #[inline(always)]
    fn write(&mut self) {
        if self.transmit() || self.coalescer.is_holding() {
            self.flush_links();
        }
    }

    /// Says whether there was anything to hand to the links.
    #[inline(always)]
    fn transmit(&mut self) -> bool {
        if std::mem::take(&mut self.have_listeners_changed) {
            self.announce_listeners();
        }
        let has_output = self.endpoint.has_output();
        if has_output {
            self.endpoint.transmit(&mut self.links);
        }
        has_output
    }

    #[inline(always)]
    fn flush_links(&mut self) {
        self.links.iter_mut().for_each(|(_, link)| link.flush());
        self.coalescer.flushed();
    }

    #[inline(always)]
    fn deadlines(&mut self) -> [Option<Instant>; 3] {
        let rows = self.rows.deadline(&mut self.endpoint, self.now);
        [self.lease.deadline(self.endpoint.deadline()), rows, self.coalescer.deadline()]
    }

    fn deadline(&mut self) -> Option<Instant> {
        self.deadlines().into_iter().flatten().min()
    }

    #[inline(always)]
    fn wake_in_time(&mut self) {
        let due = self.wakes_at;
        let is_sooner = |at: &Option<Instant>| at.is_some_and(|at| due.is_none_or(|due| at < due));
        if self.deadlines().iter().any(is_sooner) {
            self.wake_sooner();
        }
    }

    #[inline(never)]
    fn wake_sooner(&mut self) {
        self.wakes_at = self.deadline();
        self.wakes_at.into_iter().for_each(|at| self.data_task.wake_at(at));
    }

    #[inline(always)]
    pub fn poll_for_program(&mut self) {
        self.coalescer.end_stream();
        self.lease.program_polls();
        self.endpoint.handle_reading();
        self.poll_links();
        self.endpoint.handle_timers();
        self.flush();
    }

    /// One turn of a spin. A packet that comes during it waits for little but its own delivery.
    pub fn spin_for_program(&mut self) {
        let link_events = self.endpoint.link_events();
        self.poll_for_program();
        if self.endpoint.link_events() == link_events && !self.endpoint.is_backlogged() {
            self.drain_links(|_, link, sink| link.busy_poll(sink));
            if self.endpoint.link_events() != link_events {
                self.flush();
            }
        }
    }

    /// Returns the descriptor to sleep on, or `None` if enough threads sleep on it already.
    pub fn arm(&mut self) -> Option<RawFd> {
        if !self.lease.on_sleep() {
            self.coalescer.end_stream();
            self.endpoint.handle_reading();
            self.flush();
            return None;
        }
        self.poll_for_program();
        Some(self.links.data_fd().as_raw_fd())
    }

    pub fn disarm(&mut self, was_leader: bool) {
        self.lease.on_wake(was_leader, self.now);
        self.wake_in_time();
    }

    pub fn end_lease(&mut self) {
        self.lease.end(self.now);
        self.flush();
    }

    pub fn run_in_background(&mut self) -> Next {
        self.lease.renew(self.now);
        self.endpoint.repeat_inquiries();
        self.poll_links();
        self.endpoint.handle_timers();
        self.write();
        if self.rows.deadline(&mut self.endpoint, self.now).is_some_and(|due| due <= self.now) {
            self.publish_rows();
        }
        self.wakes_at = self.deadline();
        Next { watch: self.lease.is_background_polling(), at: self.wakes_at }
    }

    pub fn publish_rows(&mut self) {
        self.rows.publish(&self.endpoint, &self.links);
    }

    /// Runs `work` on one link, and gives the endpoint the events that it draws from it.
    pub fn with_link(
        &mut self,
        kind: LinkKind,
        mut work: impl FnMut(&mut dyn Transport, &mut dyn FnMut(Event<'_>)),
    ) {
        self.drain_links(|each, link, sink| {
            if each == kind {
                work(link, sink);
            }
        });
    }

    pub fn service(&mut self, kind: LinkKind) -> Option<Instant> {
        let (now, mut next) = (self.now, None);
        self.with_link(kind, |link, sink| next = link.service(now, sink));
        // A device or channel that is new since the last arming must wake the sleepers too.
        self.poll_links();
        next
    }

    pub fn listens_at(&self, link: LinkKind, address: IpAddr) -> bool {
        self.network.listeners.iter().any(|it| it.link == link && it.address.ip() == address)
    }

    /// Whether a proof or a new connection may be waiting.
    pub fn has_callers(&self) -> bool {
        let services = self.links.iter().map(|(_, link)| link.service_fd());
        let mut fds = services.chain([self.endpoint.host().private.as_fd()]);
        fds.any(|fd| raw::events_now(fd.as_raw_fd(), libc::POLLIN) != 0)
    }

    pub fn read_private_port(&mut self) {
        read_discovery(&mut self.endpoint);
        for _ in 0..DISCOVERY_BATCH {
            match self.endpoint.host().private.receive_error() {
                Some((destination, true)) => self.endpoint.handle_unreachable(destination),
                Some((_, false)) => {}
                None => break,
            }
        }
    }

    /// Whether flows have begun early since the last call.
    pub fn take_early_flows(&mut self) -> bool {
        let count = self.endpoint.early_flows();
        std::mem::replace(&mut self.early_flows, count) != count
    }

    /// Whether the host's addresses must be read again, and given to [`Self::set_interfaces`].
    pub fn is_network_stale(&mut self) -> bool {
        self.is_network_stale |= self.watcher.changed();
        self.is_network_stale
    }

    pub fn set_interfaces(&mut self, interfaces: &Interfaces) {
        self.is_network_stale = false;
        let addresses = interfaces.addresses().iter();
        self.network.addresses = addresses
            .filter_map(|own| IpNet::new(own.address, own.subnet.prefix_len()).ok())
            .collect();
        let rails = interfaces.rails().into_iter().filter(|rail| rail.has_carrier);
        self.network.rails = rails.map(|rail| rail.address).collect();
        self.links.iter_mut().for_each(|(_, link)| link.set_rails(&self.network.rails));
        self.announce_listeners();
    }

    #[cold]
    fn announce_listeners(&mut self) {
        let listeners = self.links.iter().flat_map(|(link, open)| {
            open.listeners().into_iter().map(move |address| Listener { link, address })
        });
        self.network.listeners = listeners.collect();
        if self.network.listeners.iter().any(|listener| listener.link == LinkKind::Verbs) {
            self.endpoint.host().net.note_verbs();
        }
        self.endpoint.set_network(self.network.clone());
    }
}
