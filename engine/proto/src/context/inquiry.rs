//! What an endpoint needs to learn from the kernel before it can go on.

use std::ops::Deref;

use super::SessionId;
use crate::wire::FlowAddrs;
use crate::wire::discovery::{Asker, Body, Message};

/// Asks which socket would receive a flow. The kernel can be slow to say, so the endpoint goes on
/// with other work until [`Endpoint::handle_located`](crate::Endpoint::handle_located).
#[derive(Clone, Copy, Debug)]
pub struct Inquiry {
    pub addrs: FlowAddrs,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    Discovery {
        nonce: u64,
        asker: Asker,
        request: Request,
    },
    /// `number` names the session's first parked packet.
    Packet {
        session: SessionId,
        number: u64,
    },
}

/// A message of discovery that has passed every check that needs no socket.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Request {
    Query {
        is_repeat: bool,
    },
    /// It came to the door of the socket with this cookie.
    RelayedQuery {
        cookie: u64,
        is_repeat: bool,
    },
    /// `shown` is the resume token that the asker offers if nothing else has proved its source port.
    Proof {
        flow: u64,
        shown: Option<u64>,
    },
    EarlyProof {
        flow: u64,
        inbox: u64,
    },
    /// `connection` is the last that the flow was opened on.
    Recall {
        flow: u64,
        connection: u64,
        inbox: u64,
    },
}

impl Inquiry {
    /// What to hand to the socket's door, if another endpoint serves it.
    pub fn query(&self) -> Option<impl Deref<Target = [u8]> + use<>> {
        let Purpose::Discovery { nonce, asker, request: Request::Query { is_repeat } } =
            self.purpose
        else {
            return None;
        };
        Some(Message { nonce, body: Body::Query { asker, is_repeat } }.encode())
    }
}
