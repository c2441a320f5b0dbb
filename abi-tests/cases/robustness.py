"""Shortages, kills, stops and corruption: nothing hangs, and nothing arrives twice or damaged."""

import ctypes
import itertools
import mmap
import os
import random
import resource
import select
import signal
import socket
import struct
import time

from suite import (NOBODY, Gate, become, case, drain, kill, library_files, main, open_descriptors, proc_status,
                   set_limit, until, warm, warm_pair)
from af_rds_probe import AF_RDS, bind, call, recv, sendto
from udp_probe import LO, attempt, child, client, echo, pair, polled, server, set_timeout

NEVER = "KEELGRAM_STALL_TIMEOUT=never"
# Sessions on one host. Their discovery goes through kernel UDP.
SESSIONS = "KEELGRAM_LINKS=tcp", "mixed"
PATIENT = "KEELGRAM_DISCOVERY_TIMEOUT=20s"  # on a busy machine too, nothing falls back
HEADER = struct.Struct("II")  # sender, number
rng = random.Random(1)


def message(sender, number):
    return HEADER.pack(sender, number) * (1, 9, 200, 7000)[number % 4]


def parse(data):
    sender, number = HEADER.unpack_from(data)
    assert data == message(sender, number), "damaged"
    return sender, number


def shared_counts(length):
    return memoryview(mmap.mmap(-1, 4 * length)).cast("I")


def through_kernel(counter="InDatagrams"):
    """The datagrams that have been read from kernel UDP on this host, or another of its counts."""
    with open("/proc/net/snmp") as table:
        names, values = (line.split() for line in table if line.startswith("Udp:"))
    return int(values[names.index(counter)])


def udp_and_rds_work():
    """UDP has the kernel to fall back on. RDS may refuse, but what it accepts must arrive."""
    s, c = pair()
    with s, c:
        warm(s, c)
    fd = call("socket", AF_RDS, socket.SOCK_SEQPACKET, 0)
    if isinstance(fd, int) and bind(fd, (LO, 4000)) == 0:
        for _ in range(5):
            assert sendto(fd, b"a", (LO, 4000)) != 1 or recv(fd) == b"a"


@case("mixed")
def with_each_small_number_of_descriptors_to_spare():
    def run(spare):
        set_limit(max(open_descriptors()) + 1 + spare)
        udp_and_rds_work()

    assert [child(run, spare)() for spare in range(2, 24)] == ["ok"] * 22


@case("mixed")
def with_little_address_space_to_spare():
    def run(mebibytes):
        set_limit((proc_status("VmSize") << 10) + (mebibytes << 20), resource.RLIMIT_AS)
        udp_and_rds_work()

    amounts = (1, 2, 4, 16, 36, 48, 70, 100, 140)
    assert [child(run, amount)() for amount in amounts] == ["ok"] * len(amounts)


@case(*SESSIONS, "KEELGRAM_LOG=off")
def with_few_descriptors_to_spare_for_sessions():
    with_each_small_number_of_descriptors_to_spare()


@case(*SESSIONS, "KEELGRAM_LOG=off")
def with_little_address_space_to_spare_for_sessions():
    with_little_address_space_to_spare()


@case(NEVER, PATIENT, *SESSIONS)
def a_session_goes_on_when_the_address_space_is_used_up():
    (s, c), payload, room = warm_pair(), bytes(60000), bytearray(60000)
    # Past the hook, which would make room for the library.
    limits = struct.pack("Qq", proc_status("VmSize") << 10, resource.getrlimit(resource.RLIMIT_AS)[1])
    assert ctypes.CDLL("libc.so.6").setrlimit(resource.RLIMIT_AS, limits) == 0
    for _ in range(3):
        sent = sum(attempt(c.send, payload, socket.MSG_DONTWAIT) != "EAGAIN" for _ in range(100))
        assert sent > 8 and all(s.recv_into(room) == len(payload) for _ in range(sent))
    set_limit(1 << 46, resource.RLIMIT_AS)
    assert through_kernel() < 40


@case("mixed")
def with_no_file_size_allowed():
    """Memory files obey this limit too, and exceeding it raises a fatal signal."""

    def run():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        set_limit(0, resource.RLIMIT_FSIZE)
        udp_and_rds_work()

    assert child(run)() == "ok"


def without_threads():
    become(NOBODY)
    set_limit(0, resource.RLIMIT_NPROC)
    udp_and_rds_work()


@case("root")
def with_no_thread_allowed():
    assert child(without_threads)() == "ok"


