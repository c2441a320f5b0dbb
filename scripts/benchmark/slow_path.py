"""A second path between two namespaces, with a delay. It needs only TUN, which more kernels have than netem."""

import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from .hosts import Pair

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
ADDRESSES = ("10.79.0.1", "10.79.0.2")


def _relay(near: int, far: int, delay: float, stop: threading.Event) -> None:
    under_way: deque[tuple[float, int, bytes]] = deque()
    while not stop.is_set():
        wait = max(0.0, under_way[0][0] - time.monotonic()) if under_way else 0.05
        for device in select.select([near, far], [], [], wait)[0]:
            under_way.append((time.monotonic() + delay, far if device == near else near, os.read(device, 1 << 16)))
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])


@contextmanager
def slow_path(pair: Pair, round_trip_seconds: float) -> Iterator[Pair]:
    with ExitStack() as stack:
        devices = []
        for name, host, address in zip(["slow0", "slow1"], [pair.client, pair.server], ADDRESSES, strict=True):
            devices.append(device := os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, device)
            fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
            if host.enter:
                subprocess.run(["ip", "link", "set", name, "netns", host.enter[-1]], check=True)
            commands = f"address add {address}/24 dev {name}\nlink set {name} up"
            subprocess.run([*host.enter, "ip", "-batch", "-"], input=commands, text=True, check=True)
        stop = threading.Event()
        relay = threading.Thread(target=_relay, args=(*devices, round_trip_seconds / 2, stop))
        relay.start()
        stack.callback(relay.join)
        stack.callback(stop.set)
        yield replace(pair, server=replace(pair.server, address=ADDRESSES[1]))
