//! A little room for each source in a stalled inbox, so that a flood keeps no other source out.

use crate::store::Store;

const SHARE_BYTES: usize = 16 << 10;
/// What a datagram is charged beyond its payload.
const OVERHEAD_BYTES: usize = 1 << 10;

/// What one source has added to a stalled inbox. It is forgiven once the first of it has been read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    first_position: u64,
    charged_bytes: usize,
}

impl Share {
    pub fn has_room(&self, inbox: &Store) -> bool {
        self.charged_bytes < SHARE_BYTES || self.is_forgiven(inbox)
    }

    /// Call before the datagram is queued.
    pub fn charge(&mut self, inbox: &Store, bytes: usize) {
        if self.charged_bytes == 0 || self.is_forgiven(inbox) {
            *self = Self { first_position: inbox.queue().end(), charged_bytes: 0 };
        }
        self.charged_bytes = self.charged_bytes.saturating_add(bytes + OVERHEAD_BYTES);
    }

    fn is_forgiven(&self, inbox: &Store) -> bool {
        inbox.queue().position() > self.first_position
    }
}
