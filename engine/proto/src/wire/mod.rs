//! What endpoints say to each other, byte by byte. `docs/protocol.md` says when and why.
//!
//! Integers are big-endian. A decoder returns `None` for anything its encoder could not have
//! written, apart from trailing padding.

pub mod control;
pub mod data;
pub mod discovery;
pub mod greeting;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use self::control::Port;
use crate::datagram::{Envelope, Kind};
use crate::link::LinkKind;

pub const VERSION: u8 = 1;
const MAGIC: [u8; 4] = *b"KEEL";

/// The most listeners that one message names.
pub const MAX_LISTENERS: usize = 16;
const MAX_ENCODED_BYTES: usize = 512;

/// A value with one encoding.
pub trait Field: Sized {
    fn put<const N: usize>(&self, out: &mut Encoded<N>);
    fn take(input: &mut &[u8]) -> Option<Self>;

    fn encode(&self) -> Encoded {
        self.encode_within()
    }

    #[inline(always)]
    fn encode_within<const N: usize>(&self) -> Encoded<N> {
        let mut out = Encoded { bytes: [0; N], length: 0 };
        self.put(&mut out);
        out
    }

    fn decode(mut input: &[u8]) -> Option<Self> {
        Self::take(&mut input)
    }
}

/// A message or header, on the stack.
pub struct Encoded<const N: usize = MAX_ENCODED_BYTES> {
    bytes: [u8; N],
    length: usize,
}

impl<const N: usize> Encoded<N> {
    #[inline(always)]
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        // Every message has a bounded length. To cut one short would change what is signed.
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }
}

impl<const N: usize> std::ops::Deref for Encoded<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// Defines a struct whose encoding is its fields in order.
macro_rules! record {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $kind:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name { $($(#[$doc])* pub $field: $kind,)* }

        impl $crate::wire::Field for $name {
            #[inline(always)]
            fn put<const N: usize>(&self, out: &mut $crate::wire::Encoded<N>) {
                $(self.$field.put(out);)*
            }

            #[inline]
            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::wire::Field::take(input)?,)* })
            }
        }
    };
}

/// Defines an enum whose encoding is a tag byte and then the variant's fields in order.
macro_rules! tagged {
    ($(#[$meta:meta])* $name:ident { $(
        $(#[$doc:meta])* $tag:literal => $variant:ident $({ $($field:ident: $kind:ty),* })?,
    )* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$doc])* $variant $({ $($field: $kind),* })?,)* }

        $crate::wire::tagged!(@field $name { $($tag => $variant $({ $($field),* })?,)* });
    };
    (@field $name:ident { $($tag:literal => $variant:ident $({ $($field:ident),* })?,)* }) => {
        impl $crate::wire::Field for $name {
            #[inline(always)]
            fn put<const N: usize>(&self, out: &mut $crate::wire::Encoded<N>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        out.append(&[$tag]);
                        $($($field.put(out);)*)?
                    })*
                }
            }

            #[inline(always)]
            fn take(input: &mut &[u8]) -> Option<Self> {
                match u8::take(input)? {
                    $($tag => Some(Self::$variant $({
                        $($field: $crate::wire::Field::take(input)?),*
                    })?),)*
                    _ => None,
                }
            }
        }
    };
}
pub(crate) use record;
pub(crate) use tagged;

macro_rules! integers {
    ($($kind:ty),*) => {$(
        impl Field for $kind {
            fn put<const N: usize>(&self, out: &mut Encoded<N>) {
                out.append(&self.to_be_bytes());
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Field::take(input).map(Self::from_be_bytes)
            }
        }
    )*};
}
integers!(u8, u16, u32, u64);

tagged!(@field Kind { 1 => Udp, 2 => Rds, });

impl Field for LinkKind {
    fn put<const N: usize>(&self, out: &mut Encoded<N>) {
        out.append(match self {
            Self::Verbs => &[1],
            Self::Tcp => &[2],
            Self::Shm => unreachable!("shared memory has no listeners"),
        });
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        [Self::Verbs, Self::Tcp].get(usize::from(u8::take(input)?.checked_sub(1)?)).copied()
    }
}

