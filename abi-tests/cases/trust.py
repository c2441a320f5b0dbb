"""No new doors: what another user can and cannot do to a routed socket.

The letters here are written by hand, in the format of engine/socket/src/door/message.rs. Each
refusal is paired with an honest letter that is accepted, so that a stale format cannot pass.
"""

import contextlib
import fcntl
import os
import random
import socket
import time

from doors import CLAIM, DATAGRAM, FREE_PORT, ONE_DATAGRAM, cookie, hand_in, knock, letter, udp_door
from suite import NOBODY, Gate, become, case, drain, library_files, main, until, warm, warm_pair
from af_rds_probe import bound, recvmsg
from udp_probe import ANY, LO, LO2, at, attempt, call, child, client, echo, polled, server, udp


def as_user(user, function, holding=()):
    """Runs `function` in a child that has let go of the sockets in `holding` and become `user`."""

    def run():
        for sock in holding:
            sock.close()
        become(user)
        return function()

    return child(run)


def files_granted(s, user, purpose, proof=()):
    """How many descriptors the door of `s` hands to `user`."""
    door, gate = udp_door(cookie(s)), Gate()

    def ask():
        connection = hand_in(door, letter(purpose, (LO, FREE_PORT), at()), [make() for make in proof])
        gate.open()
        return len(socket.recv_fds(connection, 99, 9)[1])

    asker = as_user(user, ask, [s])
    gate.wait()
    polled(s, 0.1)
    drain(s)
    return int(asker())


@case("root")
def only_a_trusted_user_is_given_the_inbox():
    s = server()
    assert files_granted(s, NOBODY, DATAGRAM) == 0
    assert files_granted(s, 0, DATAGRAM) > 0


@case("root")
def a_claim_needs_the_socket_itself():
    s = server()
    assert files_granted(s, NOBODY, CLAIM) == 0
    assert files_granted(s, NOBODY, CLAIM, [lambda: udp().detach()]) == 0
    copy = s.dup()
    assert files_granted(s, NOBODY, CLAIM, [copy.fileno]) > 0


def enter_namespace_as(inner):
    """Makes this process `inner`, and the only mapped user, in a new user namespace."""
    new_user_namespace, set_dumpable, outer = 0x10000000, 4, os.getuid()
    assert call("prctl", set_dumpable, 1) == 0 and call("unshare", new_user_namespace) == 0
    with open("/proc/self/uid_map", "w") as mapping:
        mapping.write(f"{inner} {outer} 1")


@case("root")
def an_unmapped_user_is_not_taken_for_nobody():
    def serve(inner):
        enter_namespace_as(inner)
        s = server()
        ready.open()
        for _ in range(200):
            s.recv(9)
        ready.open()
        done.wait()

    def send():
        ready.wait()
        c = client()
        for _ in range(200):
            c.send(b"a")
            time.sleep(0.001)
        ready.wait()
        with open("/proc/self/maps") as maps:
            return sum("keelgram-inbox" in line for line in maps)

    for inner in 1000, NOBODY:
        ready, done = Gate(), Gate()
        receiver = as_user(4001, lambda inner=inner: serve(inner))
        assert as_user(4002, send)() == "1", "the sender has only its own inbox"
        done.open()
        assert receiver() == "ok"


@case("root", "mixed")
def a_sender_does_not_take_two_unmapped_users_for_one():
    """It cannot tell whether the door is the socket's user's or a squatter's."""

    def send():
        become(4002)
        enter_namespace_as(1000)
        ready.wait()
        client().send(b"a")

    ready = Gate()
    sender, s = child(send), server()
    ready.open()
    assert (s.recv(9), sender()) == (b"a", "ok")
    with open("/proc/net/snmp") as table:
        assert [line for line in table if line.startswith("Udp:")][1].split()[1] == "1"


def maps_file(inode):
    with open("/proc/self/maps") as maps:
        mapped = any(line.split()[4] == str(inode) and "keelgram-inbox" in line for line in maps)
    return mapped or inode in [os.stat(path).st_ino for path in library_files("inbox")]


def converse(then):
    """Calls `then` with the inbox's inode, in a child that must ask root's echo server 400 times."""
    s = server()
    (inbox,) = library_files("inbox")
    inode = os.stat(inbox).st_ino

    def run():
        s.close()
        return then(inode)

    peer = child(run)
    for _ in range(400):
        echo(s)
    return peer()


def ask(c):
    for _ in range(200):
        c.send(b"a")
        c.recv(9)


@case("root")
def another_users_sender_never_holds_the_inbox():
    def run(inode):
        become(NOBODY)
        ask(c := client())
        ask(c)
        return maps_file(inode)

    assert converse(run) == "False"


@case("root")
def giving_up_root_gives_up_the_inboxes_of_others():
    def run(inode):
        ask(c := client())
        held = maps_file(inode)
        become(NOBODY)
        kept = maps_file(inode)
        ask(c)
        return held, kept, maps_file(inode)

    assert converse(run) == "[True,False,False]"


@case("root")
def proc_does_not_open_the_inbox_to_another_user():
    s, _ = warm_pair()
    paths = library_files("inbox", os.getpid())
    assert paths
    assert as_user(NOBODY, lambda: {attempt(open, path) for path in paths} == {"EACCES"}, [s])() == "True"


def post(door, letters, proof=list):
    def run():
        for each in letters:
            hand_in(door, each, proof())

    assert as_user(NOBODY, run)() == "ok"


