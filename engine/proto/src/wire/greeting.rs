//! The private data with which channels are requested, accepted and rejected.

use std::fmt;

use super::{Encoded, Field, Ticket, VERSION, put_preamble, record, tagged, take_preamble};

tagged! {
    #[derive(Copy)]
    Role {
        1 => Control,
        2 => Data,
    }
}

record! {
    Request {
        role: Role,
        /// Random, and the same on both channels of one connection.
        connection: u64,
        /// The incarnation that the caller expects to reach.
        callee: u64,
        caller: u64,
        /// The name of the ticket that the callee issued.
        callee_ticket: u64,
        caller_ticket: Ticket,
    }
}

tagged! {
    Greeting {
        1 => Request { request: Request },
        2 => Accept { tag: u64, challenge: u64 },
        3 => Reject { cause: Cause },
    }
}

tagged! {
    /// Why a connection was refused.
    #[derive(Copy)]
    Cause {
        1 => Version { theirs: u8 },
        2 => Malformed,
        3 => Restarted,
        4 => NotAPeer,
        5 => SessionLimit,
        6 => HandshakeLimit,
        7 => Key,
        8 => Crossed,
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Version { theirs } => {
                return write!(formatter, "protocol version {theirs} is not version {VERSION}");
            }
            Self::Malformed => "the handshake was malformed",
            Self::Restarted => "the endpoint that was called has gone",
            Self::NotAPeer => "the caller is outside KEELGRAM_PEERS",
            Self::SessionLimit => "KEELGRAM_MAX_SESSIONS is reached",
            Self::HandshakeLimit => "too many handshakes are half open",
            Self::Key => "the two sides do not have the same KEELGRAM_KEY_FILE",
            Self::Crossed => "both sides connected at once",
        })
    }
}

impl Greeting {
    pub fn to_bytes(&self) -> Encoded {
        let mut out = [].encode();
        put_preamble(&mut out);
        self.put(&mut out);
        out
    }

    /// The error is the reason to refuse the sender.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self, Cause> {
        match take_preamble(&mut bytes) {
            Some(VERSION) => Self::decode(bytes).ok_or(Cause::Malformed),
            Some(theirs) => Err(Cause::Version { theirs }),
            None => Err(Cause::Malformed),
        }
    }
}
