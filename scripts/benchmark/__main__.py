"""Measures Keelgram beside its peers. Exits with 1 if a measurement fails."""

import argparse
import json
import os
import platform
import re
import resource
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import baseline, hosts, plot, report, runner, staged
from .model import Place, Row
from .process import Failed
from .rows import ROWS
from .runner import Json

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
PROGRAMS = TARGET / "bench" / "programs"
GROUPS = {"host": Place.HOST, "namespaces": Place.NAMESPACES, "guest": Place.GUEST}


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = options.add_argument
    add("rows", nargs="*", help=f"ROW, ROW/CONTENDER, or a group: {', '.join(GROUPS)} (default: all)")
    add("--list", action="store_true", help="list the rows and their contenders")
    add("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    add("--quick", dest="rounds", action="store_const", const=1, help="one round")
    add("--library", type=Path, help="measure this libkeelgram.so instead of building one")
    add("--baseline", metavar="LIBRARY|COMMIT", help="compare with this other build, and with nothing else")
    add("--json", type=Path, default=TARGET / "bench" / "results.json", help="where results go")
    add("--load", type=Path, metavar="JSON", help="report on an earlier run instead of measuring")
    add("--publish", action="store_true", help="rewrite the tables and plot of docs/performance.md")
    add("--remote", metavar="HOST", help="measure against this ssh host, and nothing else")
    add("--remote-address", metavar="IP", help="its address on the network to measure")
    add("--ssh", default="ssh", metavar="COMMAND", help="how to reach it (default: ssh)")
    add("--in-guest", action="store_true", help=argparse.SUPPRESS)
    return options


def chosen(names: Sequence[str], is_remote: bool) -> list[Row]:
    """Raises LookupError with a name that matches nothing."""
    rows, unused = [], set(names)
    for row in ROWS:
        if (row.place is Place.REMOTE) != is_remote:
            continue
        whole = {row.name, *(group for group, place in GROUPS.items() if place is row.place)}
        contenders = []
        for contender in row.contenders:
            matches = {*whole, f"{row.name}/{contender.name}"}.intersection(names)
            unused -= matches
            if matches or not names:
                contenders.append(contender)
        if contenders:
            rows.append(replace(row, contenders=contenders))
    if unused:
        raise LookupError(min(unused))
    return rows


def in_guest(rows: Sequence[Row], library: str, other: str | None, rounds: int) -> list[Json]:
    """Boots the guest and runs this program there."""
    names = [f"{row.name}/{contender.name}" for row in rows for contender in row.contenders]
    with tempfile.TemporaryDirectory() as out:
        results = Path(out, "results.json")
        boot = [ROOT / "scripts/rxe-vm", "--net", "rails", "--module", "rds_rdma", "--out", out]
        boot += ["--timeout", str(120 + 300 * rounds), "--env", "PYTHONPATH", "--"]
        command = [sys.executable, "-m", "benchmark", "--in-guest", "--library", library]
        command += ["--rounds", str(rounds), "--json", str(results), *names]
        command += ["--baseline", other] if other else []
        print("Booting the emulated guest.", file=sys.stderr)
        if status := subprocess.run([*map(str, boot), *command], check=False).returncode:
            raise Failed(f"the guest ended with status {status}")
        measured: list[Json] = json.loads(results.read_text())
        return measured


def at_place(place: Place, rows: Sequence[Row], options: argparse.Namespace) -> list[Json]:
    library, rounds = str(options.library), options.rounds
    if place is Place.GUEST and not options.in_guest:
        return in_guest(rows, library, options.baseline, rounds)
    if options.baseline:
        rows = [baseline.beside(row, options.baseline) for row in rows]
    match place:
        case Place.HOST:
            pair = hosts.pinned_pair(library, PROGRAMS, "127.0.0.1", "127.0.0.1")
        case Place.NAMESPACES:
            with hosts.two_namespaces(library, PROGRAMS) as pair:
                return runner.run(rows, pair, rounds)
        case Place.GUEST:
            pair = hosts.guest_pair(library, PROGRAMS)
        case Place.REMOTE:
            address = options.remote_address or socket.gethostbyname(options.remote.split("@")[-1])
            ssh = shlex.split(options.ssh)
            pair = hosts.remote_pair(library, PROGRAMS, ssh, options.remote, address)
    return runner.run(rows, pair, rounds)


def machine() -> Json:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    return {
        "cpu": re.findall(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)[0],
        "cpus": len(os.sched_getaffinity(0)),
        "is_virtual": " hypervisor" in cpuinfo,
        "kernel": ".".join(platform.release().split(".")[:2]),
    }


def measure(rows: Sequence[Row], options: argparse.Namespace) -> Json:
    if not options.remote:
        hosts.isolate()
    staged.build(PROGRAMS)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    measured = []
    for place in Place:
        if here := [row for row in rows if row.place is place]:
            try:
                measured += at_place(place, here, options)
            except (Failed, socket.gaierror) as failure:
                measured += runner.not_run(here, str(failure))
    settings = [f"{name}={text}" for name, text in os.environ.items() if name.startswith("KEELGRAM_")]
    other = ["--baseline", options.baseline] if options.baseline else []
    command = shlex.join([*settings, "scripts/bench", *other, *options.rows])
    return {"command": command, "rounds": options.rounds, "machine": machine(), "rows": measured}


def main() -> int:
    options = parser().parse_args()
    if options.list:
        for row in ROWS:
            print(f"{row.name:15} {' '.join(contender.name for contender in row.contenders)}")
        return 0
    try:
        rows = chosen(options.rows, bool(options.remote))
    except LookupError as name:
        parser().error(f"no row or contender is named {name}; --list shows them")
    if options.rounds < 1:
        parser().error("--rounds must be at least 1")
    options.library = (options.library or TARGET / "release/libkeelgram.so").resolve()
    if options.baseline:
        if options.remote or options.publish:
            parser().error("--baseline goes with neither --remote nor --publish")
        try:
            options.baseline = str(baseline.find(options.baseline, ROOT, TARGET / "bench" / "baselines"))
        except LookupError as name:
            parser().error(f"--baseline: {name} is neither a file nor a commit")

    if options.in_guest:
        options.json.write_text(json.dumps(at_place(Place.GUEST, rows, options)))
        return 0
    if options.load:
        results = json.loads(options.load.read_text())
    elif not options.library.is_file():
        parser().error(f"there is no library at {options.library}")
    else:
        results = measure(rows, options)
        options.json.write_text(json.dumps(results, indent=1) + "\n")
        print(f"Results are in {options.json}.\n", file=sys.stderr)

    print(report.for_terminal(results))
    if picture := plot.headline(results):
        beside = options.load or options.json
        (ROOT / "docs/performance.svg" if options.publish else beside.with_suffix(".svg")).write_text(picture)
    if options.publish:
        report.update_manual(ROOT / "docs/performance.md", results)
    return any(each["error"] for row in results["rows"] for each in row["contenders"])


if __name__ == "__main__":
    sys.exit(main())
