"""Door messages written by hand, in the format of engine/socket/src/door/message.rs."""

import contextlib
import socket
import struct

SO_COOKIE = 57
ONE_DATAGRAM, DATAGRAM, CLAIM = 0, 1, 3
FREE_PORT = 40000


def cookie(sock):
    return struct.unpack("Q", sock.getsockopt(socket.SOL_SOCKET, SO_COOKIE, 8))[0]


def udp_door(number):
    return f"\0keelgram/udp/{number:x}"


def knock(door):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(door)
    return connection


def letter(purpose, source, destination, payload=b""):
    hosts = (socket.inet_pton(socket.AF_INET6, f"::ffff:{host}") for host, _ in (source, destination))
    record = struct.pack("=16s16sQIHHHBBB11x", *hosts, 0, 1, source[1], destination[1], 0, 0, 64, 0)
    return b"KGd\1" + struct.pack("=B3xQ", purpose, 0) + record + payload


def hand_in(door, each, files=()):
    """A holder ends a connection that stays silent for a moment, and the sender knocks again."""
    while True:
        connection = knock(door)
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            socket.send_fds(connection, [each], files)
            return connection
