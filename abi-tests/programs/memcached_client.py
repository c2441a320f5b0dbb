"""Stores values in memcached over UDP, and fetches them in replies of several datagrams."""

import socket
import struct
import sys

FRAME = struct.Struct("!HHHH")  # request, index, total, reserved
sock = socket.socket(type=socket.SOCK_DGRAM)
sock.settimeout(30)
sock.connect(("127.0.0.1", int(sys.argv[1])))


def request(number, text):
    sock.send(FRAME.pack(number, 0, 1, 0) + text)
    parts, total = [], 1
    while len(parts) < total:
        datagram = sock.recv(2000)
        answered, index, total, _ = FRAME.unpack_from(datagram)
        assert (answered, index) == (number, len(parts))
        parts.append(datagram[FRAME.size :])
    return b"".join(parts)


for number in range(50):
    value = b"%04d" % number * 345
    assert request(number, b"set key 0 0 1380\r\n%s\r\n" % value) == b"STORED\r\n"
    assert request(number, b"get key\r\n") == b"VALUE key 0 1380\r\n%s\r\nEND\r\n" % value
print(f"fetched={number + 1}")
