//! The secret that peers share.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

pub(super) const KEY_BYTES: RangeInclusive<usize> = 16..=4096;

/// The contents of `KEELGRAM_KEY_FILE`, without surrounding white space. Never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Vec<u8>);

impl Key {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn read(path: &Path) -> io::Result<Self> {
        // Non-blocking, so that a named pipe cannot hang the program before `main`.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        file.take(2 * *KEY_BYTES.end() as u64).read_to_end(&mut bytes)?;
        match bytes.trim_ascii() {
            key if key.len() < *KEY_BYTES.start() => Err(io::Error::other("the key is too short")),
            key if key.len() > *KEY_BYTES.end() => Err(io::Error::other("the key is too long")),
            key => Ok(Self(key.to_vec())),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key(..)")
    }
}
