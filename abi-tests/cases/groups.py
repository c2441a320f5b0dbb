"""Multicast on one host. A burst is more than a kernel socket holds, so only a routed one is whole."""

import ctypes
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from suite import NOBODY, Gate, become, case, drain, kill, main, udp_probe

GROUP = ("239.1.2.3", 47000)
LOOPBACK = socket.inet_aton("127.0.0.1")
MEMBERSHIP = socket.inet_aton(GROUP[0]) + LOOPBACK
BURST = 2000
ROUTED = ("mixed", "KEELGRAM_GROUPS=239.1.0.0/16,127.255.255.255")
IP_RECVTTL, IP_MULTICAST_ALL, SO_ATTACH_FILTER, UDP_SEGMENT = 12, 49, 26, 103


def member(joins=True):
    sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("", GROUP[1]))
    if joins:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, MEMBERSHIP)
    return sock


def sender(port=0):
    sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sock.bind(("127.0.0.1", port))
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, LOOPBACK)
    return sock


def send(sock, numbers, size=8, to=GROUP):
    for number in numbers:
        sock.sendto(b"%*d" % (size, number), to)


def expect(sock, wanted):
    sock.settimeout(10)
    for number in wanted:
        got = int(sock.recv(65535))
        assert got == number, (got, number)
    sock.settimeout(None)
    assert not drain(sock)
    return "whole"


def kernel_sends():
    with open("/proc/net/snmp") as snmp:
        names, values = (line.split() for line in snmp if line.startswith("Udp:"))
    return int(values[names.index("OutDatagrams")])


def python(code, **options):
    return subprocess.Popen([sys.executable, "-BSuc", code], stdout=subprocess.PIPE, **options)


def without_library(code, **options):
    return python(code, env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}, **options)


@case(*ROUTED)
def members_get_a_burst_and_the_kernel_is_spared():
    members, source = [member() for _ in range(4)], sender()
    send(source, range(BURST))
    assert kernel_sends() < BURST / 10
    for each in members:
        expect(each, range(BURST))


@case(*ROUTED)
def threads_send_to_many_groups_at_once():
    groups = [(f"239.1.7.{last}", GROUP[1]) for last in range(1, 11)]
    members = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in groups]
    for sock, group in zip(members, groups, strict=True):
        sock.bind(group)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(group[0]) + LOOPBACK)
    shared = sender()
    with ThreadPoolExecutor(len(groups)) as threads:
        list(threads.map(lambda group: send(shared, range(BURST), to=group), groups))
    assert kernel_sends() < BURST
    for each in members:
        expect(each, range(BURST))


@case(*ROUTED)
def a_limit_on_address_space_costs_no_member_a_datagram():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
    gate = Gate()
    reader = reader_in_child(lambda sock: (gate.wait(), expect(sock, range(BURST))))
    send(sender(), range(BURST), size=400)
    gate.open()
    assert "whole" in str(reader())


@case("mixed", "KEELGRAM_GROUPS=239.9.9.9")
def a_group_that_is_not_listed_stays_with_the_kernel():
    sock = member()
    send(sender(), range(BURST))
    assert 0 < len(drain(sock)) < BURST


@case(*ROUTED)
def broadcast():
    members, source = [member(joins=False) for _ in range(2)], sender()
    assert udp_probe.attempt(source.sendto, b"0", ("127.255.255.255", GROUP[1])) == "EACCES"
    source.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    send(source, range(BURST), to=("127.255.255.255", GROUP[1]))
    for each in members:
        expect(each, range(BURST))


