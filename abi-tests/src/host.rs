//! A host: its own network, process and mount namespaces, and a scratch directory.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Stdio};
use std::sync::Arc;
use std::thread;

use rustix::thread::move_into_link_name_space;
use tempfile::TempDir;

use crate::command::{Command, PYTHON};
use crate::skip::{Skip, search_path};
use crate::{repository, wait_until};

/// Process 1 of a host. It reaps orphans, and takes the host with it when its input closes.
/// Ephemeral ports lie above every port that tests name.
const INIT: &str = "ip link set lo up || exit
    echo 49152 60999 >/proc/sys/net/ipv4/ip_local_port_range
    mount -t sysfs sysfs /sys
    echo; read -r";

/// Somewhere to run programs. Clones are the same host.
#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    /// The parent of the host's process 1; `None` for the namespaces that the test runs in.
    keeper: Option<Child>,
    scratch: TempDir,
}

/// What the kernel's own UDP has carried on a host, IPv4 and IPv6 together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelUdp {
    pub sent: u64,
    /// Datagrams that a program has read.
    pub received: u64,
    /// Datagrams for a port that nobody held.
    pub refused: u64,
    /// Datagrams dropped at a socket, usually a full one.
    pub dropped: u64,
}

impl KernelUdp {
    /// Whether no socket got a datagram from the kernel. One for a port that nobody holds is the
    /// kernel's to refuse, with or without the library.
    pub fn was_bypassed(self) -> bool {
        self.received == 0 && self.sent == self.refused
    }
}

impl Host {
    /// A fresh host that has only loopback.
    pub fn new() -> Result<Host, Skip> {
        let cannot =
            |why: &str| Skip(format!("no namespaces ({why}); run it through scripts/test"));
        let mut keeper = process::Command::new("unshare")
            .args(["--net", "--pid", "--fork", "--mount-proc", "bash", "-c", INIT])
            .env("PATH", search_path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| cannot(&error.to_string()))?;
        if keeper.stdout.take().expect("piped").read_exact(&mut [0]).is_err() {
            let failure = keeper.wait_with_output().expect("unshare's status");
            return Err(cannot(String::from_utf8_lossy(&failure.stderr).trim()));
        }
        Ok(Host::with_keeper(Some(keeper)))
    }

    /// Two hosts joined by `rails` veth pairs. Rail N is interface `aN` on the first host, with
    /// 10.77.N.1/24 and fd77:N::1/64, and `bN` on the second, with 10.77.N.2 and fd77:N::2.
    pub fn pair(rails: u8) -> Result<(Host, Host), Skip> {
        let (a, b) = (Host::new()?, Host::new()?);
        for rail in 1..=rails {
            // From outside, since neither host can see the other's processes.
            // Ends with equal indexes would have their changes of carrier delayed by up to a second.
            let ends = format!("a{rail} index 1{rail} type veth peer name b{rail} index 2{rail}");
            let made = process::Command::new("nsenter")
                .arg(format!("--net={}", a.proc_path("ns/net").display()))
                .args(format!("ip link add {ends} netns").split(' '))
                .arg(b.keeper_id())
                .env("PATH", search_path())
                .status();
            if !made.is_ok_and(|status| status.success()) {
                return Err(Skip("cannot make a veth pair".into()));
            }
            let ends = [(&a, format!("a{rail}"), 1), (&b, format!("b{rail}"), 2)];
            for (host, interface, end) in &ends {
                host.sh(&format!(
                    "ip address add 10.77.{rail}.{end}/24 dev {interface}
                     ip address add fd77:{rail}::{end}/64 dev {interface} nodad
                     ip link set {interface} up"
                ));
            }
            for (host, interface, end) in &ends {
                let show = format!("ip link show {interface}");
                wait_until("the rail is up", || host.sh(&show).contains("state UP"));
                // Even without duplicate detection, a kernel worker makes it usable later.
                let show = format!("ip -6 route show table local fd77:{rail}::{end}");
                wait_until("the IPv6 address is usable", || host.sh(&show).contains("local"));
            }
        }
        Ok((a, b))
    }

    /// The namespaces that the test itself runs in: for the guest, and for starting it.
    pub fn current() -> Host {
        Host::with_keeper(None)
    }

    fn with_keeper(keeper: Option<Child>) -> Host {
        let scratch = TempDir::with_prefix("keelgram-test-").expect("a scratch directory");
        open_to_all(scratch.path());
        Host(Arc::new(Inner { keeper, scratch }))
    }

