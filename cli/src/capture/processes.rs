//! The processes that a capture listens to, as they come and go.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail};
use keelgram_ops::stats::tap::{LEASE, Listener, Sighting};
use keelgram_shm::stamp_until;

use crate::procfs::{self, directory};
use crate::{text, unrouted};

const SEARCH_INTERVAL: Duration = Duration::from_millis(100);

type Listeners = BTreeMap<u32, Listener>;

pub struct Processes {
    /// Empty for all that the caller may inspect.
    named: Vec<u32>,
    listeners: Arc<Mutex<Listeners>>,
    renewed_at: Instant,
    /// Of those that have ended.
    missed: u64,
}

impl Processes {
    pub fn attach(named: &[u32]) -> Result<Self> {
        let mut listeners = Listeners::new();
        for pid in candidates(named) {
            match Listener::attach(&directory(pid), false, stamp_until) {
                Ok(Some(listener)) => drop(listeners.insert(pid, listener)),
                _ if named.is_empty() => {}
                Ok(None) => {
                    let cause = text::printable(&unrouted::cause(pid));
                    eprintln!("keelgram: process {pid} has no routed socket yet: {cause}");
                }
                Err(error) if error.kind() == ErrorKind::NotFound => bail!("no process {pid}"),
                Err(error) => {
                    bail!("cannot capture process {pid}: {error}; only root and its own user may")
                }
            }
        }
        let listeners = Arc::new(Mutex::new(listeners));
        let (wanted, found) = (named.to_vec(), Arc::downgrade(&listeners));
        thread::spawn(move || search(&wanted, &found));
        Ok(Self { named: named.into(), listeners, renewed_at: Instant::now(), missed: 0 })
    }

    pub fn len(&self) -> usize {
        lock(&self.listeners).len()
    }

    pub fn have_all_ended(&self) -> bool {
        !self.named.is_empty() && self.len() == 0 && self.named.iter().all(|&pid| has_ended(pid))
    }

    pub fn drain(&mut self, mut visit: impl FnMut(Sighting, &[u8])) {
        let mut listeners = lock(&self.listeners);
        if self.renewed_at.elapsed() > LEASE / 8 {
            self.renewed_at = Instant::now();
            for (pid, listener) in std::mem::take(&mut *listeners) {
                if listener.renew() {
                    listeners.insert(pid, listener);
                } else {
                    self.missed = self.missed.saturating_add(listener.finish(&mut visit));
                }
            }
        }
        listeners.values_mut().for_each(|listener| listener.drain(&mut visit));
    }

    /// Returns how many datagrams were missed.
    pub fn finish(self) -> u64 {
        let listeners = std::mem::take(&mut *lock(&self.listeners)).into_values();
        listeners.map(|it| it.finish(|_, _| {})).fold(self.missed, u64::saturating_add)
    }
}

/// In a thread of its own: on a large host, one search takes longer than a ring lasts.
fn search(named: &[u32], listeners: &Weak<Mutex<Listeners>>) {
    while let Some(listeners) = listeners.upgrade() {
        let start = Instant::now();
        for pid in candidates(named) {
            let is_known = lock(&listeners).contains_key(&pid);
            if !is_known
                && let Ok(Some(listener)) = Listener::attach(&directory(pid), true, stamp_until)
            {
                lock(&listeners).insert(pid, listener);
            }
        }
        thread::sleep(SEARCH_INTERVAL.max(4 * start.elapsed()));
    }
}

fn candidates(named: &[u32]) -> Vec<u32> {
    if named.is_empty() { procfs::process_ids() } else { named.into() }
}

/// True of a zombie too.
fn has_ended(pid: u32) -> bool {
    fs::read_link(directory(pid).join("exe")).is_err_and(|it| it.kind() == ErrorKind::NotFound)
}

fn lock(listeners: &Mutex<Listeners>) -> MutexGuard<'_, Listeners> {
    listeners.lock().expect("no thread panics")
}
