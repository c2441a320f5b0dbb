"""The headline plot, as SVG: one panel of bars for latency and one for rate."""

import statistics
from html import escape

from .report import Json, figures_of, rounded

PANELS = [
    ("latency", "median_us", "Median half round trip, 64 B, one host (lower is better)", " µs"),
    ("rate", "per_second", "Datagrams delivered a second, 64 B, one host (higher is better)", ""),
]
WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 760, 290, 380, 24
KEELGRAM, OTHER, INK = "#0b6e99", "#b4bcc4", "#1f2328"


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 16:.0f}" {attributes}>{escape(text)}</text>'


def _bar(y: int, label: str, figures: list[float], scale: float, unit: str) -> list[str]:
    """A bar to the median round, and a line from the lowest round to the highest."""
    middle = statistics.median(figures)
    low, high = (LABEL_WIDTH + scale * pick(figures) for pick in (min, max))
    colour = KEELGRAM if label.startswith("Keelgram") else OTHER
    size = f'width="{max(1, scale * middle):.1f}" height="16"'
    return [
        _text(LABEL_WIDTH - 8, y, label, 'text-anchor="end"'),
        f'<rect x="{LABEL_WIDTH}" y="{y + 4}" {size} fill="{colour}"/>',
        f'<path d="M{low:.1f} {y + 12}H{high:.1f}" stroke="{INK}"/>',
        _text(high + 6, y, rounded(middle) + unit),
    ]


def headline(results: Json) -> str | None:
    """None if the results have neither row."""
    rows = {row["name"]: row["contenders"] for row in results["rows"]}
    shapes, y = [], LINE // 2
    for name, metric, title, unit in PANELS:
        bars = [(each["label"], figures_of(each, metric)) for each in rows.get(name, [])]
        bars = sorted((bar for bar in bars if bar[1]), key=lambda bar: statistics.median(bar[1]))
        if not bars:
            continue
        shapes.append(_text(16, y, title, 'font-weight="bold"'))
        scale = BAR_WIDTH / max(max(figures) for _, figures in bars)
        for label, figures in bars:
            y += LINE
            shapes += _bar(y, label, figures, scale, unit)
        y += 2 * LINE
    if not shapes:
        return None
    size = f'width="{WIDTH}" height="{y - LINE // 2}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    start = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', f'<rect {size} fill="#fff"/>']
    return "\n".join([*start, *shapes, "</svg>\n"])
