//! Tells whether the library can get into a program.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use keelgram_executable::{Executable, is_privileged};

/// The kernel's limits on nested `#!` lines and on their length.
const MOST_INTERPRETERS: usize = 4;
const FIRST_LINE_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Privileged,
    Static,
    Musl,
    OtherArchitecture,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self {
            Self::Privileged => "is setuid, setgid or has capabilities, so it ignores LD_PRELOAD",
            Self::Static => "is statically linked, so it cannot load the library",
            Self::Musl => "uses musl, and the library needs glibc",
            Self::OtherArchitecture => "is not an x86-64 program, so it cannot load the library",
        };
        write!(formatter, "{why}; its traffic will not be routed")
    }
}

/// What stands in the way, and in which file: for a script, that is its interpreter.
pub fn obstacle(program: &OsStr) -> Option<(PathBuf, Obstacle)> {
    let mut path = search(program)?;
    for _ in 0..MOST_INTERPRETERS {
        path = interpreter(&path).unwrap_or(path);
    }
    let name = c_string(&path);
    let obstacle = if is_privileged(&name) {
        Obstacle::Privileged
    } else if !Executable::open(&name)?.is_x86_64() {
        Obstacle::OtherArchitecture
    } else if Executable::open(&name)?.uses_musl() {
        Obstacle::Musl
    } else {
        Executable::open(&name)?.is_static().then_some(Obstacle::Static)?
    };
    Some((path, obstacle))
}

/// The program's file, if it is one for the launcher.
pub fn static_go(program: &OsStr) -> Option<PathBuf> {
    let path = search(program)?;
    let name = c_string(&path);
    (Executable::open(&name)?.is_pure_static_go() && !is_privileged(&name)).then_some(path)
}

fn search(program: &OsStr) -> Option<PathBuf> {
    let is_runnable = |path: &PathBuf| Executable::is_runnable(&c_string(path));
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(is_runnable);
    }
    env::split_paths(&env::var_os("PATH")?).map(|place| place.join(program)).find(is_runnable)
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(FIRST_LINE_BYTES).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.trim_ascii_start();
    search(OsStr::from_bytes(line.split(u8::is_ascii_whitespace).next()?))
}

/// A path with a zero byte in it names no file, and neither does the empty one.
fn c_string(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_default()
}
