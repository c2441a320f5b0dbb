//! Opening a connection: two channels, then `Hello` and `Welcome`.
//!
//! A handshake stands apart from its session until it is proved, so a stranger or a replay cannot
//! disturb a connection that works.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::engine::{Engine, User};
use super::failover::Failure;
use super::host::Host;
use super::paths::Path;
use super::secrets::{Purpose, Transcript};
use super::state::{ConnectionId, Peer, SessionId, SessionKey};
use super::timers::{Alarm, Target};
use super::transmit::Command;
use super::wire::control::{Control, Hello, Signature};
use super::wire::greeting::{Cause, Greeting, Request, Role};
use super::wire::{Field, Ticket};
use crate::link::{ChannelId, Ending, Event, LinkKind};

/// How long a caller waits for the next step. The links' own timeouts run to minutes.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a better path must work before a session returns to it.
const STEADY: Duration = Duration::from_millis(500);
const HALF_OPEN_TIMEOUT: Duration = Duration::from_secs(6);
/// How long channels stay open for their last packet to leave.
const PARTING_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Handshake {
    pub path: Path,
    /// By role.
    pub channels: [Option<ChannelId>; 2],
    established: [bool; 2],
    challenge: u64,
    pub side: Side,
    expires_at: Instant,
    pub alarm: Alarm,
}

pub enum Side {
    Caller(Call),
    Callee {
        request: Request,
        hello: Option<(Hello, Signature)>,
    },
    /// Has said its last word, and waits for the peer to close.
    Parting,
}

pub struct Call {
    pub session: SessionId,
    /// When both channels came up.
    pub up_since: Option<Instant>,
    pub hello: Option<Hello>,
    /// Until then it only shows that its link works, while a better one is still being tried.
    pub yields_until: Instant,
}

impl Handshake {
    fn new(path: Path, side: Side, expires_at: Instant) -> Self {
        let alarm = Alarm::default();
        Self {
            path,
            channels: [None; 2],
            established: [false; 2],
            challenge: 0,
            side,
            expires_at,
            alarm,
        }
    }

    /// Whether the peer has accepted either channel.
    pub fn has_contact(&self) -> bool {
        self.established != [false; 2]
    }

    pub fn call(&self) -> Option<&Call> {
        match &self.side {
            Side::Caller(call) => Some(call),
            _ => None,
        }
    }
}

impl<H: Host> Engine<H> {
    fn insert_handshake(&mut self, id: ConnectionId, handshake: Handshake) {
        let at = handshake.expires_at;
        self.half_open += usize::from(!id.is_ours);
        self.handshakes.insert(id, handshake);
        self.schedule(Target::Handshake(id), at);
    }

    fn take_handshake(&mut self, id: ConnectionId) -> Option<Handshake> {
        let handshake = self.handshakes.remove(&id)?;
        self.half_open -= usize::from(!id.is_ours);
        if let Some(session) = handshake.call().and_then(|call| self.sessions.get_mut(call.session))
        {
            session.attempts.retain(|attempt| *attempt != id);
        }
        Some(handshake)
    }

    pub(super) fn abandon_handshake(&mut self, id: ConnectionId) -> Option<Handshake> {
        let handshake = self.take_handshake(id)?;
        for channel in handshake.channels.into_iter().flatten() {
            self.close_channel(handshake.path.link, channel);
        }
        Some(handshake)
    }

    pub(super) fn fail_handshake(&mut self, id: ConnectionId, failure: Failure) {
        let Some(handshake) = self.abandon_handshake(id) else { return };
        if let Some(call) = handshake.call() {
            self.handle_failed_attempt(call.session, handshake.path, failure);
        }
    }

    /// Sends a last packet on a connection, which then belongs to no session.
    pub(super) fn part(
        &mut self,
        id: ConnectionId,
        path: Path,
        channels: [ChannelId; 2],
        last: Control,
    ) {
        self.abandon_handshake(id);
        let mut handshake = Handshake::new(path, Side::Parting, self.now + PARTING_TIMEOUT);
        handshake.channels = channels.map(Some);
        self.insert_handshake(id, handshake);
        self.assign_channels(path.link, channels, User::Handshake(id));
        self.commands.push_back(Command::Say(path.link, channels[0], last));
    }

