//! Following a socket into another program.
//!
//! A kernel socket can carry no reference to its inbox. Across `exec`, a *parcel* does: a Unix socket
//! left open, with the inbox, doorbell and door queued in it. After `SCM_RIGHTS` or a spawn, the new holder
//! *claims* them at the door by showing the socket, and the old holder keeps answering until it has.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use keelgram_ops::settings;
use keelgram_shm::{Flags, Inbox, Record};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::{Fork, PrivateFd, borrow};
use keelgram_sys::section::uncancellable;
use keelgram_sys::{Errno, Result, fd, process, raw, sleep, users};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use smallvec::SmallVec;

use crate::door::message::{DoorMessage, Purpose, receive_grant, send_grant};
use crate::door::sign::Sign;
use crate::door::{DoorName, trust};
use crate::multicast::Member;
use crate::pool::InboxHandle;
use crate::rds::Rds;
use crate::{Runtime, Socket, door, rds, udp};

/// Kept in a parcel's `SO_RCVLOWAT`.
const PARCEL_MARK: i32 = 0x4b47_5041;
/// Parcels sit above the numbers that a shell or the next program is likely to name.
const LOWEST_PARCEL: RawFd = 512;
/// How long a new holder waits for a busy or stopped one.
const CLAIM_WAIT: Duration = Duration::from_secs(2);

/// The library's descriptors for one socket, as they pass between processes.
pub struct SocketFds {
    inbox: Inbox,
    file: PrivateFd,
    door: Option<PrivateFd>,
}

impl SocketFds {
    /// Reads a parcel, leaving it whole for other children of a program that does not know it.
    pub fn unpack(parcel: RawFd) -> Option<Self> {
        Self::from_files(&receive_grant(borrow(parcel), RecvFlags::PEEK).ok()?).ok()
    }

    pub fn cookie(&self) -> u64 {
        self.inbox.identity().0
    }

    fn from_files(files: &[OwnedFd]) -> Result<Self> {
        let [file, doorbell, door @ ..] = files else { return Err(Errno::AGAIN) };
        let keep = |fd: &OwnedFd| PrivateFd::duplicate(fd.as_fd(), Fork::Keep);
        let inbox = Inbox::open(file.as_fd(), doorbell.as_fd())?;
        Ok(Self { inbox, file: keep(file)?, door: door.first().map(keep).transpose()? })
    }

    /// Makes `fd`, which has this cookie, a routed socket here.
    pub fn install(self, runtime: &'static Runtime, fd: RawFd) -> Arc<Socket> {
        let handle = InboxHandle::from_another_process(self.inbox, self.file);
        let socket = Socket::new(runtime, fd, handle, self.door);
        if socket.inbox().has(Flags::COALESCE) {
            socket.door().post(Sign::Joins);
        }
        udp::unseen::leave_if_expected(&socket);
        socket
    }
}

