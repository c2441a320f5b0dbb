//! A random life for a feed, and the promises that must survive it.

use std::time::Duration;

use super::network::{Packet, channel};
use super::world::{FEED, World};
use crate::group::feed::BRIEF_SWITCH;
use crate::group::{GroupMetric, Groups, LEASE};

/// Returns a figure that differs between runs that went differently.
pub fn run(seed: u64, meddle: fn(&mut Packet) -> bool) -> u64 {
    let mut random = fastrand::Rng::with_seed(!seed);
    let hosts: Vec<u8> = (0..random.usize(1..5)).map(|_| random.u8(..3)).collect();
    let mut world = World::new(seed, &hosts);
    world.meddle = meddle;
    for _ in 0..random.usize(1..6) {
        let first = random.usize(..hosts.len());
        let others = (0..hosts.len()).filter(|&it| it != first && hosts[it] == hosts[first]);
        let holders = [first].into_iter().chain(others.filter(|_| random.bool()));
        world.add_socket(holders.map(|it| it + 1).collect(), random.bool());
    }
    world.network().fabric_loss = random.bool().then_some(0.0);
    // In a gentle run no fault lasts long enough to excuse any loss.
    let (is_gentle, never_waits) = (random.bool(), random.u8(..8) == 0);
    if never_waits {
        world.network().longest_switch = BRIEF_SWITCH;
    }
    world.sender().open(FEED, channel(), never_waits);
    for _ in 0..random.usize(1..10) {
        begin_fault(&mut world, &mut random);
        let began = world.now();
        let length = [8, 8, 100, 1500, 9000, 65_527][random.usize(..6)];
        let gap = Duration::from_micros([0, 0, 30, 1000][random.usize(..4)]);
        for _ in 0..random.usize(..if is_gentle || length < 60_000 { 60 } else { 200 }) {
            if !is_gentle {
                world.send(1, length, gap);
            } else if world.now() - began < Duration::from_millis(100) {
                let _ = world.try_send(length);
                world.run_for(gap);
            }
        }
        let longest = if is_gentle { 100 } else { [10, 300, 3000, 12_000][random.usize(..4)] };
        world.run_for(Duration::from_millis(random.u64(..longest)));
        if is_gentle || random.bool() {
            heal(&mut world);
            world.run_for(Duration::from_millis(if is_gentle { 300 } else { 0 }));
        }
    }
    heal(&mut world);
    (world.network().loss, world.network().jitter_micros) = (0.0, 0);
    world.run_for(if is_gentle { Duration::from_secs(3) } else { LEASE * 2 });
    world.send(20, 8, Duration::from_millis(10));
    world.sender().close(FEED);
    world.run_for(LEASE * 2);
    check(&world, is_gentle && !never_waits);
    world.network().packets
}

fn begin_fault(world: &mut World, random: &mut fastrand::Rng) {
    let (engine, now) = (random.usize(1..world.engines.len()), world.now());
    let cookie = random.usize(..world.network().sockets.len());
    let fault = random.u8(..10);
    world.trace(|| format!("fault {fault}, for engine {engine} or socket {cookie}"));
    match fault {
        0 => world.network().loss = [0.02, 0.1, 0.25][random.usize(..3)],
        1 => world.network().jitter_micros = random.u64(..3000),
        2 => {
            let loss = [0.0, 0.02, 0.5, 1.0][random.usize(..4)];
            world.network().fabric_loss = (random.u8(..5) > 0).then_some(loss);
        }
        3 => world.network().cut_host = Some(random.u8(1..3)),
        4 => world.set_stopped(engine, true),
        5 => world.network().sockets[cookie].full_since = Some(now),
        6 | 7 => {
            world.network().sockets[cookie].has_joined = true;
            let solicitation =
                Groups::<super::network::Process>::solicitation(channel().group.port());
            world.hand(0, Packet::Announcement(solicitation));
        }
        8 => {
            let socket = &mut world.network().sockets[cookie];
            (socket.has_joined, socket.is_excused) = (false, true);
            socket.tokens.clear();
        }
        _ => {
            world.engines[engine] = None;
            for socket in &mut world.network().sockets {
                socket.holders.retain(|&holder| holder != engine);
                socket.has_joined &= !socket.holders.is_empty();
                socket.is_excused |= socket.holders.is_empty();
            }
        }
    }
}

fn heal(world: &mut World) {
    world.network().cut_host = None;
    world.network().sockets.iter_mut().for_each(|socket| socket.full_since = None);
    (1..world.engines.len()).for_each(|engine| world.set_stopped(engine, false));
}

fn check(world: &World, is_lossless: bool) {
    let network = world.network();
    let counted = network.total(|_, metric| matches!(metric, GroupMetric::Lost(_)));
    let members = || network.sockets.iter().filter(|it| it.has_joined && !it.holders.is_empty());
    for socket in members() {
        assert_eq!(socket.last_number, Some(world.sent - 1), "traffic did not resume");
        assert!(socket.has_been_routed, "a member was never routed");
        assert!(socket.tokens.is_empty(), "a socket still discards the kernel's copies");
    }
    let missed: u64 = members().filter(|it| !it.is_excused).map(|it| it.missed).sum();
    assert!(missed <= counted, "{missed} vanished, and {counted} were counted");
    assert!(missed == 0 || !is_lossless, "{missed} were lost to brief faults");
    for engine in world.engines.iter().flatten() {
        let groups = &engine.groups;
        assert!(groups.feeds.is_empty() && groups.receptions.is_empty(), "something was left over");
        assert_eq!(groups.deadline(), None, "an idle engine has a timer");
    }
}
