//! Which socket the kernel would deliver to, asked through `sock_diag`.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::netlink::SOCK_DIAG;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::netlink::{Netlink, attributes};
use super::{Errno, Result, sockaddr};
use crate::Throttle;

const SOCK_DIAG_BY_FAMILY: u16 = 20;

pub static SOCKETS: Netlink = Netlink::new(Some(SOCK_DIAG));

/// The error of a question to a kernel that lacks the module for it.
pub const NO_MODULE: Errno = Errno::PROTONOSUPPORT;

/// The part of the kernel that answers for one kind of socket. Without it, every socket is reported
/// not to exist.
pub struct Module {
    pub name: &'static str,
    /// What its absence means for a program.
    pub loss: &'static str,
    /// A question that fails with `ENOENT` only for want of the module.
    probe: fn() -> Result<()>,
    has_answered: AtomicBool,
    warnings: Throttle,
}

pub static UDP_MODULE: Module = Module {
    name: "udp_diag",
    loss: "no UDP is routed",
    probe: || list_nothing(libc::IPPROTO_UDP as u8),
    has_answered: AtomicBool::new(false),
    warnings: Throttle::new(),
};

pub static UNIX_MODULE: Module = Module {
    name: "unix_diag",
    loss: "RDS is slow on this host, and UDP between its users returns to the kernel",
    probe: || match find_unix_socket(0, 0) {
        // The module itself refuses inode 0.
        Err(Errno::INVAL) => Ok(()),
        other => other,
    },
    has_answered: AtomicBool::new(false),
    warnings: Throttle::new(),
};

impl Module {
    /// Fails with [`NO_MODULE`], or with the reason why the kernel cannot be asked.
    pub fn probe(&self) -> Result<()> {
        (self.probe)().map_err(|error| if error == Errno::NOENT { NO_MODULE } else { error })
    }

