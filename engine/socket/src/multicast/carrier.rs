//! The engine's own sockets: the group port, where it hears of senders, and the carrier.
//!
//! The carrier is a routed UDP socket like any of the program's. So the group protocol has discovery,
//! sessions, failover and the fall-back to kernel UDP, with nothing of its own in any of them.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use keelgram_net::DiscoverySocket;
use keelgram_ops::settings;
use keelgram_proto::group::{Groups, Peer};
use keelgram_proto::{FlowAddrs, Kind, SendError};
use keelgram_shm::Flags;
use keelgram_sys::{membership, sockaddr};

use super::host::Host;
use crate::udp::{Changes, Receives, Udp};
use crate::{Runtime, Socket};

const ALL_V4_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
const ALL_V6_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

pub(super) struct Carrier {
    socket: Arc<Socket>,
    kernel: DiscoverySocket,
    port: u16,
    group_port: DiscoverySocket,
}

impl Carrier {
    pub fn open(runtime: &'static Runtime) -> io::Result<Self> {
        let (group_port, kernel) = (DiscoverySocket::for_groups()?, DiscoverySocket::private()?);
        let (fd, port) = (kernel.as_fd().as_raw_fd(), kernel.port()?);
        let socket = Udp::attach(runtime, fd, kernel.cookie()?, Changes::empty(), Receives::Later)?;
        // As a server it may overdraw, so that one slow peer costs the others nothing.
        socket.inbox().set(Flags::ANSWERS, true);
        socket.door().set_reader_seen(true);
        if let Some(udp) = socket.udp() {
            udp.become_carrier();
            udp.start_receiving();
        }
        Ok(Self { socket, kernel, port, group_port })
    }

    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    pub fn kernel(&self) -> &DiscoverySocket {
        &self.kernel
    }

    pub fn group_port(&self) -> &DiscoverySocket {
        &self.group_port
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The program may have made the library move its descriptor.
    pub fn follow_descriptor(&self) {
        self.socket.descriptors().replace_all(Some(self.kernel.as_fd().as_raw_fd()));
    }

    /// A message that finds the flow full is dropped, and the protocol repeats it.
    pub fn send_routed(&self, to: Peer, bytes: &[u8]) {
        let source = (to.local, self.port).into();
        let envelope =
            FlowAddrs { kind: Kind::Udp, source, destination: to.remote }.plain_envelope();
        let sent = self.socket.net().send(&self.socket, &envelope, &[IoSlice::new(bytes)]);
        if matches!(sent, Some(Err(SendError::Kernel(_)))) && settings::get().fallback {
            self.kernel.send(to.local, to.remote, bytes);
        }
    }

    /// A sender's host need not have joined any group but the one that all hosts are in.
    pub fn solicit(&self, port: u16) {
        let bytes = Groups::<Host>::solicitation(port);
        let ends: [(IpAddr, IpAddr); 2] = [
            (Ipv4Addr::UNSPECIFIED.into(), ALL_V4_HOSTS.into()),
            (Ipv6Addr::UNSPECIFIED.into(), ALL_V6_NODES.into()),
        ];
        for interface in membership::interfaces() {
            for (any, all) in ends {
                let to = sockaddr::scoped(all, settings::get().group_port(), interface);
                self.group_port.send_on(interface, any, to, &bytes);
            }
        }
    }
}
