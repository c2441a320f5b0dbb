"""What the case files share. abi-tests/src/cases.rs says how they are run."""

import contextlib
import os
import pathlib
import resource
import signal
import sys
import time

sys.path.append(str(pathlib.Path(__file__).parents[1] / "probes"))
import udp_probe  # noqa: E402

NOBODY = 65534
PATIENCE = 20  # seconds allowed for something that has to happen
CASES = {}


def case(*words):
    """Registers a case: `@case`, or `@case("mixed", "root", "VARIABLE=VALUE")`."""

    def register(function):
        CASES[function.__name__] = function, [word for word in words if isinstance(word, str)]
        return function

    return register(words[0]) if callable(words[0]) else register


def main():
    if len(sys.argv) == 1:
        for name, (_, words) in CASES.items():
            print(name, *words)
        return
    os.closerange(3, 1024)  # whatever the test runner inherited
    udp_probe.base_port = 47000
    signal.alarm(2 * PATIENCE)
    observed = CASES[sys.argv[1]][0]()
    print("ok" if observed is None else udp_probe.show(observed))


def until(condition):
    """Waits for something that has to happen, and returns it."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return result


def warm(server, client):
    """Exchanges enough datagrams for the library to have set up its fastest path."""
    for _ in range(40):
        client.send(b"warm")
        udp_probe.echo(server)
        client.recv(9)
    return server, client


def warm_pair(*arguments):
    return warm(*udp_probe.pair(*arguments))


def cold_and_warm(observe):
    """Observes both a route's first datagrams and its later ones, which travel differently."""
    results = {}
    for label, make in (("cold", udp_probe.pair), ("warm", warm_pair)):
        server, client = make()
        with server, client:
            results[label] = observe(server, client)
    return results


def drain(sock):
    """Every datagram that is queued."""
    got = []
    with contextlib.suppress(BlockingIOError):
        while True:
            got.append(sock.recv(65535, udp_probe.MSG_DONTWAIT))
    return got


def become(user):
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)


def kill(child):
    """Kills and reaps a `udp_probe.child`."""
    os.kill(child.pid, signal.SIGKILL)
    child()


def open_descriptors(process="self"):
    """The numbers that /proc lists, without the one that listed them."""
    directory = f"/proc/{process}/fd"
    return sorted(int(name) for name in os.listdir(directory) if os.path.lexists(f"{directory}/{name}"))


class Gate:
    """Lets one process wait for another."""

    def __init__(self):
        self.reader, self.writer = os.pipe()

    def open(self):
        os.write(self.writer, b".")

    def wait(self):
        os.read(self.reader, 1)


def library_files(kind, process="self"):
    """The paths, under /proc, of a process's memory files of one kind, such as "inbox"."""
    paths = (f"/proc/{process}/fd/{fd}" for fd in open_descriptors(process))
    return [path for path in paths if f"keelgram-{kind}" in os.readlink(path)]


def proc_status(name):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(f"{name}:"))


def set_limit(soft, kind=resource.RLIMIT_NOFILE):
    """Sets a soft limit, as near as the hard one allows, and returns it."""
    hard = resource.getrlimit(kind)[1]
    soft = soft if hard == resource.RLIM_INFINITY else min(soft, hard)
    resource.setrlimit(kind, (soft, hard))
    return soft
