//! How a static Go program gets the library, which it cannot load.
//!
//! The `keelgram` command is executed in its place, with the program's own arguments and with
//! [`PROGRAM`] added to its environment. Before its `main` it calls [`ENTRY`] in the preloaded
//! library, which maps the program and jumps to it. If that returns, the command executes the
//! program in the ordinary way.

use std::ffi::{CStr, c_char};

/// The variable in which `keelgram run` tells its descendants where the command is.
pub const PATH: &str = "_KEELGRAM_LAUNCHER";
/// The variable that makes the command a launcher. The program never sees it.
pub const PROGRAM: &str = "_KEELGRAM_PROGRAM";
pub const ENTRY: &CStr = c"keelgram_launch";

/// Takes the program's path, and the arguments where the kernel put them.
pub type Entry = unsafe extern "C" fn(program: *const c_char, arguments: *const *const c_char);

/// Whether the path will name the same file in the launcher. A descriptor may close on the way there.
pub fn can_open(path: &CStr) -> bool {
    ["/proc/", "/dev/fd/"].iter().all(|start| !path.to_bytes().starts_with(start.as_bytes()))
}

/// The value in `NAME=value`, if that is the entry's name.
pub fn value_of<'a>(name: &str, entry: &'a CStr) -> Option<&'a CStr> {
    let value = entry.to_bytes_with_nul().strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
    CStr::from_bytes_with_nul(value).ok()
}
