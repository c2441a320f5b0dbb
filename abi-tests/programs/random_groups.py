"""Random joins, leaves, filters and sends, printing who heard what. Arguments: first seed, count.

It needs the first host of a pair with two rails.
"""

import contextlib
import errno
import random
import socket
import struct
import sys
from socket import AF_INET, AF_INET6, IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET

PORT = 5000
INTERFACES = [socket.if_nametoindex(name) for name in ("a1", "a2")]
GROUPS = {AF_INET: ["239.1.1.1", "239.1.1.2"], AF_INET6: ["ff05::1", "ff02::77"]}
SOURCES = {AF_INET: ["10.77.1.1", "10.77.2.1"], AF_INET6: ["fd77:1::1", "fd77:2::1"]}
BROADCASTS = ["10.77.1.255", "255.255.255.255"]
LEVELS = {AF_INET: IPPROTO_IP, AF_INET6: IPPROTO_IPV6}
JOIN, BLOCK, UNBLOCK, LEAVE, JOIN_SOURCE, LEAVE_SOURCE, SET_FILTER = range(42, 49)
OLD_UNBLOCK, OLD_BLOCK, OLD_JOIN_SOURCE, OLD_LEAVE_SOURCE = range(37, 41)
IP_PKTINFO, IP_RECVTTL, IP_MULTICAST_ALL, IPV6_MULTICAST_ALL, SO_BINDTOIFINDEX = 8, 12, 49, 29, 62


def storage(family, address):
    start = struct.pack("=H2x" if family == AF_INET else "=H6x", family)
    return (start + socket.inet_pton(family, address)).ljust(128, b"\0")


class Run:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.family = self.random.choice([AF_INET, AF_INET, AF_INET6])
        self.level = LEVELS[self.family]
        self.sent = 0
        self.members = [self.new_member() for _ in range(3)]
        self.senders = [self.new_sender(6000 + index) for index in range(2)]

    def usually_first(self, options):
        return options[0] if self.random.random() < 0.8 else self.random.choice(options)

    def new_member(self):
        family = self.usually_first([self.family, AF_INET6])
        sock = socket.socket(family, socket.SOCK_DGRAM)
        sock.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(IPPROTO_IP, IP_PKTINFO, 1)
        sock.setsockopt(IPPROTO_IP, IP_RECVTTL, 1)
        if family == AF_INET6:
            sock.setsockopt(IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            sock.setsockopt(IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT, 1)
        address = self.usually_first(["", GROUPS[family][0], SOURCES[family][0]])
        steps = [lambda: sock.bind((address, PORT)), lambda: self.change_membership(sock, JOIN)]
        self.random.shuffle(steps)
        for step in steps:
            with contextlib.suppress(OSError):
                step()
        return sock

    def new_sender(self, port):
        sock = socket.socket(self.family, socket.SOCK_DGRAM)
        sock.bind((self.usually_first(["", *SOURCES[self.family]]), port))
        sock.setsockopt(SOL_SOCKET, socket.SO_BROADCAST, 1)
        self.choose_interface(sock)
        return sock

    def choose_interface(self, sock):
        which = self.usually_first([0, 1])
        by_index = struct.pack("8xi", INTERFACES[which])
        if self.family == AF_INET6:
            sock.setsockopt(IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, INTERFACES[which])
        else:
            value = self.random.choice([by_index, socket.inet_aton(SOURCES[AF_INET][which])])
            sock.setsockopt(IPPROTO_IP, socket.IP_MULTICAST_IF, value)

    def change_membership(self, sock, name):
        family, which = self.family, self.usually_first([0, 1])
        group, source = self.usually_first(GROUPS[family]), self.random.choice(SOURCES[family])
        value = struct.pack("I4x", INTERFACES[which]) + storage(family, group)
        is_old = self.random.random() < 0.5
        if name == SET_FILTER:
            value += struct.pack("II", self.random.randrange(2), 1) + storage(family, source)
        elif is_old and name in (JOIN, LEAVE):
            join, form = (socket.IP_ADD_MEMBERSHIP, "4xi") if family == AF_INET else (socket.IPV6_JOIN_GROUP, "i")
            name, value = join + (name == LEAVE), socket.inet_pton(family, group) + struct.pack(form, INTERFACES[which])
        elif is_old and family == AF_INET:
            name = {BLOCK: OLD_BLOCK, UNBLOCK: OLD_UNBLOCK, JOIN_SOURCE: OLD_JOIN_SOURCE}.get(name, OLD_LEAVE_SOURCE)
            value = b"".join(map(socket.inet_aton, (group, SOURCES[family][which], source)))
        elif name not in (JOIN, LEAVE):
            value += storage(family, source)
        sock.setsockopt(self.level, name, value)

    def membership(self):
        names = [JOIN, JOIN, LEAVE, LEAVE, BLOCK, UNBLOCK, JOIN_SOURCE, LEAVE_SOURCE, SET_FILTER]
        self.change_membership(self.random.choice(self.members), self.random.choice(names))

    def member_option(self):
        hears_all = IP_MULTICAST_ALL if self.family == AF_INET else IPV6_MULTICAST_ALL
        options = [(self.level, hears_all, 0), (SOL_SOCKET, SO_BINDTOIFINDEX, self.random.choice([0, *INTERFACES]))]
        self.random.choice(self.members).setsockopt(*self.random.choice(options))

    def connect(self):
        self.random.choice(self.members).connect((self.random.choice(SOURCES[self.family]), 6000))

    def replace(self):
        index = self.random.randrange(len(self.members))
        self.members[index].close()
        self.members[index] = self.new_member()

    def sender_option(self):
        sock = self.random.choice(self.senders)
        names = {
            AF_INET: (socket.IP_MULTICAST_LOOP, socket.IP_MULTICAST_TTL),
            AF_INET6: (socket.IPV6_MULTICAST_LOOP, socket.IPV6_MULTICAST_HOPS),
        }[self.family]
        if self.random.random() < 0.4:
            self.choose_interface(sock)
        else:
            sock.setsockopt(self.level, self.random.choice(names), self.random.choice([0, 1, 1]))

    def send(self):
        sock = self.usually_first(self.senders)
        group = self.usually_first(GROUPS[self.family] + (BROADCASTS if self.family == AF_INET else []))
        for _ in range(3):
            self.sent += 1
            sock.sendto(b"%d" % self.sent, (group, PORT))

    def heard(self, sock):
        by_source = {}
        with contextlib.suppress(BlockingIOError):
            while True:
                data, control, _, source = sock.recvmsg(99, 999, socket.MSG_DONTWAIT)
                # Each host has its own link-local addresses.
                source = ("link-local", *source[1:]) if source[0].startswith("fe80") else source
                by_source.setdefault((source, *(item[2].hex() for item in control)), []).append(int(data))
        return sorted(by_source.items())

    def step(self):
        steps = [self.send, self.membership, self.sender_option, self.member_option, self.replace, self.connect]
        (step,) = self.random.choices(steps, [20, 10, 3, 2, 2, 1])
        try:
            step()
        except OSError as error:
            print(errno.errorcode.get(error.errno, error.errno), end=" ")
        print(step.__name__, [self.heard(sock) for sock in self.members] if self.random.random() < 0.7 else "")


first, count = map(int, sys.argv[1:])
for seed in range(first, first + count):
    print("seed", seed)
    run = Run(seed)
    for _ in range(40):
        run.step()
    for each in run.members + run.senders:
        each.close()
