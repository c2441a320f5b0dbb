"""Readiness, fairness and idleness."""

import fcntl
import os
import resource
import select
import signal
import socket
import subprocess
import time
from select import EPOLLET, EPOLLEXCLUSIVE, EPOLLIN, EPOLLONESHOT, POLLIN

from suite import PATIENCE, Gate, case, cold_and_warm, drain, kill, main, set_limit, until, warm, warm_pair
from udp_probe import (LO, at, attempt, buffer, call, child, client, epoll, epolled, later, polled, python, server,
                       set_timeout, settle, thread, udp)

WAITS = dict(
    recv=lambda s, seconds: (set_timeout(s, seconds), attempt(s.recv, 9, socket.MSG_PEEK) != "EAGAIN")[1],
    poll=lambda s, seconds: polled(s, seconds) == "IN",
    select=lambda s, seconds: select.select([s], [], [], seconds)[0] == [s],
    epoll=lambda s, seconds: epolled(epoll(s), seconds) == "IN",
)


def send_without_the_library(data):
    code = f"import socket; socket.socket(type=2).sendto({data!r}, {at()!r})"
    subprocess.run(python(code), env={}, check=True)


@case
def idle_waits_use_no_cpu():
    s, _ = warm_pair()
    out = {}
    for label, wait in WAITS.items():
        before = resource.getrusage(resource.RUSAGE_SELF)
        ready = wait(s, 0.5)
        after = resource.getrusage(resource.RUSAGE_SELF)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        out[label] = ready, seconds < 0.05, after.ru_nvcsw - before.ru_nvcsw < 10
    return out


@case
def each_wait_begun_before_bind_wakes():
    out = {}
    for label, wait in WAITS.items():
        with udp() as s:
            waiter = thread(wait, s, PATIENCE / 4)
            settle()
            s.bind(at())
            client().send(b"a")
            out[label] = waiter(), drain(s)
    return out


@case("mixed")
def each_wait_wakes_for_a_plain_peer():
    s, _ = warm_pair()
    out = {}
    for label, wait in WAITS.items():
        sender = later(send_without_the_library, b"plain")
        out[label] = wait(s, PATIENCE), s.recv(9), sender()
    return out


@case
def each_wait_wakes_for_another_process():
    s, c = warm_pair()
    out = {}
    for label, wait in WAITS.items():
        sender = child(lambda: time.sleep(0.1) or c.send(b"a"))
        out[label] = wait(s, PATIENCE), s.recv(9), sender()
    return out


@case
def every_waiter_wakes():
    s, c = warm_pair()
    waiters = [start(WAITS[kind], s, PATIENCE / 4) for start in (child, thread) for kind in WAITS if kind != "recv"]
    settle()
    c.send(b"a")
    return [str(waiter()) for waiter in waiters]


@case
def no_wake_up_is_lost_at_any_pace():
    """The replies land while the waiter spins, as it goes to sleep, and after."""

    def echo_slowly():
        for number in range(4 * 600):
            data, peer = s.recvfrom(9)
            deadline = time.perf_counter() + number % 150 * 1e-6
            while time.perf_counter() < deadline:
                pass
            s.sendto(data, peer)

    s, c = warm_pair()
    peer = child(echo_slowly)
    woken = [all(c.send(b"a") and wait(c, PATIENCE) and c.recv(9) for _ in range(600)) for wait in WAITS.values()]
    return woken, peer()


@case("mixed")
def kernel_traffic_is_not_starved():
    s, c = warm_pair()
    for _ in range(10):
        c.send(b"routed")
    send_without_the_library(b"plain")
    # The queue of routed datagrams never runs dry.
    return any(c.send(b"routed") and s.recv(9) == b"plain" for _ in range(100_000))


@case
def a_pipe_is_not_starved():
    s, c = warm_pair()
    c.send(b"always ready")
    reader, writer = os.pipe()
    ep, poller = epoll(s), select.poll()
    ep.register(reader, EPOLLIN)
    for fd in (s, reader):
        poller.register(fd, POLLIN)
    out = {}
    for label, ready in dict(poll=lambda: dict(poller.poll()), epoll=lambda: dict(ep.poll(-1, 1)),
                             select=lambda: select.select([s, reader], [], [])[0]).items():
        for _ in range(1000):
            ready()
        writing = child(os.write, writer, b"a")
        writing()
        out[label] = any(reader in ready() for _ in range(100_000)), os.read(reader, 9)
    return out


@case
def ready_sockets_take_turns():
    servers, ep = [server(k=k) for k in range(5)], select.epoll()
    for k, s in enumerate(servers):
        warm(s, client(k=k))[1].send(b"a")
        ep.register(s, EPOLLIN)
    return len({ep.poll(2, 1)[0][0] for _ in range(10)}), len(ep.poll(2, 5))


