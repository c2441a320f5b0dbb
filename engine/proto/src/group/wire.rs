//! The group protocol's messages.

use crate::wire::{Encoded, Field, record, tagged};

const PREAMBLE: [u8; 5] = *b"KGRP\x01";
/// What precedes the payload of a piece.
pub const DATA_HEADER_BYTES: usize = 28;
const MAX_HEADER_BYTES: usize = 64;

record! {
    /// The header of a datagram, or of a part of one. The payload follows it.
    #[derive(Copy)]
    Piece {
        feed: u64,
        sequence: u64,
        tos_and_ttl: [u8; 2],
        /// Of the whole datagram.
        length: u16,
        offset: u16,
    }
}

record! {
    #[derive(Copy)]
    Status {
        /// The member has dealt with all below this, perhaps through another holder.
        next: u64,
        /// The sender has nothing below this any more.
        first: u64,
        /// All below this should have arrived by now.
        end: u64,
        /// The queue pair from which the feed is multicast, or 0.
        origin: u32,
        never_waits: bool,
    }
}

record! {
    #[derive(Copy)]
    Report {
        /// The member has dealt with all below this.
        next: u64,
        has_fabric: bool,
        /// Whether the fabric has lately brought nearly all that was sent.
        hears_fabric: bool,
    }
}

tagged! {
    #[derive(Copy)]
    Message {
        /// To all hosts on a link, at the group port.
        1 => Solicit { port: u16 },
        /// From the sending socket itself to the group, at the group port.
        2 => Announce { feed: u64, port: u16, carrier: u16 },
        /// From the joining socket itself.
        3 => Join { feed: u64, cookie: u64, secret: u64, carrier: u16 },
        4 => Offer { feed: u64, secret: u64, token: u64 },
        5 => Accept { feed: u64, token: u64 },
        /// The sender has paused, so the socket can start to discard the kernel's copies.
        6 => Switch { feed: u64, token: u64 },
        7 => Ready { feed: u64, token: u64 },
        8 => Status { feed: u64, token: u64, status: Status },
        9 => Report { feed: u64, token: u64, report: Report },
        10 => Missing { feed: u64, token: u64, first: u64, end: u64 },
        11 => Data { piece: Piece },
        12 => Leave { feed: u64, token: u64 },
        13 => End { feed: u64, token: u64 },
    }
}

impl Message {
    pub fn to_bytes(self) -> Encoded<MAX_HEADER_BYTES> {
        (PREAMBLE, self).encode_within()
    }

    /// Also returns what follows the message.
    pub fn from_bytes(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut input = bytes.strip_prefix(&PREAMBLE)?;
        Some((Self::take(&mut input)?, input))
    }

    /// `None` for a message that no carrier takes.
    pub fn feed(self) -> Option<u64> {
        use Message::*;
        match self {
            Solicit { .. } | Announce { .. } => None,
            Data { piece } => Some(piece.feed),
            Join { feed, .. }
            | Offer { feed, .. }
            | Accept { feed, .. }
            | Switch { feed, .. }
            | Ready { feed, .. }
            | Status { feed, .. }
            | Report { feed, .. }
            | Missing { feed, .. }
            | Leave { feed, .. }
            | End { feed, .. } => Some(feed),
        }
    }

    pub fn is_for_sender(self) -> bool {
        use Message::*;
        matches!(
            self,
            Join { .. }
                | Accept { .. }
                | Ready { .. }
                | Report { .. }
                | Missing { .. }
                | Leave { .. }
        )
    }
}
