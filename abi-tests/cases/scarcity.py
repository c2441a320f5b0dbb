"""Shortages that only a whole machine can stage. These change it, and so run only in the guest."""

import contextlib
import mmap
import os
import pathlib
import select
import signal
import socket
import subprocess
import sys
import time

from suite import PATIENCE, Gate, case, drain, main, warm
from af_rds_probe import bound, recv, sendto
from udp_probe import at, child, client, echo, server, udp

MIB = 1 << 20


@contextlib.contextmanager
def setting(name, value):
    path = pathlib.Path("/proc/sys", name)
    before = path.read_text()
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(before)


def acquaint(c, addresses):
    """Leaves `c` holding the inbox at each address."""
    for address in addresses * 4:
        c.sendto(b"a", address)
        c.recv(9)


def a_publisher_is_not_killed_for_its_paused_readers():
    def publish():
        (group / "cgroup.procs").write_text("0")
        ready.wait()
        c = udp()
        acquaint(c, addresses)
        for address in addresses * 15:
            c.sendto(bytes(60000), address)

    subprocess.run("mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup", shell=True, check=True)
    pathlib.Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+memory")
    (group := pathlib.Path("/sys/fs/cgroup/publisher")).mkdir()
    (group / "memory.max").write_text(str(16 * MIB))
    ready, addresses = Gate(), [at(k=k) for k in range(30)]
    publisher = child(publish)
    readers = [server(k=k) for k in range(30)]
    ready.open()
    for s in readers * 4:
        echo(s)
    assert publisher() == "ok"
    # Kernel UDP would have kept three for each.
    assert min(len(drain(s)) for s in readers) >= 3
    group.rmdir()
    for s in readers:
        s.close()


def running_out_of_memory_under_strict_overcommit_is_no_signal():
    def exchange():
        s, c = warm(server(), client())
        room, payload, hoard = bytearray(60000), bytes(60000), [None] * 99
        sizes = iter([1 << shift for shift in range(32, 11, -1)] * 4)
        for index, size in enumerate(sizes):
            try:
                hoard[index] = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            except (OSError, MemoryError):
                pass
        for _ in range(3):
            c.send(payload)
        lengths = s.recv_into(room), s.recv_into(room), s.recv_into(room)
        hoard.clear()
        with open("/proc/net/snmp") as table:
            return lengths, [line for line in table if line.startswith("Udp:")][1].split()[1] != before

    with open("/proc/net/snmp") as table:
        before = [line for line in table if line.startswith("Udp:")][1].split()[1]
    with setting("vm/overcommit_memory", 2):
        result = child(exchange)()
    assert result == "[[60000,60000,60000],True]", result


@case
def converse():
    """The test of missing modules runs this as a program of its own, to read its log."""

    def ask():
        ready.wait()
        c, (rds, _) = client(), bound()
        for _ in range(5):
            c.send(b"a")
            sendto(rds, b"b", address)
            assert select.select([c], [], [], PATIENCE)[0] and c.recv(9) == b"a"
            time.sleep(0.02)

    ready, address = Gate(), ("127.0.0.1", 4000)
    asker = child(ask)
    s, rds = server(), socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    rds.bind(address)
    ready.open()
    for _ in range(5):
        echo(s)
        assert recv(rds.fileno()) == b"b"
    assert asker() == "ok"


def missing_modules_are_named_and_datagrams_still_arrive():
    subprocess.run("modprobe -r udp_diag unix_diag".split(), check=True)
    with setting("kernel/modprobe", "/bin/false"):
        log = subprocess.run([sys.executable, "-BS", __file__, "converse"], capture_output=True, text=True)
        doctor = subprocess.run([os.environ["KEELGRAM"], "doctor"], capture_output=True, text=True)
    assert log.returncode == 0 and doctor.returncode == 1, (log, doctor)
    for name in "udp_diag", "unix_diag":
        assert f"lacks {name}" in log.stderr and f"modprobe {name}" in doctor.stdout, (log, doctor)


@case
def all_in_turn():
    assert "KEELGRAM" in os.environ, "not in the guest"
    signal.alarm(0)
    a_publisher_is_not_killed_for_its_paused_readers()
    running_out_of_memory_under_strict_overcommit_is_no_signal()
    missing_modules_are_named_and_datagrams_still_arrive()


main()
