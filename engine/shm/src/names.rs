//! A socket's addresses, kept in the inbox so that a change by one holder reaches the others.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use keelgram_sys::sockaddr;

use crate::Store;

const MAX_READS: usize = 64;

/// IPv4 is never mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Names {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

impl Store {
    #[inline(always)]
    pub fn names(&self) -> Names {
        let state = &self.header().socket;
        // A second change reuses the copy being read. The bound is for a peer that scribbles.
        let mut words = [0; 6];
        for _ in 0..MAX_READS {
            let version = state.names_version.load(Acquire);
            words = state.names[version as usize % 2].each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            if state.names_version.load(Relaxed) == version {
                break;
            }
        }
        let name = |at: usize| {
            let rest = words[at + 2];
            (rest & 1 << 16 != 0).then(|| {
                let ip = sockaddr::ip_from_words([words[at], words[at + 1]]);
                sockaddr::scoped(ip, rest as u16, (rest >> 32) as u32)
            })
        };
        Names { local: name(0), peer: name(3) }
    }

    pub fn set_names(&self, names: Names) {
        let state = &self.header().socket;
        let version = state.names_version.load(Relaxed).wrapping_add(1);
        let values = [names.local, names.peer].map(|name| {
            name.map_or([0; 3], |name| {
                let [high, low] = sockaddr::ip_words(name.ip());
                [
                    high,
                    low,
                    u64::from(sockaddr::scope(name)) << 32 | 1 << 16 | u64::from(name.port()),
                ]
            })
        });
        fence(Release);
        for (word, &value) in state.names[version as usize % 2].iter().zip(values.as_flattened()) {
            word.store(value, Relaxed);
        }
        state.names_version.store(version, Release);
        self.revise();
        self.unsettle_routes();
    }
}
