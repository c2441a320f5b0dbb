//! `/proc/self/exe` for a launched program, where the kernel's link names the launcher.
//!
//! The link to a descriptor for the program's file stands in for it. That one behaves the same, also
//! once the file has been renamed or replaced.

use std::ffi::{CStr, c_char, c_long};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use keelgram_sys::fd::PrivateFd;
use keelgram_sys::{process, raw};

use crate::abi;

static FILE: OnceLock<PrivateFd> = OnceLock::new();

pub fn set(file: PrivateFd) {
    let _ = FILE.set(file);
}

/// Makes the call with the stand-in, if it is about the link.
///
/// # Safety
/// The arguments must be valid for the call.
#[inline]
#[allow(non_upper_case_globals, reason = "libc's names for the numbers")]
pub unsafe fn redirect(number: c_long, mut arguments: [usize; 6]) -> Option<c_long> {
    use libc::*;
    let place = match number {
        SYS_open | SYS_stat | SYS_readlink => 0,
        SYS_openat | SYS_openat2 | SYS_newfstatat | SYS_statx | SYS_readlinkat => 1,
        _ => return None,
    };
    // SAFETY: the caller's contract, with one path in place of another.
    let result = unsafe {
        let link = stand_in(arguments[place] as *const c_char)?;
        arguments[place] = link.as_ptr() as usize;
        raw::syscall(number, arguments)
    };
    Some(result.map_or_else(|error| -c_long::from(error.raw_os_error()), |value| value as c_long))
}

/// Gives `exec` the program's file in place of the link, by name while it has one: the descriptor
/// would be closed before a launcher could open it.
///
/// # Safety
/// `path` must be a string, or a bad pointer.
pub unsafe fn with_real_path<R>(path: *const c_char, exec: impl FnOnce(*const c_char) -> R) -> R {
    // SAFETY: the caller's contract.
    let Some(link) = (unsafe { stand_in(path) }) else { return exec(path) };
    let link = CStr::from_bytes_until_nul(&link).unwrap_or_default();
    let mut name = [0; libc::PATH_MAX as usize + 1];
    let _ = rustix::fs::readlinkat_raw(rustix::fs::CWD, link, &mut name[..libc::PATH_MAX as usize]);
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    let identity = |path| rustix::fs::stat(path).ok().map(|status| (status.st_dev, status.st_ino));
    exec(if identity(name) == identity(link) && !name.is_empty() { name } else { link }.as_ptr())
}

unsafe fn stand_in(path: *const c_char) -> Option<[u8; 32]> {
    let file = FILE.get().filter(|_| !abi::is_bad(path))?;
    // SAFETY: the caller's contract.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    let owner = str::from_utf8(path.strip_prefix(b"/proc/")?.strip_suffix(b"/exe")?).ok()?;
    (matches!(owner, "self" | "thread-self") || owner.parse() == Ok(process::id())).then(|| {
        let mut link = [0; 32];
        let _ = write!(&mut link[..], "/proc/self/fd/{}", file.as_raw_fd());
        link
    })
}
