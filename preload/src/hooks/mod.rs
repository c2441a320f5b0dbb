//! The exported functions, by family. `exports.txt` lists them.

pub mod control;
mod creating;
mod descriptors;
mod forking;
mod generic;
mod limits;
mod memory;
mod naming;
mod privileges;
mod process;
mod receive;
mod select;
mod send;
mod signals;
mod transfer;
pub mod waiting;

pub use generic::by_hook;
pub use privileges::without_background_thread;

unsafe extern "C" {
    /// Ends the program with libc's message about a buffer overflow.
    safe fn __chk_fail() -> !;
}

/// The check that a fortified entry point adds.
#[inline(always)]
fn check_fits(length: usize, buffer_length: usize) {
    if length > buffer_length {
        __chk_fail();
    }
}
