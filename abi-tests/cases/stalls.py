"""A slow reader loses nothing, and a stuck reader delays a sender once."""

import itertools
import resource
import select
import signal
import socket
import struct
import time
from select import EPOLLET, EPOLLOUT, POLLOUT

from suite import NOBODY, PATIENCE, become, case, drain, main, until, warm_pair
from udp_probe import alarms, at, attempt, call, child, client, epoll, epolled, later, pair, polled, server, thread

NEVER = "KEELGRAM_STALL_TIMEOUT=never"
SIZE = 8000
FAR_TOO_MANY = 8000  # 64 MB


def numbered(number):
    return struct.pack("I", number).ljust(SIZE)


def fill(c):
    """Sends until the port stalls, and returns how many datagrams were accepted."""
    for number in range(FAR_TOO_MANY):
        if attempt(c.send, numbered(number), socket.MSG_DONTWAIT) == "EAGAIN":
            return number
    raise AssertionError("the port never stalled")


def assert_holds(s, count):
    assert drain(s) == [numbered(number) for number in range(count)]


@case(NEVER)
def a_full_socket_refuses_and_loses_nothing():
    for make in (pair, warm_pair):
        s, c = make()
        other = server(k=1)
        with s, other:
            accepted = fill(c)
            assert accepted * SIZE >= 100_000, accepted
            assert polled(c, 0, POLLOUT) == "none"
            assert c.sendto(b"a", socket.MSG_DONTWAIT, at(k=1)) == 1 and other.recv(9) == b"a"
            assert_holds(s, accepted)
            assert polled(c, PATIENCE, POLLOUT) == "OUT"


@case(NEVER)
def every_wait_for_room_ends_when_the_reader_drains():
    s, c = warm_pair()
    level, edge = epoll(c, EPOLLOUT), epoll(c, EPOLLOUT | EPOLLET)
    for label, writable in dict(poll=lambda seconds: polled(c, seconds, POLLOUT) == "OUT",
                                select=lambda seconds: select.select([], [c], [], seconds)[1] == [c],
                                level=lambda seconds: epolled(level, seconds) == "OUT",
                                edge=lambda seconds: epolled(edge, seconds) == "OUT").items():
        accepted = fill(c)
        assert not writable(0.05), label
        reader = later(drain, s)
        assert writable(PATIENCE), label
        assert len(reader()) == accepted


@case(NEVER)
def a_wait_on_a_nested_epoll_ends_when_the_reader_drains():
    s, c = warm_pair()
    for events in (EPOLLOUT, EPOLLOUT | EPOLLET):
        with epoll(c, events) as inner, epoll(inner) as outer:
            assert epolled(inner, 0) == "OUT"
            accepted = fill(c)
            assert epolled(inner, 0) == epolled(outer, 0.05) == "none"
            reader = later(drain, s)
            assert epolled(outer, PATIENCE) == "IN"
            assert epolled(inner, 0) == "OUT"
            assert len(reader()) == accepted


@case(NEVER)
def a_blocked_sender_uses_no_cpu_and_resumes():
    s, c = warm_pair()
    accepted = fill(c)
    before = time.process_time()
    sender = thread(c.send, numbered(accepted))
    time.sleep(1)
    assert time.process_time() - before < 0.1
    assert [s.recv(SIZE) for _ in range(accepted + 1)] == [numbered(number) for number in range(accepted + 1)]
    assert sender() == SIZE


@case(NEVER)
def an_event_loop_that_is_refused_for_long_sleeps_once_in_each_short_wait():
    _s, c = warm_pair()
    fill(c)
    time.sleep(0.1)
    with epoll(c, EPOLLOUT) as loop:
        for wait in (lambda: polled(c, 0.005, POLLOUT), lambda: epolled(loop, 0.005)):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            assert [wait() for _ in range(20)] == ["none"] * 20
            sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before
            assert sleeps <= 2 * 20, sleeps


