"""Everything that is measured, and what it should reach."""

import resource
from collections.abc import Callable
from dataclasses import replace

from . import go, iceoryx2, paths, staged, tools
from .hosts import Pair, Settings
from .model import Contender, Place, Round, Row, Target, ratio, value

SHM: Settings = {}
GROUPS: Settings = {"KEELGRAM_GROUPS": "239.1.1.0/24"}
TCP: Settings = {"KEELGRAM_LINKS": "tcp"}
# Emulation stretches a round trip far past the default spin, and discovery past its timeout.
VERBS_POLLING: Settings = {"KEELGRAM_LINKS": "verbs", "KEELGRAM_SPIN": "20ms", "KEELGRAM_DISCOVERY_TIMEOUT": "5s"}
KIB = 1024
# A routed socket takes up to four descriptors.
MOST_SOCKETS = min(10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 5)


def latency(name: str, label: str, settings: Settings | None, *options: str, wait: str | None = None) -> Contender:
    return Contender(
        name,
        f"{label} (sockperf)",
        lambda pair: tools.sockperf_latency(pair, settings, *options, wait=wait),
    )


def rate(name: str, label: str, settings: Settings | None, size: int, *options: str) -> Contender:
    return Contender(name, f"{label} (sockperf)", lambda pair: tools.sockperf_rate(pair, settings, size, *options))


def own(name: str, label: str, settings: Settings | None, program: str, **options: object) -> Contender:
    return Contender(name, f"{label} ({program}.c)", lambda pair: staged.run(pair, settings, program, **options))


def qperf(name: str, label: str, settings: Settings | None, test: str, size: int) -> Contender:
    return Contender(name, f"{label} (qperf {test})", lambda pair: tools.qperf(pair, settings, test, size))


def iperf3(name: str, label: str, settings: Settings | None) -> Contender:
    return Contender(name, f"{label}, 8 KiB (iperf3)", lambda pair: tools.iperf3_rate(pair, settings, 8 * KIB))


def ucx_rate(size: int) -> Contender:
    return Contender("ucx", "UCX shared memory (ucx_perftest)", lambda pair: tools.ucx_rate(pair, size))


def iceoryx2_rate(size: int) -> Contender:
    return Contender("iceoryx2", "iceoryx2, polling (iceoryx2-pair)", lambda pair: iceoryx2.rate(pair, size))


def on_one_core(contender: Contender) -> Contender:
    def measure(pair: Pair) -> tools.Sample:
        return contender.measure(replace(pair, server=replace(pair.server, cpu=pair.client.cpu)))

    return replace(contender, measure=measure)


def times(text: str, metric: str, above: str, below: str, **limit: float) -> Target:
    return Target(text, ratio(metric, above, below), "×", limit.get("at_least"), limit.get("at_most"))


def above_ring(runs: Round) -> float:
    return 1000 * (runs["keelgram-loop"]["median_us"] - runs["ring"]["median_us"])


def counted(name: str, label: str, settings: Settings | None, **options: object) -> Contender:
    return Contender(name, f"{label} (callgrind)", lambda pair: staged.instructions(pair, settings, **options))


def added_instructions(text: str, above: str, below: str) -> Target:
    def worst(runs: Round) -> float:
        return max(runs[above][call] - runs[below][call] for call in staged.COUNTED_CALLS)

    return Target(text, worst, "", at_most=30)


def added_start_up(above: str, below: str) -> Callable[[Round], float]:
    return lambda runs: (runs[above]["mean_us"] - runs[below]["mean_us"]) / 1000


NONE_LOST = Target("lost", value("loss_percent"), "%", at_most=0)
AS_GOOD_AS_UDP = [
    times("latency over UDP's", "median_us", "keelgram", "udp", at_most=1),
    times("CPU over UDP's", "cpu_us", "keelgram", "udp", at_most=2),
]
UDP_LATENCY = latency("udp", "Kernel UDP, blocking", None)
TCP_LATENCY = latency("tcp", "Kernel TCP", None, "--tcp")
IB_SEND_LAT = Contender("ib_send_lat", "Verbs, polling (ib_send_lat)", tools.ib_send_lat)
IB_SEND_BW = Contender("ib_send_bw", "Verbs (ib_send_bw)", tools.ib_send_bw)


