//! Finds `libkeelgram.so`, or unpacks the copy that this program carries.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, slice};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use rustix::process::{getegid, geteuid};
use sha2::{Digest, Sha256};

const NAME: &str = "libkeelgram.so";

// Unlike `include_bytes!`, this is read only when code is generated, so `cargo check`, which builds
// no library, still works.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl keelgram_library_start, keelgram_library_end",
    "keelgram_library_start:",
    concat!(".incbin ", env!("LIBRARY_TO_EMBED")),
    "keelgram_library_end:",
    ".popsection",
);

fn embedded() -> &'static [u8] {
    unsafe extern "C" {
        static keelgram_library_start: [u8; 0];
        static keelgram_library_end: [u8; 0];
    }
    let start = (&raw const keelgram_library_start).cast::<u8>();
    let length = (&raw const keelgram_library_end).addr() - start.addr();
    // SAFETY: the two labels above enclose read-only bytes.
    unsafe { slice::from_raw_parts(start, length) }
}

/// The absolute path of a library that `LD_PRELOAD` can name.
pub fn path() -> Result<PathBuf> {
    installed().map_or_else(unpack_somewhere, Ok)
}

/// Beside the program, as in a build directory, or in the `lib` directory of its prefix.
fn installed() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    let owner = program.metadata().ok()?.uid();
    let places = [NAME.to_owned(), format!("../lib/keelgram/{NAME}")];
    places.iter().filter_map(|place| program.parent()?.join(place).canonicalize().ok()).find(
        |path| {
            // Whoever owns the program is trusted already; a neighbour in /tmp is not.
            let is_trusted = path.metadata().is_ok_and(|file| [owner, 0].contains(&file.uid()));
            is_trusted && check_loadable(path).is_ok()
        },
    )
}

fn unpack_somewhere() -> Result<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let data = absolute("XDG_DATA_HOME").or_else(|| Some(absolute("HOME")?.join(".local/share")));
    let lasting = [data, absolute("XDG_RUNTIME_DIR")].into_iter().flatten();
    let temporary = env::temp_dir().join(format!("keelgram-{}", geteuid().as_raw()));
    let mut failures = String::new();
    for directory in lasting.map(|base| base.join("keelgram")).chain([temporary]) {
        match unpack(&directory) {
            Ok(path) => return Ok(path),
            Err(error) => failures += &format!("{directory:?}: {error:#}; "),
        }
    }
    bail!("found nowhere safe to unpack {NAME}: {failures}set XDG_DATA_HOME to another directory")
}

/// Each build has a directory of its own, so an upgrade never changes a file that is in use.
fn unpack(base: &Path) -> Result<PathBuf> {
    let digest = Sha256::digest(embedded());
    let build: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    let directory = base.join(build);
    // Before as well as after, so that root makes nothing in a user's home.
    check_private(directory.ancestors().find(|path| path.exists()).context("no such place")?)?;
    DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
    let directory = directory.canonicalize()?;
    check_private(&directory)?;
    check_loadable(&directory)?;

    let path = directory.join(NAME);
    if !is_intact(&path).unwrap_or(false) {
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        file.write_all(embedded())?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&path)?;
    }
    Ok(path)
}

/// Compares in pieces, since fresh memory for the whole file would cost each start milliseconds.
fn is_intact(path: &Path) -> std::io::Result<bool> {
    let (mut file, mut buffer) = (fs::File::open(path)?, vec![0; 64 << 10]);
    for expected in embedded().chunks(buffer.len()) {
        let found = &mut buffer[..expected.len()];
        file.read_exact(found)?;
        if found != expected {
            return Ok(false);
        }
    }
    Ok(file.read(&mut buffer)? == 0)
}

/// No other user may be able to replace what lies under `directory`.
fn check_private(directory: &Path) -> Result<()> {
    // In a user namespace, root's files show another owner.
    let trusted = [geteuid().as_raw(), 0, fs::metadata("/")?.uid()];
    let is_shared = |status: &Metadata| {
        let by_group = status.mode() & libc::S_IWGRP != 0 && status.gid() != getegid().as_raw();
        (by_group || status.mode() & libc::S_IWOTH != 0) && status.mode() & libc::S_ISVTX == 0
    };
    for ancestor in directory.canonicalize()?.ancestors() {
        let status = ancestor.metadata()?;
        let is_private = trusted.contains(&status.uid()) && !is_shared(&status);
        ensure!(is_private, "another user can change {ancestor:?}");
    }
    Ok(())
}

fn check_loadable(path: &Path) -> Result<()> {
    let is_split = path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte));
    ensure!(!is_split, "LD_PRELOAD cannot hold a space, a colon or a dollar sign");
    let flags = rustix::fs::statvfs(path)?.f_flag;
    ensure!(!flags.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    Ok(())
}

/// `LD_PRELOAD` with `library` added. It goes last, because sanitizers insist on being first.
pub fn added_to_preload(library: &Path) -> OsString {
    let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut entries = list.as_bytes().split(|byte| b" :".contains(byte));
    if !entries.any(|entry| entry == library.as_os_str().as_bytes()) {
        if !list.is_empty() {
            list.push(":");
        }
        list.push(library);
    }
    list
}

/// `LD_PRELOAD` without any copy of the library.
pub fn removed_from_preload(library: &Path) -> OsString {
    let list = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = list.as_bytes().split(|byte| b" :".contains(byte));
    let name = |entry| Path::new(std::ffi::OsStr::from_bytes(entry)).file_name();
    let others: Vec<_> = entries.filter(|&entry| name(entry) != library.file_name()).collect();
    std::ffi::OsStr::from_bytes(&others.join(&b':')).into()
}
