"""What must not be lost is not, and what is lost is counted under its reason and shown to the program."""

import ctypes
import errno
import os
import re
import resource
import select
import signal
import socket
import struct
import subprocess
import time

from suite import CASES, NOBODY, PATIENCE, Gate, become, case, drain, main, until
from udp_probe import LO, at, attempt, child, client, server, udp

NEVER = "KEELGRAM_STALL_TIMEOUT=never"  # so a send that waits when it should not waits for ever
AN_HOUR = "KEELGRAM_STALL_TIMEOUT=1h"  # the same, where `never` would forbid the loss
SESSIONS = "KEELGRAM_LINKS=tcp", "mixed"
SO_SNDBUFFORCE, SO_RXQ_OVFL, SO_MEMINFO = 32, 40, 55
SIZE = 8000
FAR_TOO_MANY = 5000  # 40 MB


def numbered(number, size=SIZE):
    return struct.pack("I", number).ljust(size)


def number_of(datagram):
    return struct.unpack_from("I", datagram)[0]


def on_each_link(*words):
    """Registers a case three times. Its argument starts a function in a sending process."""

    def register(function):
        for link, user, more in ("inbox", None, ()), ("door", NOBODY, ("root",)), ("session", None, SESSIONS):
            def sender(send, *sockets, user=user):
                def run():
                    for each in sockets:
                        each.close()
                    if user:
                        become(user)
                    return send()

                return child(run)

            CASES[f"{function.__name__}_by_{link}"] = lambda sender=sender: function(sender), [*words, *more]

    return register


def listened_to(*options, k=0):
    """A server whose reads the library has seen, so that senders do not step aside."""
    s = server(LO, *options, k=k)
    assert drain(s) == []
    return s


def greet(c, k=0):
    """Returns once the way to a server that calls `answer_greeting` is open."""
    for _ in range(3):
        c.sendto(b"hello", at(k=k))
        c.recv(9)


def answer_greeting(s):
    for _ in range(3):
        s.sendto(*s.recvfrom(9))


@on_each_link()
def a_steady_slow_reader_loses_nothing(sender):
    def flood():
        c = client()
        for number in range(FAR_TOO_MANY):
            c.send(numbered(number, 1000))

    s = listened_to()
    done = sender(flood, s)
    s.settimeout(PATIENCE)
    for number in range(FAR_TOO_MANY):
        assert number_of(s.recv(SIZE)) == number
        # Far less than half of the queue in one stall timeout.
        time.sleep(0.05 if number < 60 else 0)
    assert done() == "ok"


def send_to_self():
    s = listened_to()
    for _ in range(3):
        for number in range(FAR_TOO_MANY):
            s.sendto(numbered(number), at())
        kept = []
        while select.select([s], [], [], 0.2)[0]:
            kept.append(number_of(s.recv(SIZE)))
        assert kept == sorted(set(kept)) and kept[:100] == list(range(100)), kept


@case(AN_HOUR, "lost_own_socket")
def a_thread_never_waits_for_its_own_socket():
    send_to_self()


@case(AN_HOUR, "lost_own_socket", *SESSIONS)
def a_thread_never_waits_for_its_own_socket_by_session():
    send_to_self()


def publish_past_a_stuck_subscriber(sender):
    """From port 47002, to a stuck 47000 and a healthy 47001."""

    def publish():
        c = server(k=2)
        greet(c, 0), greet(c, 1)
        for number in range(FAR_TOO_MANY):
            for k in 0, 1:
                c.sendto(numbered(number), at(k=k))
            if number % 20 == 0:
                c.recv(9)  # the healthy one is never far behind

    stuck, healthy = listened_to(), listened_to(k=1)
    done = sender(publish, stuck, healthy)
    answer_greeting(stuck), answer_greeting(healthy)
    for number in range(FAR_TOO_MANY):
        datagram, publisher = healthy.recvfrom(SIZE)
        assert number_of(datagram) == number
        if number % 20 == 0:
            healthy.sendto(b"more", publisher)
    assert done() == "ok"
    kept = [number_of(datagram) for datagram in drain(stuck)]
    assert 20 < len(kept) < FAR_TOO_MANY and kept == sorted(set(kept))


@on_each_link(NEVER, "KEELGRAM_NO_WAIT_PORTS=47000", "lost_no_wait")
def a_send_to_a_no_wait_port_never_waits(sender):
    publish_past_a_stuck_subscriber(sender)


