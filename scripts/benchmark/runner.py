"""Runs rows in interleaved rounds and turns them into the JSON that reports are made from."""

import statistics
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from .hosts import Pair, cores_awake, kernel_udp_sent
from .model import Contender, Round, Row, Target
from .process import Failed
from .report import brief
from .tools import Sample

Json = dict[str, Any]

MOST_KERNEL_SHARE = 0.01
"""Discovery is kernel UDP, so a routed run still sends a little of it."""
DISCOVERY_DATAGRAMS = 100
"""What a slow run may send all the same, with its repeated queries."""


def measure(contender: Contender, pair: Pair) -> Sample:
    """One run. Keelgram's counts only if the kernel did not carry it."""
    before = kernel_udp_sent()
    try:
        sample = contender.measure(pair)
    except (KeyError, OSError, StopIteration, ValueError, ZeroDivisionError) as error:
        raise Failed(f"unreadable result: {error!r}") from error
    through_kernel = kernel_udp_sent() - before
    allowed = max(DISCOVERY_DATAGRAMS, MOST_KERNEL_SHARE * sample.get("datagrams", float("inf")))
    if contender.is_keelgram and through_kernel > allowed:
        raise Failed(f"{through_kernel} datagrams went through kernel UDP")
    return sample


@dataclass
class Results:
    row: Row
    rounds: list[Round] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    def add_round(self, pair: Pair, progress: str) -> None:
        runs = {}
        # Alternating the order cancels any drift during a round.
        for contender in self.row.contenders[:: -1 if len(self.rounds) % 2 else 1]:
            print(f"{progress} {self.row.name}/{contender.name}: ", end="", file=sys.stderr, flush=True)
            try:
                runs[contender.name] = measure(contender, pair)
                print(brief(runs[contender.name]), file=sys.stderr)
            except Failed as failure:
                self.errors[contender.name] = str(failure)
                print(f"FAILED: {failure}", file=sys.stderr)
        self.rounds.append(runs)

    def _judged(self, target: Target) -> Json:
        figures = []
        for runs in self.rounds:
            try:
                figures.append(target.figure(runs))
            except (KeyError, ZeroDivisionError):
                continue  # A contender failed or was not chosen.
        is_met = None
        if figures:
            # "None" must hold in every round; anything else, in the median one.
            figure = max(figures) if target.at_most == 0 else statistics.median(figures)
            is_high_enough = target.at_least is None or figure >= target.at_least
            is_met = is_high_enough and (target.at_most is None or figure <= target.at_most)
        limits = {"at_least": target.at_least, "at_most": target.at_most}
        return {"text": target.text, "unit": target.unit, **limits, "figures": figures, "met": is_met}

    def as_json(self) -> Json:
        contenders = [
            {
                "name": contender.name,
                "label": contender.label,
                "samples": [runs[contender.name] for runs in self.rounds if contender.name in runs],
                "error": self.errors.get(contender.name),
            }
            for contender in self.row.contenders
        ]
        judged = [(target, self._judged(target)) for target in self.row.targets]
        return {
            "name": self.row.name,
            "title": self.row.title,
            "place": self.row.place.value,
            "contenders": contenders,
            "targets": [verdict for target, verdict in judged if verdict["figures"] or not target.is_optional],
        }


def run(rows: Sequence[Row], pair: Pair, rounds: int) -> list[Json]:
    results = [Results(row) for row in rows]
    for index in range(rounds):
        for position, result in enumerate(results, 1):
            if index < (result.row.most_rounds or rounds):
                with cores_awake(pair) if result.row.needs_steady_cores else nullcontext():
                    for _ in range(result.row.repeats if rounds > 1 else 1):
                        result.add_round(pair, f"[round {index + 1}/{rounds}, row {position}/{len(rows)}]")
    return [result.as_json() for result in results]


def not_run(rows: Sequence[Row], reason: str) -> list[Json]:
    print(f"NOT RUN: {', '.join(row.name for row in rows)}: {reason}", file=sys.stderr)
    return [Results(row, errors={contender.name: reason for contender in row.contenders}).as_json() for row in rows]
