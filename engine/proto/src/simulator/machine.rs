//! Sockets and kernels, as an endpoint sees them through [`Host`].

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use super::ledger::Ledger;
use super::network::place;
use crate::datagram::{Envelope, Kind};
use crate::link::LinkKind;
use crate::wire::FlowAddrs;
use crate::wire::discovery::Message;
use crate::{
    Backlog, Delivery, FlowSeq, Host, Inlet, Inquiry, Located, Metric, Notice, SendPolicy,
};

const STALL_BYTES: usize = 8 << 10;
/// Low enough that datagrams in flight often meet it.
const FULL_BYTES: usize = 32 << 10;
pub const SEND_LIMIT: usize = 24 << 10;

pub struct Socket {
    pub cookie: u64,
    pub kind: Kind,
    pub address: SocketAddr,
    /// The process that serves it, which may have ended.
    pub process: Cell<usize>,
    pub unread_bytes: Cell<usize>,
    pub is_stalled: Cell<bool>,
    /// Whether a reader takes each datagram as it comes.
    pub is_read: Cell<bool>,
    pub is_reader_unseen: Cell<bool>,
    pub has_kernel_backlog: Cell<bool>,
    pub terms: Cell<SendPolicy>,
    /// What `SO_RXQ_OVFL` would report.
    pub drops: Cell<u64>,
    /// Raised to make every route into it stale.
    pub changes: Cell<u64>,
    reads: Cell<u64>,
    pub empty_messages: Cell<usize>,
    secret: OnceCell<[u64; 2]>,
    marks: RefCell<BTreeMap<u64, u64>>,
}

impl Socket {
    pub fn new(cookie: u64, kind: Kind, address: SocketAddr, process: usize) -> Self {
        Self {
            cookie,
            kind,
            address,
            process: process.into(),
            unread_bytes: 0.into(),
            is_stalled: false.into(),
            is_read: true.into(),
            is_reader_unseen: false.into(),
            has_kernel_backlog: false.into(),
            terms: Cell::default(),
            drops: 0.into(),
            changes: 0.into(),
            reads: 0.into(),
            empty_messages: 0.into(),
            secret: OnceCell::new(),
            marks: RefCell::default(),
        }
    }

    pub fn read(&self, bytes: usize) {
        self.reads.update(|reads| reads + u64::from(bytes > 0));
        self.unread_bytes.set(self.unread_bytes.get().saturating_sub(bytes));
        self.is_stalled.set(self.is_stalled.get() && self.unread_bytes.get() >= STALL_BYTES / 2);
    }
}

#[derive(Clone)]
pub struct Datagram {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub bytes: Vec<u8>,
}

/// All the hosts' kernels.
#[derive(Default)]
pub struct Kernels {
    /// By host, kind and port.
    pub sockets: BTreeMap<(usize, Kind, u16), Rc<Socket>>,
    pub outgoing: Vec<Datagram>,
    /// Queries that wait at a socket's door.
    pub doors: Vec<(Rc<Socket>, Vec<u8>)>,
    pub ledger: Ledger,
    /// The endpoints that have been in the shared directory.
    pub shared_directory: Vec<u64>,
    /// As when an inbox's table of flows is crowded.
    pub forgets_marks: bool,
    /// False while datagrams may be forged.
    pub is_judged: bool,
}

impl Kernels {
    fn find(&self, kind: Kind, address: SocketAddr) -> Option<Rc<Socket>> {
        self.sockets.get(&(place(address.ip()).0, kind, address.port())).cloned()
    }
}

pub struct Process {
    pub id: usize,
    pub private_port: u16,
    pub kernels: Rc<RefCell<Kernels>>,
    pub counters: BTreeMap<Metric, u64>,
    pub notices: Vec<Notice>,
}

pub struct Route {
    socket: Rc<Socket>,
    checked: u64,
}

impl Process {
    pub fn locate(&self, inquiry: &Inquiry) -> Located<Route, Rc<Socket>> {
        let mut kernels = self.kernels.borrow_mut();
        match kernels.find(inquiry.addrs.kind, inquiry.addrs.destination) {
            Some(socket) if socket.process.get() == self.id => {
                let route = Route { socket: socket.clone(), checked: socket.changes.get() };
                Located::Here(Inlet { route, socket })
            }
            Some(socket) => {
                kernels.doors.extend(inquiry.query().map(|query| (socket, query.to_vec())));
                Located::Relayed
            }
            None => Located::Nowhere,
        }
    }

    fn holding(&self, kind: Kind, address: SocketAddr) -> Option<Rc<Socket>> {
        self.kernels.borrow().find(kind, address).filter(|socket| socket.process.get() == self.id)
    }

