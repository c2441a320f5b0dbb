"""AF_RDS beyond the probe."""

import array
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess

from suite import NOBODY, PATIENCE, Gate, become, case, kill, main, until
from af_rds_probe import (AF_RDS, HOST_A, HOST_B, INFO_COUNTERS, INFO_RECV_MESSAGES, INFO_SOCKETS, POLLIN,
                          RDS_CONG_MONITOR, SOL_RDS, bind, bound, buffer, call, cmsg, congest, congested_pair,
                          get_option, info, name_of, new_socket, pair, poll, recv, recvmsg, sendmsg, sendto,
                          set_option, small_receiver, take)
from udp_probe import Batch, child, python

ECHO_TWICE = "for _ in '12': s.sendto(*s.recvfrom(9))"


def assert_two_echoes(sender, address, holder):
    assert recv(sender) == b"before"
    sendto(sender, b"after", address)
    assert recvmsg(sender)[1:3] == (b"after", address)
    assert holder.wait() == 0
    assert bind(new_socket(), address) == 0


@case
def a_socket_crosses_exec_with_its_queue():
    sender, receiver, address = pair()
    sendto(sender, b"before", address)
    code = f"from socket import *; s = socket(fileno={receiver}); assert s.getsockopt(1, SO_DOMAIN) == AF_RDS\n"
    holder = subprocess.Popen(python(code + ECHO_TWICE), pass_fds=[receiver])
    os.close(receiver)
    assert_two_echoes(sender, address, holder)


@case
def a_socket_crosses_scm_rights_with_its_queue():
    ours, theirs = socket.socketpair()
    code = f"from socket import *; s = socket(fileno=recv_fds(socket(fileno=0), 1, 1)[1][0])\n{ECHO_TWICE}"
    holder = subprocess.Popen(python(code), stdin=theirs)
    sender, receiver, address = pair()
    sendto(sender, b"before", address)
    socket.send_fds(ours, [b"."], [receiver])
    os.close(receiver)
    assert_two_echoes(sender, address, holder)


@case
def an_unbound_socket_outlives_the_child_that_made_it():
    ours, theirs = socket.socketpair()
    child(lambda: socket.send_fds(theirs, [b"."], [new_socket()]))()
    receiver = os.dup(socket.recv_fds(ours, 1, 1)[1][0])
    assert get_option(receiver, socket.SOL_SOCKET, socket.SO_DOMAIN) == AF_RDS
    assert bind(receiver, (HOST_A, 4000)) == 0
    sendto(bound()[0], b"a", (HOST_A, 4000))
    assert recv(receiver) == b"a"


@case
def a_childs_bind_and_options_reach_the_parent():
    receiver = new_socket()
    child(lambda: (bind(receiver, (HOST_A, 4000)), os.set_blocking(receiver, False)))()
    assert name_of(receiver) == (HOST_A, 4000)
    assert recv(receiver) == "EAGAIN"
    sendto(bound()[0], b"a", (HOST_A, 4000))
    assert until(lambda: recv(receiver) == b"a")


def holder_of(address, work):
    """A child that has bound `address` and goes on to `work` with the socket."""
    gate = Gate()
    holder = child(lambda: work((bound(*address)[0], gate.open())[0]))
    gate.wait()
    return holder


@case
def a_stopped_owner_keeps_receiving():
    expected = [b"%04d" % number * 25 for number in range(2000)]
    owner = holder_of((HOST_A, 4000), lambda fd: [recv(fd) for _ in expected] == expected)
    os.kill(owner.pid, signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)
    sender, _ = bound()
    assert all(sendto(sender, message, (HOST_A, 4000)) == 100 for message in expected)
    os.kill(owner.pid, signal.SIGCONT)
    assert owner() == "True"


