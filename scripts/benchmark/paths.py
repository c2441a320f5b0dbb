"""Rows for the paths beyond one user's inbox: other users, containers, sessions, and real servers."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from . import staged
from .hosts import FIRST_PORT, Host, Pair, Settings, next_port
from .model import Contender, Place, Row, Target, ratio, value
from .process import Failed, number
from .slow_path import slow_path
from .tools import Sample

DEFAULTS: Settings = {}
TCP: Settings = {"KEELGRAM_LINKS": "tcp"}
PORT_STEP = 1000
"""Between the ports of requests.c's workers."""
ROUND_TRIP_SECONDS = 0.02
USERS = (60001, 60002)
ZONE = "$TTL 60\n@ SOA ns host 1 60 60 60 60\n@ NS ns\nns A 192.0.2.1\n"
NAMED_OPTIONS = """
options {{
    directory "{directory}"; pid-file none; session-keyfile none; recursion no; notify no; dnssec-validation no;
    listen-on port {port} {{ {address}; }}; listen-on-v6 {{ none; }};
}};
controls {{ }};
zone "bench.test" {{ type primary; file "zone"; }};
"""
DDS_CONFIGURATION = (
    "<General><Interfaces><NetworkInterface address='{own}'/></Interfaces><AllowMulticast>false</AllowMulticast>"
    "</General><Discovery><ParticipantIndex>auto</ParticipantIndex><Ports><Base>{base}</Base></Ports>"
    "<Peers><Peer address='{peer}'/></Peers></Discovery>"
)


def _unpinned(pair: Pair) -> Pair:
    return replace(pair, client=replace(pair.client, cpu=None), server=replace(pair.server, cpu=None))


def _on_loopback(pair: Pair) -> Pair:
    return replace(pair, server=replace(pair.server, address="127.0.0.1", enter=()))


def _command(pair: Pair, host: Host, port: int, **options: object) -> list[object]:
    return staged.command_for(pair, "requests", address=host.address, port=port, **options)


@contextmanager
def _serving(pair: Pair, settings: Settings | None, port: int, workers: int = 1, **options: object) -> Iterator[None]:
    command = _command(pair, pair.server, port, role="server", workers=workers, **options)
    with pair.server.start(command, settings) as server:
        server.expect(rf"(ready\s*){{{workers}}}")
        yield


def _port() -> int:
    return FIRST_PORT + next_port() % PORT_STEP


def _ask(pair: Pair, settings: Settings | None, port: int, **options: object) -> Sample:
    with pair.client.start(_command(pair, pair.server, port, **options), settings) as client:
        return staged.result(client.finish())


def requests(pair: Pair, settings: Settings | None, workers: int = 1, **options: object) -> Sample:
    port = _port()
    with _serving(pair, settings, port, workers, **options):
        return _ask(pair, settings, port, workers=workers, **options)


def counted(pair: Pair, settings: Settings, counter: str, **options: object) -> Sample:
    """Fails unless the client's `counter` shows that the intended link carried the requests."""
    with tempfile.NamedTemporaryFile() as stats:
        port = _port()
        with _serving(pair, settings, port):
            sample = _ask(pair, {**settings, "KEELGRAM_STATS_FILE": stats.name}, port, **options)
        carried = json.loads(Path(stats.name).read_text())["counters"][counter]
    # Without this figure, the runner does not hold each new socket's proof against the run.
    if carried < sample.pop("datagrams") / 2:
        raise Failed(f"{counter} is only {carried}")
    return sample


def between_users(pair: Pair, settings: Settings | None) -> Sample:
    pair, port = _on_loopback(pair), _port()
    with _serving(pair, settings, port, user=USERS[0]):
        return _ask(pair, settings, port, user=USERS[1])


def between_containers(pair: Pair) -> Sample:
    with tempfile.TemporaryDirectory() as directory:
        return counted(pair, {"KEELGRAM_SHARED_DIR": directory}, "tx_shm")


def beside_session(pair: Pair) -> Sample:
    near, port = _on_loopback(pair), _port()
    with _serving(pair, DEFAULTS, port), _serving(near, DEFAULTS, port):
        return _ask(near, DEFAULTS, port, beside=pair.server.address)


def fresh_sockets(pair: Pair, settings: Settings | None) -> Sample:
    return requests(pair, None, fresh=1) if settings is None else counted(pair, settings, "tx_tcp", fresh=1)


def fresh_sockets_far_apart(pair: Pair, settings: Settings | None) -> Sample:
    with slow_path(pair, ROUND_TRIP_SECONDS) as slow:
        return fresh_sockets(slow, settings)


def session_instructions(pair: Pair, settings: Settings) -> Sample:
    """For one send and one receive, in a process that has a session with itself."""
    calls = 20_000
    with tempfile.TemporaryDirectory() as directory:
        callgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={directory}/out"]
        command = _command(pair, _on_loopback(pair).server, _port(), role="both", calls=calls)
        # Under callgrind, code that runs for the first time is slow enough to time discovery out.
        with pair.client.start([*callgrind, *command], {**settings, "KEELGRAM_DISCOVERY_TIMEOUT": "5s"}) as process:
            process.finish()
        total = number(r"^summary: (\d+)", Path(directory, "out.1").read_text())
    return {"datagrams": calls, "instructions": total / calls}


