//! Incoming connections, from the first request for a channel until the caller's `Hello` is checked.
//!
//! A handshake stands apart from its session until it is proved, so a stranger or a replay cannot
//! disturb a connection that works.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use crate::context::{ChannelPair, Command, Context, Owner, SessionId, Target};
use crate::flow::Flows;
use crate::host::Host;
use crate::link::{ChannelId, Event, LinkKind};
use crate::secrets::{Purpose, Transcript};
use crate::session::{Established, Path, Peer, SessionKey, Sessions};
use crate::wire::Field;
use crate::wire::control::{Control, Hello, Signature};
use crate::wire::greeting::{Cause, Greeting, Request, Role};

const HALF_OPEN_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Default)]
pub(crate) struct Acceptor {
    /// By the number of their connection.
    handshakes: BTreeMap<u64, Handshake>,
}

struct Handshake {
    path: Path,
    /// The first channel's. The second's must differ only in its role.
    request: Request,
    challenge: u64,
    /// By role.
    channels: [Option<ChannelId>; 2],
    established: [bool; 2],
    hello: Option<(Hello, Signature)>,
    expires_at: Instant,
}

impl Acceptor {
    #[cfg(any(test, fuzzing))]
    pub(crate) fn len(&self) -> usize {
        self.handshakes.len()
    }

    pub(crate) fn on_request<H: Host>(
        &mut self,
        path: Path,
        channel: ChannelId,
        greeting: &[u8],
        cx: &mut Context<H>,
    ) {
        let reply = self.admit(path, channel, greeting, cx).unwrap_or_else(|cause| {
            tracing::debug!(%path, %cause, "rejected a channel");
            cx.report_refusal(path.remote, cause);
            Greeting::Reject { cause }
        });
        cx.channels.queue(path.link, channel, Command::Reply(reply));
    }

    fn admit<H: Host>(
        &mut self,
        path: Path,
        channel: ChannelId,
        greeting: &[u8],
        cx: &mut Context<H>,
    ) -> Result<Greeting, Cause> {
        // A peer's rails need not be listed with its address, which `Hello` will prove.
        let is_near = path.link == LinkKind::Shm || cx.network.is_attached(path.remote);
        if !is_near && !cx.admits(path.remote) {
            return Err(Cause::NotAPeer);
        }
        let Greeting::Request { request } = Greeting::from_bytes(greeting)? else {
            return Err(Cause::Malformed);
        };
        if request.callee != cx.endpoint_id {
            return Err(Cause::Restarted);
        }
        let (number, role) = (request.connection, request.role);
        let half_open = self.handshakes.len() + cx.channels.closing_incoming();
        let handshake = match self.handshakes.entry(number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if half_open >= cx.config.limits.handshakes => {
                return Err(Cause::HandshakeLimit);
            }
            Entry::Vacant(entry) => entry.insert(Handshake::new(path, request.clone(), cx)),
        };
        let is_twin = Request { role, ..handshake.request.clone() } == request;
        if !is_twin || handshake.path != path || handshake.channels[role as usize].is_some() {
            return Err(Cause::Malformed);
        }
        handshake.channels[role as usize] = Some(channel);
        cx.channels.assign(path.link, channel, Owner::Handshake(number), role);
        let tag = cx.secrets.ticket_tag(request.callee_ticket);
        Ok(Greeting::Accept { tag, challenge: handshake.challenge })
    }

    pub(crate) fn on_event<H: Host>(
        &mut self,
        number: u64,
        role: Role,
        event: Event<'_>,
        (sessions, flows): (&mut Sessions<H>, &mut Flows<H::Socket>),
        cx: &mut Context<H>,
    ) {
        let Entry::Occupied(mut entry) = self.handshakes.entry(number) else { return };
        let handshake = entry.get_mut();
        match event {
            Event::Established { .. } => handshake.established[role as usize] = true,
            Event::Packet { bytes, .. } => match Control::decode(bytes) {
                Some(Control::Hello { hello, signature })
                    if role == Role::Control && handshake.hello.is_none() =>
                {
                    handshake.hello = Some((hello, signature));
                }
                _ => {
                    cx.report_refusal(handshake.path.remote, Cause::Malformed);
                    return entry.remove().abandon(cx);
                }
            },
            Event::Rejected { .. } | Event::Ended { .. } => return entry.remove().abandon(cx),
            _ => {}
        }
        if handshake.established == [true; 2] && handshake.hello.is_some() {
            entry.remove().finish(sessions, flows, cx);
        }
    }

