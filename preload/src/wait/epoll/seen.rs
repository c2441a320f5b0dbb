//! What a registration has been told of. Processes that share an epoll share this too, so that an edge
//! or a one-shot goes to only one of them.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use keelgram_socket::Socket;
use keelgram_sys::Result;
use keelgram_sys::memory::{self, Atomics, Mapping};
use rustix::mm::MapFlags;
use zerocopy::FromBytes;

const FRESH: u8 = 0;
const REPORTED: u8 = 1;
const SPENT: u8 = 2;

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Marks {
    arrivals: AtomicU64,
    errors: AtomicU64,
    stage: AtomicU8,
}

// SAFETY: its fields are atomics.
unsafe impl Atomics for Marks {}

pub enum Seen {
    Own(Marks),
    Shared(Arc<Mapping<0>>, usize),
}

impl Seen {
    /// Moves those that are not yet there into memory that a child will share.
    pub fn share<'a>(all: impl Iterator<Item = &'a mut Self>) -> Result<()> {
        let own: Vec<_> = all.filter(|seen| !seen.is_shared()).collect();
        if own.is_empty() {
            return Ok(());
        }
        let file = memory::create_file(c"keelgram-epoll", own.len() * size_of::<Marks>())?;
        let mapping = Arc::new(Mapping::new(file.as_fd(), MapFlags::SHARED)?);
        mapping.populate(0, mapping.bytes())?;
        for (index, seen) in own.into_iter().enumerate() {
            let old = std::mem::replace(seen, Self::Shared(Arc::clone(&mapping), index));
            let (old, new) = (old.marks(), seen.marks());
            new.arrivals.store(old.arrivals.load(Relaxed), Relaxed);
            new.errors.store(old.errors.load(Relaxed), Relaxed);
            new.stage.store(old.stage.load(Relaxed), Relaxed);
        }
        Ok(())
    }

    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Shared(..))
    }

    #[inline(always)]
    fn marks(&self) -> &Marks {
        match self {
            Self::Own(marks) => marks,
            Self::Shared(mapping, index) => &mapping.slice(index * size_of::<Marks>(), 1)[0],
        }
    }

    /// A one-shot that has fired.
    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.marks().stage.load(Relaxed) == SPENT
    }

    /// Nothing has been reported since the program registered it.
    #[inline(always)]
    pub fn is_fresh(&self) -> bool {
        self.marks().stage.load(Relaxed) == FRESH
    }

    /// Whether a datagram or an error has come since `catch_up`.
    #[inline(always)]
    pub fn has_edge(&self, socket: &Arc<Socket>) -> bool {
        let Marks { arrivals, errors, .. } = self.marks();
        let known = arrivals.load(Relaxed);
        socket.waiter().arrivals(known) != known || socket.waiter().errors() != errors.load(Relaxed)
    }

    #[inline(always)]
    pub fn catch_up(&self, socket: &Arc<Socket>) {
        let Marks { arrivals, errors, stage } = self.marks();
        arrivals.store(socket.waiter().arrivals(arrivals.load(Relaxed)), Relaxed);
        errors.store(socket.waiter().errors(), Relaxed);
        if self.is_fresh() {
            let _ = stage.compare_exchange(FRESH, REPORTED, Relaxed, Relaxed);
        }
    }

    /// False if another process got there first.
    pub fn spend(&self) -> bool {
        self.marks().stage.swap(SPENT, Relaxed) != SPENT
    }

    pub fn renew(&self) {
        self.marks().stage.store(FRESH, Relaxed);
    }
}

impl Default for Seen {
    fn default() -> Self {
        Self::Own(Marks::default())
    }
}
