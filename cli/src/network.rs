//! The engine's view of this host's rails, and of a host that the user named.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use keelgram_net::link::rails::{Interfaces, Rail};
use keelgram_net::link::{self, LinkKind};
use keelgram_ops::settings::{self, LinkChoice, RailChoice, Settings};

/// A rail, and the allowed links that can listen on it.
pub struct UsableRail {
    pub rail: Rail,
    pub links: Vec<LinkKind>,
}

pub fn link_name(kind: LinkKind) -> &'static str {
    match kind {
        LinkKind::Verbs => "verbs",
        LinkKind::Tcp => "tcp",
        LinkKind::Shm => "shm",
    }
}

/// The rails that lead to other hosts, best first.
pub fn rails() -> io::Result<Vec<UsableRail>> {
    let mut rails = Interfaces::read()?.rails();
    rails.retain(|rail| !rail.address.is_loopback());
    let addresses: Vec<_> = rails.iter().map(|rail| rail.address).collect();
    let mut usable: Vec<_> =
        rails.into_iter().map(|rail| UsableRail { rail, links: Vec::new() }).collect();
    for (choice, kind) in [(LinkChoice::Verbs, LinkKind::Verbs), (LinkChoice::Tcp, LinkKind::Tcp)] {
        if !settings::get().allows(choice) {
            continue;
        }
        let Ok(mut link) = link::open(kind) else { continue };
        link.set_rails(&addresses);
        let listeners = link.listeners();
        for each in &mut usable {
            if listeners.iter().any(|listener| listener.ip() == each.rail.address) {
                each.links.push(kind);
            }
        }
    }
    Ok(usable)
}

/// A sentence for each entry of `KEELGRAM_RAILS` that matches nothing on this host.
pub fn absent_rails(settings: &Settings) -> io::Result<Vec<String>> {
    let interfaces = Interfaces::read()?;
    let is_absent = |choice: &&RailChoice| {
        !interfaces.addresses().iter().any(|each| choice.matches(&each.interface, each.address))
    };
    let describe = |choice: &RailChoice| {
        let named = match choice {
            RailChoice::Interface(name) => name.clone(),
            RailChoice::Addresses(subnet) => subnet.to_string(),
        };
        format!("KEELGRAM_RAILS names {named}, which has no address here")
    };
    Ok(settings.rails.iter().filter(is_absent).map(describe).collect())
}

/// Whether the engine would ask `host` for a session.
pub fn is_peer(host: IpAddr) -> io::Result<bool> {
    let subnets = match &settings::get().peers {
        Some(peers) => peers.clone(),
        None => Interfaces::read()?.subnets(),
    };
    Ok(subnets.iter().any(|subnet| subnet.contains(&host)))
}

pub fn resolve(host: &str) -> Result<IpAddr> {
    ensure!(host.trim().parse::<SocketAddr>().is_err(), "give {host:?} without its port");
    let bare = host.trim().trim_start_matches('[').trim_end_matches(']');
    let first = (bare, 0).to_socket_addrs().map(|mut addresses| addresses.next());
    let address = first.with_context(|| format!("cannot resolve {host:?}"))?;
    Ok(address.with_context(|| format!("{host:?} has no address"))?.ip().to_canonical())
}
