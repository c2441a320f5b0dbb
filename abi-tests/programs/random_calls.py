"""Makes seeded random socket, descriptor and wait calls, and prints every result.

    random_calls.py FIRST_SEED COUNT

No call blocks, so on loopback the results depend on the seed alone.
"""

import ctypes
import errno
import fcntl
import os
import pathlib
import random
import select
import socket
import struct
import sys
import termios
from socket import AF_INET, AF_INET6, IPPROTO_IP, IPPROTO_IPV6, MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, SOL_SOCKET

sys.path.append(str(pathlib.Path(__file__).parents[1] / "probes"))
from af_rds_probe import Message, call, get_option, name_of, pack_address, recvmmsg, recvmsg  # noqa: E402
from af_rds_probe import sendto, set_option  # noqa: E402

CALLS_PER_SEQUENCE = 70
IP_LOCAL_PORT_RANGE, SO_INCOMING_CPU = 51, 49
HOSTS = {AF_INET: ["127.0.0.1"] * 3 + ["127.0.0.2", "0.0.0.0"], AF_INET6: ["::1", "::1", "::", "::ffff:127.0.0.1"]}
OPTIONS = [(SOL_SOCKET, socket.SO_REUSEADDR), (IPPROTO_IPV6, socket.IPV6_V6ONLY), (IPPROTO_IP, 8), (IPPROTO_IP, 12),
           (IPPROTO_IP, socket.IP_RECVTOS), (IPPROTO_IP, socket.IP_TOS), (IPPROTO_IP, socket.IP_TTL),
           (IPPROTO_IPV6, socket.IPV6_RECVPKTINFO), (IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT)]
EPOLL_MASKS = [select.EPOLLIN] * 3 + [select.EPOLLIN | flag for flag in (
    select.EPOLLOUT, select.EPOLLET, select.EPOLLONESHOT, select.EPOLLRDHUP)]
WEIGHTS = dict(socket=3, bind=3, connect=3, disconnect=1, option=3, shutdown=0.4, names=1, error=1,
               sendto=16, send=4, write=2, sendmsg=3, reply=5, recvmsg=12, read=2, recvmmsg=2, queued=3,
               dup=1, dup2=1, close=2, close_range=0.3, pipe=0.5, poll=4, select=2,
               epoll_create=1, epoll_ctl=5, epoll_wait=6, in_child=0.3)


