//! Records as addresses.

use std::net::{Ipv6Addr, SocketAddr};

use keelgram_proto::Envelope;
use keelgram_sys::sockaddr;

use crate::RecordFlags;
use crate::layout::Record;
use crate::queue::Slot;

impl Record {
    /// This record's slot, without the control messages.
    #[inline(always)]
    pub fn payload(&self, slot: Slot) -> Slot {
        if !self.flags.contains(RecordFlags::ABSORBED) {
            return slot;
        }
        Slot { bytes: slot.bytes.saturating_sub(self.control_bytes.into()), ..slot }
    }

    #[inline]
    pub fn new(envelope: &Envelope, interface: u32) -> Self {
        Self {
            source_ip: sockaddr::octets(envelope.source.ip()),
            destination_ip: sockaddr::octets(envelope.destination.ip()),
            source_port: envelope.source.port(),
            destination_port: envelope.destination.port(),
            tos: envelope.tos,
            ttl: envelope.ttl,
            interface,
            ..Self::default()
        }
    }

    #[inline]
    pub fn source(&self) -> SocketAddr {
        sockaddr::scoped(sockaddr::from_octets(self.source_ip), self.source_port, self.interface)
    }

    /// Writes the source as a program's `sockaddr`, and returns its whole length.
    #[inline(always)]
    pub fn encode_source(&self, is_for_v6: bool, room: &mut [u8]) -> usize {
        let ip = Ipv6Addr::from(self.source_ip);
        // `to_ipv4_mapped` would go byte by byte.
        if !is_for_v6 && ip.to_bits() >> 32 == 0xffff {
            return sockaddr::encode_v4(
                (ip.to_bits() as u32).to_be_bytes(),
                self.source_port,
                room,
            );
        }
        let scope = if ip.is_unicast_link_local() { self.interface } else { 0 };
        sockaddr::encode_v6(&self.source_ip, self.source_port, scope, room)
    }

    #[inline]
    pub fn destination(&self) -> SocketAddr {
        let ip = sockaddr::from_octets(self.destination_ip);
        sockaddr::scoped(ip, self.destination_port, self.interface)
    }
}
