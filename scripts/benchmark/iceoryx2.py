"""Builds and runs programs/iceoryx2, which measures iceoryx2 through its own API."""

import functools
import os
import subprocess
from pathlib import Path

from . import staged
from .hosts import Pair, next_port
from .process import Failed
from .tools import Sample


@functools.cache
def _built(directory: Path) -> Path:
    """scripts/bench has fetched the crates, which cannot be done from inside the benchmark's namespace."""
    target = directory / "iceoryx2"
    command = ["cargo", "build", "--frozen", "--release", "--target-dir", str(target)]
    result = subprocess.run(command, cwd=staged.SOURCES / "iceoryx2", capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise Failed(f"cannot build the iceoryx2 program: {result.stderr.strip()[-400:]}")
    return target / "release/iceoryx2-pair"


def _run(pair: Pair, server_role: str, client_role: str, size: int) -> Sample:
    program, name = _built(pair.programs), f"keelgram-bench-{os.getpid()}-{next_port()}"
    with pair.server.start([program, server_role, name, size]) as server:
        server.expect("ready")
        with pair.client.start([program, client_role, name, size]) as client:
            return staged.result(client.finish() + server.finish())


def latency(pair: Pair) -> Sample:
    return _run(pair, "echo", "ask", 64)


def rate(pair: Pair, size: int) -> Sample:
    return _run(pair, "count", "flood", size)
