"""Runs other people's benchmarks, unmodified, and reads their figures."""

import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from .hosts import Pair, Settings, next_port
from .process import Failed, Process, number

Sample = dict[str, float]
"""One run's figures, by the names in `report.COLUMNS`."""

QPERF_ATTEMPTS = 20


def _watch(client: Process, server: Process, run_seconds: int) -> tuple[float | None, float]:
    """Cores used by both ends, and the client's helper wake-ups a second, in mid-run."""
    client.expect("Starting test")

    def reading() -> tuple[float, float | None, int]:
        ours, theirs = client.cpu_seconds(), server.cpu_seconds()
        cpu = None if ours is None or theirs is None else ours + theirs
        return time.monotonic(), cpu, client.helper_wakeups()

    started, cpu_before, wakeups_before = reading()
    time.sleep(0.7 * run_seconds)
    ended, cpu_after, wakeups_after = reading()
    seconds = ended - started
    cores = None if cpu_before is None or cpu_after is None else (cpu_after - cpu_before) / seconds
    return cores, (wakeups_after - wakeups_before) / seconds


def _sockperf(
    pair: Pair,
    settings: Settings | None,
    client_options: Sequence[object],
    shared_options: Sequence[str],
    wait: str | None = None,
    client_settings: Settings | None = None,
) -> tuple[str, str, float | None, float]:
    """The client's output, the server's, and what `_watch` saw."""
    port = next_port()
    with tempfile.NamedTemporaryFile("w") as feed:
        # sockperf waits in poll or epoll only on sockets that a file lists.
        print(f"U:{pair.server.address}:{port}", file=feed, flush=True)
        where = ["-f", feed.name, "-F", wait] if wait else ["-i", pair.server.address, "-p", port]
        options = [*where, *shared_options]
        with pair.server.start(["sockperf", "server", *options], settings) as server:
            server.expect("to block on socket")
            command = ["sockperf", *client_options, "-t", pair.seconds, *options]
            with pair.client.start(command, client_settings or settings) as client:
                cores, wakeups = _watch(client, server, pair.seconds)
                client.finish()
            # Lets the server read what is still queued.
            time.sleep(0.2)
            server.interrupt()
            return client.output, server.finish(), cores, wakeups


def _cpu(cores: float | None, per_second: float) -> Sample:
    return {} if cores is None else {"cpu_us": 1e6 * cores / per_second}


def _ping_pong(pair: Pair) -> list[object]:
    return ["ping-pong", "-m", 64, "--mps", pair.most_round_trips]


_ROUND_TRIPS = r"Total Run\].*ReceivedMessages=(\d+)"


def sockperf_latency(pair: Pair, settings: Settings | None, *options: str, wait: str | None = None) -> Sample:
    text, _, cores, _ = _sockperf(pair, settings, _ping_pong(pair), options, wait)
    datagrams = 2 * number(_ROUND_TRIPS, text)
    return {
        "datagrams": datagrams,
        "median_us": number(r"percentile 50.000 =\s*([\d.]+)", text),
        "p99_us": number(r"percentile 99.000 =\s*([\d.]+)", text),
        "p999_us": number(r"percentile 99.900 =\s*([\d.]+)", text),
        **_cpu(cores, datagrams / number(r"Total Run\] RunTime=([\d.]+)", text)),
    }


def sockperf_work(pair: Pair, settings: Settings) -> Sample:
    """What the client's library does for each datagram that it sends in a ping-pong."""
    with tempfile.NamedTemporaryFile() as stats:
        counted = {**settings, "KEELGRAM_STATS_FILE": stats.name}
        text, _, _, wakeups = _sockperf(pair, settings, _ping_pong(pair), [], client_settings=counted)
        counters = json.loads(Path(stats.name).read_text())["counters"]
    sent = number(_ROUND_TRIPS, text)
    return {
        "datagrams": 2 * sent,
        "posts": counters["posted_sends"] / sent,
        "allocations": counters["allocations"] / sent,
        "hand_offs": wakeups * pair.seconds / sent,
    }


def sockperf_rate(pair: Pair, settings: Settings | None, size: int, *options: str) -> Sample:
    throughput = ["throughput", "-m", size, "--dontwarmup"]
    sender, receiver, cores, _ = _sockperf(pair, settings, throughput, options)
    sent = number(r"Total of (\d+) messages sent", sender)
    delivered = number(r"Total (\d+) messages received", receiver)
    per_second = delivered / number(r"messages sent in ([\d.]+) sec", sender)
    # sockperf counts a last send that its own timer interrupted.
    lost = max(0, sent - delivered - 1)
    return {
        "datagrams": delivered,
        "per_second": per_second,
        "mb_per_second": per_second * size / 1e6,
        "loss_percent": 100 * lost / sent,
        **_cpu(cores, per_second),
    }


