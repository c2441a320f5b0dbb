//! The sender's side of a door.

use std::collections::VecDeque;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use dashmap::try_result::TryResult;
use dashmap::{DashMap, Entry};
use keelgram_proto::Fallback;
use keelgram_shm::{Inbox, Record};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::section::uncancellable;
use keelgram_sys::{Errno, Result, process, raw, sleep};

use crate::door::message::{Answer, DoorMessage, Purpose, receive_answer};
use crate::door::ring::{MAX_RINGS, OutboundRing};
use crate::door::{DoorName, trust};
use crate::runtime::order::{Rank, Ranked};
use crate::send::Datagram;
use crate::{Runtime, Socket};

const SHARDS: usize = 16;
const REMEMBERED: usize = 256;
/// A holder sends the grant microseconds after it stops reading a connection.
const GRANT_WAIT: Duration = Duration::from_millis(2);
/// How many grants in a row a sender that may not sleep passes up, before it is told to try again.
/// One that never pauses would otherwise miss them all.
const MAX_MISSED_GRANTS: usize = 32;
const TRIES: usize = 8;
/// An unread grant counts against its user's limit on descriptors in flight, which the program needs.
const MAX_AWAITED_GRANTS: usize = 16;
/// How often the beacon of a door that is full, or whose socket no hook has read, is looked up.
const BEACON_CHECK: Duration = Duration::from_millis(100);
/// What one connection may carry in files, which its buffer does not count.
const CONNECTION_FILE_BYTES: usize = 1 << 20;
/// The connections that an RDS sender, or one with an overdraft, may leave full.
const MANY_FULL_CONNECTIONS: usize = 31;

/// Datagrams through a door after which a ring is worth its setting up.
const RING_AFTER: u32 = 32;

/// A door, and the user who must have opened it if the kernel names one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DoorAddress {
    pub name: DoorName,
    pub owner: Option<u32>,
}

pub(crate) enum Outcome {
    Sent,
    /// Nothing was sent: the sender has been given the inbox, or a ring.
    Granted,
    /// Nothing more fits until a holder answers.
    Full {
        since: Tick,
    },
    Refused(Fallback),
}

/// A door that has had a datagram. The first goes in a connection of its own and asks for nothing,
/// since mapping an inbox costs more than it saves on a socket that lives for one exchange.
struct DoorClient {
    name: DoorName,
    connection: Option<Connection>,
    /// Earlier connections that were left full, and that no holder is known to have read.
    full_connections: usize,
    missed_grants: usize,
    /// When the door filled or, if later, its reader was last seen to make progress.
    full_since: Option<Tick>,
    /// Datagrams dropped that the holder has not been told of.
    drops: u32,
    began_at: Tick,
    /// The beacon when it was last looked up, and when that was.
    beacon: (Option<u32>, Tick),
    /// Datagrams sent since the last ring was granted.
    sent: u32,
    rings: Vec<Arc<OutboundRing>>,
}

struct Connection {
    fd: PrivateFd,
    opened_at: Tick,
    proof: Option<Arc<PrivateFd>>,
    /// The socket that `proof` is for.
    origin: u64,
    user: u32,
    file_bytes: usize,
}

type SharedClient = Arc<Ranked<DoorClient>>;

/// The doors that this process has sent to lately. Each has its own lock, so that system calls at
/// one delay no sender to another.
pub(crate) struct DoorClients {
    by_name: DashMap<DoorName, SharedClient, BuildHasherDefault<DefaultHasher>>,
    /// The same clients, oldest first. Its lock is held for every change to `by_name`.
    by_age: Ranked<VecDeque<(DoorName, SharedClient)>>,
}

/// Tries a shard until it is free. dashmap's own waiting parks the thread, which calls the program's
/// `malloc` and takes locks that `fork` would not release.
fn retry<R>(mut attempt: impl FnMut() -> Option<R>) -> R {
    loop {
        match attempt() {
            Some(result) => return result,
            None => sleep::briefly(Duration::from_micros(1)),
        }
    }
}

impl DoorClients {
    pub fn new() -> Self {
        Self {
            by_name: DashMap::with_hasher_and_shard_amount(BuildHasherDefault::new(), SHARDS),
            by_age: Ranked::new(Rank::DoorClientList, VecDeque::new()),
        }
    }

