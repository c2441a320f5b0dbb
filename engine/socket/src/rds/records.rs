//! The records of the `RDS_INFO` tables, as in `linux/rds.h`. Addresses and ports are in network order.

use std::net::IpAddr;

use keelgram_sys::sockaddr;
use zerocopy::{Immutable, IntoBytes};

/// What differs between the IPv4 tables and those that show every address.
pub(super) trait Family {
    type Address: IntoBytes + Immutable + Copy;
    /// Some records end with this only for IPv4.
    type Tos: IntoBytes + Immutable + Default;

    fn shows(address: IpAddr) -> bool;
    fn address(address: Option<IpAddr>) -> Self::Address;
}

pub(super) struct V4;
pub(super) struct V6;

impl Family for V4 {
    type Address = [u8; 4];
    type Tos = u8;

    fn shows(address: IpAddr) -> bool {
        address.is_ipv4()
    }

    fn address(address: Option<IpAddr>) -> [u8; 4] {
        let [.., a, b, c, d] = V6::address(address);
        [a, b, c, d]
    }
}

impl Family for V6 {
    type Address = [u8; 16];
    type Tos = ();

    fn shows(_: IpAddr) -> bool {
        true
    }

    fn address(address: Option<IpAddr>) -> [u8; 16] {
        address.map_or([0; 16], sockaddr::octets)
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct CounterRecord {
    pub name: [u8; 32],
    pub value: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct ConnectionRecord<F: Family> {
    pub next_sent: u64,
    pub next_received: u64,
    pub addresses: [F::Address; 2],
    pub transport: [u8; 16],
    pub flags: u8,
    pub tos: F::Tos,
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct MessageRecord<F: Family> {
    pub sequence: u64,
    pub bytes: u32,
    pub addresses: [F::Address; 2],
    pub ports: [[u8; 2]; 2],
    pub flags: u8,
    pub tos: u8,
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct SocketRecord<F: Family> {
    pub send_bytes: u32,
    pub addresses: [F::Address; 2],
    pub ports: [[u8; 2]; 2],
    pub receive_bytes: u32,
    pub inode: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct TcpRecord<F: Family> {
    pub local: F::Address,
    pub local_port: [u8; 2],
    pub peer: F::Address,
    pub peer_port: [u8; 2],
    pub header_bytes_due: u64,
    pub payload_bytes_due: u64,
    pub last_sent: u32,
    pub last_expected_ack: u32,
    pub last_seen_ack: u32,
    pub tos: F::Tos,
}

const _: () = {
    assert!(size_of::<ConnectionRecord<V4>>() == 42 && size_of::<ConnectionRecord<V6>>() == 65);
    assert!(size_of::<MessageRecord<V4>>() == 26 && size_of::<MessageRecord<V6>>() == 50);
    assert!(size_of::<SocketRecord<V4>>() == 28 && size_of::<SocketRecord<V6>>() == 52);
    assert!(size_of::<TcpRecord<V4>>() == 41 && size_of::<TcpRecord<V6>>() == 64);
};
