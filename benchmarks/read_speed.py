"""A whole `stepscope report` process against HolisticTraceAnalysis, on a real trace that is repeated in time.

Usage: read_speed.py [--peer PYTHON] [--rounds N] [--tenfold] [TRACE...]

PYTHON is that of an environment with the peer. Without a trace, two are recorded on this machine's CPU. The peer
does not read those, so its columns stay empty.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from inputs import Template, record
from process_tree import run_measured, run_report

EVENTS = 1_080_000


def row(title, used, against=None, wording="{0:.2f}x the time, {1:.2f}x the memory"):
    ratios = (used.seconds / against.seconds, used.megabytes / against.megabytes) if against else None
    text = wording.format(*ratios, 1 / ratios[0]) if ratios else ""
    print(f"| {title} | {used.seconds:.2f} s | {used.megabytes:,.0f} MB | {text} |", flush=True)


def middle(rounds):
    return sorted(rounds, key=lambda used: used.seconds)[(len(rounds) - 1) // 2]


def compare(source, root, options):
    template, trace = Template(source), root / "traces" / "rank0.json"
    trace.parent.mkdir()
    copies = -(-EVENTS // template.events)
    print(f"| {source.name}: {template.write(trace, copies):,} events, {trace.stat().st_size / 1e6:.0f} MB | | | |")
    os.sync()
    cold, cached, peer = [], [], []
    for number in range(options.rounds):
        for results in (cold, cached):
            results.append(run_report(trace, STEPSCOPE_CACHE_DIR=str(root / f"cache{number}")))
        if options.peer and number % 2 == 0 and all(peer):
            peer.append(run_measured([options.peer, Path(__file__).with_name("peer.py"), trace.parent], may_fail=True))
    for title, rounds in (("stepscope", cold), ("the peer", peer)):
        print(f"Rounds of {title}:", *(f"{used.seconds:.2f} s" for used in rounds if used), file=sys.stderr)
    against = middle(peer) if peer and all(peer) else None
    if against:
        row("The peer", against)
    row("Empty cache", middle(cold), against, "{2:.1f}x the peer's speed, {1:.2f}x its memory")
    row("Cached", middle(cached), middle(cold), "{0:.2f}x the time")
    if options.tenfold:
        trace.unlink()
        template.write(trace := root / "tenfold.json.gz", 10 * copies)
        os.sync()
        used = run_report(trace, STEPSCOPE_CACHE_DIR=str(root / "cache"))
        row("Ten times that, gzipped", used, middle(cold), "{0:.1f}x the time")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tenfold", action="store_true", help="for the first trace")
    options = parser.parse_args()
    print("| Report | Time | Memory, all processes | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        # Python keeps its compiled modules, as it does for any installed package.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        recorded = (record(Path(name, f"stacks{stacks}"), stacks=stacks) for stacks in (False, True))
        for source in options.traces or recorded:
            with tempfile.TemporaryDirectory() as root:
                compare(source, Path(root), options)
            options.tenfold = False


if __name__ == "__main__":
    sys.exit(main())
