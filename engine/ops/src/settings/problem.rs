//! What can be wrong with a variable, and the one line that says so.

use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;

use super::VARIABLES;
use super::key::KEY_BYTES;

/// Longer text is cut, so that the accepted forms still fit on the line.
const SHOWN_CHARACTERS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    BadValue { name: &'static str, value: String, accepted: &'static str },
    BadKey { path: PathBuf, cause: String },
    UnknownName { name: String, nearest: &'static str },
}

impl Problem {
    /// Whether the process must run unrouted.
    pub fn is_fatal(&self) -> bool {
        !matches!(self, Self::UnknownName { .. })
    }

    pub(super) fn bad_value(name: &'static str, value: &OsStr, accepted: &'static str) -> Self {
        Self::BadValue { name, value: shortened(value), accepted }
    }

    pub(super) fn unknown_name(name: &OsStr) -> Self {
        let name = shortened(name);
        let upper = name.to_ascii_uppercase();
        let typed = without_prefix(&upper);
        // A name with a word left out or added is nearer than edit distance alone would say.
        let distance = |known: &str| {
            let shares_words = known.contains(typed) || typed.contains(known);
            let edits = strsim::damerau_levenshtein(typed, known);
            (edits > 2, !shares_words, edits)
        };
        let known = VARIABLES.iter().map(|variable| variable.name);
        let nearest = known.min_by_key(|known| distance(without_prefix(known))).unwrap_or_default();
        Self::UnknownName { name, nearest }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadValue { name, value, accepted } => {
                write!(formatter, "{name}={value:?} is not valid: expected {accepted}")
            }
            Self::BadKey { path, cause } => write!(
                formatter,
                "KEELGRAM_KEY_FILE={:?} is not valid: {cause}; expected a readable file of {} to {} bytes",
                shortened(path.as_os_str()),
                KEY_BYTES.start(),
                KEY_BYTES.end()
            ),
            Self::UnknownName { name, nearest } => {
                let name = name.escape_debug();
                write!(formatter, "{name} is not a setting and is ignored; did you mean {nearest}?")
            }
        }
    }
}

fn without_prefix(name: &str) -> &str {
    name.strip_prefix(super::PREFIX).unwrap_or(name)
}

fn shortened(text: &OsStr) -> String {
    let text = text.to_string_lossy();
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into_owned(),
    }
}
