//! One outgoing connection, from the request for its two channels to the peer's `Welcome`.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::connection::Established;
use super::identity::Identity;
use super::paths::Path;
use crate::context::{ChannelPair, Command, Context, Owner, Target, Timer};
use crate::host::Host;
use crate::link::{ChannelId, Ending, Event, Link, LinkKind};
use crate::secrets::{Purpose, Transcript};
use crate::wire::control::{Control, Hello, Signature};
use crate::wire::greeting::{Cause, Greeting, Request, Role};
use crate::wire::{Field, Ticket};

/// How long a caller waits for the next step. The links' own timeouts run to minutes.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a better path must work before a session returns to it.
const STEADY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    Path,
    NoListener,
    Refused(Cause),
}

/// What an event did to a call.
pub(super) enum Progress {
    None,
    ChannelOpened,
    Welcomed(Established),
}

enum Stage {
    /// The link has not been asked yet.
    Unplaced(SocketAddr),
    /// Which channels the peer has accepted, by role.
    Opening([bool; 2]),
    Open {
        since: Instant,
    },
    SaidHello(Hello),
}

pub(super) struct Call {
    number: u64,
    path: Path,
    stage: Stage,
    /// By role.
    channels: [Option<ChannelId>; 2],
    challenge: u64,
    /// Whether a call of the peer's has been refused for its sake.
    has_prevailed: bool,
    /// Until then it only shows that its link works, while a better one is still being tried.
    yields_until: Instant,
    expires_at: Instant,
    timer: Timer,
}

