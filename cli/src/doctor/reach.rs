//! Checks of the way to other hosts.

use keelgram_ops::settings;

use super::{Report, Status};
use crate::flags::Flags;
use crate::network::{self, UsableRail};
use crate::ping::{self, Pace, Path};

pub fn check_rails(report: &mut Report) {
    let absent = network::absent_rails(settings::get());
    let (absent, rails) = match absent.and_then(|absent| Ok((absent, network::rails()?))) {
        Ok(both) => both,
        Err(error) => {
            let detail = format!("cannot list the interfaces: {error}");
            return report.fault(Status::Problem, "rails", detail, "allow AF_NETLINK sockets");
        }
    };
    for detail in absent {
        report.fault(Status::Problem, "rails", detail, "compare it with `ip -brief address`");
    }
    if rails.is_empty() {
        let remedy = "give an interface an address, unless one host is all that you need";
        report.fault(Status::Warning, "rails", "no rail leads to another host", remedy);
    }
    for UsableRail { rail, links } in rails {
        let name = format!("{} {}", rail.interface, rail.address);
        let links: Vec<_> = links.into_iter().map(network::link_name).collect();
        if !rail.has_carrier {
            let remedy = "check its cable, and that the interface is up";
            report.fault(Status::Warning, "rails", name + " has no carrier", remedy);
        } else if links.is_empty() {
            let remedy = "allow tcp in KEELGRAM_LINKS, and free a port in KEELGRAM_LISTEN_PORTS";
            report.fault(Status::Warning, "rails", name + " carries no allowed link", remedy);
        } else {
            report.ok("rails", format!("{name} carries {}", links.join(" and ")));
        }
    }
}

pub fn check_peer(report: &mut Report, host: &str, pace: Pace, flags: &Flags) {
    let measured = flags.checked().map_err(Into::into).and_then(|_| {
        let address = network::resolve(host)?;
        anyhow::Ok((address, ping::measure(address, pace, flags)?))
    });
    let (address, paths) = match measured {
        Ok(both) => both,
        Err(error) => {
            let remedy = "check the name, the route to it and the findings above";
            return report.fault(Status::Problem, "peer", format!("{error:#}"), remedy);
        }
    };
    if paths.iter().all(|path| path.answered == 0) {
        let (detail, remedy) = ping::diagnose(address, &paths);
        return report.fault(Status::Problem, "peer", detail, &remedy);
    }
    for Path { interface, rail, link, median_us, .. } in paths {
        let path = format!("over {link} from {interface} {rail}");
        match median_us {
            Some(time) => report.ok("peer", format!("{address} answers {path} in {time:.1} us")),
            None => {
                let remedy = "if it should, run `keelgram doctor` there and check the firewalls";
                report.fault(
                    Status::Warning,
                    "peer",
                    format!("{address} is silent {path}"),
                    remedy,
                );
            }
        }
    }
}
