//! The functions that the hooks stand in front of.

use std::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use keelgram_sys::Errno;
use libc::{
    FILE, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t, pollfd,
    posix_spawn_file_actions_t, posix_spawnattr_t, sighandler_t, sigset_t, sockaddr, socklen_t,
    timespec, timeval, uid_t,
};

use crate::call::fail;

static HAS_FOUND_ALL: AtomicBool = AtomicBool::new(false);

pub type Handler = Option<extern "C" fn()>;
pub type CloneEntry = Option<unsafe extern "C" fn(*mut c_void) -> c_int>;
pub type Strings = *const *const c_char;

/// Defines exported functions, whose callers promise what libc's functions of those names ask. They
/// let a cancellation unwind, which redhook's `hook!` would catch, and so abort. A panic never
/// unwinds: see `log::abort_on_panic`.
macro_rules! hooks {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? $body
    )*};
}
pub(crate) use hooks;

macro_rules! function {
    (safe fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        #[inline(always)]
        pub fn $name($($argument: $type),*) -> $result {
            // SAFETY: it takes no pointer.
            unsafe { $name::call($($argument),*) }
        }
    };
    (unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        #[inline(always)]
        #[allow(non_snake_case)]
        pub unsafe fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller's contract.
            unsafe { $name::call($($argument),*) }
        }
    };
}

macro_rules! functions {
    ($($safety:ident fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $(= $if_missing:expr)?;)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                /// Starts as a stand-in, so that calls need test nothing.
                pub static FOUND: AtomicPtr<u8> = AtomicPtr::new(find_and_call as *mut u8);

                pub fn find() {
                    const NAME: &str = concat!(stringify!($name), "\0");
                    $(if !exists(NAME) {
                        extern "C-unwind" fn missing() -> $result {
                            $if_missing
                        }
                        return FOUND.store(missing as *mut u8, Relaxed);
                    })?
                    FOUND.store(next(NAME), Relaxed);
                }

                /// Only another library's constructor can get here, by running before this one's.
                unsafe extern "C-unwind" fn find_and_call($($argument: $type),*) -> $result {
                    find();
                    // SAFETY: the caller's contract.
                    unsafe { call($($argument),*) }
                }

                #[inline(always)]
                pub unsafe fn call($($argument: $type),*) -> $result {
                    type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                    // SAFETY: the pointer is libc's function of this name and type, or its stand-in.
                    unsafe { std::mem::transmute::<*mut u8, Function>(FOUND.load(Relaxed))($($argument),*) }
                }
            }

            function!($safety fn $name($($argument: $type),*) -> $result);
        )*

        /// Call at load. Finding a function takes the loader's lock, which a signal handler must not.
        pub fn find_all() {
            $($name::find();)*
            HAS_FOUND_ALL.store(true, Relaxed);
        }
    };
}

/// redhook finds the function that `name`, which ends in a zero byte, would mean without this library.
fn next(name: &'static str) -> *mut u8 {
    // SAFETY: the name is a C string.
    unsafe { redhook::ld_preload::dlsym_next(name) }.cast_mut()
}

fn exists(name: &str) -> bool {
    // SAFETY: the name is a C string. A failure must not be what the program's `dlerror` returns.
    unsafe {
        let found = libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast());
        libc::dlerror();
        !found.is_null()
    }
}

/// For a hook that must jump to it.
pub fn dlopen_address() -> *const u8 {
    if !HAS_FOUND_ALL.load(Relaxed) {
        dlopen::find();
    }
    dlopen::FOUND.load(Relaxed)
}

/// Allocators call `syscall` while `dlsym` calls them.
pub fn has_syscall() -> bool {
    HAS_FOUND_ALL.load(Relaxed)
}

