"""Changes made in the middle of a run of like calls, which must not outlive what the run has learnt."""

import os
import select
import socket
import threading

from suite import case, drain, main, warm, warm_pair
from udp_probe import attempt, child, client, server

SO_TIMESTAMP = 29
ROUNDS = 20  # A tick may end in the middle of any one.


def in_rounds(observe):
    """The different things that `observe` sees, each time on a pair that is in full flow."""
    seen = []
    for _ in range(ROUNDS):
        s, c = warm_pair()
        with s, c:
            seen.append(observe(s, c))
    return [each for index, each in enumerate(seen) if each not in seen[:index]]


@case
def the_senders_number_goes_to_a_pipe():
    def observe(s, c):
        reader, writer = os.pipe()
        for _ in range(5):
            os.write(c.fileno(), b"datagram")
        os.dup2(writer, c.fileno())
        os.write(c.fileno(), b"bytes")
        got = os.read(reader, 99), len(drain(s))
        os.close(reader)
        os.close(writer)
        return got

    return in_rounds(observe)


@case
def the_receivers_number_goes_to_another_socket():
    def observe(s, c):
        with server(k=1) as other, client(k=1) as sender, s.dup() as kept:
            warm(other, sender)
            warm(s, c)
            c.send(b"old")
            sender.send(b"new")
            os.dup2(other.fileno(), s.fileno())
            return drain(s), drain(kept)

    return in_rounds(observe)


@case
def a_duplicate_connects_elsewhere():
    def observe(s, c):
        with server(k=1) as other, c.dup() as twin:
            warm(s, c)
            twin.connect(other.getsockname())
            c.send(b"moved")
            return drain(s), drain(other)

    return in_rounds(observe)


@case
def options_change_at_both_ends():
    def observe(s, c):
        c.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, 8)
        s.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
        c.send(b"marked")
        return s.recvmsg(99, 99)[:2]

    return in_rounds(observe)


@case
def a_peek_a_short_buffer_and_a_cork():
    def observe(s, c):
        for payload, flags in (b"first", 0), (b"second", 0), (b"thi", socket.MSG_MORE), (b"rd", 0):
            c.send(payload, flags)
        return s.recv(99, socket.MSG_PEEK), s.recv(99), s.recvmsg(3)[::2], drain(s)

    return in_rounds(observe)


@case
def a_child_goes_on_with_the_run():
    def observe(s, c):
        sent = child(lambda: [c.send(b"child") for _ in range(5)])()
        c.send(b"parent")
        return sent, drain(s)

    return in_rounds(observe)


@case("mixed", "rx_tcp", "KEELGRAM_LINKS=tcp")
def options_change_under_a_session():
    def observe(s, c):
        s.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
        warm(s, c)
        seen = []
        for tos in 0, 8, 8, 0:
            c.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)
            c.send(b"marked")
            seen.append(s.recvmsg(99, 99)[:2])
        s.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
        c.send(b"stamped")
        return seen, [(level, kind, any(data)) for level, kind, data in s.recvmsg(99, 99)[1]]

    return in_rounds(observe)


@case("mixed", "rx_tcp", "KEELGRAM_LINKS=tcp")
def a_closer_match_takes_a_sessions_flow():
    def observe(s, c):
        s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        warm(s, c)
        with socket.socket(type=socket.SOCK_DGRAM) as closer:
            closer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            closer.bind(s.getsockname())
            closer.connect(c.getsockname())
            c.send(b"moved")
            return closer.recv(99), drain(s)

    return in_rounds(observe)


@case("mixed")
def another_thread_closes_both_ends():
    def run(s, c, going):
        for number in range(1 << 30):
            payload = b"%d" % number
            if attempt(c.send, payload) != len(payload):
                return
            got = attempt(s.recv, 99, socket.MSG_DONTWAIT)
            if got != payload:
                wrong.extend([got] if isinstance(got, bytes) else [])
                return
            going.set()

    def observe(s, c):
        going = threading.Event()
        thread = threading.Thread(target=run, args=(s, c, going))
        thread.start()
        has_run = going.wait(10)
        select.select([], [], [], 0.001)
        s.close()
        c.close()
        thread.join()
        return has_run

    wrong = []
    return in_rounds(observe), wrong


main()
