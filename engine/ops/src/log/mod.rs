//! Where `tracing` events go.
//!
//! The subscriber takes no lock and keeps no descriptor, so it works in a forked child and costs a
//! silent process nothing. Each event is one line and one `write`.

mod destination;
mod filter;
mod spans;

use std::fmt::{self, Write};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

pub(crate) use destination::write_file;
pub use filter::Filter;
use keelgram_sys::process::PerProcess;
use keelgram_sys::{sleep, slow};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::settings::{self, Problem};

/// Under `PIPE_BUF`, so that lines from several processes never mix.
const LINE_BYTES: usize = 2000;
const FLUSH_PATIENCE: Duration = Duration::from_millis(100);

static UNWRITTEN: PerProcess<AtomicU32> = PerProcess::new();

/// Reads the settings and sends events to the log. Opens no descriptor and starts no thread.
pub fn init() {
    destination::remember_standard_error();
    // A Rust program that has its own subscriber keeps it.
    let _ = tracing::subscriber::set_global_default(Logger(&settings::get().log));
}

/// After a panic the library's state cannot be trusted, and C cannot be unwound. It is reported
/// whatever the filter.
pub fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        compose(Level::ERROR, format_args!("a bug in Keelgram ends this process: {panic}"))();
        std::process::abort();
    }));
}

/// Says what is wrong with a variable. A bad value is reported whatever the filter.
pub(crate) fn report_problem(problem: &Problem) {
    if problem.is_fatal() {
        write_line(Level::ERROR, format_args!("{problem}; running unrouted"));
    } else if settings::get().log.allows(module_path!(), Level::WARN) {
        write_line(Level::WARN, format_args!("{problem}"));
    }
}

fn write_line(level: Level, text: fmt::Arguments<'_>) {
    let (write, unwritten) = (compose(level, text), UNWRITTEN.get_or_init(AtomicU32::default));
    unwritten.fetch_add(1, Relaxed);
    slow::when_allowed(move || {
        write();
        unwritten.fetch_sub(1, Relaxed);
    });
}

/// Call before the process ends. Gives other threads a moment to write the lines that they have put off.
pub fn flush() {
    let began = Instant::now();
    while UNWRITTEN.get().is_some_and(|it| it.load(Relaxed) > 0) && began.elapsed() < FLUSH_PATIENCE
    {
        sleep::briefly(Duration::from_micros(100));
    }
}

/// Returns what writes the line, which may wait.
fn compose(level: Level, text: fmt::Arguments<'_>) -> impl FnOnce() + use<> {
    let settings = settings::get();
    let pid = std::process::id();
    let mut line = Line::default();
    // Writing to a `Line` fails only when it is full, and then it is sent as it is.
    if settings.log_file.is_some() || level >= Level::DEBUG {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let _ = write!(line, "{}.{:06} ", now.as_secs(), now.subsec_micros());
    }
    let _ = write!(line, "keelgram[{pid}]: {}: {text}", level_name(level));
    line.0.push('\n');
    let file = settings.log_file.as_ref().map(|pattern| settings::path_for_process(pattern, pid));
    move || destination::write(file.as_deref(), line.0.as_bytes())
}

fn level_name(level: Level) -> &'static str {
    match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        Level::DEBUG => "debug",
        Level::TRACE => "trace",
    }
}

/// Text of bounded length in which nothing can start a new line or drive a terminal.
#[derive(Default)]
struct Line(String);

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            if self.0.len() >= LINE_BYTES {
                return Err(fmt::Error);
            } else if character.is_control() {
                self.0.extend(character.escape_default());
            } else {
                self.0.push(character);
            }
        }
        Ok(())
    }
}

/// An event's message, then its other fields as `name=value`.
#[derive(Default)]
struct Fields {
    message: Line,
    others: Line,
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.others, " {name}={value:?}"),
        };
    }
}

struct Logger(&'static Filter);

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.0.allows(metadata.target(), *metadata.level())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0.most_verbose())
    }

    fn event(&self, event: &Event<'_>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let (spans, Fields { message, others }) = (spans::current(), fields);
        write_line(*event.metadata().level(), format_args!("{spans}{}{}", message.0, others.0));
    }

    fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
        let mut fields = Fields::default();
        span.record(&mut fields);
        spans::push(&format!("{}{{{}}}: ", span.metadata().name(), fields.others.0.trim_start()))
    }

    fn exit(&self, id: &span::Id) {
        spans::pop(id);
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::sync::Arc;
    use std::{env, process, thread};

    use keelgram_sys::background::{self, Next, Task};

    use super::*;

    struct Panics;

    impl Task for Panics {
        fn run(&self, _: Instant) -> Next {
            panic!("on purpose")
        }
    }

    #[test]
    fn a_panic_in_a_task_ends_the_process_and_says_why() {
        const NAME: &str = "log::tests::a_panic_in_a_task_ends_the_process_and_says_why";
        if env::var_os("IS_THE_CHILD").is_some() {
            abort_on_panic();
            let task = background::start(Arc::new(Panics), None).unwrap();
            task.wake_at(Instant::now());
            return thread::sleep(Duration::from_secs(60));
        }
        let mut command = process::Command::new("sh");
        command.args(["-c", "ulimit -c 0; exec \"$0\" \"$1\""]).arg(env::current_exe().unwrap());
        let output = command.arg(NAME).env("IS_THE_CHILD", "1").output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        assert!(String::from_utf8_lossy(&output.stderr).contains("on purpose"), "{output:?}");
    }

    #[test]
    fn a_line_that_waits_for_a_lock_holds_up_the_end_of_the_process() {
        let hold = slow::forbid();
        write_line(Level::INFO, format_args!("put off"));
        let began = Instant::now();
        flush();
        assert!(began.elapsed() >= FLUSH_PATIENCE);
        drop(hold);
    }

    #[test]
    fn control_characters_are_escaped() {
        let mut line = Line::default();
        line.write_str("a\nb\x1b[2J\u{9b}\u{e9}").unwrap();
        assert_eq!(line.0, "a\\nb\\u{1b}[2J\\u{9b}\u{e9}");
    }

    #[test]
    fn a_long_line_is_cut() {
        let mut line = Line::default();
        assert!(line.write_str(&"x".repeat(3 * LINE_BYTES)).is_err());
        assert_eq!(line.0.len(), LINE_BYTES);
    }
}
