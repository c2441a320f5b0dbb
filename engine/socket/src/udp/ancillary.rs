//! UDP's control messages: what a receive reports, and what a send may ask for.

use std::cell::Cell;
use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr};

use keelgram_shm::{Record, RecordFlags, Reports, Store};
use keelgram_sys::clock::Tick;
use keelgram_sys::cmsg::{ControlWriter, control_messages};
use keelgram_sys::raw::Received;
use keelgram_sys::{clock, route, sockaddr};
use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use zerocopy::{FromBytes, IntoBytes};

/// Writes the messages in the set `reports`, in the kernel's order.
#[inline(never)]
pub fn write_reports(reports: Reports, record: &Record, room: &mut [u8], received: &mut Received) {
    let wants = |report| reports.contains(report);
    let mut out = ControlWriter { room, received };
    let time = if record.arrived_at == 0 { clock::wall_time() } else { record.arrived_at };
    let (seconds, nanoseconds) = (time / 1_000_000_000, time % 1_000_000_000);
    let stamps = [
        (Reports::TIMESTAMP_NS_NEW, libc::SO_TIMESTAMPNS_NEW, nanoseconds),
        (Reports::TIMESTAMP_NS, libc::SO_TIMESTAMPNS, nanoseconds),
        (Reports::TIMESTAMP_NEW, libc::SO_TIMESTAMP_NEW, nanoseconds / 1000),
        (Reports::TIMESTAMP, libc::SO_TIMESTAMP, nanoseconds / 1000),
    ];
    if let Some((_, kind, fraction)) = stamps.into_iter().find(|stamp| wants(stamp.0)) {
        out.put(SOL_SOCKET, kind, &[seconds, fraction]);
    }
    if wants(Reports::TIMESTAMPING) {
        let is_new = wants(Reports::TIMESTAMPING_NEW);
        let kind = if is_new { libc::SO_TIMESTAMPING_NEW } else { libc::SO_TIMESTAMPING };
        out.put(SOL_SOCKET, kind, &[seconds, nanoseconds, 0, 0, 0, 0]);
    }
    if wants(Reports::DROPS) && record.drops != 0 {
        out.put(SOL_SOCKET, libc::SO_RXQ_OVFL, &record.drops);
    }
    let mut report = |report, level, kind, data: &[u8]| {
        if wants(report) {
            out.put(level, kind, data);
        }
    };
    let number = |value: u16| c_int::from(value).to_ne_bytes();
    if record.segment_bytes != 0 {
        report(Reports::GRO, SOL_UDP, libc::UDP_GRO, &number(record.segment_bytes));
    }
    // For IPv4, Linux notes the interface and the local address on arrival or not at all.
    let is_located = record.flags.contains(RecordFlags::LOCATED) || record.destination().is_ipv6();
    let if_located = |word: [u8; 4]| if is_located { word } else { [0; 4] };
    let interface = if_located(record.interface.to_ne_bytes());
    let info6 = [record.destination_ip.as_slice(), &interface].concat();
    report(Reports::PACKET_INFO6, SOL_IPV6, libc::IPV6_PKTINFO, &info6);
    let mut name = [0; sockaddr::V6_BYTES];
    let name_bytes = sockaddr::encode(record.destination(), &mut name);
    let (ttl, name) = (number(record.ttl.into()), &name[..name_bytes]);
    if let IpAddr::V4(ip) = record.destination().ip() {
        report(
            Reports::PACKET_INFO,
            SOL_IP,
            libc::IP_PKTINFO,
            [interface, if_located(own_address(record, ip).octets()), ip.octets()].as_bytes(),
        );
        report(Reports::TTL, SOL_IP, libc::IP_TTL, &ttl);
        report(Reports::TOS, SOL_IP, libc::IP_TOS, &[record.tos]);
        report(Reports::ORIGINAL_DESTINATION, SOL_IP, libc::IP_ORIGDSTADDR, name);
    } else {
        report(Reports::HOP_LIMIT, SOL_IPV6, libc::IPV6_HOPLIMIT, &ttl);
        report(Reports::TRAFFIC_CLASS, SOL_IPV6, libc::IPV6_TCLASS, &number(record.tos.into()));
        report(Reports::OLD_PACKET_INFO6, SOL_IPV6, libc::IPV6_2292PKTINFO, &info6);
        report(Reports::OLD_HOP_LIMIT, SOL_IPV6, libc::IPV6_2292HOPLIMIT, &ttl);
        report(Reports::ORIGINAL_DESTINATION6, SOL_IPV6, libc::IPV6_ORIGDSTADDR, name);
    }
}