    /// A program to run here, without the library unless asked.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(self.clone(), program.as_ref())
    }

    /// A Python script of the checkout, run by the system's interpreter.
    pub fn python(&self, script: &str) -> Command {
        self.command(PYTHON).arg("-BSu").arg(repository(script))
    }

    /// A shell script that stops at its first failure.
    pub fn shell(&self, script: &str) -> Command {
        self.command("bash").args(["-euo", "pipefail", "-c", script])
    }

    /// Runs a shell script that must succeed, without the library, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell(script).succeed().stdout
    }

    /// The working directory of this host's programs. Any user can write there.
    pub fn scratch(&self) -> &Path {
        self.0.scratch.path()
    }

    /// Writes a file into the scratch directory.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.scratch().join(name);
        fs::write(&path, content).expect("a scratch file");
        path
    }

    /// Copies a file into the scratch directory, where other users can reach it.
    pub fn stage(&self, file: &Path) -> PathBuf {
        let copy = self.scratch().join(file.file_name().expect("a file name"));
        if !copy.exists() {
            // In another process: a descriptor open for writing here would leak into other
            // threads' forks, and the copy could not be executed meanwhile.
            self.command("install").arg(file).arg(&copy).succeed();
        }
        copy
    }

    /// The kernel's UDP counters since the host was made.
    pub fn kernel_udp(&self) -> KernelUdp {
        let (four, six) = (self.read_proc("net/snmp"), self.read_proc("net/snmp6"));
        let mut rows =
            four.lines().filter(|line| line.starts_with("Udp:")).map(str::split_whitespace);
        let (names, values) = (rows.next().expect("names"), rows.next().expect("values"));
        let six = six
            .lines()
            .filter_map(|line| line.strip_prefix("Udp6")?.split_once(char::is_whitespace));
        let counters: Vec<_> = names.zip(values).chain(six).collect();
        let total = |wanted: &str| {
            let values = counters.iter().filter(|(name, _)| *name == wanted);
            values.map(|(_, value)| value.trim().parse::<u64>().expect("a count")).sum()
        };
        KernelUdp {
            sent: total("OutDatagrams"),
            received: total("InDatagrams"),
            refused: total("NoPorts"),
            dropped: total("InErrors"),
        }
    }

    /// Checks that the kernel's UDP delivered nothing here.
    #[track_caller]
    pub fn assert_kernel_bypassed(&self) {
        let kernel = self.kernel_udp();
        assert!(kernel.was_bypassed(), "datagrams went through the kernel: {kernel:?}");
    }

    /// Whether a socket of `protocol`, `"udp"` or `"tcp"`, is waiting for peers on `port`.
    pub fn listens(&self, protocol: &str, port: u16) -> bool {
        let tables = ["", "6"].map(|version| self.read_proc(&format!("net/{protocol}{version}")));
        tables.iter().flat_map(|table| table.lines()).any(|row| {
            let columns: Vec<_> = row.split_whitespace().collect();
            columns[1].ends_with(&format!(":{port:04X}")) && columns[2].ends_with(":0000")
        })
    }

    pub(crate) fn spawn(&self, mut command: process::Command) -> io::Result<Child> {
        if self.0.keeper.is_none() {
            return command.current_dir(self.scratch()).spawn();
        }
        let namespace = |name: &str| File::open(self.proc_path(&format!("ns/{name}")));
        let (network, mounts) = (namespace("net")?, namespace("mnt")?);
        let processes = namespace("pid_for_children")?;
        let scratch = std::ffi::CString::new(self.scratch().as_os_str().as_encoded_bytes())?;
        let enter = move || {
            move_into_link_name_space(network.as_fd(), None)?;
            move_into_link_name_space(mounts.as_fd(), None)?;
            Ok(rustix::process::chdir(&*scratch)?)
        };
        // SAFETY: the closure makes three system calls, and neither locks nor allocates.
        unsafe { command.pre_exec(enter) };
        // A thread whose children go to another process namespace can start no more threads.
        let spawner = thread::spawn(move || {
            move_into_link_name_space(processes.as_fd(), None)?;
            command.spawn()
        });
        spawner.join().expect("the spawning thread")
    }

    fn keeper_id(&self) -> String {
        self.0.keeper.as_ref().map_or(process::id(), Child::id).to_string()
    }

    fn proc_path(&self, path: &str) -> PathBuf {
        Path::new("/proc").join(self.keeper_id()).join(path)
    }

    fn read_proc(&self, path: &str) -> String {
        fs::read_to_string(self.proc_path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(keeper) = &mut self.keeper {
            // Waiting closes the input of process 1, whose exit kills the rest.
            let _ = keeper.wait();
        }
    }
}

pub(crate) fn open_to_all(directory: &Path) {
    fs::set_permissions(directory, Permissions::from_mode(0o777)).expect("chmod");
}
