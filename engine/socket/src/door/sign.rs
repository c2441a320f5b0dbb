//! Signs: abstract names beside a door's own, each of which tells other processes one fact about its
//! socket without waiting for a holder. Anyone can post one, so none may give a right.

use std::os::fd::{AsFd, OwnedFd};

use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Result, fd};
use once_cell::race::OnceBox;
use rustix::net::{AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};

use crate::door::DoorName;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    /// The door is shut because no hook sees the socket being read.
    Unseen,
    /// A program chooses among the sockets that share the port.
    Steered,
    /// The door takes a segmented send in one piece.
    Joins,
    /// A holder is changing the socket's filter. It is claimed for a moment, and never posted.
    Filtering,
}

impl Sign {
    pub fn is_at(self, door: DoorName) -> bool {
        open().and_then(|probe| rustix::net::connect(probe, &self.address(door)?)).is_ok()
    }

    /// Puts it up until the result is closed. Fails if another has.
    pub fn claim(self, door: DoorName) -> Result<OwnedFd> {
        let socket = open()?;
        rustix::net::shutdown(&socket, Shutdown::Read)?;
        rustix::net::bind(&socket, &self.address(door)?)?;
        Ok(socket)
    }

    fn address(self, door: DoorName) -> Result<SocketAddrUnix> {
        let word = match self {
            Self::Unseen => "unseen",
            Self::Steered => "steered",
            Self::Joins => "joins",
            Self::Filtering => "filtering",
        };
        SocketAddrUnix::new_abstract_name(format!("{door}/{word}").as_bytes())
    }
}

/// The signs that this process keeps up for one socket.
#[derive(Default)]
pub(crate) struct Signs([OnceBox<PrivateFd>; 3]);

impl Signs {
    /// Fails if another holder has posted it.
    pub fn post(&self, sign: Sign, door: DoorName) -> Result<()> {
        let place = &self.0[sign as usize];
        if place.get().is_none() {
            let socket = sign.claim(door)?;
            let _ = place.set(Box::new(PrivateFd::duplicate(socket.as_fd(), Fork::Keep)?));
        }
        Ok(())
    }
}

/// Connecting to a datagram socket leaves nothing queued there.
fn open() -> Result<OwnedFd> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    fd::despite_limit(|| rustix::net::socket_with(family, SocketType::DGRAM, flags, None))
}