    pub(crate) fn on_timer<H>(&mut self, number: u64, cx: &mut Context<H>) {
        if let Entry::Occupied(entry) = self.handshakes.entry(number)
            && cx.now >= entry.get().expires_at
        {
            entry.remove().abandon(cx);
        }
    }

    pub(crate) fn abandon_all<H>(&mut self, cx: &mut Context<H>) {
        std::mem::take(&mut self.handshakes).into_values().for_each(|it| it.abandon(cx));
    }
}

impl Handshake {
    fn new<H>(path: Path, request: Request, cx: &mut Context<H>) -> Self {
        let expires_at = cx.now + HALF_OPEN_TIMEOUT;
        cx.timers.set_once(Target::Handshake(request.connection), expires_at);
        Self {
            path,
            request,
            challenge: cx.secrets.random(),
            channels: [None; 2],
            established: [false; 2],
            hello: None,
            expires_at,
        }
    }

    fn abandon<H>(self, cx: &mut Context<H>) {
        self.channels.into_iter().flatten().for_each(|it| cx.channels.close(self.path.link, it));
    }

    /// Hands the connection to its session, or refuses it.
    fn finish<H: Host>(
        self,
        sessions: &mut Sessions<H>,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) {
        let ([Some(control), Some(data)], Some((hello, signature))) = (self.channels, &self.hello)
        else {
            return self.abandon(cx);
        };
        let (number, mut path) = (self.request.connection, self.path);
        if path.link == LinkKind::Shm {
            (path.local, path.remote) = (hello.callee, hello.caller.ip());
        }
        let channels = ChannelPair { link: path.link, control, data };
        let transcript = Transcript {
            connection: number,
            challenge: self.challenge,
            caller_ticket: self.request.caller_ticket.name,
            callee_ticket: self.request.callee_ticket,
            hello,
        };
        match self.check(&transcript, signature, sessions, cx) {
            Ok(session) => {
                let welcome = Some(cx.secrets.sign(Purpose::Welcome, &transcript));
                let established =
                    Established { number, path, channels, hello: hello.clone(), welcome };
                sessions[session].adopt(established, flows, cx);
            }
            Err(cause) => {
                tracing::debug!(%path, %cause, "refused a connection");
                cx.report_refusal(hello.caller.ip(), cause);
                let last = Control::Refuse { cause };
                cx.channels.close_gracefully(channels, true, last, &mut cx.timers, cx.now);
            }
        }
    }

    fn check<H: Host>(
        &self,
        transcript: &Transcript<'_>,
        signature: &Signature,
        sessions: &mut Sessions<H>,
        cx: &mut Context<H>,
    ) -> Result<SessionId, Cause> {
        let (request, hello) = (&self.request, transcript.hello);
        let (issued, received) = (request.callee_ticket, request.caller_ticket.name);
        // Tickets go only to admitted addresses, so this also enforces the list of peers.
        if cx.secrets.ticket(request.caller, hello.caller).name != issued {
            return Err(Cause::NotAPeer);
        }
        if !cx.secrets.verify(Purpose::Hello, transcript, signature) {
            return Err(Cause::Key);
        }
        let key = SessionKey { issued, received, is_loopback_callee: issued == received };
        let (address, port) = (hello.caller.ip(), hello.caller.port());
        let peer = Peer { endpoint: request.caller, address, port, ticket: request.caller_ticket };
        let session = sessions.find_or_insert(key, hello.callee, peer, cx);
        let session = session.ok_or(Cause::SessionLimit)?;
        // When both ends call at once, the call of the larger id stands.
        let is_larger = (cx.endpoint_id, issued) > (request.caller, received);
        if is_larger && session.prevails_over(hello.epoch) {
            return Err(Cause::Crossed);
        }
        Ok(session.identity().id)
    }
}
