//! Resource limits. The one on address space is for the program's own mappings.

use std::ffi::{c_int, c_uint};
use std::ptr::{null, null_mut};

use keelgram_sys::memory::budget::address_limit::{self, Limits};
use keelgram_sys::process;
use libc::{RLIMIT_AS, pid_t};

use crate::real::hooks;
use crate::{abi, call, real};

hooks! {
    fn getrlimit(resource: c_uint, old: *mut Limits) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { exchange(0, resource, null(), old, || real::getrlimit(resource, old)) }
    }

    fn getrlimit64(resource: c_uint, old: *mut Limits) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { getrlimit(resource, old) }
    }

    fn setrlimit(resource: c_uint, new: *const Limits) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { exchange(0, resource, new, null_mut(), || real::setrlimit(resource, new)) }
    }

    fn setrlimit64(resource: c_uint, new: *const Limits) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { setrlimit(resource, new) }
    }

    fn prlimit(id: pid_t, resource: c_uint, new: *const Limits, old: *mut Limits) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { exchange(id, resource, new, old, || real::prlimit(id, resource, new, old)) }
    }

    fn prlimit64(id: pid_t, resource: c_uint, new: *const Limits, old: *mut Limits) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { prlimit(id, resource, new, old) }
    }
}

/// # Safety
/// As for `prlimit`.
unsafe fn exchange(
    id: pid_t,
    resource: c_uint,
    new: *const Limits,
    old: *mut Limits,
    in_kernel: impl FnOnce() -> c_int,
) -> c_int {
    // A sanitizer's runtime asks before the library may start.
    let is_concerned = resource == RLIMIT_AS && keelgram_sys::fd::has_had_any();
    if !is_concerned || id != 0 && id as u32 != process::id() {
        return in_kernel();
    }
    // SAFETY: the caller's contract.
    unsafe {
        let set = |asked| call::with_table(|| address_limit::set(asked));
        let former = match abi::read(new).ok().and_then(set) {
            Some(Ok(former)) => former,
            Some(Err(error)) => return call::fail(error),
            None if in_kernel() != 0 => return -1,
            None => address_limit::as_asked(abi::read(old).unwrap_or_default()),
        };
        let _ = abi::write(old, former);
    }
    0
}
