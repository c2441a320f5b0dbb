//! Another process's memory files, reached through `/proc`. The kernel lets in only root and the
//! process's own user.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags};

pub struct MemoryFile {
    path: PathBuf,
    name: Vec<u8>,
}

/// Those of the process that has this directory in `/proc`.
pub fn of(process: &Path) -> io::Result<Vec<MemoryFile>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(process.join("fd"))?.flatten() {
        let target = match fs::read_link(entry.path()) {
            Ok(target) => target,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            Err(_closed_meanwhile) => continue,
        };
        let name = target.as_os_str().as_bytes().strip_prefix(b"/memfd:");
        let name = name.and_then(|name| name.strip_suffix(b" (deleted)"));
        files.extend(name.map(|name| MemoryFile { path: entry.path(), name: name.into() }));
    }
    Ok(files)
}

impl MemoryFile {
    pub fn open_if(&self, name: &CStr, access: OFlags) -> Option<OwnedFd> {
        let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let open = || rustix::fs::open(&self.path, flags, Mode::empty()).ok();
        (self.name == name.to_bytes()).then(open).flatten()
    }
}
