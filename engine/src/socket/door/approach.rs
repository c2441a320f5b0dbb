//! The sender's side of a door.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::RecvFlags;

use super::{DoorName, Letter, Purpose, receive_grant, trust};
use crate::inbox::{self, Inbox, Record};
use crate::socket::{Socket, grants};
use crate::stats::Counter;
use crate::sys::clock::Tick;
use crate::sys::fd::{Fork, PrivateFd};
use crate::sys::lock::Lock;
use crate::sys::process::PerProcess;
use crate::sys::section::uncancellable;
use crate::sys::{Errno, Result, raw, sleep};

/// Doors remembered, and so the most connections kept open.
const REMEMBERED: usize = 256;
/// A holder sends the grant microseconds after it stops reading a connection.
const GRANT_WAIT: Duration = Duration::from_millis(2);
const TRIES: usize = 8;

/// A door, and the user who must have opened it if the kernel names one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Door {
    pub name: DoorName,
    pub owner: Option<u32>,
}

pub enum Outcome {
    Sent,
    /// Nothing was sent: the inbox is now in `grants`.
    Granted,
    /// Nothing more fits until a holder answers.
    Full,
    /// Nobody has answered for so long that no hook seems to see the reader.
    Unanswered,
    Refused(Counter),
}

/// A door that has had a datagram. The first goes in a connection of its own and asks for nothing,
/// since mapping an inbox costs more than it saves on a socket that lives for one exchange.
struct Visit {
    name: DoorName,
    line: Option<Line>,
    /// Earlier connections that were left full, and that no holder is known to have read.
    full_lines: usize,
    full_since: Option<Tick>,
}

struct Line {
    connection: PrivateFd,
    opened_at: Tick,
    proof: Option<Arc<PrivateFd>>,
    /// The socket that `proof` is for.
    origin: u64,
    user: u32,
}

static VISITS: PerProcess<Lock<VecDeque<Visit>>> = PerProcess::new();

