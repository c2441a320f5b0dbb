"""A socket belongs to no one process."""

import os
import select
import socket
import subprocess
import sys
import time

from suite import NOBODY, PATIENCE, Gate, become, case, cold_and_warm, drain, kill, main, set_limit, warm, warm_pair
from udp_probe import (IP_PKTINFO, LO, at, attempt, call, child, client, control, echo, name, pair, polled, python,
                       received, server, set_timeout, udp)

ECHO_TWICE = "import socket, sys; s = socket.socket(fileno=int(sys.argv[1]))\nfor _ in '12': s.sendto(*s.recvfrom(9))"


def replace_workers(s, c, work):
    workers = [child(work, s) for _ in range(3)]
    replies = []
    for number in range(60):
        c.send(b"%d" % number)
        replies.append(int(c.recv(9)))
        if number % 5 == 0:
            kill(workers.pop(0))
            workers.append(child(work, s))
    for worker in workers:
        kill(worker)
    return dict(in_order=replies == list(range(60)), extra=drain(s) + drain(c))


def two_echoes(c, finish):
    """The first datagram was queued before the new holder existed."""
    first = received(c)
    c.send(b"after")
    return first, received(c), finish()


@case
def blocking_workers_are_killed_and_replaced():
    def work(s):
        while True:
            echo(s)

    return replace_workers(*pair(), work)


@case
def epoll_workers_are_killed_and_replaced():
    def work(s):
        s.setblocking(False)
        ep = select.epoll()
        ep.register(s, select.EPOLLIN)
        while ep.poll():
            attempt(echo, s)

    return replace_workers(*pair(), work)


@case
def queue_outlives_a_killed_reader():
    def observe(s, c):
        gate = Gate()
        for word in (b"a", b"b", b"c"):
            c.send(word)
        reader = child(lambda: (s.recv(9), gate.open(), Gate().wait()))
        gate.wait()
        kill(reader)
        c.send(b"d")
        return drain(s)

    return cold_and_warm(observe)


@case("fallback_no_engine")
def child_binds_a_socket_made_before_the_fork():
    """The inbox went with the child, and the parent makes another at its next call."""
    s = udp()
    bound = child(s.bind, at())()
    client().send(b"a")
    return bound, polled(s, PATIENCE), received(s)


@case
def a_parent_that_waits_on_what_its_child_bound_is_routed():
    s = udp()
    bound = child(s.bind, at())(), polled(s, 0)
    client().send(b"a")
    return bound, polled(s, PATIENCE), received(s)


@case
def parent_binds_a_socket_that_the_child_already_holds():
    s, gate = udp(), Gate()
    holder = child(lambda: (gate.wait(), echo(s)))
    s.bind(at())
    c = client()
    c.send(b"a")
    gate.open()
    return received(c), holder()


@case
def a_child_that_closed_the_receiver_keeps_its_place_in_the_order():
    def send_after_the_route_has_aged():
        s.close()
        time.sleep(0.02)
        c.send(b"child")
        gate.open()

    s, c = warm_pair()
    gate = Gate()
    done = child(send_after_the_route_has_aged)
    gate.wait()
    c.send(b"parent")
    return done(), s.recv(9), s.recv(9)


@case
def a_child_that_has_closed_the_socket_is_not_overtaken():
    s, c = pair()
    for _ in range(30):
        child(lambda: (s.close(), c.send(b"child")))()
        c.send(b"parent")
        assert [s.recv(9), s.recv(9)] == [b"child", b"parent"]


@case
def libc_daemon_keeps_the_socket():
    def daemonise():
        s = server()
        gate.open()
        call("daemon", 0, 0)
        echo(s)
        echo(s)

    gate = Gate()
    child(daemonise)
    gate.wait()
    c = client()
    c.send(b"before")
    return two_echoes(c, lambda: None)


@case
def subprocess_passes_the_socket():
    def observe(s, c):
        c.send(b"before")
        holder = subprocess.Popen(python(ECHO_TWICE, s.fileno()), pass_fds=[s.fileno()])
        s.close()
        return two_echoes(c, holder.wait)

    return cold_and_warm(observe)


@case
def subprocess_makes_the_socket_standard_input():
    def observe(s, c):
        c.send(b"before")
        holder = subprocess.Popen(python(ECHO_TWICE, 0), stdin=s)
        s.close()
        return two_echoes(c, holder.wait)

    return cold_and_warm(observe)


@case
def posix_spawn_duplicates_a_close_on_exec_socket():
    def observe(s, c):
        c.send(b"before")
        actions = [(os.POSIX_SPAWN_DUP2, s.fileno(), 0)]
        holder = os.posix_spawn(sys.executable, python(ECHO_TWICE, 0), os.environ, file_actions=actions)
        s.close()
        return two_echoes(c, lambda: os.waitpid(holder, 0)[1])

    return cold_and_warm(observe)


@case
def system_inherits_the_socket():
    def observe(s, c):
        s.set_inheritable(True)
        c.send(b"a")
        c.send(b"b")
        status = os.system(f"dd bs=9 count=1 status=none <&{s.fileno()} >taken")
        with open("taken") as taken:
            return status, taken.read(), drain(s)

    return cold_and_warm(observe)


@case
def failed_exec_changes_nothing():
    def observe(s, c):
        c.send(b"before")
        failure = attempt(os.execv, "/no/such/program", ["program"])
        c.send(b"after")
        return failure, drain(s)

    return cold_and_warm(observe)


