"""A whole `stepscope export` process in each format, against one that only reads the trace into an empty cache.

Usage: export_speed.py [TRACE]. A given trace is used as it is; without one, a million events are recorded here.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from inputs import Template, record
from process_tree import run_measured

OUTPUTS = ("out.pftrace", "out.json", "out.json.gz", "out.csv", "out.db")
COUNT = "import stepscope, sys; print(stepscope.load(sys.argv[1]).export(sys.argv[2]).events)"


def measure(words, cache):
    used = run_measured([sys.executable, *words], STEPSCOPE_CACHE_DIR=str(cache))
    return used.seconds, used.megabytes


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trace = sys.argv[1] if sys.argv[1:] else folder / "trace.json"
        if not sys.argv[1:]:
            template = Template(record(folder / "run"))
            template.write(trace, -(-1_000_000 // template.events))
        cache = folder / "cache"
        reading, _ = measure(["-c", "import stepscope, sys; stepscope.load(sys.argv[1])", trace], cache)
        events = int(subprocess.check_output([sys.executable, "-c", COUNT, trace, folder / "count.csv"]))
        print(f"{events:,} events, read in {reading:.1f} s")
        for output in OUTPUTS:
            words = ["-m", "stepscope", "export", trace, "-o", folder / output]
            seconds, megabytes = measure(words, cache)
            rate = f"{events / seconds:9,.0f} events/s"
            print(f"{output:12} {seconds:5.1f} s {rate} {megabytes:6.0f} MB   {seconds / reading:.2f}x the reading")


if __name__ == "__main__":
    main()
