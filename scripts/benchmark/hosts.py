"""The places where a client and a server run."""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from .process import Failed, Process, RemoteProcess

Settings = Mapping[str, str]
"""Keelgram's variables for a run. Where they may be None, that means without the library."""

# Below the ephemeral range, so that only a server's port is routed.
FIRST_PORT, LAST_PORT = 20000, 29999
_ports = itertools.cycle(range(FIRST_PORT, LAST_PORT + 1))
_ISOLATED = "BENCH_ISOLATED"


def next_port() -> int:
    return next(_ports)


@dataclass(frozen=True)
class Host:
    address: str
    library: str
    cpu: int | None
    enter: Sequence[str] = ()
    """The start of a command line that runs the rest in this host's namespace."""

    def start(self, command: Sequence[object], settings: Settings | None = None) -> Process:
        return Process([*self.enter, *self._prepared(command, settings)])

    def _prepared(self, command: Sequence[object], settings: Settings | None) -> list[str]:
        words: list[object] = [] if self.cpu is None else ["taskset", "-c", self.cpu]
        if settings is not None:
            ports = f"KEELGRAM_UDP_PORTS={FIRST_PORT}-{LAST_PORT}"
            words += ["env", f"LD_PRELOAD={self.library}", ports]
            words += [f"{name}={value}" for name, value in settings.items()]
        return [str(word) for word in [*words, *command]]


@dataclass(frozen=True)
class RemoteHost(Host):
    name: str = field(kw_only=True)
    ssh: Sequence[str] = field(kw_only=True)

    def start(self, command: Sequence[object], settings: Settings | None = None) -> Process:
        return RemoteProcess(self.ssh, self.name, self._prepared(command, settings))


@dataclass(frozen=True)
class Pair:
    """The client is always in this process's own network namespace."""

    client: Host
    server: Host
    programs: Path
    """Where the compiled programs are."""
    seconds: int = 1
    """How long a timed run lasts. sockperf and iperf3 make none shorter."""
    most_round_trips: int = 5_000_000
    """In a second. It sizes sockperf's table of send times, which a fast path would otherwise overrun."""


def kernel_udp_sent() -> int:
    """Datagrams that this network namespace has sent through kernel UDP."""
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("Udp:"))
    return int(values[names.index("OutDatagrams")])


def isolate() -> None:
    """Starts this program again in namespaces of its own, if the system allows them."""
    if is_isolated():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    if subprocess.run([*unshare, "true"], check=False, capture_output=True).returncode == 0:
        os.execvpe("unshare", [*unshare, *sys.orig_argv], {**os.environ, _ISOLATED: "1"})
    print("Namespaces are not allowed here, so this runs on the host's loopback.", file=sys.stderr)


def is_isolated() -> bool:
    return _ISOLATED in os.environ


def _two_cpus() -> tuple[int, int]:
    allowed = sorted(os.sched_getaffinity(0))
    return allowed[0], allowed[min(1, len(allowed) - 1)]


def pinned_pair(library: str, programs: Path, client: str, server: str) -> Pair:
    """Two addresses of this namespace, with a core each."""
    client_cpu, server_cpu = _two_cpus()
    return Pair(Host(client, library, client_cpu), Host(server, library, server_cpu), programs)


@contextmanager
def cores_awake(pair: Pair) -> Iterator[None]:
    """Keeps both cores from halting, with loops that any other task displaces.

    A hypervisor places a halted core anew when it wakes. Contenders that wake each other would thus
    run on cores that share a cache, and those that only spin on cores that do not.
    """
    cpus = {pair.client.cpu, pair.server.cpu} - {None}
    loop = f"echo looping; while [ -d /proc/{os.getpid()} ]; do :; done"
    loops = [f"taskset -c {cpu} chrt --idle 0 sh -c '{loop}' &" for cpu in cpus]
    # Where Linux shares a core out between sessions first, the loops' own priority counts for nothing.
    give_way = "[ ! -e /proc/self/autogroup ] || echo 19 >/proc/self/autogroup || exit;"
    with Process(["sh", "-c", " ".join([give_way, *loops, "wait"])]) as running:
        running.expect(rf"(looping\s*){{{len(loops)}}}")
        yield


def guest_pair(library: str, programs: Path) -> Pair:
    """The ends of the guest's first rail. Under emulation a session takes much of a second to open."""
    return replace(pinned_pair(library, programs, "10.77.1.1", "10.77.1.2"), seconds=5, most_round_trips=100_000)


@contextmanager
def two_namespaces(library: str, programs: Path) -> Iterator[Pair]:
    """This namespace and a new one, joined by a veth pair."""
    if not is_isolated():
        raise Failed("this row needs network namespaces: run it as root")
    client_cpu, server_cpu = _two_cpus()
    with Process(["unshare", "--net", "sh", "-c", "echo $$; exec sleep infinity"]) as holder:
        pid = holder.expect(r"(\d+)\n")[1]
        enter = ["nsenter", "--net", "--target", pid]

        def configure(prefix: Sequence[str], *commands: str) -> None:
            batch = "\n".join(commands)
            subprocess.run([*prefix, "ip", "-batch", "-"], input=batch, text=True, check=True)

        configure([], f"link add near type veth peer name far netns {pid}")
        configure([], "address add 10.78.0.1/24 dev near", "link set near up")
        configure(enter, "address add 10.78.0.2/24 dev far", "link set far up", "link set lo up")
        try:
            client = Host("10.78.0.1", library, client_cpu)
            yield Pair(client, Host("10.78.0.2", library, server_cpu, enter), programs)
        finally:
            configure([], "link delete near")


def remote_pair(library: str, programs: Path, ssh: Sequence[str], name: str, address: str) -> Pair:
    """This host and one reached by ssh, on which `keelgram` is installed."""
    asked = subprocess.run([*ssh, name, "keelgram lib"], capture_output=True, text=True, check=False)
    if asked.returncode != 0:
        raise Failed(f"`keelgram lib` failed on {name}: {asked.stderr.strip()}")
    server = RemoteHost(address, asked.stdout.strip(), None, name=name, ssh=ssh)
    return Pair(Host("0.0.0.0", library, None), server, programs)
