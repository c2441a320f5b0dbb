#!/usr/bin/env python3
"""A UDP echo server on asyncio, and a client on a plain socket.

    udp_echo.py serve PORT
    udp_echo.py ask PORT COUNT
"""

import asyncio
import socket
import subprocess
import sys
from typing import cast

HOST = "127.0.0.1"


class Echo(asyncio.DatagramProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.DatagramTransport, transport)

    def datagram_received(self, data: bytes, addr: tuple[str, int]) -> None:
        self.transport.sendto(data, addr)


async def serve(port: int) -> None:
    await asyncio.get_running_loop().create_datagram_endpoint(Echo, local_addr=(HOST, port))
    print("ready", flush=True)
    await asyncio.Event().wait()


def ask(port: int, count: int) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(30)
        for number in range(count):
            message = b"message %d" % number
            sock.sendto(message, (HOST, port))
            if number == count // 2:
                # A child that closes its copy of the socket must not disturb the reply.
                subprocess.run(["true"], check=True)
            if sock.recv(100) != message:
                sys.exit(f"no faithful echo of {message!r}")
    print(f"echoed={count}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", port]:
            asyncio.run(serve(int(port)))
        case ["ask", port, count]:
            ask(int(port), int(count))
        case _:
            sys.exit(__doc__)
