//! Routed sockets.
//!
//! A socket belongs to no one process. What its holders must agree on lives in its inbox; a
//! [`Socket`] is one process's view, shared by all of that process's descriptors for it. The
//! descriptors stay the program's, and calls that need one take it as `fd`.

mod backpressure;
mod descriptors;
mod door;
mod grants;
pub mod handover;
mod inbound;
pub mod lifecycle;
mod options;
pub mod rds;
mod readiness;
mod receive;
pub mod registry;
pub mod remote;
mod rhythm;
mod role;
mod routes;
mod runtime;
mod send;
mod service;
mod shortcut;
mod sightings;
mod spare;
pub mod survey;
pub mod udp;
pub mod wait;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};

pub use keelgram_proto::{Kind, MAX_MESSAGE_BYTES};
use keelgram_shm::Inbox;
pub use keelgram_shm::{Names, Opt};
use keelgram_sys::fd::PrivateFd;
use keelgram_sys::lock::Lock;
pub use receive::RESTART;

pub struct Socket {
    inbox: Arc<Inbox>,
    inbox_file: spare::InboxFile,
    cookie: u64,
    /// `None` for `AF_RDS`, where the program's descriptor is the door, and for a UDP socket that
    /// sends over links but receives from the kernel.
    door: Option<PrivateFd>,
    holding: Lock<descriptors::Holding>,
    sending: Lock<send::Sending>,
    /// Whether `sending` has obstacles, readable without its lock.
    is_obstructed: AtomicBool,
    /// The same for its corked datagram.
    is_corked: AtomicBool,
    /// Counts sends refused for want of room, each of which promises an edge to `epoll`.
    refusals: AtomicU32,
    pace: receive::Pace,
    answering: door::Answering,
    signs: door::Signs,
    askers: udp::Askers,
    duties: service::Duties,
    notices: rds::Notices,
}

impl Socket {
    fn assemble(
        fd: RawFd,
        cookie: u64,
        spare::Housing { inbox, file }: spare::Housing,
        door: Option<PrivateFd>,
    ) -> Arc<Self> {
        let socket = Arc::new(Self {
            inbox,
            inbox_file: file,
            cookie,
            door,
            holding: Lock::default(),
            sending: Lock::default(),
            is_obstructed: AtomicBool::new(false),
            is_corked: AtomicBool::new(false),
            refusals: AtomicU32::new(0),
            pace: receive::Pace::default(),
            answering: door::Answering::default(),
            signs: door::Signs::default(),
            askers: udp::Askers::of(cookie),
            duties: service::Duties::default(),
            notices: rds::Notices::default(),
        });
        socket.add_descriptor(fd);
        registry::insert(&socket);
        socket
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.inbox.kind()
    }

    pub fn names(&self) -> Names {
        self.inbox.names()
    }

    /// The kernel socket is about to be shut for writing, and queued datagrams may still need it.
    pub fn finish_discovery(&self) {
        runtime::net().finish_discovery(self.cookie);
    }

    /// The socket's identity on this host, the same in every holder.
    pub fn cookie(&self) -> u64 {
        self.cookie
    }
}
