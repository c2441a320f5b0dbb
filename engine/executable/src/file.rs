//! A program as a file.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use elf::abi::{EI_NIDENT, EM_X86_64, ET_EXEC, PF_W, PT_INTERP, PT_LOAD, PT_TLS};
use elf::endian::AnyEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::segment::{ProgramHeader, SegmentTable};
use rustix::fs::{Access, FileType, Mode, OFlags};
use rustix::process::{getgid, getuid};

use crate::go::BUILD_INFO_MAGIC;

/// Enough for the file's header and 26 segments, which linkers put right after it.
const HEAD_BYTES: usize = 1536;

/// An ELF file that this process may execute.
pub struct Executable {
    file: OwnedFd,
    header: FileHeader<AnyEndian>,
    head: [u8; HEAD_BYTES],
}

impl Executable {
    pub fn open(path: &CStr) -> Option<Self> {
        // Opening a device or a pipe could have effects.
        Self::is_runnable(path).then_some(())?;
        let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut head = [0; HEAD_BYTES];
        let length = rustix::io::pread(&file, &mut head, 0).ok()?;
        let (identity, tail) = head[..length].split_at_checked(EI_NIDENT)?;
        let header = FileHeader::parse_tail(parse_ident(identity).ok()?, tail).ok()?;
        let executable = Self { file, header, head };
        executable.table().is_some().then_some(executable)
    }

    /// Whether `exec` would accept the path, whatever is in the file.
    pub fn is_runnable(path: &CStr) -> bool {
        rustix::fs::stat(path).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file())
            && rustix::fs::access(path, Access::EXEC_OK).is_ok()
    }

    pub fn is_x86_64(&self) -> bool {
        self.header.e_machine == EM_X86_64 && self.header.class == Class::ELF64
    }

    pub fn is_static(&self) -> bool {
        !self.has(PT_INTERP)
    }

    /// Whether its loader is musl's, which cannot load a library that needs glibc.
    pub fn uses_musl(&self) -> bool {
        self.segments().filter(|segment| segment.p_type == PT_INTERP).any(|segment| {
            let mut path = [0; 512];
            let _ = rustix::io::pread(&self.file, &mut path, segment.p_offset);
            let path = CStr::from_bytes_until_nul(&path).unwrap_or_default().to_bytes();
            path.rsplit(|&byte| byte == b'/').next().is_some_and(|it| it.starts_with(b"ld-musl-"))
        })
    }

    /// Whether it is static and holds nothing but Go. With cgo it would have a C library of its own,
    /// and so thread-local storage.
    pub fn is_pure_static_go(&self) -> bool {
        let starts_with_build_info = |segment: ProgramHeader| {
            let mut start = [0; BUILD_INFO_MAGIC.len()];
            segment.p_type == PT_LOAD
                && segment.p_flags & PF_W != 0
                && rustix::io::pread(&self.file, &mut start, segment.p_offset).is_ok()
                && start == *BUILD_INFO_MAGIC
        };
        self.is_x86_64()
            && self.header.e_type == ET_EXEC
            && self.is_static()
            && !self.has(PT_TLS)
            && self.segments().any(starts_with_build_info)
    }

    pub fn entry(&self) -> usize {
        self.header.e_entry as usize
    }

    pub fn segments(&self) -> impl Iterator<Item = ProgramHeader> {
        let table = self.table().unwrap_or_default();
        SegmentTable::new(self.header.endianness, self.header.class, table).into_iter()
    }

    /// Where the table of segments will be in memory, and its number of entries.
    pub fn loaded_table(&self) -> Option<(usize, usize)> {
        let (offset, bytes) = (self.header.e_phoff, self.table()?.len() as u64);
        self.segments().filter(|segment| segment.p_type == PT_LOAD).find_map(|segment| {
            let place = offset.checked_sub(segment.p_offset)?;
            let address = segment.p_vaddr.checked_add(place)? as usize;
            (place + bytes <= segment.p_filesz).then_some((address, self.header.e_phnum.into()))
        })
    }

    fn has(&self, kind: u32) -> bool {
        self.segments().any(|segment| segment.p_type == kind)
    }

    fn table(&self) -> Option<&[u8]> {
        let bytes = usize::from(self.header.e_phnum) * usize::from(self.header.e_phentsize);
        self.head.get(self.header.e_phoff as usize..)?.get(..bytes)
    }
}

impl AsFd for Executable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Whether running the file gains privileges, which puts the loader in its secure mode.
pub fn is_privileged(path: &CStr) -> bool {
    let Ok(status) = rustix::fs::stat(path) else { return false };
    let mode = Mode::from_raw_mode(status.st_mode);
    let capabilities = rustix::fs::getxattr(path, c"security.capability", &mut [0u8; 0]);
    (mode.contains(Mode::SUID) && status.st_uid != getuid().as_raw())
        || (mode.contains(Mode::SGID) && status.st_gid != getgid().as_raw())
        || (capabilities.is_ok() && !getuid().is_root())
}