@case("root", *SESSIONS)
def with_no_thread_allowed_for_sessions():
    assert child(without_threads)() == "ok"


def send_for_ever(sender, completed):
    c = client()
    for number in range(2**32):
        c.send(message(sender, number))
        completed[sender] = number + 1


def receive_for(seconds, s, arrived):
    """Reads for a while, and checks that each sender's numbers go on without a gap."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if (data := attempt(s.recv, 65535)) != "EAGAIN":
            sender, number = parse(data)
            assert number == arrived[sender], (sender, number, arrived[sender])
            arrived[sender] += 1


@case(NEVER)
def senders_killed_at_random_points():
    s, completed, arrived = server(), shared_counts(200), [0] * 200
    set_timeout(s, 0.001)
    for first in range(0, 200, 2):
        senders = [child(send_for_ever, sender, completed) for sender in (first, first + 1)]
        receive_for(rng.uniform(0, 0.02), s, arrived)
        for sender in senders:
            kill(sender)
    # A send that had returned must arrive, and the one under way may.
    until(lambda: receive_for(0.05, s, arrived) or all(0 <= arrived[n] - completed[n] <= 1 for n in range(200)))
    assert sum(arrived) > 1000
    assert drain(s) == []


@case(NEVER, PATIENT, *SESSIONS, "KEELGRAM_LOG=off")
def senders_killed_and_stopped_at_random_points_of_their_sessions():
    """What a killed sender had queued dies with it, but what arrives has no gap and no repeat."""
    s, completed, arrived = server(), shared_counts(61), [0] * 61
    set_timeout(s, 0.001)
    steady = child(send_for_ever, 60, completed)
    # Every child holds the server's socket, so a later one could come to serve this flow, and be stopped.
    until(lambda: receive_for(0.002, s, arrived) or arrived[60] > 0)
    for number in range(60):
        sender = child(send_for_ever, number, completed)
        receive_for(rng.uniform(0, 0.03), s, arrived)
        os.kill(sender.pid, signal.SIGSTOP)
        goal = arrived[60] + 10
        until(lambda goal=goal: receive_for(0.002, s, arrived) or arrived[60] >= goal)
        kill(sender)
    kill(steady)
    assert sum(arrived) > 2 * through_kernel()


@case(NEVER)
def a_stopped_sender_holds_up_no_other():
    s, completed, arrived = server(), shared_counts(2), [0, 0]
    set_timeout(s, 0.001)
    senders = [child(send_for_ever, sender, completed) for sender in (0, 1)]
    for turn in range(60):
        stopped, running = senders[turn % 2].pid, 1 - turn % 2
        receive_for(rng.uniform(0, 0.003), s, arrived)
        os.kill(stopped, signal.SIGSTOP)
        os.waitpid(stopped, os.WUNTRACED)
        goal = completed[running] + 10
        while arrived[running] < goal:
            receive_for(0.001, s, arrived)
        os.kill(stopped, signal.SIGCONT)


@case(NEVER)
def receivers_killed_and_stopped_at_random_points():
    def receive():
        while True:
            times_seen[parse(s.recv(65535))[1]] += 1

    s, completed, times_seen = server(), shared_counts(1), shared_counts(1 << 24)
    sender, receivers, kills = child(send_for_ever, 0, completed), [child(receive), child(receive)], 60
    for _ in range(kills):
        time.sleep(rng.uniform(0, 0.005))
        victim = receivers.pop(0)
        os.kill(victim.pid, signal.SIGSTOP)
        # The other goes on meanwhile.
        goal = completed[0] + 200
        until(lambda goal=goal: completed[0] >= goal)
        os.kill(victim.pid, signal.SIGKILL)
        assert victim() == "status -9"
        receivers.append(child(receive))
    kill(sender)
    until(lambda: polled(s, 0) == "none")
    time.sleep(0.2)
    counts = times_seen[: completed[0]].tolist()
    assert max(counts) == 1, "a datagram arrived twice"
    # Linux too loses the datagram that a killed reader had just taken.
    assert counts.count(0) <= kills, counts.count(0)


@case(NEVER, "mixed")
def a_blocked_sender_outlives_its_killed_receiver():
    """Linux closes a dying process's door before its socket, which for that moment is a plain one."""
    gate, completed = Gate(), shared_counts(1)

    def receive():
        s = server()
        gate.open()
        for _ in range(100):
            s.recv(9)
        Gate().wait()

    receiver = child(receive)
    gate.wait()
    sender = child(send_for_ever, 0, completed)
    until(lambda: (before := completed[0]) > 100 and not time.sleep(0.2) and completed[0] == before)
    assert through_kernel("OutDatagrams") == 0
    kill(receiver)
    assert sender() == "ECONNREFUSED"