@case(*ROUTED)
def a_feed_with_no_source_address():
    subprocess.run(["ip", "route", "add", "224.0.0.0/4", "dev", "lo"], check=True)
    sock, source = member(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    send(source, range(BURST))
    expect(sock, range(BURST))


@case(*ROUTED)
def a_late_member_starts_at_the_present_and_leaving_ends_it():
    early, source = member(), sender()
    send(source, range(10))
    late = member()
    send(source, range(10, BURST))
    late.setsockopt(socket.IPPROTO_IP, IP_MULTICAST_ALL, 0)
    late.setsockopt(socket.IPPROTO_IP, socket.IP_DROP_MEMBERSHIP, MEMBERSHIP)
    send(source, [BURST])
    expect(late, range(10, BURST))
    expect(early, range(BURST + 1))


@case(*ROUTED)
def joining_a_running_feed_brings_no_gap_and_no_repeat():
    def feed():
        source = sender()
        for number in range(10**9):
            send(source, [number])
            time.sleep(0.0005)

    feeder, _plain = udp_probe.child(feed), member(joins=False)
    for _ in range(15):
        with member() as sock:
            got = [int(sock.recv(9)) for _ in range(150)]
            assert got == list(range(got[0], got[0] + len(got))), got
    kill(feeder)


@case(*ROUTED)
def a_plain_sender_is_heard_even_from_the_port_of_a_routed_one_that_has_closed():
    sock = member()
    with sender(47500) as source:
        send(source, range(BURST))
    expect(sock, range(BURST))
    code = f"""import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(("127.0.0.1", 47500))
s.sendto(b"7", {GROUP})"""
    assert without_library(code).wait() == 0
    expect(sock, [7])


@case(*ROUTED)
def corked_and_segmented_sends_arrive_once():
    sock, source = member(), sender()
    send(source, [0])
    source.sendto(b"1", socket.MSG_MORE, GROUP)
    source.sendto(b"2", GROUP)
    source.sendmsg([b"345"], [(socket.SOL_UDP, UDP_SEGMENT, struct.pack("H", 1))], 0, GROUP)
    source.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, 1)
    send(source, [6])
    expect(sock, [0, 12, 3, 4, 5, 6])


@case(*ROUTED)
def a_filter_of_the_programs_own_returns_it_to_the_kernel():
    sock, source = member(), sender()
    send(source, range(5))
    accept_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0xFFFF))
    sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(accept_all)))
    send(source, range(5, 10))
    expect(sock, range(10))


@case(*ROUTED)
def a_forked_member_and_a_forked_sender_go_on():
    sock, source, gate = member(), sender(), Gate()
    send(source, range(10))
    expect(sock, range(10))
    reader = udp_probe.child(lambda: (gate.wait(), expect(sock, range(10, 2 * BURST))))
    udp_probe.child(lambda: send(source, range(10, BURST)))()
    sock.close()
    send(source, range(BURST, 2 * BURST))
    gate.open()
    assert "whole" in str(reader())


READER = """import socket, sys
s = socket.socket(fileno=int(sys.stdin.readline()))
s.settimeout(10)
print(int(s.recv(9)))
count = int(sys.stdin.readline())
print([int(s.recv(9)) for _ in range(count)] == list(range(1, count + 1)))"""


def hand_to(start, count):
    sock, source = member(), sender()
    send(source, [0])
    assert int(sock.recv(9)) == 0
    reader = start(READER, stdin=subprocess.PIPE, pass_fds=[sock.fileno()], bufsize=0)
    reader.stdin.write(b"%d\n" % sock.fileno())
    sock.close()
    send(source, [0])
    assert reader.stdout.readline() == b"0\n"
    time.sleep(0.3)
    send(source, range(1, count + 1))
    assert reader.communicate(b"%d\n" % count)[0] == b"True\n"


@case(*ROUTED)
def a_member_lives_through_exec():
    hand_to(python, BURST)


@case(*ROUTED)
def a_member_that_passes_to_a_program_without_the_library_still_hears():
    hand_to(without_library, 20)


@case(*ROUTED)
def a_member_can_be_passed_to_another_process():
    near, far = socket.socketpair()

    def successor():
        sock = socket.socket(fileno=socket.recv_fds(far, 1, 1)[1][0])
        assert int(sock.recv(9)) == 0
        far.send(b".")
        far.recv(1)
        return expect(sock, range(1, BURST))

    reader, sock, source = udp_probe.child(successor), member(), sender()
    send(source, [0])
    socket.send_fds(near, [b"."], [sock.fileno()])
    near.recv(1)
    sock.close()
    send(source, range(1, BURST))
    near.send(b".")
    assert "whole" in str(reader())


