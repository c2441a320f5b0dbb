//! Undoes what Rust's runtime does to `SIGPIPE`.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Runs before the runtime has ignored the signal.
#[used]
#[unsafe(link_section = ".init_array")]
static REMEMBER: extern "C" fn() = {
    extern "C" fn remember() {
        INHERITED.store(set(libc::SIG_DFL), Relaxed);
    }
    remember
};

fn set(disposition: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: the disposition is the default or "ignore", never a handler.
    unsafe { libc::signal(libc::SIGPIPE, disposition) }
}

/// Lets `keelgram stat | head` end quietly.
pub fn restore_default() {
    set(libc::SIG_DFL);
}

/// Gives `command` the disposition that this process inherited. Services rely on systemd's.
pub fn pass_on(command: &mut Command) {
    let restore = || {
        set(INHERITED.load(Relaxed));
        Ok(())
    };
    // SAFETY: `signal` is async-signal-safe.
    unsafe { command.pre_exec(restore) };
}
