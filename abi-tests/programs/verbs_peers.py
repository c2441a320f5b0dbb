"""UDP programs for the tests of the verbs link. Each serves or calls port 5000.

verbs_peers.py echo ADDRESS                  obeys lines of input meanwhile: see `obey`
verbs_peers.py sink ADDRESS SENDERS          takes that many numbered_stream senders at once
verbs_peers.py call SERVER SOURCE...         a round from each source, and more at each line of input
verbs_peers.py fork SERVER SOURCE            has verbs objects of its own, calls, and forks
"""

import ctypes
import os
import select
import socket
import struct
import sys
import time

PORT = 5000


def bound(address, port=0):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind((address, port))
    sock.settimeout(50)
    return sock


def obey(order):
    if order == "setuid":
        os.setgid(65534)
        os.setuid(65534)
    elif order == "setgroups":
        os.setgroups([])
    elif order == "chroot":
        os.chroot("/var/tmp")
    elif order == "rest":
        before = time.process_time()
        time.sleep(2)
        print(f"busy_percent={(time.process_time() - before) * 50:.0f}")
    print("did", order, flush=True)


def echo(address):
    sock = bound(address, PORT)
    print("ready", flush=True)
    while True:
        if sock in select.select([sock, 0], [], [])[0]:
            sock.sendto(*sock.recvfrom(65536))
        elif orders := os.read(0, 100):
            for order in orders.decode().split():
                obey(order)
        else:
            return


def sink(address, senders):
    sock, expected, ended = bound(address, PORT), {}, 0
    print("ready", flush=True)
    while ended < int(senders):
        data, source = sock.recvfrom(65536)
        number, size = struct.unpack_from("qq", data)
        assert size == len(data) and number in (-1, expected.get(source, 0)), (source, number)
        expected[source] = expected.get(source, 0) + 1
        ended += number == -1
    print(f"received={sum(expected.values()) - ended}")


def round_trips(socks, server):
    for size in (64, 30000):
        for sock in socks:
            data = os.urandom(size)
            sock.sendto(data, (server, PORT))
            assert sock.recv(65536) == data


def call(server, *sources):
    socks, rounds = [bound(source) for source in sources], 0
    while not rounds or sys.stdin.readline():
        round_trips(socks, server)
        rounds += 1
        print(f"round {rounds} done", flush=True)


def device_mappings():
    with open("/proc/self/maps") as maps:
        return {line for line in maps if "/dev/infiniband/" in line}


def fork(server, source):
    verbs, pointer = ctypes.CDLL("libibverbs.so.1"), ctypes.c_void_p
    verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
    verbs.ibv_open_device.restype = pointer
    context = verbs.ibv_open_device(pointer(verbs.ibv_get_device_list(None)[0]))
    verbs.ibv_create_cq(pointer(context), 16, None, None, 0)
    own = device_mappings()
    assert own
    round_trips([bound(source)], server)
    if os.fork() == 0:
        os._exit(not own <= device_mappings())
    assert os.wait()[1] == 0, "the child lost the program's own queue"


{"echo": echo, "sink": sink, "call": call, "fork": fork}[sys.argv[1]](*sys.argv[2:])
