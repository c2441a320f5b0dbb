"""With KEELGRAM_ABSORB, a reader that pauses loses nothing that plain senders give its kernel socket."""

import errno
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import termios
import time

from suite import PATIENCE, case, drain, main, until

ON = ("mixed", "KEELGRAM_ABSORB=on")
PORT = 47000
SO_TIMESTAMPNS, SO_RXQ_OVFL = 35, 40
IP_PKTINFO, IP_RECVTTL, IP_RECVFRAGSIZE = 8, 12, 25
SIOCGSTAMPNS = 0x8907

# A router would not wait for the kernel's queue, but a test must not depend on the scheduler.
SENDER = """
import socket, struct, sys, time
host, port, count, size, waits = sys.argv[1], *map(int, sys.argv[2:])
sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
sock.bind((host, 46000))
sock.setsockopt(socket.SOL_IP, socket.IP_TOS, 0x20)
def queued():
    rows = [line.split() for version in ("", "6") for line in open("/proc/net/udp" + version)]
    return sum(int(row[4].split(":")[1], 16) for row in rows if row[1].endswith(":%04X" % port))
for number in range(count):
    sock.sendto(struct.pack("I", number).ljust(size), (host, port))
    while waits and number % 16 == 0 and queued() > 100_000:
        time.sleep(0.001)
"""


def collector(host="127.0.0.1", *options):
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    for level, name in options:
        sock.setsockopt(level, name, 1)
    sock.bind((host, PORT))
    assert drain(sock) == []
    return sock


def plain_sender(count, size=100, host="127.0.0.1", waits=True):
    arguments = map(str, (host, PORT, count, size, int(waits)))
    return subprocess.Popen([sys.executable, "-Sc", SENDER, *arguments], env={})


def send(*arguments, **options):
    assert plain_sender(*arguments, **options).wait(PATIENCE) == 0


def number(datagram):
    return struct.unpack_from("I", datagram)[0]


def numbers(sock, count):
    sock.settimeout(PATIENCE)
    return [number(sock.recv(9999)) for _ in range(count)]


def kernel_queue():
    """The bytes that the collector's kernel socket holds, and its drops."""
    rows = [line.split() for version in ("", "6") for line in open(f"/proc/net/udp{version}")]
    row = next(row for row in rows if row[1].endswith(f":{PORT:04X}"))
    return int(row[4].split(":")[1], 16), int(row[-1])


def until_absorbed():
    until(lambda: kernel_queue()[0] == 0)


@case(*ON)
def a_pause_loses_nothing_and_keeps_sources():
    for bound, source, seen in (("127.0.0.1",) * 3, ("::1",) * 3, ("::", "127.0.0.1", "::ffff:127.0.0.1")):
        with collector(bound) as sock:
            send(3000, host=source)
            got = [sock.recvfrom(999) for _ in range(3000)]
            assert [(number(data), len(data), *name[:2]) for data, name in got] == [
                (count, 100, seen, 46000) for count in range(3000)
            ]
            assert drain(sock) == []


@case(*ON)
def control_messages_are_the_kernels():
    on_ip = (IP_PKTINFO, IP_RECVTTL, socket.IP_RECVTOS, IP_RECVFRAGSIZE)
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500"], check=True)
    options = (socket.SOL_SOCKET, SO_TIMESTAMPNS), *((socket.SOL_IP, name) for name in on_ip)
    sock = collector("127.0.0.1", *options)
    rooms = ((9999, 999), (10, 999), (9999, 50), (9999, 0))
    send(1)
    sock.recv(9)
    # The kernel's own answers, from a socket that is not routed.
    twin = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for level, name in options:
        twin.setsockopt(level, name, 1)
    twin.bind(("127.0.0.1", 46001))
    before = time.time_ns()
    send(len(rooms), size=3000)
    after = time.time_ns()
    subprocess.run([sys.executable, "-Sc", SENDER, "127.0.0.1", "46001", "4", "3000", "0"], env={}, check=True)
    until_absorbed()
    for room in rooms:
        (data, control, flags, name), expected = sock.recvmsg(*room), twin.recvmsg(*room)
        assert (data, control[1:], flags, name) == (expected[0], expected[1][1:], *expected[2:])
        assert len(control) == {999: 5, 50: 2, 0: 0}[room[1]], control
        for _, _, stamp in control[:1]:
            seconds, nanoseconds = struct.unpack("qq", stamp)
            assert before < seconds * 10**9 + nanoseconds < after


