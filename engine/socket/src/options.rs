//! Copying the kernel socket's options to the inbox, where all holders and senders see them.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use bitflags::bitflags;
use keelgram_ops::stats::Counter;
use keelgram_ops::{settings, stats};
use keelgram_proto::Kind;
use keelgram_shm::{Flags, Inbox, Reports, SocketState};
use keelgram_sys::raw;

use crate::udp::headroom;
use crate::{Socket, rds};

/// Where an option's value is kept.
#[derive(Clone, Copy)]
enum Mirror {
    Number(fn(&SocketState, u32)),
    Timeout(fn(&SocketState, Option<Duration>)),
    Report(Reports),
}

const SO_RCVPRIORITY: c_int = 82;

/// The kernel options that routed datagrams obey.
const MIRRORED: [(c_int, c_int, Mirror); 36] = {
    use libc::*;
    [
        (SOL_SOCKET, SO_TIMESTAMP, Mirror::Report(Reports::TIMESTAMP)),
        (SOL_SOCKET, SO_TIMESTAMP_NEW, Mirror::Report(Reports::TIMESTAMP_NEW)),
        (SOL_SOCKET, SO_TIMESTAMPNS, Mirror::Report(Reports::TIMESTAMP_NS)),
        (SOL_SOCKET, SO_TIMESTAMPNS_NEW, Mirror::Report(Reports::TIMESTAMP_NS_NEW)),
        (SOL_SOCKET, SO_TIMESTAMPING, Mirror::Report(Reports::TIMESTAMPING)),
        (SOL_SOCKET, SO_TIMESTAMPING_NEW, Mirror::Report(Reports::TIMESTAMPING_NEW)),
        (SOL_SOCKET, SO_REUSEPORT, Mirror::Number(|it, n| it.set_reuses_port(n != 0))),
        (SOL_SOCKET, SO_RCVBUF, Mirror::Number(headroom::note_own_size)),
        (SOL_SOCKET, SO_SNDBUF, Mirror::Number(|it, n| it.set_send_buffer_bytes(n as usize))),
        (SOL_SOCKET, SO_RCVTIMEO, Mirror::Timeout(SocketState::set_receive_timeout)),
        (SOL_SOCKET, SO_SNDTIMEO, Mirror::Timeout(SocketState::set_send_timeout)),
        (SOL_SOCKET, SO_BINDTOIFINDEX, Mirror::Number(SocketState::set_device)),
        (SOL_UDP, UDP_CORK, Mirror::Number(|it, n| it.set_corking(n != 0))),
        (SOL_UDP, UDP_SEGMENT, Mirror::Number(|it, n| it.set_segment_bytes(n as u16))),
        (SOL_UDP, UDP_GRO, Mirror::Report(Reports::GRO)),
        (SOL_IP, IP_TOS, Mirror::Number(|it, n| it.set_tos(n as u8))),
        (SOL_IP, IP_TTL, Mirror::Number(|it, n| it.set_ttl(n as u8))),
        (SOL_IP, IP_MTU_DISCOVER, Mirror::Number(SocketState::set_mtu_discovery)),
        (SOL_IP, IP_RECVERR, Mirror::Number(|it, n| it.set_wants_errors(n != 0))),
        (SOL_IP, IP_PKTINFO, Mirror::Report(Reports::PACKET_INFO)),
        (SOL_IP, IP_RECVTTL, Mirror::Report(Reports::TTL)),
        (SOL_IP, IP_RECVTOS, Mirror::Report(Reports::TOS)),
        (SOL_IP, IP_RECVORIGDSTADDR, Mirror::Report(Reports::ORIGINAL_DESTINATION)),
        (SOL_IPV6, IPV6_V6ONLY, Mirror::Number(|it, n| it.set_v6_only(n != 0))),
        (SOL_IPV6, IPV6_TCLASS, Mirror::Number(|it, n| it.set_traffic_class(n as u8))),
        (SOL_IPV6, IPV6_UNICAST_HOPS, Mirror::Number(|it, n| it.set_hops(n as u8))),
        (SOL_IPV6, IPV6_MTU_DISCOVER, Mirror::Number(SocketState::set_v6_mtu_discovery)),
        (SOL_IPV6, IPV6_DONTFRAG, Mirror::Number(|it, n| it.set_forbids_v6_fragments(n != 0))),
        (SOL_IPV6, IPV6_RECVERR, Mirror::Number(|it, n| it.set_wants_v6_errors(n != 0))),
        (SOL_IPV6, IPV6_RECVPKTINFO, Mirror::Report(Reports::PACKET_INFO6)),
        (SOL_IPV6, IPV6_RECVHOPLIMIT, Mirror::Report(Reports::HOP_LIMIT)),
        (SOL_IPV6, IPV6_RECVTCLASS, Mirror::Report(Reports::TRAFFIC_CLASS)),
        (SOL_IPV6, IPV6_2292PKTINFO, Mirror::Report(Reports::OLD_PACKET_INFO6)),
        (SOL_IPV6, IPV6_2292HOPLIMIT, Mirror::Report(Reports::OLD_HOP_LIMIT)),
        (SOL_IPV6, IPV6_RECVORIGDSTADDR, Mirror::Report(Reports::ORIGINAL_DESTINATION6)),
        (SOL_SOCKET, SO_RXQ_OVFL, Mirror::Report(Reports::DROPS)),
    ]
};

