"""What Linux answers where more than a socket's addresses decide: routes, rules, groups and options."""

import ctypes
import fcntl
import mmap
import os
import select
import socket
import struct
import subprocess
import time
from socket import AF_INET6, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SO_REUSEPORT, SOL_SOCKET

from suite import NOBODY, PATIENCE, Gate, become, case, cold_and_warm, drain, main, warm, warm_pair
from udp_probe import ANY, LO, at, attempt, call, child, client, echo, family_of, pair, polled, server, udp

SO_TIMESTAMP, SO_TIMESTAMPING, SO_ATTACH_REUSEPORT_CBPF, SO_MEMINFO, SO_TIMESTAMPING_NEW = 29, 37, 51, 55, 65
IP_MTU_DISCOVER, IPV6_MTU_DISCOVER, PMTUDISC_DO, IPV6_FLOWINFO, IPV6_MTU = 10, 23, 2, 11, 24
IP_UNICAST_IF, UDP_SEGMENT, UDP_GRO, SIOCGSTAMP = 50, 103, 104, 0x8906
SHARED_PORT = SOL_SOCKET, SO_REUSEPORT, 1


def run(program, script):
    subprocess.run([*program.split(), "-"], input=script, text=True, check=True, env={"PATH": os.environ["PATH"]})


def through_kernel():
    with open("/proc/net/snmp") as table:
        return int([line for line in table if line.startswith("Udp:")][1].split()[1])


def is_loaded():
    return "LD_PRELOAD" in os.environ


def take(sock, count):
    return [sock.recv(65535) for _ in range(count) if select.select([sock], [], [], PATIENCE)[0]]


# ---- address translation


def translated_exchanges(host):
    rule = f"udp dport {at(k=0)[1]} dnat ip to {host}:{at(k=1)[1]}"
    run("nft -f", f"table inet t {{ chain out {{ type nat hook output priority -100; {rule}; }}; }}")
    s, sources = server(host, k=1), set()
    for c in client(host), udp():
        for _ in range(5):
            c.sendto(b"a", at(host))
            echo(s)
            sources.add(c.recvfrom(9)[1])
    before = through_kernel()
    warm(s, client(host, k=1))
    return sorted(sources), before, through_kernel() - before == (0 if is_loaded() else 80)


@case("mixed")
def a_translated_request_is_answered_from_the_address_asked():
    return translated_exchanges(LO)


@case("mixed", "KEELGRAM_LINKS=tcp")
def so_it_is_where_sessions_would_carry_the_answer():
    return translated_exchanges(LO)[0]


@case("mixed")
def two_listed_ports_return_to_their_route_after_a_fallback():
    one, other = server(), server(k=1)
    unknown_message = [(IPPROTO_IP, socket.IP_RETOPTS, b"")]

    def exchange(control=()):
        one.sendmsg([b"a"], control, 0, at(k=1))
        echo(other)
        return one.recv(9)

    exchange(unknown_message)
    before = through_kernel()
    return [exchange() for _ in range(5)], through_kernel() - before == (0 if is_loaded() else 10)


# ---- policy routing and path MTU


def prohibit(*selectors):
    rules = ["add pref 9 lookup local", "del pref 0", *(f"add pref 1 {it} prohibit" for it in selectors)]
    for family in "-4", "-6":
        run(f"ip {family} -batch", "".join(f"rule {rule}\n" for rule in rules))


def add_hosts():
    run("ip -batch", "address add 10.9.0.1/32 dev lo\naddress add fd09::1/128 dev lo nodad noprefixroute\n")
    return "10.9.0.1", "fd09::1"


@case
def rules_select_by_port_and_traffic_class():
    hosts, out = (LO, "::1", *add_hosts()), {}
    prohibit(f"ipproto udp dport {at(k=1)[1]}", f"sport {at(k=2)[1]}", "tos 0x10")
    for host in hosts:
        s, barred, c, barred_source = server(host), server(host, k=1), udp(family_of(host)), server(host, k=2)
        tos = (IPPROTO_IPV6, socket.IPV6_TCLASS) if ":" in host else (IPPROTO_IP, socket.IP_TOS)
        out[host] = [
            attempt(c.sendto, b"a", at(host)),
            attempt(c.sendto, b"b", at(host, 1)),
            attempt(barred_source.sendto, b"c", at(host)),
            attempt(c.sendmsg, [b"d"], [(*tos, struct.pack("i", 0x10))], 0, at(host)),
            drain(s),
            drain(barred),
        ]
    return out


