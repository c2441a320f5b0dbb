//! glibc's threads for Go without cgo, which would make its own.
//!
//! The library needs glibc's thread-local storage on every thread that calls it. Go needs only the
//! word below the thread pointer, which glibc leaves to the program. So the pointer stays glibc's.

use std::ffi::{c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::calls::Outcome;
use super::switch::{self, Registers, STACK_BYTES};

/// Go's start-up stores this through the thread pointer, and expects it in the block that it chose.
const PROBE: usize = 0x123;

type Start = extern "C" fn(*mut c_void) -> *mut c_void;

/// Answers the first system call of such a program, which would make `pointer` the thread pointer.
///
/// # Safety
/// The word below `pointer` must be writable.
pub unsafe fn keep_thread_pointer(pointer: usize) -> Outcome {
    extern "C" fn nothing(_: *mut c_void) -> *mut c_void {
        null_mut()
    }
    // SAFETY: the caller's contract, and a thread that is joined once.
    unsafe {
        (pointer as *mut usize).sub(1).write(PROBE);
        // Only glibc itself will allocate, and an arena for each thread would reserve 64 MiB.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // With its first thread glibc takes signal 33, which Go is about to take for `setuid`.
        if let Ok(thread) = spawn(nothing, null_mut(), libc::PTHREAD_CREATE_JOINABLE) {
            libc::pthread_join(thread, null_mut());
        }
    }
    Outcome::Returned(0)
}

/// Serves the `clone` by which the runtime starts a thread. It reads only the result's sign.
///
/// # Safety
/// The call must name a stack that nothing uses yet.
pub unsafe fn start(registers: &Registers) -> Outcome {
    extern "C" fn run(registers: *mut c_void) -> *mut c_void {
        // SAFETY: `start` has left them there.
        unsafe { switch::run_as_go_thread(registers.cast::<Registers>().read_unaligned()) };
        null_mut()
    }
    // SAFETY: the caller's contract. The registers wait on the new thread's own stack.
    let spawned = unsafe {
        let place = (registers.arguments()[1] as *mut Registers).sub(1);
        place.write_unaligned(registers.of_new_thread());
        spawn(run, place.cast(), libc::PTHREAD_CREATE_DETACHED)
    };
    Outcome::Returned(spawned.map_or_else(|error| -c_long::from(error), |_| 1))
}

/// The thread inherits the caller's signal mask, as after `clone`.
unsafe fn spawn(
    start: Start,
    argument: *mut c_void,
    state: c_int,
) -> Result<libc::pthread_t, c_int> {
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
    let attributes = attributes.as_mut_ptr();
    // SAFETY: the attributes are initialised first, and the caller answers for `argument`.
    let error = unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, STACK_BYTES);
        libc::pthread_attr_setdetachstate(attributes, state);
        let error = libc::pthread_create(&raw mut thread, attributes, start, argument);
        libc::pthread_attr_destroy(attributes);
        error
    };
    if error == 0 { Ok(thread) } else { Err(error) }
}
