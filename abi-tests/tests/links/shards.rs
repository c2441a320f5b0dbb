//! Busy threads take their sockets to sessions of their own, in mid-stream and with nothing lost.

use std::time::Duration;

use harness::{Process, Signal, eventually, test_program};
use keelgram_ops::stats::Counter;

use crate::lab::Site;
use crate::stream::{Hosts, assert_intact, engine_of};
use crate::{Case, cases};

pub const CASES: &[Case<Hosts>] = cases![conversations_spread_out, streams_spread_out];
pub const NAMESPACE_CASES: &[Case<Hosts>] = cases![a_lone_busy_thread_needs_no_more_sessions];

/// Runs `busy_threads` until `is_enough` holds for both ends, and returns each end's moves.
fn run(hosts: &Hosts, threads: u32, window: u32, is_enough: fn(&Process) -> bool) -> [u64; 2] {
    let (program, Site { a, b, .. }) = (test_program("busy_threads"), hosts.site);
    let server = hosts.on_b(&program).words(format!("serve {b}:5000 {threads} {window}"));
    let server = server.spawn().ready();
    let caller = hosts.on_a(&program).words(format!("call {a}:0 {threads} {window} {b}:5000"));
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

fn conversations_spread_out(hosts: Hosts) {
    assert!(run(&hosts, 2, 64, has_spread).iter().all(|moves| (1..=4).contains(moves)));
}

fn streams_spread_out(hosts: Hosts) {
    assert!(run(&hosts, 2, 0, has_spread).iter().all(|moves| (1..=4).contains(moves)));
}

fn a_lone_busy_thread_needs_no_more_sessions(hosts: Hosts) {
    let has_worked = |end: &Process| {
        engine_of(end).is_some_and(|engine| engine.counter(Counter::RxTcp) > 50_000)
    };
    assert_eq!(run(&hosts, 1, 64, has_worked), [0; 2]);
}
