//! `keelgram capture`: routed datagrams as pcapng, since no interface ever sees them.

mod pcapng;
mod processes;
mod timeline;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use keelgram_ops::settings::{self, PortSet};
use keelgram_ops::stats::tap::Sighting;
use signal_hook::consts::{SIGINT, SIGTERM};

use self::pcapng::Pcapng;
use self::processes::Processes;
use self::timeline::Timeline;
use crate::Misuse;

/// A sender notices a capture at its next clock tick, which is at most this far off.
const LONGEST_TICK: Duration = Duration::from_millis(10);
/// Signals this close together count as one: `timeout` sends each twice.
const GRACE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(1);

#[derive(clap::Args)]
pub struct Options {
    /// Only these processes
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// Only datagrams from or to these ports, such as 53 or 514,5000-5010
    #[arg(short, long, value_parser = ports)]
    port: Vec<PortSet>,
    /// Stop after this many datagrams
    #[arg(short, long)]
    count: Option<NonZeroU64>,
    /// The pcapng file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
}

impl Options {
    fn wants(&self, seen: &Sighting) -> bool {
        let ends = [seen.envelope.source, seen.envelope.destination];
        self.port.is_empty()
            || self.port.iter().any(|it| ends.iter().any(|end| it.contains(end.port())))
    }
}

/// Takes whatever the setting takes.
fn ports(text: &str) -> Result<PortSet, &'static str> {
    let ports = settings::parse([("KEELGRAM_UDP_PORTS", text)]).0.udp_ports;
    Some(ports).filter(|it| !it.is_empty()).ok_or("expected ports and ranges from 1 to 65535")
}

pub fn run(options: &Options) -> Result<()> {
    let mut processes = Processes::attach(&options.pids)?;
    let cannot_write = || format!("cannot write to {:?}", options.write);
    let most = options.count.map_or(u64::MAX, NonZeroU64::get);
    let mut output = Pcapng::new(open(&options.write)?, most).with_context(cannot_write)?;
    let is_interrupted = catch_interruptions()?;
    thread::sleep(2 * LONGEST_TICK);
    eprintln!("keelgram: capturing from {}", counted(processes.len() as u64, "process", "es"));

    let mut timeline = Timeline::default();
    let mut is_over = false;
    while !is_over && !output.is_full() {
        is_over = is_interrupted.load(Relaxed) || processes.have_all_ended();
        processes.drain(|seen, payload| {
            if options.wants(&seen) {
                timeline.add(seen, payload);
            }
        });
        output.write(timeline.take(is_over)).with_context(cannot_write)?;
        thread::sleep(PAUSE);
    }
    let missed = processes.finish();
    let written = output.finish(missed).with_context(cannot_write)?;
    eprintln!("keelgram: {} captured, {missed} missed", counted(written, "datagram", "s"));
    Ok(())
}

fn open(path: &Path) -> Result<File> {
    if path != Path::new("-") {
        // Payloads are for no one who could not have captured them.
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        return file.with_context(|| format!("cannot write to {path:?}"));
    }
    if io::stdout().is_terminal() {
        return Err(Misuse("pcapng is not text; add `| tcpdump -n -r -`".into()).into());
    }
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

/// The first ends the capture in good order. A later one ends it even if its output is blocked.
fn catch_interruptions() -> io::Result<Arc<AtomicBool>> {
    let [is_interrupted, is_overdue] = <[Arc<AtomicBool>; 2]>::default();
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&is_overdue))?;
        signal_hook::flag::register(signal, Arc::clone(&is_interrupted))?;
    }
    let has_begun = Arc::clone(&is_interrupted);
    thread::spawn(move || {
        while !has_begun.load(Relaxed) {
            thread::sleep(GRACE);
        }
        thread::sleep(GRACE);
        is_overdue.store(true, Relaxed);
    });
    Ok(is_interrupted)
}

fn counted(count: u64, noun: &str, plural: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { plural })
}