bitflags! {
    /// Options that may differ from their defaults, and so must be read from the kernel. The low bits
    /// stand for the rows of `MIRRORED`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Changes: u64 {
        const UNKNOWN = (1 << MIRRORED.len()) - 1;
        /// The first six rows.
        const TIMESTAMP_OPTIONS = 0b11_1111;
        /// Something that decides how it sends to groups, or which of them it hears.
        const GROUP_OPTIONS = 1 << 54;
        /// It may hear more of some group than it did.
        const JOINED = 1 << 55;
        const OWN_MTU = 1 << 56;
        /// A timeout was negative, which Linux reads back as none and obeys as no wait at all.
        const NO_RECEIVE_WAIT = 1 << 57;
        const NO_SEND_WAIT = 1 << 58;
        const STEERED = 1 << 59;
        const UNSEEN_READER = 1 << 60;
        const READ_SHUT = 1 << 61;
        /// The socket has a filter or the like, which only the kernel can apply.
        const KERNEL_RECEIVES = 1 << 62;
        const KERNEL_SENDS = 1 << 63;
    }
}

impl Changes {
    /// What a successful `setsockopt` changed.
    pub fn by_setting(level: c_int, name: c_int, value: &[u8]) -> Self {
        use libc::*;
        let is_on = value.iter().take(size_of::<c_int>()).any(|&byte| byte != 0);
        let is_negative = value.first_chunk().is_some_and(|&it| i64::from_ne_bytes(it) < 0);
        Self::by_option(level, name).union(match (level, name) {
            (SOL_SOCKET, SO_RCVTIMEO | SO_RCVTIMEO_NEW) if is_negative => Self::NO_RECEIVE_WAIT,
            (SOL_SOCKET, SO_SNDTIMEO | SO_SNDTIMEO_NEW) if is_negative => Self::NO_SEND_WAIT,
            (SOL_SOCKET, SO_RCVMARK | SO_RCVPRIORITY) | (SOL_IPV6, IPV6_FLOWINFO) if is_on => {
                Self::KERNEL_RECEIVES
            }
            (SOL_IPV6, IPV6_MTU) if is_on => Self::OWN_MTU,
            (SOL_SOCKET, SO_DONTROUTE)
            | (SOL_UDP, UDP_NO_CHECK6_TX)
            | (SOL_IP, IP_UNICAST_IF)
            | (
                SOL_IPV6,
                IPV6_UNICAST_IF
                | IPV6_ADDR_PREFERENCES
                | IPV6_FLOWINFO_SEND
                | IPV6_HOPOPTS
                | IPV6_DSTOPTS
                | IPV6_RTHDRDSTOPTS
                | IPV6_2292PKTOPTIONS,
            ) if is_on => Self::KERNEL_SENDS,
            _ => Self::default(),
        })
    }