    /// Tells "no such socket", which is `None`, from the want of the module, which is logged.
    fn interpret<T>(&self, answer: Result<T>) -> Result<Option<T>> {
        let is_known = self.has_answered.load(Relaxed);
        let answer = match answer {
            Err(Errno::NOENT) if is_known => Ok(None),
            Err(Errno::NOENT) => self.probe().map(|()| None),
            other => other.map(Some),
        };
        match answer {
            Ok(_) if !is_known => self.has_answered.store(true, Relaxed),
            Err(NO_MODULE) if self.warnings.allow() => {
                tracing::warn!("the kernel lacks {}, so {}", self.name, self.loss);
            }
            _ => {}
        }
        answer
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct InetRequest {
    family_and_protocol: [u8; 4],
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct InetAnswer {
    state: [u8; 4],
    id: SocketId,
    queues: [u32; 3],
    user: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub cookie: u64,
    /// Who created the socket.
    pub user: u32,
    pub is_connected: bool,
    /// As the kernel charges them, with its overhead.
    pub unread_bytes: u32,
}

impl InetAnswer {
    fn found(&self) -> Found {
        const ESTABLISHED: u8 = 1;
        let cookie = zerocopy::transmute!(self.id.cookie);
        let [_timer, unread_bytes, _unsent_bytes] = self.queues;
        Found { cookie, user: self.user, is_connected: self.state[1] == ESTABLISHED, unread_bytes }
    }
}

/// The UDP socket that would get a datagram arriving on `interface`. A wildcard socket matches any
/// destination, so check first that the address is local.
pub fn udp_receiver(
    source: SocketAddr,
    destination: SocketAddr,
    interface: u32,
) -> Result<Option<Found>> {
    let ends = [source, destination];
    let request = InetRequest {
        family_and_protocol: [sockaddr::native(source.ip()).0, libc::IPPROTO_UDP as u8, 0, 0],
        states: u32::MAX,
        id: SocketId {
            ports: ends.map(|end| end.port().to_be_bytes()),
            addresses: ends.map(|end| sockaddr::native(end.ip()).1),
            interface,
            cookie: [u32::MAX; 2],
        },
    };
    let found = SOCKETS.ask(SOCK_DIAG_BY_FAMILY, request.as_bytes(), |answer| {
        Some(InetAnswer::read_from_prefix(answer).ok()?.0.found())
    });
    UDP_MODULE.interpret(found)
}

/// Lists the sockets that are in no state at all.
fn list_nothing(protocol: u8) -> Result<()> {
    let family_and_protocol = [libc::AF_INET as u8, protocol, 0, 0];
    let request = InetRequest { family_and_protocol, states: 0, id: SocketId::new_zeroed() };
    SOCKETS.list(SOCK_DIAG_BY_FAMILY, request.as_bytes(), |_| {})
}

/// The UDP sockets bound to exactly this address and port, whatever they are connected to. This
/// walks the kernel's whole table.
pub fn udp_holders(address: SocketAddr) -> Result<Vec<Found>> {
    let mut holders = Vec::new();
    // An IPv6 socket may hold an IPv4 address.
    for form in address.is_ipv4().then_some(address).into_iter().chain([sockaddr::mapped(address)])
    {
        let (family, wanted, _) = sockaddr::native(form.ip());
        list_port(family, address.port(), |it| {
            holders.extend((it.id.addresses[0] == wanted).then(|| it.found()));
        })?;
    }
    Ok(holders)
}

/// The UDP sockets whose binding lets them hear `group` on `interface`, whether or not they have
/// joined it. This walks the kernel's whole table.
pub fn udp_listeners(group: SocketAddr, interface: u32) -> Result<Vec<Found>> {
    let mut listeners = Vec::new();
    for form in group.is_ipv4().then_some(group).into_iter().chain([sockaddr::mapped(group)]) {
        let (family, wanted, _) = sockaddr::native(form.ip());
        let wildcards = [[0; 16], sockaddr::octets(Ipv4Addr::UNSPECIFIED.into())];
        list_port(family, group.port(), |it| {
            let address = it.id.addresses[0];
            if (address == wanted || wildcards.contains(&address))
                && [0, interface].contains(&it.id.interface)
            {
                listeners.push(it.found());
            }
        })?;
    }
    Ok(listeners)
}

fn list_port(family: u8, port: u16, mut visit: impl FnMut(InetAnswer)) -> Result<()> {
    let request = InetRequest {
        family_and_protocol: [family, libc::IPPROTO_UDP as u8, 0, 0],
        states: u32::MAX,
        id: SocketId { ports: [port.to_be_bytes(), [0; 2]], ..SocketId::new_zeroed() },
    };
    let listed = SOCKETS.list(SOCK_DIAG_BY_FAMILY, request.as_bytes(), |entry| {
        InetAnswer::read_from_prefix(entry).into_iter().for_each(|(answer, _)| visit(answer));
    });
    // A kernel without IPv6 has no such list.
    UDP_MODULE.interpret(listed).map(drop)
}

/// Whether a Unix socket is still open anywhere. Also false where the kernel cannot say.
pub fn unix_socket_exists(inode: u64, cookie: u64) -> bool {
    UNIX_MODULE.interpret(find_unix_socket(inode, cookie)) == Ok(Some(()))
}

fn find_unix_socket(inode: u64, cookie: u64) -> Result<()> {
    let (inode, cookie) = (inode as u32, zerocopy::transmute!(cookie));
    let request = UnixRequest { inode, cookie, ..UnixRequest::for_states(u32::MAX) };
    SOCKETS.ask(SOCK_DIAG_BY_FAMILY, request.as_bytes(), |_| Some(()))
}

/// `struct unix_diag_req`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct UnixRequest {
    family_and_protocol: [u8; 4],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

impl UnixRequest {
    fn for_states(states: u32) -> Self {
        let family_and_protocol = [libc::AF_UNIX as u8, 0, 0, 0];
        Self { family_and_protocol, states, inode: 0, show: 0, cookie: [0; 2] }
    }
}

/// The receive buffer's size of the listener that has this abstract name.
pub fn unix_listener_buffer(name: &str) -> Option<u32> {
    const LISTENING: u32 = 1 << 10;
    const SHOW_NAME_AND_MEMORY: u32 = 0x21;
    const NAME: u16 = 0;
    const MEMORY: u16 = 5;
    const MESSAGE_BYTES: usize = 16;
    let request = UnixRequest { show: SHOW_NAME_AND_MEMORY, ..UnixRequest::for_states(LISTENING) };
    let mut found = None;
    let visit = |entry: &[u8]| {
        let mut all = attributes(entry.get(MESSAGE_BYTES..).unwrap_or_default());
        if all
            .any(|(kind, value)| kind == NAME && value.strip_prefix(b"\0") == Some(name.as_bytes()))
        {
            let memory = all.find(|&(kind, _)| kind == MEMORY).map(|(_, value)| value);
            found =
                memory.and_then(|it| <[u32; 2]>::read_from_prefix(it).ok()).map(|(it, _)| it[1]);
        }
    };
    UNIX_MODULE.interpret(SOCKETS.list(SOCK_DIAG_BY_FAMILY, request.as_bytes(), visit)).ok()?;
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_module_is_not_taken_for_a_missing_socket() {
        const UNASSIGNED_PROTOCOL: u8 = 253;
        let module = |probe| Module {
            name: "",
            loss: "",
            probe,
            has_answered: AtomicBool::new(false),
            warnings: Throttle::new(),
        };
        let missing = module(|| list_nothing(UNASSIGNED_PROTOCOL));
        assert_eq!(missing.interpret::<()>(Err(Errno::NOENT)), Err(NO_MODULE));
        for present in [&UDP_MODULE, &UNIX_MODULE] {
            assert_eq!(module(present.probe).interpret::<()>(Err(Errno::NOENT)), Ok(None));
        }
    }
}
