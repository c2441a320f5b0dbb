"""The library lives on what the program leaves: descriptors and address space."""

import contextlib
import ctypes
import mmap
import os
import resource
import socket
import struct

from suite import Gate, case, main, open_descriptors, proc_status, until, warm
from udp_probe import ANY, at, attempt, child, client, echo, server, udp

MIB = 1 << 20


def limit(kind, soft, hard=None):
    resource.setrlimit(kind, (soft, hard or soft))


def files_left():
    files = []
    with contextlib.suppress(OSError):
        while True:
            files.append(os.open("/dev/null", os.O_RDONLY))
    for fd in files:
        os.close(fd)
    return len(files)


def inboxes():
    with open("/proc/self/maps") as maps:
        return len({line.split()[4] for line in maps if "keelgram-inbox" in line})


@case("fallback_resources", "KEELGRAM_LOG=off")
def sockets_fill_a_hard_limit_and_all_of_them_work():
    def run(hard):
        limit(resource.RLIMIT_NOFILE, hard)
        count = hard - 12 - max(16, hard // 64)
        held = [server(k=k) for k in range(min(count, 1000))]
        held += [udp() for _ in range(count - len(held))]
        for k in 0, min(count - 1, 999):
            with client(k=k) as c:
                warm(held[k], c)

    results = [child(run, hard)() for hard in (256, 1024, 2500, 4096)]
    assert results == ["ok"] * 4, results
    limit(resource.RLIMIT_NOFILE, 64)
    held = [server(k=k) for k in range(20)]
    warm(held[0], client())
    udp().sendto(b"a", at())


@case
def room_above_the_soft_limit_keeps_every_socket_routed():
    limit(resource.RLIMIT_NOFILE, 256, 2048)
    held = [server(k=k) for k in range(220)]
    assert files_left() >= 256 - 220 - 3 - 16
    warm(held[-1], client(k=219))
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (256, 2048)


def serve_clients(count, prepare, measure):
    """What `measure` finds in a server, before and after it has answered `count` other sockets."""

    def ask():
        ready.wait()
        clients = [client() for _ in range(count)]
        for c in clients:
            for _ in range(5):
                c.send(b"a")
                c.recv(9)
        ready.wait()

    ready = Gate()
    asker = child(ask)
    prepare()
    s = server(ANY)
    before = measure()
    ready.open()
    for _ in range(5 * count):
        echo(s)
    after = measure()
    ready.open()
    assert asker() == "ok"
    return before, after


@case
def clients_take_no_descriptors_that_a_server_may_need():
    _, left = serve_clients(300, lambda: limit(resource.RLIMIT_NOFILE, 1024), files_left)
    # Three standard streams, the socket, and this case's own pipes.
    assert left >= 1024 - 7 - 16, (left, open_descriptors())


@case
def a_low_limit_leaves_room_for_the_inboxes_of_a_few_clients():
    before, after = serve_clients(3, lambda: limit(resource.RLIMIT_NOFILE, 1024), inboxes)
    assert after - before == 3


@case("mixed", "KEELGRAM_LINKS=tcp")
def under_a_low_limit_the_first_query_opens_the_links():
    def tcp_states():
        with open("/proc/net/tcp") as table:
            return {line.split()[3] for line in list(table)[1:]}

    established = "01"
    before, after = serve_clients(1, lambda: limit(resource.RLIMIT_NOFILE, 1024), tcp_states)
    assert not before and established in after, (before, after)


@case
def an_idle_client_costs_a_server_little():
    def measure():
        return inboxes(), proc_status("VmSize"), proc_status("RssShmem")

    before, after = serve_clients(100, lambda: None, measure)
    mapped, address_space, memory = (late - early for early, late in zip(before, after, strict=True))
    arena = 64 << 10  # the background thread's, which may come late
    assert mapped > 50 and address_space < mapped * 1500 + arena and memory < mapped * 32, (before, after)


@case
def clients_leave_a_server_its_address_space():
    def allocate():
        mmap.mmap(-1, 590 * MIB).close()

    serve_clients(200, lambda: limit(resource.RLIMIT_AS, (proc_status("VmSize") << 10) + 800 * MIB), allocate)


@case("mixed", "KEELGRAM_LOG=off")
def sockets_leave_a_program_its_address_space():
    limit(resource.RLIMIT_AS, (proc_status("VmSize") << 10) + 800 * MIB)
    held = [server(k=k) for k in range(20)]
    assert 1 <= inboxes() <= 4
    mmap.mmap(-1, 590 * MIB)
    warm(held[-1], client(k=19))


@case
def a_limit_set_after_the_sockets_is_all_the_programs():
    def execute():
        os.execv("/bin/sh", ["sh", "-c", f'[ "$(ulimit -Hv)" = {most >> 10} ]'])

    most = (proc_status("VmSize") << 10) + 100 * MIB
    s, c = warm(server(), client())
    limit(resource.RLIMIT_AS, most)
    mmap.mmap(-1, 90 * MIB).close()
    assert attempt(mmap.mmap, -1, 200 * MIB) == "ENOMEM"
    assert resource.getrlimit(resource.RLIMIT_AS) == (most, most)
    assert resource.prlimit(os.getpid(), resource.RLIMIT_AS, (most - MIB, most)) == (most, most)
    assert resource.prlimit(0, resource.RLIMIT_AS) == (most - MIB, most)
    assert child(execute)() == ""
    warm(s, c)


@case("mixed", "root", "KEELGRAM_LINKS=tcp")
def a_queue_deepened_for_a_crowd_shows_the_programs_size():
    so_rcvbufforce, so_meminfo = 33, 55

    def shown(s):
        memory = struct.unpack("2i", s.getsockopt(socket.SOL_SOCKET, so_meminfo, 8))
        return {s.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF), memory[1]}

    def in_kernel(s):
        size, length = ctypes.c_int(), ctypes.c_int(4)
        unhooked = ctypes.CDLL("libc.so.6").getsockopt
        unhooked(s.fileno(), socket.SOL_SOCKET, socket.SO_RCVBUF, ctypes.byref(size), ctypes.byref(length))
        return size.value

    def ask():
        crowd.wait()
        c = client()
        for _ in range(20):
            c.send(b"a")
            c.recv(9)

    crowd = Gate()
    askers = [child(ask) for _ in range(12)]
    s, resized = server(), server(k=1)
    own = in_kernel(s)
    for _ in askers:
        crowd.open()
    for _ in range(20 * len(askers)):
        echo(s)
    deep = until(lambda: in_kernel(resized) > own and in_kernel(resized))
    assert shown(s) == {own} and child(lambda: shown(s) == {own})() == "True"
    resized.setsockopt(socket.SOL_SOCKET, so_rcvbufforce, deep // 2)
    until(lambda: in_kernel(s) == own)
    assert shown(resized) == {deep}
    assert all(asker() == "ok" for asker in askers)


@case("KEELGRAM_INBOX_SIZE=8M")
def a_backlog_outgrows_the_part_of_an_inbox_that_a_sender_first_maps():
    def send():
        ready.wait()
        c = client()
        for _ in range(5):
            c.send(b"a")
            c.recv(9)
        for number in range(100):
            c.send(bytes([number]) * 60000)

    ready = Gate()
    sender, s = child(send), server()
    ready.open()
    for _ in range(5):
        echo(s)
    assert sender() == "ok"
    assert all(s.recv(65535) == bytes([number]) * 60000 for number in range(100))


main()