def bind(pair: Pair, settings: Settings | None) -> Sample:
    pair, port = _unpinned(pair), next_port()
    with tempfile.TemporaryDirectory() as directory:
        options = NAMED_OPTIONS.format(directory=directory, port=port, address=pair.server.address)
        for name, text in [("zone", ZONE), ("named.conf", options), ("queries", "ns.bench.test A\n")]:
            Path(directory, name).write_text(text)
        client = ["dnsperf", "-s", pair.server.address, "-p", port, "-d", f"{directory}/queries"]
        with pair.server.start(["named", "-g", "-n", 2, "-c", f"{directory}/named.conf"], settings) as server:
            server.expect(r"running\n")
            with pair.client.start([*client, "-l", 2 * pair.seconds, "-c", 50, "-q", 100], settings) as process:
                text = process.finish()
    return {
        "datagrams": 2 * number(r"Queries completed:\s*(\d+)", text),
        "per_second": number(r"Queries per second:\s*([\d.]+)", text),
        "loss_percent": number(r"Queries lost:.*\(([\d.]+)%", text),
    }


def dds(pair: Pair, settings: Settings | None) -> Sample:
    """Round trips a second between two of Cyclone DDS's ddsperf."""
    pair, base = _unpinned(pair), _port()

    def command(own: Host, peer: Host, *words: object) -> Sequence[object]:
        configuration = DDS_CONFIGURATION.format(own=own.address, peer=peer.address, base=base)
        return ["env", f"CYCLONEDDS_URI={configuration}", "ddsperf", *words]

    with pair.server.start(command(pair.server, pair.client, "pong"), settings):
        with pair.client.start(command(pair.client, pair.server, "-D", 3.5, "ping"), settings) as client:
            counts = [float(count) for count in re.findall(r" cnt (\d+)", client.finish())]
    if not counts:
        raise Failed("ddsperf found no peer")
    return {"datagrams": 2 * sum(counts), "per_second": counts[-1]}


def keelgram(name: str, label: str, measure: Callable[[Pair], Sample]) -> Contender:
    return Contender(name, f"Keelgram, {label}", measure)


def versus_udp(tool: str, measure: Callable[[Pair, Settings | None], Sample]) -> list[Contender]:
    return [
        Contender("keelgram", f"Keelgram ({tool})", lambda pair: measure(pair, DEFAULTS)),
        Contender("udp", f"Kernel UDP ({tool})", lambda pair: measure(pair, None)),
    ]


def over_local(text: str, name: str, limit: float) -> Target:
    return Target(f"{text}, over local latency", ratio("median_us", name, "local"), "×", at_most=limit)


ABOVE_UDP = [Target("over UDP's", ratio("per_second", "keelgram", "udp"), "×", at_least=1)]
SERVERS = [
    Row(f"{prefix}{name}", title, place, versus_udp(tool, measure), ABOVE_UDP)
    for prefix, place in [("", Place.HOST), ("tcp-", Place.NAMESPACES)]
    for name, title, tool, measure in [
        ("bind", "BIND 9: queries a second", "dnsperf", bind),
        ("dds", "Cyclone DDS by unicast: round trips a second", "ddsperf", dds),
    ]
]

# fmt: off
ROWS = [
    Row("session-cost", "Instructions for one send and receive through a session", Place.HOST, [
        keelgram("keelgram", "TCP link (callgrind)", lambda pair: session_instructions(pair, TCP)),
    ], [Target("instructions", value("instructions"), "", at_most=2000)], most_rounds=1),
    Row("neighbours", "Latency on one machine, 64 B", Place.NAMESPACES, [
        keelgram("local", "one user (requests.c)", lambda pair: requests(_on_loopback(pair), DEFAULTS)),
        keelgram("beside", "beside a remote session (requests.c)", beside_session),
        keelgram("user", "to another user (requests.c)", lambda pair: between_users(pair, DEFAULTS)),
        keelgram("container", "to another container (requests.c)", between_containers),
        Contender("udp", "Kernel UDP (requests.c)", lambda pair: between_users(pair, None)),
    ], [
        over_local("beside a remote session", "beside", 1.2),
        over_local("to another user", "user", 3),
        over_local("to another container", "container", 3),
    ], repeats=3, needs_steady_cores=True),
    Row("tcp-threads", "Eight clients and eight servers", Place.NAMESPACES, [
        keelgram("threads", "threads (requests.c)", lambda pair: requests(_unpinned(pair), DEFAULTS, 8, threads=1)),
        keelgram("processes", "processes (requests.c)", lambda pair: requests(_unpinned(pair), DEFAULTS, 8)),
        Contender("udp", "Kernel UDP (requests.c)", lambda pair: requests(_unpinned(pair), None, 8, threads=1)),
    ], [Target("threads over processes", ratio("per_second", "threads", "processes"), "×", at_least=0.9)]),
    Row("tcp-fresh-socket", "A new socket for each request", Place.NAMESPACES,
        versus_udp("requests.c", fresh_sockets),
        [Target("time over UDP's", ratio("median_us", "keelgram", "udp"), "×", at_most=3)]),
    Row("tcp-fresh-slow", "A new socket for each request, on a path of 20 ms", Place.NAMESPACES,
        versus_udp("requests.c", fresh_sockets_far_apart),
        [Target("round trips", ratio("median_us", "keelgram", "udp"), "", at_most=1.1)]),
    Row("tcp-bursts", "Bursts of 32, by sendmmsg and recvmmsg", Place.NAMESPACES,
        versus_udp("requests.c", lambda pair, settings: requests(pair, settings, burst=32)), ABOVE_UDP),
    *SERVERS,
]
# fmt: on