impl<const LENGTH: usize> Field for [u8; LENGTH] {
    fn put<const N: usize>(&self, out: &mut Encoded<N>) {
        out.append(self);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let (bytes, rest) = input.split_first_chunk()?;
        *input = rest;
        Some(*bytes)
    }
}

impl Field for bool {
    fn put<const N: usize>(&self, out: &mut Encoded<N>) {
        u8::from(*self).put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        u8::take(input).filter(|byte| *byte <= 1).map(|byte| byte == 1)
    }
}

impl Field for IpAddr {
    fn put<const N: usize>(&self, out: &mut Encoded<N>) {
        match self {
            Self::V4(address) => (4u8, address.octets()).put(out),
            Self::V6(address) => (6u8, address.octets()).put(out),
        }
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let address: Self = match u8::take(input)? {
            4 => Ipv4Addr::from(<[u8; 4]>::take(input)?).into(),
            6 => Ipv6Addr::from(<[u8; 16]>::take(input)?).into(),
            _ => return None,
        };
        // A mapped address would slip past checks made on its IPv4 spelling.
        let is_concrete = !address.is_unspecified() && !address.is_multicast();
        (is_concrete && address == address.to_canonical()).then_some(address)
    }
}

impl Field for SocketAddr {
    fn put<const N: usize>(&self, out: &mut Encoded<N>) {
        (self.ip(), self.port()).put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        <(IpAddr, u16)>::take(input).map(Self::from)
    }
}

impl<A: Field, B: Field> Field for (A, B) {
    fn put<const N: usize>(&self, out: &mut Encoded<N>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some((A::take(input)?, B::take(input)?))
    }
}

record! {
    /// Where an endpoint accepts channels.
    #[derive(Copy)]
    Listener {
        link: LinkKind,
        address: SocketAddr,
    }
}

impl Field for Vec<Listener> {
    fn put<const N: usize>(&self, out: &mut Encoded<N>) {
        let listeners = &self[..self.len().min(MAX_LISTENERS)];
        (listeners.len() as u8).put(out);
        listeners.iter().for_each(|listener| listener.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let count = usize::from(u8::take(input)?);
        (count <= MAX_LISTENERS).then(|| (0..count).map(|_| Listener::take(input)).collect())?
    }
}

record! {
    /// The two sockets of a flow.
    #[derive(Copy, PartialOrd, Ord)]
    FlowAddrs {
        kind: Kind,
        source: SocketAddr,
        destination: SocketAddr,
    }
}

impl FlowAddrs {
    #[inline]
    pub fn of(envelope: &Envelope) -> Self {
        Self { kind: envelope.kind, source: envelope.source, destination: envelope.destination }
    }

    #[inline]
    pub fn envelope(self, tos: u8, ttl: u8) -> Envelope {
        Envelope { kind: self.kind, source: self.source, destination: self.destination, tos, ttl }
    }

    pub(crate) fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source, ..self }
    }

    /// An envelope with Linux's default header fields.
    pub fn plain_envelope(self) -> Envelope {
        self.envelope(0, 64)
    }

    /// RDS messages to port 0 are answered by the host itself.
    pub(crate) fn is_ping(self) -> bool {
        self.kind == Kind::Rds && self.destination.port() == 0
    }

    #[inline]
    pub(crate) fn port(self) -> Port {
        Port { kind: self.kind, number: self.destination.port() }
    }
}

record! {
    /// What one endpoint gives another to know it by. Only those two ever see it.
    #[derive(Copy, Default)]
    Ticket {
        name: u64,
        /// Only the issuer can work this out from the name, so it shows who accepted a channel.
        tag: u64,
    }
}

/// The magic number and version that begin discovery messages and greetings in every version.
fn put_preamble(out: &mut Encoded) {
    (MAGIC, VERSION).put(out);
}

/// Returns the sender's version.
fn take_preamble(input: &mut &[u8]) -> Option<u8> {
    let (magic, version) = <([u8; 4], u8)>::take(input)?;
    (magic == MAGIC).then_some(version)
}
