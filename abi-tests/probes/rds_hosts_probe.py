#!/usr/bin/env python3
"""What AF_RDS does between two hosts, which loopback cannot show.

    rds_hosts_probe.py [NAME...]    print `name: observed result` for these cases, or for all

Each case makes two network namespaces of its own, joined by a veth pair, so it needs root and `ip`.
rds_hosts.expected is the output of Linux 6.1:

    scripts/rxe-vm --net none --module rds_tcp --module veth -- abi-tests/probes/rds_hosts_probe.py
"""

import ctypes
import errno
import multiprocessing
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

HERE, THERE = "10.88.0.1", "10.88.0.2"
HERE6, THERE6 = "fd88::1", "fd88::2"
SOL_RDS, RDS_CANCEL_SENT_TO, RDS_CONG_MONITOR = 276, 1, 6
INFO_CONNECTIONS, INFO_UNSENT, INFO_UNACKNOWLEDGED, INFO_TCP = 10001, 10003, 10004, 10007
SO_SNDBUFFORCE, SO_RCVBUFFORCE, CLONE_NEWNET = 32, 33, 0x40000000
PATIENCE = 30  # seconds allowed for something that has to happen
QUIET = 0.3  # seconds of nothing that show that nothing will
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)


def leave_network():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0


def configure(name, four, six):
    ip("link set lo up", f"addr add {four}/24 dev {name}", f"addr add {six}/64 dev {name} nodad", f"link set {name} up")


def await_address(six):
    """Even without duplicate detection, a kernel worker makes an IPv6 address usable some time later."""
    while not subprocess.check_output(["ip", "-6", "route", "show", "table", "local", six]):
        time.sleep(0.01)


def bound(host, port, limit=None):
    new = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    for option in (SO_SNDBUFFORCE, SO_RCVBUFFORCE) if limit else ():
        new.setsockopt(socket.SOL_SOCKET, option, limit)
    # Python names RDS sockets only by IPv4, so the descriptor is dressed as the address's family.
    new = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, fileno=new.detach())
    new.bind((host, port))
    return new


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def send(sender, port, number=0, size=1000):
    return attempt(sender.sendto, struct.pack("I", number).ljust(size), socket.MSG_DONTWAIT, (THERE, port))


def set_send_timeout(sender, microseconds):
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, microseconds))


def fill(sender, port, pause=0.0):
    """Sends numbered messages until one fails. Returns how many went, and the error."""
    for number in range(100_000):
        if isinstance(result := send(sender, port, number), str):
            return number, result
        time.sleep(pause)
    return None


def is_ready(which, event, seconds):
    poller = select.poll()
    poller.register(which, event)
    return bool(poller.poll(seconds * 1000))


def receive(receiver, seconds=PATIENCE):
    """The next message, its control messages and its source, or None."""
    deadline = time.monotonic() + seconds
    while isinstance(result := attempt(receiver.recvmsg, 1 << 21, 64, socket.MSG_DONTWAIT), str):
        if time.monotonic() > deadline:
            return None
        is_ready(receiver, select.POLLIN, 0.05)
    return result[0], result[1], result[3] and result[3][:2]


def numbers(receiver, count):
    """The numbers of the next `count` messages, and of any that follow at once."""
    found = []
    while message := receive(receiver, PATIENCE if len(found) < count else QUIET):
        found += struct.unpack_from("I", message[0])
    return found


def table(which, name, layout):
    """The records of an RDS_INFO table."""
    room, length = ctypes.create_string_buffer(1 << 16), ctypes.c_int(1 << 16)
    size = ctypes.CDLL(None).getsockopt(which.fileno(), SOL_RDS, name, room, ctypes.byref(length))
    assert size == struct.calcsize(layout), size
    return list(struct.iter_unpack(layout, room.raw[: length.value]))


def queued(which, name):
    """The lengths and ports of a table's messages. Linux also lists pings of its own, and no addresses."""
    return [
        (length, socket.ntohs(local_port), socket.ntohs(remote_port))
        for _, length, _, _, local_port, remote_port, _, _ in table(which, name, "=QI4s4sHHBB")
        if remote_port
    ]


