//! The kernel's text files, in `/proc` and `/sys`.

use std::ops::Range;

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};

use super::{fd, process, slow};

const STEP_BYTES: usize = 4096;
/// Above what small programs use, and below the usual limit.
const OUT_OF_THE_WAY: i32 = 1000;

/// `None` also after `chroot`, when a path may name anything.
pub fn read(path: &str) -> Option<String> {
    if process::is_confined() {
        return None;
    }
    slow::call();
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = fd::despite_limit(|| rustix::fs::open(path, flags, Mode::empty())).ok()?;
    // The lowest free number is the program's, and some of these files take milliseconds to read.
    let file = rustix::io::fcntl_dupfd_cloexec(&file, OUT_OF_THE_WAY).unwrap_or(file);
    let mut bytes = Vec::new();
    loop {
        bytes.try_reserve(STEP_BYTES).ok()?;
        if rustix::io::read(&file, spare_capacity(&mut bytes)).ok()? == 0 {
            return Some(String::from_utf8_lossy(&bytes).into_owned());
        }
    }
}

/// The number that a file begins with.
pub fn number<T: std::str::FromStr>(path: &str) -> Option<T> {
    read(path)?.split_whitespace().next()?.parse().ok()
}

/// The text of `/proc/self/maps`.
pub struct Maps(String);

/// One of a process's mappings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region<'a> {
    pub addresses: Range<usize>,
    pub is_accessible: bool,
    pub is_writable: bool,
    pub inode: u64,
    pub name: &'a str,
}

impl Maps {
    pub fn read() -> Option<Self> {
        read("/proc/self/maps").map(Self)
    }

    pub fn regions(&self) -> impl Iterator<Item = Region<'_>> {
        self.0.lines().filter_map(|line| {
            let mut fields = line.splitn(6, ' ');
            let (start, end) = fields.next()?.split_once('-')?;
            let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
            let access = fields.next()?;
            Some(Region {
                addresses: start?..end?,
                is_accessible: !access.starts_with("---"),
                is_writable: access.contains('w'),
                inode: fields.nth(2)?.parse().ok()?,
                name: fields.next().unwrap_or_default().trim_start(),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_may_have_no_name_or_one_with_spaces() {
        let maps = Maps("10-20 ---p 0 00:00 0 \n20-3f r-xp 0 fe:00 77     /a b (deleted)\n".into());
        let expected = [
            Region {
                addresses: 0x10..0x20,
                is_accessible: false,
                is_writable: false,
                inode: 0,
                name: "",
            },
            Region {
                addresses: 0x20..0x3f,
                is_accessible: true,
                is_writable: false,
                inode: 77,
                name: "/a b (deleted)",
            },
        ];
        assert_eq!(maps.regions().collect::<Vec<_>>(), expected);
    }
}
