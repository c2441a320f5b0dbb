//! Moving routed datagrams from an inbox to its own kernel socket, with the sources that they had.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;
use keelgram_proto::{Envelope, Kind, Loss};
use keelgram_shm::{Inbox, Record};
use keelgram_sys::{Errno, Result, diag, fd, raw, route, sockaddr, throttled};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, ipproto};
use zerocopy::IntoBytes;

use crate::Runtime;
use crate::udp::kernel::send_as;
use crate::udp::send::Plan;

const UDP_HEADER_BYTES: usize = 8;

/// Takes what is queued now.
pub(super) fn hand_to_kernel(runtime: &Runtime, inbox: &Inbox) {
    let port = inbox.names().local.map(|name| name.port());
    for _ in 0..inbox.queue().depth().datagrams {
        let Some(slot) = inbox.queue().front() else { return };
        let Ok(record) = inbox.record(slot) else { return };
        let mut payload = vec![0; record.payload(slot).bytes];
        inbox.copy_payload(slot, &mut [IoSliceMut::new(&mut payload)]);
        if !inbox.queue().take(slot) {
            continue;
        }
        inbox.make_room();
        // Whoever wrote the record must not have this process send it anywhere else.
        let destination = record.destination();
        let is_ours = Some(destination.port()) == port
            && route::local_interface(destination.ip(), sockaddr::scope(destination)).is_some();
        if !is_ours
            || segments(&record, &payload).try_for_each(|it| send(runtime, &record, it)).is_err()
        {
            let reason = Counter::from(Loss::ReaderUnseen);
            stats::add(reason, 1);
            inbox.note_drops(1);
            let source = record.source();
            throttled!(warn, "{}: from {source}. {}", reason.name(), reason.help());
        }
    }
}

/// The datagrams that are joined in one record.
pub(crate) fn segments<'a>(
    record: &Record,
    payload: &'a [u8],
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let bytes = if record.segment_bytes == 0 { usize::MAX } else { record.segment_bytes.into() };
    payload.chunks(bytes).chain(payload.is_empty().then_some(payload))
}

/// Sends from the source socket if this process has it, or else from a stand-in if its port is free,
/// or else as a raw packet if that is allowed.
fn send(runtime: &Runtime, record: &Record, payload: &[u8]) -> Result<()> {
    let (source, destination) = (record.source(), record.destination());
    let envelope =
        Envelope { kind: Kind::Udp, source, destination, tos: record.tos, ttl: record.ttl };
    let found = diag::udp_receiver(destination, source, record.interface).ok().flatten();
    let is_source = |name: SocketAddr| name.port() == source.port();
    let own = found.and_then(|it| runtime.registry().by_cookie(it.cookie));
    if let Some(own) = own.filter(|it| it.names().local.is_some_and(is_source))
        && own.kernel().send(&envelope, payload).is_ok()
    {
        return Ok(());
    }
    send_from_stand_in(&envelope, payload).or_else(|_| send_raw(&envelope, payload))
}

fn open(address: SocketAddr, kind: SocketType, protocol: Protocol) -> Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    fd::despite_limit(|| {
        rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(protocol))
    })
}

fn send_from_stand_in(envelope: &Envelope, payload: &[u8]) -> Result<()> {
    let socket = open(envelope.source, SocketType::DGRAM, ipproto::UDP)?;
    rustix::net::bind(&socket, &envelope.source)?;
    send_as(socket.as_raw_fd(), &Plan::of(envelope), &[IoSlice::new(payload)])
}

fn send_raw(envelope: &Envelope, payload: &[u8]) -> Result<()> {
    const CHECKSUM_AT: i32 = 6;
    let Envelope { source, mut destination, .. } = *envelope;
    let socket = open(source, SocketType::RAW, ipproto::UDP)?;
    let set = |level, name, value: i32| raw::set_option(socket.as_raw_fd(), level, name, &value);
    // The source may be another host. IPv4 needs no checksum.
    if source.is_ipv4() {
        set(libc::SOL_IP, libc::IP_TRANSPARENT, 1)?;
    } else {
        set(libc::SOL_IPV6, libc::IPV6_TRANSPARENT, 1)?;
        set(libc::SOL_IPV6, libc::IPV6_CHECKSUM, CHECKSUM_AT)?;
    }
    let length = u16::try_from(UDP_HEADER_BYTES + payload.len()).or(Err(Errno::MSGSIZE))?;
    let header = [source.port(), destination.port(), length, 0].map(u16::to_be);
    destination.set_port(0);
    let parts = [IoSlice::new(header.as_bytes()), IoSlice::new(payload)];
    send_as(socket.as_raw_fd(), &Plan::of(&Envelope { destination, ..*envelope }), &parts)
}