def await_nothing_unsent():
    with socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET) as observer:
        while queued(observer, INFO_UNSENT):
            time.sleep(0.02)


class Peer:
    """The other host. Calling it evaluates an expression there."""

    def __init__(self):
        leave_network()
        self.pipe, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            self.pipe.close()
            leave_network()
            theirs.send(None)
            while (expression := theirs.recv()) is not None:
                theirs.send(eval(expression, globals()))
            sys.exit()
        self.pipe.recv()
        ip(f"link add here type veth peer name there netns {pid}")
        configure("here", HERE, HERE6)
        self("configure('there', THERE, THERE6)")
        await_address(HERE6)
        self("await_address(THERE6)")

    def __call__(self, expression):
        self.pipe.send(expression)
        return self.pipe.recv()

    def bind(self, name, port, limit=None, host=THERE):
        self(f"globals().update({name}=bound({host!r}, {port}, {limit}))")

    def set_link(self, state):
        self(f"ip('link set there {state}')")


@case
def a_host_that_is_down_fills_the_send_queue(peer):
    peer.bind("r", 4000)
    peer.set_link("down")
    sender = bound(HERE, 4000, 8192)
    filled, writable = fill(sender, 4000), is_ready(sender, select.POLLOUT, QUIET)
    others = send(sender, 4001), send(other := bound(HERE, 4001), 4001)
    peer.set_link("up")
    arrived, recovered = peer("numbers(r, 9)"), is_ready(sender, select.POLLOUT, PATIENCE)
    other.close()
    return f"{filled=} {writable=} {others=} {arrived=} {recovered=}"


@case
def an_outage_fills_the_send_queue_and_a_blocked_send_outlasts_it(peer):
    peer.bind("r", 4000)
    sender = bound(HERE, 4000, 8192)
    sender.sendto(b"", (THERE, 0))
    receive(sender)
    time.sleep(QUIET)
    peer.set_link("down")
    filled = fill(sender, 4000)
    # Only here: before a host's first answer, Linux's TCP transport can block regardless of the timeout.
    set_send_timeout(sender, 100_000)
    timed = attempt(sender.sendto, b"late", (THERE, 4000))
    set_send_timeout(sender, 0)
    repair = threading.Timer(QUIET, peer.set_link, ["up"])
    repair.start()
    blocked = sender.sendto(struct.pack("I", 9), (THERE, 4000))
    repair.join()
    return f"{filled=} {timed=} {blocked=} arrived={peer('numbers(r, 10)')}"


@case
def cancelling_frees_one_destination(peer):
    peer.bind("kept", 4000)
    peer.bind("cancelled", 4001)
    peer.set_link("down")
    sender = bound(HERE, 4000, 8192)
    send(sender, 4000, 1)
    filled = fill(sender, 4001)
    address = struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", 4001, socket.inet_aton(THERE))
    sender.setsockopt(SOL_RDS, RDS_CANCEL_SENT_TO, address)
    writable, later = is_ready(sender, select.POLLOUT, 0), send(sender, 4001, 77)
    peer.set_link("up")
    return f"{filled=} {writable=} {later=} arrived={peer('numbers(kept, 1), numbers(cancelled, 1)')}"


@case
def closing_gives_up_on_a_host_that_is_down(peer):
    peer.bind("r", 4000)
    peer.set_link("down")
    with bound(HERE, 4000) as closed:
        send(closed, 4000, 1)
    await_nothing_unsent()
    send(sender := bound(HERE, 4001), 4000, 2)
    peer.set_link("up")
    with sender:
        return f"arrived={peer('numbers(r, 1)')}"


def congested(peer, is_monitored):
    """A sender that has met the congestion of port 4000, and how many messages it sent."""
    peer.bind("r", 4000, 8192)
    sender = bound(HERE, 4000, 1 << 20)
    sender.setsockopt(SOL_RDS, RDS_CONG_MONITOR, is_monitored)
    count, error = fill(sender, 4000, pause=0.01)
    assert error == "ENOBUFS" and count >= 9, (count, error)
    return sender, count