def _client_output(
    pair: Pair,
    settings: Settings | None,
    server: Sequence[object],
    banner: str,
    client: Sequence[object],
) -> str:
    with pair.server.start(server, settings) as serving:
        serving.expect(banner)
        # Some servers print their banner before they listen, and some print none.
        time.sleep(0.3 if banner else 1.5)
        with pair.client.start(client, settings) as running:
            return running.finish()


def iperf3_rate(pair: Pair, settings: Settings | None, size: int) -> Sample:
    port, address = next_port(), pair.server.address
    server = ["iperf3", "-s", "-1", "-B", address, "-p", port]
    client = ["iperf3", "-c", address, "-p", port, "-u", "-b", 0, "-l", size, "-t", pair.seconds, "-J"]
    text = _client_output(pair, settings, server, "Server listening", client)
    received = json.loads(text[text.index("{") : text.rindex("}") + 1])["end"]["sum_received"]
    return {
        "datagrams": received["bytes"] / size,
        "per_second": received["bytes"] / size / received["seconds"],
        "mb_per_second": received["bytes"] / 1e6 / received["seconds"],
        "loss_percent": received["lost_percent"],
    }


def _qperf_output(pair: Pair, settings: Settings | None, test: str, size: int) -> str:
    for _ in range(QPERF_ATTEMPTS):
        port = next_port()
        # Both RDS ends would bind a given port, which fails on one host.
        test_port = 0 if test.startswith("rds") else next_port()
        command = ["qperf", pair.server.address, "-lp", port, "-ip", test_port, "-uu"]
        command += ["-t", pair.seconds, "-m", size, test]
        with pair.server.start(["qperf", "-lp", port], settings), pair.client.start(command, settings) as client:
            try:
                return client.finish()
            except Failed:
                # The server names a port before it listens there.
                if "Connection refused" not in client.output:
                    raise
    raise Failed("qperf's server always refused its client")


def qperf(pair: Pair, settings: Settings | None, test: str, size: int) -> Sample:
    text = _qperf_output(pair, settings, test, size)
    if test.endswith("_lat"):
        return {"mean_us": number(r"latency\s*=\s*(\d+) ns", text) / 1e3}
    return {"mb_per_second": number(r"^\s*(?:recv_)?bw\s*=\s*(\d+) bytes", text) / 1e6}


def _ucx(pair: Pair, test: str, size: int, iterations: int) -> list[float]:
    """Iterations; median, recent and overall latency; two bandwidths; two message rates."""
    command = ["env", "UCX_TLS=sm", "ucx_perftest", "-p", next_port()]
    client = [*command, pair.server.address, "-t", test, "-s", size, "-n", iterations, "-f", "-v"]
    text = _client_output(pair, None, command, "Waiting for connection", client)
    figures = next(line for line in text.splitlines() if line.startswith(f"{iterations},"))
    return [float(figure) for figure in figures.split(",")]


def ucx_latency(pair: Pair) -> Sample:
    return {"median_us": _ucx(pair, "tag_lat", 64, 500_000)[1]}


def ucx_rate(pair: Pair, size: int) -> Sample:
    per_second = _ucx(pair, "tag_bw", size, min(3_000_000, (2 << 30) // size))[7]
    return {"per_second": per_second, "mb_per_second": per_second * size / 1e6}


def _perftest(pair: Pair, program: str, size: int, iterations: int) -> list[float]:
    command = [program, "-R", "-F", "-p", next_port(), "-s", size, "-n", iterations]
    text = _client_output(pair, None, command, "Waiting for client", [*command, pair.server.address])
    rows = (line.split() for line in text.splitlines())
    return [float(figure) for figure in next(row for row in rows if row[:1] == [str(size)])]


def ib_send_lat(pair: Pair) -> Sample:
    *_, typical, _mean, _deviation, p99, p999 = _perftest(pair, "ib_send_lat", 64, 5000)
    return {"median_us": typical, "p99_us": p99, "p999_us": p999}


def ib_send_bw(pair: Pair) -> Sample:
    *_, mebibytes, _messages = _perftest(pair, "ib_send_bw", 65536, 1000)
    return {"mb_per_second": mebibytes * (1 << 20) / 1e6}


def rsockets_latency(pair: Pair) -> Sample:
    command = ["rstream", "-p", next_port(), "-S", 64, "-C", 1, "-I", 5000]
    server, client = [*command, "-b", pair.server.address], [*command, "-s", pair.server.address]
    return {"mean_us": number(r"^custom.*\s([\d.]+)$", _client_output(pair, None, server, "", client))}
