//! The program's UDP sockets, RDS sockets, epolls and rings, from creation to the last close, and the
//! moment at which a UDP socket becomes routed.
//!
//! Everything here runs inside a section.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use keelgram_ops::settings;
use keelgram_socket::udp::{Changes, Receives, Udp};
use keelgram_socket::{Runtime, Socket, handover, rds, udp};
use keelgram_sys::clock::Tick;
use keelgram_sys::fork_lock::{self, ForkLock};
use keelgram_sys::lock::Lock;
use keelgram_sys::process::PerProcess;
use keelgram_sys::{Errno, raw, throttled};
use smallvec::SmallVec;

use crate::fd::table;
use crate::fd::table::{Slot, Use};
use crate::process::signals;
use crate::uring::Ring;
use crate::wait::epoll::Epoll;

/// Held for every change of structure. `File::record` is taken only under it, so that `fork` need
/// hold nothing else of this module.
pub static STRUCTURE: ForkLock<()> = ForkLock::new(());

static HAS_SOCKETS: AtomicBool = AtomicBool::new(false);

/// What the kernel calls an open file: the thing that duplicated descriptors share.
#[derive(Default)]
pub struct File {
    pub socket: OnceLock<Arc<Socket>>,
    pub epoll: Option<Box<Epoll>>,
    pub ring: Option<Box<Ring>>,
    pub record: Lock<Record>,
}

#[derive(Default)]
pub struct Record {
    pub descriptors: SmallVec<[RawFd; 2]>,
    /// The epolls that it is in.
    pub watchers: Vec<Weak<File>>,
    /// Options set before the socket was routed.
    changes: Changes,
    /// Another process may hold it too.
    is_shared: bool,
    /// Routing it has failed.
    stays_with_kernel: bool,
}

/// Whether waits must look their descriptors up.
#[inline(always)]
pub fn may_have_sockets() -> bool {
    HAS_SOCKETS.load(Relaxed)
}

pub fn expect_sockets() {
    HAS_SOCKETS.store(true, Relaxed);
}

#[inline(always)]
pub fn is_listed(port: u16) -> bool {
    settings::if_read().is_some_and(|settings| settings.udp_ports.contains(port))
}

pub fn socket(fd: RawFd) -> Option<Arc<Socket>> {
    table::file(fd)?.socket.get().cloned()
}

fn enter(fd: RawFd, file: Arc<File>, usage: Use) {
    let _structure = STRUCTURE.lock();
    file.record.lock().descriptors.push(fd);
    table::replace(fd, Some((file, usage)));
}

fn enter_socket(fd: RawFd, file: Arc<File>, usage: Use) {
    expect_sockets();
    signals::wrap_handlers();
    enter(fd, file, usage);
}

pub fn add_udp(fd: RawFd) {
    forget(fd);
    enter_socket(fd, Arc::default(), Use::Unbound);
}

pub fn add_routed(fd: RawFd, socket: Arc<Socket>) {
    let twin =
        socket.descriptors().list().into_iter().filter(|&other| other != fd).find_map(table::file);
    enter_socket(
        fd,
        twin.unwrap_or_else(|| Arc::new(File { socket: socket.into(), ..File::default() })),
        Use::Routed,
    );
}

pub fn add_epoll(fd: RawFd) {
    forget(fd);
    enter(fd, Arc::new(File { epoll: Some(Box::default()), ..File::default() }), Use::Epoll);
}

pub fn add_ring(fd: RawFd, ring: Ring) {
    forget(fd);
    enter(fd, Arc::new(File { ring: Some(Box::new(ring)), ..File::default() }), Use::Ring);
}

/// Takes up a descriptor that came from another process, if it is a socket of ours.
pub fn adopt(fd: RawFd) {
    forget(fd);
    let is_udp = !settings::get().udp_ports.is_empty() && udp::is_udp(fd);
    if !is_udp && !rds::is_rds(fd) {
        return;
    }
    let claimed = handover::claim(Runtime::get(), fd);
    if let Ok(Some(socket)) = claimed {
        return add_routed(fd, socket);
    }
    let stays_with_kernel = claimed.inspect_err(|&error| warn_unrouted(error)).is_err();
    if is_udp {
        let record = Record {
            changes: Changes::UNKNOWN,
            is_shared: true,
            stays_with_kernel,
            ..Record::default()
        };
        enter_socket(
            fd,
            Arc::new(File { record: Lock::new(record), ..File::default() }),
            Use::Unbound,
        );
        classify(fd, true);
    }
}

