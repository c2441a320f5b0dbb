//! Checks of the library and the settings.

use std::os::unix::fs::MetadataExt;

use keelgram_ops::settings::{self, Problem};

use super::{Report, Status};
use crate::flags::Flags;
use crate::library;

pub fn check(report: &mut Report, flags: &Flags, problems: &[Problem]) {
    match library::path() {
        Ok(path) => report.ok("library", path.display()),
        Err(error) => report.fault(Status::Problem, "library", error, "install the package"),
    }

    for problem in problems {
        if problem.is_fatal() {
            let remedy = "correct or unset it; until then programs run unrouted";
            report.fault(Status::Problem, "settings", problem, remedy);
        } else {
            report.fault(Status::Warning, "settings", problem, "correct or unset it");
        }
    }
    if problems.iter().any(Problem::is_fatal) {
        return;
    }
    let set: Vec<_> = flags
        .variables()
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .collect();
    report.ok("settings", if set.is_empty() { "all defaults".into() } else { set.join(" ") });

    let settings = settings::get();
    if settings.udp_ports.is_empty() {
        let (status, detail) = match settings.family {
            Some(_) => (Status::Warning, "no UDP port is routed, only RDS sockets"),
            None => (Status::Problem, "nothing is routed"),
        };
        report.fault(status, "settings", detail, "set KEELGRAM_UDP_PORTS, or pass --udp-ports");
    }
    if let Some(path) = &settings.key_file
        && path.metadata().is_ok_and(|file| file.mode() & libc::S_IROTH != 0)
    {
        report.fault(
            Status::Warning,
            "key",
            format!("every user can read {path:?}"),
            "chmod o-r it",
        );
    }
    for file in [&settings.log_file, &settings.stats_file].into_iter().flatten() {
        if let Some(directory) = file.parent().filter(|directory| !directory.is_dir()) {
            let detail = format!("{file:?} cannot be written: there is no {directory:?}");
            report.fault(Status::Warning, "settings", detail, "create the directory");
        }
    }
}