    pub(super) fn assign_channels(&mut self, link: LinkKind, channels: [ChannelId; 2], user: User) {
        for (channel, role) in channels.into_iter().zip([Role::Control, Role::Data]) {
            self.channels.insert((link, channel), (user, role));
        }
    }

    pub(super) fn place_call(&mut self, session_id: SessionId, path: Path, yields_until: Instant) {
        let Some(session) = self.sessions.get_mut(session_id) else { return };
        let Some(to) = session.paths.listener(path) else { return };
        let id = ConnectionId { number: self.secrets.random(), is_ours: true };
        session.attempts.push(id);
        let issued = session.key.issued;
        let caller_ticket = Ticket { name: issued, seal: self.secrets.seal(issued) };
        for role in [Role::Control, Role::Data] {
            let request = Request {
                role,
                connection: id.number,
                callee: session.peer.engine,
                caller: self.incarnation,
                callee_ticket: session.peer.ticket.name,
                caller_ticket,
            };
            self.commands.push_back(Command::Connect(id, to, request));
        }
        let side =
            Side::Caller(Call { session: session_id, up_since: None, hello: None, yields_until });
        self.insert_handshake(id, Handshake::new(path, side, self.now + STEP_TIMEOUT));
    }

    pub(super) fn handle_request(
        &mut self,
        link: LinkKind,
        channel: ChannelId,
        local: IpAddr,
        peer: IpAddr,
        greeting: &[u8],
    ) {
        let path = Path { link, local, remote: peer };
        let reply = self.admit_request(path, channel, greeting).unwrap_or_else(|cause| {
            self.report_refusal(peer, cause);
            Greeting::Reject { cause }
        });
        self.commands.push_back(Command::Reply(link, channel, reply));
    }

    fn admit_request(
        &mut self,
        path: Path,
        channel: ChannelId,
        greeting: &[u8],
    ) -> Result<Greeting, Cause> {
        // A peer's rails need not be listed with its address, which `Hello` will prove.
        let is_neighbour = self.locality.is_attached(path.remote);
        if !is_neighbour && !self.config.admits(&self.locality, path.remote) {
            return Err(Cause::NotAPeer);
        }
        let Greeting::Request { request } = Greeting::from_bytes(greeting)? else {
            return Err(Cause::Malformed);
        };
        if request.callee != self.incarnation {
            return Err(Cause::Restarted);
        }
        let (id, role) =
            (ConnectionId { number: request.connection, is_ours: false }, request.role);
        if !self.handshakes.contains_key(&id) {
            if self.half_open >= self.config.limits.handshakes {
                return Err(Cause::HandshakeLimit);
            }
            let side = Side::Callee { request: request.clone(), hello: None };
            let mut handshake = Handshake::new(path, side, self.now + HALF_OPEN_TIMEOUT);
            handshake.challenge = self.secrets.random();
            self.insert_handshake(id, handshake);
        }
        let handshake = self.handshakes.get_mut(&id).ok_or(Cause::Malformed)?;
        let is_twin = matches!(&handshake.side, Side::Callee { request: first, .. }
            if Request { role, ..first.clone() } == request);
        if !is_twin || handshake.path != path || handshake.channels[role as usize].is_some() {
            return Err(Cause::Malformed);
        }
        handshake.channels[role as usize] = Some(channel);
        self.channels.insert((path.link, channel), (User::Handshake(id), role));
        let seal = self.secrets.seal(request.callee_ticket);
        Ok(Greeting::Accept { seal, challenge: handshake.challenge })
    }

    pub(super) fn handle_handshake_event(
        &mut self,
        id: ConnectionId,
        role: Role,
        event: Event<'_>,
    ) {
        let outcome = match event {
            Event::Established { greeting, .. } => self.handle_established(id, role, greeting),
            Event::Packet { bytes, .. } => self.handle_handshake_packet(id, role, bytes),
            Event::Rejected { greeting, .. } => Err(match Greeting::from_bytes(greeting) {
                Ok(Greeting::Reject { cause }) | Err(cause) => Failure::Refused(cause),
                Ok(_) => Failure::Refused(Cause::Malformed),
            }),
            Event::Ended { why: Ending::NoListener, .. } => Err(Failure::NoListener),
            Event::Ended { .. } => Err(Failure::Path),
            _ => Ok(()),
        };
        if let Err(failure) = outcome {
            self.fail_handshake(id, failure);
        }
    }

