//! The routed sockets of this process.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;

use crate::Socket;
use crate::door::DoorName;
use crate::runtime::order::{Guard, Rank, Ranked};

pub struct Registry(Ranked<Index>);

pub(crate) struct Index {
    by_cookie: BTreeMap<u64, Arc<Socket>>,
    rds_cookies: BTreeMap<SocketAddr, u64>,
}

impl Registry {
    pub(crate) const fn new() -> Self {
        Self(Ranked::new(
            Rank::Registry,
            Index { by_cookie: BTreeMap::new(), rds_cookies: BTreeMap::new() },
        ))
    }

    pub(crate) fn insert(&self, socket: &Arc<Socket>) {
        let mut index = self.0.lock();
        index.by_cookie.insert(socket.cookie(), Arc::clone(socket));
        if let Some(DoorName::Rds(address)) = socket.door().name() {
            index.rds_cookies.insert(address, socket.cookie());
        }
        stats::set(Counter::Nports, index.by_cookie.len() as u64);
    }

    pub(crate) fn remove(&self, socket: &Arc<Socket>) {
        let mut index = self.0.lock();
        index.by_cookie.remove(&socket.cookie());
        if let Some(DoorName::Rds(address)) = socket.door().name() {
            index.rds_cookies.remove(&address);
        }
        stats::set(Counter::Nports, index.by_cookie.len() as u64);
    }

    pub fn by_cookie(&self, cookie: u64) -> Option<Arc<Socket>> {
        self.0.lock().by_cookie.get(&cookie).cloned()
    }

    pub(crate) fn by_door(&self, name: DoorName) -> Option<Arc<Socket>> {
        let index = self.0.lock();
        let cookie = match &name {
            DoorName::Udp(cookie) => cookie,
            DoorName::Rds(address) => index.rds_cookies.get(address)?,
        };
        index.by_cookie.get(cookie).cloned()
    }

    pub(crate) fn has_rds(&self) -> bool {
        !self.0.lock().rds_cookies.is_empty()
    }

    pub fn all(&self) -> Vec<Arc<Socket>> {
        self.lock().1
    }

    /// All the sockets, and a guard that keeps them so.
    pub(crate) fn lock(&self) -> (Guard<'_, Index>, Vec<Arc<Socket>>) {
        let index = self.0.lock();
        let sockets = index.by_cookie.values().cloned().collect();
        (index, sockets)
    }
}
