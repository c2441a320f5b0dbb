//! Entries parted by NUL, as in an environment. An entry's first byte picks a variable, or an
//! unknown name, and the rest is the value.

#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use keelgram_ops::settings::{self, VARIABLES};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let entries = bytes.split(|&byte| byte == 0).filter_map(<[u8]>::split_first);
    let (settings, problems) = settings::parse(entries.map(|(&choice, value)| {
        let known = VARIABLES.get(usize::from(choice) % (VARIABLES.len() + 1));
        let name = known.map_or([b"KEELGRAM_", value].concat(), |known| known.name.into());
        (OsStr::from_bytes(&name).to_owned(), OsStr::from_bytes(value))
    }));
    assert!(!settings.udp_ports.contains(0) && !settings.links.is_empty());
    for problem in problems {
        assert!(!problem.to_string().contains(char::is_control));
        assert!(
            !problem.is_fatal() || (settings.udp_ports.is_empty() && settings.family.is_none())
        );
    }
});