impl Call {
    pub(super) fn new<H>(
        identity: &Identity,
        path: Path,
        listener: SocketAddr,
        yields_until: Instant,
        cx: &mut Context<H>,
    ) -> Self {
        let (number, expires_at) = (cx.secrets.random(), cx.now + STEP_TIMEOUT);
        let mut timer = Timer::new(Target::Call(identity.id, number));
        cx.timers.set(&mut timer, expires_at);
        let stage = Stage::Unplaced(listener);
        Self {
            number,
            path,
            stage,
            channels: [None; 2],
            challenge: 0,
            has_prevailed: false,
            yields_until,
            expires_at,
            timer,
        }
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn path(&self) -> Path {
        self.path
    }

    pub(super) fn is_unplaced(&self) -> bool {
        matches!(self.stage, Stage::Unplaced(_))
    }

    /// Whether the peer has accepted either channel.
    pub(super) fn has_contact(&self) -> bool {
        !matches!(self.stage, Stage::Unplaced(_) | Stage::Opening([false, false]))
    }

    /// Whether it has accepted both.
    pub(super) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open { .. } | Stage::SaidHello(_))
    }

    pub(super) fn has_said_hello(&self) -> bool {
        matches!(self.stage, Stage::SaidHello(_))
    }

    /// True once after its `Hello`. A peer that calls again has not been reached by that.
    pub(super) fn prevails(&mut self) -> bool {
        self.has_said_hello() && !std::mem::replace(&mut self.has_prevailed, true)
    }

    pub(super) fn is_yielding(&self, now: Instant) -> bool {
        now < self.yields_until
    }

    pub(super) fn timer_fires(&mut self, due: Instant) -> bool {
        self.timer.fires(due)
    }

    /// Asks the link for both channels.
    pub(super) fn place<H>(
        &mut self,
        identity: &Identity,
        link: Option<&mut dyn Link>,
        cx: &mut Context<H>,
    ) -> Result<(), Failure> {
        let Stage::Unplaced(to) = self.stage else { return Ok(()) };
        let (link, issued) = (link.ok_or(Failure::Path)?, identity.key.issued);
        self.stage = Stage::Opening([false; 2]);
        for role in [Role::Control, Role::Data] {
            let request = Request {
                role,
                connection: self.number,
                callee: identity.peer.endpoint,
                caller: cx.endpoint_id,
                callee_ticket: identity.peer.ticket.name,
                caller_ticket: Ticket { name: issued, tag: cx.secrets.ticket_tag(issued) },
            };
            let greeting = Greeting::Request { request }.to_bytes();
            let placed = match self.path.link {
                LinkKind::Shm => link.connect_by_id(identity.peer.endpoint, &greeting),
                _ => link.connect(self.path.local, to, &greeting),
            };
            let channel = match placed {
                Ok(channel) => channel,
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    return Err(Failure::NoListener);
                }
                Err(_) => return Err(Failure::Path),
            };
            self.channels[role as usize] = Some(channel);
            cx.channels.assign(
                self.path.link,
                channel,
                Owner::Call(identity.id, self.number),
                role,
            );
        }
        Ok(())
    }

    pub(super) fn on_event<H: Host>(
        &mut self,
        identity: &Identity,
        role: Role,
        event: Event<'_>,
        cx: &mut Context<H>,
    ) -> Result<Progress, Failure> {
        match event {
            Event::Established { greeting, .. } => {
                self.on_accepted(identity, role, greeting, cx.now)
            }
            Event::Packet { bytes, .. } => {
                match (Control::decode(bytes).filter(|_| role == Role::Control), &self.stage) {
                    (Some(Control::Refuse { cause }), _) => Err(Failure::Refused(cause)),
                    (Some(Control::Welcome { signature }), Stage::SaidHello(hello)) => {
                        self.on_welcome(identity, hello, &signature, cx)
                    }
                    _ => {
                        cx.report_refusal(self.path.remote, Cause::Malformed);
                        Err(Failure::Path)
                    }
                }
            }
            Event::Rejected { greeting, .. } => Err(match Greeting::from_bytes(greeting) {
                Ok(Greeting::Reject { cause }) | Err(cause) => Failure::Refused(cause),
                Ok(_) => Failure::Refused(Cause::Malformed),
            }),
            Event::Ended { why: Ending::NoListener, .. } => Err(Failure::NoListener),
            Event::Ended { .. } => Err(Failure::Path),
            _ => Ok(Progress::None),
        }
    }

    fn on_accepted(
        &mut self,
        identity: &Identity,
        role: Role,
        greeting: &[u8],
        now: Instant,
    ) -> Result<Progress, Failure> {
        match Greeting::from_bytes(greeting) {
            Ok(Greeting::Accept { tag, challenge }) if tag == identity.peer.ticket.tag => {
                self.challenge = challenge;
            }
            // Something else has the port now.
            _ => return Err(Failure::NoListener),
        }
        self.expires_at = now + STEP_TIMEOUT + STEADY;
        if let Stage::Opening(accepted) = &mut self.stage {
            accepted[role as usize] = true;
            if *accepted == [true; 2] {
                self.stage = Stage::Open { since: now };
            }
        }
        Ok(Progress::ChannelOpened)
    }

    fn on_welcome<H>(
        &self,
        identity: &Identity,
        hello: &Hello,
        signature: &Signature,
        cx: &Context<H>,
    ) -> Result<Progress, Failure> {
        if !cx.secrets.verify(Purpose::Welcome, &self.transcript(identity, hello), signature) {
            return Err(Failure::Refused(Cause::Key));
        }
        let [Some(control), Some(data)] = self.channels else { return Err(Failure::Path) };
        Ok(Progress::Welcomed(Established {
            number: self.number,
            path: self.path,
            channels: ChannelPair { link: self.path.link, control, data },
            hello: hello.clone(),
            welcome: None,
        }))
    }

    /// Says `hello` once both channels are open. With `None`, or on trial for a return to a better
    /// path, it only keeps testing its path.
    pub(super) fn advance<H>(
        &mut self,
        identity: &Identity,
        hello: Option<Hello>,
        cx: &mut Context<H>,
    ) -> Result<(), Failure> {
        let mut at = self.expires_at;
        if cx.now >= at {
            return Err(Failure::Path);
        }
        if let [Some(control), _] = self.channels
            && self.is_open()
        {
            let is_due = |hello: &Hello| matches!(self.stage, Stage::Open { since } if !hello.is_return || cx.now >= since + STEADY);
            let command = match hello.filter(is_due) {
                Some(hello) => {
                    let signature =
                        cx.secrets.sign(Purpose::Hello, &self.transcript(identity, &hello));
                    self.stage = Stage::SaidHello(hello.clone());
                    Command::Send(Control::Hello { hello, signature })
                }
                // Also after the `Hello`, which holds up every other call until it has failed.
                None => Command::Heartbeat,
            };
            cx.channels.queue(self.path.link, control, command);
            at = at.min(cx.now + cx.config.heartbeat.min(STEADY));
        }
        cx.timers.set(&mut self.timer, at);
        Ok(())
    }

    pub(super) fn abandon<H>(self, cx: &mut Context<H>) {
        self.channels.into_iter().flatten().for_each(|it| cx.channels.close(self.path.link, it));
    }

    fn transcript<'a>(&self, identity: &Identity, hello: &'a Hello) -> Transcript<'a> {
        Transcript {
            connection: self.number,
            challenge: self.challenge,
            caller_ticket: identity.key.issued,
            callee_ticket: identity.key.received,
            hello,
        }
    }
}