@case("root")
def a_rule_selects_by_the_user_who_made_the_socket():
    prohibit(f"uidrange {NOBODY}-{NOBODY}")
    s, roots = server(), udp()

    def send():
        become(NOBODY)
        return attempt(udp().sendto, b"a", at()), attempt(roots.sendto, b"b", at())

    return child(send)(), take(s, 1)


@case
def a_routes_mtu_limits_what_may_not_be_fragmented():
    out = {}
    for host, option, largest in zip(
        add_hosts(), [(IPPROTO_IP, IP_MTU_DISCOVER), (IPPROTO_IPV6, IPV6_MTU_DISCOVER)], (1272, 1252), strict=True
    ):
        route = f"local {host} dev lo table local"
        while not subprocess.check_output(f"ip -{6 if ':' in host else 4} route show table local {host}".split()):
            time.sleep(0.01)
        run("ip -batch", f"route del {route}\nroute add {route} mtu 1300\n")
        s, c = pair(host)
        c.setsockopt(*option, PMTUDISC_DO)
        out[host] = [attempt(c.send, bytes(size)) for size in (largest, largest + 1)], len(s.recv(9999))
    return out


@case("fallback_unsupported")
def options_that_choose_the_way_out_are_obeyed():
    run("ip -batch", "link add one type veth peer two\nlink set one up\naddress add 10.8.0.1/24 dev one\n")
    s, s6, c, c6 = server(ANY), server("::1", k=1), udp(), udp(AF_INET6)
    c.setsockopt(IPPROTO_IP, IP_UNICAST_IF, struct.pack("!I", socket.if_nametoindex("one")))
    c6.setsockopt(IPPROTO_IPV6, IPV6_MTU, 1280)
    c6.setsockopt(IPPROTO_IPV6, socket.IPV6_DONTFRAG, 1)
    return attempt(c.sendto, b"a", at()), drain(s), attempt(c6.sendto, bytes(1300), at("::1", 1)), drain(s6)


# ---- groups that share a port


def steer_by_first_byte(member):
    code = ctypes.create_string_buffer(struct.pack("HBBIHBBI", 0x30, 0, 0, 0, 0x16, 0, 0, 0))
    member.setsockopt(SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 2, ctypes.addressof(code)))


def send_to_each(members):
    for number in range(8 * members):
        with udp() as c:
            c.sendto(bytes([number % members]), at())


@case("mixed")
def a_program_steers_members_that_joined_before_and_after_it():
    group = [server(LO, SHARED_PORT) for _ in range(2)]
    steer_by_first_byte(group[1])
    group += [server(LO, SHARED_PORT) for _ in range(2)]
    send_to_each(4)
    return [set(take(member, 8)) for member in group]


@case("mixed")
def a_program_steers_members_in_other_processes():
    def member(start):
        start.wait()
        s = server(LO, SHARED_PORT)
        joined.open()
        return set(take(s, 8))

    joined, starts = Gate(), [Gate(), Gate()]
    earlier, later = (child(member, start) for start in starts)
    starts[0].open()
    joined.wait()
    s = server(LO, SHARED_PORT)
    steer_by_first_byte(s)
    starts[1].open()
    joined.wait()
    send_to_each(3)
    return earlier(), set(take(s, 8)), later()


# ---- segments


