//! RDS sockets for Rust programs, with no preloading.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_socket::rds::Rds;
use keelgram_socket::{Runtime, Socket, lifecycle};
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::{Incoming, Outgoing};
use keelgram_sys::{Errno, sockaddr};

/// A socket for reliable, ordered messages.
///
/// It shares its port space with the `AF_RDS` sockets of preloaded programs, and takes the same
/// `KEELGRAM_*` variables. It must not be used across `fork`.
///
/// ```
/// use keelgram_engine::RdsSocket;
///
/// # fn main() -> std::io::Result<()> {
/// let server = RdsSocket::bind(([127, 0, 0, 1], 0).into())?;
/// let client = RdsSocket::bind(([127, 0, 0, 1], 0).into())?;
/// client.send_to(b"hello", server.local_addr()?)?;
///
/// let mut buffer = [0; 16];
/// let (length, source) = server.recv_from(&mut buffer)?;
/// assert_eq!((&buffer[..length], source), (&b"hello"[..], client.local_addr()?));
/// # Ok(()) }
/// ```
pub struct RdsSocket {
    socket: Arc<Socket>,
    fd: RawFd,
}

impl RdsSocket {
    /// Binds one of this host's addresses, which cannot be the wildcard. Port 0 picks a free port.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let (socket, fd) = Rds::create(Runtime::get(), false, true)?;
        let socket = Self { socket, fd };
        let rds = socket.socket.rds().ok_or(Errno::NOTSOCK)?;
        with_name(address, |name| rds.bind(fd, name))?;
        Ok(socket)
    }

    /// The address that the socket is bound to.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.socket.names().local.ok_or(Errno::NOTCONN)?)
    }

    /// Queues one message, waiting while the destination is congested or the send queue is full.
    ///
    /// A message may be half of `net.core.wmem_default` long, usually 104 KiB. One for port 0 is a
    /// ping, which the host answers with an empty message from port 0.
    pub fn send_to(&self, message: &[u8], destination: SocketAddr) -> io::Result<usize> {
        with_name(destination, |name| {
            let message = Outgoing {
                name: Some(name),
                parts: &[IoSlice::new(message)],
                ..Default::default()
            };
            self.socket.send(self.fd, &message, Tick::now())
        })?;
        Ok(message.len())
    }

    /// Waits for one message, and returns how much of it fitted and where it came from.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let mut name = [0; sockaddr::V6_BYTES];
        let parts = &mut [IoSliceMut::new(buffer)];
        let mut room = Incoming { name: &mut name, parts, control: &mut [], flags: 0 };
        let received = self.socket.receive(self.fd, &mut room, Tick::now())?;
        Ok((received.bytes, sockaddr::decode(&name).ok_or(Errno::PROTO)?))
    }

    /// Makes `recv_from` fail with [`io::ErrorKind::TimedOut`] after this long. `None` waits for ever.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(Errno::INVAL.into());
        }
        self.socket.options().set_receive_timeout(timeout);
        Ok(())
    }
}

impl Drop for RdsSocket {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's alone.
        self.socket
            .descriptors()
            .release(self.fd, || drop(unsafe { OwnedFd::from_raw_fd(self.fd) }));
    }
}

impl std::fmt::Debug for RdsSocket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("RdsSocket").field(&self.socket.names().local).finish()
    }
}

/// Waits until other hosts have acknowledged every message sent, or have made no progress for
/// `KEELGRAM_LINGER`. Call it before the program exits.
pub fn flush() {
    lifecycle::finish(Runtime::get());
    lifecycle::set_leaving(Runtime::get(), false);
}

fn with_name<R>(address: SocketAddr, work: impl FnOnce(&[u8]) -> R) -> R {
    let mut name = [0; sockaddr::V6_BYTES];
    let length = sockaddr::encode(address, &mut name);
    work(&name[..length])
}