@case(NEVER)
def a_blocked_send_obeys_its_timeout_and_signals():
    s, c = warm_pair()
    accepted = fill(c)
    c.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 50_000))
    assert call("send", c, b"a", 1, 0) == "EAGAIN"
    c.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, bytes(16))
    alarms(restart=False)
    assert call("send", c, b"a", 1, 0) == "EINTR"
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert_holds(s, accepted)


@case(NEVER)
def closing_the_full_socket_releases_its_sender():
    s, c = warm_pair()
    fill(c)
    later(s.close)
    assert attempt(c.send, b"a") in (1, "ECONNREFUSED")


@case("KEELGRAM_STALL_TIMEOUT=500ms")
def a_stuck_reader_delays_once_and_recovers():
    s, c = warm_pair()
    for _ in range(2):
        start = time.monotonic()
        # Waiting for each of these would take an hour.
        assert thread(lambda: all(c.send(numbered(number)) == SIZE for number in range(FAR_TOO_MANY)))() is True
        assert time.monotonic() - start >= 0.45
        kept = drain(s)
        assert 0 < len(kept) < FAR_TOO_MANY
        assert kept == [numbered(number) for number in range(len(kept))]
        c.send(b"heard again")
        assert s.recv(99) == b"heard again"


@case("KEELGRAM_STALL_TIMEOUT=300ms")
def a_nonblocking_sender_is_released_by_the_timeout():
    s, c = warm_pair()
    accepted, *after = thread(
        lambda: (fill(c), polled(c, PATIENCE, POLLOUT), c.send(b"dropped", socket.MSG_DONTWAIT))
    )()
    assert after == ["OUT", 7]
    assert_holds(s, accepted)


@case("KEELGRAM_STALL_TIMEOUT=0")
def a_timeout_of_zero_never_refuses():
    s, c = warm_pair()
    assert all(c.send(numbered(number), socket.MSG_DONTWAIT) == SIZE for number in range(FAR_TOO_MANY))
    assert 0 < len(drain(s)) < FAR_TOO_MANY


@case(NEVER)
def empty_datagrams_stall_too():
    s, c = warm_pair()
    accepted = next(n for n in itertools.count() if attempt(c.send, b"", socket.MSG_DONTWAIT) == "EAGAIN")
    assert len(drain(s)) == accepted


def flood_as_another_user(s, count):
    def flood():
        s.close()
        become(NOBODY)
        c = client()
        for number in range(count):
            c.send(numbered(number))

    return child(flood)


@case(NEVER, "root")
def another_users_sender_waits_for_a_paused_reader():
    s, _ = warm_pair()
    done = flood_as_another_user(s, 2000)
    time.sleep(2.5)  # longer than senders give a reader that no hook has seen
    assert all(s.recv(SIZE) == numbered(number) for number in range(2000))
    assert done() == "ok"


@case(NEVER, "root")
def another_users_flood_lets_a_stall_end():
    s, c = warm_pair()
    done = flood_as_another_user(s, FAR_TOO_MANY)
    until(lambda: attempt(c.send, b"", socket.MSG_DONTWAIT) == "EAGAIN")
    read = 0
    while attempt(c.send, b"", socket.MSG_DONTWAIT) == "EAGAIN":
        read += bool(s.recv(SIZE))
        time.sleep(0.0002)  # the flood must outpace the reader
    assert read < FAR_TOO_MANY // 4, read
    while read < FAR_TOO_MANY:
        read += bool(s.recv(SIZE))
    assert done() == "ok"


@case
def a_client_that_is_busy_for_long_gets_its_replies_in_order():
    def reply():
        _, asker = s.recvfrom(9)
        for number in range(25):
            s.sendto(numbered(number), asker)
            time.sleep(0.1)

    s = server()
    done, c = child(reply), client()
    c.send(b"ask")
    assert c.recv(SIZE) == numbered(0) and done() == "ok"
    assert drain(c) == [numbered(number) for number in range(1, 25)]


main()
