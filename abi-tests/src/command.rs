//! Describes a program to run on a host.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::host::open_to_all;
use crate::skip::search_path;
use crate::{Host, Output, PATIENCE, Process, library};

/// An unprivileged user and group.
pub const NOBODY: u32 = 65534;

/// The system's interpreter, which any user can run and no wrapper script precedes.
pub const PYTHON: &str = "/usr/bin/python3";

/// A program, its arguments and its environment, which starts almost empty.
#[derive(Clone)]
#[must_use]
pub struct Command {
    host: Host,
    program: PathBuf,
    arguments: Vec<OsString>,
    environment: Vec<(String, OsString)>,
    library: Option<PathBuf>,
    user: Option<u32>,
    locked_memory: Option<u64>,
    deadline: Duration,
}

impl Command {
    pub(crate) fn new(host: Host, program: &OsStr) -> Command {
        let command = Command {
            host,
            program: program.into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            library: None,
            user: None,
            locked_memory: None,
            deadline: PATIENCE,
        };
        let home = std::env::var_os("HOME").unwrap_or_default();
        command.env("PATH", search_path()).env("LANG", "C.UTF-8").env("HOME", home)
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Command {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Adds each word of `line` as an argument.
    pub fn words(self, line: impl AsRef<str>) -> Command {
        self.args(line.as_ref().split_whitespace())
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Command {
        self.environment.push((name.into(), value.as_ref().into()));
        self
    }

    /// Loads the library, which alone is enough for `AF_RDS`, and collects its counters.
    pub fn preload(mut self) -> Command {
        self.library.get_or_insert_with(library);
        self
    }

    /// Loads another build than the one under test.
    pub fn preload_from(mut self, library: &Path) -> Command {
        self.library = Some(library.into());
        self
    }

    /// Loads the library with `KEELGRAM_UDP_PORTS` set to `ports`.
    pub fn routed(self, ports: impl ToString) -> Command {
        self.preload().env("KEELGRAM_UDP_PORTS", ports.to_string())
    }

    /// Runs as this user and group; see [`other_users`](crate::other_users).
    pub fn user(mut self, id: u32) -> Command {
        self.user = Some(id);
        self
    }

    /// Sets `RLIMIT_MEMLOCK`, which binds only a program that is not root's.
    pub fn locked_memory(mut self, bytes: u64) -> Command {
        self.locked_memory = Some(bytes);
        self
    }

    /// Replaces [`PATIENCE`] as the limit of each wait for this program.
    pub fn deadline(mut self, limit: Duration) -> Command {
        self.deadline = limit;
        self
    }

    /// Starts the program in a process group of its own, with a pipe as its input.
    #[track_caller]
    pub fn spawn(self) -> Process {
        let records = tempfile::tempdir_in(self.host.scratch()).expect("a directory").keep();
        open_to_all(&records);
        let log = |name| {
            File::options().create(true).append(true).open(records.join(name)).expect("a log")
        };

        let mut command = self.launcher();
        if let Some(library) = &self.library {
            command.env("LD_PRELOAD", self.reachable(library));
            command.env("KEELGRAM_STATS_FILE", records.join("%p.json"));
        }
        command.args(&self.arguments).envs(self.environment.iter().cloned()).process_group(0);
        command.stdin(Stdio::piped()).stdout(log("stdout")).stderr(log("stderr"));

        let words = self.arguments.iter().map(|argument| argument.to_string_lossy());
        let title = words.fold(self.program.display().to_string(), |line, word| line + " " + &word);
        let child = self.host.spawn(command).unwrap_or_else(|error| panic!("{title}: {error}"));
        Process::new(self.host, child, title, records, self.deadline)
    }

    /// Runs the program to its end, whatever its status.
    #[track_caller]
    pub fn run(self) -> Output {
        self.spawn().finish()
    }

    /// Runs the program to its end, and checks that it exited with 0.
    #[track_caller]
    pub fn succeed(self) -> Output {
        self.spawn().succeed()
    }

    fn launcher(&self) -> process::Command {
        let program = self.reachable(&self.program);
        let mut command;
        if let Some(id) = self.user {
            // `Command::uid` would give up root before the namespaces are entered.
            command = process::Command::new("setpriv");
            command
                .args(format!("--reuid {id} --regid {id} --clear-groups").split(' '))
                .arg(program);
        } else {
            command = process::Command::new(program);
        }
        if let Some(bytes) = self.locked_memory {
            let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
            // SAFETY: the closure makes one system call, and neither locks nor allocates.
            unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Memlock, limit)?)) };
        }
        command.env_clear();
        command
    }

    /// The checkout may lie in a directory that only its owner can enter.
    fn reachable(&self, file: &Path) -> PathBuf {
        let private = self.user.is_some() && file.is_absolute() && !file.starts_with("/usr");
        if private { self.host.stage(file) } else { file.into() }
    }
}
