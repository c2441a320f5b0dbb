//! `keelgram stat`: what every visible engine holds and has done.

mod human;
mod prometheus;
mod server;
mod snapshot;

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use self::snapshot::Snapshot;
use crate::text;

/// Between the two readings from which a single report takes its rates.
const GLANCE: Duration = Duration::from_millis(200);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Only these processes
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// Report again after each interval
    #[arg(short, long)]
    watch: bool,
    /// The interval of --watch
    #[arg(short, long, requires = "watch", default_value = "1s", value_parser = text::time)]
    interval: Duration,
    /// Stop watching after this many reports
    #[arg(short, long, requires = "watch")]
    count: Option<usize>,
    /// Print each report as one line of JSON
    #[arg(long)]
    json: bool,
    /// Print the Prometheus text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    /// Serve the Prometheus page over HTTP, at a port on loopback or at HOST:PORT
    #[arg(long, value_name = "ADDRESS", value_parser = server::address)]
    #[arg(conflicts_with_all = ["json", "watch"])]
    listen: Option<SocketAddr>,
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(address) = options.listen {
        return server::serve(address, options.pids.as_slice().into());
    }
    let mut previous = Snapshot::take(&options.pids);
    if options.prometheus {
        print!("{}", prometheus::render(&previous));
        return Ok(());
    }
    let reports = if options.watch { options.count.unwrap_or(usize::MAX) } else { 1 };
    for index in 0..reports {
        thread::sleep(if index == 0 { GLANCE.min(options.interval) } else { options.interval });
        let current = Snapshot::take(&options.pids).with_rates_since(&previous);
        if options.json {
            text::print_json(&current)?;
        } else {
            let is_live = options.watch && io::stdout().is_terminal();
            let between = if index > 0 { "\n" } else { "" };
            let report = human::render(&current, &options.pids);
            print!("{}{report}", if is_live { CLEAR_SCREEN } else { between });
        }
        previous = current;
    }
    Ok(())
}