def bulk(kibibytes: int, factor: float) -> Row:
    size = kibibytes * KIB
    contenders = [
        rate("keelgram", "Keelgram", SHM, size),
        rate("udp", "Kernel UDP", None, size),
        ucx_rate(size),
        iceoryx2_rate(size),
    ]
    targets = [
        times("bytes over UDP's", "mb_per_second", "keelgram", "udp", at_least=factor),
        times("bytes over UCX's", "mb_per_second", "keelgram", "ucx", at_least=1),
        NONE_LOST,
    ]
    title = f"Delivered bytes, {kibibytes} KiB"
    return Row(f"bulk-{kibibytes}k", title, Place.HOST, contenders, targets, repeats=3, needs_steady_cores=True)


def tenfold(*metrics: tuple[str, str]) -> list[Target]:
    """Linear growth leaves the cost of each unit alone; twice allows for caches."""
    return [times(f"{text}, tenfold over usual", metric, "tenfold", "usual", at_most=2) for metric, text in metrics]


def peers(name: str, count: int) -> Contender:
    label = f"Keelgram, {count:,} peers (idle_peers.c)"
    # The first sessions must not close while the last are being opened.
    settings = {**TCP, "KEELGRAM_IDLE_TIMEOUT": "never"}
    return Contender(name, label, lambda pair: staged.idle_peers(pair, settings, count))


def in_epoll(name: str, count: int) -> Contender:
    return own(name, f"Keelgram, {count:,} in epoll", SHM, "ping_pong", sockets=count)


def backlog(name: str, depth: int) -> Contender:
    return own(name, f"Keelgram, {depth:,} queued", SHM, "backlog", depth=depth)


def beside_stuck_client(name: str, place: Place, settings: Settings) -> Row:
    def server(name: str, label: str, settings: Settings | None, poll: int) -> Contender:
        return Contender(name, f"{label} (bystander.c)", lambda pair: staged.bystander(pair, settings, poll=poll))

    contenders = [
        server("keelgram", "Keelgram, blocking server", settings, poll=0),
        server("poll", "Keelgram, server in poll", settings, poll=1),
        server("udp", "Kernel UDP, blocking server", None, poll=0),
    ]
    targets = [
        Target("worst round trip, blocking server", value("worst_ms"), "ms", at_most=100),
        Target("worst round trip, server in poll", value("worst_ms", "poll"), "ms", at_most=100),
        NONE_LOST,
    ]
    return Row(name, "A healthy client beside a stuck one", place, contenders, targets)


def go_pair(measure: Callable[[Pair, Settings | None, str, bool], tools.Sample], network: str) -> list[Contender]:
    def contender(name: str, label: str, settings: Settings | None, is_static: bool) -> Contender:
        return Contender(name, f"{label} (go/pair)", lambda pair: measure(pair, settings, network, is_static))

    routed, plain = ("Keelgram", "Kernel UDP") if network == "udp" else ("With the library", "Without it")
    return [
        contender("keelgram", f"{routed}, dynamic", SHM, False),
        contender("plain", f"{plain}, dynamic", None, False),
        contender("static", f"{routed}, static", SHM, True),
        contender("static-plain", f"{plain}, static", None, True),
    ]


def go_targets(text: str, metric: str, is_inverse: bool, **limit: float) -> list[Target]:
    pairs = [("dynamic", "keelgram", "plain"), ("static", "static", "static-plain")]
    if is_inverse:
        pairs = [(linking, below, above) for linking, above, below in pairs]
    return [times(f"{text}, {linking}", metric, above, below, **limit) for linking, above, below in pairs]


def go_start_up(name: str, label: str, settings: Settings | None, is_static: bool) -> Contender:
    return Contender(name, f"{label} (go/large)", lambda pair: go.start_up(pair, settings, is_static))


