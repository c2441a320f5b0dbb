//! The thread under the reactor.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sys::lock::Lock;
use crate::sys::raw;

const STACK_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Thread {
    exists: AtomicBool,
    starting: Lock<()>,
}

impl Thread {
    /// Starts it if need be, which calls the program's `malloc`.
    pub fn ensure(&self, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
        if self.exists.load(Acquire) {
            return Ok(());
        }
        let _starting = self.starting.lock();
        if !self.exists.load(Acquire) {
            spawn(run)?;
            self.exists.store(true, Release);
        }
        Ok(())
    }
}

fn spawn(run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // The thread inherits this mask, so it never takes one of the program's signals.
    let mask = raw::mask_signals(libc::SIG_BLOCK, u64::MAX);
    let thread = std::thread::Builder::new().name("keelgram".into()).stack_size(STACK_BYTES);
    let spawned = thread.spawn(|| {
        // glibc's `setuid` waits for every thread to answer its signal.
        const SIGSETXID: u32 = 33;
        raw::mask_signals(libc::SIG_UNBLOCK, 1 << (SIGSETXID - 1));
        run();
    });
    raw::mask_signals(libc::SIG_SETMASK, mask);
    spawned.map(drop)
}
