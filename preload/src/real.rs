//! The functions that the hooks stand in front of.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use libc::{
    FILE, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t, pollfd,
    posix_spawn_file_actions_t, posix_spawnattr_t, sighandler_t, sigset_t, sockaddr, socklen_t,
    timespec, timeval, uid_t,
};

static HAS_FOUND_ALL: AtomicBool = AtomicBool::new(false);

pub type Handler = Option<extern "C" fn()>;
pub type CloneEntry = Option<unsafe extern "C" fn(*mut c_void) -> c_int>;
pub type Strings = *const *const c_char;

/// redhook's `hook!` catches unwinding, and so aborts the process when a thread is cancelled. This
/// twin of it lets cancellation through.
macro_rules! hooks {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the program promises of its arguments what libc's function asks.
            #[allow(unused_unsafe)]
            unsafe { $body }
        }
    )*};
}
pub(crate) use hooks;

macro_rules! functions {
    ($($age:ident fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                /// Starts as a stand-in, so that calls need test nothing.
                pub static FOUND: AtomicPtr<u8> = AtomicPtr::new(find_and_call as *mut u8);

                unsafe extern "C-unwind" fn find_and_call($($argument: $type),*) -> $result {
                    find(&FOUND, concat!(stringify!($name), "\0"));
                    // SAFETY: the caller's contract.
                    unsafe { super::$name($($argument),*) }
                }
            }

            #[inline(always)]
            #[allow(non_snake_case)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                // SAFETY: the pointer is libc's function of this name and type, or its stand-in.
                unsafe { std::mem::transmute::<*mut u8, Function>($name::FOUND.load(Relaxed))($($argument),*) }
            }
        )*

        /// Finding a function takes the loader's lock, which a signal handler must not. Only those
        /// that an old glibc lacks are left until the program shows that it has them.
        pub fn find_all() {
            $(if stringify!($age) == "old" { find(&$name::FOUND, concat!(stringify!($name), "\0")) })*
            HAS_FOUND_ALL.store(true, Relaxed);
        }
    };
}

fn find(place: &AtomicPtr<u8>, name: &'static str) {
    // SAFETY: the name ends in a zero byte.
    place.store(unsafe { redhook::ld_preload::dlsym_next(name) }.cast_mut(), Relaxed);
}

/// A program that finds a hook may call it although its libc has no such function.
pub fn exists(name: &CStr) -> bool {
    // SAFETY: the name is a C string.
    !unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }.is_null()
}

/// Allocators call `syscall` while `dlsym` calls them.
pub fn has_syscall() -> bool {
    HAS_FOUND_ALL.load(Relaxed)
}

functions! {
    old fn close(fd: c_int) -> c_int;
    old fn fclose(stream: *mut FILE) -> c_int;
    old fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE;
    old fn dup(fd: c_int) -> c_int;
    old fn dup2(old: c_int, new: c_int) -> c_int;
    old fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int;
    old fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int;
    old fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;
    old fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    old fn socketpair(family: c_int, kind: c_int, protocol: c_int, pair: *mut c_int) -> c_int;
    old fn bind(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int;
    old fn listen(fd: c_int, backlog: c_int) -> c_int;
    old fn shutdown(fd: c_int, how: c_int) -> c_int;
    old fn getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int;
    old fn getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int;
    old fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int;
    old fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int;
    old fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int;
    old fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int;
    old fn accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int;

    old fn write(fd: c_int, data: *const c_void, length: usize) -> isize;
    old fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    new fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    old fn send(fd: c_int, data: *const c_void, length: usize, flags: c_int) -> isize;
    old fn sendto(fd: c_int, data: *const c_void, length: usize, flags: c_int, name: *const sockaddr, name_length: socklen_t) -> isize;
    old fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    old fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    old fn sendfile(to: c_int, from: c_int, offset: *mut off_t, length: usize) -> isize;
    old fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, length: usize, flags: c_uint) -> isize;

    old fn read(fd: c_int, room: *mut c_void, length: usize) -> isize;
    old fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    new fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    old fn recv(fd: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize;
    old fn recvfrom(fd: c_int, room: *mut c_void, length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize;
    old fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    old fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int;

    old fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    old fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    old fn select(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int;
    old fn pselect(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    old fn epoll_create(size: c_int) -> c_int;
    old fn epoll_create1(flags: c_int) -> c_int;
    old fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    old fn epoll_wait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int;
    old fn epoll_pwait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    new fn epoll_pwait2(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int;

    old fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    old fn signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    old fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    old fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;

    old fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long;
    new fn _Fork() -> pid_t;
    old fn __register_atfork(prepare: Handler, parent: Handler, child: Handler, library: *mut c_void) -> c_int;
    old fn daemon(keeps_directory: c_int, keeps_streams: c_int) -> c_int;
    old fn _exit(status: c_int) -> ();
    old fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    old fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    old fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int;
    new fn execveat(directory: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int;
    old fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    old fn posix_spawnp(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    new fn pidfd_spawn(child: *mut c_int, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    new fn pidfd_spawnp(child: *mut c_int, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    old fn clone(entry: CloneEntry, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, storage: *mut c_void, child_id: *mut pid_t) -> c_int;
    old fn system(command: *const c_char) -> c_int;
    old fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE;
    old fn mlockall(flags: c_int) -> c_int;
    old fn chroot(path: *const c_char) -> c_int;
    old fn setuid(user: uid_t) -> c_int;
    old fn seteuid(user: uid_t) -> c_int;
    old fn setreuid(real: uid_t, effective: uid_t) -> c_int;
    old fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int;
}