@case(*ON)
def the_time_of_arrival_can_be_asked_for():
    sock = collector()
    send(1)
    sock.recv(9)
    fcntl.ioctl(sock, SIOCGSTAMPNS, bytes(16))
    before = time.time_ns()
    send(1)
    after = time.time_ns()
    until_absorbed()
    sock.recv(9)
    seconds, nanoseconds = struct.unpack("qq", fcntl.ioctl(sock, SIOCGSTAMPNS, bytes(16)))
    assert before < seconds * 10**9 + nanoseconds < after


@case(*ON)
def a_peek_and_the_length_hold_across_the_move():
    sock = collector("127.0.0.1", (socket.SOL_IP, IP_PKTINFO))
    send(3, size=77)
    for count in range(3):
        assert number(sock.recv(999, socket.MSG_PEEK)) == count
        until_absorbed()
        assert fcntl.ioctl(sock, termios.FIONREAD, bytes(4)) == struct.pack("i", 77)
        assert sock.recv(999) == struct.pack("I", count).ljust(77)


@case(*ON)
def a_reader_that_races_the_move_sees_the_order():
    sock, count = collector(), 30_000
    sock.setblocking(False)
    waiter = select.epoll()
    waiter.register(sock, select.EPOLLIN | select.EPOLLET)
    sender, got = plain_sender(count), []
    while len(got) < count:
        assert waiter.poll(PATIENCE)
        got += map(number, drain(sock))
        time.sleep(len(got) % 7 / 1000)
    assert got == list(range(count)) and sender.wait() == 0


@case(*ON)
def holders_in_two_processes_each_see_the_order():
    sock, count = collector(), 20_000
    results, report = os.pipe()
    for _ in range(2):
        if os.fork() == 0:
            got = []
            while datagram := sock.recv(999):
                got.append(number(datagram))
                time.sleep(0.01 * (len(got) % 500 == 0))
            os.write(report, struct.pack("II", len(got), got == sorted(set(got))))
            os._exit(0)
    send(count)
    end_readers(2)
    (first, is_ordered), (second, is_too) = (struct.unpack("II", os.read(results, 8)) for _ in range(2))
    assert (first + second, is_ordered, is_too) == (count, 1, 1)


def end_readers(count):
    program = f"from socket import *; [socket(2, 2).sendto(b'', ('127.0.0.1', {PORT})) for _ in range({count})]"
    subprocess.run([sys.executable, "-Sc", program], env={}, check=True)


@case(*ON)
def an_error_is_left_for_the_program():
    sock = collector()
    sock.connect(("127.0.0.1", 46000))
    send(5)
    sock.send(b"to a port that is closed by now")
    time.sleep(0.3)
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED
    assert numbers(sock, 5) == list(range(5))


@case(*ON)
def it_goes_on_with_a_duplicate_and_ends_with_the_socket():
    with collector() as first:
        sock = first.dup()
    send(1000)
    assert numbers(sock, 1000) == list(range(1000))
    sock.close()
    collector()


@case(*ON, "KEELGRAM_INBOX_SIZE=256KiB", "KEELGRAM_LOG=error")
def the_inbox_is_the_bound_and_the_reader_is_told_of_the_rest():
    sock = collector("127.0.0.1", (socket.SOL_SOCKET, SO_RXQ_OVFL))
    send(250, size=1000)
    send(2000, size=1000, waits=False)
    kept = len(drain(sock))
    assert 262 < kept < 400, kept
    send(1)
    until_absorbed()
    assert sock.recvmsg(9, 99)[1] == [(socket.SOL_SOCKET, SO_RXQ_OVFL, struct.pack("I", 2250 - kept))]


@case("mixed")
def it_is_off_unless_asked_for():
    sock = collector()
    send(3000, waits=False)
    assert len(drain(sock)) == 3000 - kernel_queue()[1] < 1000


main()
