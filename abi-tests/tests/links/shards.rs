//! Busy threads take their sockets to sessions of their own, in mid-stream and with nothing lost.

use std::time::Duration;

use harness::{Process, Signal, eventually, test_program};
use keelgram_ops::stats::Counter;

use crate::lab::Site;
use crate::stream::{Hosts, assert_intact, engine_of};
use crate::{Case, cases};

pub const CASES: &[Case<Hosts>] =
    cases![conversations_spread_out, streams_spread_out, rds_conversations_spread_out];
pub const NAMESPACE_CASES: &[Case<Hosts>] = cases![
    rds_streams_spread_out,
    shared_sockets_spread_out,
    a_lone_busy_thread_needs_no_more_sessions,
    a_lone_shared_socket_needs_no_more_sessions,
    rds_sockets_stay_if_the_peer_has_no_session_to_spare,
];

/// The arguments of `busy_threads`.
#[derive(Clone, Copy)]
struct Load {
    family: &'static str,
    caller: &'static str,
    threads: u32,
    window: u32,
    servers_sessions: Option<&'static str>,
}

const UDP: Load =
    Load { family: "udp", caller: "call", threads: 2, window: 64, servers_sessions: None };
const RDS: Load = Load { family: "rds", ..UDP };

/// Runs `busy_threads` until `is_enough` holds for both ends, and returns each end's moves.
fn run(hosts: &Hosts, load: Load, is_enough: fn(&Process) -> bool) -> [u64; 2] {
    let (program, Site { a, b, .. }) = (test_program("busy_threads"), hosts.site);
    let Load { family, caller, threads, window, servers_sessions } = load;
    let mut server =
        hosts.on_b(&program).words(format!("{family} serve {b}:5000 {threads} {window}"));
    if let Some(sessions) = servers_sessions {
        server = server.env("KEELGRAM_MAX_SESSIONS", sessions);
    }
    let server = server.spawn().ready();
    let caller =
        hosts.on_a(&program).words(format!("{family} {caller} {a}:0 {threads} {window} {b}:5000"));
    let caller = caller.spawn().ready();
    let was_enough = eventually(Duration::from_secs(60), || {
        // Looking is slow under emulation, and would keep the threads from being busy.
        std::thread::sleep(Duration::from_millis(300));
        is_enough(&server) && is_enough(&caller)
    });
    caller.signal(Signal::TERM);
    let (sent, received) = (caller.succeed(), server.succeed());
    assert_intact(&sent, &received);
    assert_eq!(received.counter_sum("fallback_"), 0, "{received}");
    assert!(was_enough, "{sent}\n{received}");
    [sent, received].map(|end| end.counter("shard_moves"))
}

/// Whether a socket has moved, and traffic has since flowed on more than one session.
fn has_spread(process: &Process) -> bool {
    engine_of(process).is_some_and(|engine| {
        let used = engine.sessions.iter().filter(|it| it.sent + it.received > 1000);
        engine.counter(Counter::ShardMoves) > 0 && used.count() > 1
    })
}

fn has_worked(process: &Process) -> bool {
    engine_of(process).is_some_and(|engine| engine.counter(Counter::RxTcp) > 50_000)
}

fn assert_spreads(hosts: &Hosts, load: Load) {
    let moves = run(hosts, load, has_spread);
    assert!(moves.iter().all(|moves| (1..=4).contains(moves)), "{moves:?}");
}

fn conversations_spread_out(hosts: Hosts) {
    assert_spreads(&hosts, UDP);
}

fn streams_spread_out(hosts: Hosts) {
    assert_spreads(&hosts, Load { window: 0, ..UDP });
}

fn rds_conversations_spread_out(hosts: Hosts) {
    assert_spreads(&hosts, RDS);
}

fn rds_streams_spread_out(hosts: Hosts) {
    assert_spreads(&hosts, Load { window: 0, ..RDS });
}

fn shared_sockets_spread_out(hosts: Hosts) {
    assert_spreads(&hosts, Load { caller: "share", ..UDP });
}

fn a_lone_busy_thread_needs_no_more_sessions(hosts: Hosts) {
    assert_eq!(run(&hosts, Load { threads: 1, ..UDP }, has_worked), [0; 2]);
}

fn a_lone_shared_socket_needs_no_more_sessions(hosts: Hosts) {
    assert_eq!(run(&hosts, Load { caller: "share", threads: 1, ..UDP }, has_worked), [0; 2]);
}

fn rds_sockets_stay_if_the_peer_has_no_session_to_spare(hosts: Hosts) {
    assert_eq!(run(&hosts, Load { servers_sessions: Some("1"), ..RDS }, has_worked), [0; 2]);
}
