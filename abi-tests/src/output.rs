//! What a finished program left.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitStatus;
use std::{fmt, fs};

/// A finished program. `Display` shows everything, for assertion messages.
pub struct Output {
    title: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    /// The library's counters, summed over the program and those of its descendants that have
    /// exited normally.
    pub counters: BTreeMap<String, u64>,
}

impl Output {
    pub(crate) fn new(
        title: String,
        status: ExitStatus,
        stdout: String,
        stderr: String,
        records: &Path,
    ) -> Output {
        let mut counters = BTreeMap::new();
        let files = fs::read_dir(records).expect("the records").flatten().map(|file| file.path());
        for file in files.filter(|file| file.extension().is_some_and(|kind| kind == "json")) {
            let text = fs::read(&file).expect("a statistics file");
            // A descendant may be writing its file, or have been killed while it did.
            let Ok(report) = serde_json::from_slice::<serde_json::Value>(&text) else { continue };
            for (name, value) in report["counters"].as_object().expect("an object of counters") {
                *counters.entry(name.clone()).or_default() += value.as_u64().expect("a count");
            }
        }
        Output { title, status, stdout, stderr, counters }
    }

    /// One of the library's counters, which must exist.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        *self.counters.get(name).unwrap_or_else(|| panic!("no counter {name}: {self}"))
    }

    /// The sum of the library's counters whose names begin with `prefix`; there must be some.
    #[track_caller]
    pub fn counter_sum(&self, prefix: &str) -> u64 {
        let chosen = self.counters.iter().filter(|(name, _)| name.starts_with(prefix));
        let sum = chosen.map(|(_, value)| *value).reduce(|sum, value| sum + value);
        sum.unwrap_or_else(|| panic!("no counter {prefix}*: {self}"))
    }

    /// The number in the last word `NAME=NUMBER` of the standard output.
    #[track_caller]
    pub fn field(&self, name: &str) -> u64 {
        let mut words = self.stdout.split_whitespace().rev();
        let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
        value.unwrap_or_else(|| panic!("no {name}=NUMBER: {self}"))
    }

    /// Checks that the program printed `text` on either stream.
    #[track_caller]
    pub fn assert_printed(&self, text: &str) -> &Output {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "no {text:?}: {self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({})\n{}{}", self.title, self.status, self.stdout, self.stderr)?;
        let mut counted = self.counters.iter().filter(|(_, value)| **value != 0);
        counted.try_for_each(|(name, value)| write!(out, "{name}={value} "))
    }
}
