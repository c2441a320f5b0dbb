//! Facts about this process, and state that a forked child must not inherit.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use once_cell::sync::OnceCell;

static ID: AtomicU32 = AtomicU32::new(0);
static PID_NAMESPACE: AtomicU64 = AtomicU64::new(UNREAD);
static FORKS: AtomicU32 = AtomicU32::new(0);
static CONFINED: AtomicBool = AtomicBool::new(false);
const UNREAD: u64 = u64::MAX;

/// The id of the process that owns this memory.
#[inline]
pub fn id() -> u32 {
    match ID.load(Relaxed) {
        0 => refresh_id(),
        id => id,
    }
}

#[cold]
fn refresh_id() -> u32 {
    let id = kernel_id();
    ID.store(id, Relaxed);
    id
}

fn kernel_id() -> u32 {
    rustix::process::getpid().as_raw_pid() as u32
}

/// A number that no other living thread of this process has. Never 0.
#[inline(always)]
pub fn thread() -> u64 {
    let thread;
    // SAFETY: the ABI has the first word of a thread's block hold the block's own address.
    unsafe {
        std::arch::asm!("mov {}, fs:[0]", out(reg) thread, options(nostack, readonly, pure, preserves_flags))
    };
    thread
}

/// True in a `vfork` child, which must leave its parent's memory as it is. Costs a system call.
pub fn is_borrowing_memory() -> bool {
    kernel_id() != id()
}

/// The namespace in which `id` means something, or 0 if unknown.
#[inline(always)]
pub fn pid_namespace() -> u64 {
    match PID_NAMESPACE.load(Relaxed) {
        UNREAD => read_pid_namespace(),
        inode => inode,
    }
}

#[cold]
fn read_pid_namespace() -> u64 {
    let inode = rustix::fs::stat(c"/proc/self/ns/pid").map_or(0, |stat| stat.st_ino);
    PID_NAMESPACE.store(inode, Relaxed);
    inode
}

pub fn is_gone(id: u32) -> bool {
    rustix::process::Pid::from_raw(id as i32 & i32::MAX)
        .is_none_or(|pid| rustix::process::test_kill_process(pid) == Err(super::Errno::SRCH))
}

/// Like `is_gone`, and also true of a process that has died and that nobody has reaped.
pub fn has_ended(id: u32) -> bool {
    let executable = format!("/proc/{id}/exe");
    is_gone(id)
        || thread_count().is_some()
            && rustix::fs::stat(executable).err() == Some(super::Errno::NOENT)
}

/// `None` without `/proc`.
pub fn thread_count() -> Option<u64> {
    rustix::fs::stat(c"/proc/self/task").ok()?.st_nlink.checked_sub(2)
}

pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Differs between a process and each of its ancestors.
#[inline]
pub fn generation() -> u32 {
    FORKS.load(Relaxed)
}

pub fn begin_child() {
    FORKS.fetch_add(1, Relaxed);
    PID_NAMESPACE.store(UNREAD, Relaxed);
    refresh_id();
}

/// After `chroot`, paths name files that the program's peers may control.
pub fn is_confined() -> bool {
    CONFINED.load(Relaxed)
}

pub fn confine() {
    CONFINED.store(true, Relaxed);
}

/// A lazily made value that a forked child neither sees nor drops: other threads may have been
/// changing it, and it may own the parent's verbs objects.
pub struct PerProcess<T> {
    current: AtomicPtr<Generation<T>>,
    owns: PhantomData<OnceCell<T>>,
}

struct Generation<T> {
    number: u32,
    value: OnceCell<T>,
}

impl<T: 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(null_mut()), owns: PhantomData }
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        Self::ours(self.current.load(Acquire))?.get()
    }

    #[inline]
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &'static T {
        self.get().unwrap_or_else(|| self.cell().get_or_init(make))
    }

    /// A failure is not remembered: the next call tries again.
    pub fn get_or_try_init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&'static T, E> {
        self.cell().get_or_try_init(make)
    }

    #[inline]
    fn ours(pointer: *mut Generation<T>) -> Option<&'static OnceCell<T>> {
        // SAFETY: null, or a box that is never freed.
        let current = unsafe { pointer.as_ref() }?;
        (current.number == generation()).then_some(&current.value)
    }

    #[cold]
    fn cell(&self) -> &'static OnceCell<T> {
        loop {
            let seen = self.current.load(Acquire);
            if let Some(cell) = Self::ours(seen) {
                return cell;
            }
            let fresh = Box::new(Generation { number: generation(), value: OnceCell::new() });
            // The loser of a race leaks one empty cell.
            let _ = self.current.compare_exchange(seen, Box::into_raw(fresh), AcqRel, Acquire);
        }
    }
}

impl<T: 'static> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}