// A function with a value is one that an old glibc lacks, and that is its result there.
functions! {
    unsafe fn close(fd: c_int) -> c_int;
    unsafe fn fclose(stream: *mut FILE) -> c_int;
    unsafe fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE;
    safe fn dup(fd: c_int) -> c_int;
    unsafe fn dup2(old: c_int, new: c_int) -> c_int;
    unsafe fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int;
    unsafe fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int;
    unsafe fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;
    safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    unsafe fn socketpair(family: c_int, kind: c_int, protocol: c_int, pair: *mut c_int) -> c_int;
    unsafe fn bind(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int;
    safe fn listen(fd: c_int, backlog: c_int) -> c_int;
    safe fn shutdown(fd: c_int, how: c_int) -> c_int;
    unsafe fn getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int;
    unsafe fn getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int;
    unsafe fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int;
    unsafe fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int;
    unsafe fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int;
    unsafe fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int;
    unsafe fn accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int;

    unsafe fn write(fd: c_int, data: *const c_void, length: usize) -> isize;
    unsafe fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    unsafe fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize = fail(Errno::NOSYS);
    unsafe fn send(fd: c_int, data: *const c_void, length: usize, flags: c_int) -> isize;
    unsafe fn sendto(fd: c_int, data: *const c_void, length: usize, flags: c_int, name: *const sockaddr, name_length: socklen_t) -> isize;
    unsafe fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    unsafe fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    unsafe fn sendfile(to: c_int, from: c_int, offset: *mut off_t, length: usize) -> isize;
    unsafe fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, length: usize, flags: c_uint) -> isize;

    unsafe fn read(fd: c_int, room: *mut c_void, length: usize) -> isize;
    unsafe fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    unsafe fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize = fail(Errno::NOSYS);
    unsafe fn recv(fd: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize;
    unsafe fn recvfrom(fd: c_int, room: *mut c_void, length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize;
    unsafe fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    unsafe fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int;

    unsafe fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    unsafe fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    unsafe fn select(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int;
    unsafe fn pselect(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    safe fn epoll_create(size: c_int) -> c_int;
    safe fn epoll_create1(flags: c_int) -> c_int;
    unsafe fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    unsafe fn epoll_wait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int;
    unsafe fn epoll_pwait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    unsafe fn epoll_pwait2(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int = fail(Errno::NOSYS);

    unsafe fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    unsafe fn signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    unsafe fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    unsafe fn sigaltstack(new: *const libc::stack_t, old: *mut libc::stack_t) -> c_int;
    unsafe fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;

    unsafe fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long;
    unsafe fn _Fork() -> pid_t = fail(Errno::NOSYS);
    unsafe fn __register_atfork(prepare: Handler, parent: Handler, child: Handler, library: *mut c_void) -> c_int;
    unsafe fn daemon(keeps_directory: c_int, keeps_streams: c_int) -> c_int;
    safe fn _exit(status: c_int) -> ();
    unsafe fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    unsafe fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    unsafe fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int;
    unsafe fn execveat(directory: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int = fail(Errno::NOSYS);
    unsafe fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    unsafe fn posix_spawnp(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    unsafe fn pidfd_spawn(child: *mut c_int, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int = libc::ENOSYS;
    unsafe fn pidfd_spawnp(child: *mut c_int, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int = libc::ENOSYS;
    unsafe fn clone(entry: CloneEntry, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, storage: *mut c_void, child_id: *mut pid_t) -> c_int;
    unsafe fn system(command: *const c_char) -> c_int;
    unsafe fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE;
    unsafe fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void;
    unsafe fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int;
    unsafe fn capset(header: *mut c_void, sets: *const c_void) -> c_int;
    safe fn unshare(flags: c_int) -> c_int;
    safe fn setns(fd: c_int, kinds: c_int) -> c_int;
    unsafe fn getrlimit(resource: c_uint, old: *mut [u64; 2]) -> c_int;
    unsafe fn setrlimit(resource: c_uint, new: *const [u64; 2]) -> c_int;
    unsafe fn prlimit(id: pid_t, resource: c_uint, new: *const [u64; 2], old: *mut [u64; 2]) -> c_int;
    safe fn mlockall(flags: c_int) -> c_int;
    unsafe fn chroot(path: *const c_char) -> c_int;
    safe fn setuid(user: uid_t) -> c_int;
    safe fn seteuid(user: uid_t) -> c_int;
    safe fn setreuid(real: uid_t, effective: uid_t) -> c_int;
    safe fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int;
}
