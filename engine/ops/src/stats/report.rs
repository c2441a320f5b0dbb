//! The counters as JSON, for `KEELGRAM_STATS_FILE`.

use rustix::fs::OFlags;

use super::Counter;
use crate::{log, settings};

/// Writes the file, if the settings name one. Call it only in a process that has counted something:
/// a shell or `timeout` around the program exits after it, and must not replace its counts.
pub fn write_at_exit() {
    let Some(pattern) = &settings::get().stats_file else { return };
    let pid = std::process::id();
    let path = settings::path_for_process(pattern, pid);
    let field = |&counter: &Counter| format!("\"{}\":{}", counter.name(), super::get(counter));
    let counters = Counter::ALL.iter().map(field).collect::<Vec<_>>().join(",");
    let json = format!("{{\"pid\":{pid},\"counters\":{{{counters}}}}}\n");
    if let Err(error) = log::write_file(&path, OFlags::TRUNC, json.as_bytes()) {
        tracing::warn!("cannot write KEELGRAM_STATS_FILE {path:?}: {error}");
    }
}