    pub fn send(
        &self,
        door: DoorAddress,
        origin: &Arc<Socket>,
        record: &Record,
        datagram: &Datagram<'_>,
        may_overdraw: bool,
    ) -> Outcome {
        let (payload, now) = (datagram.parts, Tick::now());
        let Some(client) = self.get(door.name) else {
            let outcome = door.send_one(origin, record, payload);
            if !matches!(outcome, Some(Outcome::Refused(_))) {
                self.add(door.name, now);
            }
            return outcome
                .unwrap_or_else(|| self.send(door, origin, record, datagram, may_overdraw));
        };
        let client = &mut *client.lock();
        if client.is_reader_unseen(now) {
            return Outcome::Refused(Fallback::ReaderUnseen);
        }
        let has_connection = client.connection.is_some()
            || client.full_since.is_some()
            || self.may_connect(origin.runtime(), now);
        let record = &Record { drops: client.drops, ..*record };
        let outcome = match has_connection {
            true => door.send_on_connection(client, origin, record, datagram, may_overdraw),
            false => (0..TRIES).find_map(|_| door.send_one(origin, record, payload)),
        };
        if matches!(outcome, Some(Outcome::Sent)) {
            (client.drops, client.sent) = (0, client.sent.saturating_add(1));
        }
        client.full_since = outcome.is_none().then(|| client.full_since.unwrap_or(now));
        outcome.unwrap_or(Outcome::Full { since: client.full_since.unwrap_or(now) })
    }

    pub fn ring(
        &self,
        door: DoorName,
        ends: (SocketAddr, SocketAddr),
    ) -> Option<Arc<OutboundRing>> {
        self.get(door)?.lock().rings.iter().find(|it| it.is_open() && it.ends() == ends).cloned()
    }

    /// Tells the holder, with the next datagram, of one that was dropped.
    pub fn note_drop(&self, door: DoorName) {
        if let Some(client) = self.get(door) {
            let mut client = client.lock();
            client.drops = client.drops.wrapping_add(1);
        }
    }

    /// Since when, if `send` would find the door as full as it last did.
    pub fn full_since(&self, door: DoorName, may_overdraw: bool) -> Option<Tick> {
        let client = self.get(door)?;
        let mut client = client.lock();
        let is_stuck = !client.connection.as_ref()?.has_room() || client.is_overdrawn(may_overdraw);
        (is_stuck && !client.is_reader_unseen(Tick::now())).then_some(client.full_since?)
    }

    /// Connections carry the identity they were made with, and may be granted what it is entitled to.
    pub fn clear(&self) {
        self.by_age.lock().drain(..).for_each(|(name, _)| self.remove(name));
    }

    fn get(&self, name: DoorName) -> Option<SharedClient> {
        retry(|| match self.by_name.try_get(&name) {
            TryResult::Locked => None,
            found => Some(found.try_unwrap().map(|client| Arc::clone(&client))),
        })
    }

    fn add(&self, name: DoorName, now: Tick) {
        let mut by_age = self.by_age.lock();
        if let Entry::Vacant(place) = retry(|| self.by_name.try_entry(name)) {
            let client = Arc::new(Ranked::new(Rank::DoorClient, DoorClient::new(name, now)));
            by_age.push_back((name, Arc::clone(&place.insert(client))));
        }
        if by_age.len() > REMEMBERED
            && let Some((oldest, _)) = by_age.pop_front()
        {
            self.remove(oldest);
        }
    }

    fn remove(&self, name: DoorName) {
        if let Entry::Occupied(place) = retry(|| self.by_name.try_entry(name)) {
            place.remove();
        }
    }

