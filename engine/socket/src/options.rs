//! Copying the kernel socket's options to the inbox, where all holders and senders see them.

use std::ffi::c_int;
use std::os::fd::RawFd;

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::Kind;
use keelgram_shm::{Flag, Opt};
use keelgram_sys::raw;

use crate::Socket;

/// A control message that the program asked to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    Timestamp,
    TimestampNew,
    TimestampNs,
    TimestampNsNew,
    Timestamping,
    Gro,
    PacketInfo,
    Ttl,
    Tos,
    OriginalDestination,
    PacketInfo6,
    HopLimit,
    TrafficClass,
    OldPacketInfo6,
    OldHopLimit,
    OriginalDestination6,
    Drops,
    TimestampingNew,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mirror {
    Number(Opt),
    Timeout(Opt),
    Report(Report),
}

/// The reports of a datagram's time.
const TIMESTAMPS: u64 = 0b1_1111;
/// With any of these, Linux does not keep the time for `SIOCGSTAMP`.
pub(crate) const INSTEAD_OF_STAMP: u64 = TIMESTAMPS | 1 << Report::Drops as u8;
/// The first rows of `MIRRORED`.
const TIMESTAMP_OPTIONS: u64 = 0b11_1111;
const SO_RCVPRIORITY: c_int = 82;

/// The kernel options that routed datagrams obey.
const MIRRORED: [(c_int, c_int, Mirror); 36] = {
    use libc::*;
    [
        (SOL_SOCKET, SO_TIMESTAMP, Mirror::Report(Report::Timestamp)),
        (SOL_SOCKET, SO_TIMESTAMP_NEW, Mirror::Report(Report::TimestampNew)),
        (SOL_SOCKET, SO_TIMESTAMPNS, Mirror::Report(Report::TimestampNs)),
        (SOL_SOCKET, SO_TIMESTAMPNS_NEW, Mirror::Report(Report::TimestampNsNew)),
        (SOL_SOCKET, SO_TIMESTAMPING, Mirror::Report(Report::Timestamping)),
        (SOL_SOCKET, SO_TIMESTAMPING_NEW, Mirror::Report(Report::TimestampingNew)),
        (SOL_SOCKET, SO_REUSEPORT, Mirror::Number(Opt::ReusesPort)),
        (SOL_SOCKET, SO_RCVBUF, Mirror::Number(Opt::ReceiveBuffer)),
        (SOL_SOCKET, SO_SNDBUF, Mirror::Number(Opt::SendBuffer)),
        (SOL_SOCKET, SO_RCVTIMEO, Mirror::Timeout(Opt::ReceiveTimeout)),
        (SOL_SOCKET, SO_SNDTIMEO, Mirror::Timeout(Opt::SendTimeout)),
        (SOL_SOCKET, SO_BINDTOIFINDEX, Mirror::Number(Opt::Device)),
        (SOL_UDP, UDP_CORK, Mirror::Number(Opt::Cork)),
        (SOL_UDP, UDP_SEGMENT, Mirror::Number(Opt::Segment)),
        (SOL_UDP, UDP_GRO, Mirror::Report(Report::Gro)),
        (SOL_IP, IP_TOS, Mirror::Number(Opt::Tos)),
        (SOL_IP, IP_TTL, Mirror::Number(Opt::Ttl)),
        (SOL_IP, IP_MTU_DISCOVER, Mirror::Number(Opt::MtuDiscovery)),
        (SOL_IP, IP_RECVERR, Mirror::Number(Opt::RecvErr)),
        (SOL_IP, IP_PKTINFO, Mirror::Report(Report::PacketInfo)),
        (SOL_IP, IP_RECVTTL, Mirror::Report(Report::Ttl)),
        (SOL_IP, IP_RECVTOS, Mirror::Report(Report::Tos)),
        (SOL_IP, IP_RECVORIGDSTADDR, Mirror::Report(Report::OriginalDestination)),
        (SOL_IPV6, IPV6_V6ONLY, Mirror::Number(Opt::V6Only)),
        (SOL_IPV6, IPV6_TCLASS, Mirror::Number(Opt::TrafficClass)),
        (SOL_IPV6, IPV6_UNICAST_HOPS, Mirror::Number(Opt::Hops)),
        (SOL_IPV6, IPV6_MTU_DISCOVER, Mirror::Number(Opt::MtuDiscovery6)),
        (SOL_IPV6, IPV6_DONTFRAG, Mirror::Number(Opt::DontFragment)),
        (SOL_IPV6, IPV6_RECVERR, Mirror::Number(Opt::RecvErr6)),
        (SOL_IPV6, IPV6_RECVPKTINFO, Mirror::Report(Report::PacketInfo6)),
        (SOL_IPV6, IPV6_RECVHOPLIMIT, Mirror::Report(Report::HopLimit)),
        (SOL_IPV6, IPV6_RECVTCLASS, Mirror::Report(Report::TrafficClass)),
        (SOL_IPV6, IPV6_2292PKTINFO, Mirror::Report(Report::OldPacketInfo6)),
        (SOL_IPV6, IPV6_2292HOPLIMIT, Mirror::Report(Report::OldHopLimit)),
        (SOL_IPV6, IPV6_RECVORIGDSTADDR, Mirror::Report(Report::OriginalDestination6)),
        (SOL_SOCKET, SO_RXQ_OVFL, Mirror::Report(Report::Drops)),
    ]
};