@case
def a_congested_port_refuses_until_it_is_read(peer):
    peer.bind("other", 4001)
    sender, count = congested(peer, True)
    empty, other_port = send(sender, 4000, size=0), send(sender, 4001, 5)
    writable, early_notice = is_ready(sender, select.POLLOUT, 0), receive(sender, QUIET)
    complete, other_got = peer(f"numbers(r, {count}) == list(range({count})), numbers(other, 1)")
    message, [(level, kind, mask)], _ = receive(sender)
    notice = message, level, kind, struct.unpack("Q", mask)[0].bit_length() - 1
    after = send(sender, 4000)
    return f"{empty=} {other_port=} {writable=} {early_notice=} {complete=} {other_got=} {notice=} {after=}"


@case
def recovery_wakes_a_poll_without_the_monitor(peer):
    sender, count = congested(peer, False)
    is_ready(sender, select.POLLIN, 0)
    before = is_ready(sender, select.POLLIN, QUIET)
    peer(f"numbers(r, {count})")
    woken = is_ready(sender, select.POLLIN, PATIENCE)
    return f"{before=} {woken=} message={receive(sender, 0)} after={send(sender, 4000)}"


@case
def closing_a_congested_port_releases_a_blocked_send(peer):
    sender, _ = congested(peer, False)
    set_send_timeout(sender, 10_000)
    start, closer = time.monotonic(), threading.Timer(QUIET, peer, ["r.close()"])
    closer.start()
    sent, waited = attempt(sender.sendto, b"late", (THERE, 4000)), time.monotonic() - start >= QUIET
    closer.join()
    return f"{sent=} {waited=}"


@case
def messages_to_a_free_port_vanish(peer):
    peer.bind("other", 4001)
    sender = bound(HERE, 4000, 8192)
    sent = {sender.sendto(bytes(1000), (THERE, 4000)) for _ in range(50)}
    await_nothing_unsent()
    time.sleep(QUIET)
    peer.bind("r", 4000)
    send(sender, 4000, 1)
    return f"{sent=} arrived={peer('numbers(r, 1)')}"


@case
def the_host_answers_pings(peer):
    peer.bind("r", 4000)
    sender = bound(HERE, 4000)
    for payload in b"", b"ignored":
        sender.sendto(payload, (THERE, 0))
    return f"pongs={[receive(sender), receive(sender), receive(sender, QUIET)]} seen={peer('receive(r, 0)')}"


@case
def the_largest_and_smallest_messages_cross_over_ipv6(peer):
    peer.bind("r", 4000, 1 << 22, THERE6)
    sender, messages = bound(HERE6, 4001, 1 << 22), [os.urandom(1 << 20), b"", b"."]
    for message in messages:
        sender.sendto(message, (THERE6, 4000))
    arrived = peer("[receive(r) for _ in range(3)]")
    return f"whole={[message for message, _, _ in arrived] == messages} source={arrived[0][2]}"


@case
def the_tables_follow_a_message_from_queue_to_queue(peer):
    peer.bind("r", 4000)
    peer.set_link("down")
    sender = bound(HERE, 4001)
    send(sender, 4000, size=100)
    waiting = queued(sender, INFO_UNSENT), queued(sender, INFO_UNACKNOWLEDGED)
    peer.set_link("up")
    peer("numbers(r, 1)")
    connections = [
        (socket.inet_ntoa(local), socket.inet_ntoa(remote), transport.rstrip(b"\0"), flags)
        for _, _, local, remote, transport, flags, _ in table(sender, INFO_CONNECTIONS, "=QQ4s4s16sBB")
    ]
    streams = {
        (socket.inet_ntoa(local), socket.inet_ntoa(remote), local_port > 0 < remote_port)
        for local, local_port, remote, remote_port, *_ in table(sender, INFO_TCP, "=4sH4sHQQIIIB")
    }
    return f"{waiting=} {connections=} tcp={(HERE, THERE, True) in streams} unsent={queued(sender, INFO_UNSENT)}"


def main():
    for name in sys.argv[1:] or CASES:
        if pid := os.fork():
            if os.waitpid(pid, 0)[1]:
                print(f"{name}: failed", flush=True)
            continue
        signal.alarm(4 * PATIENCE)
        peer = Peer()
        print(f"{name}: {CASES[name](peer)}", flush=True)
        peer.pipe.send(None)
        os.wait()
        return


if __name__ == "__main__":
    main()