    /// Makes room for one more connection that may be sent a grant, if it can.
    fn may_connect(&self, runtime: &'static Runtime, now: Tick) -> bool {
        let by_age = self.by_age.lock();
        // A client that is in use, as the caller's is, may be about to await one.
        let awaits_grant = |client: &SharedClient| {
            client
                .try_lock()
                .is_none_or(|it| it.connection.as_ref().is_some_and(|it| it.proof.is_none()))
        };
        let has_room = || {
            by_age.iter().filter(|(_, client)| awaits_grant(client)).count() <= MAX_AWAITED_GRANTS
                && runtime.mapped_inboxes().has_room(runtime, now)
        };
        if has_room() {
            return true;
        }
        for mut client in by_age.iter().filter_map(|(_, client)| client.try_lock()) {
            let Some(connection) = &client.connection else { continue };
            if connection.events(libc::POLLIN) != 0 {
                client.end_answered_connection(runtime);
            } else if client.full_since.is_none()
                && now.since(connection.opened_at) >= keelgram_shm::unseen_reader_timeout()
            {
                client.connection = None;
            }
        }
        has_room()
    }
}

impl DoorAddress {
    /// `None` if it is worth trying again.
    fn send_one(
        self,
        origin: &Arc<Socket>,
        record: &Record,
        payload: &[IoSlice<'_>],
    ) -> Option<Outcome> {
        let sent = self.connect().and_then(|(connection, user)| {
            let proof = origin.trust().proof_for(user).or(Err(Errno::PERM))?;
            let proof = proof.as_ref().map(|file| file.as_fd());
            DoorMessage::send(connection.as_fd(), Purpose::OneDatagram, record, payload, proof)
        });
        match sent {
            Ok(()) => Some(Outcome::Sent),
            Err(Errno::PIPE | Errno::CONNRESET) => None,
            Err(error) => failure(error),
        }
    }

    /// `None` if nothing more fits.
    fn send_on_connection(
        self,
        client: &mut DoorClient,
        origin: &Arc<Socket>,
        record: &Record,
        datagram: &Datagram<'_>,
        may_overdraw: bool,
    ) -> Option<Outcome> {
        if !datagram.is_under_way && client.is_overdrawn(may_overdraw) {
            return None;
        }
        for _ in 0..TRIES {
            let purpose =
                if client.sent < RING_AFTER { Purpose::Datagram } else { Purpose::Stream };
            let connection =
                match client.connection.take().map_or_else(|| self.open_connection(), Ok) {
                    Ok(connection) => client.connection.insert(connection),
                    Err(error) => return failure(error),
                };
            match connection.send(purpose, origin, record, datagram.parts) {
                Ok(()) => return Some(Outcome::Sent),
                Err(Errno::AGAIN)
                    if client.full_connections < client.max_full_connections(may_overdraw)
                        || datagram.is_under_way =>
                {
                    client.connection = None;
                    client.full_connections += 1;
                }
                Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => {
                    if let Some(connection) =
                        client.connection.as_ref().filter(|it| it.is_grant_under_way())
                    {
                        if origin.sender().may_sleep_for(datagram) {
                            connection.await_grant();
                        } else if client.missed_grants < MAX_MISSED_GRANTS || datagram.is_under_way
                        {
                            client.missed_grants += 1;
                        } else {
                            return None;
                        }
                    } else {
                        client.missed_grants = 0;
                        if purpose == Purpose::Stream && origin.sender().may_sleep_for(datagram) {
                            client.connection.iter().for_each(Connection::await_grant);
                        }
                    }
                    if client.end_answered_connection(origin.runtime()) {
                        return Some(Outcome::Granted);
                    }
                }
                Err(error) => return failure(error),
            }
        }
        None
    }

    fn open_connection(self) -> Result<Connection> {
        let (connection, user) = self.connect()?;
        // As much as the kernel allows, so that an unanswered door holds what a UDP socket would.
        let _ =
            raw::set_option(connection.as_raw_fd(), libc::SOL_SOCKET, libc::SO_SNDBUF, &(1 << 19));
        let fd = PrivateFd::duplicate(connection.as_fd(), Fork::Close)?;
        Ok(Connection { fd, opened_at: Tick::now(), proof: None, origin: 0, user, file_bytes: 0 })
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
                DoorMessage::send(
                    connection.as_fd(),
                    Purpose::Query,
                    &Record::default(),
                    &query,
                    None,
                )
                .is_ok()
            })
        })
    }
}

impl DoorClient {
    fn new(name: DoorName, now: Tick) -> Self {
        let beacon = (None, Tick::default());
        Self {
            name,
            connection: None,
            full_connections: 0,
            missed_grants: 0,
            full_since: None,
            drops: 0,
            began_at: now,
            beacon,
            sent: 0,
            rings: Vec::new(),
        }
    }

