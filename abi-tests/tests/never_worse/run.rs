//! Runs a set-up once, with or without the library.

use std::fmt;
use std::thread::sleep;
use std::time::Duration;

use harness::{
    Command, Host, MachineDelay, Output, Process, Signal, Skip, installed, other_users,
    test_program,
};

use crate::setup::{Fault, Link, Nuisance, Reader, Setup};
use crate::{PORTS, faults};

const BYSTANDER_RATE: u64 = 100;
/// Longer than the discovery timeout.
const LATENESS: Duration = Duration::from_millis(600);

pub struct Outcome {
    pub server: Output,
    pub crowd: Output,
    pub bystander: Output,
    /// What the nuisance wrote to its standard error before it was killed.
    pub nuisance_log: String,
    /// Datagrams that kernel UDP dropped at full sockets.
    pub overflows: u64,
    /// The longest that the machine kept a thread of the test waiting meanwhile.
    pub machine_delay_ms: u64,
}

impl Outcome {
    pub fn all(&self) -> [&Output; 3] {
        [&self.server, &self.crowd, &self.bystander]
    }

    /// The sum, over all three, of the counters whose names begin with `prefix`.
    pub fn counted(&self, prefix: &str) -> u64 {
        self.all().iter().map(|output| output.counter_sum(prefix)).sum()
    }

    /// One way or there and back, whichever was longer.
    pub fn bystander_delay_ms(&self) -> u64 {
        self.server.field("bystander_worst_ms").max(self.bystander.field("bystander_worst_ms"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.all().iter().try_for_each(|output| writeln!(out, "{output}"))?;
        let Self { nuisance_log, overflows, machine_delay_ms, .. } = self;
        write!(out, "{nuisance_log}overflows={overflows} machine_delay_ms={machine_delay_ms}")
    }
}

struct Stage<'a> {
    setup: &'a Setup,
    is_routed: bool,
    clients: Host,
    server: Host,
}

impl Setup {
    pub fn run(&self, is_routed: bool) -> Result<Outcome, Skip> {
        other_users()?;
        installed(&["nft"])?;
        let (clients, server) = match self.link {
            Link::Tcp => Host::pair(1)?,
            Link::Inbox | Link::Door => Host::new().map(|host| (host.clone(), host))?,
        };
        let stage = Stage { setup: self, is_routed, clients, server };
        Ok(stage.play())
    }
}

impl Stage<'_> {
    fn play(&self) -> Outcome {
        let Setup { reader, fault, crowd, rate, size, .. } = *self.setup;
        let machine = MachineDelay::watch();
        let read_rate = match reader {
            Reader::Slow => (rate / 3).to_string(),
            Reader::Stuck => "0".into(),
            Reader::Fast | Reader::Late => "-1".into(),
        };
        let server = self.serve(5000).arg(format!("read_rate={read_rate}")).spawn().ready();
        let _holder = fault.and_then(|fault| self.cause(fault));
        if reader == Reader::Late {
            server.signal(Signal::STOP);
        }
        // Whoever feeds a slow reader is rightly slowed, so the bystander then has its own port.
        let port = if matches!(reader, Reader::Slow | Reader::Stuck) { 5001 } else { 5000 };
        let bystander = self.ask("bystander", BYSTANDER_RATE).arg(format!("port={port}")).spawn();
        let crowd =
            self.ask("crowd", rate / crowd).words(format!("clients={crowd} size={size}")).spawn();
        let nuisance = self.setup.nuisance.map(|kind| self.nuisance(kind).spawn());
        if reader == Reader::Late {
            sleep(LATENESS);
            server.signal(Signal::CONT);
        }
        if let Some(Fault::Firewall(firewall)) = fault
            && firewall.is_late
        {
            server.wait_for("flowing");
            sleep(Duration::from_millis(150));
            firewall.raise(&self.clients, &self.server);
        }
        let bystander = bystander.succeed();
        let nuisance_log = nuisance.map(|nuisance| nuisance.stderr()).unwrap_or_default();
        let (crowd, server) = (crowd.succeed(), server.succeed());
        let mut overflows = self.server.kernel_udp().dropped;
        if self.setup.link == Link::Tcp {
            overflows += self.clients.kernel_udp().dropped;
        }
        Outcome {
            server,
            crowd,
            bystander,
            nuisance_log,
            overflows,
            machine_delay_ms: machine.longest_ms(),
        }
    }

    /// Returns a process that the fault needs.
    fn cause(&self, fault: Fault) -> Option<Process> {
        let Self { clients, server, .. } = self;
        match fault {
            Fault::Loss => faults::lose_one_in_a_hundred(clients, server),
            Fault::Firewall(firewall) if firewall.is_late => {}
            Fault::Firewall(firewall) => firewall.raise(clients, server),
            Fault::BlackHole { mtu } => faults::drop_packets_above(1400, mtu, clients, server),
            Fault::Neighbour { is_stopped } => {
                // The newest engine gets the queries.
                let holder = self.serve(5002).spawn().ready();
                if is_stopped {
                    holder.signal(Signal::STOP);
                }
                return Some(holder);
            }
        }
        None
    }

    fn workload(&self, host: &Host, user: u32, words: String) -> Command {
        let address = if self.setup.link == Link::Tcp { "10.77.1.2" } else { "127.0.0.1" };
        let command = host.command(test_program("workload")).words(words);
        let command = command.arg(format!("address={address}"));
        let command = if user == 0 { command } else { command.user(user) };
        if self.is_routed { command.routed(PORTS) } else { command }
    }

    fn serve(&self, port: u16) -> Command {
        let words = format!("serve port={port} style={}", self.setup.server_style);
        self.workload(&self.server, self.setup.server_user, words)
    }

    fn client(&self, words: String) -> Command {
        let words = format!("ask style={} {words}", self.setup.client_style);
        self.workload(&self.clients, self.setup.client_user, words)
    }

    fn ask(&self, group: &str, rate: u64) -> Command {
        let Setup { is_answered, milliseconds, reader, .. } = *self.setup;
        let is_ignored = reader == Reader::Stuck && group != "bystander";
        let (count, replies) = (rate * milliseconds / 1000, u8::from(is_answered && !is_ignored));
        // Giving up early on kernel UDP can only flatter the library a little; the reverse would blame it.
        let quiet_ms = if self.is_routed { 3000 } else { 700 };
        self.client(format!(
            "group={group} rate={rate} count={count} replies={replies} quiet_ms={quiet_ms}"
        ))
    }

    fn nuisance(&self, kind: Nuisance) -> Command {
        let answers = u64::from(self.setup.is_answered);
        let (rate, count, replies, habit) = match kind {
            Nuisance::Slow => (8000, 100_000, answers, "read_percent=20"),
            Nuisance::Stuck => (8000, 100_000, answers, "read_percent=0"),
            Nuisance::Stopped => (500, 30, 100 * answers, "read_percent=0 stop=1"),
            Nuisance::Greedy => (32_000, 400_000, answers, "read_percent=50"),
        };
        self.client(format!(
            "group=nuisance size=1200 rate={rate} count={count} replies={replies} {habit}"
        ))
    }
}
