//! Which Go built a program.

use std::ops::RangeInclusive;

use super::Unknown;
use crate::Image;

pub const BUILD_INFO_MAGIC: &[u8; 14] = b"\xff Go buildinf:";
/// The releases whose runtimes have been read and tested.
pub const KNOWN: RangeInclusive<u32> = 19..=26;

/// The build information is aligned to this, and its header is twice as long.
const ALIGNMENT: usize = 16;
/// Set from Go 1.18 on: the version follows the header, after a byte that gives its length.
const HAS_INLINE_STRINGS: u8 = 2;

/// The N of Go 1.N, for a known release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(pub u32);

impl Version {
    pub fn of(image: &Image<'_>) -> Result<Self, Unknown> {
        let info = image.data().find_map(|data| {
            let first = data.as_ptr().align_offset(ALIGNMENT);
            let mut places = (first..data.len()).step_by(ALIGNMENT).map(|place| &data[place..]);
            places.find(|rest| rest.starts_with(BUILD_INFO_MAGIC))
        });
        let name = info.and_then(name_in).unwrap_or("a Go that does not give its version");
        Self::parse(name).ok_or_else(|| Unknown::Version(name.into()))
    }

    /// Takes `go1.21.5`, `go1.22rc1` and `go1.20.4 X:boringcrypto`, but no development build.
    fn parse(name: &str) -> Option<Self> {
        let minor = name.strip_prefix("go1.")?.split(|it: char| !it.is_ascii_digit()).next()?;
        let minor = minor.parse().ok().filter(|minor| KNOWN.contains(minor))?;
        (!name.contains("devel")).then_some(Self(minor))
    }
}

fn name_in(info: &[u8]) -> Option<&str> {
    if info.get(ALIGNMENT - 1)? & HAS_INLINE_STRINGS == 0 {
        return Some("a Go before 1.18");
    }
    let (&length, rest) = info.get(2 * ALIGNMENT..)?.split_first()?;
    str::from_utf8(rest.get(..length.into())?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_releases_are_accepted() {
        for (name, minor) in [("go1.19", 19), ("go1.22rc1", 22), ("go1.26.3 X:nodwarf5", 26)] {
            assert_eq!(Version::parse(name), Some(Version(minor)));
        }
        for name in ["go1.18.10", "go1.190", "go1.2", "go2.20", "go1.26-devel_1f", "devel go1.21"] {
            assert_eq!(Version::parse(name), None, "{name}");
        }
    }
}