def reader_in_child(work, user=None):
    gate = Gate()

    def run():
        if user:
            become(user)
        sock = member()
        drain(sock)
        gate.open()
        return work(sock)

    reader = udp_probe.child(run)
    gate.wait()
    return reader


def read_after_a_second(sock):
    time.sleep(1)
    return expect(sock, range(BURST))


@case(*ROUTED)
def a_slow_member_slows_the_feed():
    readers = [reader_in_child(read_after_a_second) for _ in range(2)]
    send(sender(), range(BURST), size=9000)
    assert all("whole" in str(reader()) for reader in readers)


@case(*ROUTED, "root")
def a_member_gets_a_whole_feed_from_another_user():
    reader = reader_in_child(read_after_a_second, NOBODY)
    become(NOBODY - 1)
    send(sender(), range(BURST), size=9000)
    assert "whole" in str(reader())


@case(*ROUTED)
def a_non_blocking_sender_is_refused_until_there_is_room():
    gate, source = Gate(), sender()
    reader = reader_in_child(lambda sock: (gate.wait(), len(drain(sock))))
    send(source, [0])
    source.setblocking(False)
    sent = next(it for it in range(1, BURST) if udp_probe.attempt(source.sendto, b"x" * 9000, GROUP) == "EAGAIN")
    assert not select.select([], [source], [], 0.05)[1]
    gate.open()
    assert str(sent) in str(reader())
    assert select.select([], [source], [], 10)[1]


def time_beside_harmed_member(harm):
    harmed = reader_in_child(lambda _: signal.pause())
    healthy, source = reader_in_child(lambda sock: expect(sock, range(BURST))), sender()
    send(source, [0])
    os.kill(harmed.pid, harm)
    began = time.monotonic()
    send(source, range(1, BURST), size=9000)
    took = time.monotonic() - began
    assert "whole" in str(healthy())
    kill(harmed)
    return took


@case(*ROUTED, "lost_stall_timeout")
def a_stuck_member_is_left_behind_once():
    assert 1.9 < time_beside_harmed_member(signal.SIGSTOP) < 3.9


@case(*ROUTED)
def a_dead_member_holds_up_nobody():
    assert time_beside_harmed_member(signal.SIGKILL) < 1.9


@case(*ROUTED, "lost_no_wait", "KEELGRAM_NO_WAIT_PORTS=47000")
def no_member_slows_a_feed_on_a_no_wait_port():
    stuck, source = reader_in_child(lambda _: signal.pause()), sender()
    began = time.monotonic()
    send(source, range(BURST), size=9000)
    assert time.monotonic() - began < 1.9
    kill(stuck)


# The feed's first pause is then a second long.
@case(*ROUTED, "KEELGRAM_DISCOVERY_TIMEOUT=5s")
def a_nonblocking_sender_never_sleeps_and_loses_nothing():
    def sleeps():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    reader, source = reader_in_child(lambda sock: expect(sock, range(BURST))), sender()
    source.setblocking(False)
    before = sleeps()
    send(source, range(BURST))
    assert sleeps() - before < 200
    source.close()
    assert "whole" in str(reader())


@case(*ROUTED)
def what_a_pause_held_back_keeps_its_place_and_its_options():
    sock, source = member(), sender()
    sock.setsockopt(socket.IPPROTO_IP, IP_RECVTTL, 1)
    for number, flags in enumerate([socket.MSG_DONTWAIT] * 3 + [0]):
        source.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 5 + number // 2)
        source.sendto(b"%d" % number, flags, GROUP)
    sock.settimeout(10)
    got = [sock.recvmsg(9, 64) for _ in range(4)]
    assert [(int(data), control[0][2][0]) for data, control, *_ in got] == [(0, 5), (1, 5), (2, 6), (3, 6)], got


main()
