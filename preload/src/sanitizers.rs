//! Programs built with AddressSanitizer or ThreadSanitizer, whose runtimes load after this library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use keelgram_sys::section;

use crate::real::hooks;

hooks! {
    /// Its runtime wants to come first in order to own `malloc`, which this library leaves alone.
    fn __asan_default_options() -> *const c_char {
        c"verify_asan_link_order=0".as_ptr()
    }

    /// The background thread makes any fork look like that of a program with threads.
    fn __tsan_default_options() -> *const c_char {
        c"die_after_fork=0".as_ptr()
    }
}

type Order = extern "C" fn(*const c_void);
type Annotation = extern "C" fn(*const c_char, c_int);

struct RaceDetector {
    release: Order,
    acquire: Order,
    ignore: Annotation,
    heed: Annotation,
}

static DETECTOR: OnceLock<RaceDetector> = OnceLock::new();

pub fn look_for_race_detector() -> Option<()> {
    // SAFETY: these names have these types in ThreadSanitizer's interface.
    let detector = unsafe {
        RaceDetector {
            release: find(c"__tsan_release")?,
            acquire: find(c"__tsan_acquire")?,
            ignore: find(c"AnnotateIgnoreWritesBegin")?,
            heed: find(c"AnnotateIgnoreWritesEnd")?,
        }
    };
    DETECTOR.set(detector).ok().map(|()| section::take_care_always())
}

/// # Safety
/// `F` must be the type of the function.
unsafe fn find<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the caller knows the type.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        // A failure of ours must not be what the program's next `dlerror` returns.
        libc::dlerror();
        (!found.is_null()).then(|| std::mem::transmute_copy(&found))
    }
}

/// A stretch of the library's code. ThreadSanitizer sees its copies but not its atomics, so it is told
/// to ignore them, and that a send comes before the receive, as it assumes of any socket.
pub struct Opaque(&'static RaceDetector);

impl Opaque {
    pub fn begin() -> Option<Self> {
        let detector = DETECTOR.get()?;
        (detector.release)((&raw const DETECTOR).cast());
        (detector.ignore)(c"".as_ptr(), 0);
        Some(Self(detector))
    }
}

impl Drop for Opaque {
    fn drop(&mut self) {
        (self.0.heed)(c"".as_ptr(), 0);
        (self.0.acquire)((&raw const DETECTOR).cast());
    }
}
