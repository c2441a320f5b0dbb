"""Flags, control messages and the less usual ways to move a datagram."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import time
from socket import IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, MSG_DONTWAIT, MSG_ERRQUEUE, MSG_MORE, MSG_PEEK, SOL_SOCKET

from suite import case, cold_and_warm, drain, main, warm, warm_pair
from udp_probe import (ANY, LO, LO2, SO_TIMESTAMPNS, SYS, UDP_SEGMENT, Batch, at, attempt, buffer, call, client,
                       control, flags, later, name, polled, pollfd, received, server, sockaddr, timespec, udp)

IP_MTU_DISCOVER, IP_PMTUDISC_DO, IP_RECVERR, IP_RECVTTL, IP_RECVORIGDSTADDR, IPV6_RECVERR = 10, 2, 11, 12, 20, 25
UDP_CORK, UDP_GRO, SO_ATTACH_FILTER, SO_PEEK_OFF, SIOCGSTAMP, MSG_CONFIRM = 1, 104, 26, 42, 0x8906, 0x800
SYS_SENDTO, SYS_RECVFROM = 44, 45


def both_routes(observe):
    """Registers a case that takes a server and its client."""

    def run():
        return cold_and_warm(observe)

    run.__name__ = observe.__name__
    return case(run)


@case
def error_queue():
    out = {}
    for host, option in ((LO, (IPPROTO_IP, IP_RECVERR, 1)), ("::1", (IPPROTO_IPV6, IPV6_RECVERR, 1))):
        s, c = warm(server(host), client(host, option))
        empty = attempt(c.recvmsg, 99, 999, MSG_ERRQUEUE)
        s.close()
        c.send(b"refused")
        ready = polled(c)
        data, [(level, kind, error)], bits, peer = c.recvmsg(99, 999, MSG_ERRQUEUE)
        out[host] = empty, ready, data, level, kind, struct.unpack_from("IBBB", error), flags(bits), name(peer)
    return out


@both_routes
def the_error_queue_is_not_the_receive_queue(s, c):
    c.send(b"a")
    return attempt(s.recv, 9, MSG_ERRQUEUE), drain(s)


@case
def a_pending_error_comes_before_queued_data():
    s, c = warm_pair()
    s.sendto(b"queued", c.getsockname())
    s.close()
    c.send(b"refused")
    return polled(c), attempt(c.recv, 9), attempt(c.recv, 9)


@both_routes
def cork(s, c):
    c.setsockopt(IPPROTO_UDP, UDP_CORK, 1)
    sent = c.send(b"ab"), os.write(c.fileno(), b"cd"), c.sendmsg([b"e", b"f"])
    held = drain(s)
    c.setsockopt(IPPROTO_UDP, UDP_CORK, 0)
    c.send(b"next")
    return sent, held, drain(s)


@both_routes
def corked_data_keeps_its_first_destination(s, _):
    other, sender = server(k=1), udp()
    sender.sendto(b"ab", MSG_MORE, at())
    sender.sendto(b"cd", at(k=1))
    return drain(s), drain(other)


@both_routes
def corked_data_that_grows_too_long(s, c):
    results = [attempt(c.send, bytes(40000), MSG_MORE) for _ in range(2)]
    c.send(b"x")
    return results, [len(datagram) for datagram in drain(s)]


@both_routes
def sendfile(s, c):
    with open("file", "w+b") as file:
        file.write(b"0123456789")
        file.seek(0)
        c.send(b"first")
        sent = os.sendfile(c.fileno(), file.fileno(), 2, 3), os.sendfile(c.fileno(), file.fileno(), None, 4)
        c.send(b"last")
        return sent, os.lseek(file.fileno(), 0, os.SEEK_CUR), drain(s)


@both_routes
def splice_into_the_socket(s, c):
    reader, writer = os.pipe()
    os.write(writer, b"abcdef")
    c.send(b"first")
    sent = os.splice(reader, c.fileno(), 2, flags=os.SPLICE_F_MORE), os.splice(reader, c.fileno(), 99)
    c.send(b"last")
    return sent, drain(s)


@both_routes
def splice_out_of_the_socket(s, c):
    reader, writer = os.pipe()
    c.send(b"abc")
    moved = attempt(os.splice, s.fileno(), writer, 99)
    os.close(writer)
    return moved, os.read(reader, 99), drain(s)


@both_routes
def segments_reach_a_gro_socket_together(s, c):
    s.setsockopt(IPPROTO_UDP, UDP_GRO, 1)
    c.sendmsg([b"aaaabbbbcc"], [(IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", 4))])
    c.send(b"plain")
    return [s.recvmsg(99, 99)[:2] for _ in range(2)]


@both_routes
def too_many_segments(s, c):
    return attempt(c.sendmsg, [bytes(2000)], [(IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", 4))]), drain(s)


@both_routes
def null_pointers_in_sends(s, c):
    null_base = Batch(b"abc")
    null_base.array[0].hdr.iov[0].base = None
    null_vector = Batch(b"abc")
    null_vector.array[0].hdr.iov = None
    return dict(send=call("send", c, None, 3, 0), write=call("write", c, None, 3), empty=call("send", c, None, 0, 0),
                writev=call("writev", c, None, 1), sendmsg=call("sendmsg", c, None, 0),
                base=call("sendmsg", c, null_base.array, 0), vector=call("sendmsg", c, null_vector.array, 0),
                sendmmsg=call("sendmmsg", c, None, 1, 0), connect=call("connect", c, None, 16), got=drain(s))


@both_routes
def null_pointers_in_receives(s, c):
    out = {}
    for symbol, arguments in dict(recv=(None, 9, 0), read=(None, 9), readv=(None, 1), recvmsg=(None, 0),
                                  recvmmsg=(None, 1, 0, None), recvfrom=(buffer(9), 9, 0, buffer(16), None),
                                  ioctl=(0x541B, None), getsockname=(None, None)).items():
        c.send(b"abc")
        out[symbol] = call(symbol, s, *arguments), drain(s)
    return dict(out, poll=call("poll", None, 1, 0))


@both_routes
def send_flags(s, c):
    chosen = dict(oob=socket.MSG_OOB, eor=socket.MSG_EOR, dontroute=socket.MSG_DONTROUTE, confirm=MSG_CONFIRM,
                  nosignal=socket.MSG_NOSIGNAL, peek=MSG_PEEK, waitall=socket.MSG_WAITALL, probe=0x10)
    return {label: (attempt(c.send, b"a", flag), drain(s)) for label, flag in chosen.items()}


@both_routes
def receive_flags(s, c):
    out = {}
    for label, flag in dict(oob=socket.MSG_OOB, waitall=socket.MSG_WAITALL, cloexec=socket.MSG_CMSG_CLOEXEC).items():
        c.send(b"a")
        out[label] = attempt(s.recv, 9, flag), drain(s)
    return out


@both_routes
def vector_limits(s, c):
    sent = [attempt(os.writev, c.fileno(), [b"a"] * count) for count in (0, 1024, 1025)]
    sent += [attempt(c.sendmsg, [b"a"] * count) for count in (0, 1025)]
    return sent, attempt(os.readv, s.fileno(), []), [len(datagram) for datagram in drain(s)]


@both_routes
def positioned_vectors(s, c):
    room = bytearray(9)
    return (attempt(os.preadv, s.fileno(), [room], -1, os.RWF_NOWAIT), attempt(os.pwritev, c.fileno(), [b"ab"], -1),
            attempt(os.pwritev, c.fileno(), [b"cd"], 0), attempt(os.preadv, s.fileno(), [room], 0),
            attempt(os.preadv, s.fileno(), [room], -1), room[:2])


@both_routes
def plain_calls_through_syscall(s, c):
    room = buffer(9)
    return (call("syscall", SYS["write"], c, b"a", 1), call("syscall", SYS["ppoll"], pollfd(s), 1, timespec(2), 0, 8),
            call("syscall", SYS["read"], s, room, 9), call("syscall", SYS_SENDTO, c, b"bc", 2, 0, sockaddr(at()), 16),
            call("syscall", SYS_RECVFROM, s, room, 9, 0, 0, 0), room.value)


@both_routes
def sendmmsg_stops_at_the_first_error(s, c):
    batch = Batch(b"a", bytes(70000), b"c")
    return call("sendmmsg", c, batch.array, 3, 0), drain(s)


@both_routes
def recvmmsg_checks_its_timeout_after_each_datagram(s, c):
    batch = Batch(9, 9, 9)
    later(c.send, b"late")
    return call("recvmmsg", s, batch.array, 3, 0, timespec(0.000001)), batch.data(1)


@both_routes
def success_leaves_errno_alone(s, c):
    ctypes.set_errno(1234)
    results = call("send", c, b"a", 1, 0), call("poll", pollfd(s), 1, 2000), call("recv", s, buffer(9), 9, 0)
    return results, ctypes.get_errno()


@case("fallback_unsupported")
def peek_offset():
    def observe(s, c):
        s.setsockopt(SOL_SOCKET, SO_PEEK_OFF, 0)
        c.send(b"abcd")
        c.send(b"ef")
        return [attempt(s.recv, 2, MSG_PEEK | MSG_DONTWAIT) for _ in range(4)], drain(s)

    return cold_and_warm(observe)


@both_routes
def timestamps_tell_arrival_not_reading(s, c):
    s.setsockopt(SOL_SOCKET, SO_TIMESTAMPNS, 1)
    time.sleep(0.2)  # the kernel turns stamping on in the background
    before = time.time_ns()
    c.send(b"a")
    after = time.time_ns()
    time.sleep(0.2)
    seconds, nanoseconds = struct.unpack("ll", control(s)[SOL_SOCKET, SO_TIMESTAMPNS])
    return before <= seconds * 10**9 + nanoseconds <= after + 10**8


@both_routes
def stamp_of_the_last_datagram(s, c):
    before = int(time.time())
    c.send(b"a")
    s.recv(9)
    return struct.unpack("ll", fcntl.ioctl(s, SIOCGSTAMP, bytes(16)))[0] >= before


@both_routes
def original_destination_and_per_message_ttl(s, c):
    for option in (IP_RECVORIGDSTADDR, IP_RECVTTL):
        s.setsockopt(IPPROTO_IP, option, 1)
    c.sendmsg([b"a"], [(IPPROTO_IP, socket.IP_TTL, struct.pack("i", 7))])
    return s.recvmsg(9, 999)[1]


@both_routes
def bad_control_messages(s, c):
    foreign_source = struct.pack("i4s4s", 0, socket.inet_aton("192.0.2.1"), bytes(4))
    bad = ((IPPROTO_IP, 99, bytes(4)), (IPPROTO_IP, socket.IP_TTL, bytes(4)), (IPPROTO_IP, 8, foreign_source),
           (12345, 1, bytes(4)))
    return [attempt(c.sendmsg, [b"a"], [message]) for message in bad], drain(s)


@case
def ipv6_class_and_hop_limit():
    s, c = warm_pair("::1")
    for option in (socket.IPV6_RECVTCLASS, socket.IPV6_RECVHOPLIMIT):
        s.setsockopt(IPPROTO_IPV6, option, 1)
    c.send(b"default")
    c.setsockopt(IPPROTO_IPV6, socket.IPV6_TCLASS, 0x2E)
    c.setsockopt(IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 5)
    c.send(b"set")
    return [s.recvmsg(9, 999)[:2] for _ in range(2)]


@case
def forbidding_fragments_limits_the_size():
    subprocess.run("ip link set lo mtu 1500".split(), check=True)
    s, c = warm_pair()
    fragmented = c.send(bytes(3000))
    c.setsockopt(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
    return fragmented, attempt(c.send, bytes(1473)), c.send(bytes(1472)), [len(datagram) for datagram in drain(s)]


@case
def a_newer_specific_socket_takes_over():
    reuse = SOL_SOCKET, socket.SO_REUSEADDR, 1
    wildcard, c = warm(server(ANY, reuse), client())
    specific = server(LO, reuse)
    c.send(b"a")
    client(LO2).send(b"b")
    return drain(specific), drain(wildcard)


@case
def a_socket_bound_to_a_device():
    s, c = warm_pair(LO, (SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo"))
    c.send(b"a")
    return received(s)


@case("mixed")
def broadcast_and_multicast_reach_every_listener():
    group = socket.inet_aton("239.1.1.1") + socket.inet_aton(LO)
    options = (SOL_SOCKET, socket.SO_REUSEADDR, 1), (IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
    listeners, c = [server(ANY, *options) for _ in range(2)], udp()
    forbidden = attempt(c.sendto, b"a", at("127.255.255.255"))
    c.setsockopt(SOL_SOCKET, socket.SO_BROADCAST, 1)
    c.setsockopt(IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(LO))
    c.sendto(b"broadcast", at("127.255.255.255"))
    c.sendto(b"multicast", at("239.1.1.1"))
    return forbidden, [[s.recv(99), s.recv(99)] for s in listeners]


@case("fallback_unsupported")
def a_filter_program_is_obeyed():
    s, c = warm_pair()
    # Accepts a datagram whose first byte is "y".
    steps = (0x30, 0, 0, 8), (0x15, 0, 1, ord("y")), (0x06, 0, 0, 0xFFFF), (0x06, 0, 0, 0)
    program = buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    s.setsockopt(SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)))
    c.send(b"no")
    c.send(b"yes")
    return s.recv(9), drain(s)


main()
