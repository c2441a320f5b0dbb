//! A bare POSIX thread. The standard library's would leave a block on the program's heap, which a leak
//! checker reports in every forked child.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::{MaybeUninit, transmute};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libc::{pthread_attr_t, pthread_t};
use rustix::process::Pid;

const STACK_BYTES: usize = 512 << 10;

type Start = extern "C" fn(*mut c_void) -> *mut c_void;
type Create =
    unsafe extern "C" fn(*mut pthread_t, *const pthread_attr_t, Start, *mut c_void) -> c_int;

pub struct Pthread(pthread_t);

impl Pthread {
    /// Takes the loader's lock the first time.
    pub fn prepare() {
        create_function();
        thread_storage_bytes();
    }

    /// A panic in `work` cannot leave a C function, so it ends the process.
    pub fn spawn(work: fn()) -> io::Result<Self> {
        extern "C" fn start(work: *mut c_void) -> *mut c_void {
            // glibc's `setuid` waits for every thread to answer its signal.
            const SIGSETXID: u32 = 33;
            crate::raw::mask_signals(libc::SIG_UNBLOCK, 1 << (SIGSETXID - 1));
            let _ = rustix::thread::set_name(c"keelgram");
            // SAFETY: `spawn` passes this function.
            unsafe { transmute::<*mut c_void, fn()>(work)() };
            null_mut()
        }
        let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first.
        let error = unsafe {
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, STACK_BYTES + thread_storage_bytes());
            let error = create_function()(&raw mut thread, attributes, start, work as *mut c_void);
            libc::pthread_attr_destroy(attributes);
            error
        };
        if error != 0 {
            return Err(io::Error::from_raw_os_error(error));
        }
        unlock_stack(thread);
        Ok(Self(thread))
    }

    /// The thread may be starving and unable to say. The number of its clock is `!id << 3`, and flags.
    pub fn id(&self) -> Option<Pid> {
        let mut clock = -1;
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_getcpuclockid(self.0, &raw mut clock) };
        Pid::from_raw(!(clock >> 3))
    }

    pub fn join(self) {
        // SAFETY: the thread is joined once.
        unsafe { libc::pthread_join(self.0, null_mut()) };
    }
}

/// After `mlockall(MCL_FUTURE)` the stack would count against the program's limit. glibc keeps a
/// thread's descriptor at the top of its stack, within a few pages.
fn unlock_stack(thread: pthread_t) {
    const BYTES: usize = STACK_BYTES - (16 << 10);
    let start = std::ptr::without_provenance_mut(thread as usize - BYTES);
    // SAFETY: unlocking changes no content.
    let _ = unsafe { rustix::mm::munlock(start, BYTES) };
}

/// glibc takes every library's thread-local variables out of the stack that it is asked for.
fn thread_storage_bytes() -> usize {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, sum: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded library, and `sum` is the variable below.
        unsafe {
            let segments = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            let storage = segments.iter().filter(|segment| segment.p_type == libc::PT_TLS);
            *sum.cast::<usize>() +=
                storage.map(|it| (it.p_memsz + it.p_align) as usize).sum::<usize>();
        }
        0
    }
    static FOUND: OnceLock<usize> = OnceLock::new();
    *FOUND.get_or_init(|| {
        let mut sum = 0_usize;
        // SAFETY: the callback writes only to `sum`.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut sum).cast()) };
        sum
    })
}

/// LeakSanitizer would warn, in every forked child, of a thread that it knows and cannot find.
fn create_function() -> Create {
    static FOUND: OnceLock<Create> = OnceLock::new();
    // SAFETY: the names are C strings, and `pthread_create` has this type.
    *FOUND.get_or_init(|| unsafe {
        let checks_leaks = !libc::dlsym(libc::RTLD_DEFAULT, c"__lsan_disable".as_ptr()).is_null();
        let found = checks_leaks.then(|| {
            let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            transmute::<*mut c_void, Option<Create>>(libc::dlsym(libc, c"pthread_create".as_ptr()))
        });
        libc::dlerror();
        found.flatten().unwrap_or(libc::pthread_create)
    })
}
