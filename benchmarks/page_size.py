"""The size of the HTML report, and what it adds to a report's time: `python benchmarks/page_size.py [PATH...]`.

Without a path, it builds a step of a million events, and the step logs of 1,000 ranks.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import stepscope

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import kernel, launch, op, step
from support.html import logged_job


def million_events(path: Path) -> Path:
    count, events = 333_334, []
    for n in range(count):
        events += [op(f"aten::op{n % 500}", 30 * n, 20), launch(n, 30 * n + 2, 5)]
        events.append(kernel(f"kernel{n % 2000}<{'float, ' * 8}>", 30 * n + 10, 5 + n % 17, n))
    path.write_text(json.dumps({"traceEvents": [step(1, 0, 30 * count), *events]}))
    return path


def measure(path: Path) -> None:
    start = time.perf_counter()
    report = stepscope.load(path).report()
    reported = time.perf_counter()
    size = len(report.to_html().encode())
    added = time.perf_counter() - reported
    print(f"{path.name}: {size / 1e6:.2f} MB in {added:.1f} s, {added / (reported - start):.0%} of the report's time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for path in sys.argv[1:] or (
            million_events(Path(folder, "million.json")),
            logged_job(Path(folder, "ranks"), 1000),
        ):
            measure(Path(path))
