//! `exec` and spawn, which start a static Go program by way of the launcher.
//!
//! They take the place of libc's functions, and like those they may run in a `vfork` child, so
//! nothing is allocated. If the launcher cannot be started, the program is started as asked.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::{env, ptr, slice};

use keelgram_executable::{Executable, launcher};
use libc::{pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use rustix::process::{getegid, geteuid, getgid, getuid};

use crate::real::Strings;
use crate::{abi, real};

/// For the variable that names the program. A longer path is started directly.
const ENTRY_BYTES: usize = 1024;

static LAUNCHER: OnceLock<CString> = OnceLock::new();

/// A launcher that has not launched its program must be able to execute it directly.
pub(super) fn note_launcher(has_launched: bool) {
    // SAFETY: only reads the vector that the kernel passed to the process.
    let is_setuid = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    if let Some(path) = env::var_os(launcher::PATH).filter(|_| !is_setuid)
        && (has_launched || env::var_os(launcher::PROGRAM).is_none())
        && let Ok(path) = CString::new(path.into_vec())
    {
        let _ = LAUNCHER.set(path);
    }
}

/// Whether a name with no slash is looked for in `PATH`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Search {
    No,
    InPath,
}

/// # Safety
/// Here and below: as for libc's function.
pub unsafe fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        by_launcher(path, Search::No, environment, &|it, with| real::execve(it, arguments, with));
        real::execve(path, arguments, environment)
    }
}

pub unsafe fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let start = |launcher, environment| real::execve(launcher, arguments, environment);
        by_launcher(file, Search::InPath, environment, &start);
        real::execvpe(file, arguments, environment)
    }
}

pub unsafe fn posix_spawn(
    search: Search,
    child: *mut pid_t,
    file: *const c_char,
    actions: *const posix_spawn_file_actions_t,
    attributes: *const posix_spawnattr_t,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let start =
            |path, with| real::posix_spawn(child, path, actions, attributes, arguments, with);
        match (by_launcher(file, search, environment, &start), search) {
            (Some(0), _) => 0,
            (_, Search::No) => start(file, environment),
            _ => real::posix_spawnp(child, file, actions, attributes, arguments, environment),
        }
    }
}

/// Starts a path with an environment.
type Start<'a> = &'a dyn Fn(*const c_char, Strings) -> c_int;

#[inline(always)]
unsafe fn by_launcher(
    file: *const c_char,
    search: Search,
    environment: Strings,
    start: Start<'_>,
) -> Option<c_int> {
    let launcher = LAUNCHER.get().filter(|_| !abi::is_bad(file) && !abi::is_bad(environment))?;
    // SAFETY: the caller's contract.
    unsafe { launch_if_go(launcher, CStr::from_ptr(file), search, strings(environment), start) }
}

/// Apart, so that only a process under `keelgram run` needs the stack.
#[inline(never)]
unsafe fn launch_if_go(
    launcher: &CStr,
    file: &CStr,
    search: Search,
    environment: &[*const c_char],
    start: Start<'_>,
) -> Option<c_int> {
    // SAFETY: the caller's contract.
    let mut entries = environment.iter().map(|&entry| unsafe { CStr::from_ptr(entry) });
    entries.find_map(|entry| launcher::value_of("LD_PRELOAD", entry))?;
    let mut room = [0; ENTRY_BYTES];
    let entry = program_entry(file, search, &mut room)?;
    let path = launcher::value_of(launcher::PROGRAM, entry)?;
    (launcher::can_open(path) && Executable::open(path)?.is_pure_static_go()).then_some(())?;
    // With two identities the loader would leave the library out of the launcher.
    (getuid() == geteuid() && getgid() == getegid() && Executable::is_runnable(launcher))
        .then_some(())?;
    start_with::<256>(launcher, environment, entry, start)
        .or_else(|| start_with::<8192>(launcher, environment, entry, start))
}

/// The entry that names the file which libc would execute.
fn program_entry<'a>(file: &CStr, search: Search, room: &'a mut [u8]) -> Option<&'a CStr> {
    let write = |mut room: &mut [u8], directory: &[u8]| {
        let slash: &[u8] = if directory.is_empty() { b"" } else { b"/" };
        let parts =
            [launcher::PROGRAM.as_bytes(), b"=", directory, slash, file.to_bytes_with_nul()];
        parts.iter().try_for_each(|part| room.write_all(part)).ok()
    };
    if search == Search::No || file.to_bytes().contains(&b'/') {
        write(room, b"")?;
        return CStr::from_bytes_until_nul(room).ok();
    }
    // SAFETY: the result is null or a string, and libc's own search reads it in the same way.
    let list = unsafe { libc::getenv(c"PATH".as_ptr()).as_ref().map(|it| CStr::from_ptr(it)) };
    for directory in list.unwrap_or(c"/bin:/usr/bin").to_bytes().split(|&byte| byte == b':') {
        write(room, directory)?;
        let entry = CStr::from_bytes_until_nul(room).ok()?;
        if Executable::is_runnable(launcher::value_of(launcher::PROGRAM, entry)?) {
            return CStr::from_bytes_until_nul(room).ok();
        }
    }
    None
}

/// `None` if the environment and one more entry do not fit into `ROOM`.
#[inline(never)]
fn start_with<const ROOM: usize>(
    launcher: &CStr,
    environment: &[*const c_char],
    entry: &CStr,
    start: Start<'_>,
) -> Option<c_int> {
    let mut longer = [ptr::null(); ROOM];
    let (first, rest) = longer.get_mut(..environment.len() + 2)?.split_first_mut()?;
    *first = entry.as_ptr();
    rest[..environment.len()].copy_from_slice(environment);
    Some(start(launcher.as_ptr(), longer.as_ptr()))
}

/// # Safety
/// The list must end in a null pointer.
pub(super) unsafe fn strings<'a>(list: Strings) -> &'a [*const c_char] {
    // SAFETY: the caller's contract.
    unsafe {
        let count = (0..).take_while(|&index| !(*list.add(index)).is_null()).count();
        slice::from_raw_parts(list, count)
    }
}
