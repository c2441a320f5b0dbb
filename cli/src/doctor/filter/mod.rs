//! Finds packet-filter rules that routed datagrams would bypass.

mod iptables;
mod nftables;

use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::process::Command;

use keelgram_ops::settings;
use keelgram_proto::Kind;
use keelgram_socket::survey::Engine;

use super::{Report, Status};

const TOPIC: &str = "packet filter";
const REMEDY: &str = "leave the port out of KEELGRAM_UDP_PORTS if the rule must hold, or limit \
    who may send with KEELGRAM_PEERS";

/// A rule that can match UDP.
#[derive(Debug, Default)]
struct Rule {
    /// How to find it.
    title: String,
    /// Its family, table and chain, as nftables names them.
    chain: String,
    names_udp: bool,
    ports: Vec<PortMatch>,
    /// It looks at something besides protocol and ports, such as the source address.
    has_conditions: bool,
    accepts: bool,
}

#[derive(Debug)]
struct PortMatch {
    ranges: Vec<RangeInclusive<u16>>,
    is_negated: bool,
}

impl Rule {
    /// The first of `routed` for which the rule no longer does its work.
    fn bypassed_on(&self, routed: &[u16]) -> Option<u16> {
        let holds =
            |it: &PortMatch, port| it.ranges.iter().any(|r| r.contains(port)) != it.is_negated;
        if self.ports.is_empty() {
            return routed.first().copied().filter(|_| self.names_udp && !self.accepts);
        }
        // To let everyone in is what routing does too.
        let matters = !self.accepts || self.has_conditions;
        routed.iter().find(|port| matters && self.ports.iter().any(|it| holds(it, port))).copied()
    }
}

pub fn check(report: &mut Report, engines: &[Engine]) {
    let routed = routed_ports(engines);
    if routed.is_empty() {
        return;
    }
    let rules = match rules() {
        Ok(rules) => rules,
        Err(why) => return report.ok(TOPIC, format!("not checked: {why}")),
    };
    let bypassed: Vec<_> =
        rules.iter().filter_map(|rule| Some((&rule.title, rule.bypassed_on(&routed)?))).collect();
    if bypassed.is_empty() {
        report.ok(TOPIC, "no rule singles out a routed port");
    }
    for (title, port) in bypassed {
        let detail = format!("routed datagrams on port {port} bypass {title}");
        report.fault(Status::Warning, TOPIC, detail, REMEDY);
    }
}

/// Those in the settings, and those on which a running program takes routed datagrams.
fn routed_ports(engines: &[Engine]) -> Vec<u16> {
    let listed = (1..=u16::MAX).filter(|&port| settings::get().udp_ports.contains(port));
    let sockets = engines.iter().filter(|it| it.shares_network).flat_map(Engine::sockets);
    let in_use = sockets.filter(|it| it.kind == Kind::Udp).filter_map(|it| it.peer.or(it.local));
    listed.chain(in_use.map(|address| address.port())).collect()
}

fn rules() -> Result<Vec<Rule>, String> {
    let v4 = output_of("iptables-save", &[])?;
    let v6 = output_of("ip6tables-save", &[])?;
    let nft = output_of("nft", &["--json", "list", "ruleset"])?;
    if v4.is_none() && nft.is_none() {
        return Err("neither nft nor iptables-save is installed".into());
    }
    let mut rules = iptables::parse("iptables", "ip", &v4.unwrap_or_default());
    rules.extend(iptables::parse("ip6tables", "ip6", &v6.unwrap_or_default()));
    let native = nft.map_or(Ok(Vec::new()), |json| nftables::parse(&json));
    let mut native = native.map_err(|error| format!("nft's JSON: {error}"))?;
    // nft shows the rules of iptables too, but not all that is in them.
    native.retain(|rule| rules.iter().all(|seen| seen.chain != rule.chain));
    rules.extend(native);
    Ok(rules)
}

/// `None` if the program is not installed.
fn output_of(program: &str, arguments: &[&str]) -> Result<Option<String>, String> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin".into()));
    match Command::new(program).args(arguments).env("PATH", path).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("{program}: {error}")),
        Ok(output) if output.status.success() => {
            Ok(Some(String::from_utf8_lossy(&output.stdout).into()))
        }
        Ok(_) if !rustix::process::geteuid().is_root() => {
            Err("only root can list the rules".into())
        }
        Ok(output) => Err(format!("{program}: {}", String::from_utf8_lossy(&output.stderr).trim())),
    }
}