# fmt: off
ROWS = [
    Row("latency", "Latency, 64 B", Place.HOST, [
        latency("keelgram", "Keelgram", SHM),
        Contender("ucx", "UCX shared memory (ucx_perftest)", tools.ucx_latency),
        Contender("iceoryx2", "iceoryx2, polling (iceoryx2-pair)", iceoryx2.latency),
        own("keelgram-loop", "Keelgram", SHM, "ping_pong"),
        own("ring", "Bare ring", None, "ping_pong", over="ring"),
        UDP_LATENCY,
        latency("udp-busy", "Kernel UDP, busy-polling", None, "--nonblocked"),
        TCP_LATENCY,
        own("unix", "Unix datagrams", None, "ping_pong", over="unix"),
    ], [
        times("below blocking UDP", "median_us", "udp", "keelgram", at_least=10),
        times("below busy-polling UDP", "median_us", "udp-busy", "keelgram", at_least=4),
        Target("above the bare ring, in the same loop", above_ring, "ns", at_most=100),
        times("over UCX's", "median_us", "keelgram", "ucx", at_most=0.8),
        times("over the bare ring's", "median_us", "keelgram", "ring", at_most=1.3),
    ], repeats=3, needs_steady_cores=True),
    Row("inbox-cost", "Instructions for one send and receive through an inbox", Place.HOST, [
        Contender("keelgram", "Keelgram (callgrind)", lambda pair: paths.session_instructions(pair, SHM)),
    ], [Target("instructions", value("instructions"), "", at_most=600)], most_rounds=1),
    Row("waiting", "Latency through poll and epoll", Place.HOST, [
        latency("blocking", "Keelgram, blocking", SHM),
        latency("poll", "Keelgram, poll", SHM, wait="poll"),
        latency("epoll", "Keelgram, epoll", SHM, wait="epoll"),
    ], [
        times("poll over the blocking call", "median_us", "poll", "blocking", at_most=1.5),
        times("epoll over the blocking call", "median_us", "epoll", "blocking", at_most=1.5),
    ], repeats=5, needs_steady_cores=True),
    Row("rate", "Delivered rate, 64 B", Place.HOST, [
        rate("keelgram", "Keelgram", SHM, 64),
        rate("udp", "Kernel UDP", None, 64),
        ucx_rate(64),
        iceoryx2_rate(64),
        own("keelgram-loop", "Keelgram", SHM, "stream"),
        own("unix", "Unix datagrams", None, "stream", over="unix"),
    ], [
        times("over UDP's", "per_second", "keelgram", "udp", at_least=25),
        times("over UCX's", "per_second", "keelgram", "ucx", at_least=1.5),
        times("a bare loop of calls over UCX's", "per_second", "keelgram-loop", "ucx", at_least=1.5),
        NONE_LOST,
    ], repeats=3, needs_steady_cores=True),
    bulk(8, factor=5),
    bulk(63, factor=2),
    Row("programs", "iperf3 and qperf", Place.HOST, [
        iperf3("iperf3", "Keelgram", SHM),
        iperf3("iperf3-udp", "Kernel UDP", None),
        qperf("rds-latency", "Keelgram AF_RDS, 64 B", SHM, "rds_lat", 64),
        qperf("udp-latency", "Kernel UDP, 64 B", None, "udp_lat", 64),
        qperf("rds-bytes", "Keelgram AF_RDS, 8 KiB", SHM, "rds_bw", 8 * KIB),
    ]),
    Row("one-core", "Both ends on one core", Place.HOST, [
        on_one_core(latency("keelgram", "Keelgram", SHM)),
        on_one_core(UDP_LATENCY),
    ], AS_GOOD_AS_UDP),
    Row("paced", "One datagram a millisecond", Place.HOST, [
        own("keelgram", "Keelgram", SHM, "ping_pong", pause_us=1000, milliseconds=1500),
        own("udp", "Kernel UDP", None, "ping_pong", pause_us=1000, milliseconds=1500),
    ], AS_GOOD_AS_UDP),
    Row("fresh-socket", "A new socket for each request", Place.HOST, [
        own("keelgram", "Keelgram", SHM, "ping_pong", fresh=1),
        own("udp", "Kernel UDP", None, "ping_pong", fresh=1),
    ], [times("time over UDP's", "median_us", "keelgram", "udp", at_most=3)]),
    Row("unrouted", "Instructions a call on descriptors that are not routed", Place.HOST, [
        counted("keelgram", "With the library, a Unix socket", SHM),
        counted("unlisted", "With the library, UDP on an unlisted port", SHM, over="udp"),
        counted("threaded", "Without it, in a program with threads", None, thread=1),
        counted("plain", "Without it, in a program with none", None),
    ], [
        added_instructions("added by the hooks to the worst call", "keelgram", "threaded"),
        added_instructions("the same for UDP on an unlisted port", "unlisted", "threaded"),
        added_instructions("with glibc's cost of a first thread", "keelgram", "plain"),
    ], most_rounds=1),
    Row("start-up", "Starting and ending a program", Place.HOST, [
        own("keelgram", "With the library", SHM, "start_up"),
        own("plain", "Without it", None, "start_up"),
    ], [Target("added", added_start_up("keelgram", "plain"), "ms", at_most=1)]),
    Row("many-sockets", "Many sockets in one epoll, one active", Place.HOST, [
        in_epoll("one", 1), in_epoll("thousand", 1000),
        in_epoll("usual", MOST_SOCKETS // 10), in_epoll("tenfold", MOST_SOCKETS),
    ], [
        times("latency with 1,000 over one", "median_us", "thousand", "one", at_most=2),
        *tenfold(("median_us", "latency"), ("setup_us", "time a socket"), ("each_kib", "memory a socket")),
    ]),
    Row("many-senders", "Many senders into one socket", Place.HOST, [
        own("one", "Keelgram, 1 sender", SHM, "stream"),
        own("many", "Keelgram, 64 senders", SHM, "stream", senders=64, milliseconds=2000),
        own("udp", "Kernel UDP, 64 senders", None, "stream", senders=64, milliseconds=2000),
    ], [
        times("rate with 64 over one", "per_second", "many", "one", at_least=0.5),
        Target("smallest share over an equal one", value("least_share", "many"), "×", at_least=0.5),
    ]),
    Row("backlog", "A deep queue", Place.HOST, [backlog("usual", 1500), backlog("tenfold", 15_000)],
        tenfold(("cpu_us", "time a datagram"), ("each_kib", "memory a datagram"))),
    beside_stuck_client("bystander", Place.HOST, SHM),
    Row("group-latency", "Multicast: latency with one member, 64 B", Place.HOST, [
        own("keelgram", "Keelgram, multicast", GROUPS, "group"),
        own("unicast", "Keelgram, unicast", SHM, "group", unicast=1),
        own("udp", "Kernel multicast", None, "group"),
    ], [times("over routed unicast's", "median_us", "keelgram", "unicast", at_most=1.3)],
        repeats=3, needs_steady_cores=True),
    Row("group-rate", "Multicast: delivered rate to four members together, 64 B", Place.HOST, [
        own("keelgram", "Keelgram", GROUPS, "group", members=4, milliseconds=1000),
        own("udp", "Kernel multicast", None, "group", members=4, milliseconds=1000),
    ], [times("over kernel multicast's", "per_second", "keelgram", "udp", at_least=15), NONE_LOST],
        repeats=3, needs_steady_cores=True),
    Row("go-latency", "Go: latency, 64 B", Place.HOST, go_pair(go.latency, "udp"),
        go_targets("below UDP's", "median_us", is_inverse=True, at_least=5)),
    Row("go-rate", "Go: delivered rate, 64 B", Place.HOST, go_pair(go.rate, "udp"),
        [*go_targets("over UDP's", "per_second", is_inverse=False, at_least=15), NONE_LOST]),
    Row("go-tcp-latency", "Go: the same program's TCP, latency", Place.HOST, go_pair(go.latency, "tcp"),
        go_targets("with the library over without", "median_us", is_inverse=False, at_most=1.05), repeats=2),
    Row("go-tcp-rate", "Go: the same program's TCP, 64 B writes", Place.HOST, go_pair(go.rate, "tcp"),
        go_targets("time with the library over without", "per_second", is_inverse=True, at_most=1.05), repeats=2),
    Row("go-start-up", "Go: starting and ending a program of 100 MB", Place.HOST, [
        go_start_up("keelgram", "With the library, dynamic", SHM, False),
        go_start_up("plain", "Without it, dynamic", None, False),
        go_start_up("static", "With the library, static, by keelgram run", SHM, True),
        go_start_up("static-plain", "Without it, static", None, True),
    ], [
        Target("added, dynamic", added_start_up("keelgram", "plain"), "ms", at_most=10),
        Target("added, static", added_start_up("static", "static-plain"), "ms", at_most=10),
    ]),
    *paths.ROWS,
    Row("tcp-latency", "TCP link: latency, 64 B", Place.NAMESPACES, [
        latency("keelgram", "Keelgram", TCP), TCP_LATENCY, UDP_LATENCY,
    ], [times("over plain TCP's", "median_us", "keelgram", "tcp", at_most=1.3)]),
    Row("tcp-rate", "TCP link: delivered rate, 64 B", Place.NAMESPACES, [
        rate("keelgram", "Keelgram", TCP, 64), rate("udp", "Kernel UDP", None, 64),
    ], [times("over UDP's", "per_second", "keelgram", "udp", at_least=2), NONE_LOST]),
    beside_stuck_client("tcp-bystander", Place.NAMESPACES, TCP),
    Row("idle-peers", "Idle peers of one engine", Place.NAMESPACES, [
        peers("usual", 250), peers("tenfold", 2500),
    ], [
        Target("peers with a session, of 250", value("peers_routed", "usual"), "", at_least=250),
        Target("memory a session", value("each_kib", "usual"), "KiB", at_most=256),
        Target("of a core, with 250", value("core_percent", "usual"), "%", at_most=1),
        *tenfold(("setup_us", "time a session"), ("each_kib", "memory a session")),
    ], most_rounds=1),
    Row("verbs-latency", "Verbs: latency, 64 B", Place.GUEST, [
        latency("keelgram", "Keelgram, polling", VERBS_POLLING),
        IB_SEND_LAT,
        Contender("rsockets", "rsockets, polling (rstream)", tools.rsockets_latency),
        qperf("keelgram-rds", "Keelgram AF_RDS, polling", VERBS_POLLING, "rds_lat", 64),
        qperf("kernel-rds", "Kernel RDS", None, "rds_lat", 64),
    ], [
        times("over ib_send_lat's", "median_us", "keelgram", "ib_send_lat", at_most=1.25),
        times("over kernel RDS's", "mean_us", "keelgram-rds", "kernel-rds", at_most=0.5),
    ], repeats=2),
    Row("verbs-bulk", "Verbs: delivered bytes, 64 KiB", Place.GUEST, [
        qperf("keelgram", "Keelgram AF_RDS", VERBS_POLLING, "rds_bw", 64 * KIB),
        IB_SEND_BW,
        qperf("kernel-rds", "Kernel RDS", None, "rds_bw", 64 * KIB),
    ], [times("over ib_send_bw's", "mb_per_second", "keelgram", "ib_send_bw", at_least=0.9)], repeats=2),
    Row("verbs-counted", "Verbs: work for each datagram", Place.GUEST, [
        Contender("keelgram", "Keelgram, polling (sockperf)", lambda pair: tools.sockperf_work(pair, VERBS_POLLING)),
    ], [
        Target("posted requests", value("posts"), "", at_most=1.1),
        # Set-up and timers are spread over the run's datagrams, so these are never quite zero.
        Target("allocations", value("allocations"), "", at_most=0.1),
        Target("thread hand-offs", value("hand_offs"), "", at_most=0.1),
    ], most_rounds=1),
    Row("remote-latency", "Latency, 64 B", Place.REMOTE, [
        latency("keelgram", "Keelgram", {}), UDP_LATENCY, TCP_LATENCY, IB_SEND_LAT,
    ]),
    Row("remote-rate", "Delivered rate, 64 B", Place.REMOTE, [
        rate("keelgram", "Keelgram", {}, 64), rate("udp", "Kernel UDP", None, 64),
    ], [NONE_LOST]),
    Row("remote-bulk", "Delivered bytes, 63 KiB", Place.REMOTE, [
        rate("keelgram", "Keelgram", {}, 63 * KIB), rate("udp", "Kernel UDP", None, 63 * KIB), IB_SEND_BW,
    ], [NONE_LOST]),
]
# fmt: on