    /// What setting an option changes, whatever its value.
    pub fn by_option(level: c_int, name: c_int) -> Self {
        use libc::*;
        let has_groups = settings::if_read().is_some_and(|it| !it.groups.is_empty());
        let name = match (level, name) {
            (
                SOL_IP | SOL_IPV6,
                MCAST_JOIN_GROUP | MCAST_JOIN_SOURCE_GROUP | MCAST_UNBLOCK_SOURCE | MCAST_MSFILTER,
            )
            | (
                SOL_IP,
                IP_ADD_MEMBERSHIP | IP_ADD_SOURCE_MEMBERSHIP | IP_UNBLOCK_SOURCE | IP_MSFILTER,
            )
            | (SOL_IPV6, IPV6_ADD_MEMBERSHIP)
                if has_groups =>
            {
                return Self::JOINED | Self::GROUP_OPTIONS;
            }
            (
                SOL_IP | SOL_IPV6,
                MCAST_LEAVE_GROUP | MCAST_LEAVE_SOURCE_GROUP | MCAST_BLOCK_SOURCE,
            )
            | (
                SOL_IP,
                IP_DROP_MEMBERSHIP
                | IP_DROP_SOURCE_MEMBERSHIP
                | IP_BLOCK_SOURCE
                | IP_MULTICAST_IF
                | IP_MULTICAST_TTL
                | IP_MULTICAST_LOOP,
            )
            | (
                SOL_IPV6,
                IPV6_DROP_MEMBERSHIP | IPV6_MULTICAST_IF | IPV6_MULTICAST_HOPS
                | IPV6_MULTICAST_LOOP,
            )
            | (SOL_SOCKET, SO_BROADCAST)
                if has_groups =>
            {
                return Self::GROUP_OPTIONS;
            }
            // The filter that it removes is the library's.
            (SOL_SOCKET, SO_DETACH_FILTER) if has_groups => return Self::KERNEL_RECEIVES,
            (SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF) => {
                return Self::KERNEL_RECEIVES.union(Self::STEERED);
            }
            (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_PEEK_OFF) | (SOL_UDP, UDP_ENCAP) => {
                return Self::KERNEL_RECEIVES;
            }
            (SOL_SOCKET, SO_MARK)
            | (SOL_IP, IP_OPTIONS | IP_TRANSPARENT | IP_XFRM_POLICY | IP_IPSEC_POLICY)
            | (SOL_IPV6, IPV6_PKTINFO | IPV6_TRANSPARENT | IPV6_XFRM_POLICY | IPV6_RTHDR) => {
                return Self::KERNEL_SENDS;
            }
            // Setting one kind of timestamp clears the others.
            (
                SOL_SOCKET,
                SO_TIMESTAMP | SO_TIMESTAMP_NEW | SO_TIMESTAMPNS | SO_TIMESTAMPNS_NEW
                | SO_TIMESTAMPING | SO_TIMESTAMPING_NEW,
            ) => return Self::TIMESTAMP_OPTIONS,
            (SOL_SOCKET, SO_RCVBUFFORCE) => SO_RCVBUF,
            (SOL_SOCKET, SO_SNDBUFFORCE) => SO_SNDBUF,
            (SOL_SOCKET, SO_RCVTIMEO_NEW) => SO_RCVTIMEO,
            (SOL_SOCKET, SO_SNDTIMEO_NEW) => SO_SNDTIMEO,
            (SOL_SOCKET, SO_BINDTODEVICE) => SO_BINDTOIFINDEX,
            _ => name,
        };
        let index = MIRRORED.iter().position(|option| (option.0, option.1) == (level, name));
        Self::from_bits_retain(index.map_or(0, |index| 1 << index))
    }

    /// These changes, and then `later` ones, whose timeouts replace the earlier.
    pub fn followed_by(self, later: Self) -> Self {
        let timeouts =
            [(libc::SO_RCVTIMEO, Self::NO_RECEIVE_WAIT), (libc::SO_SNDTIMEO, Self::NO_SEND_WAIT)];
        let is_replaced =
            |it: &(c_int, Self)| later.contains(Self::by_option(libc::SOL_SOCKET, it.0));
        timeouts.into_iter().filter(is_replaced).fold(self, |kept, it| kept - it.1) | later
    }
}