def segments_from_a_new_sender(is_joined_at_last, user=0):
    def send():
        start.wait()
        if user:
            become(user)
        c = client()
        for _ in range(3):
            c.sendmsg([bytes(2500)], [(IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", 1000))])

    start = Gate()
    sender, s = child(send), server(LO, (IPPROTO_UDP, UDP_GRO, 1))
    s.setsockopt(IPPROTO_UDP, UDP_GRO, is_joined_at_last)
    start.open()
    sender()
    got = [s.recvmsg(9999, 99) for _ in range(3 if is_joined_at_last else 9)]
    return [(len(data), control) for data, control, _, _ in got], drain(s)


@case
def a_new_senders_segments_stay_joined():
    return segments_from_a_new_sender(True)


@case("root")
def so_do_another_users():
    return segments_from_a_new_sender(True, NOBODY)


@case
def they_come_apart_once_the_receiver_no_longer_asks():
    return segments_from_a_new_sender(False)


# ---- timeouts, timestamps and queries


@case
def a_negative_timeout_does_not_wait_until_another_replaces_it():
    negative, none = struct.pack("ll", -1, 0), struct.pack("ll", 0, 0)
    early, late, c = server(LO, (SOL_SOCKET, socket.SO_RCVTIMEO, negative)), server(k=1), client(k=2)
    late.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, negative)
    undone = server(LO, (SOL_SOCKET, socket.SO_RCVTIMEO, negative), (SOL_SOCKET, socket.SO_RCVTIMEO, none), k=2)
    sender = child(lambda: time.sleep(0.1) or c.send(b"a"))
    return attempt(early.recv, 9), attempt(late.recv, 9), attempt(undone.recv, 9), sender()


@case
def the_stamp_ioctl_ignores_datagrams_that_carry_their_own():
    def observe(s, c):
        def stamp_after_datagram(own_stamp):
            s.setsockopt(SOL_SOCKET, SO_TIMESTAMP, own_stamp)
            c.send(b"a")
            s.recv(9)
            return attempt(fcntl.ioctl, s, SIOCGSTAMP, bytes(16))

        none, first, kept, later = (stamp_after_datagram(own) for own in (1, 0, 1, 0))
        return none == "ENOENT", first == kept, later != first

    return cold_and_warm(observe)


@case
def timestamping_reports_what_its_flags_ask():
    receive_software, software, receive_filter = 1 << 3, 1 << 4, 1 << 17
    out = []
    for name, flags in [
        (SO_TIMESTAMPING, software | receive_software),
        (SO_TIMESTAMPING, software | receive_filter),
        (SO_TIMESTAMPING, software | receive_software | receive_filter),
        (SO_TIMESTAMPING_NEW, software | receive_software),
    ]:
        s, c = pair()
        with s, c:
            accepted = attempt(s.setsockopt, SOL_SOCKET, name, flags) is None
            time.sleep(0.1)  # Linux starts to stamp packets a moment later
            c.send(b"a")
            out.append((accepted, [kind for _, kind, _ in s.recvmsg(9, 999)[1]]))
    return out


@case("mixed")
def a_flow_label_is_reported():
    s, c = pair("::1", (IPPROTO_IPV6, IPV6_FLOWINFO, 1))
    c.send(b"a")
    return [kind for _, kind, _ in s.recvmsg(9, 99)[1]]


@case
def an_option_that_is_turned_off_needs_no_kernel():
    s, c = pair("::1", (IPPROTO_IPV6, IPV6_FLOWINFO, 0))
    c.setsockopt(SOL_SOCKET, socket.SO_DONTROUTE, 0)
    return bool(warm(s, c))


@case
def a_connected_socket_knows_the_cpu_of_its_last_datagram():
    fresh, (s, c) = client(k=1), warm_pair()
    return [sock.getsockopt(SOL_SOCKET, socket.SO_INCOMING_CPU) >= 0 for sock in (fresh, s, c)]


@case
def memory_info_counts_what_is_queued():
    def observe(s, c):
        def queued():
            return struct.unpack_from("I", s.getsockopt(SOL_SOCKET, SO_MEMINFO, 36))[0]

        c.send(bytes(5000))
        polled(s)
        return queued() >= 5000, len(s.recv(9999)), queued()

    return cold_and_warm(observe)


@case
def poll_refuses_too_many_entries_unread():
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    hole = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    struct.pack_into("ihh", pages, mmap.PAGESIZE - 8, -1, 0, 0)
    call("mprotect", hole, mmap.PAGESIZE, 0)
    unrouted = call("poll", hole - 8, 0xFFFFFFFF, 0)
    with server():
        return unrouted, call("poll", hole - 8, 0xFFFFFFFF, 0)


main()