/// The address from which Linux would answer. For a group that takes a look at the routing table.
fn own_address(record: &Record, destination: Ipv4Addr) -> Ipv4Addr {
    thread_local! {
        /// The last source that was looked up, when that was, and the answer.
        static LAST: Cell<Option<(IpAddr, Tick, Ipv4Addr)>> = const { Cell::new(None) };
    }
    if !record.flags.contains(RecordFlags::GROUP) {
        return destination;
    }
    let (source, now) = (record.source().ip(), Tick::now());
    let known =
        LAST.get().filter(|(known, at, _)| *known == source && now.since(*at) < route::TABLE_LIFE);
    known.map(|(_, _, own)| own).unwrap_or_else(|| {
        let own = match route::lookup(None, source, 0).map(|route| route.source) {
            Ok(IpAddr::V4(own)) => own,
            _ => Ipv4Addr::UNSPECIFIED,
        };
        LAST.set(Some((source, now, own)));
        own
    })
}

/// Makes the `SO_RXQ_OVFL` of a datagram from the kernel count the inbox's losses too.
#[cold]
pub fn add_routed_drops(inbox: &Store, room: &mut [u8], received: &mut Received) {
    let is_count =
        |message: &(c_int, c_int, &[u8])| (message.0, message.1) == (SOL_SOCKET, libc::SO_RXQ_OVFL);
    let found = control_messages(&room[..received.control_bytes]).flatten().find(is_count);
    match found
        .map(|(_, _, data)| (data.as_ptr().addr() - room.as_ptr().addr(), data.first_chunk()))
    {
        Some((at, Some(&count))) => {
            // The kernel counts the copies that a member discards as drops.
            if !inbox.state().has_subscribed() {
                inbox.note_kernel_drops(u32::from_ne_bytes(count));
            }
            room[at..at + count.len()].copy_from_slice(&inbox.all_drops().to_ne_bytes());
        }
        None if inbox.all_drops() != 0 => {
            ControlWriter { room, received }.put(SOL_SOCKET, libc::SO_RXQ_OVFL, &inbox.all_drops());
        }
        _ => {}
    }
}

/// What the control messages of one send change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    pub source: Option<IpAddr>,
    pub device: Option<u32>,
    pub tos: Option<u8>,
    pub ttl: Option<u8>,
    pub segment_bytes: Option<u16>,
    pub forbids_fragments: bool,
}

impl Overrides {
    /// `None` if the kernel must judge: a message is malformed, or asks for what only it can do.
    pub fn parse(control: &[u8], is_v4: bool) -> Option<Self> {
        let mut found = Self::default();
        for message in control_messages(control) {
            let (level, kind, data) = message?;
            let number = || c_int::read_from_bytes(data).ok();
            match (level, kind, is_v4) {
                (SOL_UDP, libc::UDP_SEGMENT, _) => {
                    found.segment_bytes = Some(u16::read_from_bytes(data).ok()?)
                }
                (SOL_IP, libc::IP_PKTINFO, true) => {
                    let [device, source, _] = <[[u8; 4]; 3]>::read_from_bytes(data).ok()?;
                    found.set_origin(source.into(), device);
                }
                (SOL_IPV6, libc::IPV6_PKTINFO, _) => {
                    let (source, rest) = <[u8; 16]>::read_from_prefix(data).ok()?;
                    let source = sockaddr::from_octets(source);
                    (source.is_ipv4() == is_v4).then_some(())?;
                    found.set_origin(source, *rest.first_chunk()?);
                }
                (SOL_IP, libc::IP_TOS, true) if data.len() == 1 => found.tos = Some(data[0]),
                (SOL_IPV6, libc::IPV6_TCLASS | libc::IPV6_HOPLIMIT, false)
                    if number() == Some(-1) => {}
                (SOL_IP, libc::IP_TOS, true) | (SOL_IPV6, libc::IPV6_TCLASS, false) => {
                    found.tos = Some(number()?.try_into().ok()?);
                }
                (SOL_IP, libc::IP_TTL, true) | (SOL_IPV6, libc::IPV6_HOPLIMIT, false) => {
                    found.ttl = Some(number()?.try_into().ok().filter(|&ttl| ttl != 0)?);
                }
                (SOL_IPV6, libc::IPV6_DONTFRAG, false) => {
                    found.forbids_fragments = number().filter(|it| matches!(it, 0 | 1))? == 1;
                }
                (SOL_SOCKET | SOL_UDP, _, _) | (SOL_IP, _, true) | (SOL_IPV6, _, false) => {
                    return None;
                }
                _ => {}
            }
        }
        Some(found)
    }

    fn set_origin(&mut self, source: IpAddr, device: [u8; 4]) {
        self.source = Some(source).filter(|ip| !ip.is_unspecified());
        self.device = Some(u32::from_ne_bytes(device)).filter(|&device| device != 0);
    }
}