/// `new` has just become a duplicate of `old`.
pub fn add_duplicate(old: RawFd, new: RawFd) {
    forget(new);
    let _structure = STRUCTURE.lock();
    if let Some(file) = table::file(old) {
        file.record.lock().descriptors.push(new);
        file.socket.get().inspect(|socket| socket.descriptors().add(new));
        table::replace(new, Some((file, table::usage(old))));
        table::set_opening(new, is_opening(old));
    }
}

/// Runs `close`, which ends the descriptor `fd`.
pub fn release<R>(fd: RawFd, close: impl FnOnce() -> R) -> R {
    let structure = STRUCTURE.lock();
    let is_awaited = table::has_plain_waiter(fd);
    let Some(file) = table::replace(fd, None) else {
        drop(structure);
        return close();
    };
    let mut record = file.record.lock();
    record.descriptors.retain(|held| *held != fd);
    if is_awaited {
        // Like another process, the waiter now holds the socket where it cannot be counted.
        record.is_shared = true;
        record.descriptors.iter().for_each(|&fd| table::set_opening(fd, false));
    }
    if record.descriptors.is_empty() {
        for watcher in record.watchers.drain(..).filter_map(|watcher| watcher.upgrade()) {
            Epoll::forget_socket(&watcher, &file);
        }
    }
    drop((record, structure));
    match file.socket.get() {
        Some(socket) => socket.descriptors().release(fd, close),
        None => close(),
    }
}

/// The number no longer stands for what the table says: it was closed where no hook saw.
pub fn forget(fd: RawFd) {
    if table::usage(fd) != Use::Foreign {
        release(fd, || ());
    }
}

pub fn note_option(fd: RawFd, changes: Changes) {
    let _structure = STRUCTURE.lock();
    if let Some(file) = table::file(fd) {
        let mut record = file.record.lock();
        record.changes = record.changes.followed_by(changes);
    }
}

/// Another process is getting the socket.
pub fn note_shared(file: &File) {
    file.record.lock().is_shared = true;
}

/// Decides about a UDP socket whose addresses may have changed.
pub fn classify(fd: RawFd, may_be_server: bool) {
    let Some(port) = udp::local_name(fd).map(|name| name.port()).filter(|&port| port != 0) else {
        return;
    };
    if is_listed(port) || udp::peer_name(fd).is_some_and(|peer| is_listed(peer.port())) {
        let socket = route(fd);
        if let Some(udp) = socket.as_ref().and_then(Socket::udp).filter(|_| may_be_server) {
            udp.note_bind(fd);
        }
    } else if table::usage(fd) == Use::Unbound && !claim_if_shared(fd) {
        set_usage(fd, Use::Plain);
    }
}

/// Another holder of a socket that was unbound when they parted may have routed it since.
fn claim_if_shared(fd: RawFd) -> bool {
    let structure = STRUCTURE.lock();
    let is_shared = table::file(fd).is_some_and(|file| file.record.lock().is_shared);
    drop(structure);
    is_shared && handover::has_door(fd) && route(fd).is_some()
}

fn set_usage(fd: RawFd, usage: Use) {
    let _structure = STRUCTURE.lock();
    if let Some(file) = table::file(fd).filter(|file| file.socket.get().is_none()) {
        file.record.lock().descriptors.iter().for_each(|&fd| table::set_usage(fd, usage));
    }
}

/// Makes a UDP socket routed, if it can be.
pub fn route(fd: RawFd) -> Option<Arc<Socket>> {
    let file = table::file(fd).filter(|file| file.epoll.is_none() && file.ring.is_none())?;
    let mut is_routed_elsewhere = false;
    let socket = route_with(fd, &file, |record, is_plain| {
        let attached = attach(fd, record, is_plain);
        is_routed_elsewhere = matches!(attached, Err(Errno::ADDRINUSE));
        (!is_routed_elsewhere).then_some(attached)
    });
    if !is_routed_elsewhere {
        return socket;
    }
    // Not under `STRUCTURE`, since the other holder may be slow to answer.
    static CLAIMING: PerProcess<Lock<()>> = PerProcess::new();
    let _claiming = CLAIMING.get_or_init(Lock::default).lock();
    if let Some(socket) = file.socket.get() {
        return Some(Arc::clone(socket));
    }
    let mut claimed =
        Some(handover::claim(Runtime::get(), fd).and_then(|it| it.ok_or(Errno::ADDRINUSE)));
    let socket = route_with(fd, &file, |_, _| claimed.take());
    if let Some(Ok(unwanted)) = claimed {
        unwanted.descriptors().release(fd, || ());
    }
    socket
}

