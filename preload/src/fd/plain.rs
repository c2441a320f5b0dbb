//! Waiting in the kernel on a UDP socket that is not routed. Another thread's send may route it
//! meanwhile, and routed datagrams could not wake the waiter, so until it is back the socket takes
//! none.

use std::hint::black_box;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;

use crate::call;
use crate::fd::table::{Slot, Use};
use crate::fd::{files, table};

pub struct PlainWait(&'static Slot);

impl PlainWait {
    /// `None` if the socket has just become routed.
    #[inline(always)]
    pub fn begin(fd: RawFd) -> Option<Self> {
        Self::count(table::slot(fd)?).ok()
    }

    /// Fails if the socket is not plain. The waiter is counted even then, until the error is dropped.
    #[inline(always)]
    pub fn count(slot: &'static Slot) -> Result<Self, Self> {
        if slot.count_plain_waiter(1) { Ok(Self(slot)) } else { Err(Self(slot)) }
    }

    #[inline(always)]
    pub fn end_after<R>(self, in_kernel: impl FnOnce() -> R) -> R {
        let guard = OnCancel(ManuallyDrop::new(self).0);
        let result = in_kernel();
        let slot = ManuallyDrop::new(guard).0;
        if slot.count_plain_waiter(-1) { result } else { open(slot, result) }
    }
}

impl Drop for PlainWait {
    #[inline(always)]
    fn drop(&mut self) {
        Self(self.0).end_after(|| ());
    }
}

/// Ends the wait of a cancelled thread. It calls nothing, which spares every other wait the saving of
/// registers, and so leaves the socket for [`files::check_in`] to open.
struct OnCancel(&'static Slot);

impl Drop for OnCancel {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.count_plain_waiter(-1);
    }
}

/// Passes `result` on, so that the caller need not keep it.
#[cold]
#[inline(never)]
fn open<R>(slot: &Slot, result: R) -> R {
    if slot.is_opening()
        && let Some(fd) = slot.number()
    {
        call::inside(|| files::after_plain_wait(fd)).unwrap_or_else(|| files::after_plain_wait(fd));
    }
    black_box(result)
}

/// Calls `real::$function` as a wait on the one socket of `$slot`, or `$otherwise` if that is not
/// plain. Each step is a jump with the arguments left in their registers, which keeps such a call
/// within a few instructions of a foreign one.
macro_rules! wait_alone {
    ($slot:expr, $function:ident or $otherwise:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
        use $crate::fd::plain::PlainWait;

        #[inline(never)]
        unsafe fn counted($($argument: $type,)* slot: &'static $crate::fd::table::Slot) -> $result {
            // SAFETY: the caller's contract.
            unsafe {
                match PlainWait::count(slot) {
                    Ok(wait) => wait.end_after(|| $crate::real::$function($($argument),*)),
                    Err(wait) => not_plain($($argument,)* wait),
                }
            }
        }

        #[inline(never)]
        unsafe fn not_plain($($argument: $type,)* wait: PlainWait) -> $result {
            drop(wait);
            // SAFETY: the caller's contract.
            unsafe { $otherwise($($argument),*) }
        }

        counted($($argument,)* $slot)
    }};
}
pub(crate) use wait_alone;

/// Runs `in_kernel` if all of `descriptors` are foreign, but for a few plain sockets.
#[inline(always)]
pub fn wait_on<R>(
    descriptors: impl Iterator<Item = RawFd>,
    in_kernel: impl FnOnce() -> R,
) -> Option<R> {
    // No section has begun, so nothing may be allocated.
    let mut waits = [const { None }; 4];
    let mut places = waits.iter_mut();
    for fd in descriptors {
        match table::usage(fd) {
            Use::Foreign | Use::Ring => {}
            Use::Plain => *places.next()? = Some(PlainWait::begin(fd)?),
            _ => return None,
        }
    }
    Some(in_kernel())
}