fn parcel(fill: impl Fn(BorrowedFd<'_>) -> Result<()>) -> Result<OwnedFd> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let pair = || rustix::net::socketpair(family, SocketType::SEQPACKET, flags, None);
    let (inlet, parcel) = fd::despite_limit(pair)?;
    // The limit on open descriptors is also the limit on those in flight.
    let is_limited = |error| if error == Errno::TOOMANYREFS { Errno::MFILE } else { error };
    fd::despite_limit(|| fill(inlet.as_fd()).map_err(is_limited))?;
    raw::set_option(parcel.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, &PARCEL_MARK)?;
    let high = fd::despite_limit(|| rustix::io::fcntl_dupfd_cloexec(&parcel, LOWEST_PARCEL));
    let parcel = high.unwrap_or(parcel);
    fcntl_setfd(&parcel, FdFlags::empty())?;
    Ok(parcel)
}

/// A parcel that holds only bytes.
pub fn pack_note(note: &[u8]) -> Result<OwnedFd> {
    parcel(|inlet| rustix::io::write(inlet, note).map(drop))
}

pub fn read_note(parcel: RawFd) -> Vec<u8> {
    let mut note = vec![0; rustix::io::ioctl_fionread(borrow(parcel)).unwrap_or(0) as usize];
    let read = rustix::net::recv(borrow(parcel), &mut note[..], RecvFlags::PEEK);
    note.truncate(read.map_or(0, |(bytes, _)| bytes));
    note
}

pub fn is_parcel(fd: RawFd) -> bool {
    raw::get_option(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT) == Ok(PARCEL_MARK)
}

/// Whether some holder routes this UDP socket.
pub fn has_door(fd: RawFd) -> bool {
    raw::cookie(fd).is_ok_and(|cookie| DoorName::Udp(cookie).connect().is_ok())
}

/// Takes up a UDP or RDS socket that came from another process. `Ok(None)` is a UDP socket that no
/// holder routes.
pub fn claim(runtime: &'static Runtime, fd: RawFd) -> Result<Option<Arc<Socket>>> {
    let cookie = raw::cookie(fd)?;
    if let Some(socket) = runtime.registry().by_cookie(cookie) {
        socket.descriptors().add(fd);
        socket.handover().end();
        return Ok(Some(socket));
    }
    let is_rds = rds::is_rds(fd);
    let name = if is_rds {
        door::rds_address_of(borrow(fd)).map(DoorName::Rds)
    } else {
        Some(DoorName::Udp(cookie))
    };
    match name.map_or(Err(Errno::CONNREFUSED), |name| ask_at_door(name, fd)) {
        Ok(fds) if fds.cookie() == cookie => Ok(Some(fds.install(runtime, fd))),
        _ if is_rds => Rds::attach(runtime, fd).map(Some),
        Ok(_) => Err(Errno::PROTO),
        Err(Errno::CONNREFUSED) => Ok(None),
        Err(error) => Err(error),
    }
}

fn ask_at_door(name: DoorName, fd: RawFd) -> Result<SocketFds> {
    let owner = rustix::fs::fstat(borrow(fd))?.st_uid;
    let mut result = Err(Errno::PIPE);
    // A holder may end the connection before the message is in it.
    for _ in 0..8 {
        let (connection, user) = name.connect()?;
        // The proof is the socket itself, which a squatter must not get.
        if !trust::may_keep_door(user, owner)
            && !users::are_same(user, process::user())
            && matches!(name, DoorName::Udp(_))
        {
            return Err(Errno::CONNREFUSED);
        }
        result = DoorMessage::send(
            connection.as_fd(),
            Purpose::Claim,
            &Record::default(),
            &[],
            Some(borrow(fd)),
        )
        .and_then(|()| await_fds(connection.as_fd()));
        if !matches!(result, Err(Errno::PIPE | Errno::CONNRESET)) {
            break;
        }
    }
    result
}

fn await_fds(connection: BorrowedFd<'_>) -> Result<SocketFds> {
    let mut entry = [raw::poll_entry(connection.as_raw_fd(), libc::POLLIN)];
    // A signal must not cut this short: the socket is already the program's.
    let start = std::time::Instant::now();
    while start.elapsed() < CLAIM_WAIT && raw::poll_now(&mut entry) == Ok(0) {
        let _ = uncancellable(|| sleep::poll(&mut entry, Some(CLAIM_WAIT), None));
    }
    SocketFds::from_files(&receive_grant(connection, RecvFlags::empty())?)
}

/// New holders that may yet come to claim the inbox.
#[derive(Default)]
pub(crate) struct Loans {
    count: AtomicU32,
    /// The tick at which to stop waiting for them.
    until: AtomicU64,
}

/// Passes one socket to other processes.
#[derive(Clone, Copy)]
pub struct Handover<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a Loans,
}

impl<'a> Handover<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a Loans) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    pub(crate) fn hand_over(self, connection: BorrowedFd<'_>) -> Result<()> {
        self.inbox.set(Flags::SHARED, true);
        self.socket.rings().close();
        let mut files: SmallVec<[_; 3]> =
            [self.socket.share_inbox_file(), self.inbox.doorbell_fd()].into_iter().collect();
        files.extend(self.socket.door().own());
        send_grant(connection, &files)
    }

    /// A parcel for the next program to unpack.
    pub fn pack(self) -> Result<OwnedFd> {
        self.socket.door().set_reader_seen(false);
        // The next program may not have the library, and could then never remove the filter.
        Member::new(self.socket).unsubscribe_all();
        parcel(|inlet| self.hand_over(inlet))
    }

    /// The socket is on its way to a process that will claim it, if it has the library.
    pub fn begin(self) {
        if self.socket.door().is_open() {
            if !self.is_pending() {
                self.forget();
            }
            self.state.count.fetch_add(1, Relaxed);
            self.state.until.store(Tick::now().after(settings::get().linger).0, Relaxed);
        }
        self.socket.door().set_reader_seen(false);
        self.socket.rings().close();
        self.socket.service().serve();
    }

    /// A new holder has claimed the socket.
    pub(crate) fn end(self) {
        let _ = self.state.count.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }

    pub(crate) fn is_pending(self) -> bool {
        self.state.count.load(Relaxed) != 0 && Tick::now().0 < self.state.until.load(Relaxed)
    }

    pub(crate) fn forget(self) {
        self.state.count.store(0, Relaxed);
    }
}
