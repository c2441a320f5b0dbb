//! One direction of a lane: its lock, its socket, and what it has learnt.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_sys::lock::SpinLock;
use keelgram_sys::unlikely;

use crate::Socket;

const CLOSED: u8 = 0;

/// What a lane is open for: inboxes on this host, or sessions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Local = 1,
    Remote = 2,
}

/// One thread may send while another receives, so each direction has its own cache lines.
#[repr(C, align(64))]
pub(super) struct Side<T> {
    /// `CLOSED` once what was learnt has lapsed. It spares calls that the lane cannot serve the attempt.
    traffic: AtomicU8,
    state: SpinLock<Option<(Arc<Socket>, Option<T>)>>,
}

impl<T> Default for Side<T> {
    fn default() -> Self {
        Self { traffic: AtomicU8::new(CLOSED), state: SpinLock::default() }
    }
}

impl<T> Side<T> {
    pub fn attach(&self, socket: Option<&Arc<Socket>>) {
        self.traffic.store(CLOSED, Relaxed);
        let new = socket.map(|socket| (Arc::clone(socket), None));
        drop(self.state.with(|state| std::mem::replace(state, new)));
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.traffic.load(Relaxed) != CLOSED
    }

    /// Only a hint: each way checks for itself that it fits the call.
    #[inline(always)]
    pub fn is_open_for(&self, traffic: Traffic) -> bool {
        self.traffic.load(Relaxed) == traffic as u8
    }

    pub fn open(&self, socket: &Arc<Socket>, traffic: Traffic, learnt: T) {
        self.state.try_with(|state| {
            // The number may have been closed, and given to another socket.
            let (_, known) = state.as_mut().filter(|(own, _)| Arc::ptr_eq(own, socket))?;
            *known = Some(learnt);
            self.traffic.store(traffic as u8, Relaxed);
            Some(())
        });
    }

    #[inline(always)]
    pub fn enter<R>(&self, work: impl FnOnce(&Arc<Socket>, &mut T) -> Option<R>) -> Option<R> {
        self.state.try_with(
            #[inline(always)]
            |state| match state {
                Some((socket, Some(known))) => work(socket, known),
                _ => None,
            },
        )
    }

    #[inline(always)]
    pub fn close<R>(&self) -> Option<R> {
        unlikely();
        self.traffic.store(CLOSED, Relaxed);
        None
    }
}
