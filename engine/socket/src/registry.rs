//! The routed sockets of this process.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use keelgram_ops::stats::{self, Counter};
use keelgram_sys::lock::Lock;

use crate::Socket;
use crate::door::DoorName;

pub(crate) struct Registry {
    by_cookie: BTreeMap<u64, Arc<Socket>>,
    rds_cookies: BTreeMap<SocketAddr, u64>,
}

pub(crate) static REGISTRY: Lock<Registry> =
    Lock::new(Registry { by_cookie: BTreeMap::new(), rds_cookies: BTreeMap::new() });

pub(crate) fn insert(socket: &Arc<Socket>) {
    let mut registry = REGISTRY.lock();
    registry.by_cookie.insert(socket.cookie, Arc::clone(socket));
    if let Some(DoorName::Rds(address)) = socket.door_name() {
        registry.rds_cookies.insert(address, socket.cookie);
    }
    stats::set(Counter::Nports, registry.by_cookie.len() as u64);
}

pub(crate) fn remove(socket: &Socket) {
    let mut registry = REGISTRY.lock();
    registry.by_cookie.remove(&socket.cookie);
    if let Some(DoorName::Rds(address)) = socket.door_name() {
        registry.rds_cookies.remove(&address);
    }
    stats::set(Counter::Nports, registry.by_cookie.len() as u64);
}

pub fn by_cookie(cookie: u64) -> Option<Arc<Socket>> {
    REGISTRY.lock().by_cookie.get(&cookie).cloned()
}

pub(crate) fn by_door(name: DoorName) -> Option<Arc<Socket>> {
    let registry = REGISTRY.lock();
    let cookie = match &name {
        DoorName::Udp(cookie) => cookie,
        DoorName::Rds(address) => registry.rds_cookies.get(address)?,
    };
    registry.by_cookie.get(cookie).cloned()
}

pub fn has_rds() -> bool {
    !REGISTRY.lock().rds_cookies.is_empty()
}

pub fn all() -> Vec<Arc<Socket>> {
    REGISTRY.lock().sockets()
}

impl Registry {
    pub(crate) fn sockets(&self) -> Vec<Arc<Socket>> {
        self.by_cookie.values().cloned().collect()
    }
}
