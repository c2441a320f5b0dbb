"""Measures another build of the library beside this one."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from .hosts import Pair
from .model import Contender, Row, Target, ratio
from .report import COLUMNS
from .staged import COUNTED_CALLS
from .tools import Sample

COSTS = ("median_us", "mean_us", "cpu_us", "setup_us", "each_kib", "core_percent", *COUNTED_CALLS)
RATES = ("per_second", "mb_per_second")
NOISE = 0.1


def find(name: str, root: Path, builds: Path) -> Path:
    """The file of this name, or else a release build of this commit. Raises LookupError."""
    if Path(name).is_file():
        return Path(name).resolve()
    git = ["git", "-C", str(root)]
    lookup = [*git, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"]
    if not (commit := subprocess.run(lookup, capture_output=True, text=True, check=False).stdout.strip()):
        raise LookupError(name)
    library = builds / f"libkeelgram-{commit}.so"
    if not library.exists():
        source, target = builds / "source", builds / "target"
        shutil.rmtree(source, ignore_errors=True)
        source.mkdir(parents=True)
        archive = subprocess.run([*git, "archive", commit], stdout=subprocess.PIPE, check=True).stdout
        # With the commit's own times, Cargo would take the last baseline's objects for fresh.
        subprocess.run(["tar", "--extract", "--touch"], input=archive, cwd=source, check=True)
        build = ["cargo", "build", "--locked", "--release", "--lib", "--target-dir", str(target)]
        subprocess.run(build, cwd=source, check=True)
        shutil.copy(target / "release/libkeelgram.so", library)
    return library


def _twin(contender: Contender, library: str) -> Contender:
    def measure(pair: Pair) -> Sample:
        client, server = (replace(host, library=library) for host in (pair.client, pair.server))
        return contender.measure(replace(pair, client=client, server=server))

    return Contender(f"{contender.name}-baseline", f"{contender.label}, baseline", measure)


def beside(row: Row, library: str) -> Row:
    """The row's runs of the library, each next to the same run of the baseline."""
    contenders, targets = [], []
    for own in (contender for contender in row.contenders if contender.loads_library):
        twin = _twin(own, library)
        contenders += [own, twin]
        for metric in (*COSTS, *RATES):
            text = f"{own.name}: {COLUMNS[metric]} over the baseline's"
            at_least, at_most = (None, 1 + NOISE) if metric in COSTS else (1 - NOISE, None)
            targets.append(Target(text, ratio(metric, own.name, twin.name), "×", at_least, at_most, is_optional=True))
    return replace(row, contenders=contenders, targets=targets)
