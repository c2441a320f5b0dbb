//! What every holder of a socket must agree on: its names, its options and its stage of life.
//!
//! To add an option, give it a row in `fields!`, in a word that is unused or spare.

use std::marker::PhantomData;
use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use keelgram_sys::sockaddr;
use zerocopy::FromBytes;

use crate::Reports;

const MAX_READS: usize = 64;

/// IPv4 is never mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Names {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

/// Declares the fields, each at the offset that the format gives it. One that names a setter gets
/// that, and a getter of its own name.
macro_rules! fields {
    ($($(#[$doc:meta])* $offset:literal => $name:ident: $stored:ty $(, $set:ident($type:ty))?;)*) => {
        #[derive(FromBytes)]
        #[repr(C, align(128))]
        pub struct SocketState {
            $($(#[$doc])* $name: $stored,)*
        }

        const _: () = { $(assert!(offset_of!(SocketState, $name) == $offset);)* };

        impl SocketState {$($(
            #[inline(always)]
            pub fn $name(&self) -> $type {
                Value::from_word(self.$name.word.load(Relaxed))
            }

            pub fn $set(&self, value: $type) {
                self.$name.word.store(value.to_word(), Relaxed);
                self.revise();
            }
        )?)*}
    };
}

fields! {
    /// Which copy of `names` is current. The other is written first, so a reader never waits.
    0 => names_version: AtomicU64;
    8 => names: [[AtomicU64; 6]; 2];
    104 => is_nonblocking: Field<bool>, set_nonblocking(bool);
    112 => receive_timeout: Field<Option<Duration>>, set_receive_timeout(Option<Duration>);
    120 => send_timeout: Field<Option<Duration>>, set_send_timeout(Option<Duration>);
    128 => is_v6: Field<bool>, set_v6(bool);
    136 => is_v6_only: Field<bool>, set_v6_only(bool);
    144 => tos: Field<u8>, set_tos(u8);
    152 => ttl: Field<u8>, set_ttl(u8);
    160 => traffic_class: Field<u8>, set_traffic_class(u8);
    168 => hops: Field<u8>, set_hops(u8);
    /// The interface that the socket is bound to, or 0.
    176 => device: Field<u32>, set_device(u32);
    184 => is_corking: Field<bool>, set_corking(bool);
    192 => segment_bytes: Field<u16>, set_segment_bytes(u16);
    200 => reports: Field<Reports>, set_reports(Reports);
    208 => wants_errors: Field<bool>, set_wants_errors(bool);
    216 => wants_v6_errors: Field<bool>, set_wants_v6_errors(bool);
    224 => receive_buffer_bytes: Field<usize>, set_receive_buffer_bytes(usize);
    232 => send_buffer_bytes: Field<usize>, set_send_buffer_bytes(usize);
    /// Only the kernel can send as this socket asks.
    240 => kernel_sends: Field<bool>, set_kernel_sends(bool);
    /// The user who created the socket.
    248 => owner: Field<u32>, set_owner(u32);
    /// Every holder answers the door from its background thread.
    256 => is_served: Field<bool>, set_served(bool);
    /// The door listens.
    264 => is_listening: Field<bool>, set_listening(bool);
    272 => is_async: Field<bool>, set_async(bool);
    /// The `AF_RDS` transport, once it is chosen.
    280 => transport: Field<Option<u32>>, set_transport(Option<u32>);
    288 => monitors_congestion: Field<bool>, set_monitors_congestion(bool);
    296 => has_sent: Field<bool>, set_has_sent(bool);
    /// The `AF_RDS` socket's latest destination on this host.
    304 => last_peer: [AtomicU64; 2];
    320 => mtu_discovery: Field<u32>, set_mtu_discovery(u32);
    328 => v6_mtu_discovery: Field<u32>, set_v6_mtu_discovery(u32);
    336 => forbids_v6_fragments: Field<bool>, set_forbids_v6_fragments(bool);
    /// The program has used `SIOCGSTAMP`.
    344 => asks_for_stamps: Field<bool>, set_asks_for_stamps(bool);
    /// Counts changes to every other field.
    352 => revision: AtomicU64;
    /// The kernel socket may hold an error from an earlier send.
    360 => may_have_error: Field<bool>, set_may_have_error(bool);
    368 => is_read_shut: Field<bool>, set_read_shut(bool);
    /// Counts the refusals that the kernel socket has been told of.
    376 => errors: Field<u64>, set_errors(u64);
    /// Random once a session has needed it, and 0 until then.
    384 => secret: [AtomicU64; 2];
    /// io_uring may read the socket.
    400 => has_unseen_reader: Field<bool>, set_has_unseen_reader(bool);
    408 => reuses_port: Field<bool>, set_reuses_port(bool);
    /// A BPF program chooses among the sockets that share its port.
    416 => is_steered: Field<bool>, set_steered(bool);
    /// It may have joined a multicast group.
    424 => has_joined: Field<bool>, set_has_joined(bool);
    /// It may have the filter that discards the kernel's copies of a feed.
    432 => has_subscribed: Field<bool>, set_has_subscribed(bool);
    /// The index given to `IP_MULTICAST_IF`, which Linux does not give back, or 0.
    440 => multicast_device: Field<u32>, set_multicast_device(u32);
    /// Random once a feed has needed it, and 0 until then. Senders know the socket by it.
    448 => member_secret: AtomicU64;
    456 => _unused: [AtomicU64; 3];
    /// `IPV6_MTU` is set, to a value that Linux does not give back.
    480 => has_own_mtu: Field<bool>, set_has_own_mtu(bool);
    /// The program's `SO_RCVBUF` while the library has the kernel's queue deeper, and otherwise 0.
    488 => deepened_from: Field<u32>, set_deepened_from(u32);
    496 => _spare: [AtomicU64; 2];
}

impl SocketState {
    #[inline(always)]
    pub fn names(&self) -> Names {
        // A second change reuses the copy being read. The bound is for a peer that scribbles.
        let mut words = [0; 6];
        for _ in 0..MAX_READS {
            let version = self.names_version.load(Acquire);
            words = self.names[version as usize % 2].each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            if self.names_version.load(Relaxed) == version {
                break;
            }
        }
        let name = |at: usize| {
            let rest = words[at + 2];
            (rest & 1 << 16 != 0).then(|| {
                let ip = sockaddr::ip_from_words([words[at], words[at + 1]]);
                sockaddr::scoped(ip, rest as u16, (rest >> 32) as u32)
            })
        };
        Names { local: name(0), peer: name(3) }
    }

    pub(crate) fn set_names(&self, names: Names) {
        let version = self.names_version.load(Relaxed).wrapping_add(1);
        let values = [names.local, names.peer].map(|name| {
            name.map_or([0; 3], |name| {
                let [high, low] = sockaddr::ip_words(name.ip());
                [
                    high,
                    low,
                    u64::from(sockaddr::scope(name)) << 32 | 1 << 16 | u64::from(name.port()),
                ]
            })
        });
        fence(Release);
        for (word, &value) in self.names[version as usize % 2].iter().zip(values.as_flattened()) {
            word.store(value, Relaxed);
        }
        self.names_version.store(version, Release);
        self.revise();
    }

    /// A number that changes with the names and with every option.
    #[inline(always)]
    pub fn revision(&self) -> u64 {
        self.revision.load(Relaxed)
    }

    pub fn revise(&self) {
        self.revision.fetch_add(1, Release);
    }

    pub fn last_peer(&self) -> Option<IpAddr> {
        let words = self.last_peer.each_ref().map(|word| word.load(Relaxed));
        (words != [0; 2]).then(|| sockaddr::ip_from_words(words))
    }

    pub fn set_last_peer(&self, peer: IpAddr) {
        if self.last_peer() != Some(peer) {
            for (word, value) in self.last_peer.iter().zip(sockaddr::ip_words(peer)) {
                word.store(value, Relaxed);
            }
            self.revise();
        }
    }

    /// Random words on which all holders agree. The first to ask chooses them.
    pub fn secret(&self, mut random: impl FnMut() -> u64) -> [u64; 2] {
        self.secret.each_ref().map(|word| choose_once(word, &mut random))
    }

    pub fn member_secret(&self, random: impl FnMut() -> u64) -> u64 {
        choose_once(&self.member_secret, random)
    }
}

fn choose_once(word: &AtomicU64, mut random: impl FnMut() -> u64) -> u64 {
    let _ = word.fetch_update(Relaxed, Relaxed, |old| (old == 0).then(|| random().max(1)));
    word.load(Relaxed)
}

#[derive(FromBytes)]
#[repr(transparent)]
struct Field<T> {
    word: AtomicU64,
    holds: PhantomData<T>,
}

/// A type that fits a field. Any word must be a valid value, since a peer may have written it.
trait Value {
    fn from_word(word: u64) -> Self;
    fn to_word(self) -> u64;
}

macro_rules! values {
    ($($type:ty: $from_word:expr, $to_word:expr;)*) => {$(
        impl Value for $type {
            #[inline(always)]
            fn from_word(word: u64) -> Self {
                $from_word(word)
            }

            fn to_word(self) -> u64 {
                $to_word(self)
            }
        }
    )*};
}

values! {
    bool: |word| word != 0, u64::from;
    u8: |word| word as u8, u64::from;
    u16: |word| word as u16, u64::from;
    u32: |word| word as u32, u64::from;
    u64: u64::from, u64::from;
    usize: |word| word as usize, |value| value as u64;
    Reports: Reports::from_bits_retain, |reports: Self| reports.bits();
    Option<u32>: |word| (word as u32).checked_sub(1), |value: Self| value.map_or(0, |it| u64::from(it) + 1);
    Option<Duration>: |word| (word != 0).then(|| Duration::from_nanos(word)),
        |time: Self| time.map_or(0, |it| it.as_nanos().try_into().unwrap_or(u64::MAX));
}
