"""io_uring, driven through libc's `syscall`."""

import ctypes
import mmap
import os
import select
import socket
import struct
import time

from suite import NOBODY, PATIENCE, Gate, become, case, cold_and_warm, main, warm, warm_pair
from udp_probe import LO, at, call, child, client, pair, server, udp

SETUP, ENTER, REGISTER, REGISTER_FILES = 425, 426, 427, 2
POLL_ADD, RECVMSG, CLOSE, SEND, RECV, EPOLL_CTL = 6, 10, 19, 26, 27, 29
ADD, DELETE, MODIFY = 1, 2, 3
FIXED_FILE, SQPOLL, SQE128, GET_EVENTS_AND_WAKE = 1, 1 << 1, 1 << 10, 3
ENTRIES = 4


class Ring:
    def __init__(self, flags=0):
        layout = ctypes.create_string_buffer(struct.pack("8xI108x", flags))
        self.fd = call("syscall", SETUP, ENTRIES, layout)
        _, self.tail_at, *_, self.indices_at = struct.unpack_from("7I", layout, 40)
        self.results_head_at, *_, self.results_at = struct.unpack_from("6I", layout, 80)
        self.stride, self.count = 128 if flags & SQE128 else 64, 0
        self.queues = mmap.mmap(self.fd, mmap.PAGESIZE)
        self.requests = mmap.mmap(self.fd, ENTRIES * self.stride, offset=0x10000000)

    def run(self, *requests):
        """Each is (opcode, flags, fd, offset, buffer, length, the operation's flags). Returns their results."""
        first = self.count
        for opcode, flags, fd, offset, data, length, own_flags in requests:
            place = ENTRIES - 1 - self.count % ENTRIES
            fields = opcode, flags, fd, offset, ctypes.addressof(data) if data else 0, length, own_flags, self.count
            struct.pack_into("=BB2xiQQIIQ24x", self.requests, place * self.stride, *fields)
            struct.pack_into("I", self.queues, self.indices_at + 4 * (self.count % ENTRIES), place)
            self.count += 1
        struct.pack_into("I", self.queues, self.tail_at, self.count)
        assert call("syscall", ENTER, self.fd, len(requests), len(requests), GET_EVENTS_AND_WAKE, 0, 0) == len(requests)
        places = (self.results_at + 16 * (number % (2 * ENTRIES)) for number in range(first, self.count))
        results = dict(struct.unpack_from("Qi", self.queues, place) for place in places)
        struct.pack_into("I", self.queues, self.results_head_at, self.count)
        return [results[number] for number in range(first, self.count)]

    def receive(self, fd, flags=0):
        room = ctypes.create_string_buffer(99)
        (length,) = self.run((RECV, flags, fd, 0, room, len(room), 0))
        return room.raw[:length]

    def receive_from(self, sock):
        room, name = ctypes.create_string_buffer(99), ctypes.create_string_buffer(28)
        part = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(room), len(room)))
        fields = ctypes.addressof(name), len(name), ctypes.addressof(part), 1
        header = ctypes.create_string_buffer(struct.pack("PIPN24x", *fields))
        (length,) = self.run((RECVMSG, 0, sock.fileno(), 0, header, 1, 0))
        return room.raw[:length], struct.unpack_from("!2xH", name)[0]


def control(poller, operation, sock, events=select.EPOLLIN):
    event = ctypes.create_string_buffer(struct.pack("=IQ", events, 7))
    return EPOLL_CTL, 0, poller.fileno(), sock.fileno(), event, operation, 0


def registrations(ring):
    def observe(s, c):
        with select.epoll() as poller:
            out = [ring.run(control(poller, ADD, s), control(poller, ADD, s), control(poller, MODIFY, c))]
            c.send(b"a")
            out += [poller.poll(PATIENCE), s.recv(9), poller.poll(0)]
            out += [ring.run(control(poller, MODIFY, s, select.EPOLLOUT)), poller.poll(0)]
            c.send(b"b")
            return [*out, ring.run(control(poller, DELETE, s), control(poller, DELETE, s)), poller.poll(0)]

    return cold_and_warm(observe)