def scribble(path):
    with open(path, "r+b", buffering=0) as file:
        assert attempt(file.truncate, 0) == "EPERM", "a shorter file would crash whoever maps it"
        # Every page that has been used, and most often the first, where the indices are.
        pages, offset = [0] * 8, 0
        while isinstance(offset := attempt(os.lseek, file.fileno(), offset, os.SEEK_DATA), int):
            pages.append(offset)
            offset += mmap.PAGESIZE
        for _ in range(rng.choice([1, 10, 200])):
            word = rng.choice([rng.randbytes(8), b"\xff" * 8, bytes(8), rng.randbytes(1), rng.randbytes(512)])
            os.pwrite(file.fileno(), word, rng.choice(pages) + 8 * rng.randrange(128))


@case("mixed", "KEELGRAM_LOG=off")
def a_corrupted_inbox_harms_no_other_socket():
    def run(seed):
        rng.seed(seed)
        s = server()
        (inbox,) = library_files("inbox")
        c, ep = warm(s, client())[1], select.epoll()
        ep.register(s, select.EPOLLIN)
        for number in range(20):
            c.send(message(0, number))
        scribble(inbox)
        for number in range(50):
            attempt(c.send, message(0, number), socket.MSG_DONTWAIT)
            attempt(s.recvmsg, 65535, 999, socket.MSG_DONTWAIT | rng.choice([0, socket.MSG_PEEK]))
            attempt(s.sendto, b"a", socket.MSG_DONTWAIT, c.getsockname())
            polled(s, 0)
            ep.poll(0)
        s.close()
        warm_pair()

    failures = {seed: result for seed in range(60) if (result := child(run, seed)()) != "ok"}
    assert not failures, failures


@case("mixed", "KEELGRAM_LOG=off")
def a_corrupted_inbox_leaves_its_socket_to_the_kernel():
    def ask():
        c = client()
        set_timeout(c, 0.05)
        while True:
            c.send(b"a")
            attempt(c.recv, 9)

    s = server()
    (inbox,) = library_files("inbox")
    asker = child(ask)
    for _ in range(100):
        echo(s)
    assert through_kernel() == 0
    with open(inbox, "r+b", buffering=0) as file:
        file.write(b"no inbox")
    until(lambda: echo(s) or through_kernel() > 20)
    os.kill(asker.pid, signal.SIGKILL)
    assert asker() == "status -9"


@case(NEVER)
def soak():
    return churn_and_kill(survives_its_sender=True)


@case(NEVER, PATIENT, *SESSIONS, "KEELGRAM_LOG=off", "KEELGRAM_IDLE_TIMEOUT=500ms")
def soak_of_sessions():
    return churn_and_kill(survives_its_sender=False)


def churn_and_kill(survives_its_sender):
    """Socket churn and killed senders for ABI_SOAK_SECONDS keep descriptors and memory flat."""

    def churn(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            signal.alarm(60)
            number = next(rounds) % len(arrived)
            completed[number] = arrived[number] = 0
            sender = child(send_for_ever, number, completed)
            with server(k=1) as brief, client(k=1) as asker:
                ep.register(brief, select.EPOLLIN)
                warm(brief, asker)
                for _ in range(5):
                    with client(k=1) as once:
                        once.send(b"a")
                        ep.poll()
                        brief.sendto(*brief.recvfrom(9))
            receive_for(rng.uniform(0, 0.01), s, arrived)
            kill(sender)
            until(lambda: receive_for(0.002, s, arrived) or polled(s, 0) == "none")
            assert arrived[number] >= completed[number] or not survives_its_sender
        return len(open_descriptors()), proc_status("Threads"), proc_status("RssAnon"), proc_status("RssShmem")

    s, ep, completed, arrived = server(), select.epoll(), shared_counts(256), [0] * 256
    rounds = itertools.count()
    set_timeout(s, 0.001)
    seconds = int(os.environ["ABI_SOAK_SECONDS"])
    early, late = churn(seconds / 3), churn(seconds * 2 / 3)
    # Descriptors, threads, private KiB, and shared KiB, which may grow to one whole inbox.
    for before, after, slack in zip(early, late, (8, 1, 1024, 34_000), strict=True):
        assert after - before <= slack, (early, late)
    return dict(rounds=next(rounds), early=early, late=late)


main()