@case
def one_active_socket_among_many():
    set_limit(4096)
    servers, ep, c = [server(k=k) for k in range(300)], select.epoll(), udp()
    for s in servers:
        ep.register(s, EPOLLIN)
    return all(c.sendto(b"a", at(k=k)) and ep.poll(PATIENCE) == [(servers[k].fileno(), EPOLLIN)] and servers[k].recv(9)
               for k in (*range(0, 300, 7), *[5] * 100))


@case
def exclusive_wakes_one_of_many():
    def wait():
        ep = epoll(s, EPOLLIN | EPOLLEXCLUSIVE)
        gate.open()
        while ep.poll():
            for data in drain(s):
                s.sendto(data, c.getsockname())

    (s, c), gate = warm_pair(), Gate()
    workers = [child(wait) for _ in range(4)]
    for _ in workers:
        gate.wait()
    faithful = all(c.send(b"%d" % number) and int(c.recv(9)) == number for number in range(200))
    for worker in workers:
        kill(worker)
    ep = epoll(s, EPOLLIN | EPOLLEXCLUSIVE)
    return faithful, attempt(ep.modify, s, EPOLLIN), attempt(epoll, s, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT)


@case
def every_epoll_gets_every_edge():
    def observe(s, c):
        copy = s.dup()
        epolls = [epoll(fd, EPOLLIN | EPOLLET) for fd in (s, s, copy)]
        with copy:
            return [(c.send(b"a"), [(epolled(ep), epolled(ep, 0)) for ep in epolls]) for _ in range(3)]

    return cold_and_warm(observe)


@case
def one_shot_goes_to_one_thread():
    s, c = warm_pair()
    ep = epoll(s, EPOLLIN | EPOLLONESHOT)
    waiters = [thread(epolled, ep, 1) for _ in range(3)]
    c.send(b"a")
    c.send(b"b")
    return sorted(waiter() for waiter in waiters)


@case
def an_edge_or_a_one_shot_goes_to_one_process():
    s, c = warm_pair()
    out = []
    for kind in (EPOLLET, EPOLLONESHOT):
        with epoll(s, EPOLLIN | kind) as ep:
            c.send(b"a")
            out += [child(epolled, ep)(), epolled(ep, 0)]
            ep.modify(s, EPOLLIN | kind)
            out += [epolled(ep), child(epolled, ep, 0)(), drain(s)]
    return out


@case
def adding_a_ready_socket_wakes_a_waiting_epoll():
    def observe(s, c):
        c.send(b"a")
        ep = select.epoll()
        later(ep.register, s, EPOLLIN)
        return epolled(ep, PATIENCE)

    return cold_and_warm(observe)


@case
def epolls_nested_three_deep():
    def observe(s, c):
        inner = epoll(s)
        middle = epoll(inner)
        outer = epoll(middle)
        out = []
        for wait in (lambda: epolled(outer, 5), lambda: select.select([outer], [], [], 5)[0] == [outer]):
            later(c.send, b"a")
            out += [wait(), epolled(inner, 0), s.recv(9), epolled(outer, 0)]
        return out

    return cold_and_warm(observe)


@case
def an_epoll_crosses_exec():
    s, c = warm_pair()
    ep = epoll(s)
    c.send(b"a")
    code = f"import select; print(select.epoll.fromfd({ep.fileno()}).poll(5))"
    return subprocess.check_output(python(code), pass_fds=[s.fileno(), ep.fileno()])


@case
def poll_lists_a_socket_twice_beside_bad_entries():
    s, c = warm_pair()
    c.send(b"a")
    entries = buffer(b"".join(fd.to_bytes(4, "little", signed=True) + b"\1\0\xff\xff"
                              for fd in (s.fileno(), -1, 99, s.fileno(), c.fileno())))
    return call("poll", entries, 5, 2000), list(entries.raw[6::8]), attempt(select.select, [s, 99], [], [], 0)


@case
def poll_lists_as_many_sockets_as_the_limit_allows():
    servers, c, poller = [server(k=k) for k in range(20)], client(k=7), select.poll()
    for s in servers:
        poller.register(s, POLLIN)
    set_limit(32)
    idle = poller.poll(0), poller.poll(20)
    later(c.send, b"a")
    return idle, poller.poll(PATIENCE * 1000), servers[7].recv(9)


