//! Locking memory.

use std::ffi::c_int;

use keelgram_sys::memory::locking;
use rustix::mm::MlockAllFlags;

use crate::real::hooks;
use crate::{call, real};

unsafe extern "C" {
    /// The linker's names for the two ends of this library in memory.
    static __ehdr_start: u8;
    static _end: u8;
}

hooks! {
    fn mlockall(flags: c_int) -> c_int {
        let image = (&raw const __ehdr_start).addr()..(&raw const _end).addr();
        let lock = || locking::lock_program(MlockAllFlags::from_bits_retain(flags as u32), image);
        match call::with_table(lock) {
            Some(result) => result.map_or_else(call::fail, |()| 0),
            None => real::mlockall(flags),
        }
    }
}