    fn holds(&self, socket: &Rc<Socket>) -> bool {
        self.holding(socket.kind, socket.address).is_some_and(|held| Rc::ptr_eq(&held, socket))
    }
}

impl Host for Process {
    type Socket = Rc<Socket>;
    type InboundRoute = Route;

    fn cookie(socket: &Rc<Socket>) -> u64 {
        socket.cookie
    }

    fn secret(socket: &Rc<Socket>, mut random: impl FnMut() -> u64) -> [u64; 2] {
        *socket.secret.get_or_init(|| [random(), random()])
    }

    fn send_limit(_: &Rc<Socket>) -> usize {
        SEND_LIMIT
    }

    fn send_policy(socket: &Rc<Socket>, _: FlowAddrs) -> SendPolicy {
        socket.terms.get()
    }

    fn backlog(socket: &Rc<Socket>) -> Backlog {
        let (is_stalled, unread_bytes) = (socket.is_stalled.get(), socket.unread_bytes.get());
        Backlog { is_stalled, unread_bytes, datagrams_read: socket.reads.get() }
    }

    fn is_reader_unseen(socket: &Rc<Socket>) -> bool {
        socket.is_reader_unseen.get()
    }

    fn has_kernel_backlog(socket: &Rc<Socket>) -> bool {
        socket.has_kernel_backlog.get()
    }

    fn unread_bytes(&self) -> usize {
        let sockets = &self.kernels.borrow().sockets;
        let own = sockets.values().filter(|socket| socket.process.get() == self.id);
        own.map(|socket| socket.unread_bytes.get()).sum()
    }

    fn shares_memory_with(&self, endpoint: u64) -> bool {
        self.kernels.borrow().shared_directory.contains(&endpoint)
    }

    fn send_from(
        &mut self,
        socket: &Rc<Socket>,
        envelope: &Envelope,
        bytes: &[u8],
    ) -> std::io::Result<()> {
        if !self.holds(socket) {
            return Err(std::io::ErrorKind::NotFound.into());
        }
        let (from, to) = (envelope.source, envelope.destination);
        let mut kernels = self.kernels.borrow_mut();
        if Message::decode(bytes).is_some() {
            let is_to_program = kernels.is_judged && kernels.find(Kind::Udp, to).is_some();
            assert!(!is_to_program, "discovery sent to a program's port");
            kernels.outgoing.push(Datagram { from, to, bytes: bytes.into() });
        } else if kernels.is_judged {
            kernels.ledger.record(bytes, None);
        }
        Ok(())
    }

    fn send_private(&mut self, from: IpAddr, to: SocketAddr, bytes: &[u8]) {
        let from = SocketAddr::new(from, self.private_port);
        self.kernels.borrow_mut().outgoing.push(Datagram { from, to, bytes: bytes.into() });
    }

    fn is_current(route: &mut Route) -> bool {
        route.checked == route.socket.changes.get()
    }

    fn renew(route: &mut Route, found: Route) -> bool {
        route.checked = found.checked;
        Rc::ptr_eq(&route.socket, &found.socket)
    }

    fn deliver(
        &mut self,
        Route { socket, .. }: &mut Route,
        _: [u8; 2],
        mark: FlowSeq,
        _: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        if !self.holds(socket) {
            return Delivery::Moved;
        }
        let mut kernels = self.kernels.borrow_mut();
        let mut marks = socket.marks.borrow_mut();
        if marks.get(&mark.flow).is_some_and(|last| mark.sequence <= *last) {
            return Delivery::Duplicate;
        }
        if socket.unread_bytes.get() >= FULL_BYTES {
            return Delivery::Full;
        }
        if !kernels.forgets_marks {
            let last = marks.insert(mark.flow, mark.sequence);
            socket.drops.update(|drops| drops + last.map_or(0, |last| mark.sequence - last - 1));
        }
        if payload.is_empty() {
            socket.empty_messages.update(|count| count + 1);
        } else if kernels.is_judged {
            kernels.ledger.record(payload, Some(socket.cookie));
        }
        if !socket.is_read.get() {
            socket.unread_bytes.update(|bytes| bytes + payload.len());
            socket.is_stalled.update(|is| is || socket.unread_bytes.get() >= STALL_BYTES);
        }
        Delivery::Accepted { stalled: socket.is_stalled.get() }
    }

    fn hand_to_kernel(&mut self, Route { socket, .. }: &Route, flow: u64) -> u64 {
        socket.marks.borrow().get(&flow).copied().unwrap_or(0)
    }

    fn count(&mut self, metric: Metric, amount: u64) {
        *self.counters.entry(metric).or_default() += amount;
    }

    fn notify(&mut self, notice: Notice) {
        self.notices.push(notice);
    }
}
