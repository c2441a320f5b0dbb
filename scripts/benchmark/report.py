"""Tables, for a terminal and for the manual, from the benchmark's JSON."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .model import Place
from .staged import COUNTED_CALLS

Json = Mapping[str, Any]

COLUMNS = {
    "median_us": "median µs",
    "mean_us": "mean µs",
    "p99_us": "p99 µs",
    "p999_us": "p99.9 µs",
    "worst_ms": "worst ms",
    "per_second": "delivered/s",
    "mb_per_second": "MB/s",
    "loss_percent": "lost %",
    "cpu_us": "CPU µs/datagram",
    "least_share": "smallest share",
    "peers_routed": "sessions",
    "setup_us": "set-up µs each",
    "each_kib": "KiB each",
    "core_percent": "% of a core",
    "instructions": "instructions",
    "posts": "posted requests",
    "allocations": "allocations",
    "hand_offs": "hand-offs",
    **{call: call for call in COUNTED_CALLS},
}
START, END = "<!-- results -->", "<!-- end of results -->"


def rounded(figure: float) -> str:
    """Three significant digits, with no exponent."""
    if figure == 0:
        return "0"
    if abs(figure) >= 1e6:
        return f"{rounded(figure / 1e6)}M"
    if abs(figure) >= 1e4:
        return f"{rounded(figure / 1e3)}k"
    decimals = 0 if figure == int(figure) else max(0, 2 - math.floor(math.log10(abs(figure))))
    return f"{figure:,.{decimals}f}"


def spread(figures: Sequence[float], unit: str = "") -> str:
    """The median round, then the lowest and highest."""
    if not figures:
        return ""
    low, middle, high = (rounded(pick(figures)) for pick in (min, statistics.median, max))
    return with_unit(middle, unit) + ("" if low == high else f" ({low} to {high})")


def with_unit(figure: str, unit: str) -> str:
    return f"{figure} {unit}" if unit.isalpha() else figure + unit


def brief(sample: Mapping[str, float]) -> str:
    return ", ".join(f"{rounded(sample[key])} {text}" for key, text in COLUMNS.items() if key in sample)


def figures_of(contender: Json, metric: str) -> list[float]:
    return [sample[metric] for sample in contender["samples"] if metric in sample]


def table(lines: Sequence[Sequence[str]], is_padded: bool) -> str:
    """Markdown, which reads well on a terminal once padded."""
    widths = [max(map(len, column)) if is_padded else 0 for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * max(3, width) for width in widths], *lines[1:]]
    cells = ((cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in ruled)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _heading(row: Json) -> str:
    title, place = row["title"], row["place"]
    return f"{title}" if place == Place.HOST.value else f"{title} ({place})"


def _figures(row: Json, is_padded: bool) -> str:
    contenders = row["contenders"]
    metrics = [key for key in COLUMNS if any(figures_of(each, key) for each in contenders)]
    lines = [["", *(COLUMNS[key] for key in metrics)]]
    for contender in contenders:
        label = contender["label"] + (": failed" if contender["error"] else "")
        lines.append([label, *(spread(figures_of(contender, key)) for key in metrics)])
    return table(lines, is_padded)


def _targets(rows: Sequence[Json], is_padded: bool) -> str:
    lines = [["Work", "Figure", "Target", "Measured", "Met"]]
    for row in rows:
        for index, target in enumerate(row["targets"]):
            bound = "at_most" if target["at_least"] is None else "at_least"
            limit = with_unit(f"{bound.replace('_', ' ')} {target[bound]:g}", target["unit"])
            verdict = {True: "yes", False: "**no**", None: "not measured"}[target["met"]]
            measured = spread(target["figures"], target["unit"])
            lines.append(["" if index else _heading(row), target["text"], limit, measured, verdict])
    return table(lines, is_padded)


def _provenance(results: Json) -> str:
    machine = results["machine"]
    return (
        f"`{results['command']}`, {results['rounds']} round{'s' * (results['rounds'] != 1)}, on "
        f"{machine['cpus']} cores of {machine['cpu']}{' (virtual)' * machine['is_virtual']} "
        f"under Linux {machine['kernel']}."
    )


def for_terminal(results: Json) -> str:
    sections = [f"{_heading(row)}\n{_figures(row, True)}" for row in results["rows"]]
    return "\n\n".join([*sections, _targets(results["rows"], True), _provenance(results)])


def _summary(row: Json) -> list[str]:
    """The row's first figure for its first contender, and its comparisons."""
    first = row["contenders"][0]
    metric = next((key for key in COLUMNS if figures_of(first, key)), None)
    figure = f"{rounded(statistics.median(figures_of(first, metric)))} {COLUMNS[metric]}" if metric else ""
    comparisons = (
        f"{target['text']} {with_unit(rounded(statistics.median(target['figures'])), target['unit'])}"
        for target in row["targets"]
        if target["figures"]
    )
    return [row["title"], figure, "; ".join(comparisons)]


def update_manual(page: Path, results: Json) -> None:
    """Replaces what lies between the page's two marks."""
    sections = [f"Measured by {_provenance(results)}"]
    for place in Place:
        if lines := [_summary(row) for row in results["rows"] if row["place"] == place.value]:
            sections += [f"### {place.value.capitalize()}", table([["Work", "Keelgram", "Compared"], *lines], False)]
    text = "\n\n".join([START, *sections, END])
    page.write_text(re.sub(f"{START}.*{END}", lambda _: text, page.read_text(), flags=re.DOTALL))
