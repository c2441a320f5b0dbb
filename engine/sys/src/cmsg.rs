//! Control messages, read and written as Linux does.

use std::ffi::c_int;
use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::raw::Received;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: usize,
    level: c_int,
    kind: c_int,
}

const HEADER_BYTES: usize = size_of::<Header>();

/// Each message's level, type and data, or `None` for a malformed one.
pub fn control_messages(mut bytes: &[u8]) -> impl Iterator<Item = Option<(c_int, c_int, &[u8])>> {
    std::iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let data = bytes.get(HEADER_BYTES..header.length);
        let rest =
            data.and_then(|_| bytes.get(header.length.next_multiple_of(size_of::<usize>())..));
        bytes = rest.unwrap_or_default();
        Some(data.map(|data| (header.level, header.kind, data)))
    })
}

pub struct ControlWriter<'a> {
    pub room: &'a mut [u8],
    pub received: &'a mut Received,
}

impl ControlWriter<'_> {
    /// A message that does not fit is cut, and flagged.
    pub fn put(&mut self, level: c_int, kind: c_int, data: &(impl IntoBytes + Immutable + ?Sized)) {
        let (data, room) = (data.as_bytes(), &mut self.room[self.received.control_bytes..]);
        let whole = HEADER_BYTES + data.len();
        if room.len() < whole {
            self.received.flags |= libc::MSG_CTRUNC;
        }
        let length = whole.min(room.len());
        if length >= HEADER_BYTES {
            room[..HEADER_BYTES].copy_from_slice(Header { length, level, kind }.as_bytes());
            room[HEADER_BYTES..length].copy_from_slice(&data[..length - HEADER_BYTES]);
            self.received.control_bytes +=
                whole.next_multiple_of(size_of::<usize>()).min(room.len());
        }
    }

    /// Chooses the address that a datagram leaves from, and its interface unless that is 0.
    pub fn put_source(&mut self, source: IpAddr, interface: u32) {
        let interface = interface.to_ne_bytes();
        match source {
            IpAddr::V4(ip) => {
                self.put(libc::SOL_IP, libc::IP_PKTINFO, &[interface, ip.octets(), [0; 4]])
            }
            IpAddr::V6(ip) => {
                let [a, b, c, d]: [[u8; 4]; 4] = zerocopy::transmute!(ip.octets());
                self.put(libc::SOL_IPV6, libc::IPV6_PKTINFO, &[a, b, c, d, interface])
            }
        }
    }
}