/// `make` returns `None` to leave the socket as it is.
fn route_with(
    fd: RawFd,
    file: &Arc<File>,
    make: impl FnOnce(&Record, bool) -> Option<Result<Arc<Socket>, Errno>>,
) -> Option<Arc<Socket>> {
    let _structure = STRUCTURE.lock();
    table::file(fd).filter(|current| Arc::ptr_eq(current, file))?;
    if let Some(socket) = file.socket.get() {
        return Some(Arc::clone(socket));
    }
    let mut record = file.record.lock();
    if record.stays_with_kernel {
        return None;
    }
    let is_plain = table::usage(fd) == Use::Plain;
    let socket = match make(&record, is_plain)? {
        Ok(socket) => socket,
        Err(error) => {
            // The text of an error comes from libc, which may allocate for it.
            fork_lock::when_free(move || warn_unrouted(error));
            record.stays_with_kernel = true;
            record.descriptors.iter().for_each(|&fd| table::set_usage(fd, Use::Plain));
            return None;
        }
    };
    let _ = file.socket.set(Arc::clone(&socket));
    for &other in &record.descriptors {
        if other != fd {
            socket.descriptors().add(other);
        }
        table::set_opening(other, true);
        table::set_usage(other, Use::Routed);
        table::reset_lane(other);
    }
    open_unless_awaited(&socket, &record);
    if record.is_shared && !is_plain {
        // The other holders will come for the inbox.
        socket.service().serve();
    }
    for watcher in record.watchers.iter().filter_map(Weak::upgrade) {
        Epoll::take_over(&watcher, file, &socket);
    }
    Some(socket)
}

fn attach(fd: RawFd, record: &Record, is_plain: bool) -> Result<Arc<Socket>, Errno> {
    if !udp::is_udp(fd) {
        return Err(Errno::NOTSOCK);
    }
    let cookie = raw::cookie(fd)?;
    // The same socket can arrive from elsewhere more than once.
    if let Some(socket) = Runtime::get().registry().by_cookie(cookie) {
        socket.descriptors().add(fd);
        return Ok(socket);
    }
    let receives = if record.is_shared && is_plain { Receives::Never } else { Receives::Later };
    let changes =
        if record.is_shared { record.changes.union(Changes::UNKNOWN) } else { record.changes };
    Udp::attach(Runtime::get(), fd, cookie, changes, receives)
}

fn open_unless_awaited(socket: &Arc<Socket>, record: &Record) {
    if !record.descriptors.iter().any(|&fd| table::has_plain_waiter(fd)) {
        record.descriptors.iter().for_each(|&fd| table::set_opening(fd, false));
        socket.udp().inspect(|udp| udp.start_receiving());
    }
}

/// A thread has returned from the kernel to find that its socket became routed meanwhile.
pub fn after_plain_wait(fd: RawFd) {
    let _structure = STRUCTURE.lock();
    if let Some(file) = table::file(fd).filter(|_| is_opening(fd))
        && let Some(socket) = file.socket.get()
    {
        open_unless_awaited(socket, &file.record.lock());
    }
}

fn is_opening(fd: RawFd) -> bool {
    table::slot(fd).is_some_and(Slot::is_opening)
}

/// Call on entering any hook. Returns false if `fd` was closed where no hook saw it, and no longer
/// names this socket; that costs a system call, and is checked once a tick.
#[inline(always)]
pub fn check_in(socket: &Arc<Socket>, fd: RawFd, now: Tick) -> bool {
    socket.was_verified_at(now) || verify(socket, fd, now)
}

#[cold]
fn verify(socket: &Arc<Socket>, fd: RawFd, now: Tick) -> bool {
    if is_opening(fd) {
        after_plain_wait(fd);
    }
    socket.verify(fd, now)
}

fn warn_unrouted(error: Errno) {
    static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);
    let is_repeat = error == Errno::MFILE && HAS_RUN_OUT.swap(true, Relaxed);
    if error != Errno::NOTSOCK && !is_repeat {
        match error {
            Errno::XDEV => {
                throttled!(
                    warn,
                    "a socket stays with the kernel: it is in another network namespace"
                )
            }
            _ => throttled!(warn, "a socket stays with the kernel: {error}"),
        }
    }
}

/// Waits for the calls that are in a lane, and has every lane let go of the inbox that it sends to.
pub fn reset_lanes() {
    let _structure = STRUCTURE.lock();
    table::known(0, RawFd::MAX).for_each(table::reset_lane);
}

/// Each file once for each of its descriptors.
pub fn all() -> impl Iterator<Item = (RawFd, Arc<File>)> {
    table::known(0, RawFd::MAX).filter_map(|fd| Some((fd, table::file(fd)?)))
}
