//! The sender's side of a door.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_ops::stats::Counter;
use keelgram_shm::{Inbox, Record};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::lock::Lock;
use keelgram_sys::process::PerProcess;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{Errno, Result, process, raw, sleep};
use rustix::net::RecvFlags;

use super::{DoorName, Letter, Purpose, receive_grant, trust};
use crate::send::Datagram;
use crate::{Socket, grants};

const REMEMBERED: usize = 256;
/// A holder sends the grant microseconds after it stops reading a connection.
const GRANT_WAIT: Duration = Duration::from_millis(2);
/// How many grants in a row a sender that may not sleep passes up, before it is told to try again.
/// One that never pauses would otherwise miss them all.
const MOST_MISSED_GRANTS: usize = 32;
const TRIES: usize = 8;
/// An unread grant counts against its user's limit on descriptors in flight, which the program needs.
const MOST_AWAITED_GRANTS: usize = 16;
/// How often the beacon of a door that is full, or whose socket no hook has read, is looked up.
const BEACON_CHECK: Duration = Duration::from_millis(100);
/// What one connection may carry in files, which its buffer does not count.
const LINE_FILE_BYTES: usize = 1 << 20;
/// The connections that an RDS sender, or one with an overdraft, may leave full.
const MANY_FULL_LINES: usize = 31;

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
    Full {
        since: Tick,
    },
    Refused(Counter),
}

/// A door that has had a datagram. The first goes in a connection of its own and asks for nothing,
/// since mapping an inbox costs more than it saves on a socket that lives for one exchange.
struct Visit {
    name: DoorName,
    line: Option<Line>,
    /// Earlier connections that were left full, and that no holder is known to have read.
    full_lines: usize,
    missed_grants: usize,
    /// When the door filled or, if later, its reader was last seen to make progress.
    full_since: Option<Tick>,
    /// Datagrams dropped that the holder has not been told of.
    drops: u32,
    began_at: Tick,
    /// The beacon when it was last looked up, and when that was.
    beacon: (Option<u32>, Tick),
}

struct Line {
    connection: PrivateFd,
    opened_at: Tick,
    proof: Option<Arc<PrivateFd>>,
    /// The socket that `proof` is for.
    origin: u64,
    user: u32,
    file_bytes: usize,
}

static VISITS: PerProcess<Lock<VecDeque<Visit>>> = PerProcess::new();

impl Door {
    pub fn send(
        self,
        origin: &Socket,
        record: &Record,
        datagram: &Datagram<'_>,
        may_overdraw: bool,
    ) -> Outcome {
        let (payload, now) = (datagram.parts, Tick::now());
        let mut visits = VISITS.get_or_init(Lock::default).lock();
        let Some(index) = visits.iter().rposition(|visit| visit.name == self.name) else {
            let outcome = self.send_one(origin, record, payload);
            if !matches!(outcome, Some(Outcome::Refused(_))) {
                if visits.len() == REMEMBERED {
                    visits.pop_front();
                }
                visits.push_back(Visit::new(self.name, now));
            }
            drop(visits);
            return outcome.unwrap_or_else(|| self.send(origin, record, datagram, may_overdraw));
        };
        if visits[index].is_unheard(now) {
            return Outcome::Refused(Counter::FallbackUnheard);
        }
        let visit = &visits[index];
        let has_line =
            visit.line.is_some() || visit.full_since.is_some() || may_open_line(&mut visits, now);
        let visit = &mut visits[index];
        let record = &Record { drops: visit.drops, ..*record };
        let outcome = match has_line {
            true => self.send_on_line(visit, origin, record, datagram, may_overdraw),
            false => (0..TRIES).find_map(|_| self.send_one(origin, record, payload)),
        };
        if matches!(outcome, Some(Outcome::Sent)) {
            visit.drops = 0;
        }
        visit.full_since = outcome.is_none().then(|| visit.full_since.unwrap_or(now));
        outcome.unwrap_or(Outcome::Full { since: visit.full_since.unwrap_or(now) })
    }