    fn handle_established(
        &mut self,
        id: ConnectionId,
        role: Role,
        greeting: &[u8],
    ) -> Result<(), Failure> {
        let handshake = self.handshakes.get_mut(&id).ok_or(Failure::Path)?;
        handshake.established[role as usize] = true;
        let Side::Caller(call) = &mut handshake.side else { return self.consider_hello(id) };
        let session = self.sessions.get(call.session).ok_or(Failure::Path)?;
        match Greeting::from_bytes(greeting) {
            Ok(Greeting::Accept { seal, challenge }) if seal == session.peer.ticket.seal => {
                handshake.challenge = challenge;
            }
            // Something else has the port now.
            _ => return Err(Failure::NoListener),
        }
        handshake.expires_at = self.now + STEP_TIMEOUT + STEADY;
        if handshake.established == [true; 2] {
            call.up_since = Some(self.now);
        }
        self.tend_handshake(id);
        Ok(())
    }

    pub(super) fn tend_handshake(&mut self, id: ConnectionId) {
        let Some(handshake) = self.handshakes.get(&id) else { return };
        let mut at = handshake.expires_at;
        if self.now >= at {
            return self.fail_handshake(id, Failure::Path);
        }
        if let Side::Caller(Call { session, up_since: Some(since), hello: None, yields_until }) =
            handshake.side
        {
            let is_trial = self.sessions.get(session).is_some_and(|own| own.connection.is_some());
            let yields = self.now < yields_until
                && self.attempts_of(session).any(|other| other.path.link != handshake.path.link);
            if (is_trial && self.now < since + STEADY) || yields || self.has_said_hello(session) {
                let control = handshake.channels[Role::Control as usize];
                self.commands
                    .extend(control.map(|channel| Command::Beat(handshake.path.link, channel)));
                at = at.min(self.now + self.config.heartbeat.min(STEADY));
            } else {
                self.say_hello(id, is_trial);
            }
        }
        self.schedule(Target::Handshake(id), at);
    }

    /// A session has one `Hello` out at a time, so that both ends adopt the same connection.
    fn has_said_hello(&self, id: SessionId) -> bool {
        self.attempts_of(id).filter_map(Handshake::call).any(|call| call.hello.is_some())
    }

    fn say_hello(&mut self, id: ConnectionId, is_return: bool) -> Option<()> {
        let handshake = self.handshakes.get_mut(&id)?;
        let Side::Caller(call) = &mut handshake.side else { return None };
        let session = self.sessions.get(call.session)?;
        let hello = Hello {
            caller: SocketAddr::new(session.address, self.config.private_port),
            callee: session.peer.address,
            generation: session.generation.wrapping_add(1).max(1),
            leads: session.leads,
            is_return,
        };
        let transcript = Transcript::of(id, handshake.challenge, session.key, &hello);
        let signature = self.secrets.sign(Purpose::Hello, &transcript);
        call.hello = Some(hello.clone());
        let control = handshake.channels[Role::Control as usize]?;
        let hello = Control::Hello { hello, signature };
        self.commands.push_back(Command::Say(handshake.path.link, control, hello));
        Some(())
    }

