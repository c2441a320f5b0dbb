//! This process's sockets, as the group protocol sees them.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Instant;

use keelgram_ops::stats::{self, Counter};
use keelgram_proto::group::{
    Channel, GroupHost, GroupMetric, Peer, Reach, Subscribe, Verdict, Way,
};
use keelgram_proto::{FlowSeq, LinkKind};
use keelgram_sys::{slow, sockaddr, throttled};
use rustix::rand::{GetRandomFlags, getrandom};

use super::carrier::Carrier;
use super::fabrics::{Fabrics, Key};
use super::member::{self, Member};
use super::outlet::Outlet;
use super::stripe::Stripe;
use crate::Socket;
use crate::send::routes::Target;
use crate::udp::kernel::send_as;
use crate::udp::send::Plan;

pub(super) struct Host {
    pub stripe: Stripe,
    pub carrier: Arc<Carrier>,
    /// By the feed's name.
    pub outlets: BTreeMap<u64, Outlet>,
    /// The sockets that have been delivered to, by cookie, so that a datagram need not ask the registry.
    pub members: BTreeMap<u64, Weak<Socket>>,
    /// A cookie for each request to subscribe that is being carried out.
    pub subscribing: Vec<u64>,
    pub fabrics: Fabrics,
    /// For the sessions, whose lock comes before the engine's.
    pub output: Vec<(Peer, Vec<u8>)>,
    /// What brought the last message. `None` is kernel UDP.
    pub link: Option<LinkKind>,
}

impl Host {
    fn with_socket<R>(&self, cookie: u64, work: impl FnOnce(&Arc<Socket>) -> R) -> Option<R> {
        self.socket(cookie).as_ref().map(work)
    }

    fn socket(&self, cookie: u64) -> Option<Arc<Socket>> {
        self.stripe.multicast.runtime.registry().by_cookie(cookie)
    }
}

pub(super) fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    u64::from_ne_bytes(bytes)
}

impl GroupHost for Host {
    fn random(&mut self) -> u64 {
        random()
    }

    fn count(&mut self, metric: GroupMetric, amount: u64) {
        let counter = Counter::from(metric);
        stats::add(counter, amount);
        if matches!(metric, GroupMetric::Lost(_) | GroupMetric::LeftBehind) {
            throttled!(warn, "{}: {amount} in a group. {}", counter.name(), counter.help());
        }
    }

    fn send(&mut self, to: Peer, way: Way, header: &[u8], payload: &[u8]) {
        match way {
            Way::Session => self.output.push((to, [header, payload].concat())),
            Way::Loopback | Way::Kernel => self.carrier.kernel().send(to.local, to.remote, header),
        }
    }

    fn announce(&mut self, feed: u64, bytes: &[u8]) {
        self.outlets.get(&feed).inspect(|outlet| outlet.announce(bytes));
    }

    fn reach(&mut self, feed: u64, cookie: u64) -> Reach {
        self.outlets.get_mut(&feed).map_or(Reach::Session, |outlet| outlet.reach(cookie))
    }

    fn add_local(&mut self, feed: u64, cookie: u64, token: u64) {
        self.outlets.get_mut(&feed).into_iter().for_each(|outlet| outlet.add(cookie, token));
    }

    fn renew_local(&mut self, feed: u64, token: u64) -> bool {
        self.outlets.get_mut(&feed).is_some_and(|outlet| outlet.renew(token))
    }

    fn end_feed(&mut self, feed: u64) {
        self.outlets.remove(&feed).into_iter().for_each(Outlet::end);
    }

    fn send_from(&mut self, cookie: u64, destination: SocketAddr, bytes: &[u8]) {
        let device = sockaddr::scope(destination);
        let target = Target { destination, source: None, source_port: 0, device, dscp: 0 };
        let send = |fd| send_as(fd, &Plan::plain(target, 0, 0), &[IoSlice::new(bytes)]);
        self.with_socket(cookie, |socket| socket.kernel().with_fd(send));
    }

    fn subscribe(&mut self, request: Subscribe) {
        let Subscribe { cookie, channel, token, .. } = request;
        let socket = self.socket(cookie);
        self.subscribing.push(cookie);
        self.stripe.ask(
            move || socket.is_some_and(|it| Member::new(&it).subscribe(&channel, token)),
            move |engine, is_live| {
                engine.groups().host().subscribing.extract_if(.., |it| *it == cookie).next();
                engine.groups().handle_subscribed(request, is_live);
            },
        );
    }

    fn is_subscribed(&mut self, cookie: u64, token: u64, renews: bool) -> bool {
        self.with_socket(cookie, |it| member::is_live(it.inbox(), token, renews)) == Some(true)
    }

    fn unsubscribe(&mut self, cookie: u64, token: u64) {
        if let Some(socket) = self.socket(cookie) {
            slow::when_allowed(move || Member::new(&socket).unsubscribe(token));
        }
    }

    fn deliver(
        &mut self,
        cookie: u64,
        channel: &Channel,
        place: FlowSeq,
        tos_and_ttl: [u8; 2],
        payload: &[u8],
    ) -> Verdict {
        let known = self.members.get(&cookie).and_then(Weak::upgrade);
        let socket = known.or_else(|| {
            self.socket(cookie).inspect(|it| _ = self.members.insert(cookie, Arc::downgrade(it)))
        });
        let Some(socket) = socket else { return Verdict::Left };
        Member::new(&socket).deliver(channel, place, tos_and_ttl, self.link, payload)
    }

    fn fabric(
        &mut self,
        local: IpAddr,
        channel: &Channel,
        is_sender: bool,
    ) -> Option<(u32, usize)> {
        let group = Some(channel.group.ip()).filter(IpAddr::is_multicast)?;
        self.fabrics.ask_for(Key { local, group, is_sender }, Instant::now())
    }

    fn multicast(&mut self, channel: &Channel, header: &[u8], payload: &[u8]) {
        let key = Key { local: channel.source.ip(), group: channel.group.ip(), is_sender: true };
        self.fabrics.send(key, header, payload);
    }
}
