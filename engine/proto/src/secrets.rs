//! Ids, tickets, tokens and handshake signatures, all from HMAC-SHA-256.

use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::wire::control::{Hello, Signature};
use crate::wire::discovery::Asker;
use crate::wire::{Field, FlowAddrs, Ticket};

type Keyed = Hmac<Sha256>;

/// Everything that makes one handshake unlike any other.
pub(crate) struct Transcript<'a> {
    pub connection: u64,
    pub challenge: u64,
    pub caller_ticket: u64,
    pub callee_ticket: u64,
    pub hello: &'a Hello,
}

/// Keeps a digest made for one purpose from serving another.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Random,
    Ticket,
    TicketTag,
    FlowToken,
    Hello,
    Welcome,
    Inbox,
    ResumeToken,
}

pub(crate) struct Secrets {
    private: Keyed,
    shared: Keyed,
    draws: u64,
}

impl Secrets {
    pub(crate) fn new(seed: &[u8; 32], shared_key: &[u8]) -> Self {
        Self { private: keyed(seed), shared: keyed(shared_key), draws: 0 }
    }

    pub(crate) fn random(&mut self) -> u64 {
        self.draws += 1;
        self.derive(Purpose::Random, self.draws)
    }

    /// The ticket for the endpoint with this id and private address. It is sent nowhere else.
    pub(crate) fn ticket(&self, endpoint: u64, address: SocketAddr) -> Ticket {
        let name = self.derive(Purpose::Ticket, (endpoint, address));
        Ticket { name, tag: self.ticket_tag(name) }
    }

    pub(crate) fn ticket_tag(&self, ticket: u64) -> u64 {
        self.derive(Purpose::TicketTag, ticket)
    }

    /// Says that the holder of `ticket` has proved the source of this flow.
    pub(crate) fn flow_token(&self, ticket: u64, flow: u64, addrs: FlowAddrs) -> u64 {
        self.derive(Purpose::FlowToken, ((ticket, flow), addrs))
    }

    pub(crate) fn sign(&self, purpose: Purpose, transcript: &Transcript) -> Signature {
        self.digest(purpose, transcript).finalize().into_bytes().into()
    }

    pub(crate) fn verify(
        &self,
        purpose: Purpose,
        transcript: &Transcript,
        signature: &Signature,
    ) -> bool {
        self.digest(purpose, transcript).verify_slice(signature).is_ok()
    }

    fn digest(&self, purpose: Purpose, transcript: &Transcript) -> Keyed {
        let nonces = (transcript.connection, transcript.challenge);
        let tickets = (transcript.caller_ticket, transcript.callee_ticket);
        let message = ((purpose as u8, transcript.hello.clone()), (nonces, tickets));
        self.shared.clone().chain_update(&*message.encode())
    }

    fn derive(&self, purpose: Purpose, input: impl Field) -> u64 {
        derive(&self.private, purpose, input)
    }
}

/// What every holder of one socket can work out, and no other process.
pub(crate) struct SocketSecret(Keyed);

impl SocketSecret {
    pub(crate) fn new([high, low]: [u64; 2]) -> Self {
        Self(keyed(&(high, low).encode()))
    }

    /// Names the socket's inbox. A kernel's cookie would not do: they repeat after each boot.
    pub(crate) fn inbox(&self) -> u64 {
        derive(&self.0, Purpose::Inbox, [])
    }

    /// Says that `asker` has proved the source of this flow to some holder of the socket.
    pub(crate) fn resume_token(&self, asker: Asker, flow: u64) -> u64 {
        derive(&self.0, Purpose::ResumeToken, ((asker.endpoint, asker.port), (asker.addrs, flow)))
    }
}

fn keyed(key: &[u8]) -> Keyed {
    Keyed::new_from_slice(key).expect("HMAC takes a key of any length")
}

fn derive(key: &Keyed, purpose: Purpose, input: impl Field) -> u64 {
    let digest = key.clone().chain_update(&*(purpose as u8, input).encode());
    u64::decode(&digest.finalize().into_bytes()).unwrap_or_default()
}
