//! Tests that cannot run here say so loudly, and fail in CI.

use std::io::Write;
use std::path::Path;
use std::{env, fs, io, thread};

/// Why a test cannot run on this machine.
#[derive(Debug)]
pub struct Skip(pub String);

impl Skip {
    /// Announces the skip, or fails the test when `CI=true`.
    pub fn report(&self) {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        assert!(!env::var("CI").is_ok_and(|ci| ci == "true"), "{test} cannot run: {}", self.0);
        // Unlike `eprintln!`, this escapes the test runner's capture.
        let _ = writeln!(io::stderr(), "\n*** SKIPPED {test}: {} ***", self.0);
    }
}

/// Unwraps a `Result<T, Skip>`, or reports the skip and returns from the test.
#[macro_export]
macro_rules! require {
    ($needed:expr) => {
        match $needed {
            Ok(value) => value,
            Err(skip) => return $crate::Skip::report(&skip),
        }
    };
}

/// `PATH`, with the directories in which daemons are installed.
pub(crate) fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

/// Checks that each name is a program on `PATH` or an absolute path that exists.
pub fn installed(names: &[&str]) -> Result<(), Skip> {
    let found = |name: &str| search_path().split(':').any(|dir| Path::new(dir).join(name).exists());
    match names.iter().find(|name| !found(name)) {
        Some(name) => Err(Skip(format!("{name} is not installed (scripts/test installs it)"))),
        None => Ok(()),
    }
}

/// Checks that this is the real root, who can become any user and force socket buffer sizes.
pub fn other_users() -> Result<(), Skip> {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if rustix::process::geteuid().is_root() && map.contains("4294967295") {
        Ok(())
    } else {
        Err(Skip("it needs root outside a user namespace (scripts/test uses sudo)".into()))
    }
}
