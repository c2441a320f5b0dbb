"""Rows, their contenders and their targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from .hosts import Pair
from .tools import Sample

Round = Mapping[str, Sample]
"""One run of each contender in a row, by name."""


class Place(Enum):
    HOST = "one host"
    NAMESPACES = "two network namespaces"
    GUEST = "emulated guest"
    REMOTE = "two hosts"


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    measure: Callable[[Pair], Sample]

    @property
    def is_keelgram(self) -> bool:
        return self.label.startswith("Keelgram")

    @property
    def loads_library(self) -> bool:
        return self.is_keelgram or self.label.startswith("With the library")


@dataclass(frozen=True)
class Target:
    text: str
    figure: Callable[[Round], float]
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    is_optional: bool = False
    """Left out of the results if no run gave its figure."""


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    place: Place
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
    most_rounds: int | None = None
    """For rows that are slow, or that count rather than time."""
    repeats: int = 1
    """For rows whose figures scatter."""
    needs_steady_cores: bool = False
    """For rows that a change in the distance between the cores upsets."""


def ratio(metric: str, above: str, below: str) -> Callable[[Round], float]:
    return lambda runs: runs[above][metric] / runs[below][metric]


def value(metric: str, contender: str = "keelgram") -> Callable[[Round], float]:
    return lambda runs: runs[contender][metric]