impl Door {
    pub fn send(self, origin: &Socket, record: &Record, payload: &[IoSlice<'_>]) -> Outcome {
        let mut visits = VISITS.get_or_init(Lock::default).lock();
        let Some(visit) = visits.iter_mut().rev().find(|visit| visit.name == self.name) else {
            let outcome = self.send_one(origin, record, payload);
            if !matches!(outcome, Some(Outcome::Refused(_))) {
                if visits.len() == REMEMBERED {
                    visits.pop_front();
                }
                visits.push_back(Visit {
                    name: self.name,
                    line: None,
                    full_lines: 0,
                    full_since: None,
                });
            }
            drop(visits);
            return outcome.unwrap_or_else(|| self.send(origin, record, payload));
        };
        let outcome = self.send_on_line(visit, origin, record, payload);
        let now = Tick::now();
        match outcome {
            Outcome::Full
                if now.since(*visit.full_since.get_or_insert(now)) >= inbox::patience() =>
            {
                Outcome::Unanswered
            }
            Outcome::Full => outcome,
            _ => {
                visit.full_since = None;
                outcome
            }
        }
    }

    /// Whether `send` would find the door as full as it last did.
    pub fn is_full(self) -> bool {
        let visits = VISITS.get_or_init(Lock::default).lock();
        visits.iter().rev().find(|visit| visit.name == self.name).is_some_and(|visit| {
            let is_recent = |since| Tick::now().since(since) < inbox::patience();
            let is_stuck = |line: &Line| {
                raw::events_now(line.connection.as_raw_fd(), libc::POLLIN | libc::POLLOUT) == 0
            };
            visit.full_since.is_some_and(is_recent) && visit.line.as_ref().is_some_and(is_stuck)
        })
    }

    /// `None` if it is worth trying again.
    fn send_one(
        self,
        origin: &Socket,
        record: &Record,
        payload: &[IoSlice<'_>],
    ) -> Option<Outcome> {
        let sent = self.connect().and_then(|(connection, user)| {
            let proof = origin.proof_for(user).or(Err(Errno::PERM))?;
            let proof = proof.as_ref().map(|file| file.as_fd());
            Letter::send(connection.as_fd(), Purpose::OneDatagram, record, payload, proof)
        });
        match sent {
            Ok(()) => Some(Outcome::Sent),
            Err(Errno::PIPE | Errno::CONNRESET | Errno::AGAIN) => None,
            Err(error) => Some(failure(error)),
        }
    }

    fn send_on_line(
        self,
        visit: &mut Visit,
        origin: &Socket,
        record: &Record,
        payload: &[IoSlice<'_>],
    ) -> Outcome {
        for _ in 0..TRIES {
            let line = match visit.line.take().map_or_else(|| self.open_line(), Ok) {
                Ok(line) => visit.line.insert(line),
                Err(error) => return failure(error),
            };
            let is_overdue = Tick::now().since(line.opened_at) >= inbox::patience();
            let events = || raw::events_now(line.connection.as_raw_fd(), libc::POLLIN);
            if matches!(self.name, DoorName::Udp(_)) && is_overdue && events() == 0 {
                return Outcome::Unanswered;
            }
            match line.send(origin, record, payload) {
                Ok(()) => return Outcome::Sent,
                Err(Errno::AGAIN) if visit.full_lines < self.most_full_lines() => {
                    visit.line = None;
                    visit.full_lines += 1;
                }
                Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => {
                    visit.full_lines = 0;
                    if let Some(inbox) = visit.line.take().and_then(Line::into_grant) {
                        grants::insert(self.name, inbox);
                        return Outcome::Granted;
                    }
                }
                Err(error) => return failure(error),
            }
        }
        Outcome::Full
    }

    /// One connection holds some hundred small datagrams. With these, a stopped receiver takes
    /// about what its kernel socket would.
    fn most_full_lines(self) -> usize {
        match self.name {
            DoorName::Udp(_) => 1,
            DoorName::Rds(_) => 31,
        }
    }

    fn open_line(self) -> Result<Line> {
        let (connection, user) = self.connect()?;
        // As much as the kernel allows, so that an unanswered door holds what a UDP socket would.
        let _ =
            raw::set_option(connection.as_raw_fd(), libc::SOL_SOCKET, libc::SO_SNDBUF, &(1 << 19));
        let connection = PrivateFd::duplicate(connection.as_fd(), Fork::Close)?;
        Ok(Line { connection, opened_at: Tick::now(), proof: None, origin: 0, user })
    }

    fn connect(self) -> Result<(std::os::fd::OwnedFd, u32)> {
        let (connection, user) = self.name.connect()?;
        let is_genuine = self.owner.is_none_or(|owner| trust::may_keep_door(user, owner));
        if is_genuine { Ok((connection, user)) } else { Err(Errno::PERM) }
    }

    /// Hands another host's question to the holders.
    pub fn relay(self, query: &[u8]) -> bool {
        (0..TRIES).any(|_| {
            self.connect().is_ok_and(|(connection, _)| {
                let query = [IoSlice::new(query)];
                Letter::send(connection.as_fd(), Purpose::Query, &Record::default(), &query, None)
                    .is_ok()
            })
        })
    }
}

impl Line {
    fn send(&mut self, origin: &Socket, record: &Record, payload: &[IoSlice<'_>]) -> Result<()> {
        if self.origin != origin.cookie {
            self.proof = origin.proof_for(self.user).or(Err(Errno::PERM))?;
            self.origin = origin.cookie;
        }
        let proof = self.proof.as_ref().map(|file| file.as_fd());
        Letter::send(self.connection.as_fd(), Purpose::Datagram, record, payload, proof)
    }

    fn into_grant(self) -> Option<Inbox> {
        let mut answer = [raw::poll_entry(self.connection.as_raw_fd(), libc::POLLIN)];
        let _ = uncancellable(|| sleep::poll(&mut answer, Some(GRANT_WAIT), None));
        let files = receive_grant(self.connection.as_fd(), RecvFlags::empty()).ok()?;
        Inbox::open(files.first()?.as_fd(), files.get(1)?.as_fd()).ok()
    }
}

fn failure(error: Errno) -> Outcome {
    match error {
        Errno::AGAIN | Errno::TOOMANYREFS => Outcome::Full,
        Errno::CONNREFUSED => Outcome::Refused(Counter::FallbackNoEngine),
        Errno::PERM => Outcome::Refused(Counter::FallbackUntrusted),
        _ => Outcome::Refused(Counter::FallbackResources),
    }
}

/// Connections carry the identity they were made with, and may be granted what it is entitled to.
pub fn forget_all() {
    if let Some(visits) = VISITS.get() {
        visits.lock().clear();
    }
}
