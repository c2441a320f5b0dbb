//! Questions to the kernel.

use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::fd::{Fork, PrivateFd};
use super::lock::Lock;
use super::process::PerProcess;
use super::{Errno, Result, background, errno_of, raw, slow};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    sender: u32,
}

/// This process's socket for one netlink protocol, opened on first use.
pub struct Netlink {
    protocol: Option<Protocol>,
    connection: PerProcess<Lock<Option<Connection>>>,
    /// That of the connection. A thread can be in another.
    namespace: AtomicU64,
}

struct Connection {
    fd: PrivateFd,
    sequence: u32,
    namespace: u64,
}

impl Netlink {
    pub const fn new(protocol: Option<Protocol>) -> Self {
        Self { protocol, connection: PerProcess::new(), namespace: AtomicU64::new(0) }
    }

    /// Sends one request and passes the body of the answer to `read`.
    pub fn ask<R>(
        &self,
        kind: u16,
        body: &[u8],
        read: impl FnOnce(&[u8]) -> Option<R>,
    ) -> Result<R> {
        let mut buffer = [0; 1024];
        let length = self.with(|connection| {
            connection.request(kind, 0, body, &mut buffer)?;
            connection.answer(&mut buffer)
        })?;
        read(split_message(&buffer[..length])?.1).ok_or(Errno::PROTO)
    }

    /// Asks for a list, and passes the body of each entry to `visit`.
    pub fn list(&self, kind: u16, body: &[u8], mut visit: impl FnMut(&[u8])) -> Result<()> {
        // The kernel fills at most this much at a time for a reader that offers no more.
        let mut buffer = vec![0; 8192];
        self.with(|connection| {
            connection.request(kind, libc::NLM_F_DUMP, body, &mut buffer)?;
            loop {
                let length = connection.answer(&mut buffer)?;
                let mut unread = &buffer[..length];
                while !unread.is_empty() {
                    let (kind, entry, later) = split_message(unread)?;
                    if kind == libc::NLMSG_DONE {
                        return error_in(entry).map_or(Ok(()), Err);
                    }
                    visit(entry);
                    unread = later;
                }
            }
        })
    }

    /// The network namespace that answers, or 0 on kernels before 5.14.
    pub fn namespace(&self) -> Result<u64> {
        self.with(|connection| Ok(connection.namespace))
    }

    /// The next question goes to the namespace that its thread is in.
    pub fn disconnect(&self) {
        if let Some(connection) = self.connection.get() {
            *connection.lock() = None;
        }
    }

    fn with<R>(&self, work: impl FnOnce(&mut Connection) -> Result<R>) -> Result<R> {
        slow::call();
        let kept = self.connection.get_or_init(Lock::default);
        let mut connection = match kept.try_lock() {
            Some(connection) => connection,
            None => match self.open_beside_kept() {
                Some(mut own) => return work(&mut own),
                None => kept.lock(),
            },
        };
        match &mut *connection {
            Some(open) => work(open),
            None => {
                let open = connection.insert(Connection::open(self.protocol)?);
                self.namespace.store(open.namespace, Relaxed);
                work(open)
            }
        }
    }

    /// A socket for one question, so that no thread of the program waits for another's answer. The
    /// library's own would take, for a moment, the number that the program expects next.
    fn open_beside_kept(&self) -> Option<Connection> {
        let own = (!background::is_caller()).then(|| Connection::open(self.protocol).ok())??;
        (own.namespace == self.namespace.load(Relaxed)).then_some(own)
    }
}

impl Connection {
    fn open(protocol: Option<Protocol>) -> Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let fd = rustix::net::socket_with(family, SocketType::DGRAM, flags, protocol)?;
        let fd = PrivateFd::new(fd, Fork::Close).map_err(|error| errno_of(&error))?;
        Ok(Self { namespace: namespace_of(fd.as_raw_fd()), fd, sequence: 0 })
    }

    fn request(&mut self, kind: u16, flags: i32, body: &[u8], buffer: &mut [u8]) -> Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let length = size_of::<Header>() + body.len();
        let flags = (libc::NLM_F_REQUEST | flags) as u16;
        let header =
            Header { length: length as u32, kind, flags, sequence: self.sequence, sender: 0 };
        let (start, rest) = buffer.split_at_mut(size_of::<Header>());
        start.copy_from_slice(header.as_bytes());
        rest[..body.len()].copy_from_slice(body);
        rustix::net::send(&self.fd, &buffer[..length], SendFlags::empty()).map(drop)
    }

    /// The kernel answers before `send` returns, and goes on with a list before `recv` does.
    fn answer(&self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            let (length, _) = rustix::net::recv(&self.fd, &mut *buffer, RecvFlags::DONTWAIT)?;
            if Header::read_from_prefix(buffer).is_ok_and(|(it, _)| it.sequence == self.sequence) {
                return Ok(length);
            }
        }
    }
}

/// The type and body of the first message, and the messages after it.
fn split_message(bytes: &[u8]) -> Result<(i32, &[u8], &[u8])> {
    let (header, _) = Header::read_from_prefix(bytes).or(Err(Errno::PROTO))?;
    let end = (header.length as usize).min(bytes.len());
    let body = bytes.get(size_of::<Header>()..end).ok_or(Errno::PROTO)?;
    if i32::from(header.kind) == libc::NLMSG_ERROR {
        return Err(error_in(body).unwrap_or(Errno::PROTO));
    }
    Ok((header.kind.into(), body, bytes.get(end.next_multiple_of(4)..).unwrap_or_default()))
}

/// An error message, and the end of a list, begin with a negated error number or 0.
fn error_in(body: &[u8]) -> Option<Errno> {
    let code = i32::read_from_prefix(body).ok()?.0.wrapping_neg();
    (1..4096).contains(&code).then(|| Errno::from_raw_os_error(code))
}

/// The network namespace of a socket, or 0 on kernels before 5.14.
pub fn namespace_of(socket: std::os::fd::RawFd) -> u64 {
    raw::get_option(socket, libc::SOL_SOCKET, linux_raw_sys::net::SO_NETNS_COOKIE as i32)
        .unwrap_or(0)
}

/// The type and value of each attribute in `bytes`.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(bytes).ok()?;
        let value = bytes.get(4..usize::from(length))?;
        bytes = bytes.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    })
}