@case
def a_killed_owner_frees_the_port_for_a_successor():
    owner = holder_of((HOST_A, 4000), recv_for_ever)
    sender, _ = bound()
    for _ in range(100):
        sendto(sender, b"old", (HOST_A, 4000))
    assert bind(new_socket(), (HOST_A, 4000)) == "EADDRINUSE"
    until(lambda: not info(sender, INFO_RECV_MESSAGES)[1])
    kill(owner)
    successor, address = bound(HOST_A, 4000)
    sendto(sender, b"new", address)
    assert until(lambda: recv(successor, flags=socket.MSG_DONTWAIT) == b"new")


def recv_for_ever(fd):
    while True:
        recv(fd)


@case("root")
def users_share_one_port_space_and_need_no_privilege():
    def guest():
        become(NOBODY)
        fd, _ = bound()
        return bind(new_socket(), address), sendto(fd, bytes(100_000), address), recv(fd)

    receiver, address = bound(HOST_A, 4000)
    other = child(guest)
    got = recvmsg(receiver, (200_000,))
    assert got.result == 100_000
    sendto(receiver, b"reply", got.source)
    assert other() == "[EADDRINUSE,100000,'reply']"


@case
def the_tables_show_other_processes():
    owner = holder_of((HOST_B, 4000), lambda _: Gate().wait())
    child(lambda: sendto(bound()[0], b"unread", (HOST_B, 4000)))()
    observer = new_socket()

    def ports():
        return [struct.unpack_from("!H", record, 12)[0] for record in info(observer, INFO_SOCKETS)[1]]

    assert 4000 in ports()
    (message,) = until(lambda: info(observer, INFO_RECV_MESSAGES)[1])
    assert struct.unpack_from("I", message, 8) == (6,)
    assert len(info(observer, INFO_COUNTERS)[1]) >= 36
    kill(owner)
    assert 4000 not in ports()


@case
def the_ipv6_table_lists_both_families():
    sockets = [bound(host, 4000)[0] for host in (HOST_A, "::1")]
    size, records = info(sockets[0], 10015)
    assert size == 52
    assert {socket.inet_ntop(socket.AF_INET6, record[4:20]) for record in records} >= {"::1", "::ffff:127.0.0.1"}


@case
def pings_from_many_sockets_with_null_buffers():
    sockets = [bound()[0] for _ in range(8)]
    target = struct.pack("=H2x4s8x", socket.AF_INET, socket.inet_aton(HOST_A))
    for fd in sockets * 2:
        assert call("sendto", fd, None, 0, 0, target, 16) == 0
        until(lambda fd=fd: "IN" in poll(fd, POLLIN, PATIENCE)
              and call("recvfrom", fd, None, 0, socket.MSG_DONTWAIT, None, None) == 0)


@case
def relief_in_another_process_wakes_an_epoll():
    sender, _ = bound(congestible=True)
    receiver, address = small_receiver()
    set_option(sender, SOL_RDS, RDS_CONG_MONITOR, 1)
    ep = select.epoll()
    ep.register(sender, select.EPOLLIN)
    for _ in range(3):
        congest(sender, address)
        assert sendto(sender, b"x", address, socket.MSG_DONTWAIT) == "ENOBUFS"
        reader = child(lambda: len([recv(receiver) for _ in range(9)]))
        assert ep.poll(PATIENCE)
        assert recvmsg(sender).cmsgs == [(SOL_RDS, 5, struct.pack("Q", 1 << address[1] % 64))]
        assert reader() == "9"


@case
def an_asynchronous_send_is_not_supported():
    sender, _, address = pair()
    assert sendmsg(sender, [b"x"], address, cmsg(SOL_RDS, 10, bytes(16))) == "EOPNOTSUPP"


@case
def a_failed_select_keeps_the_news_of_relief():
    sender, receiver, address = congested_pair()
    assert sendto(sender, b"x", address, socket.MSG_DONTWAIT) == "ENOBUFS"
    take(receiver, 9)
    members = buffer((1 << sender | 1 << 60).to_bytes(128, "little"))
    assert call("select", 61, members, None, None, None) == "EBADF"
    assert select.select([sender], [], [], 0)[0] == [sender]