@on_each_link(NEVER, "KEELGRAM_NO_WAIT_PORTS=46000,47002-47009", "lost_no_wait")
def a_send_from_a_no_wait_port_never_waits(sender):
    publish_past_a_stuck_subscriber(sender)


@case(NEVER, "KEELGRAM_NO_WAIT_PORTS=47001")
def other_ports_still_wait():
    def fill():
        c = client()
        return any(attempt(c.send, numbered(n), socket.MSG_DONTWAIT) == "EAGAIN" for n in range(FAR_TOO_MANY))

    s = listened_to()
    assert child(lambda: (s.close(), fill())[1])() == "True"


def see_overflow(sender):
    flooded, drained = Gate(), Gate()

    def flood():
        c = udp()
        greet(c)
        for number in range(FAR_TOO_MANY):
            c.sendto(numbered(number), at())
        flooded.open()
        drained.wait()
        for number in range(FAR_TOO_MANY, FAR_TOO_MANY + 50):
            c.sendto(numbered(number), at())
            time.sleep(0.005)

    s = listened_to((socket.SOL_SOCKET, SO_RXQ_OVFL, 1))
    done = sender(flood, s)
    answer_greeting(s)
    flooded.wait()
    read = 0
    while select.select([s], [], [], 0.3)[0]:
        read += len(drain(s))
    drained.open()
    while True:
        datagram, controls, _, _ = s.recvmsg(SIZE, 99)
        if number_of(datagram) == FAR_TOO_MANY + 49:
            break
        read += 1
    missing = number_of(datagram) - read
    assert missing > 0
    assert controls == [(socket.SOL_SOCKET, SO_RXQ_OVFL, struct.pack("I", missing))], (missing, controls)
    assert done() == "ok"


@on_each_link("KEELGRAM_STALL_TIMEOUT=200ms", "lost_stall_timeout")
def so_rxq_ovfl_shows_what_a_stuck_reader_lost(sender):
    see_overflow(sender)


@on_each_link(NEVER, "KEELGRAM_NO_WAIT_PORTS=47000", "lost_no_wait")
def so_rxq_ovfl_shows_what_a_no_wait_port_lost(sender):
    see_overflow(sender)


@case(NEVER, "KEELGRAM_RECEIVE_MEMORY=4MiB", *SESSIONS)
def full_sockets_do_not_stall_an_empty_one():
    filled = Gate()

    def fill_and_talk():
        for each in empty, *full:
            each.close()
        for k in range(1, 9):
            c = client(k=k)
            c.setblocking(False)
            while select.select([], [c], [], 0.1)[1]:
                attempt(c.send, numbered(0))
        filled.open()
        c = client()
        for number in range(2000):
            c.send(numbered(number))
        signal.pause()

    empty, *full = (listened_to(k=k) for k in range(9))
    child(fill_and_talk)
    filled.wait()
    assert [number_of(empty.recv(SIZE)) for _ in range(2000)] == list(range(2000))
    assert sum(len(drain(each)) for each in full) * SIZE > 2 << 20


def rds_socket(k):
    s = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    s.bind(at(k=k))
    return s


@case("root")
def every_large_rds_message_that_a_stopped_receiver_accepts_arrives():
    size, bound = 1 << 20, Gate()

    def receive():
        s = rds_socket(0)
        bound.open()
        count = 0
        while (message := s.recv(size)) != b"end":
            assert message == numbered(count, size)
            count += 1
        return count

    receiver = child(receive)
    bound.wait()
    os.kill(receiver.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, receiver.pid, os.WSTOPPED)
    c = rds_socket(1)
    c.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, size)
    accepted = 0
    while accepted < 200 and attempt(c.sendto, numbered(accepted, size), socket.MSG_DONTWAIT, at()) == size:
        accepted += 1
    os.kill(receiver.pid, signal.SIGCONT)
    c.sendto(b"end", at())
    assert accepted > 0 and receiver() == str(accepted)


@case("KEELGRAM_LINKS=verbs", "KEELGRAM_LINGER=100ms", "mixed", "lost_")
def an_rds_message_that_no_link_can_carry_is_refused_or_counted():
    bound = Gate()
    child(lambda: (s := rds_socket(0), bound.open(), s.recv(9)))
    bound.wait()
    try:
        rds_socket(1).sendto(b"a", at())
    except OSError as error:
        assert error.errno == errno.EHOSTUNREACH


