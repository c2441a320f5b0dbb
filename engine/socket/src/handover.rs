//! Following a socket into another program.
//!
//! A kernel socket can carry no reference to its inbox. Across `exec`, a *parcel* does: a Unix socket
//! left open, with the inbox, bell and door queued in it. After `SCM_RIGHTS` or a spawn, the new holder
//! *claims* them at the door by showing the socket, and the old holder keeps answering until it has.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_shm::{Flag, Inbox, Record};
use keelgram_sys::fd::{self, Fork, PrivateFd, borrow};
use keelgram_sys::section::uncancellable;
use keelgram_sys::{Errno, Result, process, raw, sleep, users};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use smallvec::SmallVec;

use crate::door::{self, DoorName, Letter, Purpose, Sign, trust};
use crate::spare::Housing;
use crate::{Socket, rds, registry, udp};

/// Kept in a parcel's `SO_RCVLOWAT`.
const PARCEL_MARK: i32 = 0x4b47_5041;
/// Parcels sit above the numbers that a shell or the next program is likely to name.
const LOWEST_PARCEL: RawFd = 512;
/// How long a new holder waits for a busy or stopped one.
const CLAIM_WAIT: Duration = Duration::from_secs(2);

/// What belongs to one socket.
pub struct Belongings {
    inbox: Inbox,
    file: PrivateFd,
    door: Option<PrivateFd>,
}

impl Belongings {
    /// Reads a parcel, leaving it whole for other children of a program that does not know it.
    pub fn unpack(parcel: RawFd) -> Option<Self> {
        Self::from_files(&door::receive_grant(borrow(parcel), RecvFlags::PEEK).ok()?).ok()
    }

    pub fn cookie(&self) -> u64 {
        self.inbox.identity().0
    }

    fn from_files(files: &[OwnedFd]) -> Result<Self> {
        let [file, bell, door @ ..] = files else { return Err(Errno::AGAIN) };
        let keep = |fd: &OwnedFd| PrivateFd::duplicate(fd.as_fd(), Fork::Keep);
        let inbox = Inbox::open(file.as_fd(), bell.as_fd())?;
        Ok(Self { inbox, file: keep(file)?, door: door.first().map(keep).transpose()? })
    }

    /// Makes `fd`, which has this cookie, a routed socket here.
    pub fn settle(self, fd: RawFd) -> Arc<Socket> {
        let cookie = self.cookie();
        let housing = Housing::from_another_process(self.inbox, self.file);
        let socket = Socket::assemble(fd, cookie, housing, self.door);
        if socket.inbox.has(Flag::Coalesce) {
            socket.post(Sign::Joins);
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
pub fn claim(fd: RawFd) -> Result<Option<Arc<Socket>>> {
    let cookie = raw::cookie(fd)?;
    if let Some(socket) = registry::by_cookie(cookie) {
        socket.add_descriptor(fd);
        socket.note_claim();
        return Ok(Some(socket));
    }
    let is_rds = rds::is_rds(fd);
    let name = if is_rds {
        door::rds_address_of(borrow(fd)).map(DoorName::Rds)
    } else {
        Some(DoorName::Udp(cookie))
    };
    match name.map_or(Err(Errno::CONNREFUSED), |name| ask_at_door(name, fd)) {
        Ok(belongings) if belongings.cookie() == cookie => Ok(Some(belongings.settle(fd))),
        _ if is_rds => Socket::attach_rds(fd).map(Some),
        Ok(_) => Err(Errno::PROTO),
        Err(Errno::CONNREFUSED) => Ok(None),
        Err(error) => Err(error),
    }
}

fn ask_at_door(name: DoorName, fd: RawFd) -> Result<Belongings> {
    let owner = rustix::fs::fstat(borrow(fd))?.st_uid;
    let mut result = Err(Errno::PIPE);
    // A holder may end the connection before the letter is in it.
    for _ in 0..8 {
        let (connection, user) = name.connect()?;
        // The proof is the socket itself, which a squatter must not get.
        if !trust::may_keep_door(user, owner)
            && !users::are_same(user, process::user())
            && matches!(name, DoorName::Udp(_))
        {
            return Err(Errno::CONNREFUSED);
        }
        result = Letter::send(
            connection.as_fd(),
            Purpose::Claim,
            &Record::default(),
            &[],
            Some(borrow(fd)),
        )
        .and_then(|()| await_belongings(connection.as_fd()));
        if !matches!(result, Err(Errno::PIPE | Errno::CONNRESET)) {
            break;
        }
    }
    result
}

fn await_belongings(connection: BorrowedFd<'_>) -> Result<Belongings> {
    let mut entry = [raw::poll_entry(connection.as_raw_fd(), libc::POLLIN)];
    // A signal must not cut this short: the socket is already the program's.
    let start = std::time::Instant::now();
    while start.elapsed() < CLAIM_WAIT && raw::poll_now(&mut entry) == Ok(0) {
        let _ = uncancellable(|| sleep::poll(&mut entry, Some(CLAIM_WAIT), None));
    }
    Belongings::from_files(&door::receive_grant(connection, RecvFlags::empty())?)
}

impl Socket {
    /// For passing to another process.
    pub(crate) fn inbox_file(&self) -> BorrowedFd<'_> {
        self.inbox_file.share().as_fd()
    }

    pub(crate) fn hand_over(&self, connection: BorrowedFd<'_>) -> Result<()> {
        self.inbox.set(Flag::Shared, true);
        let mut files: SmallVec<[_; 3]> =
            [self.inbox_file(), self.inbox.bell_fd()].into_iter().collect();
        files.extend(self.door.as_ref().map(AsFd::as_fd));
        door::send_grant(connection, &files)
    }

    /// A parcel for the next program to unpack.
    pub fn pack(&self) -> Result<OwnedFd> {
        self.set_heard(false);
        parcel(|inlet| self.hand_over(inlet))
    }

    /// The socket is on its way to a process that will claim it, if it has the library.
    pub fn lend(self: &Arc<Self>) {
        if self.is_open() {
            self.duties.lend();
        }
        self.set_heard(false);
        self.serve();
    }

    pub(crate) fn note_claim(&self) {
        self.duties.repay();
    }
}
