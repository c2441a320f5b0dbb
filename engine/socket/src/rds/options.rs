//! Options and ioctls of RDS sockets. Those at `SOL_SOCKET` are mostly the Unix socket's own.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::Arc;

use keelgram_ops::settings;
use keelgram_shm::Inbox;
use keelgram_sys::{Errno, Result, sockaddr};
use zerocopy::FromBytes;

use crate::Socket;
use crate::rds::TCP;

pub const SOL_RDS: c_int = 276;

const CANCEL_SENT_TO: c_int = 1;
const GET_MR: c_int = 2;
const FREE_MR: c_int = 3;
const RECVERR: c_int = 5;
const CONG_MONITOR: c_int = 6;
const GET_MR_FOR_DEST: c_int = 7;
const TRANSPORT: c_int = 8;
const RXPATH_LATENCY: c_int = 10;
const INFINIBAND: u32 = 0;

/// The options of one RDS socket.
#[derive(Clone, Copy)]
pub struct RdsOptions<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> RdsOptions<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    /// `setsockopt` at `SOL_RDS`.
    pub fn set(self, name: c_int, value: &[u8]) -> Result<()> {
        let number =
            || c_int::read_from_prefix(value).map(|(number, _)| number).or(Err(Errno::INVAL));
        let must_be_bound = || self.socket.names().local.ok_or(Errno::NOTCONN);
        match name {
            CANCEL_SENT_TO => {
                must_be_bound()?;
                let destination = cancelled_destination(value).ok_or(Errno::INVAL)?;
                self.socket.net().cancel(self.socket.cookie(), destination);
            }
            GET_MR | GET_MR_FOR_DEST => return must_be_bound().and(Err(Errno::OPNOTSUPP)),
            FREE_MR => return Err(Errno::INVAL),
            RECVERR => self.inbox.state().set_wants_errors(number()? != 0),
            CONG_MONITOR => self.inbox.state().set_monitors_congestion(number()? != 0),
            TRANSPORT if self.inbox.state().transport().is_some() => return Err(Errno::OPNOTSUPP),
            TRANSPORT => match u32::try_from(number()?) {
                Ok(transport @ (INFINIBAND | TCP)) => {
                    self.inbox.state().set_transport(Some(transport))
                }
                Ok(1) => return Err(Errno::NOPROTOOPT),
                _ => return Err(Errno::INVAL),
            },
            // Accepted, though there are no timings to report.
            RXPATH_LATENCY if value.len() == 4 => {}
            RXPATH_LATENCY => return Err(Errno::FAULT),
            _ => return Err(Errno::NOPROTOOPT),
        }
        Ok(())
    }

    /// An integer option that the Unix socket would get wrong.
    pub fn get(self, level: c_int, name: c_int) -> Option<c_int> {
        Some(match (level, name) {
            (SOL_RDS, RECVERR) => self.inbox.state().wants_errors().into(),
            (SOL_RDS, TRANSPORT) => {
                self.inbox.state().transport().map_or(-1, |transport| transport as c_int)
            }
            (libc::SOL_SOCKET, libc::SO_DOMAIN) => settings::get().family.unwrap_or(libc::AF_RDS),
            (libc::SOL_SOCKET, libc::SO_ACCEPTCONN) => 0,
            (libc::SOL_SOCKET, libc::SO_RCVLOWAT) => 1,
            _ => return None,
        })
    }

    /// `SIOCRDSSETTOS`. As on Linux's TCP transport, every value is accepted and reads back as 0.
    pub fn set_tos(self) -> Result<()> {
        match self.inbox.state().transport() {
            None | Some(super::LOOPBACK) => Err(Errno::NOTTY),
            Some(_) if self.inbox.state().has_sent() => Err(Errno::INVAL),
            Some(_) => Ok(()),
        }
    }
}

/// Linux goes by the length alone, whatever family the name gives.
fn cancelled_destination(name: &[u8]) -> Option<SocketAddr> {
    let is_v6 = name.len() >= sockaddr::V6_BYTES;
    let family = if is_v6 { libc::AF_INET6 } else { libc::AF_INET } as u16;
    let name = [&family.to_ne_bytes(), name.get(2..)?].concat();
    sockaddr::decode(&name).map(sockaddr::unmapped)
}
