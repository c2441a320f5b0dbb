//! The command as the host of a static Go program. `keelgram_executable::launcher` has the scheme.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{io, mem, ptr};

use keelgram_executable::launcher::{ENTRY, Entry, PROGRAM, value_of};

type Strings = *const *const c_char;

/// Runs before anything of this program's has changed a signal or a descriptor.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static LAUNCH: unsafe extern "C" fn(c_int, Strings, Strings) = launch_if_asked;

/// glibc passes constructors the arguments of `main`.
unsafe extern "C" fn launch_if_asked(_: c_int, arguments: Strings, environment: Strings) {
    // SAFETY: the lists end in null pointers, and whatever has the entry's name is the entry.
    unsafe {
        let entries = (0..).map(|index| *environment.add(index)).take_while(|it| !it.is_null());
        let program_in = |entry| value_of(PROGRAM, CStr::from_ptr(entry));
        let Some(program) = entries.clone().find_map(program_in) else { return };
        if libc::getauxval(libc::AT_SECURE) != 0 {
            eprintln!("keelgram: will not run {program:?} with privileges that its caller lacks");
            libc::_exit(126);
        }
        let entry = libc::dlsym(libc::RTLD_DEFAULT, ENTRY.as_ptr());
        if let Some(launch) = mem::transmute::<*mut c_void, Option<Entry>>(entry) {
            launch(program.as_ptr(), arguments);
        }
        let own: Vec<_> =
            entries.filter(|&entry| program_in(entry).is_none()).chain([ptr::null()]).collect();
        libc::execve(program.as_ptr(), arguments, own.as_ptr());
        eprintln!("keelgram: cannot run {program:?}: {}", io::Error::last_os_error());
        libc::_exit(126);
    }
}