    fn handle_handshake_packet(
        &mut self,
        id: ConnectionId,
        role: Role,
        bytes: &[u8],
    ) -> Result<(), Failure> {
        let handshake = self.handshakes.get_mut(&id).ok_or(Failure::Path)?;
        let packet = Control::decode(bytes).filter(|_| role == Role::Control);
        match (&mut handshake.side, packet) {
            (Side::Parting, _) => Ok(()),
            (
                Side::Callee { hello: slot @ None, .. },
                Some(Control::Hello { hello, signature }),
            ) => {
                *slot = Some((hello, signature));
                self.consider_hello(id)
            }
            (Side::Caller(_), Some(Control::Refuse { cause })) => Err(Failure::Refused(cause)),
            (
                Side::Caller(Call { session, hello: Some(hello), .. }),
                Some(Control::Welcome { signature }),
            ) => {
                let (session, hello) = (*session, hello.clone());
                let key = self.sessions.get(session).ok_or(Failure::Path)?.key;
                let transcript = Transcript::of(id, handshake.challenge, key, &hello);
                if !self.secrets.verify(Purpose::Welcome, &transcript, &signature) {
                    return Err(Failure::Refused(Cause::Key));
                }
                let (path, channels) = self.complete(id)?;
                self.adopt(session, id, path, channels, &hello, None);
                Ok(())
            }
            _ => {
                let peer = handshake.path.remote;
                self.report_refusal(peer, Cause::Malformed);
                Err(Failure::Path)
            }
        }
    }

    fn complete(&mut self, id: ConnectionId) -> Result<(Path, [ChannelId; 2]), Failure> {
        match self.take_handshake(id) {
            Some(Handshake { path, channels: [Some(control), Some(data)], .. }) => {
                Ok((path, [control, data]))
            }
            _ => Err(Failure::Path),
        }
    }

    /// Judges the caller's `Hello`, once both channels are up as well.
    fn consider_hello(&mut self, id: ConnectionId) -> Result<(), Failure> {
        let handshake = self.handshakes.get(&id).ok_or(Failure::Path)?;
        let Side::Callee { request, hello: Some((hello, signature)) } = &handshake.side else {
            return Ok(());
        };
        if handshake.established != [true; 2] {
            return Ok(());
        }
        let (request, hello, signature) = (request.clone(), hello.clone(), *signature);
        let (issued, received) = (request.callee_ticket, request.caller_ticket.name);
        let key = SessionKey { issued, received, is_mirror: issued == received };
        let transcript = Transcript::of(id, handshake.challenge, key, &hello);
        let (path, channels) = self.complete(id)?;
        match self.judge(&request, key, &transcript, &signature) {
            Ok(session) => {
                let signature = self.secrets.sign(Purpose::Welcome, &transcript);
                self.adopt(session, id, path, channels, &hello, Some(signature));
            }
            Err(cause) => {
                self.report_refusal(hello.caller.ip(), cause);
                self.part(id, path, channels, Control::Refuse { cause });
            }
        }
        Ok(())
    }

    fn judge(
        &mut self,
        request: &Request,
        key: SessionKey,
        transcript: &Transcript<'_>,
        signature: &Signature,
    ) -> Result<SessionId, Cause> {
        let hello = transcript.hello;
        // Tickets go only to admitted addresses, so this also enforces the list of peers.
        if self.secrets.ticket(request.caller, hello.caller).name != key.issued {
            return Err(Cause::NotAPeer);
        }
        if !self.secrets.verify(Purpose::Hello, transcript, signature) {
            return Err(Cause::Key);
        }
        let (address, port) = (hello.caller.ip(), hello.caller.port());
        let peer = Peer { engine: request.caller, address, port, ticket: request.caller_ticket };
        let id = self.find_or_create_session(key, hello.callee, peer).ok_or(Cause::SessionLimit)?;
        let has_won_already = self.sessions.get(id).is_some_and(|session| {
            session.generation == hello.generation
                && session.connection.as_ref().is_some_and(|connection| connection.id.is_ours)
        });
        let is_larger = (self.incarnation, key.issued) > (request.caller, key.received);
        if is_larger && (has_won_already || self.has_said_hello(id)) {
            return Err(Cause::Crossed);
        }
        Ok(id)
    }
}

impl<'a> Transcript<'a> {
    fn of(id: ConnectionId, challenge: u64, key: SessionKey, hello: &'a Hello) -> Self {
        let (caller_ticket, callee_ticket) =
            if id.is_ours { (key.issued, key.received) } else { (key.received, key.issued) };
        Self { connection: id.number, challenge, caller_ticket, callee_ticket, hello }
    }
}