@case
def closing_a_congested_socket_releases_its_sender():
    sender, _ = bound(congestible=True)
    receiver, address = small_receiver()
    congest(sender, address)
    assert sendto(sender, b"x", address, socket.MSG_DONTWAIT) == "ENOBUFS"
    os.close(receiver)
    assert sendto(sender, b"x", address) == 1


@case
def null_pointers():
    sender, receiver, address = pair()
    sendto(sender, b"abc", address)
    assert call("recv", receiver, None, 3, 0) == "EFAULT"
    assert call("sendmsg", sender, None, 0) == call("bind", new_socket(), None, 16) == "EFAULT"


@case
def the_accidents_of_linux_are_not_copied():
    sender, _ = bound(HOST_B, congestible=True)
    sendto(sender, b"", (HOST_A, 0))
    assert recvmsg(sender)[1:3] == (b"", (HOST_A, 0))
    receiver, address = small_receiver()
    batch = Batch((b"a", address), (b"b", address))
    assert call("sendmmsg", sender, batch.array, 2, 0) == 2
    assert [recv(receiver), recv(receiver, flags=socket.MSG_OOB)] == [b"a", b"b"]
    congest(sender, address)
    assert sendto(sender, b"c", address, socket.MSG_DONTWAIT) == "ENOBUFS"


@case("KEELGRAM_STALL_TIMEOUT=0")
def loopback_congests_at_its_cap_and_never_drops():
    sender, receiver, address = pair()
    message = bytes(100_000)
    accepted = next(n for n in range(20_000) if sendto(sender, message, address, socket.MSG_DONTWAIT) != len(message))
    assert sendto(sender, message, address, socket.MSG_DONTWAIT) == "ENOBUFS"
    assert accepted > 50
    assert all(len(recv(receiver, 200_000)) == len(message) for _ in range(accepted))
    assert recv(receiver, flags=socket.MSG_DONTWAIT) == "EAGAIN"


@case("KEELGRAM_RAILS=usable,lo")
def only_interfaces_that_carry_rds_are_listed_and_bound():
    subprocess.run("""ip link add usable type veth peer name unusable
        ip address add 10.77.1.1/24 dev usable && ip link set usable up
        ip address add 10.77.2.1/24 dev unusable && ip link set unusable up""", shell=True, check=True)
    room = array.array("B", bytes(4000))
    length, _ = struct.unpack("iP", fcntl.ioctl(new_socket(), 0x8912, struct.pack("iP", 4000, room.buffer_info()[0])))
    names = {room[start : start + 16].tobytes().rstrip(b"\0") for start in range(0, length, 40)}
    assert b"usable" in names and b"unusable" not in names, names
    assert bind(new_socket(), ("10.77.1.1", 0)) == bind(new_socket(), ("10.77.2.1", 0)) == 0
    subprocess.run("ip link set unusable down", shell=True, check=True)
    assert bind(new_socket(), ("10.77.2.1", 0)) == "EADDRNOTAVAIL"


def kernel_answer(family):
    code = f"import socket; socket.socket({family}, socket.SOCK_SEQPACKET)"
    return subprocess.run(python(code), env={}, capture_output=True).returncode == 0


@case("KEELGRAM_FAMILY=63")
def another_family_leaves_rds_to_the_kernel():
    receiver, sender = (call("socket", 63, socket.SOCK_SEQPACKET, 0) for _ in range(2))
    assert bind(receiver, (HOST_A, 4000)) == bind(sender, (HOST_A, 0)) == 0
    assert get_option(receiver, socket.SOL_SOCKET, socket.SO_DOMAIN) == 63
    sendto(sender, b"a", (HOST_A, 4000))
    assert recv(receiver) == b"a"
    assert isinstance(call("socket", AF_RDS, socket.SOCK_SEQPACKET, 0), int) == kernel_answer(AF_RDS)


@case("KEELGRAM_FAMILY=off")
def off_leaves_rds_to_the_kernel():
    assert isinstance(call("socket", AF_RDS, socket.SOCK_SEQPACKET, 0), int) == kernel_answer(AF_RDS)


main()
