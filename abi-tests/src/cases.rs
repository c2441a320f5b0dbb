//! Runs files of small cases, written in Python or C, each case on a fresh host.
//!
//! Without arguments such a file lists its cases, one a line: a name, then any `VARIABLE=VALUE`
//! settings, `mixed` if the kernel is meant to carry some datagrams, the name of a `fallback_`
//! counter if the library must give that reason for it, that of a `lost_` or `rx_` counter that must
//! count, and `root` if the case needs other users.
//! Given a name it runs that case, prints what it observed and exits with 0.
//! `ABI_CASE=text` runs only the cases whose names contain that text.

use std::{env, panic};

use crate::{Command, Host, Skip, other_users, require};

/// The ports that cases use.
const PORTS: &str = "47000-47999";

/// Requires each case to observe the same with the library as without it.
pub fn compare_with_kernel(file: impl Fn(&Host) -> Command) {
    compare_loaded(file, |command| command);
}

/// Like [`compare_with_kernel`], with a last change to the command that loads the library.
pub fn compare_loaded(file: impl Fn(&Host) -> Command, load: impl Fn(Command) -> Command) {
    for_each(&file, |case| {
        let expected = file(&Host::new()?).arg(case.name).succeed();
        assert!(!expected.stdout.trim().is_empty(), "observed nothing: {expected}");
        let observed = case.run_routed(|host| load(file(host)))?;
        assert!(observed == expected.stdout, "\n  kernel  {}  library {observed}", expected.stdout);
        Ok(())
    });
}

/// Runs cases that assert, with the library only, what the kernel here cannot show.
pub fn check(file: impl Fn(&Host) -> Command) {
    for_each(&file, |case| case.run_routed(&file).map(drop));
}

struct Case<'a> {
    name: &'a str,
    words: Vec<&'a str>,
}

impl Case<'_> {
    fn run_routed(&self, file: impl Fn(&Host) -> Command) -> Result<String, Skip> {
        let host = Host::new()?;
        let settings = self.words.iter().filter_map(|word| word.split_once('='));
        let command = file(&host).arg(self.name).routed(PORTS);
        let output =
            settings.fold(command, |command, (name, value)| command.env(name, value)).succeed();
        let kernel = host.kernel_udp();
        let reason = self.words.iter().find(|word| word.starts_with("fallback_"));
        assert!(reason.is_none_or(|reason| output.counter(reason) > 0), "no {reason:?}: {output}");
        let loss = self.words.iter().find(|word| word.starts_with("lost_"));
        assert!(loss.is_none_or(|loss| output.counter_sum(loss) > 0), "no {loss:?}: {output}");
        let way = self.words.iter().find(|word| word.starts_with("rx_"));
        assert!(way.is_none_or(|way| output.counter(way) > 0), "no {way:?}: {output}");
        let allowed = reason.is_some() || self.words.contains(&"mixed") || kernel.was_bypassed();
        assert!(allowed, "datagrams went through the kernel: {kernel:?}\n{output}");
        Ok(output.stdout)
    }
}

fn for_each(file: &impl Fn(&Host) -> Command, run: impl Fn(&Case) -> Result<(), Skip>) {
    let listing = file(&require!(Host::new())).succeed().stdout;
    assert!(!listing.is_empty(), "the file lists no case");
    let wanted = env::var("ABI_CASE").unwrap_or_default();
    let mut failed = Vec::new();
    for line in listing.lines() {
        let mut words = line.split_whitespace();
        let case = Case { name: words.next().expect("a name"), words: words.collect() };
        if !case.name.contains(&wanted) {
            continue;
        }
        let attempt = || {
            let allowed = if case.words.contains(&"root") { other_users() } else { Ok(()) };
            if let Err(Skip(reason)) = allowed.and_then(|()| run(&case)) {
                Skip(format!("{}: {reason}", case.name)).report();
            }
        };
        // One failing case must not hide the rest.
        if panic::catch_unwind(panic::AssertUnwindSafe(attempt)).is_err() {
            eprintln!("^^^ case {} failed", case.name);
            failed.push(case.name);
        }
    }
    assert!(failed.is_empty(), "failed cases: {}", failed.join(" "));
}
