"""Runs sockperf over plain UDP and then under Keelgram, and compares the two."""

import argparse
import sys
from pathlib import Path

from . import hosts, rows
from .hosts import Pair, Settings
from .process import Failed
from .report import rounded, table
from .runner import measure
from .tools import Sample

LINES = [
    ("median_us", "Median latency (µs)"),
    ("p99_us", "99th percentile latency (µs)"),
    ("per_second", "Datagrams delivered a second"),
    ("loss_percent", "Datagrams lost (%)"),
    ("through_kernel", "Datagrams sent through kernel UDP"),
]


def run(pair: Pair, label: str, settings: Settings | None) -> Sample:
    before = hosts.kernel_udp_sent()
    print(f"{label}: ping-pong...", flush=True)
    latency = measure(rows.latency("latency", label, settings), pair)
    print(f"{label}: one way, flat out...", flush=True)
    rate = measure(rows.rate("rate", label, settings, 64), pair)
    return {**latency, **rate, "through_kernel": hosts.kernel_udp_sent() - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--in-guest", action="store_true")
    options = parser.parse_args()
    library = str(options.library.resolve())
    if options.in_guest:
        pair, settings, link = hosts.guest_pair(library, Path()), rows.VERBS_POLLING, "verbs"
    else:
        hosts.isolate()
        pair, settings, link = hosts.pinned_pair(library, Path(), "127.0.0.1", "127.0.0.1"), rows.SHM, "shared memory"

    print("The same unmodified sockperf client and server, with 64-byte datagrams.")
    try:
        plain, routed = run(pair, "Plain UDP", None), run(pair, "Keelgram", settings)
    except Failed as failure:
        sys.exit(f"demo: {failure}")
    lines = [[text, rounded(plain[key]), rounded(routed[key])] for key, text in LINES]
    print(f"\n{table([['', 'Plain UDP', f'Keelgram ({link})'], *lines], is_padded=True)}\n")
    if options.in_guest:
        print("These figures measure an emulator and say nothing about real adapters.")
    else:
        faster = plain["median_us"] / routed["median_us"]
        more = routed["per_second"] / plain["per_second"]
        print(f"Latency is {faster:.1f} times lower, and {more:.1f} times as many datagrams arrive.")


if __name__ == "__main__":
    main()
