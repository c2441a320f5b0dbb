//! `keelgram ping`: round trips to another host's engine, on each rail and link.

pub mod probe;

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use keelgram_engine::RdsSocket;
use keelgram_net::link::rails::Interfaces;
use keelgram_ops::settings::{self, LinkChoice};
use keelgram_sys::route;
use serde::Serialize;

use self::probe::{Plan, Probe};
use crate::flags::Flags;
use crate::{network, text};

#[derive(clap::Args)]
pub struct Options {
    /// A name or address
    #[arg(required_unless_present = "listen")]
    host: Option<String>,
    /// Answer other hosts' pings until interrupted. Any program with a routed socket does so too
    #[arg(short, long, conflicts_with_all = ["host", "json"])]
    listen: bool,
    #[command(flatten)]
    pace: Pace,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Pace {
    /// Round trips on each rail
    #[arg(short, long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The pause between them
    #[arg(short, long, default_value = "20ms", value_parser = text::time)]
    interval: Duration,
    /// How long to wait for each reply
    #[arg(short = 'W', long, default_value = "2s", value_parser = text::time)]
    timeout: Duration,
}

/// What came back over one rail and link.
#[derive(Serialize)]
pub struct Path {
    pub interface: String,
    pub rail: IpAddr,
    pub link: &'static str,
    pub wanted: u32,
    pub answered: usize,
    pub min_us: Option<f64>,
    pub median_us: Option<f64>,
    pub max_us: Option<f64>,
    /// What the engine first complained of, such as a refusal.
    pub warning: Option<String>,
}

#[derive(Serialize)]
struct Report {
    host: IpAddr,
    paths: Vec<Path>,
}

/// Why no path answered, and what to try.
pub fn diagnose(host: IpAddr, paths: &[Path]) -> (String, String) {
    if let Some(warning) = paths.iter().find_map(|path| path.warning.clone()) {
        return (warning, "compare what `keelgram doctor` says on both hosts".into());
    }
    let remedy = format!(
        "run `keelgram ping --listen` on {host}; let UDP port {} and the listening ports through \
         both firewalls; check that its KEELGRAM_PEERS admits this host",
        settings::get().discovery_port
    );
    (format!("{host} does not answer"), remedy)
}

pub fn run(options: &Options) -> Result<()> {
    options.flags.install()?;
    let Some(host) = &options.host else { return listen() };
    let host = network::resolve(host)?;
    let paths = measure(host, options.pace, &options.flags)?;
    let fault = paths.iter().all(|path| path.answered == 0).then(|| diagnose(host, &paths));
    if options.json {
        text::print_json(&Report { host, paths })?;
    } else {
        let heading = ["INTERFACE", "RAIL", "LINK", "REPLIES", "MIN", "MEDIAN", "MAX"];
        print!("{}", text::table("", heading, &paths.iter().map(row).collect::<Vec<_>>()));
    }
    fault.map_or(Ok(()), |(cause, remedy)| bail!("{cause}\nRemedy: {remedy}."))
}

fn row(path: &Path) -> [String; 7] {
    let time = |time: Option<f64>| time.map_or("-".into(), |time| format!("{time:.1} us"));
    [
        text::printable(&path.interface),
        path.rail.to_string(),
        path.link.into(),
        format!("{}/{}", path.answered, path.wanted),
        time(path.min_us),
        time(path.median_us),
        time(path.max_us),
    ]
}

/// Probes every path at once, so that silent ones cost one timeout between them.
pub fn measure(host: IpAddr, pace: Pace, flags: &Flags) -> Result<Vec<Path>> {
    let route = route::lookup(None, host, 0).with_context(|| format!("no route to {host}"))?;
    let Pace { count, interval, timeout } = pace;
    let plan = Plan { source: route.source, host, count, interval, timeout };
    let mut probes = Vec::new();
    if route.kind == route::RouteKind::Local && settings::get().allows(LinkChoice::Shm) {
        probes.push(("local".to_owned(), host, "shm", Probe::start(&plan, flags, None, "shm")?));
    } else {
        ensure!(network::is_peer(host)?, "{host} is not a peer: add it to KEELGRAM_PEERS");
        for network::UsableRail { rail, links } in network::rails()? {
            if rail.address.is_ipv4() != host.is_ipv4() {
                continue;
            }
            for link in links.into_iter().map(network::link_name) {
                let probe = Probe::start(&plan, flags, Some(rail.address), link)?;
                probes.push((rail.interface.clone(), rail.address, link, probe));
            }
        }
    }
    ensure!(!probes.is_empty(), "no rail can reach {host}: `keelgram doctor` says why");
    let finish = |(interface, rail, link, probe): (_, _, _, Probe)| {
        let (mut times, warning) = probe.finish()?;
        times.sort_unstable();
        let [min_us, median_us, max_us] = [times.first(), times.get(times.len() / 2), times.last()]
            .map(|time| time.map(|time| time.as_nanos() as f64 / 1e3));
        Ok(Path {
            interface,
            rail,
            link,
            wanted: count,
            answered: times.len(),
            min_us,
            median_us,
            max_us,
            warning,
        })
    };
    probes.into_iter().map(finish).collect()
}

fn listen() -> Result<()> {
    let interfaces = Interfaces::read()?;
    let addresses = interfaces.addresses().iter().map(|each| each.address);
    let bind = |address| Some((address, RdsSocket::bind(SocketAddr::new(address, 0)).ok()?));
    let sockets: Vec<_> =
        addresses.filter(|address| !address.is_loopback()).filter_map(bind).collect();
    ensure!(!sockets.is_empty(), "this host has no address that others can reach");
    let bound: Vec<_> = sockets.iter().map(|(address, _)| address.to_string()).collect();
    println!("Answering pings to {}. Interrupt to stop.", bound.join(", "));
    loop {
        thread::park();
    }
}
