//! Ids, tickets, passes and handshake signatures, all from HMAC-SHA-256.

use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::host::Host;
use super::wire::control::{Hello, Signature};
use super::wire::discovery::Asker;
use super::wire::{Ends, Field, Ticket};

type Keyed = Hmac<Sha256>;

/// Everything that makes one handshake unlike any other.
pub struct Transcript<'a> {
    pub connection: u64,
    pub challenge: u64,
    pub caller_ticket: u64,
    pub callee_ticket: u64,
    pub hello: &'a Hello,
}

/// Keeps a digest made for one purpose from serving another.
#[derive(Clone, Copy)]
pub enum Purpose {
    Random,
    Ticket,
    Seal,
    Pass,
    Hello,
    Welcome,
    Inbox,
    Voucher,
}

pub struct Secrets {
    private: Keyed,
    shared: Keyed,
    draws: u64,
}

impl Secrets {
    pub fn new(seed: &[u8; 32], shared_key: &[u8]) -> Self {
        Self { private: keyed(seed), shared: keyed(shared_key), draws: 0 }
    }

    pub fn random(&mut self) -> u64 {
        self.draws += 1;
        self.derive(Purpose::Random, self.draws)
    }

    /// The ticket for the engine with this id and private endpoint. It is sent nowhere else.
    pub fn ticket(&self, engine: u64, endpoint: SocketAddr) -> Ticket {
        let name = self.derive(Purpose::Ticket, (engine, endpoint));
        Ticket { name, seal: self.seal(name) }
    }

    pub fn seal(&self, ticket: u64) -> u64 {
        self.derive(Purpose::Seal, ticket)
    }

    /// Says that the holder of `ticket` has proved the source of this flow.
    pub fn pass(&self, ticket: u64, flow: u64, ends: Ends) -> u64 {
        self.derive(Purpose::Pass, ((ticket, flow), ends))
    }

    pub fn sign(&self, purpose: Purpose, transcript: &Transcript) -> Signature {
        self.digest(purpose, transcript).finalize().into_bytes().into()
    }

    pub fn verify(&self, purpose: Purpose, transcript: &Transcript, signature: &Signature) -> bool {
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

    pub fn of_socket<H: Host>(&mut self, socket: &H::Socket) -> SocketSecret {
        let [high, low] = H::secret(socket, || self.random());
        SocketSecret(keyed(&(high, low).encode()))
    }
}

/// What every holder of one socket can work out, and no other process.
pub struct SocketSecret(Keyed);

impl SocketSecret {
    /// Names the socket's inbox. A kernel's cookie would not do: they repeat after each boot.
    pub fn inbox(&self) -> u64 {
        derive(&self.0, Purpose::Inbox, [])
    }

    /// Says that `asker` has proved the source of this flow to some holder of the socket.
    pub fn voucher(&self, asker: Asker, flow: u64) -> u64 {
        derive(&self.0, Purpose::Voucher, ((asker.engine, asker.port), (asker.ends, flow)))
    }
}

fn keyed(key: &[u8]) -> Keyed {
    Keyed::new_from_slice(key).expect("HMAC takes a key of any length")
}

fn derive(key: &Keyed, purpose: Purpose, input: impl Field) -> u64 {
    let digest = key.clone().chain_update(&*(purpose as u8, input).encode());
    u64::decode(&digest.finalize().into_bytes()).unwrap_or_default()
}