@case("mixed")
def waits_sleep_and_wake_with_a_hard_limit_of_zero():
    s, c = warm_pair()
    go = Gate()
    senders = (lambda: c.send(b"routed"), lambda: send_without_the_library(b"plain")) * 2
    peer = child(lambda: [(go.wait(), time.sleep(0.3), send()) and 0 for send in senders])
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    before, out = time.process_time(), []
    for wait in ("recv", "recv", "select", "select"):
        go.open()
        out += [WAITS[wait](s, PATIENCE), s.recv(9)]
    return out, time.process_time() - before < 0.2, peer()


@case("mixed")
def a_reader_blocked_before_its_socket_is_routed_wakes():
    listed = server()

    def observe(port, *steps):
        s = udp()
        s.bind((LO, port))
        reader = thread(os.read, fd := os.dup(s.fileno()), 9)
        time.sleep(0.2)

        def send():
            time.sleep(0.02)
            return s.sendto(b"a", at()), listed.recv(9)

        actions = dict(send=send, fork=lambda: child(send)(), close=lambda: os.close(fd))
        return [actions[step]() for step in steps], listed.sendto(b"reply", (LO, port)), reader()

    return [observe(5000, "send", "fork"), observe(5001, "send", "close", "send"), observe(5002, "close", "send")]


@case
def closing_under_a_blocked_reader():
    """The blocked call keeps the socket alive."""
    s, c = warm_pair()
    reader = thread(os.read, fd := s.detach(), 9)
    time.sleep(0.5)
    os.close(fd)
    c.send(b"a")
    return reader(), attempt(udp().bind, at())


@case
def sigio():
    def observe(s, c):
        signals = []
        signal.signal(signal.SIGIO, lambda *_: signals.append(drain(s)))
        fcntl.fcntl(s, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(s, fcntl.F_SETFL, os.O_ASYNC)
        for count, word in enumerate((b"a", b"b", b"c"), 1):
            child(c.send, word)()
            until(lambda count=count: sum(map(len, signals)) == count)
        return [word for batch in signals for word in batch]

    return cold_and_warm(observe)


@case
def a_receive_hears_a_socket_that_another_thread_was_waiting_on():
    def reply():
        _, asker = s.recvfrom(9)
        left.wait()
        s.sendto(b"reply", asker)

    s, left = server(), Gate()
    done = child(reply)
    c = udp()
    c.bind((LO, 5000))
    waiter = thread(lambda: (select.select([c], [], [], 0.5), left.open()))
    time.sleep(0.1)
    c.sendto(b"ask", at())
    return c.recv(9), waiter() and done()


@case
def an_epoll_of_unrouted_sockets_crosses_exec():
    s = udp()
    s.bind((LO, 5000))
    ep = epoll(s)
    code = f"import select; e = select.epoll.fromfd({ep.fileno()}); e.modify({s.fileno()}, 4); print(e.poll(5))"
    return subprocess.check_output(python(code), pass_fds=[s.fileno(), ep.fileno()])


@case
def select_up_to_the_limit_sees_a_high_descriptor():
    limit, (s, c) = set_limit(4096), warm_pair()
    reader, writer = os.pipe()
    os.write(writer, b"a")
    c.send(b"a")
    members = buffer((1 << os.dup2(reader, 1500) | 1 << s.fileno()).to_bytes(limit // 8, "little"))
    return call("select", limit, members, None, None, None), int.from_bytes(members.raw, "little").bit_length()


def select_beside(s, closed):
    members = buffer((1 << closed | 1 << s.fileno()).to_bytes(128, "little"))
    return call("select", closed + 1, members, None, None, None), hex(int.from_bytes(members.raw, "little"))


@case
def select_overlooks_closed_descriptors_past_the_table():
    """Linux's table has 64 places in a new child, and grows to hold whatever was ever open."""
    s, c = warm_pair()
    c.send(b"a")
    reader, writer = os.pipe()
    os.write(writer, b"a")

    def observe(close):
        opened = [os.open("/dev/null", os.O_RDONLY) for _ in range(70 if close else 0)]
        for fd in opened:
            close(fd)
        return [select_beside(ready, closed) for ready in (s, open(reader)) for closed in (60, 99, 200, 1000)]

    return [child(observe, close)() for close in (None, os.close, lambda fd: os.closerange(fd, fd + 1))]


@case
def select_knows_the_table_that_exec_left():
    code = """if True:
        import select, socket
        s = socket.socket(type=socket.SOCK_DGRAM)
        s.bind(("127.0.0.1", 47000))
        for closed in (60, 99, 200, 300):
            try:
                print(len(select.select([s, closed], [], [], 0)[0]))
            except OSError as error:
                print(error.errno)
    """
    with open("/dev/null") as file:
        small = subprocess.check_output(python(code))
        os.dup2(file.fileno(), 150, inheritable=False)
        return small, subprocess.check_output(python(code))


main()
