//! The UDP messages that find the endpoint behind an address and port.

use std::net::{IpAddr, SocketAddr};

use super::{
    Encoded, Field, FlowAddrs, Listener, Ticket, VERSION, put_preamble, record, tagged,
    take_preamble,
};

/// Queries are padded to the size of all their replies, so that a forged one amplifies nothing.
pub const QUERY_BYTES: usize = 400;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Chosen by the asker and repeated in every reply.
    pub nonce: u64,
    pub body: Body,
}

record! {
    /// Who asks, and about what.
    #[derive(Copy)]
    Asker {
        addrs: FlowAddrs,
        endpoint: u64,
        /// The asking endpoint's private port, at the source address.
        port: u16,
        /// Whether the message came by way of a session, as its replies then must.
        is_detoured: bool,
    }
}

impl Asker {
    pub fn private_address(&self) -> SocketAddr {
        SocketAddr::new(self.addrs.source.ip(), self.port)
    }
}

record! {
    /// What the holder of a socket says of itself.
    Offer {
        endpoint: u64,
        /// The holding endpoint's private port, at the destination address.
        port: u16,
        /// Names the socket, whichever process holds it.
        inbox: u64,
        ticket: Ticket,
        listeners: Vec<Listener>,
    }
}

record! {
    /// What discovery would win for a flow in the other direction, if it took this name.
    #[derive(Copy)]
    ReplyGrant {
        flow: u64,
        inbox: u64,
        flow_token: u64,
        resume_token: u64,
    }
}

tagged! {
    Body {
        /// In every version: the message was of another version than the one given here.
        0 => OtherVersion { version: u8 },
        /// To the discovery port.
        1 => Query { asker: Asker, is_repeat: bool },
        /// From the destination socket itself.
        2 => Answer { offer: Offer },
        3 => Denial { cause: Denial },
        /// The destination's holder has the query, and may be slow.
        4 => Relayed,
        /// From the source socket itself, to the holder's private port. Once that socket is
        /// closed, the resume token of an earlier grant stands in for it.
        5 => Proof { asker: Asker, flow: u64, resume_token: u64 },
        6 => Grant { flow_token: u64, resume_token: u64 },
        /// To the holder's private port: no link works, so the flow goes on through the kernel.
        /// Nothing more may be delivered from `connection`. The first release ignores this.
        7 => Recall { asker: Asker, flow: u64, flow_token: u64, connection: u64, inbox: u64 },
        /// The flow's last number that reached the socket, or 0.
        8 => Recalled { delivered: u64 },
        /// A proof that no query has preceded, granted only if `inbox` still names the destination.
        9 => EarlyProof { asker: Asker, flow: u64, inbox: u64, reply: ReplyGrant },
    }
}

tagged! {
    #[derive(Copy)]
    Denial {
        1 => NoSocket,
        2 => ReaderUnseen,
        3 => NotAPeer,
        4 => Unrouted,
    }
}

/// What a driver needs of a query to tell its asker that it has arrived, before it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    asker: SocketAddr,
    nonce: u64,
}

impl Query {
    /// `None` unless `bytes` is a query that has come from and to the addresses that it names.
    pub fn recognise(from: SocketAddr, to: IpAddr, bytes: &[u8]) -> Option<Self> {
        let Ok(Message { nonce, body: Body::Query { asker, .. } }) = Message::decode(bytes)? else {
            return None;
        };
        let is_genuine = from == asker.private_address() && to == asker.addrs.destination.ip();
        is_genuine.then_some(Self { asker: from, nonce })
    }

    /// The reply that earns the asker's patience.
    pub fn receipt(self) -> Vec<u8> {
        Message { nonce: self.nonce, body: Body::Relayed }.encode().to_vec()
    }
}

/// A well-formed start in another version of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Foreign {
    pub nonce: u64,
    pub version: u8,
}

impl Message {
    pub fn encode(&self) -> Encoded {
        let mut out = [].encode();
        put_preamble(&mut out);
        self.nonce.put(&mut out);
        self.body.put(&mut out);
        if matches!(self.body, Body::Query { .. }) {
            out.length = QUERY_BYTES;
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Result<Self, Foreign>> {
        let input = &mut &*bytes;
        let version = take_preamble(input)?;
        let nonce = u64::take(input)?;
        match Body::take(input) {
            Some(body @ Body::OtherVersion { .. }) => Some(Ok(Self { nonce, body })),
            _ if version != VERSION => Some(Err(Foreign { nonce, version })),
            Some(Body::Query { .. }) if bytes.len() != QUERY_BYTES => None,
            body => Some(Ok(Self { nonce, body: body? })),
        }
    }
}