@case
def an_epoll_follows_what_a_ring_registers():
    return registrations(Ring()), registrations(Ring(SQE128))


@case
def a_socket_may_be_registered_before_it_is_bound():
    s, poller = udp(), select.epoll()
    Ring().run(control(poller, ADD, s))
    s.bind(at())
    sender = child(lambda: time.sleep(0.1) or client().send(b"a"))
    return poller.poll(PATIENCE), s.recv(9), sender()


@case
def a_polled_ring_beside_an_event_loop_leaves_its_sockets_routed():
    poller, ring = select.epoll(), Ring(SQPOLL)
    poller.register(ring.fd, select.EPOLLIN)
    s, c = warm_pair()
    return ring.run((0, 0, -1, 0, None, 0, 0)), bool(warm(s, c))


@case
def a_ring_closes_a_socket():
    s, c = warm_pair()
    return Ring().run((CLOSE, 0, s.detach(), 0, None, 0, 0)), bool(warm(server(), c))


@case("fallback_unheard")
def a_ring_reads_what_was_queued_and_what_follows():
    def observe(s, c):
        ring = Ring()
        for text in b"a", b"", b"b":
            c.send(text)
        got = [ring.receive_from(s) for _ in range(3)]
        c.send(b"c")
        return [(text, port == c.getsockname()[1]) for text, port in got], ring.receive(s.fileno())

    return cold_and_warm(observe)


@case("mixed")
def only_the_socket_that_a_ring_reads_is_left_to_the_kernel():
    ring, (s, c) = Ring(), pair()
    c.send(b"a")
    got = ring.receive(s.fileno())
    warm(server(k=1), client(k=1))
    with open("/proc/net/snmp") as table:
        by_kernel = int([line for line in table if line.startswith("Udp:")][1].split()[1])
    return got, by_kernel == (1 if "LD_PRELOAD" in os.environ else 81)


def queued_by_another_process(host, stays, user=0):
    def send():
        start.wait()
        c = server(host, k=1)
        for number in range(20):
            c.sendto(b"%d" % number, at(host))
        sent.open()
        if stays:
            start.wait()

    if user:
        become(user)
    start, sent = Gate(), Gate()
    sender = child(send)
    with server(host) as s:
        start.open()
        sent.wait()
        stays or sender()
        ring = Ring()
        got = [ring.receive_from(s) for _ in range(20)]
    if stays:
        start.open()
        sender()
    return got


@case("mixed", "root")
def what_a_departed_sender_queued_reaches_the_ring_of_any_user():
    return [queued_by_another_process(LO, False, NOBODY), queued_by_another_process("::1", False)]


@case("mixed")
def what_a_living_sender_queued_reaches_the_ring_of_root():
    return [queued_by_another_process(host, True) for host in (LO, "::1")]


@case("fallback_unheard")
def a_ring_watches_and_libc_reads():
    ring, (s, c), got = Ring(), warm_pair(), []
    for text in b"a", b"b":
        c.send(text)
        got += [ring.run((POLL_ADD, 0, s.fileno(), 0, None, 0, select.POLLIN))[0] & select.POLLIN, s.recv(9)]
    return got


@case("fallback_unheard")
def a_ring_reads_a_registered_file():
    ring, (s, c) = Ring(), warm_pair()
    assert call("syscall", REGISTER, ring.fd, REGISTER_FILES, struct.pack("i", s.fileno()), 1) == 0
    return [(c.send(text), ring.receive(0, FIXED_FILE)) for text in (b"a", b"b")]


@case("fallback_unheard")
def a_polled_ring_reads():
    ring, (s, c) = Ring(SQPOLL), warm_pair()
    return [(c.send(text), ring.receive(s.fileno())) for text in (b"a", b"b")]


@case("mixed")
def a_ring_sends_and_libc_reads_the_answer():
    s, c = warm_pair()
    sent = Ring().run((SEND, 0, c.fileno(), 0, ctypes.create_string_buffer(b"a"), 1, socket.MSG_DONTWAIT))
    s.sendto(*s.recvfrom(9))
    return sent, c.recv(9)


main()
