"""Odd peers for the numbered stream of tests/sessions. The first argument names one."""

import ctypes
import errno
import os
import random
import resource
import signal
import socket
import struct
import sys
import time

HOST, PORT, DISCOVERY_PORT, LISTEN_PORT = "10.77.1.2", 5000, 6556, 6560
END = -1


def unbound(is_rds):
    return socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET) if is_rds else socket.socket(type=socket.SOCK_DGRAM)


def bound(is_rds=False):
    server = unbound(is_rds)
    server.bind((HOST, PORT))
    print("ready", flush=True)
    return server


def next_number(server):
    return struct.unpack_from("l", server.recv(99))[0]


def count():
    """Reads until two streams have ended."""
    server = bound()
    next_number(server)
    print("flowing", flush=True)
    for _ in range(2):
        while next_number(server) != END:
            pass


def die(kind=None):
    """Is killed in mid-stream."""
    server = bound(kind == "--rds")
    print(f"last={max(next_number(server) for _ in range(200))}", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def damaged():
    """Spoils entries of its own inbox that a stream will soon reach, and reads on well past them."""
    server = bound()
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    inbox = next(path for path in paths if os.path.lexists(path) and "keelgram-inbox" in os.readlink(path))
    os.pwrite(os.open(inbox, os.O_WRONLY), b"\x77" * 4096, 32768)
    while next_number(server) < 8000:
        pass


def crowd():
    """Sends the last datagram of a stream after 100 sockets have each tried a port beside it."""
    for port in [PORT + 1] * 100 + [PORT]:
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.sendto(struct.pack("5l", END, 40, 0, 0, 0), (HOST, port))


def unacknowledged():
    """Prints the oldest message that some process here has sent and not had acknowledged."""
    observer = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    room, length = ctypes.create_string_buffer(1 << 20), ctypes.c_int()
    while not length.value:
        time.sleep(0.02)
        length.value = len(room)
        assert ctypes.CDLL(None).getsockopt(observer.fileno(), 276, 10004, room, ctypes.byref(length)) == 26
    size, source, destination = struct.unpack_from("=8xI4s4s", room)
    print(size, socket.inet_ntoa(source), socket.inet_ntoa(destination), *struct.unpack_from("!HH", room, 20))


def unlinked():
    """Tries an RDS message to the other host, and lives until its input ends."""
    client = unbound(is_rds=True)
    client.bind(("10.77.1.1", 0))
    try:
        client.sendto(b"x", (HOST, PORT))
    except OSError as error:
        print(errno.errorcode[error.errno])
    print("ready", flush=True)
    sys.stdin.read()


def starved():
    """Can open no descriptor until a line of input comes."""
    with bound():
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        print("starved", flush=True)
        sys.stdin.readline()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        sys.stdin.read()


def converse(role, kind):
    """The server echoes. The client asks once for each line of input, from a new socket each time."""
    is_rds = kind == "rds"
    if role == "server":
        server = bound(is_rds)
        while True:
            server.sendto(*server.recvfrom(99))
    for line in sys.stdin:
        with unbound(is_rds) as client:
            client.bind(("10.77.1.1", 0))
            client.sendto(line.encode(), (HOST, PORT))
            print(client.recv(99).decode(), flush=True)


def mirror(count):
    """Answers each request with its source port."""
    server = bound()
    for _ in range(int(count)):
        _, source = server.recvfrom(9)
        server.sendto(b"%d" % source[1], source)


def fresh_sockets(count):
    """Makes each request from a new socket."""
    for _ in range(int(count)):
        with unbound(is_rds=False) as client:
            client.sendto(b"?", (HOST, PORT))
            assert client.recvfrom(9) == (b"%d" % client.getsockname()[1], (HOST, PORT))


def garbage():
    """Sends seeded noise, bare and behind a true preamble, to the test receiver's own ports."""
    noise = random.Random(1)
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    for round_number in range(300):
        start = noise.choice([b"", b"KEEL\1", b"KEEL\2", b"KEEL\1" + bytes(8) + b"\1"])
        message = (start + noise.randbytes(2000))[: noise.choice([0, 3, 14, 60, 400, 2000])]
        for port in DISCOVERY_PORT, LISTEN_PORT:
            datagrams.sendto(message, (HOST, port))
        if round_number % 5 == 0:
            with socket.create_connection((HOST, LISTEN_PORT)) as stream:
                stream.sendall(message)


globals()[sys.argv[1]](*sys.argv[2:])
