"""Reads a numbered stream, and prints each number, while its socket keeps changing hands.

    changing_holders.py WAY udp|rds [DESCRIPTOR]
"""

import ctypes
import os
import signal
import socket
import struct
import subprocess
import sys

ADDRESS, NOBODY, END = ("10.77.1.2", 5000), 65534, -1
TURN = 300  # datagrams that each holder reads
WAY, KIND = sys.argv[1:3]


def take_turn(server):
    for _ in range(TURN):
        (number,) = struct.unpack_from("l", server.recv(99))
        os.write(1, b"ended " if number == END else b"%d " % number)
        if number == END:
            signal.pause()  # the sender may still need an acknowledgement


def successor(descriptor):
    return [sys.executable, "-BS", __file__, WAY, KIND, str(descriptor)]


def fork(server):
    if os.fork():
        sys.exit()


def daemon(server):
    assert ctypes.CDLL(None).daemon(1, 1) == 0


def kill(server):
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)


def execute(server):
    server.set_inheritable(True)
    os.execv(sys.executable, successor(server.fileno()))


def spawn(server):
    subprocess.Popen(successor(server.fileno()), pass_fds=[server.fileno()])
    sys.exit()


def scm_rights(server):
    ours, theirs = socket.socketpair()
    subprocess.Popen(successor(theirs.fileno()), pass_fds=[theirs.fileno()])
    socket.send_fds(ours, [b"."], [server.fileno()])
    server.close()
    sys.exit()


def confine(server):
    """The first holder gives up its files and its privilege, and later ones inherit that."""
    if os.getuid():
        return fork(server)
    os.chroot(os.getcwd())
    os.setresuid(NOBODY, NOBODY, NOBODY)


def prefork(server):
    """The master reads no more. It keeps three workers, each killed after its turn."""
    for started in range(1000):
        if started >= 3:
            os.wait()
        if not os.fork():
            take_turn(server)
            os.kill(os.getpid(), signal.SIGKILL)


def obtain():
    if len(sys.argv) == 4:
        given = socket.socket(fileno=int(sys.argv[3]))
        return socket.socket(fileno=socket.recv_fds(given, 1, 1)[1][0]) if WAY == "scm_rights" else given
    kind = (socket.AF_RDS, socket.SOCK_SEQPACKET) if KIND == "rds" else (socket.AF_INET, socket.SOCK_DGRAM)
    new = socket.socket(*kind)
    new.bind(ADDRESS)
    print("ready", flush=True)
    return new


held = obtain()
while True:
    take_turn(held)
    globals()[WAY](held)
