//! Numbered streams between two hosts, and the path that they are on.

use std::thread::sleep;
use std::time::Duration;

use harness::{
    Command, Host, MachineDelay, Output, PYTHON, Process, Signal, eventually, example, repository,
};
use keelgram_net::link::LinkKind;
use keelgram_socket::survey::Engine;

use crate::lab::Site;
use crate::profiles::impose;

/// For the first release, whose emulated device can take longer than the default to resend a full
/// queue to a peer that does not read.
pub const SLOW_HEARTBEAT: &str = "200ms";

/// Two hosts. In the guest they share everything but their rails.
#[derive(Clone)]
pub struct Hosts {
    pub a: Host,
    pub b: Host,
    pub site: Site,
    links: &'static str,
    rails: [&'static str; 2],
    /// Empty for the default.
    pub heartbeat: &'static str,
    pub stall_timeout: &'static str,
    /// The family of adapters whose limits the devices keep to.
    pub profile: Option<&'static str>,
}

impl Hosts {
    pub fn namespaces() -> Result<Self, harness::Skip> {
        let (a, b) = Host::pair(2)?;
        let site = Site::rail(LinkKind::Tcp, 1);
        Ok(Self { a, b, links: "", rails: ["a1,a2", "b1,b2"], ..Self::verbs_only(site) })
    }

    /// The guest's two rails, with TCP behind verbs.
    pub fn guest() -> Self {
        let verbs = Self::verbs_only(Site::rail(LinkKind::Verbs, 1));
        Self { links: "verbs,tcp", rails: ["a1,a2", "b1,b2"], ..verbs }
    }

    /// Each end has one rail, its address in `site`.
    pub fn verbs_only(site: Site) -> Self {
        let host = Host::current();
        Self {
            a: host.clone(),
            b: host,
            site,
            links: "verbs",
            rails: ["", ""],
            heartbeat: "",
            stall_timeout: "",
            profile: None,
        }
    }

    pub fn with_profile(self, profile: &'static str) -> Self {
        Self { profile: Some(profile), ..self }
    }

    pub fn with_tcp(self) -> Self {
        Self { links: "verbs,tcp", ..self }
    }

    fn configure(&self, command: Command, end: usize) -> Command {
        let rails = match self.rails[end] {
            "" => [self.site.a, self.site.b][end].to_string(),
            names => names.into(),
        };
        let command = command.routed("5000-5199").env("KEELGRAM_LINKS", self.links);
        let command = command.env("KEELGRAM_HEARTBEAT", self.heartbeat);
        let command = self.profile.into_iter().fold(command, |it, name| impose(&self.a, it, name));
        command.env("KEELGRAM_STALL_TIMEOUT", self.stall_timeout).env("KEELGRAM_RAILS", rails)
    }

    pub fn on_a(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        self.configure(self.a.command(program), 0)
    }

    pub fn on_b(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        self.configure(self.b.command(program), 1)
    }

    /// `programs/verbs_peers.py`, which any user can run.
    pub fn python(&self, on: fn(&Self, &'static str) -> Command) -> Command {
        on(self, PYTHON)
            .arg("-BS")
            .arg(self.a.stage(&repository("abi-tests/programs/verbs_peers.py")))
    }

    /// `family` is empty or `--rds`.
    pub fn receiver(&self, family: &str) -> Command {
        let line = format!("receive {family} --bind {}:5000 --idle-ms 60000", self.site.b);
        self.on_b(example("numbered_stream")).words(line)
    }

    pub fn sender(&self, family: &str) -> Command {
        let Site { a, b, .. } = self.site;
        let line = format!("send {family} --bind {a}:0 --to {b}:5000");
        self.on_a(example("numbered_stream")).words(line)
    }
}

pub fn engine_of(process: &Process) -> Option<Engine> {
    Engine::read(format!("/proc/{}", process.pid()).as_ref())
}

/// Checks that everything sent arrived, and by a link. The programs check order and content.
pub fn assert_intact(sent: &Output, received: &Output) {
    assert_eq!(received.field("received"), sent.field("sent"), "{sent}\n{received}");
    assert!(sent.counter("tx_verbs") + sent.counter("tx_tcp") > sent.field("sent"), "{sent}");
    let strays = ["lost_", "fallback_", "tx_shm"].map(|name| sent.counter_sum(name));
    assert_eq!((strays, received.counter_sum("lost_")), ([0; 3], 0), "{sent}\n{received}");
}

/// A steady UDP stream and a steady RDS stream.
pub struct Streams {
    pub senders: Vec<Process>,
    pub receivers: Vec<Process>,
    pub delay: MachineDelay,
}

impl Streams {
    const FAMILIES: [&str; 2] = ["", "--rds"];

    pub fn start(hosts: &Hosts) -> Self {
        let start = |command: Command| command.env("KEELGRAM_LOG", "info").spawn();
        let receivers = Self::FAMILIES.map(|family| start(hosts.receiver(family)));
        let receivers = receivers.map(Process::ready).into();
        let steady = "--rate 100 --min-size 0 --max-size 20000";
        let senders = Self::FAMILIES.map(|family| start(hosts.sender(family).words(steady)));
        let streams = Self { senders: senders.into(), receivers, delay: MachineDelay::watch() };
        streams.await_path(hosts.site);
        streams
    }

    /// Just one stream, once it is on `path`.
    pub fn of(sender: Command, receiver: Command, path: Site) -> Self {
        let receivers = vec![receiver.spawn().ready()];
        let streams =
            Self { senders: vec![sender.spawn()], receivers, delay: MachineDelay::watch() };
        streams.await_path(path);
        streams
    }

    /// Waits until both receivers are getting datagrams over this link and rail.
    #[track_caller]
    pub fn await_path(&self, path: Site) {
        for (receiver, sender) in self.receivers.iter().zip(&self.senders) {
            let (mut first, mut sessions) = (None, Vec::new());
            let is_flowing = eventually(Duration::from_secs(40), || {
                // The rows change ten times a second, and reading them is slow under emulation.
                sleep(Duration::from_millis(40));
                sessions = engine_of(receiver).map(|it| it.sessions).unwrap_or_default();
                let on_path =
                    sessions.iter().find(|it| (it.link, it.local) == (Some(path.kind), path.b));
                first = on_path.map(|session| first.unwrap_or(session.received));
                on_path.zip(first).is_some_and(|(session, first)| session.received > first)
            });
            let (kind, address, logs) = (path.kind, path.b, sender.stderr() + &receiver.stderr());
            assert!(is_flowing, "nothing flows by {kind:?} to {address}: {sessions:?}\n{logs}");
        }
    }

    /// Ends the streams, checks them, and returns the longest pause that a receiver saw.
    pub fn finish(self) -> Duration {
        self.senders.iter().for_each(|sender| sender.signal(Signal::TERM));
        let pauses = self.senders.into_iter().zip(self.receivers).map(|(sender, receiver)| {
            let (sent, received) = (sender.succeed(), receiver.succeed());
            assert_intact(&sent, &received);
            received.field("longest_pause_ms")
        });
        Duration::from_millis(pauses.max().unwrap_or(0))
    }
}