class Sequence:
    """Each method named in WEIGHTS makes one call, and returns its arguments and results."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.kinds = {}  # an address family, "epoll" or "pipe"
        self.bound, self.senders, self.serial = [], [], 0

    def fd(self, *kinds):
        """Usually a descriptor of one of these kinds; sometimes any number, open or not."""
        suitable = [fd for fd, kind in self.kinds.items() if kind in kinds or not kinds]
        return self.pick(suitable) if suitable and self.random.random() < 0.97 else self.random.randrange(3, 14)

    def udp(self):
        return self.fd(AF_INET, AF_INET6)

    def address(self, fd):
        return self.pick(HOSTS.get(self.kinds.get(fd), HOSTS[AF_INET])), self.random.randrange(47000, 47003)

    def destination(self, fd):
        known = [address for address in self.bound if (":" in address[0]) == (self.kinds.get(fd) == AF_INET6)]
        return self.pick(known) if known and self.random.random() < 0.7 else self.address(fd)

    def payload(self):
        self.serial += 1
        return (b"%d." % self.serial * 999)[: self.pick([0, 4, 4, 4, 30, 1500])]

    def record(self, fd, kind):
        if isinstance(fd, int):
            self.kinds[fd] = kind
        return fd

    def socket(self):
        family = self.pick([AF_INET, AF_INET, AF_INET6])
        fd = self.record(call("socket", family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, 0), family)
        self.serial += 1
        # Each socket has one ephemeral port to choose from, the same in every run (Linux 6.3).
        set_option(fd, IPPROTO_IP, IP_LOCAL_PORT_RANGE, struct.pack("HH", *[50000 + self.serial] * 2))
        if self.random.random() < 0.3:
            set_option(fd, SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return fd, int(family)

    def bind(self, fd=None):
        raw = pack_address(address := self.address(fd := fd or self.udp()))
        if (result := call("bind", fd, raw, len(raw))) == 0:
            self.bound.append(address)
        return fd, address, result

    def forget_processors(self):
        """Linux breaks a tie between sockets by the processor on which a connected one last received."""
        for fd in self.kinds:
            set_option(fd, SOL_SOCKET, SO_INCOMING_CPU, -1)

    def connect(self):
        self.forget_processors()
        raw = pack_address(address := self.destination(fd := self.udp()))
        return fd, address, call("connect", fd, raw, len(raw))

    def disconnect(self):
        self.forget_processors()
        return (fd := self.udp()), call("connect", fd, bytes(16), 16)

    def option(self):
        fd, (level, name), value = self.udp(), self.pick(OPTIONS), self.pick([0, 1, 1, 32])
        return fd, level, name, value, set_option(fd, level, name, value), get_option(fd, level, name)

    def shutdown(self):
        return (fd := self.udp()), (how := self.random.randrange(3)), call("shutdown", fd, how)

    def names(self):
        return (fd := self.udp()), hide_port(name_of(fd)), hide_port(name_of(fd, "getpeername"))

    def error(self):
        return (fd := self.udp()), get_option(fd, SOL_SOCKET, socket.SO_ERROR)

    def sendto(self):
        address, data = self.destination(fd := self.udp()), self.payload()
        return fd, address, data[:4], sendto(fd, data, address)

    def send(self):
        return (fd := self.udp()), (data := self.payload())[:4], sendto(fd, data)

    def write(self):
        return (fd := self.fd()), (data := self.payload())[:4], call("write", fd, data, len(data))

    def sendmsg(self):
        address, data = self.destination(fd := self.udp()), self.payload()
        message = Message([data[:2], b"", data[2:]], pack_address(address))
        return fd, address, data[:4], call("sendmsg", fd, ctypes.byref(message.header), 0)

    def reply(self):
        if not self.senders:
            return self.sendto()
        fd, address = self.pick(self.senders)
        return fd, hide_port(address), (data := self.payload())[:4], sendto(fd, data, address)

    def recvmsg(self):
        fd, size = self.udp(), self.pick([0, 3, 2000, 2000])
        flags = self.pick([0, 0, 0, MSG_PEEK, MSG_TRUNC, MSG_DONTWAIT])
        got = recvmsg(fd, (size,), flags, self.pick([0, 24, 256, 256]))
        if isinstance(got.source, tuple):
            self.senders.append((fd, got.source))
        return fd, size, int(flags), describe(got)

    def read(self):
        message = Message([8])
        return (fd := self.fd()), call("read", fd, message.parts[0], 8), message.parts[0].value

    def recvmmsg(self):
        got = recvmmsg(fd := self.udp(), 3)
        return fd, got if isinstance(got, str) else [describe(each) for each in got]

    def queued(self):
        return (fd := self.udp()), fcntl.ioctl(fd, termios.FIONREAD, bytes(4))

    def dup(self):
        fd, lowest = self.fd(), self.pick([3, 10, 200])
        return fd, self.record(call("fcntl", fd, fcntl.F_DUPFD_CLOEXEC, lowest), self.kinds.get(fd))

    def dup2(self):
        return (old := self.fd()), self.record(call("dup2", old, self.fd()), self.kinds.get(old))

    def close(self):
        self.kinds.pop(fd := self.fd(), None)
        return fd, call("close", fd)

    def close_range(self):
        first = self.fd()
        self.kinds = {fd: kind for fd, kind in self.kinds.items() if fd < first}
        return first, call("close_range", first, 2**32 - 1, 0)

    def pipe(self):
        return [self.record(fd, "pipe") for fd in os.pipe2(os.O_NONBLOCK)]

    def poll(self):
        poller, wanted = select.poll(), {self.fd(): self.pick([1, 1, 5, 0x2041, 0]) for _ in range(4)}
        for fd, events in wanted.items():
            poller.register(fd, events)
        return wanted, poller.poll(0)

    def select(self):
        wanted = [sorted({self.fd() for _ in range(count)} & set(self.kinds)) for count in (4, 1, 1)]
        return wanted, select.select(*wanted, 0)

    def epoll_create(self):
        return self.record(call("epoll_create1", 0), "epoll")

    def epoll_ctl(self):
        ep, fd, operation, mask = self.fd("epoll"), self.fd(), self.pick([1, 1, 1, 2, 3, 3]), self.pick(EPOLL_MASKS)
        return ep, fd, operation, hex(mask), call("epoll_ctl", ep, operation, fd, struct.pack("=IQ", mask, fd))

    def epoll_wait(self):
        room = Message([12 * 64]).parts[0]
        count = call("epoll_wait", ep := self.fd("epoll"), room, 64, 0)
        return ep, count if isinstance(count, str) else sorted(struct.iter_unpack("=IQ", room.raw[: 12 * count]))

    def in_child(self):
        name = self.pick(["sendto", "recvmsg", "option", "connect", "poll", "epoll_wait", "close"])
        return forked(lambda: self.step(name))

    def step(self, name):
        try:
            result = getattr(self, name)()
        except OSError as error:
            result = errno.errorcode[error.errno]
        print(name, result)

    def run(self):
        for _ in range(3):
            print("socket", made := self.socket(), "bind", self.bind(made[0]))
        for name in ["epoll_create", *self.random.choices(list(WEIGHTS), WEIGHTS.values(), k=CALLS_PER_SEQUENCE)]:
            self.step(name)


def hide_port(address):
    return (address[0], "ephemeral") if isinstance(address, tuple) and address[1] > 48000 else address


def describe(got):
    if isinstance(got.result, str):
        return got.result
    return got.result, got.data[:8], hash(tuple(got.data)), hide_port(got.source), got.flags, got.cmsgs


def forked(work):
    """Runs `work` in a child, and returns its wait status."""
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        work()
        sys.stdout.flush()
        os._exit(0)
    return os.waitpid(pid, 0)[1]


os.closerange(3, 1024)  # a random call must not reach whatever the test runner inherited
first, count = map(int, sys.argv[1:])
for seed in range(first, first + count):
    print("seed", seed)
    print("status", forked(Sequence(seed).run))