@case
def close_on_exec_leaves_the_new_program_nothing():
    s, _ = warm_pair()
    s.set_inheritable(True)
    s.set_inheritable(False)
    return subprocess.check_output(["ls", "/proc/self/fd"], close_fds=False).split()


def stranger():
    """A process that has never held a socket, and will echo twice on the one it is sent."""
    ours, theirs = socket.socketpair()
    code = ("import socket, sys; link = socket.socket(fileno=0); link.recv(1)\n"
            "s = socket.socket(fileno=socket.recv_fds(link, 1, 1)[1][0])\nfor _ in '12': s.sendto(*s.recvfrom(9))")
    with theirs:
        return ours, subprocess.Popen(python(code), stdin=theirs)


@case
def scm_rights_to_an_unrelated_process():
    def observe(s, c):
        link, holder = stranger()
        c.send(b"before")
        link.send(b".")
        socket.send_fds(link, [b"."], [s.fileno()])
        s.close()
        return two_echoes(c, holder.wait)

    return cold_and_warm(observe)


@case("mixed")
def scm_rights_from_a_process_that_has_exited():
    link, holder = stranger()
    link.send(b".")

    def hand_over():
        s = server()
        socket.send_fds(link, [b"."], [s.fileno()])

    child(hand_over)()
    c = client()
    c.send(b"first")
    return two_echoes(c, holder.wait)


@case
def scm_rights_back_to_the_same_process():
    def observe(s, c):
        left, right = socket.socketpair()
        c.send(b"before")
        socket.send_fds(left, [b"."], [s.fileno()])
        s.close()
        c.send(b"in flight")
        with socket.socket(fileno=socket.recv_fds(right, 1, 1)[1][0]) as again:
            c.send(b"after")
            return drain(again)

    return cold_and_warm(observe)


@case
def settings_of_one_holder_reach_the_others():
    s, c = warm_pair()
    child(os.set_blocking, s.fileno(), False)()
    out = dict(nonblocking=attempt(os.read, s.fileno(), 9))
    child(lambda: (os.set_blocking(s.fileno(), True), set_timeout(s, 0.05)))()
    out["timeout"] = attempt(os.read, s.fileno(), 9)
    child(s.setsockopt, socket.IPPROTO_IP, IP_PKTINFO, 1)()
    c.send(b"a")
    out["control"] = list(control(s))
    other = server(k=1)
    child(s.connect, at(k=1))()
    c.send(b"filtered")
    other.sendto(b"peer", at())
    out["connected"] = drain(s), s.send(b"b"), received(other)
    child(s.shutdown, socket.SHUT_RDWR)()
    return dict(out, shut=(s.recv(9), attempt(s.send, b"c")))


def confine():
    os.mkdir("jail")
    os.chroot("jail")
    become(NOBODY)


def exchange_with(prepare):
    """Echoes through a child that `prepare` has given a socket."""
    gate = Gate()

    def serve():
        s = prepare()
        gate.open()
        for _ in range(300):
            echo(s)

    peer = child(serve)
    gate.wait()
    c = client()
    faithful = all(c.send(b"%d" % number) and int(c.recv(9)) == number for number in range(300))
    return faithful, peer()


@case("root")
def chroot_and_setuid_after_bind():
    return exchange_with(lambda: (server(), confine())[0])


@case("root")
def chroot_and_setuid_before_bind():
    return exchange_with(lambda: (s := udp(), confine(), s.bind(at()))[0])


@case("root")
def chroot_and_setuid_before_socket():
    return exchange_with(lambda: (confine(), server())[1])


@case("root")
def setuid_in_the_middle_of_a_conversation():
    s, c = warm_pair()
    c.send(b"before")
    confine()
    c.send(b"after")
    return drain(s), name(warm(s, c)[1].getpeername())


@case("root")
def another_users_datagrams_outlive_their_sender():
    def send():
        become(NOBODY)
        sender = server(LO, k=1)
        for number in range(100):
            sender.sendto(b"%d" % number, at())

    s = server()
    at(k=1)
    status = child(send)()
    return status, received(s), [int(word) for word in drain(s)] == list(range(1, 100))


@case("root")
def connecting_keeps_what_another_user_had_sent():
    def send():
        port = s.getsockname()[1]
        s.close()
        become(NOBODY)
        first, second = server(k=1), server(k=2)
        for sender in second, first, second, second:
            sender.sendto(b"a", (LO, port))
        gate.open()
        finished.wait()

    s, gate, finished = udp(), Gate(), Gate()
    listener = server(k=3)
    s.sendto(b"", listener.getsockname())
    done = child(send)
    gate.wait()
    s.connect(at(k=2))
    sources = [s.recvfrom(9)[1] for _ in range(4)]
    finished.open()
    return sources, done()


@case("root")
def answering_many_brief_clients_leaves_room_to_pass_descriptors():
    def answer():
        for _ in range(200):
            _, asker = s.recvfrom(9)
            s.sendto(b"a", asker)
            s.sendto(b"b", asker)
            answered.open()
        finished.wait()

    become(NOBODY)
    set_limit(256)
    s, answered, finished = server(), Gate(), Gate()
    done = child(answer)
    for _ in range(200):
        with client() as c:
            c.send(b"ask")
            answered.wait()
            assert c.recv(9) + c.recv(9) == b"ab"
    ends = socket.socketpair()
    passed = attempt(socket.send_fds, ends[0], [b"a"], [0])
    finished.open()
    return passed, done()


main()