/// Options that may differ from their defaults, and so must be read from the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes(pub u64);

impl Changes {
    pub const UNKNOWN: Self = Self((1 << MIRRORED.len()) - 1);
    pub(crate) const OWN_MTU: Self = Self(1 << 56);
    /// A timeout was negative, which Linux reads back as none and obeys as no wait at all.
    const NO_RECEIVE_WAIT: Self = Self(1 << 57);
    const NO_SEND_WAIT: Self = Self(1 << 58);
    pub(crate) const STEERED: Self = Self(1 << 59);
    pub const UNSEEN_READER: Self = Self(1 << 60);
    pub const READ_SHUT: Self = Self(1 << 61);
    /// The socket has a filter or the like, which only the kernel can apply.
    pub const KERNEL_RECEIVES: Self = Self(1 << 62);
    pub const KERNEL_SENDS: Self = Self(1 << 63);

    /// What a successful `setsockopt` changed.
    pub fn by_setting(level: c_int, name: c_int, value: &[u8]) -> Self {
        use libc::*;
        let is_on = value.iter().take(size_of::<c_int>()).any(|&byte| byte != 0);
        let is_negative = value.first_chunk().is_some_and(|&it| i64::from_ne_bytes(it) < 0);
        Self::by_option(level, name).with(match (level, name) {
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
        let name = match (level, name) {
            (SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF) => {
                return Self::KERNEL_RECEIVES.with(Self::STEERED);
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
            ) => return Self(TIMESTAMP_OPTIONS),
            (SOL_SOCKET, SO_RCVBUFFORCE) => SO_RCVBUF,
            (SOL_SOCKET, SO_SNDBUFFORCE) => SO_SNDBUF,
            (SOL_SOCKET, SO_RCVTIMEO_NEW) => SO_RCVTIMEO,
            (SOL_SOCKET, SO_SNDTIMEO_NEW) => SO_SNDTIMEO,
            (SOL_SOCKET, SO_BINDTODEVICE) => SO_BINDTOIFINDEX,
            _ => name,
        };
        let index = MIRRORED.iter().position(|option| (option.0, option.1) == (level, name));
        Self(index.map_or(0, |index| 1 << index))
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// These changes, and then `later` ones, whose timeouts replace the earlier.
    pub fn followed_by(self, later: Self) -> Self {
        let timeouts =
            [(libc::SO_RCVTIMEO, Self::NO_RECEIVE_WAIT), (libc::SO_SNDTIMEO, Self::NO_SEND_WAIT)];
        let is_replaced = |it: &(c_int, Self)| later.has(Self::by_option(libc::SOL_SOCKET, it.0));
        let kept = timeouts.into_iter().filter(is_replaced).fold(self.0, |bits, it| bits & !it.1.0);
        Self(kept).with(later)
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl Socket {
    /// Reads from the kernel the options that the program has set.
    pub fn refresh_options(self: &std::sync::Arc<Self>, fd: RawFd, changes: Changes) {
        let before = self.inbox.option(Opt::Device);
        for (index, &(level, name, mirror)) in MIRRORED.iter().enumerate() {
            if changes.0 & 1 << index != 0 {
                self.mirror(fd, level, name, mirror);
            }
        }
        for (change, timeout) in [
            (Changes::NO_RECEIVE_WAIT, Opt::ReceiveTimeout),
            (Changes::NO_SEND_WAIT, Opt::SendTimeout),
        ] {
            if changes.has(change) {
                self.inbox.set_option(timeout, 1u64);
            }
        }
        let reports = self.inbox.option(Opt::Reports);
        self.inbox.set(Flag::Stamp, reports & TIMESTAMPS != 0 || self.inbox.is(Opt::AsksForStamps));
        let wants = |report: Report| reports & 1 << report as u8 != 0;
        self.inbox.set(Flag::Coalesce, wants(Report::Gro));
        self.inbox.set(Flag::Locate, wants(Report::PacketInfo) || wants(Report::PacketInfo6));
        self.inbox.set(Flag::CountDrops, wants(Report::Drops));
        self.update_quota();
        if self.inbox.option(Opt::Device) != before {
            self.inbox.unsettle_routes();
        }
        if self.kind() == Kind::Udp {
            self.follow_udp_options(fd, changes);
        }
    }

    fn mirror(&self, fd: RawFd, level: c_int, name: c_int, mirror: Mirror) {
        const TRANSMIT_TIMESTAMPS: u32 = 0b11_0000_0011;
        const SOFTWARE_TIMESTAMPS: u32 = libc::SOF_TIMESTAMPING_SOFTWARE;
        const RECEIVE_SOFTWARE: u32 = libc::SOF_TIMESTAMPING_RX_SOFTWARE;
        const RECEIVE_FILTER: u32 = 1 << 17;
        let number = || raw::get_option::<u32>(fd, level, name).unwrap_or(0);
        match mirror {
            Mirror::Number(option) => self.inbox.set_option(option, number()),
            Mirror::Timeout(option) => {
                let [seconds, micros]: [u64; 2] =
                    raw::get_option(fd, level, name).unwrap_or([0; 2]);
                let nanoseconds =
                    seconds.saturating_mul(1_000_000_000).saturating_add(micros * 1000);
                self.inbox.set_option(option, nanoseconds);
            }
            Mirror::Report(report) => {
                let mut value = number();
                if matches!(report, Report::Timestamping | Report::TimestampingNew) {
                    if value & TRANSMIT_TIMESTAMPS != 0 {
                        self.inbox.set_option(Opt::KernelSends, true);
                    }
                    let is_withheld = value & (RECEIVE_FILTER | RECEIVE_SOFTWARE) == RECEIVE_FILTER;
                    value &= if is_withheld { 0 } else { SOFTWARE_TIMESTAMPS };
                }
                let others = self.inbox.option(Opt::Reports) & !(1 << report as u8);
                self.inbox.set_option(Opt::Reports, others | u64::from(value != 0) << report as u8);
            }
        }
    }

    pub(crate) fn update_quota(&self) {
        let buffer = self.inbox.option(Opt::ReceiveBuffer) as usize;
        let wanted = match self.kind() {
            Kind::Udp => buffer.max(settings::get().inbox_bytes),
            Kind::Rds if self.inbox.transport() == Some(super::rds::LOOPBACK) => usize::MAX,
            Kind::Rds => buffer / 2,
        };
        let before = self.inbox.quota_bytes();
        let quota = self.inbox.set_quota(wanted);
        if quota != before {
            stats::set(Counter::PortQuota, quota as u64);
            stats::add(Counter::PortQuotaAdjusted, u64::from(before != 0));
        }
    }

    pub fn set_option(&self, option: Opt, value: u64) {
        self.inbox.set_option(option, value);
    }

    /// The file status flags are shared by all holders too.
    pub fn set_nonblocking(&self, on: bool) {
        self.inbox.set_option(Opt::Nonblocking, on);
    }

    #[inline]
    pub fn is_nonblocking(&self) -> bool {
        self.inbox.is(Opt::Nonblocking)
    }
}