def slow_down_library_thread():
    """It loses its processor after every system call, until the result is terminated."""
    (helper,) = until(lambda: set(os.listdir("/proc/self/task")) - {str(os.getpid())})
    slowing = ["strace", "-qq", "-o", "/dev/null", "-p", helper, "-e", "inject=all:delay_exit=15000"]
    tracer = subprocess.Popen(slowing, env={"PATH": os.environ["PATH"]})
    until(lambda: f"TracerPid:\t{tracer.pid}\n" in open(f"/proc/self/task/{helper}/status").read())
    return tracer


@case("root")
def two_threads_at_one_door_keep_the_order():
    count = 60

    def trickle():
        s.close()
        become(NOBODY)
        c = client()
        for number in range(count):
            c.send(numbered(number, 64))
            time.sleep(0.01)

    s = listened_to()
    tracer = slow_down_library_thread()
    done, numbers = child(trickle), []
    while len(numbers) < count:
        # The longer pauses leave the door to the library's thread, and then interrupt it.
        time.sleep(0.03 * (1 + len(numbers) % 7))
        numbers += map(number_of, drain(s))
    tracer.terminate()
    assert numbers == list(range(count)) and done() == "ok", numbers


def sleeps():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


@case("root")
def a_non_blocking_send_does_not_sleep_for_a_slow_door():
    count = 30

    def trickle():
        s.close()
        c, slept = client(), 0
        for number in range(count):
            before = sleeps()
            c.send(numbered(number, 64), socket.MSG_DONTWAIT)
            # The first two set things up, for which the kernel itself may sleep.
            slept += sleeps() - before if number > 1 else 0
            time.sleep(0.03)
        return slept

    s = listened_to()
    tracer = slow_down_library_thread()
    assert child(trickle)() == "0"
    tracer.terminate()
    assert [number_of(s.recv(SIZE)) for _ in range(count)] == list(range(count))


def stopped_server(k=0):
    """A process that will read one datagram and return it, once it is continued."""
    bound = Gate()
    receiver = child(lambda: (s := listened_to(k=k), bound.open(), s.recv(9).decode())[2])
    bound.wait()
    os.kill(receiver.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, receiver.pid, os.WSTOPPED)
    return receiver


@case("KEELGRAM_FALLBACK=off", "KEELGRAM_DISCOVERY_TIMEOUT=1h", *SESSIONS)
def a_non_blocking_send_does_not_sleep_for_discovery():
    receiver, c = stopped_server(), client()
    before = sleeps()
    assert c.send(b"early", socket.MSG_DONTWAIT) == 5
    # Starting the library's thread may take a few. Waiting for an answer would take a thousand.
    assert sleeps() - before < 20
    os.kill(receiver.pid, signal.SIGCONT)
    assert receiver() == "early"


@case("KEELGRAM_LINGER=1h", "KEELGRAM_DISCOVERY_TIMEOUT=1h", "lost_exiting", *SESSIONS)
def what_reaches_a_lingering_process_is_counted():
    holdup, exiting = stopped_server(k=1), Gate()

    def linger():
        s = listened_to()
        s.sendto(b"last", at(k=1))
        exiting.open()
        ctypes.CDLL(None).exit(0)

    leaver = child(linger)
    exiting.wait()
    c = udp()
    for _ in range(100):
        c.sendto(b"too late", at())
        time.sleep(0.01)
    os.kill(holdup.pid, signal.SIGCONT)
    assert holdup() == "last" and os.waitpid(leaver.pid, 0)[1] == 0


@case(*SESSIONS)
def a_crowd_deepens_the_kernel_queue_for_a_while():
    def depth():
        """The kernel's own word, since the library hides the change from the program."""
        listing = subprocess.check_output(["ss", "-Huamn", f"sport = :{at()[1]}"], text=True)
        return int(re.search(r",rb(\d+),", listing)[1])

    def shown():
        return struct.unpack_from("II", s.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, 36))[1]

    gates = [Gate() for _ in range(20)]
    crowd = [child(lambda gate=gate: (gate.wait(), client().send(b"a"))[1]) for gate in gates]
    s = listened_to()
    own = shown()
    for gate in gates:
        gate.open()
    assert [s.recv(9) for _ in crowd] == [b"a"] * len(crowd)
    assert depth() > own == shown()
    until(lambda: depth() == own)


main()
