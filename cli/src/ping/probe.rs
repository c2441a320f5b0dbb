//! Round trips over one rail and link. An engine chooses those for a whole process, so each probe
//! is a process of its own.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use keelgram_engine::RdsSocket;
use serde::{Deserialize, Serialize};

use crate::flags::Flags;
use crate::text;

/// An RDS message to port 0 is answered by the engine itself.
const PING_PORT: u16 = 0;
/// Kept from clap, which would offer even a hidden flag in completions.
const PROBE_FLAG: &str = "--internal-probe";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub source: IpAddr,
    pub host: IpAddr,
    pub count: u32,
    pub interval: Duration,
    pub timeout: Duration,
}

pub struct Probe(Child);

impl Probe {
    pub fn start(plan: &Plan, flags: &Flags, rail: Option<IpAddr>, link: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg(PROBE_FLAG).arg(serde_json::to_string(plan)?).stdout(Stdio::piped());
        command.envs(flags.variables()).env_remove("LD_PRELOAD");
        for name in flags.unknown_names() {
            command.env_remove(name);
        }
        command.env("KEELGRAM_LINKS", link).env("KEELGRAM_FAMILY", "rds");
        command.envs(rail.map(|rail| ("KEELGRAM_RAILS", rail.to_string())));
        // Whoever set a level wants to see the log. Otherwise it is read for its first warning.
        if flags.variables().all(|(name, _)| name != "KEELGRAM_LOG") {
            command.env_remove("KEELGRAM_LOG_FILE").stderr(Stdio::piped());
        }
        Ok(Self(command.spawn().context("cannot start a probe")?))
    }

    /// The round trips that were answered, and the engine's first warning.
    pub fn finish(self) -> Result<(Vec<Duration>, Option<String>)> {
        let output = self.0.wait_with_output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        let times = serde_json::from_slice(&output.stdout)
            .map_err(|_| anyhow!("a probe failed ({}): {}", output.status, log.trim()))?;
        let warning = log.lines().find_map(|line| line.split_once(": warning: "));
        Ok((times, warning.map(|(_, text)| text.to_owned())))
    }
}

/// What to do, if this process is a probe.
pub fn assignment() -> Option<Plan> {
    let mut arguments = env::args_os().skip(1);
    arguments.next().filter(|first| first == PROBE_FLAG)?;
    serde_json::from_str(arguments.next()?.to_str()?).ok()
}

pub fn run(plan: &Plan) -> Result<()> {
    keelgram_ops::log::init();
    let socket = RdsSocket::bind(SocketAddr::new(plan.source, 0))
        .with_context(|| format!("cannot bind {}", plan.source))?;
    socket.set_read_timeout(Some(plan.timeout))?;
    let mut times = Vec::new();
    // The first opens the session and is not timed. Replies are empty, so a late one could be
    // mistaken for the next: stop at the first that is missed.
    for index in 0..=plan.count {
        let Some(time) = round_trip(&socket, plan.host)? else { break };
        times.extend((index > 0).then_some(time));
        if index < plan.count {
            thread::sleep(plan.interval);
        }
    }
    // Closes the session in order, so that the host counts no failed channel.
    if times.len() == plan.count as usize {
        keelgram_engine::flush();
    }
    text::print_json(&times)
}

fn round_trip(socket: &RdsSocket, host: IpAddr) -> io::Result<Option<Duration>> {
    let sent = Instant::now();
    let ping = socket.send_to(&[], SocketAddr::new(host, PING_PORT));
    match ping.and_then(|_| socket.recv_from(&mut [])) {
        Ok(_) => Ok(Some(sent.elapsed())),
        Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::HostUnreachable) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
