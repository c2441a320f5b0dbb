//! How much the flows' queues hold, in all and for each socket.

use std::time::Instant;

use slotmap::SlotMap;

slotmap::new_key_type! {
    /// One sending socket's account.
    pub(crate) struct AccountId;
}

pub(crate) struct SendMemory {
    /// Payload and overhead.
    charged_bytes: usize,
    payload_bytes: SlotMap<AccountId, usize>,
    grew_at: Instant,
}

impl SendMemory {
    pub(super) fn new(now: Instant) -> Self {
        Self { charged_bytes: 0, payload_bytes: SlotMap::default(), grew_at: now }
    }

    pub(crate) fn open_account(&mut self) -> AccountId {
        self.payload_bytes.insert(0)
    }

    pub(crate) fn close_account(&mut self, account: AccountId) {
        self.payload_bytes.remove(account);
    }

    #[inline]
    pub(crate) fn charge(
        &mut self,
        account: AccountId,
        payload: usize,
        charged: usize,
        now: Instant,
    ) {
        self.payload_bytes[account] += payload;
        self.charged_bytes += charged;
        self.grew_at = now;
    }

    #[inline]
    pub(crate) fn refund(&mut self, account: AccountId, payload: usize, charged: usize) {
        self.payload_bytes[account] -= payload;
        self.charged_bytes -= charged;
    }

    #[inline]
    pub(crate) fn charged_bytes(&self) -> usize {
        self.charged_bytes
    }

    #[inline]
    pub(crate) fn payload_bytes(&self, account: AccountId) -> usize {
        self.payload_bytes[account]
    }

    /// When any flow last found room.
    pub(crate) fn grew_at(&self) -> Instant {
        self.grew_at
    }
}
