"""Builds and runs the programs in programs/, which stage what no common tool can."""

import json
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from .hosts import Pair, Settings, next_port
from .process import number
from .tools import Sample

SOURCES = Path(__file__).parent / "programs"
COUNTED_CALLS = ("read", "write", "sendto", "recvfrom", "poll", "select", "epoll_wait")


def build(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    changed = max(source.stat().st_mtime for source in SOURCES.iterdir())
    for source in SOURCES.glob("*.c"):
        program = directory / source.stem
        if not program.exists() or program.stat().st_mtime < changed:
            subprocess.run(["cc", "-O2", "-Wall", "-o", program, source], check=True)


def command_for(pair: Pair, program: str, **options: object) -> list[object]:
    return [pair.programs / program, *(f"{name}={value}" for name, value in options.items())]


def result(output: str) -> Sample:
    sample: Sample = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return sample


def run(pair: Pair, settings: Settings | None, program: str, **options: object) -> Sample:
    """Runs a program that forks and pins both ends itself."""
    cpus = {"client_cpu": pair.client.cpu, "server_cpu": pair.server.cpu}
    command = command_for(pair, program, port=next_port(), **{**cpus, **options})
    with replace(pair.client, cpu=None).start(command, settings) as process:
        return result(process.finish())


def idle_peers(pair: Pair, settings: Settings, peers: int) -> Sample:
    command = command_for(pair, "idle_peers", address=pair.server.address, port=next_port(), peers=peers)
    with tempfile.TemporaryDirectory() as directory:
        stats = Path(directory, "hub.json")
        with pair.server.start(command, {**settings, "KEELGRAM_STATS_FILE": str(stats)}) as hub:
            hub.expect("ready")
            with pair.client.start([*command, "role=peers"], settings):
                sample = result(hub.finish())
        return {**sample, "peers_routed": json.loads(stats.read_text())["counters"]["rx_tcp"]}


def bystander(pair: Pair, settings: Settings | None, **options: object) -> Sample:
    command = command_for(pair, "bystander", address=pair.server.address, port=next_port(), **options)
    with pair.server.start(command, settings) as server:
        server.expect("ready")
        with pair.client.start([*command, "role=clients"], settings) as clients:
            return result(clients.finish())


def instructions(pair: Pair, settings: Settings | None, **options: object) -> Sample:
    """Instructions for each call on a descriptor that is not routed."""
    calls = 10_000
    with tempfile.TemporaryDirectory() as directory:
        callgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={directory}/out"]
        command = [*callgrind, *command_for(pair, "unrouted", port=next_port(), calls=calls, **options)]
        with pair.client.start(command, settings) as process:
            process.finish()
        dumps = [dump.read_text() for dump in Path(directory).iterdir()]
    return {
        name[1]: round(number(r"^summary: (\d+)", dump) / calls)
        for dump in dumps
        if (name := re.search(r"Client Request: (\w+)", dump))
    }
