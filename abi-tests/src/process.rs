//! A running program.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Child;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};

use crate::{Host, Output, eventually};

/// A running program, killed with its process group when dropped before it has been waited for.
#[must_use]
pub struct Process {
    host: Host,
    child: Child,
    title: String,
    /// Holds `stdout`, `stderr` and the library's counters.
    records: PathBuf,
    deadline: Duration,
    reaped: bool,
}

impl Process {
    pub(crate) fn new(
        host: Host,
        child: Child,
        title: String,
        records: PathBuf,
        deadline: Duration,
    ) -> Process {
        Process { host, child, title, records, deadline, reaped: false }
    }

    /// The id as the test sees it, not as the host's own programs do.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("signalling a child");
    }

    /// Writes to the program's standard input.
    pub fn input(&self, text: &str) {
        self.child
            .stdin
            .as_ref()
            .expect("piped")
            .write_all(text.as_bytes())
            .expect("writing to a child");
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// The standard error so far.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    pub fn has_ended(&self) -> bool {
        // Left unreaped, so that the id cannot pass to another process.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).expect("waitid").is_some()
    }

    /// Waits until the program has printed `text` on either stream.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        let printed = || self.stdout().contains(text) || self.stderr().contains(text);
        eventually(self.deadline, || printed() || self.has_ended());
        assert!(printed(), "never printed {text:?}: {}", self.transcript());
    }

    /// Waits until the program has printed `ready`.
    #[track_caller]
    pub fn ready(self) -> Process {
        self.wait_for("ready");
        self
    }

    /// Waits until the host has a socket of `protocol`, `"udp"` or `"tcp"`, on `port`.
    #[track_caller]
    pub fn listening(self, protocol: &str, port: u16) -> Process {
        let bound = eventually(self.deadline, || self.host.listens(protocol, port));
        assert!(bound, "never bound {protocol} port {port}: {}", self.transcript());
        self
    }

    /// The number of entries in a directory of the program under `/proc`, such as `fd` or `task`.
    pub fn proc_entries(&self, directory: &str) -> usize {
        fs::read_dir(format!("/proc/{}/{directory}", self.pid())).expect("a live process").count()
    }

    /// A number from the program's `/proc/PID/status`, such as `VmRSS` (in KiB).
    pub fn proc_status(&self, name: &str) -> u64 {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.pid())).expect("a live process");
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value
            .and_then(|text| text.split_whitespace().next()?.parse().ok())
            .expect("a numeric field")
    }

    /// Closes the program's input and waits for its end, whatever its status.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        drop(self.child.stdin.take());
        let ended = eventually(self.deadline, || self.has_ended());
        assert!(ended, "still running after {:?}: {}", self.deadline, self.transcript());
        self.reaped = true;
        let status = self.child.wait().expect("a child's status");
        Output::new(self.title.clone(), status, self.stdout(), self.stderr(), &self.records)
    }

    /// Like [`finish`](Self::finish), and checks that the program exited with 0.
    #[track_caller]
    pub fn succeed(self) -> Output {
        let output = self.finish();
        assert!(output.status.success(), "{output}");
        output
    }

    /// Sends `signal` and waits for the program's end.
    #[track_caller]
    pub fn stop(self, signal: Signal) -> Output {
        self.signal(signal);
        self.finish()
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.records.join(stream)).expect("a log")).into_owned()
    }

    fn transcript(&self) -> String {
        format!("{}\n{}{}", self.title, self.stdout(), self.stderr())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.reaped {
            return;
        }
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- meanwhile: {}", self.transcript());
        }
    }
}