@case("root")
def another_user_cannot_forge_a_udp_source():
    s, roots, elsewhere, mapped = server(ANY), server(k=1), client(k=2), socket.socket(socket.AF_INET6, 2)
    mapped.connect((f"::ffff:{LO}", 9))
    sources = dict(taken=roots.getsockname(), connected=elsewhere.getsockname(), mapped=(LO, mapped.getsockname()[1]),
                   privileged=(LO, 53), foreign=("192.0.2.1", FREE_PORT), honest=(LO, FREE_PORT))
    post(udp_door(cookie(s)), [letter(ONE_DATAGRAM, source, at(), label.encode()) for label, source in sources.items()])
    assert [s.recv(99), *drain(s)] == [b"honest"]


@case("root")
def privileged_ports_are_those_that_the_host_says():
    s = server()
    for first in (53, FREE_PORT):
        with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
            setting.write(str(first))
        post(udp_door(cookie(s)), [letter(ONE_DATAGRAM, (LO, port), at(), b"a") for port in (first - 1, first)])
        assert (s.recvfrom(9), drain(s)) == ((b"a", (LO, first)), [])


@case("root")
def a_warrant_serves_only_from_root_and_for_the_user_and_socket_that_it_names():
    def warrant(user, sock):
        file = os.memfd_create("warrant", os.MFD_ALLOW_SEALING)
        os.write(file, f"keelgram warrant 1 for {user}\n{udp_door(cookie(sock))[1:]}".encode())
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE)
        return [file]

    s, roots = server(), server(k=1)
    issued = dict(user=warrant(NOBODY - 1, roots), socket=warrant(NOBODY, s), honest=warrant(NOBODY, roots))
    proofs = dict(homemade=lambda: warrant(NOBODY, roots), **{label: files.copy for label, files in issued.items()})
    for label, proof in proofs.items():
        post(udp_door(cookie(s)), [letter(ONE_DATAGRAM, at(k=1), at(), label.encode())], proof)
    assert [s.recv(99), *drain(s)] == [b"honest"]


@case("root", "KEELGRAM_UDP_PORTS=53,47000")
def a_daemon_that_gave_up_root_still_sends_from_its_privileged_port():
    def run():
        s.close()
        daemon = udp()
        daemon.bind((LO, 53))
        become(NOBODY)
        for _ in range(50):
            daemon.sendto(b"a", at())
        heard.wait()

    s, heard = server(), Gate()
    sender = child(run)
    assert [s.recvfrom(9) for _ in range(50)] == [(b"a", (LO, 53))] * 50
    heard.open()
    assert sender() == "ok"


@case("root")
def a_forged_source_cannot_follow_an_honest_one():
    s = server()
    door = udp_door(cookie(s))

    def run():
        honest, forged = (letter(DATAGRAM, (LO, port), at(), b"%d" % port) for port in (FREE_PORT, 53))
        until(lambda: attempt(hand_in(door, honest).send, forged) == len(forged))

    # A holder of the socket is no stranger, and could answer its own knock.
    assert as_user(NOBODY, run, [s])() == "ok"
    assert {s.recv(99), *drain(s)} == {b"%d" % FREE_PORT}


@case("root")
def the_door_admits_only_what_the_kernel_would_deliver():
    s = server()
    s.connect((LO, FREE_PORT))
    ends = dict(host=((LO, FREE_PORT), at(LO2)), port=((LO, FREE_PORT), at(k=1)), peer=((LO, FREE_PORT + 1), at()),
                honest=((LO, FREE_PORT), at()))
    post(udp_door(cookie(s)), [letter(ONE_DATAGRAM, *pair, label.encode()) for label, pair in ends.items()])
    assert [s.recv(99), *drain(s)] == [b"honest"]


@case("root")
def another_user_cannot_forge_an_rds_source():
    (receiver, address), (_, roots) = bound(LO, 4000), bound(LO, 4001)
    sources = dict(taken=roots, ping=(LO, 0), foreign=("192.0.2.1", FREE_PORT), honest=(LO, FREE_PORT))
    post(f"\0keelgram/rds/{LO}:4000",
         [letter(ONE_DATAGRAM, source, address, label.encode()) for label, source in sources.items()])
    assert recvmsg(receiver).data == b"honest"
    assert recvmsg(receiver, flags=socket.MSG_DONTWAIT).result == "EAGAIN"


@case("root", "mixed")
def a_door_opened_by_another_user_only_forces_kernel_udp():
    s, squatting, finished = udp(), Gate(), Gate()
    name = udp_door(cookie(s))

    def squat():
        door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        door.bind(name)
        door.listen(999)
        squatting.open()
        finished.wait()
        heard = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                heard += door.accept()[0].recv(999)
        return heard

    squatter = as_user(NOBODY, squat, [s])
    squatting.wait()
    s.bind(at())
    warm(s, client())
    finished.open()
    assert squatter() == "''"


@case("root")
def garbage_and_silence_at_the_door_stop_nothing():
    s, c = warm_pair()
    door, rng = udp_door(cookie(s)), random.Random(1)
    whole = letter(DATAGRAM, (LO, 53), at(), b"payload")
    garbage = [whole[:length] for length in range(80)] + [whole[:4] + rng.randbytes(90) for _ in range(100)]
    post(door, [*garbage, rng.randbytes(100_000)])
    silent = [knock(door) for _ in range(50)]
    newcomer = as_user(NOBODY, lambda: client().send(b"new"), [s, c])
    assert s.recv(99) == b"new" and newcomer() == "3"
    warm(s, c)
    until(lambda: not drain(s) and all(polled(connection, 0) != "none" for connection in silent))


main()
