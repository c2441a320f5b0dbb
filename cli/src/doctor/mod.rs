//! `keelgram doctor`: what stands between this host and routed traffic, and what to do about it.

mod configuration;
mod drops;
mod filter;
mod kernel;
mod rdma;
mod reach;

use std::process::ExitCode;

use anyhow::Result;
use keelgram_ops::settings;
use serde::Serialize;

use crate::flags::Flags;
use crate::{ping, text};

#[derive(clap::Args)]
pub struct Options {
    /// Also check that this host's engine answers
    host: Option<String>,
    #[command(flatten)]
    pace: ping::Pace,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Keelgram works, but not as well as it could.
    Warning,
    /// Something that was asked for will not work.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    topic: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
struct Report {
    findings: Vec<Finding>,
}

impl Report {
    fn ok(&mut self, topic: &'static str, detail: impl ToString) {
        let detail = detail.to_string();
        self.findings.push(Finding { topic, status: Status::Ok, detail, remedy: None });
    }

    fn fault(&mut self, status: Status, topic: &'static str, detail: impl ToString, remedy: &str) {
        let (detail, remedy) = (detail.to_string(), Some(remedy.to_owned()));
        self.findings.push(Finding { topic, status, detail, remedy });
    }

    fn print(&self) {
        for Finding { topic, status, detail, remedy } in &self.findings {
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Problem => "PROBLEM",
            };
            println!("{status:8} {topic:14} {}", text::printable(detail));
            if let Some(remedy) = remedy {
                println!("{:23} Remedy: {}.", "", text::printable(remedy));
            }
        }
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut report = Report::default();
    let (chosen, problems) = options.flags.load();
    settings::install(chosen);
    configuration::check(&mut report, &options.flags, &problems);
    kernel::check(&mut report);
    rdma::check(&mut report);
    reach::check_rails(&mut report);
    let engines = keelgram_socket::survey::survey();
    drops::check(&mut report, &engines);
    filter::check(&mut report, &engines);
    if let Some(host) = &options.host {
        reach::check_peer(&mut report, host, options.pace, &options.flags);
    }
    if options.json {
        text::print_json(&report)?;
    } else {
        report.print();
    }
    let is_well = report.findings.iter().all(|finding| finding.status != Status::Problem);
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
