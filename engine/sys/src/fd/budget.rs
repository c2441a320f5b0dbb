//! How many descriptors the library may keep.
//!
//! The program opens most of its own where no hook could make room first. So the library keeps only a
//! small allowance below the soft limit, and the rest between that and the hard one, where the program
//! cannot go.

use rustix::process::{Resource, getrlimit};

const LEAST: u64 = 16;
/// A session's data and control channels.
const PER_SESSION: u64 = 2;
/// The links, listeners and watchers that sessions need, on a host with few rails.
const FOR_LINKS: u64 = 12;

/// What a descriptor is wanted for. The less that is lost without it, the sooner it is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The links, before another host has asked for them.
    IdleLinks,
    /// Another process's inbox, without which datagrams go through its door.
    Grant { beside_links: bool },
    /// The inbox, bell and door of a UDP socket, which would otherwise stay with the kernel.
    Socket,
    /// A session with another host, beside those that are `open` or opening.
    Session { open: u64 },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub soft: u64,
    pub hard: u64,
}

impl Limits {
    pub fn now() -> Self {
        let limit = getrlimit(Resource::Nofile);
        let number = |limit: Option<u64>| limit.unwrap_or(u64::MAX).min(i32::MAX as u64);
        Self { soft: number(limit.current), hard: number(limit.maximum) }
    }

    /// What the library may keep below the soft limit. A program with a low one is likelier to meet it.
    pub fn allowance(self) -> u64 {
        const LOW: u64 = 4096;
        LEAST.max(self.soft.min(LOW) / 64 + self.soft.saturating_sub(LOW) / 4)
    }

    pub fn can_spare(self, need: Need, held: u64) -> bool {
        let (wanted, below) = match need {
            Need::IdleLinks => (FOR_LINKS, self.allowance() / 2),
            Need::Grant { beside_links: false } => (1, self.allowance()),
            // The links alone would use up the least allowance.
            Need::Grant { beside_links: true } => (1, self.allowance().max(LEAST + FOR_LINKS)),
            // Grants never take the room of one more socket.
            Need::Socket => (3, self.allowance() + 3),
            Need::Session { open } => {
                let unopened = (open * PER_SESSION).saturating_sub(held);
                (unopened + PER_SESSION, self.allowance() + self.soft / 16)
            }
        };
        held + wanted <= below + self.hard.saturating_sub(self.soft)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_above_the_soft_limit_is_all_the_librarys() {
        let need = Need::Grant { beside_links: false };
        let most =
            |soft, hard| (0..).find(|&held| !Limits { soft, hard }.can_spare(need, held)).unwrap();
        assert_eq!([most(1024, 1024), most(4096, 4096), most(65536, 65536)], [16, 64, 15424]);
        assert_eq!(most(1024, 4096), 16 + 3072);
    }
}
