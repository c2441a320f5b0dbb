//! Makes the link's sockets, and starts connections.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Instant;

use keelgram_sys::fd::PrivateFd;
use keelgram_sys::raw;
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use crate::link::{ChannelId, path_timeout, ports};

const TCP_RTO_MIN_US: i32 = 45;
/// The kernel takes no less than two of its ticks, which last up to 10 ms.
const LEAST_RETRY_MICROS: i32 = 12_000;

/// A socket that sends at once, and resends a lost segment soon. Connections that it accepts do too.
pub fn socket(address: IpAddr) -> io::Result<PrivateFd> {
    let socket = ports::stream_socket(address)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // Before Linux 6.15 it stays 200 ms, and heartbeats prompt most resends.
    let _ = set_tcp_option(&socket, TCP_RTO_MIN_US, LEAST_RETRY_MICROS);
    Ok(socket)
}

/// A segment limit binds the peer as well.
pub fn dial(from: IpAddr, to: SocketAddr, segment_limit: Option<usize>) -> io::Result<PrivateFd> {
    let socket = ports::bind_unlisted(|port| {
        let socket = socket(from)?;
        net::bind(&socket, &SocketAddr::new(from, port))?;
        // Lets the program listen on this number all the same.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(socket)
    })?;
    if let Some(bytes) = segment_limit {
        set_tcp_option(&socket, libc::TCP_MAXSEG, bytes as i32)?;
    }
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

fn set_tcp_option(socket: impl AsFd, name: i32, value: i32) -> io::Result<()> {
    Ok(raw::set_option(socket.as_fd().as_raw_fd(), libc::IPPROTO_TCP, name, &value)?)
}

/// Connections to start afresh, once, if nothing answers: the kernel repeats a lost SYN only after
/// a second.
#[derive(Default)]
pub struct Redials(VecDeque<(ChannelId, SocketAddr, Instant)>);

impl Redials {
    pub fn expect_answer(&mut self, channel: ChannelId, to: SocketAddr) {
        self.0.push_back((channel, to, Instant::now() + path_timeout() / 2));
    }

    pub fn take_due(&mut self, now: Instant) -> Option<(ChannelId, SocketAddr)> {
        self.0.front().filter(|(.., due)| *due <= now)?;
        self.0.pop_front().map(|(channel, to, _)| (channel, to))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
