//! Tells whether the library will load into a program and see its calls.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use elf::ElfStream;
use elf::endian::AnyEndian;
use rustix::fs::Access;
use rustix::process::{getgid, getuid};

/// The kernel's limits on nested `#!` lines and on their length.
const MOST_INTERPRETERS: usize = 4;
const FIRST_LINE_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Privileged,
    Static,
    OtherArchitecture,
    Go,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self {
            Self::Privileged => "is setuid, setgid or has capabilities, so it ignores LD_PRELOAD",
            Self::Static => "is statically linked, so it cannot load the library",
            Self::OtherArchitecture => "is not an x86-64 program, so it cannot load the library",
            Self::Go => "is a Go program, which makes its system calls without libc",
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
    let obstacle = if is_privileged(&path) { Obstacle::Privileged } else { in_contents(&path)? };
    Some((path, obstacle))
}

fn search(program: &OsStr) -> Option<PathBuf> {
    let is_runnable =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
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

/// Whether running the file gains privileges, which puts the loader in its secure mode.
fn is_privileged(path: &Path) -> bool {
    let Ok(status) = path.metadata() else { return false };
    let has_capabilities = rustix::fs::getxattr(path, "security.capability", &mut [0u8; 0]).is_ok();
    (status.mode() & libc::S_ISUID != 0 && status.uid() != getuid().as_raw())
        || (status.mode() & libc::S_ISGID != 0 && status.gid() != getgid().as_raw())
        || (has_capabilities && !getuid().is_root())
}

fn in_contents(path: &Path) -> Option<Obstacle> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    if elf.ehdr.e_machine != elf::abi::EM_X86_64 {
        Some(Obstacle::OtherArchitecture)
    } else if !elf.segments().iter().any(|segment| segment.p_type == elf::abi::PT_INTERP) {
        Some(Obstacle::Static)
    } else {
        elf.section_header_by_name(".go.buildinfo").ok()?.map(|_| Obstacle::Go)
    }
}