/// Keeps a socket's shared options in step with the kernel's.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> Options<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    /// Reads from the kernel the options that the program has set.
    pub fn refresh(self, fd: RawFd, changes: Changes) {
        let before = self.inbox.state().device();
        for (index, &(level, name, mirror)) in MIRRORED.iter().enumerate() {
            if changes.bits() & 1 << index != 0 {
                self.copy(fd, level, name, mirror);
            }
        }
        let state = self.inbox.state();
        if changes.contains(Changes::NO_RECEIVE_WAIT) {
            state.set_receive_timeout(Some(Duration::from_nanos(1)));
        }
        if changes.contains(Changes::NO_SEND_WAIT) {
            state.set_send_timeout(Some(Duration::from_nanos(1)));
        }
        let wants = |reports| state.reports().intersects(reports);
        self.inbox.set(Flags::STAMP, wants(Reports::TIMESTAMPS) || state.asks_for_stamps());
        self.inbox.set(Flags::COALESCE, wants(Reports::GRO));
        self.inbox.set(Flags::LOCATE, wants(Reports::PACKET_INFO | Reports::PACKET_INFO6));
        self.inbox.set(Flags::COUNT_DROPS, wants(Reports::DROPS));
        self.update_quota();
        if self.inbox.state().device() != before {
            self.inbox.invalidate_routes();
        }
        if let Some(udp) = self.socket.udp() {
            udp.follow_options(fd, changes);
        }
    }

    fn copy(self, fd: RawFd, level: c_int, name: c_int, mirror: Mirror) {
        const TRANSMIT_TIMESTAMPS: u32 = 0b11_0000_0011;
        const SOFTWARE_TIMESTAMPS: u32 = libc::SOF_TIMESTAMPING_SOFTWARE;
        const RECEIVE_SOFTWARE: u32 = libc::SOF_TIMESTAMPING_RX_SOFTWARE;
        const RECEIVE_FILTER: u32 = 1 << 17;
        let number = || raw::get_option::<u32>(fd, level, name).unwrap_or(0);
        match mirror {
            Mirror::Number(set) => set(self.inbox.state(), number()),
            Mirror::Timeout(set) => {
                let [seconds, micros]: [u64; 2] =
                    raw::get_option(fd, level, name).unwrap_or([0; 2]);
                let nanoseconds =
                    seconds.saturating_mul(1_000_000_000).saturating_add(micros * 1000);
                set(self.inbox.state(), Some(Duration::from_nanos(nanoseconds)));
            }
            Mirror::Report(report) => {
                let mut value = number();
                if report.intersects(Reports::TIMESTAMPING | Reports::TIMESTAMPING_NEW) {
                    if value & TRANSMIT_TIMESTAMPS != 0 {
                        self.inbox.state().set_kernel_sends(true);
                    }
                    let is_withheld = value & (RECEIVE_FILTER | RECEIVE_SOFTWARE) == RECEIVE_FILTER;
                    value &= if is_withheld { 0 } else { SOFTWARE_TIMESTAMPS };
                }
                let mut reports = self.inbox.state().reports();
                reports.set(report, value != 0);
                self.inbox.state().set_reports(reports);
            }
        }
    }

    pub(crate) fn update_quota(self) {
        let buffer = self.inbox.state().receive_buffer_bytes();
        let wanted = match self.socket.kind() {
            Kind::Udp => buffer.max(settings::get().inbox_bytes),
            Kind::Rds if self.inbox.state().transport() == Some(rds::LOOPBACK) => usize::MAX,
            Kind::Rds => buffer / 2,
        };
        let before = self.inbox.quota_bytes();
        let quota = self.inbox.set_quota(wanted);
        if quota != before {
            stats::set(Counter::PortQuota, quota as u64);
            stats::add(Counter::PortQuotaAdjusted, u64::from(before != 0));
        }
    }

    /// For a program with no kernel option to set.
    pub fn set_receive_timeout(self, timeout: Option<Duration>) {
        self.inbox.state().set_receive_timeout(timeout);
    }

    /// The file status flags are shared by all holders too.
    pub fn set_nonblocking(self, on: bool) {
        self.inbox.state().set_nonblocking(on);
    }

    /// `O_ASYNC` was set or cleared.
    pub fn set_async(self, on: bool) {
        if on && self.socket.kind() == Kind::Udp {
            self.inbox.state().set_async(true);
            self.socket.service().serve();
        } else if self.inbox.state().is_async() {
            self.inbox.state().set_async(false);
            self.socket.service().stop_signaller();
        }
    }
}
