"""Builds and runs the Go programs in programs/go."""

import functools
import os
import subprocess
from pathlib import Path

from . import staged
from .hosts import Pair, Settings, next_port
from .process import Failed
from .tools import Sample


@functools.cache
def _built(directory: Path, name: str, is_static: bool) -> Path:
    program = directory / f"go-{name}-{'static' if is_static else 'dynamic'}"
    variables = {**os.environ, "CGO_ENABLED": "0" if is_static else "1", "CC": "cc", "GO111MODULE": "off"}
    command = [os.environ.get("BENCH_GO", "go"), "build", "-o", str(program)]
    sources = staged.SOURCES / "go" / name
    result = subprocess.run(command, cwd=sources, env=variables, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise Failed(f"cannot build {name}: {result.stderr.strip()}")
    return program


def _launcher(pair: Pair) -> Path:
    return Path(pair.client.library).with_name("keelgram")


def _end(pair: Pair, settings: Settings | None, is_static: bool, *arguments: str) -> list[object]:
    launch: list[object] = [_launcher(pair), "run", "--"] if is_static and settings is not None else []
    return [*launch, _built(pair.programs, "pair", is_static), *arguments]


def latency(pair: Pair, settings: Settings | None, network: str, is_static: bool) -> Sample:
    where = (network, f"{pair.server.address}:{next_port()}")
    with pair.server.start(_end(pair, settings, is_static, "echo", *where), settings) as server:
        server.expect("ready")
        with pair.client.start(_end(pair, settings, is_static, "ask", *where), settings) as client:
            return staged.result(client.finish())


def rate(pair: Pair, settings: Settings | None, network: str, is_static: bool) -> Sample:
    where = (network, f"{pair.server.address}:{next_port()}")
    with pair.server.start(_end(pair, settings, is_static, "count", *where), settings) as server:
        server.expect("ready")
        with pair.client.start(_end(pair, settings, is_static, "flood", *where), settings) as client:
            sent = staged.result(client.finish())["sent"]
        sample = staged.result(server.finish())
    return {**sample, "loss_percent": 100 * (sent - sample["datagrams"]) / sent}


def start_up(pair: Pair, settings: Settings | None, is_static: bool) -> Sample:
    through = {"through": _launcher(pair)} if is_static and settings is not None else {}
    return staged.run(pair, settings, "start_up", **through, path=_built(pair.programs, "large", is_static))
