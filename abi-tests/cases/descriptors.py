"""Every way to close, copy and number a descriptor."""

import ctypes
import fcntl
import os
import select
import socket

from suite import case, cold_and_warm, drain, main, open_descriptors, set_limit, warm, warm_pair
from udp_probe import SYS, at, attempt, call, child, client, echo, epoll, epolled, libc, pair, polled, server, udp

SYS_CLOSE_RANGE, CLOSE_RANGE_CLOEXEC, EVERYTHING = 436, 4, 2**32 - 1


def survives(sweep):
    """Whether traffic goes on after `sweep` was applied to every descriptor above the sockets."""
    limit = set_limit(4096)

    def observe(s, c):
        c.send(b"before")
        sweep(max(s.fileno(), c.fileno()) + 1, limit)
        c.send(b"after")
        return drain(s), bool(warm(s, c))

    return cold_and_warm(observe)


@case
def close_loop():
    return survives(lambda first, limit: [call("close", fd) for fd in range(first, limit)])


@case
def close_loop_through_syscall():
    return survives(lambda first, limit: [call("syscall", SYS["close"], fd) for fd in range(first, limit)])


@case
def close_what_proc_lists():
    return survives(lambda first, _: [call("close", fd) for fd in open_descriptors() if fd >= first])


@case
def close_range_above_the_sockets():
    return survives(lambda first, _: call("close_range", first, EVERYTHING, 0))


@case
def close_range_through_syscall():
    return survives(lambda first, _: call("syscall", SYS_CLOSE_RANGE, first, EVERYTHING, 0))


@case
def closefrom_above_the_sockets():
    return survives(lambda first, _: call("closefrom", first))


@case
def close_range_only_marks_close_on_exec():
    return survives(lambda *_: call("close_range", 3, EVERYTHING, CLOSE_RANGE_CLOEXEC))


@case
def dup2_onto_every_number_in_use():
    def overwrite(first, _):
        for duplicate in (lambda old, new: call("dup2", old, new), lambda old, new: call("dup3", old, new, 0)):
            reader, writer = os.pipe()
            targets = [fd for fd in open_descriptors() if fd >= first and fd not in (reader, writer)]
            for fd in targets:
                assert duplicate(writer, fd) == fd
                os.write(fd, b"mine")
                assert os.read(reader, 99) == b"mine"
            for fd in (*targets, reader, writer):
                os.close(fd)

    return survives(overwrite)


@case
def numbers_the_program_never_opened_are_not_open():
    limit = set_limit(4096)
    s, c = warm_pair()
    return sorted({str(call("close", fd)) for fd in range(c.fileno() + 1, limit)}), s.fileno()


@case
def the_lowest_free_number_comes_next():
    def lowest():
        os.close(fd := os.open("/dev/null", os.O_RDONLY))
        return fd

    numbers = [lowest()]
    s, c = pair()
    ep = epoll(s)
    numbers += [s.fileno(), c.fileno(), ep.fileno(), lowest()]
    for _ in range(200):
        c.send(b"a")
        ep.poll()
        echo(s)
        c.recv(9)
        numbers.append(lowest())
    s.close()
    return numbers[:5], sorted(set(numbers[5:])), lowest()


@case
def standard_descriptors_closed_before_the_socket():
    def run():
        os.closerange(0, 3)
        s, c = warm_pair()
        return s.fileno(), c.fileno(), udp().fileno(), drain(s), drain(c)

    return child(run)()


@case
def the_highest_possible_number():
    highest = set_limit(2**20) - 1

    def observe(s, c):
        with socket.socket(fileno=os.dup2(s.fileno(), highest)) as high:
            s.close()
            ep = epoll(high)
            c.send(b"a")
            return polled(high), epolled(ep), high.recv(9), polled(high, 0)

    return cold_and_warm(observe)


@case
def a_thousand_descriptors_around_the_sockets():
    limit = set_limit(1024)
    s, c = warm_pair()
    files = [os.open("/dev/null", os.O_RDONLY) for _ in range(limit // 2)]
    return files == list(range(files[0], files[0] + len(files))), bool(warm(s, c))


@case("mixed")
def a_limit_of_sixteen():
    set_limit(16)
    return bool(warm_pair())


@case("mixed")
def the_limit_falls_to_zero_after_bind():
    def observe(s, c):
        set_limit(0)  # as privilege-separated daemons do
        c.send(b"a")
        got = s.recv(9), bool(warm(s, c))
        set_limit(1024)
        return got

    return cold_and_warm(observe)


@case("mixed")
def every_number_is_taken_before_the_first_datagram():
    set_limit(64)
    s, c = pair()
    while isinstance(call("dup", 0), int):
        pass
    return bool(warm(s, c)), polled(s, 0)


@case
def stdio_closes_the_socket():
    libc.fdopen.restype = ctypes.c_void_p
    out = {}
    for closer, arguments in (("fclose", []), ("freopen", [b"/dev/zero", b"r"])):
        s, c = warm_pair()
        c.send(b"stale")
        fd = s.detach()
        call(closer, *arguments, libc.fdopen(fd, b"r"))
        out[closer] = attempt(os.read, fd, 2), c.send(b"a"), attempt(c.recv, 9), attempt(udp().bind, at())
        call("close", fd)
    return out


@case
def old_aliases():
    s, c = warm_pair()
    got = ctypes.create_string_buffer(9)
    copy = call("__dup2", s, 50)
    return (call("__write", c, b"ab", 2), call("__read", copy, got, 9), call("__send", c, b"c", 1, 0),
            call("__read", s, got, 9), call("__close", copy), call("__read", copy, got, 9), got.value)


@case
def dup2_onto_itself_and_failed_duplicates():
    s, c = warm_pair()
    c.send(b"a")
    return call("dup2", s, s) == s.fileno(), call("dup3", s, s, 0), call("dup2", 999, s), call("dup2", s, -1), drain(s)


@case
def dup2_of_one_socket_onto_another():
    s, c = warm_pair()
    other = server(k=1)
    c.send(b"lost with its socket")
    client(k=1).send(b"kept")
    os.dup2(other.fileno(), s.fileno())
    return drain(s), c.send(b"a"), attempt(c.recv, 9)


@case
def a_new_socket_with_an_old_number_starts_empty():
    s, c = warm_pair()
    number = s.fileno()
    c.send(b"stale")
    s.close()
    s = server()
    c.send(b"fresh")
    return s.fileno() == number, drain(s)


@case
def epoll_follows_the_socket_not_the_number():
    s, c = warm_pair()
    ep, copy = epoll(s), s.dup()
    s.close()
    c.send(b"a")
    while_open = epolled(ep)
    copy.close()
    return while_open, epolled(ep, 0)


@case
def a_duplicate_of_an_epoll():
    s, c = warm_pair()
    ep = epoll(s)
    copy = select.epoll.fromfd(fcntl.fcntl(ep, fcntl.F_DUPFD, 40))
    ep.close()
    reused = select.epoll()
    c.send(b"a")
    return copy.poll(2) == [(s.fileno(), select.EPOLLIN)], epolled(reused, 0), child(epolled, copy)()


main()
