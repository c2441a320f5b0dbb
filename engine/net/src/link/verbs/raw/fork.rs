//! Keeps rdma-core's locks and devices out of forked children.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Mode, OFlags};

static UNMAPS_DEVICES: AtomicBool = AtomicBool::new(false);

struct ForkGate(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: it is only used through the pthread functions.
unsafe impl Sync for ForkGate {}

static FORK_GATE: ForkGate = ForkGate(UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER));

extern "C" fn close_gate() {
    // SAFETY: the mutex is initialised and static.
    unsafe { libc::pthread_mutex_lock(FORK_GATE.0.get()) };
}

extern "C" fn open_gate() {
    // SAFETY: this thread holds the mutex, or is the forked copy of the one that does.
    unsafe { libc::pthread_mutex_unlock(FORK_GATE.0.get()) };
}

pub fn register_handlers() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers neither allocate nor take any other lock.
        unsafe { libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(begin_child)) };
    }
}

/// Runs a call that takes one of rdma-core's global locks, which a child must not inherit held.
/// `call` must take no lock of the engine's, and so must not allocate.
pub fn without_forks<T>(call: impl FnOnce() -> T) -> T {
    close_gate();
    let result = call();
    open_gate();
    result
}

/// Soft-RoCE's queues are mappings of the device file. In a child they would keep the parent's
/// queue pairs alive after its death, and the device from being removed. They can go unless the
/// program has mappings of its own among them.
pub fn unmap_devices_in_children(is_safe: bool) {
    UNMAPS_DEVICES.store(is_safe, Ordering::Relaxed);
}

extern "C" fn begin_child() {
    open_gate();
    if UNMAPS_DEVICES.swap(false, Ordering::Relaxed) {
        let _ = unmap_devices();
    }
}

fn unmap_devices() -> rustix::io::Result<()> {
    let maps = rustix::fs::open(c"/proc/self/maps", OFlags::CLOEXEC, Mode::empty())?;
    // Longer lines than this are not a device's.
    let (mut chunk, mut line, mut length) = ([0; 2048], [0; 160], 0);
    while let count @ 1.. = rustix::io::read(&maps, &mut chunk)? {
        for &byte in &chunk[..count] {
            if byte != b'\n' {
                line[length] = byte;
                length = (length + 1).min(line.len() - 1);
            } else if let Some(range) = device_mapping(&line[..std::mem::take(&mut length)]) {
                // SAFETY: only the parent's verbs objects refer to it, and a child never uses them.
                unsafe { rustix::mm::munmap(range.start as *mut c_void, range.len()) }?;
            }
        }
    }
    Ok(())
}

fn device_mapping(line: &[u8]) -> Option<Range<usize>> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
    fields.nth(4)?.starts_with("/dev/infiniband/uverbs").then_some(start?..end?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_devices_mappings_are_picked() {
        let pick =
            |path| device_mapping(format!("7f00-7f80 rw-s 0000 00:05 12   {path}").as_bytes());
        assert_eq!(pick("/dev/infiniband/uverbs3"), Some(0x7f00..0x7f80));
        assert_eq!([pick(""), pick("/tmp/a /dev/infiniband/uverbs3")], [None, None]);
    }
}
