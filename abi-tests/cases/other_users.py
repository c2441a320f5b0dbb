"""A busy flow between two users moves to a ring, and keeps the promises of the door."""

import mmap
import os
import select
import signal
import socket
import struct
import time

from doors import DATAGRAM, FREE_PORT, cookie, hand_in, knock, letter, udp_door
from suite import Gate, become, case, drain, main
from udp_probe import LO, at, attempt, child, client, echo, polled, server

RECEIVER, SENDER = 4001, 4002
WARM_UP = 100
FIRST_RECORD = 4096


def rings():
    with open("/proc/self/maps") as maps:
        return sum("keelgram-rings" in line for line in maps)


def numbered(count):
    return [b"%d" % number for number in range(count)]


def converse(receive, send):
    """Runs each in a child of its own user, once the flow from `send` to `receive` has its ring."""
    bound = Gate()

    def serve():
        become(RECEIVER)
        s = server()
        bound.open()
        for _ in range(WARM_UP):
            echo(s)
        assert rings() == 2, "one each way"
        return receive(s)

    def ask():
        become(SENDER)
        bound.wait()
        c = client()
        for _ in range(WARM_UP):
            c.send(b"warm")
            c.recv(9)
        assert rings() == 2, "one each way"
        return send(c)

    return child(serve), child(ask)


@case("root")
def datagrams_outlive_a_killed_sender_and_wait_for_a_stopped_receiver():
    """There are more of them than the ring holds, so the last go through the door."""
    stopped, sent = Gate(), numbered(4500)

    def receive(s):
        os.kill(os.getpid(), signal.SIGSTOP)
        return [s.recv(9) for _ in sent] == sent

    def send(c):
        stopped.wait()
        for each in sent:
            c.send(each)
        os.kill(os.getpid(), signal.SIGKILL)

    receiver, sender = converse(receive, send)
    assert os.WIFSTOPPED(os.waitpid(receiver.pid, os.WUNTRACED)[1])
    stopped.open()
    assert sender() == "status -9"
    os.kill(receiver.pid, signal.SIGCONT)
    assert receiver() == "True"


@case("root")
def a_stream_keeps_its_order_as_rings_come_and_go():
    sent = numbered(60_000)
    receiver, sender = converse(lambda s: [s.recv(9) for _ in sent] == sent, lambda c: all(map(c.send, sent)))
    assert (sender(), receiver()) == ("True", "True")


@case("root")
def every_kind_of_wait_sees_a_datagram_once_its_send_has_returned():
    asked, sent = Gate(), Gate()

    def receive(s):
        epoll = select.epoll()
        epoll.register(s, select.EPOLLIN)
        looks = [lambda: epoll.poll(0), lambda: select.select([s], [], [], 0)[0], lambda: polled(s, 0) == "IN", list]
        for look in looks * 20:
            asked.open()
            sent.wait()
            assert (look is list or look()) and drain(s) == [b"a"]

    def send(c):
        for _ in range(80):
            asked.wait()
            c.send(b"a")
            sent.open()

    assert [join() for join in converse(receive, send)] == ["ok", "ok"]


@case("root")
def a_forked_reader_gets_what_was_in_the_ring_and_what_follows():
    first_sent, forked, sent = Gate(), Gate(), numbered(200)

    def receive(s):
        first_sent.wait()
        reader = child(lambda: [s.recv(9) for _ in sent] == sent)
        forked.open()
        return reader(), rings()

    def send(c):
        for number, each in enumerate(sent):
            if number == 100:
                first_sent.open()
                forked.wait()
            c.send(each)

    assert [join() for join in converse(receive, send)] == ["[True,1]", "ok"]


@case("root")
def a_closed_socket_refuses_as_it_would_on_linux():
    closed = Gate()

    def receive(s):
        s.close()
        closed.open()

    def send(c):
        closed.wait()
        c.send(b"a")
        return attempt(c.recv, 9)

    assert [join() for join in converse(receive, send)] == ["ok", "ECONNREFUSED"]


def by_hand(act, meanwhile=list):
    """Gives `act` a ring from `FREE_PORT`, and returns what its socket then reads up to an honest sender's datagram."""
    granted, prepared, done = Gate(), Gate(), Gate()
    door_reader, door_writer = os.pipe()

    def serve():
        become(RECEIVER)
        s = server()
        drain(s)
        os.write(door_writer, udp_door(cookie(s)).encode())
        assert s.recv(9) == b"first"
        granted.wait()
        held = meanwhile()
        prepared.open()
        got = list(iter(lambda: s.recv(99), b"honest"))
        done.open()
        return got, rings(), len(held)

    def stranger():
        become(SENDER)
        door = os.read(door_reader, 99).decode()
        request = bytearray(letter(DATAGRAM, (LO, FREE_PORT), at(), b"first"))
        request[6] = 1
        (file,) = socket.recv_fds(hand_in(door, request), 99, 9)[1]
        assert attempt(os.ftruncate, file, 0) == "EPERM"
        granted.open()
        prepared.wait()
        act(mmap.mmap(file, 0))
        knock(door).close()
        client().send(b"honest")
        done.wait()

    receiver, sender = child(serve), child(stranger)
    assert sender() == "ok"
    return receiver()


def write(length, end=64):
    def act(ring):
        ring[FIRST_RECORD : FIRST_RECORD + 20] = struct.pack("=IIQ4s", length, 0, 0, b"ring")
        ring[:8] = struct.pack("=Q", end)

    return act


@case("root")
def a_damaged_ring_is_closed_and_harms_no_other_sender():
    intact = by_hand(write(12))
    assert "ring" in intact and intact.endswith(",1,0]"), intact
    for act in write(1 << 31), write(3), write(12, end=1 << 40):
        assert by_hand(act) == "[[],0,0]"


@case("root")
def a_ring_is_no_use_once_another_user_has_its_source():
    def take_the_port():
        thief = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        thief.bind((LO, FREE_PORT))
        # The last check holds for one tick of the clock.
        time.sleep(0.03)
        return [thief]

    assert by_hand(write(12), take_the_port) == "[[],0,1]"


main()
