//! Reads the host's discovery port, without the data path's lock.
//!
//! An asker takes silence for absence. A full answer costs several system calls, so a crowd's
//! queries are first told, cheaply, that they have arrived, and are then answered in turn.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_ops::stats::{self, Counter};
use keelgram_proto::{QUERY_BYTES, Query};
use keelgram_sys::background::{self, Handle, Next, Task};
use keelgram_sys::lock::Lock;

use crate::discovery_socket::DiscoverySocket;
use crate::driver::Driver;
use crate::{Net, Sockets};

/// Queries answered before the port is read again.
const BATCH: usize = 16;
const MAX_WAITING: usize = 2048;
/// Bounds a turn under a flood of repeats.
const MAX_READS: usize = 2 * MAX_WAITING;
/// How soon the port is read again while the engine starts.
const START_PAUSE: Duration = Duration::from_millis(1);

/// Serves the port until dropped.
pub struct SharedPort {
    _task: Handle,
    cookie: u64,
}

impl SharedPort {
    pub fn open<S: Sockets>(net: &'static Net<S>) -> io::Result<Self> {
        let socket = DiscoverySocket::shared()?;
        let cookie = socket.cookie()?;
        let reader = Arc::new(Reader { net, socket, backlog: Lock::default() });
        let task = background::start(reader.clone(), Some(reader.socket.as_fd()))?;
        Ok(Self { _task: task, cookie })
    }

    pub fn cookie(&self) -> u64 {
        self.cookie
    }
}

struct Reader<S: Sockets> {
    net: &'static Net<S>,
    socket: DiscoverySocket,
    backlog: Lock<Backlog>,
}

impl<S: Sockets> Reader<S> {
    fn read(&self, backlog: &mut Backlog) {
        // One byte more than any message, so that a longer datagram is not mistaken for one.
        let mut room = [0; QUERY_BYTES + 1];
        for _ in 0..MAX_READS {
            let next = backlog.has_room().then(|| self.socket.receive(&mut room));
            let Some((from, to, length)) = next.flatten() else { return };
            backlog.push(from, to, &room[..length]);
            if backlog.is_late() {
                self.acknowledge(backlog);
            }
        }
    }

    fn acknowledge(&self, backlog: &mut Backlog) {
        for (Arrival { from, to, .. }, query) in backlog.take_unacknowledged() {
            self.socket.send(*to, *from, &query.receipt());
            stats::add(Counter::DiscoverySent, 1);
        }
    }
}

impl<S: Sockets> Task for Reader<S> {
    fn run(&self, now: Instant) -> Next {
        let mut backlog = self.backlog.lock();
        self.read(&mut backlog);
        if !self.net.is_running() {
            self.acknowledge(&mut backlog);
            drop(backlog);
            self.net.unless_running(Net::start);
            return Next { watch: false, at: Some(now + START_PAUSE) };
        }
        if self.net.turns().is_busy() {
            self.acknowledge(&mut backlog);
        }
        let answer = |driver: &mut Driver<S>| {
            // An asker suspects a firewall if its queries are answered and its proof or call is not.
            let batch = if driver.has_callers() { BATCH / 4 } else { BATCH };
            for Arrival { from, to, bytes, .. } in (0..batch).map_while(|_| backlog.pop()) {
                driver.endpoint.handle_discovery(from, to, &bytes);
            }
            driver.endpoint.handle_timers();
            driver.flush();
        };
        let watch = self.net.with_driver(answer).is_some();
        Next { watch, at: (watch && !backlog.is_empty()).then_some(now) }
    }
}

struct Arrival {
    from: SocketAddr,
    to: IpAddr,
    bytes: Vec<u8>,
    /// `None` unless this is a query from the address that it names.
    query: Option<Query>,
}

/// What has been read and not answered, with each query once however often it came.
#[derive(Default)]
struct Backlog {
    waiting: VecDeque<Arrival>,
    queries: BTreeSet<Query>,
    /// How many at the front have been acknowledged.
    acknowledged: usize,
    has_repeat: bool,
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    fn has_room(&self) -> bool {
        self.waiting.len() < MAX_WAITING
    }

    /// Whether some asker has had to repeat itself, or will have to wait for a later batch.
    fn is_late(&self) -> bool {
        self.has_repeat || self.waiting.len() > BATCH
    }

    fn push(&mut self, from: SocketAddr, to: IpAddr, bytes: &[u8]) {
        let query = Query::recognise(from, to, bytes);
        if query.is_none_or(|query| self.queries.insert(query)) {
            self.waiting.push_back(Arrival { from, to, bytes: bytes.to_vec(), query });
        } else {
            self.has_repeat = true;
        }
    }

    fn take_unacknowledged(&mut self) -> impl Iterator<Item = (&Arrival, Query)> {
        self.has_repeat = false;
        let first = std::mem::replace(&mut self.acknowledged, self.waiting.len());
        self.waiting.range(first..).filter_map(|arrival| Some((arrival, arrival.query?)))
    }

    fn pop(&mut self) -> Option<Arrival> {
        let arrival = self.waiting.pop_front()?;
        arrival.query.inspect(|query| _ = self.queries.remove(query));
        self.acknowledged = self.acknowledged.saturating_sub(1);
        Some(arrival)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A first query about UDP from 10.0.0.1:9 to 10.0.0.2:9, by endpoint 1 with private port 7000.
    fn ask(backlog: &mut Backlog, from: &str, nonce: u8) {
        let mut query = b"KEEL\x01\0\0\0\0\0\0\0".to_vec();
        query.extend([nonce, 1, 1, 4, 10, 0, 0, 1, 0, 9, 4, 10, 0, 0, 2, 0, 9]);
        query.extend(1u64.to_be_bytes().into_iter().chain(7000u16.to_be_bytes()));
        query.resize(QUERY_BYTES, 0);
        backlog.push(from.parse().unwrap(), [10, 0, 0, 2].into(), &query);
    }

    fn nonce(query: Query) -> u8 {
        query.receipt()[12]
    }

    fn acknowledged(backlog: &mut Backlog) -> Vec<u8> {
        backlog.take_unacknowledged().map(|(_, query)| nonce(query)).collect()
    }

    #[test]
    fn a_repeated_query_waits_once_and_is_acknowledged_once() {
        let mut backlog = Backlog::default();
        ask(&mut backlog, "10.0.0.1:7000", 1);
        ask(&mut backlog, "10.0.0.1:7000", 2);
        assert!(!backlog.is_late());
        ask(&mut backlog, "10.0.0.1:7000", 1);
        assert!(backlog.is_late());
        assert_eq!(acknowledged(&mut backlog), [1, 2]);
        assert_eq!(backlog.pop().unwrap().query.map(nonce), Some(1));
        ask(&mut backlog, "10.0.0.1:7000", 1);
        assert_eq!(acknowledged(&mut backlog), [1]);
        assert_eq!(backlog.waiting.len(), 2);
    }

    #[test]
    fn a_query_that_names_another_sender_is_not_acknowledged() {
        let mut backlog = Backlog::default();
        ask(&mut backlog, "10.0.0.3:7000", 1);
        assert_eq!(acknowledged(&mut backlog), []);
    }
}