    /// Whether the socket has gone so long with no hook reading it that none seems likely to.
    fn is_reader_unseen(&mut self, now: Tick) -> bool {
        if matches!(self.name, DoorName::Rds(_)) {
            return false;
        }
        let is_old = now.since(self.began_at) >= keelgram_shm::unseen_reader_timeout();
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
    fn max_full_connections(&self, may_overdraw: bool) -> usize {
        match self.name {
            DoorName::Udp(_) if !may_overdraw => 1,
            _ => MANY_FULL_CONNECTIONS,
        }
    }

    /// Whether a segmented send, which cannot stop half-way, has filled more connections than it may.
    fn is_overdrawn(&self, may_overdraw: bool) -> bool {
        self.full_connections > self.max_full_connections(may_overdraw)
            && self
                .connection
                .as_ref()
                .is_some_and(|connection| connection.events(libc::POLLIN) == 0)
    }

    /// Returns whether the answer was a grant.
    fn end_answered_connection(&mut self, runtime: &Runtime) -> bool {
        self.full_connections = 0;
        let answer = self.connection.take().and_then(|it| receive_answer(it.fd.as_fd()));
        answer.and_then(|answer| self.take_grant(answer, runtime)).is_some()
    }

    fn take_grant(&mut self, answer: Answer, runtime: &Runtime) -> Option<()> {
        match answer {
            Answer::Inbox(files) => {
                let (file, doorbell) = (files.first()?.as_fd(), files.get(1)?.as_fd());
                let inbox = Inbox::open_for_writing(file, doorbell).ok()?;
                inbox.note_drops(std::mem::take(&mut self.drops));
                runtime.mapped_inboxes().insert(self.name, inbox);
            }
            Answer::Ring(record, files) => {
                self.sent = 0;
                let ring = OutboundRing::open(self.name, &record, files.first()?.as_fd())?;
                self.rings.retain(|old| old.is_open() && old.ends() != ring.ends());
                (self.rings.len() < MAX_RINGS).then(|| self.rings.push(Arc::new(ring)))?;
            }
        }
        Some(())
    }
}

impl Connection {
    fn events(&self, asked: i16) -> i16 {
        raw::events_now(self.fd.as_raw_fd(), asked)
    }

    /// An answered connection counts as having room, since the next send replaces it.
    fn has_room(&self) -> bool {
        let room = if self.file_bytes < CONNECTION_FILE_BYTES { libc::POLLOUT } else { 0 };
        self.events(libc::POLLIN | room) != 0
    }

    fn send(
        &mut self,
        purpose: Purpose,
        origin: &Arc<Socket>,
        record: &Record,
        payload: &[IoSlice<'_>],
    ) -> Result<()> {
        if self.file_bytes >= CONNECTION_FILE_BYTES && !self.has_room() {
            return Err(Errno::AGAIN);
        }
        if self.origin != origin.cookie() {
            self.proof = origin.trust().proof_for(self.user).or(Err(Errno::PERM))?;
            self.origin = origin.cookie();
        }
        let proof = self.proof.as_ref().map(|file| file.as_fd());
        DoorMessage::send(self.fd.as_fd(), purpose, record, payload, proof)?;
        self.file_bytes += DoorMessage::file_bytes(payload).unwrap_or(0);
        Ok(())
    }

    /// For a connection that the holder has stopped reading.
    fn is_grant_under_way(&self) -> bool {
        let is_entitled = self.proof.is_none() && [0, self.user].contains(&process::user());
        is_entitled && self.events(libc::POLLIN) == 0
    }

    fn await_grant(&self) {
        let mut answer = [raw::poll_entry(self.fd.as_raw_fd(), libc::POLLIN)];
        let _ = uncancellable(|| sleep::poll(&mut answer, Some(GRANT_WAIT), None));
    }
}

/// `None` for a lack of room.
fn failure(error: Errno) -> Option<Outcome> {
    Some(Outcome::Refused(match error {
        Errno::AGAIN | Errno::TOOMANYREFS => return None,
        Errno::CONNREFUSED => Fallback::NoEngine,
        Errno::PERM => Fallback::Untrusted,
        _ => Fallback::Resources,
    }))
}