    /// Tells the holder, with the next datagram, of one that was dropped.
    pub fn note_drop(self) {
        let mut visits = VISITS.get_or_init(Lock::default).lock();
        if let Some(visit) = visits.iter_mut().rfind(|visit| visit.name == self.name) {
            visit.drops = visit.drops.wrapping_add(1);
        }
    }

    /// Since when, if `send` would find the door as full as it last did.
    pub fn full_since(self, may_overdraw: bool) -> Option<Tick> {
        let mut visits = VISITS.get_or_init(Lock::default).lock();
        let visit = visits.iter_mut().rfind(|visit| visit.name == self.name)?;
        let is_stuck = !visit.line.as_ref()?.has_room() || visit.is_overdrawn(may_overdraw);
        (is_stuck && !visit.is_unheard(Tick::now())).then_some(visit.full_since?)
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
            Err(Errno::PIPE | Errno::CONNRESET) => None,
            Err(error) => failure(error),
        }
    }

    /// `None` if nothing more fits.
    fn send_on_line(
        self,
        visit: &mut Visit,
        origin: &Socket,
        record: &Record,
        datagram: &Datagram<'_>,
        may_overdraw: bool,
    ) -> Option<Outcome> {
        if !datagram.is_under_way && visit.is_overdrawn(may_overdraw) {
            return None;
        }
        for _ in 0..TRIES {
            let line = match visit.line.take().map_or_else(|| self.open_line(), Ok) {
                Ok(line) => visit.line.insert(line),
                Err(error) => return failure(error),
            };
            match line.send(origin, record, datagram.parts) {
                Ok(()) => return Some(Outcome::Sent),
                Err(Errno::AGAIN)
                    if visit.full_lines < visit.most_full_lines(may_overdraw)
                        || datagram.is_under_way =>
                {
                    visit.line = None;
                    visit.full_lines += 1;
                }
                Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => {
                    if let Some(line) = visit.line.as_ref().filter(|it| it.is_grant_under_way()) {
                        if origin.may_sleep_for(datagram) {
                            line.await_grant();
                        } else if visit.missed_grants < MOST_MISSED_GRANTS || datagram.is_under_way
                        {
                            visit.missed_grants += 1;
                        } else {
                            return None;
                        }
                    } else {
                        visit.missed_grants = 0;
                    }
                    if visit.end_answered_line() {
                        return Some(Outcome::Granted);
                    }
                }
                Err(error) => return failure(error),
            }
        }
        None
    }

    fn open_line(self) -> Result<Line> {
        let (connection, user) = self.connect()?;
        // As much as the kernel allows, so that an unanswered door holds what a UDP socket would.
        let _ =
            raw::set_option(connection.as_raw_fd(), libc::SOL_SOCKET, libc::SO_SNDBUF, &(1 << 19));
        let connection = PrivateFd::duplicate(connection.as_fd(), Fork::Close)?;
        Ok(Line { connection, opened_at: Tick::now(), proof: None, origin: 0, user, file_bytes: 0 })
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

/// Makes room for one more line that may be sent a grant, if it can.
fn may_open_line(visits: &mut VecDeque<Visit>, now: Tick) -> bool {
    let awaits_grant = |visit: &Visit| visit.line.as_ref().is_some_and(|line| line.proof.is_none());
    let has_room = |visits: &VecDeque<Visit>| {
        visits.iter().filter(|visit| awaits_grant(visit)).count() < MOST_AWAITED_GRANTS
            && grants::has_room(now)
    };
    if has_room(visits) {
        return true;
    }
    for visit in visits.iter_mut() {
        let Some(line) = &visit.line else { continue };
        if line.events(libc::POLLIN) != 0 {
            visit.end_answered_line();
        } else if visit.full_since.is_none()
            && now.since(line.opened_at) >= keelgram_shm::patience()
        {
            visit.line = None;
        }
    }
    has_room(visits)
}

impl Visit {
    fn new(name: DoorName, now: Tick) -> Self {
        let beacon = (None, Tick::default());
        Self {
            name,
            line: None,
            full_lines: 0,
            missed_grants: 0,
            full_since: None,
            drops: 0,
            began_at: now,
            beacon,
        }
    }

    /// Whether the socket has gone so long with no hook reading it that none seems likely to.
    fn is_unheard(&mut self, now: Tick) -> bool {
        if matches!(self.name, DoorName::Rds(_)) {
            return false;
        }
        let is_old = now.since(self.began_at) >= keelgram_shm::patience();
        let (before, asked_at) = self.beacon;
        let has_been_full = self.full_since.is_some_and(|since| since != now);
        if (has_been_full || is_old && before.is_none()) && now.since(asked_at) >= BEACON_CHECK {
            self.beacon = (self.name.beacon(), now);
            if before.is_some() && self.beacon.0 != before {
                self.full_since = self.full_since.map(|_| now);
            }
        }
        is_old && self.beacon.0.is_none()
    }

    /// One connection holds some hundred small datagrams. With two, a stopped receiver takes about
    /// what its kernel socket would.
    fn most_full_lines(&self, may_overdraw: bool) -> usize {
        match self.name {
            DoorName::Udp(_) if !may_overdraw => 1,
            _ => MANY_FULL_LINES,
        }
    }

    /// Whether a segmented send, which cannot stop half-way, has filled more connections than it may.
    fn is_overdrawn(&self, may_overdraw: bool) -> bool {
        self.full_lines > self.most_full_lines(may_overdraw)
            && self.line.as_ref().is_some_and(|line| line.events(libc::POLLIN) == 0)
    }

    /// Returns whether the answer was a grant.
    fn end_answered_line(&mut self) -> bool {
        self.full_lines = 0;
        let inbox = self.line.take().and_then(Line::into_grant);
        inbox.as_ref().inspect(|inbox| inbox.note_drops(std::mem::take(&mut self.drops)));
        inbox.map(|inbox| grants::insert(self.name, inbox)).is_some()
    }
}

impl Line {
    fn events(&self, asked: i16) -> i16 {
        raw::events_now(self.connection.as_raw_fd(), asked)
    }

    /// An answered line counts as having room, since the next send replaces it.
    fn has_room(&self) -> bool {
        let room = if self.file_bytes < LINE_FILE_BYTES { libc::POLLOUT } else { 0 };
        self.events(libc::POLLIN | room) != 0
    }

    fn send(&mut self, origin: &Socket, record: &Record, payload: &[IoSlice<'_>]) -> Result<()> {
        if self.file_bytes >= LINE_FILE_BYTES && !self.has_room() {
            return Err(Errno::AGAIN);
        }
        if self.origin != origin.cookie {
            self.proof = origin.proof_for(self.user).or(Err(Errno::PERM))?;
            self.origin = origin.cookie;
        }
        let proof = self.proof.as_ref().map(|file| file.as_fd());
        Letter::send(self.connection.as_fd(), Purpose::Datagram, record, payload, proof)?;
        self.file_bytes += Letter::file_bytes(payload).unwrap_or(0);
        Ok(())
    }

    /// For a line that the holder has stopped reading.
    fn is_grant_under_way(&self) -> bool {
        let is_entitled = self.proof.is_none() && [0, self.user].contains(&process::user());
        is_entitled && self.events(libc::POLLIN) == 0
    }

    fn await_grant(&self) {
        let mut answer = [raw::poll_entry(self.connection.as_raw_fd(), libc::POLLIN)];
        let _ = uncancellable(|| sleep::poll(&mut answer, Some(GRANT_WAIT), None));
    }

    fn into_grant(self) -> Option<Inbox> {
        let files = receive_grant(self.connection.as_fd(), RecvFlags::empty()).ok()?;
        Inbox::open_for_writing(files.first()?.as_fd(), files.get(1)?.as_fd()).ok()
    }
}

/// `None` for a lack of room.
fn failure(error: Errno) -> Option<Outcome> {
    Some(Outcome::Refused(match error {
        Errno::AGAIN | Errno::TOOMANYREFS => return None,
        Errno::CONNREFUSED => Counter::FallbackNoEngine,
        Errno::PERM => Counter::FallbackUntrusted,
        _ => Counter::FallbackResources,
    }))
}

/// Connections carry the identity they were made with, and may be granted what it is entitled to.
pub fn forget_all() {
    if let Some(visits) = VISITS.get() {
        visits.lock().clear();
    }
}
