//! An owning, typed layer over librdmacm and libibverbs.
//!
//! Every object holds its parents, so nothing is destroyed out of order. Every event is copied and
//! acknowledged before it is returned, so no destructor can wait for one. A posted buffer belongs to
//! its queue pair, so the device never uses memory that anything else can reach.

mod abi;
mod buffers;
mod cm;
mod device;
mod fork;
mod library;
mod memory;
mod multicast;
mod queue_pair;
mod queues;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, Ordering};

pub use buffers::{Buffer, Extension, Stock};
pub use cm::{CmEvent, EventChannel, Id, Offer, SharedContext};
pub use device::{Device, DeviceEvent, Port};
use keelgram_sys::fd::{self, ForeignFd};
use keelgram_sys::slow;
pub use library::Library;
pub use memory::{Mailbox, RemoteMailbox};
pub use multicast::{Arrival, GroupAddress, GroupQueuePair, ROUTE_HEADER_BYTES};
pub use queue_pair::{MAX_DEPTH, Path, QueuePair, Shape, Work};
pub use queues::{Completion, CompletionChannel, CompletionQueue, SharedCompletions};

/// An object of libibverbs, with the function that destroys it.
struct Handle<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs objects may be used from any thread, and lock themselves.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a constructor that sets `errno` when it returns null.
    fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        slow::call();
        Ok(Self { pointer: NonNull::new(pointer).ok_or_else(io::Error::last_os_error)?, destroy })
    }

    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        slow::call();
        // SAFETY: the handle owns the object, and whatever depends on it holds its owner.
        unsafe { (self.destroy)(self.get()) };
    }
}

/// For calls that return -1 and set `errno`, and for those that return the error.
fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(result)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A descriptor for events inside an rdma-core object: non-blocking, high and protected.
struct EventFd {
    number: &'static AtomicI32,
    _protection: ForeignFd,
}

impl EventFd {
    /// # Safety
    /// `field` holds an open descriptor, and both outlive the result.
    unsafe fn adopt(field: *mut c_int) -> io::Result<Self> {
        // SAFETY: the caller vouches for the field.
        let (_protection, number) =
            unsafe { (ForeignFd::adopt(field)?, AtomicI32::from_ptr(field)) };
        let this = Self { number, _protection };
        rustix::fs::fcntl_setfl(this.get(), rustix::fs::OFlags::NONBLOCK)?;
        Ok(this)
    }

    fn get(&self) -> BorrowedFd<'_> {
        fd::borrow(self.number.load(Ordering::Relaxed))
    }
}
