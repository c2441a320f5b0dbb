//! Bringing the program's other threads out of the library's waits, which they then begin again.

use std::sync::Arc;
use std::time::Duration;

use keelgram_sys::section::Recall;
use keelgram_sys::sleep;

use crate::fd::files;
use crate::fd::files::{File, STRUCTURE};

/// A thread that is stopped, or asleep on an epoll with no doorbell, does not come.
const PATIENCE_MS: usize = 1000;

/// Runs `work` while no other thread waits on a routed socket. Call inside a section.
pub fn with_no_waiters<R>(work: impl FnOnce() -> R) -> R {
    let _recall = Recall::begin();
    let mut busy: Vec<_> = files::all().map(|(_, file)| file).collect();
    busy.sort_unstable_by_key(Arc::as_ptr);
    busy.dedup_by_key(|file| Arc::as_ptr(file));
    for _ in 0..PATIENCE_MS {
        busy.retain(is_in_a_call);
        if busy.is_empty() {
            break;
        }
        for file in &busy {
            file.socket.get().inspect(|socket| socket.waiter().wake());
            file.epoll.iter().for_each(|epoll| epoll.wake());
        }
        sleep::briefly(Duration::from_millis(1));
    }
    files::reset_lanes();
    work()
}

/// The table has a count for each descriptor, the caller has one, and so has each call.
fn is_in_a_call(file: &Arc<File>) -> bool {
    let _structure = STRUCTURE.lock();
    Arc::strong_count(file) > file.record.lock().descriptors.len() + 1
}
