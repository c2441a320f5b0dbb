//! Telling a refused sender that the congestion has passed.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use keelgram_sys::cmsg::ControlWriter;
use keelgram_sys::raw::{Incoming, Received};

use crate::rds::SOL_RDS;

const CMSG_CONG_UPDATE: c_int = 5;

/// Ends of congestion that the program has yet to hear of.
#[derive(Default)]
pub(crate) struct Congestion {
    /// With `RDS_CONG_MONITOR`: bit `port % 64` for each port that recovered.
    ports: AtomicU64,
    /// Without it: the next poll reports input, once.
    news: AtomicBool,
}

impl Congestion {
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.ports.load(Relaxed) != 0
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.news.load(Relaxed) || self.is_pending()
    }

    pub fn give_news(&self) {
        self.news.store(true, Relaxed);
    }

    #[inline]
    pub fn take_news(&self) -> bool {
        self.news.load(Relaxed) && self.news.swap(false, Relaxed)
    }

    /// `is_monitored`: the socket has `RDS_CONG_MONITOR`.
    pub fn note_end(&self, port: u16, is_monitored: bool) {
        if is_monitored {
            self.ports.fetch_or(1 << (port % 64), Relaxed);
        } else {
            self.give_news();
        }
    }

    /// The empty message that a monitoring socket receives.
    #[inline]
    pub fn take_message(&self, room: &mut Incoming<'_, '_>) -> Option<Received> {
        self.is_pending().then(|| {
            let (mut received, ports) = (Received::default(), self.ports.swap(0, Relaxed));
            let mut out = ControlWriter { room: room.control, received: &mut received };
            out.put(SOL_RDS, CMSG_CONG_UPDATE, &ports);
            received
        })
    }
}
